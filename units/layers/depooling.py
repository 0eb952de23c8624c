"""Depooling: the way back through a selecting pool."""

import numpy as np

from veles_lite import ops
from veles_lite.array import Array, Shape
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.flow.links import data_links
from veles_lite.flow.steady import UNLIMITED, Steady
from veles_lite.ops import Value
from veles_lite.ops.elementwise import as_float
from veles_lite.ops.pooling import depool_from, pooling_of
from veles_lite.ops.symbolic import extents
from veles_lite.ops.window import Window
from veles_lite.units.batches.tensor import Offsets, demanded_array, load_batch, origin_of, owner_of, steps_of
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.pooling import PoolingWithOffsets
from veles_lite.units.layers.tracer import current_tracer


class Depooling(Layer):
    """Zeroes an output shaped like `output_shape_source`, and puts each input value at its `output_offset`.

    `Depooling(pool)` links both from a selecting pool; otherwise assign or link them. Offsets are int32 flat
    indices into the whole output. Where they collide, the last input wins, and only it gets a gradient.

    Examples:
        >>> pool = MaxPooling(2)
        >>> Depooling(pool)(pool(np.array([[[1.0], [3], [2], [0]]]))).ravel().tolist()
        [0.0, 3.0, 2.0, 0.0]
    """

    MAPPING = ("depooling",)
    NAME = "depool"
    UNIT_ARGUMENTS = ("pool",)
    SHAPE_ONLY = ("output_shape_source",)

    output_offset: Array
    output_shape_source: Array

    def __init__(
        self,
        pool: PoolingWithOffsets | None = None,
        *,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.demand("output_offset", "output_shape_source")
        if pool is not None:
            if not isinstance(pool, PoolingWithOffsets):
                raise BadFormatError(f"{self}: it needs a pool that stores offsets, such as MaxPooling, not {pool!r}.")
            self.link_attrs(pool, ("output_offset", "input_offset"), ("output_shape_source", "input"))

    def forward(self, x: Value) -> Value:
        tracer, given = current_tracer(), getattr(self, "output_offset", None)
        if isinstance(given, Array) and given in tracer.published:
            offsets, array = tracer.published[given], None
        else:
            array = given = demanded_array(self, "output_offset")
            if isinstance(given, Offsets) and tracer.unit is None:
                tracer.trace.guards.expect(given, "last_call")
                array = given.last_call or given
            if array.dtype != np.int32:
                raise BadFormatError(f"its offsets must be int32, not {array.dtype.name}.")
            offsets = ops.asarray(array)
            offsets.origin = origin_of(given)
        if (pool := pooling_of(offsets)) is None and isinstance(array, Offsets):
            tracer.trace.guards.expect(array, "pooled")  # inputs of two sizes may give offsets of one
            pool = array.pooled
        shape = self._unpooled_shape(x, pool)
        window = pool[0] if pool and extents(pool[1]) == extents(shape) else None
        if array is not None and pooling_of(offsets) is None:
            tracer.trace.before_region(_OffsetCheck(array, window, extents(shape)))
        return depool_from(as_float(x), offsets, window, shape)

    def _unpooled_shape(self, x: Value, pool: tuple[Window | None, Shape] | None) -> Shape:
        link, tracer = dict(data_links(self)).get("output_shape_source"), current_tracer()
        if pool and link and (link.unit, link.name) == (owner_of(self.output_offset), "input"):
            shape = pool[1]
        elif isinstance(source := getattr(self, "output_shape_source", None), Array) and source in tracer.published:
            shape = tracer.published[source].shape
        else:
            shape = load_batch(tracer.trace, demanded_array(self, "output_shape_source")).shape
        return (x.shape[0] if x.shape[0] == shape[0] else int(shape[0]), *shape[1:])


class _OffsetCheck(Steady):
    """Offsets that a pool's kernel wrote are right by construction, and reading them would stall the device."""

    def __init__(self, array: Array, window: Window | None, shape: Shape) -> None:
        self._array, self._window, self._shape, self._checked_writes = array, window, shape, 0

    def steady_firings(self) -> int:
        return UNLIMITED if self._window or self._array.on_host else 0

    def __call__(self) -> None:
        array, window, cells = self._array, self._window, int(np.prod(self._shape))
        if array.host_writes == self._checked_writes and (array.on_host or window):
            return
        offsets = array.peek().ravel()
        if (outside := np.flatnonzero((offsets < 0) | (offsets >= cells))).size:
            raise BadFormatError(
                f"offset {offsets[outside[0]]} (at index {outside[0]}) is outside its {shape_text(self._shape)} "
                f"output, whose cells are 0 to {cells - 1}."
            )
        if window and not window.overlaps:
            taps = window.patches(np.arange(cells).reshape(self._shape), fill=-1)
            is_inside = (taps == offsets.reshape(*taps.shape[:3], 1, 1, -1)).any(axis=(3, 4))
            if (steps := steps_of(array)) is not None:  # the offsets of the padding are zeros
                is_inside |= np.arange(steps.extent)[:, None] >= steps.on_the_host()[:, None, None, None]
            if not is_inside.all():
                raise BadFormatError(
                    f"the offsets of {origin_of(array) or 'its pool'} were overwritten with cells outside its windows. "
                    "For offsets of your own, make a Depooling() without a pool."
                )
        self._checked_writes = array.host_writes
