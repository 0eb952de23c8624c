"""The gradient of a value that a scan's body has captured: the sum of each turn's term."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field

from veles_lite.ops import reductions
from veles_lite.ops.context import is_for_any_size
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.gathering import ScatterAdd
from veles_lite.ops.graph import Node, Value, emit
from veles_lite.ops.products import MatMul, outer_sum
from veles_lite.ops.views import Reshape, Transpose, moveaxis, unviewed, with_shape

# Terms of up to so many values are stacked and summed at the end, which is more exact than adding them up in turn.
_MOST_STACKED = 1024


@dataclass
class SumOverTurns:
    """The loop stacks the `stacked` values and adds up the `running` one. The sum is `finished` after it."""

    like: Value
    products: list[tuple[Value, Value]] = field(default_factory=list)
    """Pairs for `outer_sum`. One product over all turns is much faster than one for each."""
    scatters: list[Node] = field(default_factory=list)
    """One for each turn would go over the whole table."""
    rest: Value | None = None

    @classmethod
    def of(cls, term: Value) -> SumOverTurns:
        if is_for_any_size():  # the parts of a sum over the batch differ for a batch of one
            return cls(term, rest=term)
        total, others = cls(term), []
        for part in _parts(term):
            if (pair := _outer_factors(part)) is not None:
                total.products.append(pair)
            elif type(part.node.op) is ScatterAdd and 2 * part.node.inputs[0].padded_size <= part.padded_size:
                total.scatters.append(part.node)
            else:
                others.append(with_shape(part, term.shape))
        total.rest = functools.reduce(operator.add, others) if others else None
        return total

    @property
    def running(self) -> Value | None:
        """What a carry adds up."""
        return self.rest if self.like.padded_size > _MOST_STACKED or is_for_any_size() else None

    @property
    def stacked(self) -> list[Value]:
        rest = [self.rest] if self.rest is not None and self.running is None else []
        pairs = *self.products, *(node.inputs for node in self.scatters)
        return [*(value for pair in pairs for value in pair), *rest]

    def finished(self, stacks: dict[Value, Value], running: Value | None) -> Value:
        terms = [outer_sum(stacks[left], stacks[right]) for left, right in self.products]
        terms += (_scattered_at_once(node, *(stacks[value] for value in node.inputs)) for node in self.scatters)
        if self.rest is not None:
            terms.append(reductions.sum(stacks[self.rest], 0) if running is None else running)
        return functools.reduce(operator.add, (with_shape(term, self.like.shape) for term in terms))


def _scattered_at_once(node: Node, entries: Value, indices: Value) -> Value:
    """The turns come first in both, and join the axis of the indices."""
    op, table = node.op, node.outputs[0]
    assert isinstance(op, ScatterAdd)
    before, after = table.padded_shape[: op.axis], table.padded_shape[op.axis + 1 :]

    def joined(stack: Value) -> Value:
        lines = moveaxis(with_shape(stack, stack.padded_shape), 0, op.axis)
        return with_shape(lines, (*before, lines.size // math.prod((*before, *after)), *after))

    places = joined(indices) if op.along else with_shape(indices, (indices.padded_size,))
    return emit(op, [joined(entries), places], table.padded_shape, table.dtype)


def _parts(term: Value) -> Iterator[Value]:
    """What it is the sum of."""
    term = unviewed(term, Reshape)
    if isinstance(op := term.node.op, Elementwise) and op.name == "add":
        for part in term.node.inputs:
            yield from _parts(part)
    else:
        yield term


def _outer_factors(term: Value) -> tuple[Value, Value] | None:
    """a and b, if it is a.T @ b."""
    if term.node.op != MatMul() or term.node.inputs[0].ndim != 2:
        return None
    left, right = term.node.inputs
    if (
        not isinstance((turned := unviewed(left, Reshape)).node.op, Transpose)
        or turned.padded_shape != left.padded_shape
    ):
        return None
    return _same_rows(turned.node.inputs[0]), _same_rows(right)


def _same_rows(factor: Value) -> Value:
    """Without a reshape, so that a residual is recognized and not stacked twice."""
    bare = unviewed(factor, Reshape)
    return bare if bare.padded_shape[-1:] == factor.padded_shape[-1:] else factor
