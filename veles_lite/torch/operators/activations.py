"""Activations."""

from veles_lite import ops
from veles_lite.ops.graph import Value
from veles_lite.torch.operators.elementwise import elementwise
from veles_lite.units.layers.activations import gelu, gelu_tanh

elementwise("relu")(lambda x: ops.maximum(x, 0))
elementwise("silu")(lambda x: x * ops.sigmoid(x))


@elementwise("gelu")
def _gelu(x: Value, *, approximate: str = "none") -> Value:
    return {"none": gelu, "tanh": gelu_tanh}[approximate](x)
