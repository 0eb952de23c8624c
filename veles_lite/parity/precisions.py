"""The cases for TF32, bfloat16 and int8, in which dot products and tensor cores meet numpy."""

from collections.abc import Callable

import numpy as np

from veles_lite.array import Array, Shape, Values
from veles_lite.compiler.precision import TrainingPrecision
from veles_lite.data.signature import Signature
from veles_lite.flow.unit import Unit
from veles_lite.models.model import Model
from veles_lite.ops.graph import Value
from veles_lite.parity.case import Case
from veles_lite.parity.fused import FusedLayers
from veles_lite.units import Conv, FullyConnected, Layer, MaxPooling, MeanSquaredError, Sequential
from veles_lite.units.networks.building import build_network


class Quantized(Unit):
    """Predicts with one layer in int8."""

    input: Array

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self._layer, self.output = layer, Array()

    def run(self) -> None:
        x = self.input.read().astype(np.float32)
        self._layer(x, "numpy")  # makes the same weights for any device
        model = Model(build_network([self._layer]), MeanSquaredError(), Signature(x.shape[1:]), self.device, len(x))
        self.output.write(model.in_precision("int8").predict(x))


class Gram(Layer):
    """Each sample's rows times themselves. What an elementwise kernel makes is stored in 16 bits, even if small."""

    def forward(self, x: Value) -> Value:
        doubled = 2 * x
        return 2 * (doubled @ doubled.swapaxes(1, 2))


def rounded_case(precision: TrainingPrecision, title: str, shape: Shape, make: Callable[[], list[Layer]]) -> Case:
    """One product, so that all backends round the very same operands."""

    def network() -> Unit:
        sequential = Sequential(*make())
        sequential.precision = precision
        return sequential

    return Case(f"{precision}, {title}", network, {"input": shape})


def pooled_case(precision: TrainingPrecision, title: str, shape: Shape, make: Callable[[], list[Layer]]) -> Case:
    """A convolution and the pool that is fused into it. Small integers give all backends the same winners."""

    def network() -> Unit:
        fused = FusedLayers(make())
        fused.precision = precision
        return fused

    return Case(
        f"{precision}, {title}", network, {"input": np.random.default_rng(0).integers(-1, 2, shape).astype(np.float32)}
    )


def int8_case(title: str, shape: Shape, make: Callable[[], Layer]) -> Case:
    return Case(f"int8, {title}", lambda: Quantized(make()), {"input": _on_levels(shape)})


def _on_levels(shape: Shape) -> Values:
    """Each sample has its own scale and zero point, and no value lies where rounding could go either way."""
    rng, each = np.random.default_rng(0), (shape[0], *[1] * (len(shape) - 1))
    levels = rng.integers(256, size=shape)
    levels[..., :2] = 0, 255
    values: Values = (levels - rng.integers(256, size=each)) * rng.uniform(0.5, 1, each)
    return values


# All their products go to tensor cores, if there are any. Those copy sizes that are multiples of 8, and gather others.
_PRODUCTS: dict[str, tuple[Shape, Callable[[], list[Layer]]]] = {
    "dense": ((37, 72), lambda: [FullyConnected(40)]),
    "dense, odd sizes": ((19, 38), lambda: [FullyConnected(21)]),
    "stacked matrices": ((2, 24, 40), lambda: [Gram()]),
    "conv": ((2, 7, 6, 16), lambda: [Conv(24, 3, 2, 1)]),
    "conv, odd sizes": ((4, 7, 6, 18), lambda: [Conv(34, 3, 2, 1)]),
}
_PRECISIONS: list[TrainingPrecision] = ["tf32", "bfloat16"]
ROUNDED_CASES = [rounded_case(precision, title, *_PRODUCTS[title]) for precision in _PRECISIONS for title in _PRODUCTS]
ROUNDED_CASES += [
    pooled_case(precision, "conv and pool", (2, 7, 6, 16), lambda: [Conv(16, padding=1), MaxPooling(2)])
    for precision in _PRECISIONS
]

PRECISION_CASES = [
    *ROUNDED_CASES,
    int8_case("dense", (7, 44), lambda: FullyConnected(21)),
    int8_case("conv", (2, 5, 4, 68), lambda: Conv(19, (2, 3), padding=1)),
]
