"""How an ONNX tensor lies in a layer's output.

Reshapes and transposes change only this view. Values move when an operator needs them in another order, and so a
network of convolutions is transposed once, at its input.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from veles_lite.array import Shape, Values
from veles_lite.onnx.refusals import RefusalError


class BatchAxisError(RefusalError):
    """It works along the axis that was taken for the batch."""


class Dim(NamedTuple):
    """A size and a stride within a sample. The stride 0 stands for the batch."""

    size: int
    stride: int


Axis = tuple[Dim, ...]
"""An axis that a reshape has merged has several dims, the slowest first."""


@dataclass(frozen=True)
class View:
    axes: tuple[Axis, ...]

    @classmethod
    def plain(cls, shape: Shape, batch_axis: int | None) -> View:
        """Of an array whose batch axis is moved to the front."""
        axes = tuple((Dim(size, 0),) if axis == batch_axis else () for axis, size in enumerate(shape))
        return cls(axes).laid_out(range(len(shape)), [1 if axis == batch_axis else n for axis, n in enumerate(shape)])

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(dim.size for dim in axis) for axis in self.axes)

    @property
    def sizes(self) -> list[int]:
        """Within one sample."""
        return [math.prod(dim.size for dim in axis if dim.stride) for axis in self.axes]

    @property
    def batch_axis(self) -> int | None:
        return next((place for place, axis in enumerate(self.axes) if any(not dim.stride for dim in axis)), None)

    @property
    def memory_order(self) -> list[int]:
        return sorted(
            range(len(self.axes)), key=lambda a: -max((dim.stride for dim in self.axes[a]), default=0) or -math.inf
        )

    def within_samples(self, *axes: int) -> list[int]:
        """These axes counted from 0. An operator is to work along them."""
        places = [axis % len(self.axes) for axis in axes]
        if self.batch_axis in places:
            raise BatchAxisError
        return places

    def dims(self, order: Sequence[int]) -> list[Dim]:
        return [dim for axis in order for dim in self.axes[axis] if dim.stride]

    def places(self) -> Values:
        """Where each value of a sample lies, in the tensor's own order."""
        places = np.zeros((), int)
        for dim in self.dims(range(len(self.axes))):
            places = np.add.outer(places, np.arange(dim.size) * dim.stride)
        return places.ravel()

    def laid_out(self, order: Sequence[int], sizes: Sequence[int] | None = None) -> View:
        """The view of values that lie in this order of axes, with new sizes if given. The batch stays where it is."""
        sizes, axes, step = self.sizes if sizes is None else sizes, list(self.axes), 1
        for place in reversed(order):
            old, own = axes[place], (Dim(sizes[place], step),) * (sizes[place] > 1)
            if any(not dim.stride for dim in old[1:-1]):
                raise BatchAxisError
            batch = tuple(dim for dim in old if not dim.stride)
            axes[place], step = batch + own if old[:1] == batch else own + batch, step * sizes[place]
        return View(tuple(axes))

    def transposed(self, order: Sequence[int]) -> View:
        return View(tuple(self.axes[axis] for axis in order))

    def reshaped(self, shape: Sequence[int]) -> View | None:
        """None if the values would have to move first."""
        waiting, axes = _joined([dim for axis in self.axes for dim in axis]), []
        for place, size in enumerate(shape):
            axis: list[Dim] = []
            # A batch of one goes with the axis that it comes before, or else with the last.
            while size > 1 or (waiting[:1] == [Dim(1, 0)] and (not axis or place == len(shape) - 1)):
                dim = waiting.pop(0)
                if size % dim.size:
                    if dim.size % size or not dim.stride:
                        return None
                    waiting.insert(0, Dim(dim.size // size, dim.stride))
                    dim = Dim(size, dim.stride * (dim.size // size))
                axis.append(dim)
                size //= dim.size
            axes.append(tuple(axis))
        return None if waiting else View(tuple(axes))


def require_one_batch(views: Sequence[View]) -> None:
    def place(view: View) -> object:
        return view.batch_axis is not None and (view.batch_axis, view.axes[view.batch_axis][0].stride == 0)

    if len({*map(place, views)}) > 1:
        raise BatchAxisError


def _joined(dims: list[Dim]) -> list[Dim]:
    """With neighbours made one where they are neighbours in memory too."""
    joined: list[Dim] = []
    for dim in dims:
        if joined and dim.stride and joined[-1].stride == dim.size * dim.stride:
            dim = Dim(joined.pop().size * dim.size, dim.stride)
        joined.append(dim)
    return joined
