"""Replaying a subgraph with a batching rule for each operation, and the table of those rules.

A mapped value has one axis more than the member's value that it stands for, in front. All others are shared.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from veles_lite.errors import BadFormatError
from veles_lite.ops.batching.axes import for_each
from veles_lite.ops.batching.merging import merged, merged_axis, merged_shape, unmerged
from veles_lite.ops.control.scanning import scanned
from veles_lite.ops.graph import Node, Operation, Value
from veles_lite.ops.subgraph import Subgraph, parameter


@dataclass(frozen=True)
class Batch:
    """What a rule is given: one member's `node`, and the inputs and operands of all `size` members."""

    node: Node
    inputs: Sequence[Value]
    operands: Sequence[Value]
    size: int

    @property
    def is_mapped(self) -> list[bool]:
        return [new.ndim > old.ndim for new, old in zip(self.inputs, self.node.inputs, strict=True)]

    def mapped(self, place: int) -> Value:
        """An input with the mapped axis, even if the members share it."""
        return self.inputs[place] if self.is_mapped[place] else for_each(self.inputs[place], self.size)

    @property
    def all_mapped(self) -> list[Value]:
        return [self.mapped(place) for place in range(len(self.inputs))]

    @property
    def merged_axis(self) -> int | None:
        return merged_axis(x for x, is_mapped in zip(self.inputs, self.is_mapped, strict=True) if is_mapped)

    def all_merged(self, axis: int) -> list[Value]:
        return [merged(x, axis) for x in self.all_mapped]

    def emit(self, op: Operation, inputs: Sequence[Value]) -> Sequence[Value]:
        """A node that gives all members' outputs."""
        return Node(op, inputs, [((self.size, *y.shape), y.dtype) for y in self.node.outputs]).outputs

    def side_by_side(self, op: Operation, inputs: Sequence[Value], *axes: int) -> list[Value]:
        """The outputs, from a node that gives them merged along an axis: one for all, or one for each."""
        pairs = [*zip(self.node.outputs, itertools.cycle(axes))]
        wholes = Node(op, inputs, [(merged_shape(y.shape, self.size, axis), y.dtype) for y, axis in pairs]).outputs
        return [unmerged(whole, y.shape, axis) for whole, (y, axis) in zip(wholes, pairs, strict=True)]

    def through(self, function: Callable[..., Sequence[Value]]) -> list[Value]:
        """The outputs, from a function of one member's inputs that gives the same as the node."""
        inputs = [parameter(*x.type) for x in self.node.inputs]
        return replayed(Subgraph((*inputs,), (*function(*inputs),)), self.inputs, self.size)


BatchingRule = Callable[[Batch, Any], Sequence[Value]]
Rule = TypeVar("Rule", bound=BatchingRule)
RULES: dict[type[Operation], BatchingRule] = {}


def batches(*kinds: type[Operation]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def batched(subgraph: Subgraph, inputs: Sequence[Value], is_mapped: Sequence[bool]) -> list[Value]:
    """The results of all members. They have the mapped axis first, as have the inputs that are mapped."""
    size = next(x.padded_shape[0] for x, mapped in zip(inputs, is_mapped, strict=True) if mapped)
    pairs = zip(replayed(subgraph, inputs, size), subgraph.results, strict=True)
    return [new if new.ndim > old.ndim else for_each(new, size) for new, old in pairs]


def replayed(subgraph: Subgraph, inputs: Sequence[Value], size: int) -> list[Value]:
    """As `batched`, but a result that all members share gets no mapped axis."""

    def rule(node: Node, inputs: Sequence[Value], operands: Sequence[Value]) -> Sequence[Value] | None:
        pairs = [*zip((*inputs, *operands), (*node.inputs, *node.operands), strict=True)]
        if all(new is old for new, old in pairs):
            return node.outputs  # a copy would be another variable to a gradient that is taken outside
        if all(new.ndim == old.ndim for new, old in pairs):
            return None
        own_rule = next(RULES[kind] for kind in type(node.op).__mro__ if kind in RULES)
        return own_rule(Batch(node, inputs, operands, size), node.op)

    return subgraph.replay(inputs, rule)


def in_turn(batch: Batch, op: Operation) -> Sequence[Value]:
    """The last resort: a loop over the members, in which the operation keeps its own kernel."""
    pairs, types = [*zip(batch.inputs, batch.is_mapped, strict=True)], [y.type for y in batch.node.outputs]

    def step(carries: Sequence[Value], entries: Sequence[Value]) -> Sequence[Value]:
        own = iter(entries)
        return Node(op, [next(own) if is_mapped else x for x, is_mapped in pairs], types).outputs

    return scanned(step, [], [x for x, is_mapped in pairs if is_mapped], batch.size)


@batches(Operation)
def _any_other(batch: Batch, op: Operation) -> Sequence[Value]:
    if op.KEEPS_STATE:
        raise BadFormatError(
            "vmap can't map a layer with backends of its own, which remembers only its last input. Write its forward "
            "in ops, or loop in Python."
        )
    inputs = [parameter(*x.type) for x in batch.node.inputs]
    if (outputs := op.composed(batch.node, *inputs)) is None:
        return in_turn(batch, op)
    return replayed(Subgraph((*inputs,), (*outputs,)), batch.inputs, batch.size)
