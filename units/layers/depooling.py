"""Depooling: the way back through a selecting pool."""

from collections.abc import Iterator

import numpy as np

from veles_lite.array import Array, Shape, Values
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError, blame, shape_text
from veles_lite.kernels.launch import Launch, spread
from veles_lite.units.batches.tensor import input_text, lengths_of, owner_of
from veles_lite.units.layers.ends import Ends
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.pooling import SelectingPooling, StoringOffsets


class Depooling(Layer):
    """Zeroes an output shaped like `output_shape_source`, and puts each input value at its `output_offset`.

    `Depooling(pool)` links both from a selecting pool; otherwise assign or link them. Offsets are int32 flat
    indices into the whole output. Where they collide, the last input wins, and only it gets a gradient.
    """

    MAPPING = ("depooling",)
    NAME = "depool"
    UNIT_ARGUMENTS = ("pool",)
    SHAPE_ONLY = ("output_shape_source",)

    output_offset: Array
    output_shape_source: Array

    def __init__(
        self,
        pool: StoringOffsets | None = None,
        *,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.demand("output_offset", "output_shape_source")
        self._owners = Array()
        if pool is not None:
            if not isinstance(pool, StoringOffsets):
                raise BadFormatError(f"{self}: it needs a pool that stores offsets, such as MaxPooling, not {pool!r}.")
            self.link_attrs(pool, ("output_offset", "input_offset"), ("output_shape_source", "input"))

    def output_shape(self, shape: Shape) -> Shape:
        offsets, unpooled = self._array("output_offset"), self._array("output_shape_source").shape
        if offsets.dtype != np.int32:
            raise BadFormatError(f"its offsets must be int32, not {offsets.dtype.name}.")
        owner = owner_of(offsets)
        pool = owner if isinstance(owner, SelectingPooling) and owner.input.shape == unpooled else None
        # A pool's offsets belong to certain pixels and channels, so the same number of values is not enough.
        if offsets.size != self.input.size or (pool and len(shape) == len(unpooled) and shape != offsets.shape):
            origin = f" from {owner.path}" if owner else ""
            raise BadFormatError(
                f"its {shape_text(offsets.shape)} offsets{origin} don't fit its {input_text(self.input)}. "
                "It needs one offset for each value."
            )
        # The pool that made the offsets, if its windows guarantee that none collide.
        self._disjoint_pool = pool if pool and not pool.window.overlaps else None
        self._made_by_pool = isinstance(owner, StoringOffsets) and owner.input.shape == unpooled
        self._checked_writes = 0
        if self._disjoint_pool is None:
            self._owners.allocate(unpooled, np.int32)
        return unpooled

    def _find_ends(self) -> None:
        """Its sequences are as long as they were before the pool."""
        lengths = lengths_of(self.output_shape_source)
        self._ends = Ends(lengths, np.arange(self.output.shape[1] + 1)) if lengths else None
        self.output.lengths = lengths
        if lengths and not self._disjoint_pool:
            raise BadFormatError("on sequences of unequal length, it needs a pool whose windows don't overlap.")

    def prepare(self) -> None:
        super().prepare()
        if self.output_offset._writes and not self._made_by_pool:
            self._check_offsets()

    def run(self) -> None:
        # Offsets that a pool's kernel wrote are right by construction, and reading them would stall the device.
        self._follow_inputs()
        offsets = self.output_offset
        if offsets._writes != self._checked_writes or (offsets._host is None and not self._made_by_pool):
            with blame(self):
                self._check_offsets()
        super().run()

    def numpy_forward(self, x: Values) -> Values:
        owners = self._find_owners()
        return np.where(owners >= 0, x.take(owners), 0).reshape(self.output.shape)

    def numpy_backward(self, dy: Values) -> Values:
        offsets = self.output_offset.read().ravel()
        won = self._find_owners()[offsets] == np.arange(offsets.size)
        return np.where(won, dy.take(offsets), 0).reshape(self.input.shape)

    def forward_launches(self, target: Target) -> Iterator[Launch]:
        if self._disjoint_pool:
            yield self._disjoint_pool._unpool_launch(target, self.input, self.output)
            return
        cells, values = spread(target, self.output.size), spread(target, self.input.size)
        file, constants = "pooling/depool.cl", self._constants()
        yield Launch(file, "disown", grid=cells, writes=[self._owners], constants=constants)
        yield Launch(
            file,
            "claim",
            grid=values,
            reads=[self.output_offset],
            updates=[self._owners],
            constants=constants,
        )
        yield Launch(
            file,
            "place",
            grid=cells,
            reads=[self.input, self._owners],
            writes=[self.output],
            constants=constants,
        )

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        if self.input_gradient is not None:
            yield Launch(
                "pooling/depool.cl",
                "take_back",
                grid=spread(target, self.input.size),
                reads=[
                    self.output.gradient,
                    self.output_offset,
                    None if self._disjoint_pool else self._owners,
                ],
                writes=[self.input_gradient],
                constants=self._constants(),
            )

    def _constants(self) -> dict[str, object]:
        return {
            "INPUTS": self.input.size,
            "OUTPUTS": self.output.size,
            "CAN_COLLIDE": self._disjoint_pool is None,
        }

    def _find_owners(self) -> Values:
        owners = np.full(self.output.size, -1, np.int32)
        np.maximum.at(owners, self.output_offset.read().ravel(), np.arange(self.input.size, dtype=np.int32))
        return owners

    def _check_offsets(self) -> None:
        offsets = self.output_offset.read().ravel()
        outside = np.flatnonzero((offsets < 0) | (offsets >= self.output.size))
        if outside.size:
            raise BadFormatError(
                f"offset {offsets[outside[0]]} (at index {outside[0]}) is outside its {shape_text(self.output.shape)} "
                f"output, whose cells are 0 to {self.output.size - 1}."
            )
        if self._disjoint_pool and not self._disjoint_pool._could_have_chosen(offsets):
            raise BadFormatError(
                f"the offsets of {self._disjoint_pool.path} were overwritten with cells outside its windows. "
                "For offsets of your own, make a Depooling() without a pool."
            )
        self._checked_writes = self.output_offset._writes
