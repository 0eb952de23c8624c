"""Convolution and deconvolution over images, sequences or volumes."""

import itertools
import math
from collections.abc import Callable

from veles_lite import ops, settings
from veles_lite.errors import BadFormatError, blame
from veles_lite.ops import Value
from veles_lite.ops.graph import input_text
from veles_lite.ops.views import named
from veles_lite.ops.volumes import is_volume, sizes_for
from veles_lite.ops.window import per_axis, require_cells
from veles_lite.settings import Padding, Size
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.holdings import uniform
from veles_lite.units.layers.layer import Layer


class Convolution(Layer):
    """What Conv and Deconv share."""

    STATE = TRAINED = ("weights", "bias")

    weights: Tensor
    bias: Tensor | None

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
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.filters, self.groups = settings.integer("filters", filters), settings.integer("groups", groups)
            self.kernel, self.stride = settings.window_size("kernel", kernel), settings.window_size("stride", stride)
            self.padding, self.dilation = settings.window_sides(padding), settings.window_size("dilation", dilation)
            if filters % groups:
                raise BadFormatError(f"its {filters} filters can't be split into {groups} groups.")
        self.bias = self.bias if bias else None

    def _convolved(self, x: Value, channels: tuple[int, int], convolve: Callable[..., Value], **more: Size) -> Value:
        """`channels` are those of the window's source and of its target."""
        require_cells(x)
        if x.shape[-1] % self.groups:
            raise BadFormatError(
                f"the {x.shape[-1]} channels of its {input_text(x)} can't be split into {self.groups} groups."
            )
        if is_volume(x):
            taps = sizes_for(x, "kernel", self.kernel)
        else:
            taps = per_axis(x, "kernel", settings.pair("kernel", self.kernel))[4 - x.ndim :]
        shape = (*taps, channels[0] // self.groups, channels[1])
        given = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}
        convolve(x, ops.zeros(shape), **given, **more)  # what doesn't fit is refused before any weights are drawn
        init = uniform(1 / math.sqrt(math.prod(shape[:-1])))
        sums = convolve(x, weights := self.parameter("weights", shape, init=init), **given, **more)
        if self.bias is None:
            return sums
        bias = self.parameter("bias", self.filters, init=init)
        if is_volume(x):
            return sums + bias
        return named(sums + bias, "convolution", x, weights, bias, op=sums.node.op)


class Conv(Convolution):
    """Convolution without flipping, with weights (rows, columns, channels / groups, filters).

    On sequences they have no rows. On volumes, (batch, depth, rows, columns, channels), they and the settings have a
    depth before the rows. With `padding="same"` the output is the input divided by the stride, rounded up.

    Args:
        filters: The output's channels.
        kernel: An int, or (rows, columns). So are `stride` and `dilation`.
        stride: The step from one window to the next.
        padding: Zeros around the input: an int, (rows, columns), ((top, bottom), (left, right)), or "same".
        dilation: The step between a kernel's taps.
        groups: Each filter sees only its group of channels. As many groups as channels make it depthwise.
        bias: Whether it adds a trained `bias` for each filter.

    Examples:
        >>> Conv(8, kernel=3, padding=1)(np.ones((2, 6, 6, 3))).shape
        (2, 6, 6, 8)
    """

    MAPPING = ("conv",)

    def forward(self, x: Value) -> Value:
        return self._convolved(x, (x.shape[-1], self.filters), ops.conv)


class Deconv(Convolution):
    """Transposed convolution, with weights (rows, columns, filters / groups, channels).

    `padding` crops the output, and `output_padding` extends it at the bottom and right. With `padding="same"` the
    output is the input times the stride. `filters`, `kernel`, `stride`, `dilation`, `groups` and `bias` are as for
    `Conv`.

    Examples:
        >>> Deconv(8, kernel=4, stride=2, padding=1)(np.ones((2, 6, 6, 3))).shape
        (2, 12, 12, 8)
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
            self.output_padding = settings.window_size("output_padding", output_padding, least=0)
            # Beside a volume's settings, a pair stands for one number.
            extras, strides, dilations = map(itertools.cycle, (self.output_padding, self.stride, self.dilation))
            axes = range(max(map(len, (self.output_padding, self.stride, self.dilation))))
            if any(next(extras) >= max(next(strides), next(dilations)) for _ in axes):
                raise BadFormatError(f"output_padding {output_padding!r} must be less than the stride or the dilation.")

    def forward(self, x: Value) -> Value:
        return self._convolved(x, (self.filters, x.shape[-1]), ops.conv_transpose, output_padding=self.output_padding)
