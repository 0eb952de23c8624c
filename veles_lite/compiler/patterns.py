"""What the tuned kernels can do besides their own operation. Fusion and lowering both ask here."""

from __future__ import annotations

import math

from veles_lite.compiler.graph import unshaped
from veles_lite.compiler.layouts import Dim, Layout, Path, moving, path_to
from veles_lite.ops.attending import Attention, AttentionGradient
from veles_lite.ops.control.scanning import Scan
from veles_lite.ops.convolution import Conv, WeightGradient
from veles_lite.ops.graph import FLOAT, DType, Node, Value
from veles_lite.ops.narrow import IntegerConv, IntegerMatMul, LargestBytes, Unfold
from veles_lite.ops.pooling import Unpool
from veles_lite.ops.products import MatMul
from veles_lite.ops.recurrence import Recur, RecurGradient
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.slicing import Assemble
from veles_lite.ops.window import Window

# On a GPU, one work-item holds a whole window in its registers.
_LARGEST_WINDOW = 16


def pools_its_target(node: Node, window: Window | None) -> bool:
    """Whether the node is a convolution that can choose within these windows as it finishes its sums."""
    if not isinstance(node.op, Conv) or not _can_pool(
        node, window, node.op.window.source if node.op.transposed else node.op.window.target
    ):
        return False
    return not (node.op.transposed and _is_strided(node.op.window))


def unpooled_operand(node: Node, place: int) -> Node | None:
    """The unpooling that makes this input, if the node can go by its offsets instead."""
    unpool = node.inputs[place].node
    if not isinstance(node.op, Conv | WeightGradient) or not isinstance(unpool.op, Unpool) or unpool.scope.on_host:
        return None
    at_target = place == 1 if isinstance(node.op, WeightGradient) else node.op.transposed
    fits = place < 1 + isinstance(node.op, WeightGradient) and (at_target or not _is_strided(node.op.window))
    size = node.op.window.target if at_target else node.op.window.source
    return unpool if fits and _can_pool(node, unpool.op.window, size) else None


def matrix_layout(node: Node, place: int) -> tuple[Value, Layout] | None:
    """If a matrix product can read this input through its views: what lies under them, and a layout that ends in a
    size and stride for its rows and its columns. One of the two has the stride 1."""
    if not isinstance(node.op, MatMul) or place > 1:
        return None
    value, (base, path) = node.inputs[place], path_to(node.inputs[place])
    stacked = node.inputs[1].ndim > 2
    shape = value.shape if stacked else (value.size // value.shape[-1], value.shape[-1])
    layout = Layout.of(base.size, path).split(shape)
    matrix = [dim for dim in layout.dims[-2:] if dim.size > 1]
    steady = layout.below is None and all(dim.stride > 0 for dim in matrix)
    return (base, layout) if steady and (len(matrix) < 2 or 1 in [dim.stride for dim in matrix]) else None


def turned_weights(node: Node, place: int) -> tuple[Value, Layout] | None:
    """If this input is a recurrent layer's weights and a transposition: what lies under it, and its layout."""
    if not isinstance(node.op, Recur | RecurGradient) or place != 1:
        return None
    base, path = path_to(weights := node.inputs[1])
    layout, (rows, columns) = Layout.of(base.size, path), weights.shape
    return (base, layout) if layout == Layout((Dim(rows, 1), Dim(columns, rows))) else None


def heads_layout(node: Node, place: int) -> tuple[Value, Layout] | None:
    """If attention can read this input through its views: what lies under them, and a size and stride for each of
    its four axes. Only a mask's last one may have another stride than 1."""
    op = node.op.forward if isinstance(node.op, AttentionGradient) else node.op
    if not isinstance(op, Attention) or node.inputs[place].ndim != 4:
        return None
    base, path = path_to(node.inputs[place])
    layout = Layout.of(base.size, path).split(node.inputs[place].shape)
    any_stride = layout.dims[-1].size == 1 or (place == 3 and "mask" in op.options)
    return (base, layout) if layout.below is None and (any_stride or layout.dims[-1].stride == 1) else None


def rows_layout(node: Node, place: int) -> tuple[Value, int, int] | None:
    """If a scan can read this sequence through its views: what lies under them, and its rows' start and stride."""
    if not isinstance(op := node.op, Scan) or not op.carries <= place < op.carries + op.sequences:
        return None
    base, path = path_to(sequence := node.inputs[place])
    layout = Layout.of(base.size, path).split((op.length, sequence.size // op.length))
    turns, row = layout.dims
    return (base, layout.offset, turns.stride) if layout.below is None and (row.size == 1 or row.stride == 1) else None


def operands(node: Node, fuse: bool) -> list[Value]:
    """The values that a tuned kernel needs in memory."""
    needed: list[Value] = []
    for place, value in enumerate(node.inputs):
        if fuse and (unpool := unpooled_operand(node, place)):
            needed += map(unshaped, unpool.inputs)
        else:
            strided = matrix_layout(node, place) or heads_layout(node, place) or rows_layout(node, place)
            strided = strided or turned_weights(node, place)
            needed.append(strided[0] if strided else unshaped(value))
    return needed


def float_operands(node: Node, fuse: bool, on_cpu: bool) -> list[Value]:
    """Those of its `operands` that its kernel can't read as bfloat16."""
    op, needed = node.op, operands(node, fuse)
    if isinstance(op, Assemble | Unfold) or (isinstance(op, MatMul) and (node.inputs[1].ndim == 2 or not on_cpu)):
        return []
    if not isinstance(op, Conv | WeightGradient):
        return needed
    if is_depthwise(op.groups, node.inputs[1] if isinstance(op, Conv) else node.outputs[0]):
        return needed
    if not on_cpu:
        return []
    is_pooled = len(needed) > len(node.inputs)
    return needed if is_pooled else needed[1 + isinstance(op, WeightGradient) :]


def reduction_space(node: Node) -> tuple[tuple[int, int, int], Path]:
    """Its input as (outer, reduced, inner), and the path that brings the reduced axes together."""
    assert isinstance(node.op, Reduce)
    shape, axes = node.inputs[0].shape, node.op.axes
    outer, inner = [axis for axis in range(axes[-1]) if axis not in axes], range(axes[-1] + 1, len(shape))
    first, second, third = (math.prod(int(shape[axis]) for axis in part) for part in (outer, axes, inner))
    return (first, second, third), moving([*outer, *axes, *inner], shape)


def sums_the_columns(product: Node, node: Node) -> bool:
    """Whether the node is a sum that has one result for each of the product's filters, which its epilogue can take."""
    (sums,), op = product.outputs, product.op
    if isinstance(op, MatMul) and (op.ragged or product.inputs[1].ndim > 2):
        return False
    filters, is_sum = int(sums.shape[-1]), isinstance(node.op, Reduce) and node.op.kind == "sum"
    in_floats = node.outputs[0].dtype == sums.dtype == FLOAT
    return is_sum and in_floats and reduction_space(node) == ((1, sums.size // filters, filters), ())


def kernel_type(node: Node) -> DType:
    """What a tuned kernel computes in. Words of bytes, and their sums, are moved as floats."""
    in_words = isinstance(node.op, IntegerMatMul | IntegerConv | LargestBytes | Unfold)
    return FLOAT if in_words else node.inputs[0].dtype


def is_depthwise(groups: int, weights: Value) -> bool:
    return groups > 1 and weights.shape[-2:] == (1, groups)


def _can_pool(node: Node, window: Window | None, size: tuple[int, int]) -> bool:
    assert isinstance(node.op, Conv | WeightGradient)
    weights = node.inputs[1] if isinstance(node.op, Conv) else node.outputs[0]
    if window is None or node.scope.on_host or is_depthwise(node.op.groups, weights):
        return False
    return window.tiles and window.source == size and math.prod(window.kernel) <= _LARGEST_WINDOW


def _is_strided(window: Window) -> bool:
    return window.y.stride > 1 or window.x.stride > 1
