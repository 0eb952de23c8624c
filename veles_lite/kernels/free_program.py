"""A program for the cpu device that serves batches of any size and length. See free_sizes.py."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from veles_lite.array import MAX_ELEMENTS, Shape, Values
from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.devices.cpu.routine import LEAST_SHARED_BYTES, Routine, Step
from veles_lite.devices.device import Kernel
from veles_lite.kernels.free_sizes import Markers, factors, size_at
from veles_lite.kernels.launch import ceil_div

# A piece's working memory should stay in the cache, unless the weights don't: each piece reads them all.
_LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 2**20, 2**25
# Copying so much takes as long as pointing the launches at it.
_MOST_COPIED_BYTES = 2**16


class Port(NamedTuple):
    """An input or an output. An output whose first axis isn't the batch is a sum over the samples."""

    shape: Shape
    dtype: str


class FreeLaunch(NamedTuple):
    kernel: int
    """Its place among the plan's sources."""
    slots: tuple[int | None, ...]
    sizes: tuple[int, ...]
    groups: int


@dataclass(frozen=True)
class FreePlan:
    """Plain data. Shapes and sizes are those of the `markers`: the batch's, and the time's if that is free too.

    Slots are numbered through the inputs, the outputs, the temporaries, the counters and the constants.
    """

    markers: Markers
    least: tuple[int, ...]
    most: tuple[int, ...]
    """The range of each free size. A larger batch runs in pieces."""
    sources: Sequence[tuple[str, str]]
    """Each kernel's text and name."""
    launches: Sequence[FreeLaunch]
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    temporaries: Sequence[Sequence[int]]
    """For each, the bytes of all the arrays that take turns in it."""
    counters: Sequence[int]
    """The bytes of each slot that starts as zeros, and has one size."""
    constants: Sequence[Values]
    largest_values: Sequence[int]
    """Sizes that a kernel must be able to index."""


class _Sizes:
    """Numbers that go by the free sizes."""

    def __init__(self, sizes: Sequence[int], markers: Markers) -> None:
        table = np.array([factors(size, markers) for size in sizes], np.int64).reshape(len(sizes), 1 + len(markers))
        self._constants, self._powers = table[:, 0], table[:, 1:]

    def at(self, actual: Sequence[int]) -> Values:
        sizes: Values = self._constants * np.prod(np.power(actual, self._powers), axis=1)
        return sizes


class FreeProgram:
    """Call it with an array for each input, which holds only values of that input's type. Threads take turns at it.

    A sample's result has the same bits in any batch.
    """

    def __init__(self, device: CPUDevice, plan: FreePlan, kernels: Sequence[Kernel]) -> None:
        """With a kernel for each of the plan's sources."""
        self.plan, self._device, self._lock = plan, device, device.lock
        steps = [Step(kernels[own.kernel], own.slots, own.sizes, own.groups) for own in plan.launches]
        self._routine, self._ports = Routine(device, steps), [*plan.inputs, *plan.outputs]
        growing = [*([math.prod(shape) * np.dtype(kind).itemsize] for shape, kind in self._ports), *plan.temporaries]
        fixed = [*map(self._zeros, plan.counters), *plan.constants]
        for slot, memory in enumerate(fixed, len(growing)):
            self._routine.point(slot, memory)
        self._arguments = _Sizes([size for own in plan.launches for size in own.sizes], plan.markers)
        self._tenants = _Sizes([size for sizes in growing for size in sizes], plan.markers)
        self._first_tenants = np.cumsum([0, *map(len, growing[:-1])])
        self._memory = [np.zeros(0, np.uint8)] * len(growing)
        self._uses = np.bincount(
            [slot for own in plan.launches for slot in own.slots if slot is not None], minlength=len(growing)
        )[: len(growing)]
        self._constant_bytes = sum(values.nbytes for values in plan.constants)
        self._timed = next((place for place, port in enumerate(plan.inputs) if plan.markers[1:] == port.shape[1:2]), 0)
        self._piece_rows: dict[tuple[int, ...], int] = {}
        # The state that `_resize` leaves. A call with the same shape needs only to copy.
        self._ready_for: Shape | None = None
        self._inputs: list[Values] = []
        self._outputs: list[Values] = []
        self._run = self._routine.run_alone

    def __call__(self, *inputs: Values) -> list[Values]:
        with self._lock:
            if inputs[self._timed].shape != self._ready_for and not self._get_ready(inputs):
                return self._in_pieces(inputs)
            for own, given in zip(self._inputs, inputs, strict=True):
                own[...] = given
            self._run()
            return [own.copy() for own in self._outputs]

    def serves(self, rows: int, steps: int = 0) -> bool:
        plan = self.plan
        if len(plan.markers) > 1 and not plan.least[1] <= steps <= plan.most[1]:
            return False
        return min(rows, self.piece_rows(steps)) >= plan.least[0]

    def piece_rows(self, steps: int = 0) -> int:
        """How many samples it takes at once."""
        time = (steps,) * (len(self.plan.markers) - 1)
        if time not in self._piece_rows:
            plan, budget = self.plan, min(_MOST_PIECE_BYTES, max(_LEAST_PIECE_BYTES, self._constant_bytes))
            cores = self._device.target.cores
            fitting = max(2 * plan.least[0] - 1, budget * ceil_div(cores, 2) // int(self._bytes((1, *time)).sum()))
            largest = max(size_at(size, plan.markers, (1, *time)) for size in plan.largest_values)
            self._piece_rows[time] = min(fitting, plan.most[0], MAX_ELEMENTS // largest)
        return self._piece_rows[time]

    def _sizes_of(self, inputs: Sequence[Values]) -> tuple[int, ...]:
        return inputs[self._timed].shape[: len(self.plan.markers)]

    def _get_ready(self, inputs: Sequence[Values]) -> bool:
        """Unless the batch is too large to be copied, or to run at once."""
        self._ready_for = None
        rows, *time = sizes = self._sizes_of(inputs)
        if rows > self.piece_rows(*time) or self._bytes(sizes)[: len(self._ports)].sum() > _MOST_COPIED_BYTES:
            return False
        self._resize(sizes)
        self._ready_for = inputs[self._timed].shape
        return True

    def _in_pieces(self, inputs: Sequence[Values]) -> list[Values]:
        """The kernels read the caller's arrays and write the results where they lie."""
        plan, routine = self.plan, self._routine
        rows, *time = sizes = self._sizes_of(inputs)
        results = [np.empty(self._shape(port, sizes), port.dtype) for port in plan.outputs]
        totals = {place: np.zeros_like(y) for place, y in enumerate(results) if not self._has_rows(plan.outputs[place])}
        pieces, start, last_rows = ceil_div(rows, self.piece_rows(*time)), 0, 0
        try:
            for left in range(pieces, 0, -1):
                piece = slice(start, start := start + ceil_div(rows - start, left))
                if last_rows != (last_rows := piece.stop - piece.start):
                    self._resize((last_rows, *time))
                for slot, (port, x) in enumerate(zip(plan.inputs, inputs, strict=True)):
                    routine.point(slot, np.require(x[piece], port.dtype, ["CONTIGUOUS", "ALIGNED"]))
                for place, y in enumerate(results):
                    routine.point(len(inputs) + place, y if place in totals else y[piece])
                self._run()
                for place, total in totals.items():
                    total += results[place]
        finally:
            for slot in range(len(self._ports)):  # so that it lets go of the caller's arrays
                routine.point(slot, self._memory[slot])
        return [totals.get(place, y) for place, y in enumerate(results)]

    def _resize(self, sizes: Sequence[int]) -> None:
        needed = self._bytes(sizes)
        for slot, size in enumerate(needed.tolist()):
            if size > len(self._memory[slot]):
                self._routine.point(slot, memory := self._device.allocate(size))
                self._memory[slot] = memory
        self._routine.resize(self._arguments.at(sizes))
        views = [
            np.ndarray(self._shape(port, sizes), port.dtype, memory)
            for port, memory in zip(self._ports, self._memory, strict=False)
        ]
        self._inputs, self._outputs = views[: len(self.plan.inputs)], views[len(self.plan.inputs) :]
        is_short = needed @ self._uses + self._constant_bytes < LEAST_SHARED_BYTES
        self._run = self._routine.run_alone if is_short else self._routine.run

    def _bytes(self, sizes: Sequence[int]) -> Values:
        """Of each slot that grows."""
        return np.maximum.reduceat(self._tenants.at(sizes), self._first_tenants)

    def _shape(self, port: Port, sizes: Sequence[int]) -> Shape:
        return tuple(size_at(size, self.plan.markers, sizes) for size in port.shape)

    def _has_rows(self, port: Port) -> bool:
        return port.shape[:1] == self.plan.markers[:1]

    def _zeros(self, size: int) -> Any:
        memory = self._device.allocate(size)
        memory[:] = 0
        return memory
