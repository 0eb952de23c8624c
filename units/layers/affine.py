"""Arithmetic with constants, as imported graphs have it."""

from collections.abc import Iterator

from veles_lite.array import Array, Shape, Values
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch, ceil_div, spread
from veles_lite.units.layers.learning import Learning, filled


class Affine(Learning):
    """x × factors + offsets. Neither is trained, and both are shaped like one or more of the input's last axes."""

    MAPPING = ("affine",)
    STATE = STATISTICS = ("factors", "offsets")

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.factors, self.offsets = Array(), Array()

    def output_shape(self, shape: Shape) -> Shape:
        axes = len(self.factors.shape) if self.factors.allocated else 1
        self._set_up("factors", shape[1:][-axes:], filled(1))
        self._set_up("offsets", shape[1:][-axes:], filled(0))
        return shape

    def numpy_forward(self, x: Values) -> Values:
        y: Values = x * self._values(self.factors) + self._values(self.offsets)
        return y

    def numpy_backward(self, dy: Values) -> Values:
        dx: Values = dy * self._values(self.factors)
        return dx

    def forward_launches(self, target: Target) -> Iterator[Launch]:
        yield self._launch(target, self.input, self.output, backward=False)

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        if self.input_gradient is not None:
            yield self._launch(target, self.output.gradient, self.input_gradient, backward=True)

    def _launch(self, target: Target, source: Array, result: Array, *, backward: bool) -> Launch:
        rows, columns = source.size // self.factors.size, self.factors.size
        return Launch(
            "activations/affine.cl",
            grid=spread(target, rows * ceil_div(columns, target.width)),
            reads=[source, self.factors, self.offsets],
            writes=[result],
            constants={"ROWS": rows, "COLUMNS": columns, "BACKWARD": backward},
        )
