"""A program for the cpu device that serves batches of any size and length. See free_sizes.py."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from veles_lite.array import MAX_ELEMENTS, Shape, Values
from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.devices.cpu.routine import LEAST_SHARED_BYTES, Crew, Routine, Step
from veles_lite.devices.device import Kernel
from veles_lite.kernels.free_plan import FreePlan, Port
from veles_lite.kernels.free_sizes import Markers, factors, size_at
from veles_lite.kernels.launch import ceil_div

# A piece's working memory should stay in the cache, unless the weights don't: each piece reads them all.
_LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 2**20, 2**25
# With small weights, each core takes pieces of its own, if there are a few for each.
_CORES_OWN_BYTES, _MOST_CREW_BYTES = 2**18, 2**21
_LEAST_TURNS, _MOST_TURNS = 3, 128
_GOOD_PORT_BYTES = 2**23
# Copying so much takes as long as pointing the launches at it.
_MOST_COPIED_BYTES = 2**16


class _Sizes:
    """Numbers that go by the free sizes."""

    def __init__(self, sizes: Sequence[int], markers: Markers) -> None:
        table = np.array([factors(size, markers) for size in sizes], np.int64).reshape(len(sizes), 1 + len(markers))
        self._constants, self._powers = table[:, 0], table[:, 1:]

    def at(self, actual: Sequence[int]) -> Values:
        sizes: Values = self._constants * np.prod(np.array(actual, np.int64) ** self._powers, axis=1)
        return sizes


class _Workspace:
    """The plan's launches, with memory of their own that grows as needed."""

    def __init__(self, device: CPUDevice, plan: FreePlan, kernels: Sequence[Kernel]) -> None:
        steps = [Step(kernels[own.kernel], own.slots, own.sizes, own.groups) for own in plan.launches]
        self.routine, self._device = Routine(device, steps), device
        self.memory = [np.zeros(0, np.uint8)] * (len(plan.inputs) + len(plan.outputs) + len(plan.temporaries))
        counters = [device.allocate(size) for size in plan.counters]
        for counter in counters[1:]:  # most of the scratch memory is never touched
            counter[:] = 0
        for slot, memory in enumerate([*counters, *plan.constants], len(self.memory)):
            self.routine.point(slot, memory)

    def resize(self, arguments: Values, slot_bytes: Values) -> None:
        for slot, size in enumerate(slot_bytes.tolist()):
            if size > len(self.memory[slot]):
                self.routine.point(slot, memory := self._device.allocate(size))
                self.memory[slot] = memory
        self.routine.resize(arguments)


class FreeProgram:
    """Call it with an array for each input, which holds only values of that input's type. Threads take turns at it.

    A sample's result has the same bits in any batch.
    """

    def __init__(self, device: CPUDevice, plan: FreePlan, kernels: Sequence[Kernel]) -> None:
        """With a kernel for each of the plan's sources."""
        self.plan, self._device, self._kernels, self._lock = plan, device, kernels, device.lock
        self._own, self._ports = _Workspace(device, plan, kernels), [*plan.inputs, *plan.outputs]
        growing = [*([math.prod(shape) * np.dtype(kind).itemsize] for shape, kind in self._ports), *plan.temporaries]
        self._arguments = _Sizes([size for own in plan.launches for size in own.sizes], plan.markers)
        self._tenants = _Sizes([size for sizes in growing for size in sizes], plan.markers)
        self._first_tenants = np.cumsum([0, *map(len, growing[:-1])])
        uses = Counter(slot for own in plan.launches for slot in own.slots)
        self._uses = np.array([uses[slot] for slot in range(len(growing))])
        self._constant_bytes = sum(values.nbytes for values in plan.constants)
        self._timed = next((place for place, port in enumerate(plan.inputs) if plan.markers[1:] == port.shape[1:2]), 0)
        self._piece_rows: dict[tuple[int, int], int] = {}
        # What `_resize` leaves, so that another call with the same shape needs only to copy.
        self._ready_for: Shape | None = None
        self._inputs: list[Values] = []
        self._outputs: list[Values] = []
        self._run = self._own.routine.run_alone
        self._sized_for: tuple[int, ...] | None = None
        self._port_bytes = 0
        """At those sizes."""

    def __call__(self, *inputs: Values) -> list[Values]:
        with self._lock:
            if inputs[self._timed].shape != self._ready_for and not self._get_ready(inputs):
                return self._in_place(inputs)
            for place, own in enumerate(self._inputs):
                own[...] = inputs[place]
            self._run()
            return [*map(np.ndarray.copy, self._outputs)]

    def serves(self, rows: int, steps: int = 0) -> bool:
        plan = self.plan
        if not plan.markers:
            return rows == plan.inputs[0].shape[0]
        if len(plan.markers) > 1 and not plan.least[1] <= steps <= plan.most[1]:
            return False
        return min(rows, self._shared_rows(steps)) >= plan.least[0]

    def takes(self, shapes: Sequence[Shape]) -> bool:
        """Whether inputs of these shapes fit the plan and each other."""
        ports = self.plan.inputs
        if [*map(len, shapes)] != [len(port.shape) for port in ports] or not all(map(all, shapes)):
            return False
        rows, steps = (*shapes[self._timed], 0)[:2]
        return [*shapes] == [self._shape(port, self._sizes(rows, steps)) for port in ports] and self.serves(rows, steps)

    def good_rows(self, steps: int = 0) -> int:
        """A batch that keeps the device busy, and whose inputs and outputs take little memory."""
        ports = self._bytes(self._sizes(1, steps))[: len(self._ports)].sum()
        return max(self._shared_rows(steps), _GOOD_PORT_BYTES // int(ports))

    def _shared_rows(self, steps: int) -> int:
        """Those of a piece that all threads work on."""
        steps = steps if len(self.plan.markers) > 1 else 0
        budget = min(_MOST_PIECE_BYTES, max(_LEAST_PIECE_BYTES, self._constant_bytes))
        return self._rows_within(budget * ceil_div(self._device.target.cores, 2), steps)

    def _rows_within(self, budget: int, steps: int) -> int:
        if not self.plan.markers:
            return self.plan.inputs[0].shape[0]
        if (budget, steps) not in self._piece_rows:
            plan, one = self.plan, self._sizes(1, steps)
            fitting = max(2 * plan.least[0] - 1, budget // int(self._bytes(one).sum()))
            largest = max(size_at(size, plan.markers, one) for size in plan.largest_values)
            self._piece_rows[budget, steps] = min(fitting, plan.most[0], MAX_ELEMENTS // largest)
        return self._piece_rows[budget, steps]

    def _sizes(self, rows: int, steps: int) -> tuple[int, ...]:
        return (rows, steps)[: len(self.plan.markers)]

    def _rows_and_steps(self, inputs: Sequence[Values]) -> tuple[int, int]:
        shape = inputs[self._timed].shape
        return shape[0], shape[1] if len(self.plan.markers) > 1 else 0

    def _get_ready(self, inputs: Sequence[Values]) -> bool:
        """Unless the batch is too large to be copied, or to run at once."""
        self._ready_for = None
        rows, steps = self._rows_and_steps(inputs)
        sizes = self._sizes(rows, steps)
        if rows > self._shared_rows(steps):
            return False
        self._resize(sizes)
        if self._port_bytes > _MOST_COPIED_BYTES:
            return False
        memory = zip(self._ports, self._own.memory, strict=False)
        views = [np.ndarray(self._shape(port, sizes), port.dtype, own) for port, own in memory]
        self._inputs, self._outputs = views[: len(inputs)], views[len(inputs) :]
        self._ready_for = inputs[self._timed].shape
        return True

    def _in_place(self, inputs: Sequence[Values]) -> list[Values]:
        """The kernels read the caller's arrays, and write the results where they lie."""
        plan, (rows, steps) = self.plan, self._rows_and_steps(inputs)
        results = [np.empty(self._shape(port, self._sizes(rows, steps)), port.dtype) for port in plan.outputs]
        for port, y in zip(plan.outputs, results, strict=True):
            if not self._has_rows(port):
                y[...] = 0
        arrays, done = [*inputs, *results], 0
        cores, each = self._device.target.cores, self._rows_within(max(_CORES_OWN_BYTES, self._constant_bytes), steps)
        if cores > 1 and self._constant_bytes <= _MOST_CREW_BYTES and rows >= _LEAST_TURNS * cores * each:
            done = self._by_the_crew(arrays, (rows - plan.least[0] + 1) // each, each, steps)
        self._by_all_threads(arrays, range(done, rows), steps)
        return results

    def _by_the_crew(self, arrays: Sequence[Values], pieces: int, each: int, steps: int) -> int:
        """Returns how many rows are done. It comes back to Python every so often, where signals are handled."""
        (crew, members), sizes = self._crew, self._sizes(each, steps)
        self._device.synchronize()  # an interrupted run may still use the members
        arguments, slot_bytes = self._arguments.at(sizes), self._bytes(sizes)
        slot_bytes[: len(self._ports)] = 0
        for member in members:
            member.resize(arguments, slot_bytes)
        for first in range(0, pieces, most := _MOST_TURNS * len(members)):
            count = min(most, pieces - first)
            with self._parts(arrays, range(first * each, (first + count) * each), count) as parts:
                crew.run(parts)
        return pieces * each

    @cached_property
    def _crew(self) -> tuple[Crew, list[_Workspace]]:
        members = [_Workspace(self._device, self.plan, self._kernels) for _ in range(self._device.target.cores)]
        return Crew(self._device, [member.routine for member in members], range(len(self._ports))), members

    def _by_all_threads(self, arrays: Sequence[Values], rows: range, steps: int) -> None:
        """In pieces of nearly one size."""
        routine = self._own.routine
        try:
            for pieces_left in range(ceil_div(len(rows), self._shared_rows(steps)), 0, -1):
                count = ceil_div(len(rows), pieces_left)
                self._resize(self._sizes(count, steps))
                with self._parts(arrays, rows[:count], 1) as parts:
                    for slot, part in enumerate(parts):
                        routine.point(slot, part)
                    self._run()
                rows = rows[count:]
        finally:
            for slot in range(len(self._ports)):  # so that it lets go of the caller's arrays
                routine.point(slot, self._own.memory[slot])

    @contextmanager
    def _parts(self, arrays: Sequence[Values], rows: range, pieces: int) -> Iterator[list[Values]]:
        """These rows of each port, cut into pieces. Each piece's part of a sum is added at the end."""
        own = slice(rows.start, rows.stop) if self.plan.markers else ...
        parts = [
            np.require(array[own], port.dtype, ["CONTIGUOUS", "ALIGNED"]).reshape(pieces, -1)
            if self._has_rows(port)
            else np.empty((pieces, *port.shape), port.dtype)
            for port, array in zip(self._ports, arrays, strict=True)
        ]
        yield parts
        for port, array, part in zip(self._ports, arrays, parts, strict=True):
            if not self._has_rows(port):
                array += part.sum(axis=0)

    def _resize(self, sizes: tuple[int, ...]) -> None:
        routine = self._own.routine
        routine.finish()  # an interrupted run may still use the memory
        if sizes == self._sized_for:
            return
        self._sized_for, slot_bytes = None, self._bytes(sizes)
        self._own.resize(self._arguments.at(sizes), slot_bytes)
        is_short = slot_bytes @ self._uses + self._constant_bytes < LEAST_SHARED_BYTES
        self._run = routine.run_alone if is_short else routine.run
        self._sized_for, self._port_bytes = sizes, int(slot_bytes[: len(self._ports)].sum())

    def _bytes(self, sizes: Sequence[int]) -> Values:
        """Of each slot that grows."""
        return np.maximum.reduceat(self._tenants.at(sizes), self._first_tenants)

    def _shape(self, port: Port, sizes: Sequence[int]) -> Shape:
        return tuple(size_at(size, self.plan.markers, sizes) for size in port.shape)

    def _has_rows(self, port: Port) -> bool:
        return not self.plan.markers or port.shape[:1] == self.plan.markers[:1]
