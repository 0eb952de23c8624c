"""Normalization by the neighbouring channels, as in AlexNet."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from veles_lite import settings
from veles_lite.array import Array, Values
from veles_lite.devices.device import Target
from veles_lite.errors import blame
from veles_lite.kernels.launch import Launch, ceil_div, spread
from veles_lite.units.layers.layer import Layer


class LocalResponseNorm(Layer):
    """x / (k + alpha × the mean square of `size` neighbouring channels) ** beta"""

    MAPPING = ("local_response_norm",)
    NAME = "norm"

    def __init__(
        self,
        size: int = 5,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        *,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.size = settings.whole("size", size)
            self.alpha, self.beta = settings.number("alpha", alpha), settings.number("beta", beta)
            self.k = settings.number("k", k, least=1e-30)
        self._reach = self.size // 2, (self.size - 1) // 2
        self._bases = Array()

    def numpy_forward(self, x: Values) -> Values:
        y: Values = x * self._numpy_bases(x) ** -self.beta
        return y

    def numpy_backward(self, dy: Values) -> Values:
        x, y = self._values(self.input), self._values(self.output)
        bases = self._numpy_bases(x)
        pulls = self._means(dy * y / bases, self._reach[::-1])
        dx: Values = dy * bases**-self.beta - 2 * self.alpha * self.beta * x * pulls
        return dx

    def forward_launches(self, target: Target) -> Iterator[Launch]:
        self._bases.allocate(self.input.shape)
        yield self._launch(target, [self.input], [self.output, self._bases], backward=False)

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        if self.input_gradient is not None:
            reads = [self.input, self.output, self._bases, self.output.gradient]
            yield self._launch(target, reads, [self.input_gradient], backward=True)

    def _numpy_bases(self, x: Values) -> Values:
        return self.k + self.alpha * self._means(x * x, self._reach)

    def _means(self, values: Values, reach: tuple[int, ...]) -> Values:
        padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(reach[0], reach[1])])
        means: Values = sliding_window_view(padded, self.size, axis=-1).mean(axis=-1)
        return means

    def _launch(self, target: Target, reads: list[Array], writes: list[Array], *, backward: bool) -> Launch:
        rows, columns = self.input.size // self.input.shape[-1], self.input.shape[-1]
        constants = {"ROWS": rows, "COLUMNS": columns, "BEFORE": self._reach[0], "AFTER": self._reach[1]}
        return Launch(
            "normalization/local_response.cl",
            grid=spread(target, rows * ceil_div(columns, target.width)),
            reads=reads,
            writes=writes,
            constants={**constants, "ALPHA": self.alpha, "BETA": self.beta, "K": self.k, "BACKWARD": backward},
        )
