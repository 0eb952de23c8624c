"""One norm over many values."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from veles_lite.array import Values
from veles_lite.ops.elementwise import promote
from veles_lite.ops.graph import FLOAT, Gradients, Node, Operand, Operation, Value, emit
from veles_lite.ops.leaves import as_value
from veles_lite.ops.masks import masked


@dataclass(frozen=True)
class SumOfSquares(Operation):
    """Its inputs may have any shapes, and its output is a scalar."""

    def compute(self, node: Node, *inputs: Values) -> Values:
        return np.asarray(sum(np.square(x, dtype=np.float64).sum() for x in inputs))

    def gradient(self, node: Node, dy: Value) -> Gradients:
        return [2 * dy * x for x in node.inputs]


def sum_of_squares(values: Iterable[Operand]) -> Value:
    """The sum of the squares of all entries of all these values."""
    inputs = [masked(x) for x in promote(*values, least=FLOAT)]
    return emit(SumOfSquares(), inputs, ()) if inputs else as_value(0.0)
