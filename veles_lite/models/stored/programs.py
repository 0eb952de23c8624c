"""A model's compiled programs on disk, with their packed weights."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.devices.device import StaleBinaryError
from veles_lite.kernels.free_plan import FreeLaunch, FreePlan, Port
from veles_lite.kernels.free_program import FreeProgram
from veles_lite.models.stored import entries
from veles_lite.models.stored.software import software

_RECORDS: dict[str, Any] = {"launches": FreeLaunch, "inputs": Port, "outputs": Port}


class Programs:
    """`identity` is all that the model follows from."""

    def __init__(self, identity: str, device: CPUDevice) -> None:
        self._identity, self._device = identity, device

    def find(self, form: object) -> tuple[FreeProgram, Any] | None:
        """The program for inputs of this form, and the notes that were stored with it."""
        if (stored := entries.find(self._key(form))) is None:
            return None
        try:
            kernels = self._device.load_bundle(stored["kernels"])
        except StaleBinaryError:
            return None
        records = {name: [record(*row) for row in stored["plan"][name]] for name, record in _RECORDS.items()}
        return FreeProgram(self._device, FreePlan(**stored["plan"] | records), kernels), stored["notes"]

    def store(self, form: object, plan: FreePlan, notes: object) -> None:
        if software() is None:  # some of the compiler may have been imported after an edit
            return
        described = {field.name: getattr(plan, field.name) for field in fields(plan)}
        described["sources"] = [("", name) for _, name in plan.sources]
        entries.store(
            self._key(form), {"plan": described, "kernels": self._device.bundle(plan.sources), "notes": notes}
        )

    def _key(self, form: object) -> str:
        device = self._device
        target = {name: sorted(own) if isinstance(own, frozenset) else own for name, own in vars(device.target).items()}
        return repr((self._identity, str(device), device.compiler, target, form))
