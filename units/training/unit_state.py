"""What has changed in the units of a workflow since it was initialized: taking that down, and putting it back.

Settings stay as they were, so they aren't saved, and may differ in the run that resumes.
"""

import hashlib
import logging
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.flow.gates import Bool
from veles_lite.flow.unit import Unit
from veles_lite.flow.workflow import Workflow

_LOG = logging.getLogger("veles_lite.run")
_OF_THE_ENGINE = {*vars(Workflow())} | {"placement", "device"}
_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "dict": dict}


class UnitState:
    def __init__(self, flow: Workflow) -> None:
        self._units = [flow, *flow.walk()]
        self._first_arrays = {array: array.version for _, array, _ in self._arrays()}
        self._first_values = {key: _encoded(value, {}) for key, _, _, value in self._values()}
        self._warned: set[str] = set()

    def capture(self) -> tuple[dict[str, Any], dict[str, Values]]:
        """Plain attributes as JSON, and the arrays."""
        values, tensors, seen = {}, dict[str, Values](), set[Array]()
        for key, array, is_state in self._arrays():
            changed = is_state or self._first_arrays.get(array) != array.version
            if changed and array.allocated and array.elided is None and array not in seen:
                tensors[key] = array.read()
                seen.add(array)
        for key, unit, name, value in self._values():
            own: dict[str, Any] = {}
            if (encoded := _encoded(value, own)) == self._first_values.get(key, ()):
                continue
            if "" not in own:
                values[key], tensors = encoded, tensors | own
            elif key not in self._warned and not _is_built_in(unit):
                self._warned.add(key)
                _LOG.warning("%s: its %r changes, but a snapshot can't hold a %s.", unit, name, own[""])
        return values, tensors

    def restore(self, values: Mapping[str, Any], tensors: Mapping[str, Values]) -> None:
        for key, array, _ in self._arrays():
            if key in tensors and array.elided is None:
                if array.allocated and tensors[key].shape != array.shape:
                    raise BadFormatError(f"its {key} is {shape_text(tensors[key].shape)}, and this run has {array}.")
                array.write(tensors[key])
        units = {self._prefix(unit): unit for unit in self._units}
        for key, encoded in values.items():
            prefix, _, name = key.rpartition("/")
            _assign(units[f"{prefix}/"], name, _decoded(encoded, tensors))

    def _prefix(self, unit: Unit) -> str:
        return "/" if unit is self._units[0] else f"{unit.path}/"

    def _attributes(self) -> Iterator[tuple[Unit, str, Any]]:
        """What the built-in units keep to themselves belongs to a device or a process."""
        for unit in self._units:
            for name, value in vars(unit).items():
                theirs = name in _OF_THE_ENGINE if isinstance(unit, Workflow) else name in ("workflow", "device")
                if not theirs and not (name[0] == "_" and _is_built_in(unit)):
                    yield unit, name, value

    def _arrays(self) -> Iterator[tuple[str, Array, bool]]:
        """Each with its key, and whether it is learned state. Some come under several keys."""
        for unit in (unit for unit in self._units if not isinstance(unit, Workflow)):
            yield from ((self._prefix(unit) + name, array, True) for name, array in unit.state().items())
        for unit, name, value in self._attributes():
            yield from ((self._prefix(unit) + key, array, False) for key, array in _arrays_in(name, value))

    def _values(self) -> Iterator[tuple[str, Unit, str, Any]]:
        for unit, name, value in self._attributes():
            if not any(_arrays_in(name, value)) and not (isinstance(value, Bool) and value.flags() != [value]):
                yield self._prefix(unit) + name, unit, name, value


def _is_built_in(unit: Unit) -> bool:
    """Or derived from a layer, a loss, a loader and their like."""
    return any(kind.__module__.startswith("veles_lite.units.") for kind in type(unit).__mro__)


def _arrays_in(key: str, value: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(value, Array):
        yield key, value
        value = getattr(value, "parts", None)
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    for place, item in items:
        if isinstance(item, Array):
            yield from _arrays_in(f"{key}/{place}", item)


def _encoded(value: Any, tensors: dict[str, Any]) -> Any:
    """As JSON. numpy's values go to `tensors`, under their checksums. There, "" gets the name of what it can't hold."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        key = f"/values/{value.dtype}-{value.size}-{hashlib.blake2b(value.tobytes(), digest_size=8).hexdigest()}"
        tensors[key] = np.ravel(value)
        return {"numpy": key, "shape": value.shape}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Bool):
        return {"flag": bool(value)}
    if isinstance(value, np.random.Generator):
        return {"generator": _encoded(value.bit_generator.state, tensors)}
    if isinstance(value, deque):
        return {"deque": _encoded([*value], tensors), "maxlen": value.maxlen}
    if kind := next((name for name, kind in _CONTAINERS.items() if isinstance(value, kind)), None):
        return {kind: [_encoded(item, tensors) for item in (value.items() if kind == "dict" else value)]}
    tensors[""] = type(value).__name__
    return {"object": id(value)}


def _decoded(encoded: Any, tensors: Mapping[str, Values]) -> Any:
    match encoded:
        case {"numpy": key, "shape": shape}:
            return tensors[key].reshape(shape).copy()[()]
        case {"flag": flag}:
            return Bool(flag)
        case {"deque": items, "maxlen": maxlen}:
            return deque(_decoded(items, tensors), maxlen)
        case {"generator": state}:
            state = _decoded(state, tensors)
            bits = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}[state["bit_generator"]]()
            bits.state = state
            return np.random.Generator(bits)
        case dict():
            ((name, items),) = encoded.items()
            return _CONTAINERS[name](_decoded(item, tensors) for item in items)
    return encoded


def _assign(unit: Unit, name: str, value: Any) -> None:
    """In place where it can be, since gates and other units may hold the same object."""
    old: Any = vars(unit).get(name)
    match old, value:
        case Bool(), Bool():
            old.set(value)
        case list(), list():
            old[:] = value
        case (dict(), dict()) | (set(), set()):
            old.clear()
            old |= value
        case _:
            vars(unit)[name] = value
