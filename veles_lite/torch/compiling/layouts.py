"""How a tensor lies in memory. Programs take it as it lies, and transpose it inside."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false, make_contiguous_strides_for

from veles_lite.array import Array, Shape, Values
from veles_lite.errors import BadFormatError
from veles_lite.ops.graph import DType, Value
from veles_lite.ops.views import transpose
from veles_lite.torch.graphs import NUMPY_TYPES


@dataclass(frozen=True)
class Layout:
    """It has no gaps and no overlaps."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype

    @classmethod
    def nearest(cls, tensor: torch.Tensor) -> Layout:
        is_dense = is_non_overlapping_and_dense_or_false(tensor)
        strides = tensor.stride() if is_dense else make_contiguous_strides_for(tensor.shape)
        return cls(tuple(tensor.shape), tuple(map(int, strides)), tensor.dtype)

    @cached_property
    def order(self) -> list[int]:
        """The axes, from the outermost in memory. Those of length one stay where they are."""
        long = [axis for axis, size in enumerate(self.shape) if size > 1]
        ordered = iter(sorted(long, key=lambda axis: -self.strides[axis]))
        return [next(ordered) if axis in long else axis for axis in range(len(self.shape))]

    @cached_property
    def numpy_type(self) -> DType:
        return NUMPY_TYPES[self.dtype]

    @cached_property
    def byte_strides(self) -> Shape:
        return tuple(stride * self.dtype.itemsize for stride in self.strides)

    def new_array(self) -> Array:
        return Array.zeros([self.shape[axis] for axis in self.order], self.numpy_type)

    def from_memory(self, value: Value) -> Value:
        return _in_order(value, [*map(self.order.index, range(value.ndim))])

    def to_memory(self, value: Value) -> Value:
        return _in_order(value, self.order)

    def over(self, memory: Values) -> Values:
        return np.ndarray(self.shape, self.numpy_type, memory, 0, self.byte_strides)

    def zeros(self) -> torch.Tensor:
        """numpy's take no memory until they are written."""
        return torch.from_numpy(self.over(np.zeros(math.prod(self.shape), self.numpy_type)))

    def values_of(self, tensor: torch.Tensor) -> Values:
        """In the order of memory, without a copy."""
        return np.from_dlpack(tensor.detach()).transpose(self.order)

    def fitted(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor, or a copy of it in this layout."""
        if tensor.shape != self.shape:
            raise BadFormatError("a tensor has changed its shape between the forward and the backward pass.")
        if tensor.layout is not torch.strided:
            tensor = tensor.to_dense()
        is_plain = tensor.is_cpu and not tensor.is_neg() and not tensor._is_zerotensor()
        if is_plain and tensor.stride() == self.strides and tensor.dtype is self.dtype:
            return tensor
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu").copy_(tensor)


ONE_INT = Layout((1,), (1,), torch.int32)


def _in_order(value: Value, axes: list[int]) -> Value:
    return value if axes == sorted(axes) else transpose(value, axes)
