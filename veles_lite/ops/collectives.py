"""Operations over all slices of a batch that several processes share. They run on the host, in double precision."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from veles_lite.array import Values
from veles_lite.ops.graph import Node, Operation, Value, current_scope, scoped

AllReduce = Callable[[Values], Values]


@dataclass(frozen=True, eq=False)
class _Sums(Operation):
    all_reduce: AllReduce

    PURE = False

    def compute(self, node: Node, *inputs: Values) -> tuple[Values, ...]:
        return tuple(self.all_reduce(np.array(inputs, float)))


@dataclass(frozen=True, eq=False)
class _Moments(_Sums):
    def compute(self, node: Node, *inputs: Values) -> tuple[Values, ...]:
        count, centre, rest, variance = (values.astype(float) for values in inputs)
        mean = centre + rest
        moments = np.array([np.ones_like(mean), mean, variance + mean**2])
        counts, sums, squares = self.all_reduce(count * moments if count else np.zeros_like(moments))
        mean = sums / np.maximum(counts, 1)
        return np.array(counts[0]), mean - centre, np.maximum(squares / np.maximum(counts, 1) - mean**2, 0)


def all_reduced_sums(all_reduce: AllReduce, *sums: Value) -> Sequence[Value]:
    return _on_the_host(_Sums(all_reduce), sums, sums)


def all_reduced_moments(
    all_reduce: AllReduce, count: Value, centre: Value, rest: Value, variance: Value
) -> Sequence[Value]:
    """A slice's mean is centre + rest. Gives the whole batch's count, its rest from that centre, and its variance."""
    return _on_the_host(_Moments(all_reduce), [count, centre, rest, variance], [count, rest, variance])


def _on_the_host(op: Operation, inputs: Sequence[Value], like: Sequence[Value]) -> Sequence[Value]:
    with scoped(replace(current_scope(), on_host=True)):
        return Node(op, inputs, [value.type for value in like]).outputs
