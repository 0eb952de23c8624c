"""The least and the greatest that an integer value can be, as far as its graph shows."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from veles_lite.ops.elementwise import Elementwise, operands_of
from veles_lite.ops.graph import Value
from veles_lite.ops.leaves import Constant, Iota, Scalar
from veles_lite.ops.steps import Steps
from veles_lite.ops.symbolic import extent
from veles_lite.ops.views import Broadcast, Named, View

Bounds = tuple[int, int]
_DEEPEST = 24
# Their extremes lie at the corners of their operands' bounds.
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "maximum": max,
    "minimum": min,
}


def bounds_of(value: Value) -> Bounds:
    known: dict[Value, Bounds] = {}

    def visit(x: Value, depth: int) -> Bounds:
        if x not in known:
            least, most = known[x] = (0, 1) if x.dtype.kind == "b" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
            own = _by_its_operation(x, lambda source: visit(source, depth + 1)) if depth < _DEEPEST else None
            if own is not None and least <= own[0] and own[1] <= most:  # or it may have wrapped
                known[x] = own
        return known[x]

    return visit(value, 0)


def _by_its_operation(x: Value, bounds: Callable[[Value], Bounds]) -> Bounds | None:
    op, inputs = x.node.op, x.node.inputs
    if isinstance(op, Scalar | Constant):
        values = np.asarray(op.compute(x.node))
        return int(values.min()), int(values.max())
    if isinstance(op, Iota):
        return 0, int(op.count) - 1
    if (divisor := _divisor_of_a_remainder(x)) is not None and bounds(divisor)[0] > 0:
        return 0, bounds(divisor)[1] - 1
    if isinstance(op, Elementwise):
        integers = all(source.dtype.kind in "biu" for source in inputs)
        return _of_elementwise(op.name, [*map(bounds, inputs)]) if integers else None
    if isinstance(op, Named) and op.name == "lengths":
        steps = x.node.operands[0].shape[1]
        return (0 if isinstance(steps, Steps) and steps.is_computed else min(1, extent(steps))), extent(steps)
    if isinstance(op, View):
        return bounds(inputs[0])
    if not op.selects():
        return None
    least, most = bounds(inputs[0])
    return min(least, 0), max(most, 0)  # a lookup may give 0


def _divisor_of_a_remainder(x: Value) -> Value | None:
    """b, if x is a - a // b * b."""
    match operands_of(x, "subtract"):
        case a, product:
            match operands_of(product, "multiply"):
                case quotient, b:
                    divided = operands_of(quotient, "floor_divide")
                    if [*map(_unspread, divided)] == [*map(_unspread, (a, b))]:
                        return b
    return None


def _unspread(x: Value) -> int:
    """The identity of what it is a broadcast of."""
    return id(x.node.inputs[0] if isinstance(x.node.op, Broadcast) else x)


def _of_elementwise(name: str, inputs: Sequence[Bounds]) -> Bounds | None:
    if name.startswith("to_") and name != "to_bool":
        return inputs[0]
    if name == "where":
        return min(inputs[1][0], inputs[2][0]), max(inputs[1][1], inputs[2][1])
    if name == "bitwise_and" and (limits := [most for least, most in inputs if least >= 0]):
        return 0, min(limits)
    function = operator.floordiv if name == "floor_divide" and inputs[1][0] > 0 else _MONOTONIC.get(name)
    if function is None:
        return None
    corners = [*itertools.starmap(function, itertools.product(*inputs))]
    return min(corners), max(corners)
