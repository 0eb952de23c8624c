"""The time of sequences of unequal length: a size that knows where each sample ends."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite import limits
from veles_lite.array import Array, Values
from veles_lite.ops.context import CONTEXT
from veles_lite.ops.symbolic import Formula, Symbolic, refusal

if TYPE_CHECKING:
    from veles_lite.ops.graph import Value

TOO_SHORT = "is too short for it. Add padding."


class Lengths(Array):
    """The length of each sequence of an input. The host checks those that it `expect`s, so no device is asked."""

    def __init__(self, batch: int, *, is_computed: bool = False) -> None:
        super().__init__()
        self.allocate([batch], np.int32)
        self.expected: Values = np.zeros(0, np.int32)
        self.is_computed = is_computed
        """Whether a program writes them, so that the host can expect nothing."""

    @classmethod
    def of(cls, lengths: Values) -> Lengths:
        array = cls(len(lengths))
        array.feed(lengths)
        return array

    def feed(self, lengths: Values) -> None:
        """Write those of one batch, and expect them."""
        self.write(lengths)
        self.expect(self.peek())

    def expect(self, lengths: Values) -> None:
        """Whoever feeds the input says here what is to come: one batch, or a whole data set."""
        self.expected = lengths

    def sample(self) -> Values:
        lengths = self.peek()
        return lengths if lengths.any() else np.resize(self.expected if self.expected.size else 1, self.shape)


@dataclass(frozen=True, eq=False)
class Computed:
    """Lengths that the graph computes. Those of the same `key` are equal."""

    value: Value
    key: Hashable


@dataclass(frozen=True, eq=False)
class Combined:
    """The sum, the minimum or the maximum of two inputs' lengths."""

    function: str
    parts: tuple[Steps, Steps]


Source = Lengths | Computed | Combined


class Steps(Symbolic):
    """A sequence that has n steps in `lengths` has table[n] here.

    Without `lengths`, all have the same, which is free: an exported graph takes any.
    """

    def __new__(cls, *arguments: Any) -> Steps:
        return object.__new__(cls)

    def __init__(self, extent: int, lengths: Source | None = None, table: Values | None = None) -> None:
        self._extent, self.lengths = int(extent), lengths
        self.table: Values = np.arange(extent + 1) if table is None else table
        self.formula: Formula | None = None
        """What it was made from, if it was written as a size."""
        self.is_bounded = False
        """Whether all sequences that are long enough have the same number, as in `x[:, -3:]`."""

    @property
    def extent(self) -> int:
        return self._extent

    @cached_property
    def source_key(self) -> Hashable:
        """Equal for sizes whose tables are looked up by the same lengths."""
        match self.lengths:
            case Computed(key=key):
                return key
            case Combined(function, parts):
                return function, frozenset(part.key for part in parts)
        return self.lengths, len(self.table)

    @cached_property
    def key(self) -> Hashable:
        """Equal for sizes that are the same for each sample."""
        return self.source_key, self.table.astype(np.int64).tobytes()

    @property
    def inputs(self) -> list[Lengths]:
        """The arrays that the lengths follow from."""
        if isinstance(self.lengths, Combined):
            return [array for part in self.lengths.parts for array in part.inputs]
        return [self.lengths] if isinstance(self.lengths, Lengths) else []

    @property
    def is_computed(self) -> bool:
        """Whether only the device knows the lengths."""
        if isinstance(self.lengths, Combined):
            return any(part.is_computed for part in self.lengths.parts)
        return isinstance(self.lengths, Computed) or any(array.is_computed for array in self.inputs)

    def on_the_host(self, values_of: Callable[[Lengths], Values] = Lengths.read) -> Values:
        """Each sample's steps, from the values of the `inputs`."""
        each: Values = self.table[self._source_on_the_host(values_of)]
        return each

    def through(self, table: Sequence[int] | Values, extent: int) -> Steps:
        """The time after an operation that turns n steps into table[n]."""
        return self.with_table(np.where(self.table > 0, np.maximum(0, table)[self.table], 0), extent)

    def with_table(self, table: Values, extent: int) -> Steps:
        """Another time of the same sequences. Only those of computed lengths may be left with no step."""
        steps = Steps(extent, self.lengths, table)
        if not self.is_computed:
            steps.refuse(table == 0, TOO_SHORT)
        return steps

    def refuse(self, unfit: Values, why: str) -> None:
        """`unfit` is a mask like `table`."""
        if self.lengths is None or not unfit[1:].any():
            return
        if self.is_computed:
            raise refusal(f"its lengths are computed, and a sequence of {1 + unfit[1:].argmax()} steps {why}")

        def check() -> None:
            lengths = self._source_on_the_host(_expected)
            if (refused := lengths[unfit[lengths] & (lengths > 0)]).size:
                raise refusal(f"a sequence of {refused.min()} steps {why}")

        _check_the_expected(check, self.inputs)

    def require_full(self) -> None:
        """An operation takes it for a plain size."""
        self.refuse(self.table < self.extent, TOO_SHORT)

    def require_same(self, other: Steps) -> None:
        """An operation combines the two step by step, so each sample must end at the same step in both."""

        def check() -> None:
            ours, theirs = self.on_the_host(_expected), other.on_the_host(_expected)
            if len(ours) == len(theirs) and (rows := np.flatnonzero(ours != theirs)).size:
                raise refusal(
                    f"it combines two inputs step by step, but a sample has {ours[rows[0]]} steps in one and "
                    f"{theirs[rows[0]]} in the other. Pass each through the layers by itself."
                )

        if self.lengths is None or other.lengths is None:
            return
        if self.source_key == other.source_key:
            # A sequence with no step in one of them is refused there, or else has no result.
            differ = (self.table != other.table) & (self.table > 0) & (other.table > 0)
            self.refuse(differ, "comes out of its branches at different lengths.")
        elif self.is_computed or other.is_computed:
            raise refusal(
                "it combines sequences step by step, whose computed lengths may differ. Give one the other's, with "
                "ops.with_lengths(y, ops.lengths(x))."
            )
        else:
            _check_the_expected(check, [*self.inputs, *other.inputs])

    def equals(self, other: Symbolic) -> bool:
        """For `assert x.shape == y.shape`. Lengths that turn out to differ raise."""
        steps = as_steps(other)
        if steps.extent == self.extent:
            self.require_same(steps)
        return steps.extent == self.extent

    def _source_on_the_host(self, values_of: Callable[[Lengths], Values]) -> Values:
        if isinstance(self.lengths, Combined):
            first, second = (part.on_the_host(values_of) for part in self.lengths.parts)
            # While a batch is being written, one input may still have the last one's lengths.
            both: Values = getattr(np, self.lengths.function)(first, second) if len(first) == len(second) else first[:0]
            return both
        assert isinstance(self.lengths, Lengths)
        return values_of(self.lengths)

    def __bool__(self) -> bool:  # type: ignore[override]
        return True

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        return str(self.extent)

    def __repr__(self) -> str:
        return f"<up to {self.extent} steps>"


def as_steps(size: Symbolic) -> Steps:
    """A formula as the size of an axis."""
    if isinstance(size, Steps):
        return size
    assert isinstance(size, Formula)
    if not isinstance(size.extent, int):
        raise refusal("a size is a whole number. Divide the time of sequences with //.")
    first, *others = size.leaves()
    if all(steps.lengths is None for steps in (first, *others)):
        steps = Steps(_checked_extent(size.extent))
    elif all(other.source_key == first.source_key for other in others):
        with np.errstate(all="ignore"):
            table = np.where(first.table > 0, np.maximum(0, size.evaluated(lambda steps: steps.table)), 0)
        steps = first.with_table(table, _checked_extent(table.max()))
    else:
        steps = _of_two_inputs(size)
    steps.formula = size
    return steps


def _of_two_inputs(size: Formula) -> Steps:
    first, second = (_as_size(x) if isinstance(x, Symbolic) else x for x in size.operands)
    joined = Formula(size.function, first, second)
    if not (isinstance(first, Steps) and isinstance(second, Steps)) or first.source_key == second.source_key:
        return as_steps(joined)
    if size.function not in ("add", "minimum", "maximum") or first.lengths is None or second.lengths is None:
        raise refusal("a size can hold the times of two inputs only as their sum.")
    return Steps(joined.extent, Combined(size.function, (first, second)))


def _as_size(size: Symbolic) -> Any:
    return as_steps(size) if any(size.leaves()) else size.extent


def _checked_extent(extent: int) -> int:
    if extent < 1:
        raise refusal(f"every sequence {TOO_SHORT}")
    limits.require_axis(extent)
    return extent


def _expected(lengths: Lengths) -> Values:
    return lengths.expected


def _check_the_expected(check: Callable[[], None], inputs: Sequence[Lengths]) -> None:
    """Checks now, and before each run of the trace for which other lengths are expected."""
    passed: list[Values | None] = [None] * len(inputs)

    def check_if_new() -> None:
        expected = [lengths.expected for lengths in inputs]
        if not all(map(operator.is_, expected, passed)):
            check()
            passed[:] = expected

    check_if_new()
    if (context := CONTEXT.get()) is not None:
        context.before_region(check_if_new)
