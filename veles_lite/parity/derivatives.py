"""Cases for second derivatives: a gradient is taken in a `forward`, and the backward pass goes through it."""

from collections.abc import Callable
from typing import Any

from veles_lite import ops
from veles_lite import units as u
from veles_lite.ops import Value
from veles_lite.parity.case import Case
from veles_lite.transforms.grad import grad


class Slope(u.Layer):
    """The gradient of a curved function of a layer's output, by the layer's input."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Value) -> Value:
        slope: Value = grad(lambda x: ops.sum(ops.sin(self.inner(x) + 0.3)))(x)
        return slope


def case(title: str, shape: tuple[int, ...], layers: Callable[[], list[Any]]) -> Case:
    return Case(title, lambda: Slope(u.Sequential(*layers())), {"input": shape})


DERIVATIVE_CASES = [
    case("dense", (37, 2), lambda: [u.FullyConnected(19), u.Tanh(), u.FullyConnected(1)]),
    case("images", (2, 6, 7, 3), lambda: [u.Conv(5, 3, padding=1, bias=False), u.BatchNorm(), u.MaxPooling(2)]),
    case("recurrent", (3, 4, 2), lambda: [u.GRU(5, "last")]),
    case("attention", (2, 7, 6), lambda: [u.LayerNorm(), u.MultiHeadAttention(2, causal=True), u.Softmax()]),
]
