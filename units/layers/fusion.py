"""Which neighbours a layer's kernels take over.

The longest group is depooling → convolution → activation → pooling. Matching goes by structure alone. The units stay
in the graph and still fire, but launch nothing, and the arrays between them never reach memory.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import TypeVar

from veles_lite.array import Array
from veles_lite.flow.readers import Readers
from veles_lite.units.batches.batch_unit import BatchUnit
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.depooling import Depooling
from veles_lite.units.layers.elementwise import Activation
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.pooling import SelectingPooling
from veles_lite.units.products.geometry import Correlation
from veles_lite.units.products.operands import Elementwise

# On a GPU, one work-item holds a whole window in its registers.
_LARGEST_WINDOW = 16

Kind = TypeVar("Kind", bound=Layer)


@dataclass(frozen=True)
class Fusion:
    depooling: Depooling | None = None
    activation: Activation | None = None
    pool: SelectingPooling | None = None


class Fusing(Layer):
    """A layer whose kernels can also do the work of the activation after it."""

    geometry: Correlation | None = None
    """Set if the layer is a correlation, whose kernels can also pool and depool."""

    _fusion = Fusion()
    _unactivated: Array | None = None

    @property
    def _first(self) -> Layer:
        return self._fusion.depooling or self

    @property
    def _last(self) -> Layer:
        return self._fusion.pool or self._fusion.activation or self

    @property
    def _activation(self) -> Elementwise:
        return self._fusion.activation._elementwise if self._fusion.activation else Elementwise()

    def _reset_optimizations(self) -> None:
        super()._reset_optimizations()
        self._fusion, self._unactivated = Fusion(), None

    def _optimize(self, readers: Readers) -> None:
        super()._optimize(readers)
        # A user's subclass with launches of its own knows nothing of its neighbours.
        built_in = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("veles_lite."))
        if self._launches_like(built_in):
            self._fusion = _fuse(self, self.geometry, readers)
        if self._differentiated and self._activation.needs_input:
            self._unactivated = Array.temporary(self._last.output.shape)


def _fuse(layer: Layer, geometry: Correlation | None, readers: Readers) -> Fusion:
    """Find what can join the layer, and take it over. Without a geometry, only an activation can."""
    activation = _follower(layer, Activation, readers)
    pool = depooling = None
    if geometry is not None and not geometry.upsamples and not geometry.depthwise:
        pool = _follower(activation or layer, SelectingPooling, readers)
        if pool and not (_tiles(pool) and _stays_unchanged(pool, readers)):
            pool = None
    if geometry is not None and not geometry.reversed().upsamples and not geometry.depthwise:
        depooling = _depooling_before(layer, readers)
    group = [member for member in (depooling, layer, activation, pool) if member is not None]
    for first, second in itertools.pairwise(group):
        for array in (first.output, first.output.gradient):
            array._lose(f"{first} and {second} are fused")
        for member in (first, second):
            member.fused_into = None if member is layer else layer
            member._pin()
    return Fusion(depooling, activation, pool)


def _follower(layer: Layer, kind: type[Kind], readers: Readers) -> Kind | None:
    for unit in layer._targets:
        if isinstance(unit, kind) and unit._launches_like(kind) and _adjacent(layer, unit, readers):
            return unit
    return None


def _depooling_before(layer: Layer, readers: Readers) -> Depooling | None:
    for unit in layer._sources:
        if isinstance(unit, Depooling) and unit._launches_like(Depooling) and _adjacent(unit, layer, readers):
            pool = unit._disjoint_pool
            branches = isinstance(unit.input, Tensor) and len(unit.input._gradient_writers) > 1
            if pool and _tiles(pool) and unit.input.shape == pool.output.shape and not branches:
                return unit
    return None


def _adjacent(first: Layer, second: Layer, readers: Readers) -> bool:
    """Whether `second` always runs right after `first`, both ways, and nobody else sees what passes between."""
    if second.input is not first.output or list(second._sources) != [first]:
        return False
    if not (first._runs_plainly and second._runs_plainly) or first._ends or second._ends:
        return False
    if first.backward_unit is None:
        backward_fits = second.backward_unit is None or isinstance(first, Depooling)
    else:
        backward_fits = list(first.backward_unit._sources) == [second.backward_unit]
    return backward_fits and all(readers.private(a, (first, second)) for a in (first.output, first.output.gradient))


def _tiles(pool: SelectingPooling) -> bool:
    return pool.window.tiles and math.prod(pool.window.kernel) <= _LARGEST_WINDOW


def _stays_unchanged(pool: SelectingPooling, readers: Readers) -> bool:
    """The backward pass takes the activation's slope from the pool's output, which a user's unit might overwrite."""
    return not pool._differentiated or all(isinstance(unit, BatchUnit) for unit in readers[pool.output])
