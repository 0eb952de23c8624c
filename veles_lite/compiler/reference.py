"""What a program's kernels should give, by numpy. A driver is held to it in trust/trials.py.

Miscompiled kernels are far off, so the limits are wide. Where a value still misses them, numpy computes it again with
noise in every step. What the noise moves as far, such as a near tie, a kink or a cancellation, is no fault.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.compiler.complex_numbers import viewed_as
from veles_lite.compiler.fusion import Group
from veles_lite.compiler.memory import BufferAssignment
from veles_lite.compiler.planned import PlannedArray
from veles_lite.compiler.precision import Precision
from veles_lite.compiler.row_updates import StoreRows
from veles_lite.errors import VelesError
from veles_lite.kernels.number_types import BFLOAT16_BITS
from veles_lite.ops.control.nesting import Control
from veles_lite.ops.cost import interpreted_work
from veles_lite.ops.graph import Node, Value, ancestors
from veles_lite.ops.interpreter import Interpreter, evaluate
from veles_lite.ops.pooling import Pick, Unpool
from veles_lite.ops.products import MatMul
from veles_lite.ops.subgraph import Parameter

_WORK_PER_SECOND = 1e10
# The share of its size that a value may be off by, and the share of noise.
_LIMITS, _LIMITS_IN_LOWER_PRECISION = (1e-3, 2**-13), (2e-2, 2**-7)
_NOISY_PAIRS, _MARGIN = 6, 4
_SUBNORMAL = 1e-30  # which a GPU may flush to zero


@dataclass(eq=False)
class GroupsReference:
    groups: Sequence[Group]
    placement: BufferAssignment
    precision: Precision

    @cached_property
    def seconds(self) -> float:
        return sum(interpreted_work(_nodes_of(group)) for group in self.groups) / _WORK_PER_SECOND

    @property
    def free_inputs(self) -> set[Array]:
        arrays = [*self._inputs, *(array.table for array in self._inputs if isinstance(array, PlannedArray))]
        return {array for array in arrays if array.dtype.kind == "f" and not array.is_constant}

    @cached_property
    def _inputs(self) -> set[Array]:
        return {self.placement.array(value) for group in self.groups for value in group.inputs}

    def mismatch(self, before: Mapping[Array, Values], after: Mapping[Array, Values]) -> str | None:
        array_of, memory = self.placement.array, dict(before)
        for array in self._inputs:
            if isinstance(array, PlannedArray) and array.table in before:
                memory[array] = before[array.table][0]
        last_writers = {array: group for group in self.groups for array in self._written_by(group)}
        for group in self.groups:
            given = {value: _as(value, memory[own]) for value in group.inputs if (own := array_of(value)) in memory}
            if (table := _table_of(group)) is not None and table in after:
                if len(given) == len(group.inputs) and not _holds_rows(after[table], *given.values()):
                    return "the StoreRows kernel leaves wrong rows."
                memory[table] = after[table]
            results = {}
            for value in group.results:
                if (array := array_of(value)) in after and last_writers[array] is group:
                    memory[array] = after[array]
                    results[value] = _as(value, after[array])
                elif array in after:  # these values are lost
                    memory.pop(array, None)
            is_known = results and len(given) == len(group.inputs) and _can_repeat(_nodes_of(group), given)
            if is_known and (wrong := self._count_wrong(group, given, results)):
                owner, size = group.scope.owner, sum(values.size for values in results.values())
                kind = type(group.anchor.op).__name__ if group.anchor else "generated"
                whose = "" if owner is None else f" of {owner}"
                return f"the {kind} kernel{whose} gets {wrong:,} of {size:,} values wrong."
        return None

    def _written_by(self, group: Group) -> list[Array]:
        table = _table_of(group)
        return [*map(self.placement.array, group.results)] if table is None else [table]

    def _count_wrong(self, group: Group, given: Mapping[Value, Values], results: Mapping[Value, Values]) -> int:
        share, noise = _LIMITS if self.precision in ("float32", "float64") else _LIMITS_IN_LOWER_PRECISION
        interpreter = _NoisyInterpreter([*results], given.__contains__)
        try:
            with np.errstate(all="ignore"):
                pairs = zip(results.values(), interpreter(given), strict=True)
                doubts = [_Doubts(actual, expected, share, given.values()) for actual, expected in pairs]
                if (padding := _padding(group, given)) is not None:
                    for own in doubts:
                        own.ignore(padding)
                for factors in _noises(noise):
                    if not any(doubts):
                        break
                    interpreter.factors = factors
                    for own, noisy in zip(doubts, interpreter(given), strict=True):
                        own.excuse(noisy)
        except (VelesError, ArithmeticError, IndexError, ValueError):  # numpy refuses these made-up inputs
            return 0
        return sum(map(len, doubts))


class _Doubts:
    """The entries of one result that miss the limit, and that no noise has explained so far."""

    def __init__(self, actual: Values, expected: Values, share: float, inputs: Iterable[Values]) -> None:
        actual, expected = actual.reshape(-1), expected.reshape(-1)
        self._size, self._is_exact = expected.size, expected.dtype.kind != "f"
        if self._is_exact:
            self._places = np.flatnonzero(actual != expected)
        else:
            sizes = np.abs(expected)
            typical = float(sizes.sum(where=np.isfinite(sizes), dtype=np.float64)) / sizes.size
            is_close = np.abs(actual - expected) <= share * (sizes + typical) + _SUBNORMAL
            self._places = np.flatnonzero(~is_close & np.isfinite(expected))
        self._actual, self._expected = actual[self._places], expected[self._places]
        if len(self) and not self._is_exact:
            scales = [np.abs(values).max(initial=0) for values in inputs if values.dtype.kind == "f"]
            if not np.isfinite(scales).all():  # kernels differ in where an infinity turns into NaN
                self._keep(np.isfinite(self._actual))
            # What cancels exactly in numpy, as a softmax of one entry does, leaves rounding in a kernel.
            rounding = share / 100 * min(filter(None, scales), default=0)
            self._keep(~(np.abs(self._actual - self._expected) <= rounding))

    def __len__(self) -> int:
        return len(self._places)

    def ignore(self, entries: Values) -> None:
        if entries.size == self._size:
            self._keep(~entries[self._places])

    def excuse(self, noisy: Values) -> None:
        noisy = noisy.reshape(-1)[self._places]
        if self._is_exact:
            self._keep(noisy == self._expected)
        else:
            is_explained = np.abs(self._actual - self._expected) <= _MARGIN * np.abs(noisy - self._expected)
            self._keep(~is_explained & np.isfinite(noisy))

    def _keep(self, kept: Values) -> None:
        self._places, self._actual, self._expected = self._places[kept], self._actual[kept], self._expected[kept]


class _NoisyInterpreter(Interpreter):
    factors: Values | None = None
    """For each float that it is given or computes, in turn."""

    def __call__(self, given: Mapping[Value, Values]) -> list[Values]:
        self._used = 0
        return super().__call__(given)

    def _typed(self, value: Value, values: Values) -> Values:
        values = super()._typed(value, values)
        if self.factors is None or values.dtype.kind != "f":
            return values
        self._used += values.size + 1
        return np.asarray(values * np.resize(np.roll(self.factors, self._used), values.shape))


def _noises(share: float) -> Iterator[Values]:
    """In opposite pairs, since one of the two pushes a value across a threshold that it lies on."""
    rng = np.random.default_rng(0)
    for _ in range(_NOISY_PAIRS):
        noise = share * rng.standard_normal(100_003, np.float32)
        yield from (1 + noise, 1 - noise)


def _padding(group: Group, given: Mapping[Value, Values]) -> Values | None:
    """The entries of a product over sequences that may hold anything, since its kernel passes over their rows."""
    node = group.anchor
    if node is None or not (isinstance(node.op, MatMul) and node.op.ragged == "rows"):
        return None
    (live,), (product,) = evaluate(node.inputs[2:], given), node.outputs
    is_padding = np.ones((product.size // product.shape[-1], product.shape[-1]), bool)
    is_padding[live[1 : 1 + live[0]]] = False
    return is_padding.reshape(-1)


def _table_of(group: Group) -> Array | None:
    """The array that it stores rows in, if it does."""
    return group.anchor.op.array if group.anchor and isinstance(group.anchor.op, StoreRows) else None


def _holds_rows(table: Values, values: Values, rows: Values) -> bool:
    """Made-up indices may repeat, and then any of their rows may have won."""
    named, places, counts = np.unique(rows, return_index=True, return_counts=True)
    once = (counts == 1) & (named >= 0) & (named < len(table))
    stored, given = table.reshape(len(table), -1), values.reshape(rows.size, -1)
    return np.array_equal(stored[named[once]], given[places[once]], equal_nan=True)


def _as(value: Value, contents: Values) -> Values:
    if contents.dtype == BFLOAT16_BITS:
        contents = (contents.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return viewed_as(contents, value.dtype)


def _nodes_of(group: Group) -> list[Node]:
    return ancestors([value.node for value in group.results], group.inputs.__contains__)


def _can_repeat(nodes: Iterable[Node], given: Mapping[Value, Values]) -> bool:
    """Not what has effects, and not with a pool's offsets that no pool has written yet."""
    for node in nodes:
        if isinstance(node.op, Control):
            if not all(_can_repeat(body.nodes, {}) for body in node.op.subgraphs):
                return False
        elif not node.op.COMPARABLE or not (node.op.PURE or isinstance(node.op, Parameter)):
            return False
        elif isinstance(node.op, Unpool | Pick):
            integers = (values for values in given.values() if values.dtype.kind == "i")
            if any(8 * np.count_nonzero(values == 0) > values.size for values in integers):
                return False
    return True
