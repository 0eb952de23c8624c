"""Launches that the caller waits for, and whose arrays and sizes may change from call to call."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from veles_lite.array import Values
from veles_lite.devices.cpu.device import CPUDevice, entry_of
from veles_lite.devices.cpu.pool import BoundLaunch
from veles_lite.devices.device import Kernel

LEAST_SHARED_BYTES = 2**18
"""Launches that read and write less than this in all end before a second thread would be of use."""


class Step(NamedTuple):
    """A launch, with numbered slots in place of its arrays."""

    kernel: Kernel
    slots: Sequence[int | None]
    sizes: Sequence[int]
    groups: int


class Routine:
    """All its launches' arguments lie in one table. Callers hold the device's lock."""

    def __init__(self, device: CPUDevice, steps: Sequence[Step]) -> None:
        self._pool, self._threads = device.pool, device.target.cores
        self._table = np.zeros(sum(len(step.slots) + len(step.sizes) for step in steps), np.int64)
        self._memory: dict[int, Values] = {}
        self.borrowed: list[object] = []
        """Other memory that the table points to. The launches keep it alive."""
        places: dict[int | None, list[int]] = {}
        size_places: list[int] = []
        launches, start = [], 0
        for step in steps:
            middle = start + len(step.slots)
            end = middle + len(step.sizes)
            for place, slot in enumerate(step.slots, start):
                places.setdefault(slot, []).append(place)
            size_places += range(middle, end)
            self._table[middle:end] = step.sizes
            arguments, owners = self._table[start:end], (step.kernel, self._memory, self.borrowed)
            launches.append(BoundLaunch.of(entry_of(step.kernel), arguments, step.groups, self._threads, owners))
            start = end
        self._places = {slot: np.array(own) for slot, own in places.items()}
        self._size_places = np.array(size_places, np.intp)
        self._launches, self._packed = tuple(launches), b"".join(launches)
        self._is_running = False

    def point(self, slot: int, memory: Values) -> None:
        """From now on the slot is this contiguous memory, where it lies."""
        self.finish()
        if slot in self._places:
            self._memory[slot] = memory
            self._table[self._places[slot]] = memory.ctypes.data

    def resize(self, sizes: Values) -> None:
        """Set the sizes of all steps, in their order."""
        self.finish()
        self._table[self._size_places] = sizes
        for launch in self._launches:
            launch.time.value = 0

    def places_of(self, slot: int) -> list[int]:
        """In the table."""
        return self._places[slot].tolist() if slot in self._places else []

    def cells_of(self, slot: int) -> Values:
        """The addresses of those places."""
        return self._table.ctypes.data + 8 * np.array(self.places_of(slot), np.int64)

    @property
    def packed(self) -> Values:
        """The launches, as bytes."""
        return np.frombuffer(self._packed, np.uint8)

    @property
    def addresses(self) -> tuple[int, int]:
        """Of the launches and of the table."""
        return self.packed.ctypes.data, self._table.ctypes.data

    def __len__(self) -> int:
        return len(self._launches)

    def run_alone(self) -> None:
        self._pool.run_alone(self._packed, len(self._launches))

    def run(self) -> None:
        """On all the device's threads."""
        self.start()
        self.finish()

    def start(self) -> None:
        """The workers begin, and the caller joins them in `finish`."""
        if self._launches:
            self._is_running = True
            self._pool.submit(self._launches, self._threads)
            self._pool.flush()

    def finish(self) -> None:
        """A run that was interrupted goes on in the workers, so nothing that it reads may change before this."""
        if self._is_running:
            self._pool.synchronize()
            self._is_running = False


class Crew:
    """A routine for each thread, all with the same steps. Each takes whole pieces of a batch through all of them.

    So a piece stays in one core's cache, and no thread waits for another. Callers hold the device's lock.
    """

    def __init__(self, device: CPUDevice, members: Sequence[Routine], slots: Sequence[int]) -> None:
        """The `slots` are those that hold the pieces."""
        self._pool, self._members = device.pool, members
        self._slots = np.array([number for number, slot in enumerate(slots) for _ in members[0].places_of(slot)])
        self._moves = np.array([(place, 0, 0) for slot in slots for place in members[0].places_of(slot)], np.int64)
        head = [0, 0, len(members[0]), len(self._moves), self._moves.ctypes.data]
        self._table = np.array([*head, *(address for member in members for address in member.addresses)], np.int64)

    def run(self, arrays: Sequence[Values]) -> None:
        """For each slot, a contiguous array with the pieces along its first axis."""
        self._pool.synchronize()  # an interrupted run may still read the table
        moves = [(array.ctypes.data, array.nbytes // len(array)) for array in arrays]
        self._moves[:, 1:] = np.array(moves)[self._slots]
        self._table[:2] = 0, len(arrays[0])
        count, owners = len(self._members), (self._members, self._moves, arrays)
        self._pool.submit([BoundLaunch.of(self._pool.pieces_entry, self._table, count, count, owners)], count)
        self._pool.synchronize()
