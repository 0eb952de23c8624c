"""Letting arrays share a buffer when they are never needed at the same time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import networkx as nx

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


def share_buffers(units: Sequence[Unit], programs: Mapping[Unit, Program]) -> None:
    """Give transient arrays their buffers, before the programs are bound."""
    follows = _Following(units)
    lives = [
        life
        for life in _lives(programs)
        if life.array._device_bytes >= _LEAST_BYTES and all(follows(unit, life.units[0]) for unit in life.units)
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


class _Following:
    """Whether a unit fires only after another has, in the same round: no join or loop lies between them."""

    def __init__(self, units: Sequence[Unit]) -> None:
        forest: nx.DiGraph[Unit | str] = nx.DiGraph()
        for unit in units:
            single = len(unit._sources) == 1 and not isinstance(unit, Repeater)
            forest.add_edge(next(iter(unit._sources)) if single else "root", unit)
        self._entered = {unit: i for i, unit in enumerate(nx.dfs_preorder_nodes(forest, "root"))}
        self._left = {unit: i for i, unit in enumerate(nx.dfs_postorder_nodes(forest, "root"))}

    def __call__(self, later: Unit, earlier: Unit) -> bool:
        return self._entered[earlier] <= self._entered[later] and self._left[later] <= self._left[earlier]
