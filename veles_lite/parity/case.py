"""One comparison of a device with numpy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from veles_lite.devices.device import Device, KernelDevice
from veles_lite.errors import MismatchError, VelesError
from veles_lite.flow.unit import Unit
from veles_lite.testing.closeness import TOLERANCE, Limits
from veles_lite.testing.inputs import Input
from veles_lite.testing.parity import Check


@dataclass(frozen=True)
class Outcome:
    unit: str
    case: str
    error: float
    failure: str | None = None


@dataclass(frozen=True)
class Case:
    """The arguments of `check_parity`, under a title."""

    title: str
    make: Callable[[], Unit]
    inputs: dict[str, Input] = field(default_factory=dict)
    firings: int = 1
    needs: frozenset[str] = frozenset()
    """Types that some devices lack."""

    @property
    def unit(self) -> str:
        return type(self.make()).__name__

    def can_run_on(self, device: Device) -> bool:
        return not isinstance(device, KernelDevice) or self.needs <= device.target.types

    def check(self, device: Device, *, isolate: bool = False) -> float:
        return Check(device, Limits(TOLERANCE), isolate_all=isolate).run(self.make, self.inputs, self.firings)

    def attempt(self, device: Device) -> Outcome:
        """Like `check`, but a mismatch or a failing driver doesn't keep the other cases from running."""
        try:
            return Outcome(self.unit, self.title, self.check(device, isolate=device.backend != "cpu"))
        except MismatchError as mismatch:
            return Outcome(self.unit, self.title, mismatch.error, str(mismatch))
        except VelesError as error:
            return Outcome(self.unit, self.title, math.inf, str(error))

    def __str__(self) -> str:
        return f"{self.unit}, {self.title}"
