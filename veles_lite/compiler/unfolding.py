"""Convolutions of few channels, such as an image's three colours, in words of two bfloat16 or four bytes.

The pixels under a kernel row become the channels of one pixel. So only the row's last word has to be padded.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from veles_lite.compiler.constants import Constants
from veles_lite.compiler.graph import Graph
from veles_lite.kernels.launch import round_up
from veles_lite.ops.assembly import pad
from veles_lite.ops.convolution import Conv
from veles_lite.ops.graph import FLOAT, INT, Node, Value, emit
from veles_lite.ops.leaves import Constant
from veles_lite.ops.narrow import IntegerConv, Unfold
from veles_lite.ops.views import unviewed, with_shape
from veles_lite.ops.window import Axis, Window

_MOST_CHANNELS = 7


def integer_convolution(
    window: Window, x: Value, filters: Value, padding: Value, ahead: Callable[[Value], Value]
) -> Value:
    """An `IntegerConv` of any number of channels. `ahead` gets the filters, once they are whole words."""
    shape = (x.shape[0], *window.target[4 - x.ndim :], filters.shape[0])
    if _gains(window, x, 4):
        window, x = _unfolded(window, x, 4, padding)
        filters = with_shape(filters, (*filters.shape[:-2], 1, filters.shape[-2] * filters.shape[-1]))
    return emit(IntegerConv(window, 1), [in_words(x), ahead(in_words(filters)), padding], shape, INT)


def in_words(levels: Value) -> Value:
    lacking = -levels.shape[-1] % 4
    return pad(levels, [*[(0, 0)] * (levels.ndim - 1), (0, lacking)]) if lacking else levels


def unfold_for_pairs(graph: Graph, constants: Constants) -> Graph:
    """The pass for predictions in bfloat16. It comes before the rounding."""

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        match node.op, inputs:
            case Conv(window, groups=1, transposed=False), [x, weights] if x.dtype == FLOAT and not node.scope.on_host:
                if _gains(window, x, 2) and isinstance(unviewed(weights).node.op, Constant):
                    window, runs = _unfolded(window, x, 2)
                    *rows, columns, channels, filters = weights.shape
                    weights = with_shape(weights, (*rows, 1, columns * channels, filters))
                    lacking = runs.shape[-1] - columns * channels
                    weights = pad(weights, [*[(0, 0)] * (weights.ndim - 2), (0, lacking), (0, 0)])
                    return [emit(Conv(window, 1), [runs, constants.evaluated(weights)], *node.outputs[0].type)]
        return None

    return graph.rewritten(rule)


def _gains(window: Window, x: Value, word: int) -> bool:
    return x.shape[-1] % word != 0 and x.shape[-1] <= _MOST_CHANNELS and window.x.dilation == 1 < window.x.kernel


def _unfolded(window: Window, x: Value, word: int, *padding: Value) -> tuple[Window, Value]:
    """The window that is left, and its source."""
    columns, length = window.x.target, round_up(window.x.kernel * x.shape[-1], word)
    runs = emit(Unfold(window.x), [x, *padding], (*x.shape[:-2], columns, length), x.dtype)
    return Window(window.y, Axis(columns, columns, 1, 1, 1, 0, 0)), runs
