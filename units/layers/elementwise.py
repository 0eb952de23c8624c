"""What all activations share. Each supplies only its function and its derivative."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.devices.device import Target
from veles_lite.errors import DeviceError
from veles_lite.kernels.launch import Launch, ceil_div, spread
from veles_lite.units.layers.layer import Layer
from veles_lite.units.products.operands import Elementwise


class Activation(Layer):
    """A subclass gives `function` and `derivative` for numpy, and the same two in its kernel `FILE`."""

    VALUE_BY_VALUE = True
    FILE: ClassVar[str | Path]
    """Defines `vec activate(vec x)` and `vec slope(vec x, vec y)`."""
    SLOPE_NEEDS_INPUT: ClassVar[bool] = True
    """False if the derivative follows from the output alone, which spares keeping the input."""

    def function(self, x: Values) -> Values:
        raise NotImplementedError(f"{self} must define function(x)")

    def derivative(self, x: Values, y: Values) -> Values:
        raise NotImplementedError(f"{self} must define derivative(x, y)")

    def constants(self) -> dict[str, object]:
        """The settings that the kernel file uses."""
        return {}

    @property
    def _elementwise(self) -> Elementwise:
        for kind in type(self).__mro__:
            if "FILE" in vars(kind):
                break
            if {"function", "derivative"} & vars(kind).keys():
                raise DeviceError(
                    f"{kind.__name__} defines its function for numpy alone. Give it a kernel FILE of its own, or make "
                    "it with force_numpy=True."
                )
        return Elementwise(self.FILE, self.SLOPE_NEEDS_INPUT, self.constants())

    def numpy_forward(self, x: Values) -> Values:
        return self.function(x)

    def numpy_backward(self, dy: Values) -> Values:
        slope = self.derivative(self._values(self.input), self._values(self.output))
        return np.where(slope == 0, 0, dy * slope)

    def forward_launches(self, target: Target) -> Iterator[Launch]:
        yield self._launch(target, [self.input], self.output, backward=False)

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        if self.input_gradient is not None:
            reads = [self.input if self.SLOPE_NEEDS_INPUT else None, self.output, self.output.gradient]
            yield self._launch(target, reads, self.input_gradient, backward=True)

    def _launch(self, target: Target, reads: list[Array | None], result: Array, *, backward: bool) -> Launch:
        return Launch(
            "activations/elementwise.cl",
            grid=spread(target, ceil_div(result.size, target.width)),
            reads=reads,
            writes=[result],
            constants={"COUNT": result.size, "BACKWARD": backward, **self._elementwise.constants},
            includes=self._elementwise.includes,
        )
