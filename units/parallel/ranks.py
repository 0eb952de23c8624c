"""The processes that share a training."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from veles_lite.array import Values
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError
from veles_lite.selection import open_device

Item = TypeVar("Item")


class Ranks:
    """One process by itself. Among several, all must call the methods that exchange values, in the same order."""

    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, which alone prints and writes."""
        return self.rank == 0

    def rows(self, batch_size: int) -> range:
        """This rank's slice of a batch. The first ranks take what is left over."""
        if batch_size < self.size:
            raise BadFormatError(f"a batch of {batch_size} can't be shared among {self.size} ranks. Use a larger one.")
        each, spare = divmod(batch_size, self.size)
        first = self.rank * each + min(self.rank, spare)
        return range(first, first + each + (self.rank < spare))

    def open_device(self, spec: str, *, replay: bool = True, threads: int | None = None, tune: bool = True) -> Device:
        return open_device(spec, replay=replay, threads=threads, tune=tune)

    def as_device(self, device: Device | str) -> Device:
        return device if isinstance(device, Device) else self.open_device(device)

    def gathered(self, value: Item) -> list[Item]:
        """Every rank's."""
        return [value]

    def from_leader(self, make: Callable[[], Item]) -> Item:
        """What rank 0 makes. The others wait for it."""
        return make()

    def largest(self, numbers: Sequence[int]) -> list[int]:
        """Of each number, the largest that any rank has. It is quick enough for every step."""
        return list(numbers)

    def start_sum(self, values: Values, *, in_background: bool = False) -> Callable[[], None]:
        """Begin to add up all ranks' values in place. Calling the result waits for the sum.

        Sums in the background need to keep their order only among themselves.
        """
        return lambda: None

    def all_reduce(self, values: Values) -> Values:
        total = values.copy()
        self.start_sum(total)()
        return total

    @contextmanager
    def together(self) -> Iterator[None]:
        """For a whole program: an exception in here ends all ranks at once, and is reported once."""
        yield

    def stop_together(self) -> None:
        """All ranks are about to raise, so that none needs ending."""
