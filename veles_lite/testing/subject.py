"""What `check_parity` asks of a unit, a function or a workflow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from veles_lite.array import Values
from veles_lite.devices.device import Device
from veles_lite.testing.inputs import Inputs


class Label(NamedTuple):
    unit: str
    firing: int
    array: str


@dataclass
class Run:
    """One run of a subject. What it has put in `results` stays there if it raises."""

    device: Device
    inputs: Inputs
    place: Callable[[Device], Device]
    """Gives what stands for a device that a unit has chosen for itself."""
    results: dict[Label, Values] = field(default_factory=dict)


class Subject:
    """Its first run is the reference."""

    name: str
    unreached: Sequence[str] = ()
    """The units with kernels that have not fired."""

    def observe(self, run: Run) -> None:
        """Fill in the run's results, in the order in which they were computed."""
        raise NotImplementedError

    def unit_by_unit(self) -> "Subject | None":
        """The same without fusion, if that can tell which of its units differs."""
        return None
