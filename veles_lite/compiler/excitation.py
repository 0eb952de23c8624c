"""The pass that moves a scale for each sample and channel from large images into the 1×1 weights that follow them.

That is the end of a squeeze-and-excite. Each sample then has weights of its own, and no pass goes over the images.
"""

from __future__ import annotations

from collections.abc import Sequence

from veles_lite.compiler.constants import Constants
from veles_lite.compiler.graph import Graph
from veles_lite.compiler.products.geometry import Correlation
from veles_lite.kernels.free_sizes import Markers, is_free
from veles_lite.ops.convolution import Conv
from veles_lite.ops.elementwise import operands_of
from veles_lite.ops.graph import Node, Value, emit
from veles_lite.ops.leaves import Constant
from veles_lite.ops.narrow import IntegerConv
from veles_lite.ops.products import MatMul
from veles_lite.ops.views import Broadcast, unviewed, with_shape

_PIXELS_FOR_EACH_FILTER = 8
"""With fewer, scaling and packing the weights costs as much as scaling the images."""


def excite_weights(graph: Graph, constants: Constants, free: Markers) -> Graph:
    labelled = {*graph.labels.values()}

    def is_worth_it(node: Node) -> bool:
        if not isinstance(op := node.op, Conv) or isinstance(op, IntegerConv) or op.transposed or node.scope.on_host:
            return False
        scaled, weights = node.inputs
        if not isinstance(unviewed(weights).node.op, Constant) or graph.users[scaled] != [node] or scaled in labelled:
            return False
        geometry = Correlation.of(op.window, int(scaled.shape[0]), weights.shape, op.groups)
        pixels = geometry.y.source * geometry.x.source
        are_many = not is_free(pixels, free) and pixels >= _PIXELS_FOR_EACH_FILTER * geometry.filters
        return geometry.pointwise and are_many and _images_and_scales(scaled) is not None

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if node not in chosen or (factors := _images_and_scales(inputs[0])) is None:
            return None
        (images, scales), (result,) = factors, node.outputs
        samples, (channels, filters) = images.shape[0], inputs[1].shape[-2:]
        # A transposed constant would be gathered at each call.
        weights = constants.evaluated(with_shape(inputs[1], (1, channels, filters)))
        own_weights = with_shape(scales, (samples, channels, 1)) * weights
        rows = with_shape(images, (samples, images.size // (samples * channels), channels))
        sums = emit(MatMul(), [rows, own_weights], (*rows.shape[:2], filters), result.dtype)
        return [with_shape(sums, result.shape)]

    chosen = {*filter(is_worth_it, graph.nodes)}
    return graph.rewritten(rule) if chosen else graph


def _images_and_scales(product: Value) -> tuple[Value, Value] | None:
    if not operands_of(product, "multiply"):
        return None
    one_pixel = (product.shape[0], *(1 for _ in product.shape[1:-1]), product.shape[-1])
    for images, repeated in (product.node.inputs, product.node.inputs[::-1]):
        if isinstance(repeated.node.op, Broadcast) and repeated.node.inputs[0].shape == one_pixel:
            return images, repeated.node.inputs[0]
    return None
