"""State in the variables of a source's `read` and a sink's `write`, which run on threads of their own."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from enum import Enum
from pathlib import PurePath
from queue import Queue
from types import SimpleNamespace
from typing import Any

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.errors import BadFormatError
from veles_lite.flow.library_values import fingerprint, hides_its_place
from veles_lite.flow.unit import Unit
from veles_lite.flow.variables import Variables, name_in_code, variable_of
from veles_lite.snapshot import Snapshot
from veles_lite.transforms.places import is_a_library
from veles_lite.units.pipelines.keeper import Keeper, Part
from veles_lite.units.pipelines.uses import Uses

_LOG = logging.getLogger("veles_lite.run")
_FIXED = int, float, str, bytes, type(None), range, PurePath, Enum, np.generic, np.dtype, np.memmap, logging.Logger


class End:
    """The variables of a function that may be state. Data that it only reads isn't, nor is what it only collects."""

    def __init__(self, owner: Unit, function: Callable[..., Any] | None) -> None:
        if function is not None and not is_a_library(type(function).__module__):
            function = function.__call__  # type: ignore[operator]  # so that the object is a variable
        self._pipeline, self.unit = owner.workflow, Unit(name=owner.name)
        vars(self.unit)["TRANSIENT"] = vars(owner).get("TRANSIENT", ())
        self.variables = Variables([self.unit, function])
        uses, values = Uses(self.variables.codes), self.variables.values()
        self.writes_to_arrays = uses.writes_to_arrays()
        collections = [name for name, value in values.items() if uses.only_collects(name, value)]
        self.collections = [*map(name_in_code, collections)]
        self.variables.leave_out(
            name for name, value in values.items() if name in collections or not self._may_be_state(name, value, uses)
        )

    def _may_be_state(self, name: str, value: Any, uses: Uses) -> bool:
        if uses.assigns(name):
            return True
        if type(value) in (list, dict) and uses.only_indexes(name):
            value = tuple(value.values() if isinstance(value, dict) else value)
        return self._may_change(value)

    def _may_change(self, value: object) -> bool:
        if isinstance(value, _FIXED):
            return False
        if isinstance(value, tuple):
            return any(map(self._may_change, value))
        if isinstance(value, np.ndarray):
            return self.writes_to_arrays
        if isinstance(value, Unit):  # a stage has a keeper of its own
            return value.workflow is not self._pipeline
        if isinstance(value, list | dict | set | SimpleNamespace | Queue | Array):
            return True
        return not is_a_library(type(value).__module__) or hides_its_place(value) or fingerprint(value) is not None


class EndKeeper(Keeper):
    def __init__(self, end: End) -> None:
        self._data: dict[int, object] = {}
        self._is_finding_data = not end.writes_to_arrays
        super().__init__(Part(end.unit), end.variables)
        self._is_finding_data = False

    def may_change(self) -> bool:
        return True

    def _captured(self) -> Snapshot:
        while True:
            try:
                return super()._captured()
            except RuntimeError as error:  # `read` is changing a container, and will soon have read far enough ahead
                if "during iteration" not in str(error):
                    raise

    def _is_rewritten(self, holder: object, array: Array | Values, is_new: bool) -> bool:
        """Data is known by its identity, since it may be too large to compare."""
        if isinstance(array, np.memmap) or (self._is_finding_data and isinstance(array, np.ndarray)):
            self._data[id(array)] = array
        return id(array) in self._data


class ReadKeeper(EndKeeper):
    """`read` runs ahead, so its state is never that after the items with a line. Only what has changed is noted."""

    _names: tuple[str, ...] = ()
    _has_just_looked = False

    def mark(self) -> Callable[[], None]:
        return lambda: None

    def capture(self) -> Snapshot:
        if not self._has_just_looked:
            self.changed()
        self._has_just_looked = False
        return Snapshot({"changed": self._names}, {})

    def changed(self) -> str | None:
        if not self._names:
            keys = self._changed_keys(self._captured())
            self._names = self._watched(_name_of(key) for key in keys if variable_of(key))
            if self._names:
                _LOG.warning("This run can't be resumed, since %s", _refusal(self._names[0]))
        self._has_just_looked = True
        return f"{self.unit.path}/{self._names[0]}" if self._names else None

    def require_room_for(self, snapshot: Snapshot) -> None:
        if names := self._watched(snapshot.facts["changed"]):
            raise BadFormatError(f"The run can't be resumed, since {_refusal(names[0])}")

    def restore(self, snapshot: Snapshot) -> None:
        pass

    def _watched(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for name in dict.fromkeys(names) if name not in self.unit.TRANSIENT)


def _name_of(key: str) -> str:
    """As the user's code has it: that of a variable, or of an attribute of a method's object."""
    name, parts = name_in_code(str(variable_of(key))), key.split("/")
    return parts[2] if name == "self" and len(parts) > 2 else name


def _refusal(name: str) -> str:
    return (
        f"its source's read changes {name} from item to item. Keep that in an OnHost stage, and start in another "
        f'folder. If no item depends on it, as with a cache, set pipeline.source.TRANSIENT = ("{name}",).'
    )
