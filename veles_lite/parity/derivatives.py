"""Cases for second derivatives: a gradient is taken in a `forward`, and the backward pass goes through it."""

from collections.abc import Callable
from typing import Any

from veles_lite import ops
from veles_lite.ops import Value
from veles_lite.parity.case import Case
from veles_lite.transforms.grad import grad
from veles_lite.units import (
    BatchNorm,
    Conv,
    FullyConnected,
    Layer,
    LayerNorm,
    MaxPooling,
    MultiHeadAttention,
    Sequential,
    Softmax,
    Tanh,
)  # fmt: skip


class Slope(Layer):
    """The gradient of a curved function of a layer's output, by the layer's input."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Value) -> Value:
        slope: Value = grad(lambda x: ops.sum(ops.sin(self.inner(x) + 0.3)))(x)
        return slope


def case(title: str, shape: tuple[int, ...], layers: Callable[[], list[Any]]) -> Case:
    return Case(title, lambda: Slope(Sequential(*layers())), {"input": shape})


DERIVATIVE_CASES = [
    case("dense", (37, 2), lambda: [FullyConnected(19), Tanh(), FullyConnected(1)]),
    case("conv, norm, pool", (2, 6, 7, 3), lambda: [Conv(5, 3, padding=1, bias=False), BatchNorm(), MaxPooling(2)]),
    case("attention", (2, 7, 6), lambda: [LayerNorm(), MultiHeadAttention(2, causal=True), Softmax()]),
]
