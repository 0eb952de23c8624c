"""The pass that gives a GELU in float32 one short function in the place of `erf`, which its gradient shares.

Only what `gelu` itself has traced is changed, since the function has an absolute error, as 1 + erf has.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from veles_lite.array import Values
from veles_lite.compiler.graph import Graph
from veles_lite.ops.elementwise import Elementwise, operands_of
from veles_lite.ops.graph import FLOAT, Node, Value, emit
from veles_lite.ops.leaves import number_of
from veles_lite.ops.views import Named

_LAST_OF_THE_TAIL = 5.75


def _normal_tail(x: Values) -> Values:
    size = np.abs(x.astype(float))
    return np.where(size > _LAST_OF_THE_TAIL, 0, np.vectorize(math.erfc, [float])(size * math.sqrt(0.5)) / 2)


def _bell_over_tail(x: Values) -> Values:
    size = np.minimum(np.abs(x.astype(float)), _LAST_OF_THE_TAIL)
    ratio: Values = np.exp(-size * size / 2) / _normal_tail(size)
    return ratio


# See ocl/activations/gelu.cl.
_NORMAL_TAIL, _BELL_OVER_TAIL = Elementwise("normal_tail", _normal_tail), Elementwise("bell_over_tail", _bell_over_tail)
# With a `where`, an epilogue would be taken for one that masks padding.
_CHANCE_BELOW = Elementwise("chance_below", lambda x, tail: np.where(x < 0, tail, 1 - tail))


def shorten_gelus(graph: Graph) -> Graph:
    """The graph must not be simplified yet, since that drops the names."""
    xs: dict[Value | None, Value] = {}

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if _is_an_argument(node):
            if (x := _beside(inputs[0], "multiply", math.sqrt(0.5))) is not None:
                xs[node.outputs[0]] = x
        elif (x := xs.get(_under_a_chance(node))) is not None:
            return [emit(_CHANCE_BELOW, [x, emit(_NORMAL_TAIL, [x], *x.type)], *x.type)]
        elif (x := xs.get(_under_a_bell(node))) is not None:
            return [emit(_NORMAL_TAIL, [x], *x.type) * emit(_BELL_OVER_TAIL, [x], *x.type)]
        return None

    return graph.rewritten(rule) if any(map(_is_an_argument, graph.nodes)) else graph


def _is_an_argument(node: Node) -> bool:
    """A GELU's x × √½."""
    is_named = isinstance(node.op, Named) and node.op.name == "gelu_argument"
    return is_named and node.outputs[0].dtype == FLOAT and not node.scope.on_host


def _under_a_chance(node: Node) -> Value | None:
    """The u of (1 + erf(u)) / 2."""
    error = _beside(_beside(node.outputs[0], "multiply", 0.5), "add", 1)
    return next(iter(_inputs(error, "erf")), None)


def _under_a_bell(node: Node) -> Value | None:
    """The u of exp(-u × u), as the gradient of `erf` has it."""
    for square in _inputs(node.outputs[0], "exp"):
        match _inputs(square, "multiply"):
            case [negative, u] if any(own is u for own in _inputs(negative, "negative")):
                return u
    return None


def _beside(value: Value | None, name: str, number: float) -> Value | None:
    """The other operand, if the value is this operation with this number."""
    for own, other in (operands, operands[::-1]) if (operands := _inputs(value, name)) else ():
        if (given := number_of(other)) is not None and np.float32(given) == np.float32(number):
            return own
    return None


def _inputs(value: Value | None, name: str) -> Sequence[Value]:
    return () if value is None else operands_of(value, name)
