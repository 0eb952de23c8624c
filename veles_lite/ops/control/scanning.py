"""The loop with a fixed number of turns, as an operation. `loops.scan` is its public face."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from veles_lite.array import Values
from veles_lite.ops.control.nesting import Control, closed, float_type
from veles_lite.ops.graph import FLOAT, Node, Value
from veles_lite.ops.subgraph import Subgraph, parameter
from veles_lite.ops.symbolic import extent

Item = TypeVar("Item")
Step = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]
"""From the carries and one entry of each sequence, to the next carries and then the entries of the results."""


@dataclass(frozen=True, eq=False)
class Scan(Control):
    """Its inputs are the first carries, the sequences with their time first, and what the body has captured.

    Its outputs are the last carries, and the body's other results, stacked in the order of the sequences. Its gradient
    makes scans itself, so scan_gradient.py supplies it.
    """

    body: Subgraph
    carries: int
    sequences: int
    length: int
    reverse: bool = False
    recomputes: bool = False
    """Whether its gradient keeps only the carries, and computes each turn again."""

    @property
    def subgraphs(self) -> Sequence[Subgraph]:
        return [self.body]

    @property
    def turns(self) -> int:
        return extent(self.length)

    def split(self, inputs: Sequence[Item]) -> tuple[Sequence[Item], Sequence[Item], Sequence[Item]]:
        """Into the carries, the sequences and the captured."""
        end = self.carries + self.sequences
        return inputs[: self.carries], inputs[self.carries : end], inputs[end:]

    def __call__(self, inputs: Sequence[Value]) -> Sequence[Value]:
        stacks = [((self.length, *y.shape), y.dtype) for y in self.body.results[self.carries :]]
        return Node(self, inputs, [*(carry.type for carry in self.body.inputs[: self.carries]), *stacks]).outputs

    def compute(self, node: Node, *inputs: Values) -> tuple[Values, ...]:
        (carries, xs, captured), dtype = self.split(inputs), float_type(node, inputs)
        stacks = [np.empty(y.shape, dtype if y.dtype == FLOAT else y.dtype) for y in node.outputs[self.carries :]]
        for turn in range(self.length)[:: -1 if self.reverse else 1]:
            results = self.body.compute([*carries, *(x[turn] for x in xs), *captured], dtype)
            carries = results[: self.carries]
            for stack, y in zip(stacks, results[self.carries :], strict=True):
                stack[turn] = y
        return *carries, *stacks


def scanned(
    step: Step,
    firsts: Sequence[Value],
    xs: Sequence[Value],
    length: int,
    *,
    reverse: bool = False,
    recomputes: bool = False,
) -> Sequence[Value]:
    """The outputs of a `Scan` of this step."""
    carries, entries = [parameter(*first.type) for first in firsts], [entry_of(x) for x in xs]
    (body,), captured = closed([*carries, *entries], step(carries, entries))
    return Scan(body, len(firsts), len(xs), length, reverse, recomputes)([*firsts, *xs, *captured])


def entry_of(sequence: Value) -> Value:
    """A parameter for each of its entries in turn."""
    return parameter(sequence.shape[1:], sequence.dtype)
