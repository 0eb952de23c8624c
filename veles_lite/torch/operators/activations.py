"""Activations. Where it can, a gradient goes by the output, so that the input needn't be kept."""

from veles_lite import ops
from veles_lite.ops.graph import Value
from veles_lite.torch.operators.elementwise import elementwise, pointwise, with_gradient
from veles_lite.torch.operators.shapes import along_channels
from veles_lite.torch.operators.table import computes
from veles_lite.units.layers.activations import gelu, gelu_tanh

elementwise("relu")(lambda x: ops.maximum(x, 0))
elementwise("silu")(lambda x: x * ops.sigmoid(x))
elementwise("mish")(lambda x: x * ops.tanh(ops.softplus(x)))
elementwise("log_sigmoid")(lambda x: -ops.softplus(-x))
elementwise("threshold")(lambda x, threshold, fill: ops.where(x <= threshold, fill, x))
elementwise("_prelu_kernel")(lambda x, slopes: ops.where(x > 0, x, x * slopes))
computes("log_sigmoid_forward")(lambda x: [pointwise(lambda x: -ops.softplus(-x), x), ops.zeros_like(x)])


@computes("prelu")
def _prelu(x: Value, slopes: Value) -> Value:
    slopes = along_channels(slopes, x) if x.ndim > 1 else ops.reshape(slopes, ())
    return pointwise(lambda x, slopes: ops.where(x > 0, x, x * slopes), x, slopes)


@elementwise("gelu")
def _gelu(x: Value, *, approximate: str = "none") -> Value:
    return {"none": gelu, "tanh": gelu_tanh}[approximate](x)


@elementwise("hardtanh")
def _hardtanh(x: Value, low: float, high: float) -> Value:
    y = ops.clip(x, low, high)
    return with_gradient(y, lambda dy, y, x: [ops.where((y <= low) | (y >= high), 0, dy)], x)


elementwise("hardsigmoid")(lambda x: _hardtanh(x + 3, 0, 6) / 6)
elementwise("hardswish")(lambda x: x * _hardtanh(x + 3, 0, 6) / 6)
elementwise("relu6")(lambda x: _hardtanh(x, 0, 6))


@elementwise("leaky_relu")
def _leaky_relu(x: Value, leak: float) -> Value:
    y = ops.where(x > 0, x, x * leak)
    return with_gradient(y, lambda dy, y, x: [dy * ops.where(y > 0, 1.0, leak)], x) if leak > 0 else y


@elementwise("elu")
def _elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    # The branch that isn't taken mustn't overflow, since its slope is multiplied by zero.
    return ops.where(x > 0, x * scale, ops.expm1(ops.where(x > 0, 0, x) * input_scale) * (alpha * scale))


elementwise("celu")(lambda x, alpha: _elu(x, alpha, 1, 1 / alpha))


@elementwise("softplus")
def _softplus(x: Value, beta: float, threshold: float) -> Value:
    return ops.where(x * beta > threshold, x, ops.softplus(x * beta) / beta)
