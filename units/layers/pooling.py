"""Pooling over the rows and columns of images, the time of sequences, or the three axes of volumes."""

from typing import ClassVar

from veles_lite import ops, settings
from veles_lite.errors import blame
from veles_lite.ops import Value
from veles_lite.ops.elementwise import as_float
from veles_lite.ops.pooling import Criterion, select, select_globally
from veles_lite.ops.window import require_cells
from veles_lite.settings import Padding, Size
from veles_lite.units.batches.tensor import Offsets
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.tracer import current_tracer


class Pooling(Layer):
    """`stride` defaults to `kernel`. `ceil_mode` adds a last window that hangs over the edge."""

    NAME = "pool"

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
            self.kernel = settings.window_size("kernel", kernel)
            self.stride = settings.window_size("stride", kernel if stride is None else stride)
            self.padding, self.dilation = settings.window_sides(padding), settings.window_size("dilation", dilation)
        self.ceil_mode = bool(ceil_mode)

    def _window_settings(self) -> tuple[Size, Size, Padding, Size, bool]:
        return self.kernel, self.stride, self.padding, self.dilation, self.ceil_mode


class PoolingWithOffsets(Layer):
    """A pool that a Depooling can undo."""

    NAME = "pool"
    RANK: ClassVar[Criterion]

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.input_offset = Offsets(owner=self)
        """int32, shaped like the output: each value's flat index into the whole input."""

    def _publish(self, y: Value, offsets: Value) -> Value:
        offsets.origin = self.path if self.name else ""
        current_tracer().published[self.input_offset] = offsets
        return y


class SelectingPooling(Pooling, PoolingWithOffsets):
    """Takes one value from each window. The first of equals wins, NaN beats every number, and padding never wins."""

    def forward(self, x: Value) -> Value:
        return self._publish(*select(self.RANK, as_float(x), *self._window_settings()))


class MaxPooling(SelectingPooling):
    """The largest value of each window.

    It stores where each value came from in `input_offset`, for a `Depooling`.

    Args:
        kernel: An int, (rows, columns), or (depth, rows, columns).
        stride: By default, the kernel.
        padding: As for `Conv`. It never wins.
        dilation: The step between a window's cells.
        ceil_mode: Whether to add a last window that hangs over the edge.

    Examples:
        >>> MaxPooling(2)(np.ones((2, 6, 6, 3))).shape
        (2, 3, 3, 3)
    """

    MAPPING = ("max_pooling",)
    RANK = "max"


class MinPooling(SelectingPooling):
    """The smallest value of each window.

    Its arguments are those of `MaxPooling`.

    Examples:
        >>> MinPooling(2)(np.array([[[1.0], [-3], [2], [0]]])).ravel().tolist()
        [-3.0, 0.0]
    """

    MAPPING = ("min_pooling",)
    RANK = "min"


class MaxAbsPooling(SelectingPooling):
    """The value of each window that is farthest from zero, with its sign.

    Its arguments are those of `MaxPooling`.

    Examples:
        >>> MaxAbsPooling(2)(np.array([[[1.0], [-3], [2], [0]]])).ravel().tolist()
        [-3.0, 2.0]
    """

    MAPPING = ("max_abs_pooling",)
    RANK = "max_abs"


class StochasticPooling(SelectingPooling):
    """In training, one value of each window, drawn with a chance in proportion to it (Zeiler and Fergus, 2013).

    Otherwise it gives the mean under those chances, with the offset of the likeliest value. Negative values have no
    chance, and a window without any gives its largest. Its arguments are those of `MaxPooling`.

    Examples:
        >>> StochasticPooling(2)(np.array([[[1.0], [3]]]), training=False).item()
        2.5
    """

    MAPPING = ("stochastic_pooling",)
    RANK: ClassVar[Criterion] = "max"

    def forward(self, x: Value) -> Value:
        x, window = as_float(x), self._window_settings()
        chosen, offsets = select(self.RANK, x, *window, drawn=self.training)
        if self.training:
            return self._publish(chosen, offsets)
        weights = ops.maximum(x, 0) if self.RANK == "max" else ops.abs(x)
        total = ops.avg_pool(weights, *window)
        mean = ops.avg_pool(weights * x, *window) / ops.where(total > 0, total, 1)
        return self._publish(ops.where(total > 0, mean, chosen), offsets)


class StochasticAbsPooling(StochasticPooling):
    """As `StochasticPooling`, with chances in proportion to the absolute values.

    Examples:
        >>> StochasticAbsPooling(2)(np.array([[[1.0], [-3]]]), training=False).item()
        -2.0
    """

    MAPPING = ("stochastic_abs_pooling",)
    RANK = "max_abs"


class AvgPooling(Pooling):
    """The mean of each window. Padding counts as zeros unless `count_padding=False`; overhang never counts.

    Its other arguments are those of `MaxPooling`.

    Examples:
        >>> AvgPooling(2)(np.array([[[1.0], [-3], [2], [0]]])).ravel().tolist()
        [-1.0, 1.0]
    """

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

    def forward(self, x: Value) -> Value:
        return ops.avg_pool(x, *self._window_settings(), count_padding=self.count_padding)


class GlobalAvgPooling(Layer):
    """The mean of each channel over a whole image, sequence or volume, which leaves (batch, channels).

    Examples:
        >>> GlobalAvgPooling()(np.ones((2, 6, 6, 3))).shape
        (2, 3)
    """

    MAPPING = ("global_avg_pooling",)
    NAME = "pool"

    def forward(self, x: Value) -> Value:
        require_cells(x)
        return ops.mean(x, range(1, x.ndim - 1))


class GlobalSelectingPooling(PoolingWithOffsets):
    """Chooses as a pool with one large window would, and leaves (batch, channels)."""

    def forward(self, x: Value) -> Value:
        return self._publish(*select_globally(self.RANK, as_float(x)))


class GlobalMaxPooling(GlobalSelectingPooling):
    """The largest value of each channel.

    Examples:
        >>> GlobalMaxPooling()(np.ones((2, 6, 6, 3))).shape
        (2, 3)
    """

    MAPPING = ("global_max_pooling",)
    RANK = "max"


class GlobalMinPooling(GlobalSelectingPooling):
    """The smallest value of each channel.

    Examples:
        >>> GlobalMinPooling()(np.ones((2, 6, 6, 3))).shape
        (2, 3)
    """

    MAPPING = ("global_min_pooling",)
    RANK = "min"
