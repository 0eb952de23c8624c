"""Pooling over the rows and columns of images, or over the time of sequences."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np

from veles_lite import settings
from veles_lite.array import Array, Shape, Values
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError, blame, shape_text
from veles_lite.kernels.launch import Launch, ceil_div, spread
from veles_lite.settings import Padding, Size
from veles_lite.units.batches.tensor import Tensor, input_text, lengths_of
from veles_lite.units.layers.ends import steps_inside
from veles_lite.units.layers.layer import Layer
from veles_lite.units.window import Sliding, Window, as_images, resized


class Pooling(Layer):
    """`stride` defaults to `kernel`. `ceil_mode` adds a last window that hangs over the edge."""

    NAME = "pool"
    window: Window

    def __init__(
        self,
        kernel: Size = 2,
        stride: Size | None = None,
        padding: Padding = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
        *,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.sliding = Sliding(
                settings.pair("kernel", kernel),
                settings.pair("stride", kernel if stride is None else stride),
                settings.sides(padding),
                settings.pair("dilation", dilation),
            )
        self.ceil_mode = bool(ceil_mode)

    def output_shape(self, shape: Shape) -> Shape:
        self.window = self.sliding.narrowing(self.input, ceil_mode=self.ceil_mode)
        if not (self.window.y.taps_inside().all() and self.window.x.taps_inside().all()):
            raise BadFormatError(
                f"a {shape_text(self.window.kernel[4 - len(shape) :])} window would hold only padding on its "
                f"{input_text(self.input, shape[1:-1])}. Use less padding or dilation."
            )
        return resized(shape, self.window.narrow, shape[-1])

    def output_lengths(self, lengths: Values) -> Values:
        return self.sliding.narrow_lengths(self.window, lengths, ceil_mode=self.ceil_mode)

    def _window_launch(
        self,
        target: Target,
        file: str,
        reads: Sequence[Array | None],
        writes: Sequence[Array | None],
        **constants: object,
    ) -> Launch:
        """A launch with a step for each vector of the first array that it writes."""
        assert writes[0] is not None
        batch, *_, channels = writes[0].shape
        grid = spread(target, writes[0].size // channels * ceil_div(channels, target.width))
        constants |= {"BATCH": batch, "CHANNELS": channels, **self.window.constants()}
        return Launch(file, grid=grid, reads=reads, writes=writes, constants=constants)


class StoringOffsets(Layer):
    """A pool that a Depooling can undo."""

    @cached_property
    def input_offset(self) -> Tensor:
        """int32, shaped like the output."""
        return Tensor(owner=self)

    def prepare(self) -> None:
        super().prepare()
        self.input_offset.allocate(self.output.shape, np.int32)


class SelectingPooling(Pooling, StoringOffsets):
    """Takes one value from each window, and stores its flat index into the whole input in `input_offset`.

    The first of equal values wins, NaN beats every number, and padding never wins.
    """

    RANK: ClassVar[str]
    """`rank`, as an expression of x for the kernels."""

    _stores_offsets = True

    def rank(self, x: Values) -> Values:
        """The measure that the winner has most of."""
        raise NotImplementedError

    def _could_have_chosen(self, offsets: Values) -> bool:
        """Whether each offset lies in its own window."""
        chosen = as_images(offsets.reshape(self.output.shape))[:, :, :, None, None]
        return bool((self._cells() == chosen).any(axis=(3, 4)).all())

    def _drop_offsets(self, why: str) -> None:
        """Don't store the offsets on a device, until the next `initialize`."""
        self._stores_offsets = False
        self.input_offset._lose(why)

    def _reset_optimizations(self) -> None:
        super()._reset_optimizations()
        self._stores_offsets = True
        self.input_offset._restore()

    def _cells(self) -> Values:
        """The flat index under each tap of each window, and -1 in the padding."""
        return self.window.patches(np.arange(self.input.size, dtype=np.int32).reshape(self.input.shape), fill=-1)

    def numpy_forward(self, x: Values) -> Values:
        cells, ranks = self._cells(), self.window.patches(self.rank(x))
        lengths = lengths_of(self.input)
        inside = np.ones(x.shape, bool) & (True if lengths is None else steps_inside(lengths, x.shape[1])[..., None])
        offsets = as_images(np.full(self.output.shape, -1, np.int32))
        best = np.zeros(offsets.shape, x.dtype)
        for ky, kx in np.ndindex(self.window.kernel):
            cell, rank = cells[:, :, :, ky, kx], ranks[:, :, :, ky, kx]
            wins = (cell >= 0) & ((offsets < 0) | (~(rank <= best) & ~np.isnan(best) & inside.take(cell)))
            offsets, best = np.where(wins, cell, offsets), np.where(wins, rank, best)
        self.input_offset.write(offsets.reshape(self.output.shape))
        return x.take(self.input_offset.read())

    def numpy_backward(self, dy: Values) -> Values:
        dx = np.zeros(self.input.size, dy.dtype)
        np.add.at(dx, self.input_offset.read().ravel(), dy.ravel())
        return dx.reshape(self.input.shape)

    def forward_launches(self, target: Target) -> Iterator[Launch]:
        offsets = self.input_offset if self._stores_offsets else None
        reads = [self.input, lengths_of(self.input)]
        constants = {"RANK(x)": f"({self.RANK})", "STORE_OFFSETS": offsets is not None, "RAGGED": reads[1] is not None}
        yield self._window_launch(target, "pooling/select_best.cl", reads, [self.output, offsets], **constants)

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        if self.input_gradient is not None:
            yield self._unpool_launch(target, self.output.gradient, self.input_gradient)

    def _unpool_launch(self, target: Target, narrow: Array, wide: Array) -> Launch:
        return self._window_launch(target, "pooling/unpool.cl", [narrow, self.input_offset], [wide])


class MaxPooling(SelectingPooling):
    """The largest value of each window."""

    MAPPING = ("max_pooling",)
    RANK = "x"

    def rank(self, x: Values) -> Values:
        return x


class MinPooling(SelectingPooling):
    """The smallest value of each window."""

    MAPPING = ("min_pooling",)
    RANK = "-(x)"

    def rank(self, x: Values) -> Values:
        return -x


class MaxAbsPooling(SelectingPooling):
    """The value of each window that is farthest from zero, with its sign."""

    MAPPING = ("max_abs_pooling",)
    RANK = "fabs(x)"

    def rank(self, x: Values) -> Values:
        return np.abs(x)


class AvgPooling(Pooling):
    """The mean of each window. Padding counts as zeros unless `count_padding=False`; overhang never counts."""

    MAPPING = ("avg_pooling",)

    def __init__(
        self,
        kernel: Size = 2,
        stride: Size | None = None,
        padding: Padding = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
        count_padding: bool = True,
        *,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(kernel, stride, padding, dilation, ceil_mode, name=name, force_numpy=force_numpy)
        self.count_padding = bool(count_padding)

    def output_shape(self, shape: Shape) -> Shape:
        pooled = super().output_shape(shape)
        counts = [axis.taps_inside(padding_counts=self.count_padding) for axis in (self.window.y, self.window.x)]
        self._shares = [Array(count.astype(np.float32)) for count in counts]
        self._divisors: Values = np.multiply.outer(*counts)[:, :, None].astype(self.dtype)
        return pooled

    def output_lengths(self, lengths: Values) -> Values:
        if self.ceil_mode or (self.window.x.after and not self.count_padding):
            raise BadFormatError(
                "on sequences of unequal length, every window must count the same number of steps. "
                "Use ceil_mode=False and count_padding=True."
            )
        return super().output_lengths(lengths)

    def numpy_forward(self, x: Values) -> Values:
        means: Values = self.window.patches(x).sum(axis=(3, 4)) / self._divisors
        return means.reshape(self.output.shape)

    def numpy_backward(self, dy: Values) -> Values:
        shares = (as_images(dy) / self._divisors)[:, :, :, None, None]
        patches = np.broadcast_to(shares, (*shares.shape[:3], *self.window.kernel, dy.shape[-1]))
        return self.window.add_patches(patches).reshape(self.input.shape)

    def forward_launches(self, target: Target) -> Iterator[Launch]:
        reads = [self.input, *self._shares]
        yield self._window_launch(target, "pooling/average.cl", reads, [self.output], BACKWARD=False)

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        if self.input_gradient is not None:
            reads = [self.output.gradient, *self._shares]
            yield self._window_launch(target, "pooling/average.cl", reads, [self.input_gradient], BACKWARD=True)
