"""The pass that makes a border of zeros a part of the convolution's own padding, so that no image is copied.

Nets that come from TensorFlow pad each image before they convolve it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from veles_lite.compiler.graph import Graph
from veles_lite.kernels.free_sizes import Markers, is_free
from veles_lite.ops.convolution import Conv
from veles_lite.ops.graph import Node, Value, emit
from veles_lite.ops.pending import transposed
from veles_lite.ops.slicing import Assemble
from veles_lite.ops.views import Transpose
from veles_lite.ops.window import Axis, Window


def fold_borders(graph: Graph, free: Markers) -> Graph:
    def is_worth_it(node: Node) -> bool:
        """A weight gradient would need the padded images anyway."""
        if type(node.op) is not Conv or node.op.transposed or node.scope.on_host:
            return False
        is_fixed = not any(is_free(size, free) for size in node.inputs[0].shape[1:])
        has_other_users = any(type(user.op) is not Conv for user in graph.users[node.inputs[0]])
        return is_fixed and not has_other_users and _inside(node.op.window, node.inputs[0]) is not None

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if node not in chosen or not isinstance(node.op, Conv) or not (inside := _inside(node.op.window, inputs[0])):
            return None
        window, images = inside
        return [emit(replace(node.op, window=window), [images, inputs[1]], *node.outputs[0].type)]

    chosen = {*filter(is_worth_it, graph.nodes)}
    return graph.rewritten(rule) if chosen else graph


def _inside(window: Window, padded: Value) -> tuple[Window, Value] | None:
    """The images without their border, and the window over those. The border may lie under a transposition."""
    view = padded.node.op if isinstance(padded.node.op, Transpose) else None
    assembly = padded.node.inputs[0].node if view else padded.node
    if not isinstance(op := assembly.op, Assemble) or op.fill != 0 or len(op.places) != 1 or padded.ndim != 4:
        return None
    samples, rows, columns, channels = (op.places[0].ranges[axis] for axis in (view.axes if view else range(4)))
    if (samples, channels) != (range(padded.shape[0]), range(padded.shape[3])):
        return None
    y, x = _over(window.y, rows), _over(window.x, columns)
    if y is None or x is None:
        return None
    (images,) = assembly.inputs
    return Window(y, x), transposed(images, view.axes) if view else images


def _over(axis: Axis, cells: range) -> Axis | None:
    """With only these of its source cells, if every window still meets one."""
    before, after = axis.before + cells.start, axis.after + axis.source - cells.stop
    if not cells or cells.step != 1 or max(before, after) > axis.reach:
        return None
    return replace(axis, source=len(cells), before=before, after=after)
