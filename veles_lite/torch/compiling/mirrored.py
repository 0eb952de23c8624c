"""Running passes on any device, with a copy of each tensor there that is sent again only when its values differ."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, MutableMapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from veles_lite.array import Array, Values
from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.devices.device import KernelDevice
from veles_lite.torch.compiling.layouts import Layout
from veles_lite.torch.compiling.passes import BACKWARD, FORWARD, Passes

# Values that have changed mostly differ early, and a piece of this size stays in the cache.
_COMPARED_BYTES = 2**18
_WEIGHTS: MutableMapping[Tensor, Array] = WeakIdKeyDictionary()
"""For each parameter, the Array that all programs read it from."""


class Mirrored:
    """The residuals of a forward pass stay in the program's buffers, and get their own only if another comes first.

    Autograd keeps a tiny tensor in their place, the frame, which holds the number that they are kept under.
    """

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._own = {array: Array() for array in [*passes.inputs, *passes.seeds]}
        self._lent: dict[Array, Array] = {}
        self._numbers = itertools.count()
        self._residuals: dict[int, list[Array]] = {}
        self._current: int | None = None
        """Whose residuals the program's buffers hold."""

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """The outputs, and the frame if there is one."""
        passes = self._passes
        with passes.workspace.lock:
            self._move_out()
            self._run(FORWARD, passes.inputs, inputs)
            outputs = [*map(_as_tensor, passes.output_layouts, passes.outputs)]
            if not passes.residuals:
                return outputs, None
            number = self._current = next(self._numbers)
            self._residuals[number] = [Array() for _ in passes.residuals]
            for kept, array in zip(self._residuals[number], passes.residuals, strict=True):
                kept.borrow_from(array)
        lease = np.array([number])
        weakref.finalize(lease, self._residuals.pop, number)
        return outputs, torch.from_numpy(lease)

    def backward(self, frame: Tensor | None, given: Sequence[Tensor]) -> list[Tensor]:
        """The gradients, from the saved inputs and then the seeds."""
        passes = self._passes
        with passes.workspace.lock:
            if frame is not None and (number := int(frame)) != self._current:
                if number not in self._residuals:
                    raise RuntimeError(f"on {passes.device.backend}, a hook for saved tensors must keep those it gets.")
                self._move_out()
                for array, kept in zip(passes.residuals, self._residuals[number], strict=True):
                    array.take_from(kept, passes.device)
                self._current = number
            self._run(BACKWARD, [*(passes.inputs[place] for place in passes.saved), *passes.seeds], given)
            return [_as_tensor(passes.input_layouts[place], array) for place, array in passes.gradients.items()]

    def _move_out(self) -> None:
        if self._current is not None:
            for kept in self._residuals.get(self._current, ()):
                kept.give_back()
        self._current = None

    def _run(self, position: int, arrays: Iterable[Array], tensors: Iterable[Tensor]) -> None:
        device = self._passes.device
        for array, tensor in zip(arrays, tensors, strict=True):
            values = Layout.nearest(tensor).values_of(tensor)
            is_a_weight = isinstance(tensor, torch.nn.Parameter)
            if is_a_weight and isinstance(device, CPUDevice):
                mirror = self._lent[array] = _over(values, self._lent.get(array))
            else:
                mirror = _WEIGHTS.setdefault(tensor, Array()) if is_a_weight else self._own[array]
                _refresh(mirror, values)
            if isinstance(device, KernelDevice):
                mirror.send(device)
            array.follow(mirror)
        for step in self._passes.steps[position]:
            step.run()


def _over(values: Values, earlier: Array | None) -> Array:
    """The cpu device reads a weight where it lies."""
    if earlier is None or earlier.peek().ctypes.data != values.ctypes.data:
        return Array.constant(values)
    return earlier


def _refresh(mirror: Array, values: Values) -> None:
    """A write through `.data` or numpy leaves no mark on a tensor, so only its bytes show whether it has changed."""
    if mirror.layout != (values.shape, values.dtype) or not _are_equal(mirror.peek(), values):
        mirror.allocate(values.shape, values.dtype)
        mirror.hold(values.copy())


def _are_equal(first: Values, second: Values) -> bool:
    one, other = (own.reshape(-1).view(f"u{own.itemsize}") for own in (first, second))
    step = _COMPARED_BYTES // first.itemsize
    return all(np.array_equal(one[at : at + step], other[at : at + step]) for at in range(0, len(one), step))


def _as_tensor(layout: Layout, array: Array) -> Tensor:
    return torch.from_numpy(layout.over(np.ascontiguousarray(array.copy_out()).reshape(-1)))
