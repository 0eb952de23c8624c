"""Who can see an array: what fusion and buffer reuse must know before they take one away."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from veles_lite.array import Array
from veles_lite.flow.unit import Unit


class Readers:
    """An index from each array to the units that hold it, by link or by assignment."""

    def __init__(self, units: Iterable[Unit]) -> None:
        self._holders: defaultdict[Array, set[Unit]] = defaultdict(set)
        for unit in units:
            for name, value in unit._attributes().items():
                for item in value if isinstance(value, list | tuple) else [value]:
                    if isinstance(item, Array):
                        self._add(item, unit, name)
                # Units outside the workflow are found through their links.
                slot = unit._slots.get(name)
                if isinstance(value, Array) and slot is not None and slot.source is None:
                    for follower in slot.downstream():
                        self._add(value, follower.unit, follower.name)

    def __getitem__(self, array: Array) -> set[Unit]:
        return self._holders[array]

    def private(self, array: Array, group: Collection[Unit]) -> bool:
        """Whether nobody outside the group has asked for the array's values."""
        return not array.kept and all(unit in group for unit in self[array])

    def _add(self, array: Array, unit: Unit, name: str) -> None:
        if name not in unit.SHAPE_ONLY:
            self._holders[array].add(unit)
