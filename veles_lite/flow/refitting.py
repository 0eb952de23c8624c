"""Letting units follow a change of shape between firings, as when the last batch of a pass is smaller."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from veles_lite.array import Array
from veles_lite.flow.unit import Unit, wiring


def allow_any_rows(units: Sequence[Unit]) -> None:
    """A plain unit has no `prepare` to call again, so its arrays take as many rows as it writes."""
    learned = {array for unit in units for array in type(unit).state(unit).values()}
    for unit in (unit for unit in units if not hasattr(unit, "prepare")):
        for array in vars(unit).values():
            if isinstance(array, Array) and array not in learned:
                array.takes_any_rows = True


def note_preparation(unit: Unit) -> None:
    wiring(unit).prepared = {name: _contents(value) for name, value in vars(unit).items()}


def refit(unit: Unit, prepare: Callable[[], object]) -> None:
    """Prepare a unit for other shapes. What comes out as it did last time is a reset, and is undone."""
    running, earlier = dict(vars(unit)), wiring(unit).prepared
    arrays = (item for item in running.values() if isinstance(item, Array) and item.allocated and item.elided is None)
    saved = {array: (array.version, array.peek()) for array in arrays}
    prepare()
    note_preparation(unit)
    for name, fresh in wiring(unit).prepared.items():
        if name not in running or not _equal(fresh, earlier.get(name, ...)):
            continue
        old, new = running[name], vars(unit)[name]
        if not isinstance(new, Array):
            vars(unit)[name] = old
        elif isinstance(old, Array) and old in saved and saved[old][1].shape == new.shape:
            version, values = saved[old]
            if new is not old or new.version != version:
                old.hold(values)
                vars(unit)[name] = old


def _contents(value: Any) -> Any:
    """As far as they can be told without asking a device."""
    if not isinstance(value, Array):
        return value.copy() if isinstance(value, list | dict | set | np.ndarray) else value
    if not value.allocated or value.elided is not None or (value.fresh_on and not value.on_host):
        return object()
    return value.peek() if value.on_host else np.broadcast_to(np.zeros((), value.dtype), value.shape)


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and np.array_equal(first, second)
    is_empty = isinstance(first, list | dict | set) and not first
    return (is_empty or isinstance(first, int | float | str | None)) and bool(first == second)
