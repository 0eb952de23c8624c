"""Memory planning: which array each value lives in, and which arrays can share a buffer."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from veles_lite.array import Array
from veles_lite.compiler.constants import Constants
from veles_lite.compiler.fusion import SMALL_BYTES, Fusion, Group
from veles_lite.compiler.graph import Graph, unshaped
from veles_lite.compiler.patterns import float_operands
from veles_lite.compiler.row_updates import StoreRows
from veles_lite.compiler.sealing import is_sealed
from veles_lite.kernels.launch import Launch, ceil_div
from veles_lite.kernels.number_types import BFLOAT16_BITS
from veles_lite.ops.graph import Node, Value, scoped
from veles_lite.ops.leaves import Constant, Load, Store
from veles_lite.ops.narrow import ROUND_TO_BFLOAT16, Unfold
from veles_lite.ops.views import Reshape


class BufferAssignment:
    """The array of each value that is in memory. A store's value is computed right in its array if that is safe."""

    def __init__(self, graph: Graph, fusion: Fusion, constants: Constants, *, narrow: bool, on_cpu: bool) -> None:
        """If `narrow`, values that are rounded to bfloat16 take 16 bits, unless something needs them as floats."""
        self._constants, self.in_memory = constants, fusion.in_memory
        self._arrays: dict[Value, Array] = {}
        self.groups: list[Group] = []
        """The fusion's, with copies in place of the stores that need one."""
        self.copies: list[Group] = []
        self.mirrors: dict[Array, Array] = {}
        """Labels of values that lie in another array."""
        self._stored_in_place: set[Value] = set()
        self._place_stores(fusion.groups, {*map(unshaped, graph.labels.values())})
        self.labelled: set[Array] = set()
        small = {unshaped(value) for value in graph.labels.values() if 4 * value.size < SMALL_BYTES}
        halved = _narrow_values(self.groups, fusion.fuse, on_cpu) - small - self._arrays.keys() if narrow else set()
        unfolded = (value for group in self.groups for value in group.results if isinstance(value.node.op, Unfold))
        halved |= {value for value in unfolded if unshaped(value.node.inputs[0]) in halved}
        self._arrays |= {value: Array.temporary(value.shape, BFLOAT16_BITS) for value in halved}
        for array, labelled in graph.labels.items():
            if (value := unshaped(labelled)) in self.in_memory and value not in halved:
                if value not in self._arrays and not isinstance(value.node.op, Load | Constant):
                    self._arrays[value] = array
                    self.labelled.add(array)
                else:
                    self.mirrors[array] = self.array(value)

    def array(self, value: Value) -> Array:
        value = value if value in self.in_memory else unshaped(value)
        if value not in self._arrays:
            if isinstance(op := value.node.op, Load | Constant):
                return op.array if isinstance(op, Load) else self._constants.array(value)
            self._arrays[value] = Array.temporary(value.shape, value.dtype)
        return self._arrays[value]

    def wanted(self, value: Value) -> Array | None:
        """For a result that a kernel can leave out."""
        return self.array(value) if value in self.in_memory else None

    def is_stored(self, value: Value) -> bool:
        """Whether it is needed even if no group reads it."""
        visible = value in self._arrays and not self._arrays[value].is_temporary
        return visible or value in self._stored_in_place or any(value in copy.results for copy in self.copies)

    def overwrite_spent_operands(self) -> None:
        """Lets a generated kernel's large result take the place of an operand that nothing reads afterwards.

        A CPU reads a line before it writes it, so that spares one of the kernel's passes.
        """
        last_readers = {value: group for group in self.groups for value in group.inputs}
        private: dict[Value, int] = {}  # with the position that makes each
        for group in self.groups:
            if group.scope.on_host or group.size * 4 < SMALL_BYTES or (group.anchor and not group.takes_an_epilogue):
                continue
            position = group.scope.position
            spent = {old: None for old in group.inputs if private.get(old) == position and last_readers[old] is group}
            for new in [value for value in group.results if value in self.in_memory and value not in self._arrays]:
                private[new] = position
                fitting = (old for old in spent if old.dtype == new.dtype and _overwrites_safely(group, old, new))
                if (old := next(fitting, None)) is not None:
                    self._arrays[new] = self.array(old)
                    del spent[old]

    def _place_stores(self, groups: Sequence[Group], labelled: Collection[Value]) -> None:
        made = {value: place for place, group in enumerate(groups) for value in group.results}
        last_read = {value: place for place, group in enumerate(groups) for value in group.inputs}
        patched = {op.array for group in groups if group.anchor and isinstance(op := group.anchor.op, StoreRows)}
        readers: dict[Array, list[tuple[int, Value]]] = {}
        for place, group in enumerate(groups):
            for value in group.inputs:
                if isinstance(value.node.op, Load):
                    readers.setdefault(value.node.op.array, []).append((place, value))
        for place, group in enumerate(groups):
            if not (group.anchor and isinstance(store := group.anchor.op, Store)):
                self.groups.append(group)
                continue
            value, *rows = group.inputs
            if not rows and isinstance(value.node.op, Load) and value.node.op.array is store.array:
                continue
            # What a later region loads is the new value.
            old = [(at, v) for at, v in readers.get(store.array, []) if v.node.scope.region <= group.scope.region]
            for stale in {v for at, v in old if at > place}:
                self._set_aside(stale, store.array, group)
            if isinstance(store, StoreRows):
                self.groups.append(group)
                continue
            old = [(at, v) for at, v in old if v not in self._arrays]
            # A value of an earlier region mustn't show in the array before this one runs.
            free = (
                value in made and value not in self._arrays and groups[made[value]].scope.region == group.scope.region
            )
            if store.array in patched:  # the value wouldn't last there
                free = free and last_read[value] == place and value not in labelled
            if free and all(at < made[value] or _overwrites_safely(groups[at], v, value) for at, v in old):
                self._arrays[value] = store.array
                self._stored_in_place.add(value)
            else:
                self.groups.append(self._copy(value, group, store.array))

    def _set_aside(self, loaded: Value, array: Array, store: Group) -> None:
        """An old value that is needed after its array is stored to is copied as its region begins."""
        if loaded not in self._arrays:
            with scoped(loaded.node.scope):
                original = Node(Load(array), (), [loaded.type]).outputs[0]
            self.in_memory.add(original)
            self._arrays[loaded] = Array.temporary(loaded.shape, array.dtype)
            region = loaded.node.scope.region
            first = next((at for at, group in enumerate(self.groups) if group.scope.region == region), None)
            beside = store if first is None else self.groups[first]
            self.groups.insert(
                len(self.groups) if first is None else first, self._copy(original, beside, self._arrays[loaded])
            )

    def _copy(self, value: Value, beside: Group, array: Array) -> Group:
        with scoped(beside.scope):
            copy = Node(Reshape(value.shape), [value], [value.type]).outputs[0]
        self._arrays[copy] = array
        self.in_memory.add(copy)
        self.copies.append(Group(beside.scope, results={copy: None}, inputs={value: {()}}, size=value.size))
        return self.copies[-1]


def _narrow_values(groups: Sequence[Group], fuse: bool, on_cpu: bool) -> set[Value]:
    made = (value for group in groups if not group.scope.on_host for value in group.results)
    values = {value for value in made if value.node.op == ROUND_TO_BFLOAT16}
    for group in groups:
        if group.scope.on_host:
            values -= group.inputs.keys()
        elif group.anchor:
            values -= {*float_operands(group.anchor, fuse, on_cpu)}
    return values


def _overwrites_safely(group: Group, old: Value, new: Value) -> bool:
    """Generated statements load each entry before they store that entry."""
    same_index = group.inputs[old] == {()} and new.size == old.size == group.size
    is_generated = group.anchor is None or (group.takes_an_epilogue and is_sealed(group.scope))
    return new in group.results and (group.scope.on_host or (is_generated and same_index))


@dataclass
class _LiveRange:
    """From the launch that writes an array to the last that uses it."""

    array: Array
    first: int
    last: int


class Arena:
    """Buffers for arrays that are never needed at the same time. Programs that never overlap can share an arena."""

    def __init__(self) -> None:
        self._slots: WeakKeyDictionary[Array, None] = WeakKeyDictionary()
        """In their order. A slot goes with the last program that uses it."""

    def assign_slots(
        self, regions: Iterable[Iterable[Launch]], also: Collection[Array], never: Collection[Array], *, lasting: bool
    ) -> dict[Array, Array]:
        """A slot for each large temporary array. With `lasting`, what passes between regions gets none."""
        lives = _lives(regions, also, lasting)
        lives = [life for life in lives if life.array.device_bytes >= SMALL_BYTES and life.array not in never]
        tenants: dict[Array, list[_LiveRange]] = {slot: [] for slot in self._slots}
        for life in sorted(lives, key=lambda life: -life.array.device_bytes):
            fitting = (slot for slot in reversed(tenants) if slot.device_bytes >= life.array.device_bytes)
            free = (s for s in fitting if all(t.last < life.first or life.last < t.first for t in tenants[s]))
            if (slot := next(free, None)) is None:
                slot = Array.zeros([ceil_div(life.array.device_bytes, 4)], np.int32)
            tenants.setdefault(slot, []).append(life)
        self._slots = WeakKeyDictionary(dict.fromkeys(tenants))
        return {life.array: slot for slot, lives in tenants.items() for life in lives}


def _lives(regions: Iterable[Iterable[Launch]], candidates: Collection[Array], lasting: bool) -> list[_LiveRange]:
    """Of the arrays that are written before they are used."""
    lives: dict[Array, _LiveRange | None] = {}
    born: dict[Array, int] = {}
    launches = ((region, launch) for region, own in enumerate(regions) for launch in own)
    for moment, (region, launch) in enumerate(launches):
        for array in filter(None, launch.arrays):
            if array.is_temporary or array in candidates:
                fresh = array not in launch.reads and array not in launch.updates
                if life := lives.setdefault(array, _LiveRange(array, moment, moment) if fresh else None):
                    life.last = moment
                if born.setdefault(array, region) != region and lasting:
                    lives[array] = None
    return [life for life in lives.values() if life]
