"""The trials of a user's kernel. A sound one gives the same results in all of them."""

from collections.abc import Iterator

import numpy as np

from veles_lite.array import Values
from veles_lite.devices.device import Kernel
from veles_lite.sanitizer.bands import UNWRITTEN
from veles_lite.sanitizer.job import Argument, Outputs, Runner
from veles_lite.sanitizer.locations import location
from veles_lite.sanitizer.reordering import Features, in_parts, mirrored

# Zero, and numbers far above and below it. NaN alone would get past a `max`, or a comparison.
_FILLS = (0x00, 0x7E, 0xFE)
# Another text may compile to other fused multiply-adds.
_ROUNDING = 1e-4


class Trials:
    def __init__(self, runner: Runner, kernel: Kernel) -> None:
        self._runner, self._job, self._kernel = runner, runner.job, kernel
        self._features = Features(runner.job.source)
        self._usual = runner.run(kernel)

    def outputs(self) -> Outputs:
        """Raises if a trial fails."""
        job, device = self._job, self._runner.device
        source = mirrored(job.source, device.backend)
        if self._features.atomics:
            # Their order may show in what they leave, so only the unit's results can tell whether that matters.
            outputs = self._runner.run(device.kernel(source, job.name))
            if self._first_difference(outputs) is None:
                self._try_other_fills()
            return outputs
        if len(job.parameters) < device.target.argument_limit and (
            parted := in_parts(source, job.name, len(job.parameters))
        ):
            self._try_parts(device.kernel(parted, job.name))
        else:
            self._require_the_usual(self._runner.run(device.kernel(source, job.name)))
        self._try_other_fills()
        return self._usual

    def _try_parts(self, kernel: Kernel) -> None:
        """Two halves of the work-items, each run alone, must add up to the whole. Any two items part in one split."""
        whole = self._run_part(kernel, [0, 0, 0, 0])
        if self._features.local_memory:  # what an earlier group left there would look like a race between groups
            self._require_the_usual(whole)
        for masks, kind in self._splits():
            first, second = self._run_part(kernel, [*masks, 0, 1]), self._run_part(kernel, [*masks, 1, 0])
            for argument in self._public():
                start = UNWRITTEN if argument.role == "writes" else argument.contents
                by_first, by_second = first[argument] != start, second[argument] != start
                wrong = (by_first & (first[argument] != whole[argument])) | (
                    np.where(by_second, second[argument], first[argument]) != whole[argument]
                )
                if wrong.any():
                    is_shared = (wrong & by_first & by_second).any()
                    cause = "several write the same elements" if is_shared else "one reads what another writes"
                    where = location(argument.differences(wrong, 0))
                    raise self._job.failure(
                        f"has a race between {kind}: {cause}. It shows in {argument}, {where}.{self._barrier_advice()}"
                    )
        self._require_the_usual(whole)

    def _splits(self) -> Iterator[tuple[tuple[int, int], str]]:
        grid = self._job.grid
        for bit in range((grid.groups - 1).bit_length()):
            yield (1 << bit, 0), "work-groups"
        if not self._features.barriers:
            for bit in range((grid.group_size - 1).bit_length()):
                yield (0, 1 << bit), "the work-items of a group"

    def _run_part(self, kernel: Kernel, part: list[int]) -> Outputs:
        return self._runner.run(kernel, extra=[self._runner.device.constant_buffer(np.array(part, np.int32))])

    def _require_the_usual(self, reordered: Outputs) -> None:
        for argument in self._public():
            wrong = argument.differences(reordered[argument], self._usual[argument])
            if wrong.any() and (wrong := wrong & ~_is_rounding(argument, reordered, self._usual)).any():
                raise self._job.failure(
                    f"has a race: when its work-items run in the opposite order, {argument} differs "
                    f"{location(wrong)}.{self._barrier_advice()}"
                )

    def _barrier_advice(self) -> str:
        return " A BARRIER() may be missing." if self._features.local_memory or self._features.barriers else ""

    def _try_other_fills(self) -> None:
        """Nothing outside the arrays may reach a result, nor may the old contents of those that are written."""
        arguments = self._job.arguments
        for fill in _FILLS:
            everywhere = dict.fromkeys(arguments, fill)
            if difference := self._first_difference(self._runner.run(self._kernel, everywhere, everywhere)):
                causes = (self._cause(argument, own) for own in (UNWRITTEN, *_FILLS[1:]) for argument in arguments)
                result, wrong = difference
                unknown = (
                    f"reads memory that it hasn't been given or hasn't written: {result} varies {location(wrong)}."
                )
                raise self._job.failure(next(filter(None, causes), unknown))

    def _cause(self, argument: Argument, fill: int) -> str | None:
        """How a fill in or around this argument reaches a result, if it does."""
        # From zeros, since one NaN would hide what any other argument adds.
        others = dict.fromkeys(self._job.arguments, 0)
        plain = self._runner.run(self._kernel, others, others)
        filled = others | {argument: fill}
        if difference := self._first_difference(self._runner.run(self._kernel, filled, others), plain):
            result, wrong = difference
            return f"reads outside {argument}, and that reaches {result}, {location(wrong)}."
        outputs = self._runner.run(self._kernel, others, filled)
        if not (difference := self._first_difference(outputs, plain)):
            return None
        result, wrong = difference
        if result is argument:
            untouched = ~argument.differences(plain[argument], 0)
            untouched &= ~argument.differences(outputs[argument], fill)
            if untouched.any() and self._stays(argument, untouched):
                return f"never writes {untouched.sum()} of the values of {argument}, {location(untouched)}."
        return (
            f"reads {argument} before writing it, and that reaches {result}, {location(wrong)}. "
            "Start from a value of its own, or list that array under `updates`."
        )

    def _stays(self, argument: Argument, elements: Values) -> bool:
        """Whether they keep an ordinary number too. Adding 0 to them, or adding anything to NaN, changes nothing."""
        outputs = self._runner.run(self._kernel, unwritten={argument: 0x3F})
        return not (elements & argument.differences(outputs[argument], 0x3F)).any()

    def _first_difference(self, outputs: Outputs, others: Outputs | None = None) -> tuple[Argument, Values] | None:
        for argument in self._public():
            if (wrong := argument.differences(outputs[argument], (others or self._usual)[argument])).any():
                return argument, wrong
        return None

    def _public(self) -> list[Argument]:
        return [argument for argument in self._usual if not argument.is_private]


def _is_rounding(argument: Argument, first: Outputs, second: Outputs) -> Values:
    if argument.dtype.kind not in "fc":
        return np.zeros(argument.shape, bool)
    one, other = (outputs[argument].view(argument.dtype).reshape(argument.shape) for outputs in (first, second))
    with np.errstate(all="ignore"):
        largest = np.abs(other[np.isfinite(other)]).max(initial=0)
        return np.asarray(np.isclose(one, other, rtol=0, atol=_ROUNDING * largest, equal_nan=True))
