"""Convolution and deconvolution over images or sequences. Each is the other's input gradient."""

from collections.abc import Iterable

import numpy as np

from veles_lite import settings
from veles_lite.array import Shape, Values
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError, blame
from veles_lite.kernels.launch import Launch
from veles_lite.settings import Padding, Size
from veles_lite.units import products
from veles_lite.units.batches.tensor import input_text
from veles_lite.units.layers.weighted import Weighted
from veles_lite.units.products import host
from veles_lite.units.products.geometry import Correlation
from veles_lite.units.products.operands import Images, Result
from veles_lite.units.window import Sliding, Window, resized


class Convolution(Weighted):
    """What Conv and Deconv share."""

    window: Window
    geometry: Correlation

    def __init__(
        self,
        filters: int,
        kernel: Size = 3,
        stride: Size = 1,
        padding: Padding = 0,
        dilation: Size = 1,
        groups: int = 1,
        *,
        bias: bool = True,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(bias=bias, name=name, force_numpy=force_numpy)
        with blame(self):
            self.filters = settings.whole("filters", filters)
            self.groups = settings.whole("groups", groups)
            self.sliding = Sliding(
                settings.pair("kernel", kernel),
                settings.pair("stride", stride),
                settings.sides(padding),
                settings.pair("dilation", dilation),
            )
            if filters % groups:
                raise BadFormatError(f"its {filters} filters can't be split into {groups} groups.")

    def _narrowing(self, wide_channels: int, narrow_channels: int) -> Correlation:
        """Set up the weights, and give the correlation from the window's wide side to its narrow side."""
        if self.input.shape[-1] % self.groups:
            raise BadFormatError(
                f"the {self.input.shape[-1]} channels of its {input_text(self.input)} can't be split into "
                f"{self.groups} groups."
            )
        shape = (*self.window.kernel, wide_channels // self.groups, narrow_channels)
        self._draw_parameters(shape[-len(self.input.shape) :], self.filters)
        return Correlation.narrowing(self.window, self.input.shape[0], shape, self.groups)

    def product_launches(self, target: Target, x: Images, result: Result) -> Iterable[Launch]:
        return products.correlate(target, self.geometry, x, self.weights, result)

    def input_gradient_launches(self, target: Target, delta: Images, result: Result) -> Iterable[Launch]:
        return products.correlate(target, self.geometry.reversed(), delta, self.weights, result)


class Conv(Convolution):
    """Convolution without flipping, with weights (rows, columns, channels / groups, filters).

    On sequences they have no rows. With `padding="same"` the output is the input divided by the stride, rounded up.
    """

    MAPPING = ("conv",)

    def output_shape(self, shape: Shape) -> Shape:
        self.window = self.sliding.narrowing(self.input)
        self.geometry = self._narrowing(shape[-1], self.filters)
        return resized(shape, self.window.narrow, self.filters)

    def output_lengths(self, lengths: Values) -> Values:
        return self.sliding.narrow_lengths(self.window, lengths)

    def numpy_product(self, x: Values, weights: Values) -> Values:
        return host.narrow(self.window, x, weights, self.groups)

    def numpy_weight_gradient(self, x: Values, dy: Values) -> Values:
        return host.weight_gradient(self.window, x, dy, self.groups)

    def numpy_input_gradient(self, dy: Values, weights: Values) -> Values:
        return host.widen(self.window, dy, weights, self.groups)

    def weight_gradient_launches(self, target: Target, x: Images, delta: Images) -> Iterable[Launch]:
        return products.weight_gradient(target, self.geometry, x, delta, self.live, self.weights.gradient)


class Deconv(Convolution):
    """Transposed convolution, with weights (rows, columns, filters / groups, channels).

    `padding` crops the output, and `output_padding` extends it at the bottom and right. With `padding="same"`
    the output is the input times the stride.
    """

    MAPPING = ("deconv",)

    def __init__(
        self,
        filters: int,
        kernel: Size = 3,
        stride: Size = 1,
        padding: Padding = 0,
        dilation: Size = 1,
        groups: int = 1,
        *,
        output_padding: Size = 0,
        bias: bool = True,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(
            filters, kernel, stride, padding, dilation, groups, bias=bias, name=name, force_numpy=force_numpy
        )
        with blame(self):
            self.output_padding = settings.pair("output_padding", output_padding, least=0)
            limits = map(max, self.sliding.stride, self.sliding.dilation)
            if any(extra >= limit for extra, limit in zip(self.output_padding, limits, strict=True)):
                raise BadFormatError(f"output_padding {output_padding!r} must be less than the stride or the dilation.")

    def output_shape(self, shape: Shape) -> Shape:
        self.window = self.sliding.widening(self.input, self.output_padding)
        self.geometry = self._narrowing(self.filters, shape[-1]).reversed()
        return resized(shape, self.window.wide, self.filters)

    def output_lengths(self, lengths: Values) -> Values:
        axis = self.window.x
        return np.where(lengths > 0, np.maximum(0, axis.wide - (axis.narrow - lengths) * axis.stride), 0)

    def numpy_product(self, x: Values, weights: Values) -> Values:
        return host.widen(self.window, x, weights, self.groups)

    def numpy_weight_gradient(self, x: Values, dy: Values) -> Values:
        return host.weight_gradient(self.window, dy, x, self.groups)

    def numpy_input_gradient(self, dy: Values, weights: Values) -> Values:
        return host.narrow(self.window, dy, weights, self.groups)

    def weight_gradient_launches(self, target: Target, x: Images, delta: Images) -> Iterable[Launch]:
        return products.weight_gradient(target, self.geometry.reversed(), delta, x, self.live, self.weights.gradient)
