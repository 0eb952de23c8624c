"""Which device each unit of a workflow computes on."""

from veles_lite.devices.device import Device
from veles_lite.flow.traced import CompiledUnit, work_of
from veles_lite.flow.unit import Unit, wiring
from veles_lite.selection import open_device


class Placement:
    """Units that give the same name share one device. A bare backend's name means the workflow's, if that is one."""

    def __init__(self, usual: Device) -> None:
        self._usual = usual
        self._opened = {"auto": usual, usual.backend: usual}
        self.devices = {usual}

    def device_of(self, unit: Unit) -> Device:
        """Its own, or that of the nearest workflow around it that has one. A backward pass follows its layer."""
        holder: Unit | None = (work_of(unit).traced_with() if isinstance(unit, CompiledUnit) else None) or unit
        while holder is not None and wiring(holder).own_device is None:
            holder = holder.workflow
        own = self._usual if holder is None else wiring(holder).own_device
        if not isinstance(own, Device):
            name = str(own).strip().lower()
            own = self._opened[name] = self._opened.get(name) or open_device(name)
        self.devices.add(own)
        return own
