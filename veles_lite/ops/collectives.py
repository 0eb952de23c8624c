"""Operations over all slices of a batch that several processes share. They run on the host, in double precision."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace

import numpy as np

from veles_lite.array import Values
from veles_lite.ops.creation import zeros_like
from veles_lite.ops.elementwise import maximum, where
from veles_lite.ops.graph import Gradients, Node, Operation, Value, current_scope, scoped

AllReduce = Callable[[Values], Values]

SHARING: ContextVar[tuple[AllReduce | None, Value | None]] = ContextVar("sharing", default=(None, None))
"""The `all_reduce` and the `counts` of `batch_norm`, while a layer is traced on one rank's slice of a batch."""


@dataclass(frozen=True, eq=False)
class _Sums(Operation):
    all_reduce: AllReduce

    PURE = False

    def compute(self, node: Node, *inputs: Values) -> tuple[Values, ...]:
        return tuple(self.all_reduce(np.array(inputs, float)))

    def gradients(self, node: Node, dys: Gradients, wanted: Sequence[bool]) -> Gradients | None:
        terms = [zeros_like(y) if dy is None else dy for y, dy in zip(node.outputs, dys, strict=True)]
        return all_reduced_sums(self.all_reduce, *terms)


@dataclass(frozen=True, eq=False)
class _Moments(Operation):
    all_reduce: AllReduce

    PURE = False

    def compute(self, node: Node, *inputs: Values) -> tuple[Values, ...]:
        count, centre, rest, variance = (values.astype(float) for values in inputs)
        mean = centre + rest
        moments = np.array([np.ones_like(mean), mean, variance + mean**2])
        counts, sums, squares = self.all_reduce(count * moments if count else np.zeros_like(moments))
        mean = sums / np.maximum(counts, 1)
        return np.array(counts[0]), mean - centre, np.maximum(squares / np.maximum(counts, 1) - mean**2, 0)

    def composed(self, node: Node, *inputs: Value) -> Sequence[Value]:
        count, centre, rest, variance = inputs
        (total,) = all_reduced_sums(self.all_reduce, count)

        def over_all(own: Value) -> Value:
            return all_reduced_sums(self.all_reduce, where(count > 0, count * own, 0))[0] / maximum(total, 1)

        shift = over_all(centre + rest) - centre
        return total, shift, over_all(variance + (rest - shift) ** 2)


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
