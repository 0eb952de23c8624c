"""Convolutions and pools."""

from typing import Any

from veles_lite import ops
from veles_lite.onnx.running.tensors import transposed
from veles_lite.ops.graph import Value
from veles_lite.torch.operators.table import computes


@computes("conv2d.default")
def _conv(x: Value, weights: Value, bias: Value | None, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    sizes = {"stride": tuple(stride), "padding": tuple(padding), "dilation": tuple(dilation)}
    y = ops.conv(transposed(x, [0, 2, 3, 1]), transposed(weights, [2, 3, 1, 0]), **sizes, groups=groups)
    return transposed(y if bias is None else y + bias, [0, 3, 1, 2])


@computes("max_pool2d")
def _max_pool(x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Any:
    sizes = map(tuple, (kernel, stride or kernel, padding, dilation))
    return transposed(ops.max_pool(transposed(x, [0, 2, 3, 1]), *sizes, ceil_mode)[0], [0, 3, 1, 2])
