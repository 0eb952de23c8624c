"""Who can see an array: what fusion must know before it takes one away."""

from collections import defaultdict
from collections.abc import Iterable

from veles_lite.array import Array
from veles_lite.flow.links import attributes, slots
from veles_lite.flow.unit import Unit


def holders_of_arrays(units: Iterable[Unit]) -> defaultdict[Array, set[Unit]]:
    """For each array, the units that hold it, by link or by assignment."""
    holders: defaultdict[Array, set[Unit]] = defaultdict(set)

    def add(array: object, unit: Unit, name: str) -> None:
        if isinstance(array, Array) and name not in unit.SHAPE_ONLY:
            holders[array].add(unit)

    for unit in units:
        for name, value in attributes(unit).items():
            for item in (
                value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            ):
                add(item, unit, name)
            # Units outside the workflow are found through their links.
            slot = slots(unit).get(name)
            for follower in slot.downstream() if slot is not None and slot.source is None else ():
                add(value, follower.unit, follower.name)
    return holders
