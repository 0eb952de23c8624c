"""The network that an import builds, and the values that its nodes pass on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from veles_lite.array import Array, Shape, Values
from veles_lite.errors import VelesError
from veles_lite.onnx.reading.views import BatchAxisError, View
from veles_lite.onnx.refusals import LONGEST_TABLE, RefusalError, require_room
from veles_lite.ops.graph import FLOAT, DType
from veles_lite.units.layers.holdings import input_names, share_state
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.pooling import MaxPooling
from veles_lite.units.layers.reshaping import Reshape, Transpose
from veles_lite.units.networks.network import Network, Source


@dataclass(frozen=True)
class DataTensor:
    """A tensor that depends on the input."""

    source: Source
    view: View
    dtype: DType = FLOAT
    """What ONNX takes it for. The source may hold integers as floats."""
    needs_truncation: bool = False
    """Whether it was cast to integers, and still has its fractions. An embedding takes it, and refuses those."""

    @property
    def shape(self) -> Shape:
        return self.view.shape


@dataclass(frozen=True)
class Indices:
    """What a pool chose, counted as ONNX does, plus a constant `shift`."""

    pool: MaxPooling
    unpooled: DataTensor
    pooled: DataTensor
    shift: Values

    @property
    def shape(self) -> Shape:
        return self.shift.shape


Value = DataTensor | Indices | Values | None


@dataclass(frozen=True)
class Node:
    kind: str
    inputs: list[Value]
    attributes: dict[str, Any]
    opset: int
    outputs: int = 1

    def tensor(self, place: int = 0, *, integer: bool = False) -> DataTensor:
        value = self.inputs[place]
        if not isinstance(value, DataTensor):
            raise RefusalError("on a pool's indices" if isinstance(value, Indices) else "on a constant")
        if value.dtype != FLOAT and not integer:
            raise RefusalError("on integers")
        return value

    def given(self, place: int, name: str, default: Any = None) -> Any:
        """A constant input, which earlier versions of the operator may have had as an attribute."""
        value = self.inputs[place] if place < len(self.inputs) else None
        if isinstance(value, DataTensor | Indices):
            raise RefusalError(f"with {name} that the input decides")
        return self.attributes.get(name, default) if value is None else value


class Builder:
    def __init__(self, sample: Shape, room: int) -> None:
        self.network, self._input, self._room = Network(), Array.zeros([1, *sample]), room
        self._moved: dict[object, Source] = {}

    def stored(self, source: Source) -> Shape:
        """A sample's shape in memory."""
        return (source.output if source else self._input).shape[1:]

    def fits(self, sizes: Sequence[int]) -> None:
        """Layers hold a table for each axis that they resample, and a constant for each value of a sample."""
        require_room(sizes, self._room)
        require_room([max(sizes, default=1)], LONGEST_TABLE)

    def add(self, layer: Layer, *sources: Source, **state: Values | Array | None) -> Layer:
        for name, values in state.items():
            if isinstance(values, Array):
                share_state(layer, name, values)
            elif values is not None:
                getattr(layer, name).write(np.asarray(values, np.float32))
        known = len(self.network.sources)
        self.network.join(layer, sources)
        # On numpy, initializing only finds the shapes, and refuses what doesn't fit.
        for added in self.network.layers[known:]:
            for name, source in zip(input_names(added), self.network.sources[added], strict=True):
                setattr(added, name, source.output if source else self._input)
            try:
                added.initialize("numpy")
            except VelesError as error:
                raise RefusalError(f"where {error.args[0].rstrip('.')}") from None
            require_room(added.output.shape, self._room)
        return layer

    def apply(self, layer: Layer, tensor: DataTensor) -> DataTensor:
        """For a layer that takes each value by itself."""
        return DataTensor(self.add(layer, tensor.source), tensor.view)

    def materialize(
        self, tensor: DataTensor, order: Sequence[int], shape: Shape | Callable[[Shape], bool], other: Shape = ()
    ) -> Source:
        """The values with their axes in this order, and in this shape.

        `shape` may be a test of the shape that they have. If they fail it, they take the `other`.
        """
        source, dims = tensor.source, tensor.view.dims(order)
        stored = sorted(dims, key=lambda dim: -dim.stride)
        if dims != stored:
            source = self._reshaped(source, tuple(dim.size for dim in stored))
            source = self._once(Transpose(axes := tuple(map(stored.index, dims))), source, axes)
        if callable(shape):
            shape = self.stored(source) if shape(self.stored(source)) else other
        return self._reshaped(source, shape)

    def channels_last(self, tensor: DataTensor) -> Source:
        """From ONNX's (batch, channels, ...) to our sequences, images or volumes."""
        sizes = tensor.view.sizes
        if len(sizes) not in (3, 4, 5):
            raise RefusalError(f"in {len(sizes) - 2} dimensions")
        if sizes[0] > 1 or tensor.view.batch_axis not in (0, None):
            raise BatchAxisError
        return self.materialize(tensor, [0, *range(2, len(sizes)), 1], (*sizes[2:], sizes[1]))

    def channels_first(self, layer: Layer, like: DataTensor) -> DataTensor:
        """Views a channels-last output as ONNX's (batch, channels, ...), without copying."""
        *size, channels = self.stored(layer)
        return DataTensor(layer, like.view.laid_out([0, *range(2, 2 + len(size)), 1], [1, channels, *size]))

    def with_last(
        self, tensor: DataTensor, axes: Sequence[int], ranks: Sequence[int] = (1, 2, 3)
    ) -> tuple[Source, list[int]]:
        """The values with these axes as their last one, and the order that all axes then have."""
        order = [*(axis for axis in tensor.view.memory_order if axis not in axes), *axes]
        last = math.prod(tensor.view.sizes[axis] for axis in axes)
        rows = (math.prod(tensor.view.sizes) // last, last)
        return self.materialize(tensor, order, lambda shape: shape[-1] == last and len(shape) in ranks, rows), order

    def reshape(self, tensor: DataTensor, shape: Sequence[int]) -> DataTensor:
        if (view := tensor.view.reshaped(shape)) is None:
            order = range(len(tensor.shape))
            tensor = replace(
                tensor, source=self.materialize(tensor, order, lambda _: True), view=tensor.view.laid_out(order)
            )
            if (view := tensor.view.reshaped(shape)) is None:
                raise BatchAxisError
        return replace(tensor, view=view)

    def _reshaped(self, source: Source, shape: Shape) -> Source:
        return source if self.stored(source) == shape else self._once(Reshape(shape), source, shape)

    def _once(self, layer: Layer, source: Source, setting: object) -> Source:
        if (key := (type(layer), source, setting)) not in self._moved:
            self._moved[key] = self.add(layer, source)
        return self._moved[key]


Reader = Callable[[Builder, Node], Value | RefusalError | tuple[Value | RefusalError, ...]]


@dataclass(frozen=True)
class Reading:
    """A reader may give a RefusalError in place of an output. That counts only if the output is used."""

    read: Reader
    attributes: dict[str, Sequence[object] | None]
    """Those that it understands, each with the values that it does, or None for all."""


READERS: dict[str, Reading] = {}


def reads(kinds: str, attributes: str = "", **limited: Sequence[object]) -> Callable[[Reader], Reader]:
    def register(read: Reader) -> Reader:
        READERS.update(dict.fromkeys(kinds.split(), Reading(read, {**dict.fromkeys(attributes.split()), **limited})))
        return read

    return register
