"""Choosing among a kernel's variants on the device itself: by a proof against the plain one, and by timing.

Neither a timing nor the cache can change a result. Whether tensor cores are used follows from the proof alone, and the
variants that are timed against each other give the same bits.
"""

import json
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.devices import cache
from veles_lite.devices.device import KernelDevice, Tuning
from veles_lite.errors import DeviceError, MismatchError
from veles_lite.kernels.launch import Choice, Launch
from veles_lite.kernels.number_types import BFLOAT16_BITS
from veles_lite.kernels.program import Program
from veles_lite.kernels.source import kernel_source

_LOG = logging.getLogger("veles_lite.run")
# A shorter kernel costs little more than its launch, whatever its tiles.
_LEAST_CYCLES = 5000
_CYCLES_PER_TIMING, _MOST_COPIES, _TIMINGS = 10**6, 16, 5
_WORTHWHILE = 0.97
_RANDOM_VALUES = 100_003
_PROOFS_MUST_HOLD = ContextVar("proofs must hold", default=False)


@contextmanager
def proofs_must_hold() -> Iterator[None]:
    """For checks. While this lasts a failed proof raises, where otherwise the plain kernel would pass in its place."""
    token = _PROOFS_MUST_HOLD.set(True)
    try:
        yield
    finally:
        _PROOFS_MUST_HOLD.reset(token)


def tune(programs: Sequence[Program]) -> None:
    """Gives each Choice in these programs its best variant. The longest go first, since time may run out."""
    choices = {id(launch): launch for program in programs for launch in program.launches if isinstance(launch, Choice)}
    if not choices:
        return
    device = programs[0].device
    unproven = (choice.variants[0] for choice in choices.values() if choice.tolerance is not None)
    device.precompile(_source(device, launch) for launch in unproven)
    ranked = sorted(choices.values(), key=lambda choice: -choice.cycles)
    chosen = {id(choice): _chosen(device, choice) for choice in ranked}
    for program in programs:
        program.substitute([chosen.get(id(launch), launch) for launch in program.launches])


def _chosen(device: KernelDevice, choice: Choice) -> Launch:
    first, tuning = choice.variants[0], device.tuning
    if choice.tolerance is not None and not _is_verified(device, choice, choice.tolerance):
        return choice
    if tuning is None or len(choice.variants) == 1 or choice.cycles < _LEAST_CYCLES:
        return first
    key = _key(device, "fastest", first) + repr([variant.constants for variant in choice.variants])
    tried, fastest = json.loads(cache.find(key) or "[1, 0]")
    if time.monotonic() > tuning.since + 60:
        tuning.spent, tuning.since = 0, time.monotonic()
    if tried < (wanted := min(tuning.variants, len(choice.variants))) and tuning.spent < tuning.seconds:
        start = time.monotonic()
        with suppress(DeviceError):  # such as no room for the trial
            fastest = _fastest(device, choice, wanted, tuning)
            cache.store(key, json.dumps([wanted, fastest]).encode())
        tuning.spent += time.monotonic() - start
    variant: Launch = choice.variants[fastest]
    return variant


def _is_verified(device: KernelDevice, choice: Choice, tolerance: float) -> bool:
    """A proof is remembered for the very card and driver. A failure is found anew, so that every run warns."""
    if cache.find(key := _key(device, "proven", choice.variants[0])):
        return True
    try:
        trial = _Trial(device, choice, exact=True)
        pairs = zip(trial.results(choice.variants[0]), trial.results(choice), strict=True)
        cause = None if all(_is_close(*pair, tolerance) for pair in pairs) else "gives other results than the plain one"
    except DeviceError as error:
        cause = f"can't be tried ({error})"
    if cause:
        kind = Path(choice.file).with_suffix("").as_posix()
        failure = f"On {device}, a kernel of {kind} for tensor cores {cause}."
        if _PROOFS_MUST_HOLD.get():
            raise MismatchError(failure)
        _LOG.warning("%s The plain one runs instead.", failure)
        return False
    return bool(cache.store(key, b"matches"))


def _is_close(actual: Values, expected: Values, tolerance: float) -> bool:
    if expected.dtype.kind != "f":
        return bool(np.array_equal(actual, expected))
    largest = np.abs(expected, where=np.isfinite(expected), out=np.zeros_like(expected)).max(initial=0)
    return bool(np.allclose(actual, expected, rtol=0, atol=tolerance * largest, equal_nan=True))


def _fastest(device: KernelDevice, choice: Choice, count: int, tuning: Tuning) -> int:
    variants, trial = choice.variants[:count], _Trial(device, choice, exact=False)
    device.precompile(_source(device, variant) for variant in variants)
    expected = [values.tobytes() for values in trial.results(variants[0])]
    copies = int(np.clip(_CYCLES_PER_TIMING // choice.cycles, 1, _MOST_COPIES))
    seconds = {0: trial.seconds(variants[0], copies)}
    for number, variant in [*enumerate(variants)][1:]:
        with suppress(DeviceError):  # such as too many registers for its work-groups
            if [values.tobytes() for values in trial.results(variant)] == expected:
                seconds[number] = trial.seconds(variant, copies)
    best = min(seconds, key=seconds.__getitem__)
    best = best if seconds[best] < _WORTHWHILE * seconds[0] else 0
    tuning.gains.append((seconds[0], seconds[best]))
    return best


class _Trial:
    """Runs launches on arrays of its own. If `exact`, their values make every product's sum the same in any order."""

    def __init__(self, device: KernelDevice, choice: Choice, *, exact: bool) -> None:
        self._device, self._arrays, rng = device, dict[Array, Array](), np.random.default_rng(0)
        for array in filter(None, choice.arrays):
            if array in choice.samples:
                values = choice.samples[array]()
            elif array.dtype.kind != "f" and array.dtype != BFLOAT16_BITS:  # as lengths or as a mask, these hide little
                values = np.array(127)
            elif array not in choice.reads:
                values = np.array(0.125)
            else:
                values = rng.integers(-4, 5, _RANDOM_VALUES) / 8 if exact else rng.uniform(-0.5, 0.5, _RANDOM_VALUES)
            if array.dtype == BFLOAT16_BITS:
                own = (values.astype(np.float32).reshape(-1).view(np.int32) >> 16).astype(np.int16)
            else:
                own = values.astype(array.device_dtype).reshape(-1)
            self._arrays[array] = Array(np.resize(np.tile(own, 1024) if own.size == 1 else own, array.size))
        changed = (self._arrays[array] for array in filter(None, (*choice.updates, *choice.writes)))
        self._before = {array: array.read() for array in changed}

    def results(self, launch: Launch) -> list[Values]:
        for array, values in self._before.items():
            array.hold(values)
            array.send(self._device)
        program = self._program(launch, 1)
        if self._device.trials is not None:  # a crash then only rules this variant out
            self._device.trials.require([program], {})
        program.run()
        return [array.read() for array in self._before]

    def seconds(self, launch: Launch, copies: int) -> float:
        program, times = self._program(launch, copies), []
        for _ in range(_TIMINGS):
            start = time.perf_counter()
            program.run()
            self._device.synchronize()
            times.append(time.perf_counter() - start)
        return min(times) / copies

    def _program(self, launch: Launch, copies: int) -> Program:
        return Program(self._device, lambda _: [launch.redirected(self._arrays)] * copies)


def _source(device: KernelDevice, launch: Launch) -> tuple[str, str]:
    return kernel_source(launch, device.backend, device.target), launch.name


def _key(device: KernelDevice, fact: str, launch: Launch) -> str:
    return "\n".join([fact, str(device), device.serial, device.compiler, _source(device, launch)[0]])
