"""Letting arrays share a buffer when they are never needed at the same time."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from veles_lite.array import Array
from veles_lite.errors import blame
from veles_lite.flow.unit import Repeater, Unit
from veles_lite.kernels.program import Program

# Smaller arrays stay readable, since sharing them would save next to nothing.
_LEAST_BYTES = 64 * 1024


@dataclass
class _Life:
    """From the launch that writes an array to the last that uses it, counted in firing order."""

    array: Array
    first: int
    last: int
    units: list[Unit] = field(default_factory=list)


def share_buffers(programs: Mapping[Unit, Program]) -> None:
    """Give transient arrays their buffers, before the programs are bound."""
    lives = [
        life
        for life in _lives(programs)
        if life.array._device_bytes >= _LEAST_BYTES and all(_follows(unit, life.units[0]) for unit in life.units)
    ]
    buffers: list[list[_Life]] = []
    for life in sorted(lives, key=lambda life: -life.array._device_bytes):
        free = (
            tenants for tenants in reversed(buffers) if all(t.last < life.first or life.last < t.first for t in tenants)
        )
        if (tenants := next(free, None)) is None:
            buffers.append(tenants := [])
        tenants.append(life)
    for largest, *others in buffers:
        device = programs[largest.units[0]].device
        with blame(largest.units[0]):
            buffer = largest.array._reserve(device)
        for life in [largest, *others] if others else []:
            life.array._buffers[device] = buffer
            life.array._lose("its memory serves other arrays too")
            for unit in life.units:
                unit._optimized = True


def _lives(programs: Mapping[Unit, Program]) -> list[_Life]:
    """The transient arrays that are written before they are used."""
    lives: dict[Array, _Life | None] = {}
    launches = ((unit, launch) for unit, program in programs.items() for launch in program.launches)
    for moment, (unit, launch) in enumerate(launches):
        for array in launch.arrays:
            if array is not None and array._transient:
                fresh = array not in launch.reads and array not in launch.updates
                if life := lives.setdefault(array, _Life(array, moment, moment) if fresh else None):
                    life.last = moment
                    life.units.append(unit)
    return [life for life in lives.values() if life and life.last > life.first]


def _follows(later: Unit, earlier: Unit) -> bool:
    """Whether a unit fires only after another has, in the same round: no join or loop lies between them."""
    while later is not earlier and len(later._sources) == 1 and not isinstance(later, Repeater):
        (later,) = later._sources
    return later is earlier
