"""Layers that pass their values on as they are."""

import math
from collections.abc import Sequence

from veles_lite import settings
from veles_lite.errors import BadFormatError, blame, shape_text
from veles_lite.ops import Value
from veles_lite.ops.graph import input_text
from veles_lite.ops.sizes import time_axes
from veles_lite.units.layers.layer import Layer


class Identity(Layer):
    """The input, unchanged. Without a Backward unit, it is where a gradient stops.

    Examples:
        >>> Identity()(np.ones((2, 3))).shape
        (2, 3)
    """

    MAPPING = ("identity",)

    def forward(self, x: Value) -> Value:
        return x


class Flatten(Identity):
    """Each sample as one row.

    Examples:
        >>> Flatten()(np.ones((2, 6, 6, 3))).shape
        (2, 108)
    """

    MAPPING = ("flatten",)

    def forward(self, x: Value) -> Value:
        return x.reshape(x.shape[0], -1)


class Reshape(Identity):
    """Each sample in another `shape`, which leaves out the batch. One size may be -1, for the rest.

    Examples:
        >>> Reshape((4, -1))(np.ones((2, 12))).shape
        (2, 4, 3)
    """

    MAPPING = ("reshape",)

    def __init__(self, shape: int | Sequence[int], *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        sizes = list(shape) if isinstance(shape, tuple | list) else [shape]
        with blame(self):
            self.shape = tuple(-1 if size == -1 else settings.integer("each size but -1", size) for size in sizes)
            if self.shape.count(-1) > 1 or not self.shape:
                raise BadFormatError(f"shape must have at least one size, and at most one -1, not {shape!r}.")

    def forward(self, x: Value) -> Value:
        count = x.padded_size // len(x)
        sample = [count // abs(math.prod(self.shape)) if size == -1 else size for size in self.shape]
        if math.prod(sample) != count:
            raise BadFormatError(
                f"each sample of its {input_text(x)} has {count:,} values, which don't make "
                f"{shape_text(self.shape)}. The shape leaves out the batch."
            )
        return x.reshape(x.shape[0], *sample)


class Transpose(Layer):
    """Each sample with its axes in another `order`: (1, 2, 0) takes channels from the front to the back.

    Examples:
        >>> Transpose((1, 2, 0))(np.ones((2, 3, 6, 5))).shape
        (2, 6, 5, 3)
    """

    MAPPING = ("transpose",)

    def __init__(self, order: Sequence[int], *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        if not isinstance(order, tuple | list) or set(order) != set(range(len(order))):
            raise BadFormatError(f"{self}: order must name each axis of a sample once, from 0, not {order!r}.")
        self.order = tuple(map(int, order))

    def forward(self, x: Value) -> Value:
        if x.ndim != 1 + len(self.order):
            raise BadFormatError(f"its order {self.order} doesn't fit its {input_text(x)}. It leaves out the batch.")
        if time_axes(x.shape):
            raise BadFormatError("it can't transpose sequences of unequal length.")
        return x.transpose(0, *(1 + axis for axis in self.order))
