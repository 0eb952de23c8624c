"""The attributes of a workflow's units as JSON and arrays, and back, for checkpoints to compare and store."""

from __future__ import annotations

import dataclasses
import hashlib
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.flow.gates import Bool
from veles_lite.flow.traced import CompiledUnit, work_of
from veles_lite.flow.unit import Repeater, Unit, transient_names
from veles_lite.flow.workflow import Workflow
from veles_lite.transforms.function import Function
from veles_lite.transforms.guards import Watched
from veles_lite.transforms.places import is_a_library, is_ours

_OF_A_UNIT = {*vars(Unit()), "device"}
_OF_A_WORKFLOW = {*vars(Workflow()), "device", "placement"}
_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "dict": dict}


class Attribute(NamedTuple):
    holder: Any
    """A unit, or an object of the user's that a unit holds."""
    name: str
    key: str
    is_users: bool
    """Whether a user's code made it, rather than a built-in class."""


class UnknownObjectError(Exception):
    """An attribute holds an object that can't be stored, and that a new run of the program wouldn't have made."""


class Survey:
    """Every attribute of the `units` at one moment, by a key such as "unit/attribute".

    An object that can't be stored, such as a function, is known by the key at which the `first` survey found it. So is
    an array that `is_skipped`. Sub-layers and users' mutable objects are looked into, and lengthen the key.
    """

    def __init__(
        self,
        known: Mapping[str, object],
        is_skipped: Callable[[Attribute, Array | Values], bool],
        first: Survey | None = None,
    ) -> None:
        self.values: dict[str, Any] = {}
        self.numpy: dict[str, dict[str, Values]] = {}
        """The numpy arrays of each attribute that holds any array."""
        self.arrays: dict[str, Array] = {}
        self.unknown: list[tuple[Attribute, object]] = []
        self.objects = dict(known)
        self.keys = {id(item): key for key, item in known.items()}
        self._is_skipped, self._first = is_skipped, first
        self._waiting = deque[tuple[str, Any]]((key, unit) for key, unit in known.items() if isinstance(unit, Unit))
        while self._waiting:
            path, holder = self._waiting.popleft()
            if isinstance(holder, CompiledUnit) and (tuning := work_of(holder).tuning()) is not None:
                self.objects[f"{path}/_tuning"] = tuning
                self._waiting.append((f"{path}/_tuning", tuning))
            for attribute in _attributes(path, holder):
                try:
                    value = getattr(attribute.holder, attribute.name)
                    self.values[attribute.key] = self._encoded(value, attribute.key, attribute)
                except UnknownObjectError as error:
                    self.unknown.append((attribute, error.args[0]))
        del self._is_skipped  # its checkpoint holds this survey, and in a circle their arrays would be freed late

    def assign(self, key: str, encoded: Any, tensors: Mapping[str, Values]) -> None:
        """Give an attribute the value that another survey found. A unit that this program lacks is passed over."""
        path, _, name = key.rpartition("/")
        if path in self.objects:
            holder = self.objects[path]
            object.__setattr__(holder, name, _merged(getattr(holder, name, None), self._decoded(encoded, tensors)))

    def _encoded(self, value: Any, key: str, attribute: Attribute, around: tuple[int, ...] = ()) -> Any:
        def each(items: Any) -> list[Any]:
            return [self._encoded(item, f"{key}/{place}", attribute, (*around, id(value))) for place, item in items]

        if id(value) in around:
            return self._reference(value, key)
        if isinstance(value, Array | np.ndarray | np.generic):
            return self._encoded_array(value, key, attribute)
        if isinstance(value, Enum):
            return {"member": value.name, "of": self._reference(type(value), f"{key}/class")}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Path):
            return {"path": str(value)}
        if isinstance(value, Bool) and value.flags() == [value]:
            return {"flag": bool(value)}
        if isinstance(value, np.random.Generator):
            return {"generator": self._encoded(value.bit_generator.state, key, attribute)}
        if isinstance(value, np.random.RandomState):
            return {"random_state": self._encoded(value.get_state(), key, attribute)}
        if type(value) is random.Random:
            return {"random": self._encoded(value.getstate(), key, attribute)}
        if names := _frozen_fields(value):
            fields = each((name, getattr(value, name)) for name in names)
            kind = self._reference(type(value), f"{key}/class")
            return {"fields": dict(zip(names, fields, strict=True)), "of": kind}
        if isinstance(value, deque):
            return {"deque": {"list": each(enumerate(value))}, "maxlen": value.maxlen}
        if isinstance(value, dict):
            pairs = zip(each((f"keys/{n}", name) for n, name in enumerate(value)), each(value.items()), strict=True)
            return {"dict": [{"tuple": [*pair]} for pair in pairs]}
        for name, container in _CONTAINERS.items():
            if isinstance(value, container):
                return {name: each(enumerate(value))}
        if isinstance(value, Function):
            self.arrays[f"{key}/draws"] = value.draws
        if id(value) not in self.keys and (isinstance(value, Unit) or _is_users_object(value)):
            if self._first is not None and type(self._first.objects.get(key)) is not type(value):
                raise UnknownObjectError(value)
            self.keys[id(value)], self.objects[key] = key, value
            self._waiting.append((key, value))
        return self._reference(value, key)

    def _encoded_array(self, array: Any, key: str, attribute: Attribute) -> Any:
        if id(array) in self.keys or self._is_skipped(attribute, array):
            with suppress(UnknownObjectError):
                return self._reference(array, key)
            raise UnknownObjectError(None)
        if isinstance(array, np.memmap) or array.dtype.kind not in "biuf":
            return str(array) if isinstance(array, np.str_) else self._reference(array, key)
        own = self.numpy.setdefault(attribute.key, {})
        if isinstance(array, Array):
            self.keys[id(array)], self.objects[key], self.arrays[key] = key, array, array
            self._encoded(getattr(array, "parts", {}), key, attribute)
            return {"object": key}
        name = f"/values/{array.dtype}-{array.size}-{hashlib.blake2b(array.tobytes(), digest_size=8).hexdigest()}"
        own[name] = np.ravel(array)
        return {"numpy": name, "shape": array.shape}

    def _reference(self, value: object, key: str) -> dict[str, str]:
        if self._first is None and id(value) not in self.keys:
            self.keys[id(value)], self.objects[key] = key, value
        keys = self.keys if self._first is None or id(value) in self.keys else self._first.keys
        if id(value) not in keys:
            raise UnknownObjectError(value)
        return {"object": keys[id(value)]}

    def _decoded(self, encoded: Any, tensors: Mapping[str, Values]) -> Any:
        def decoded(inner: Any) -> Any:
            return self._decoded(inner, tensors)

        match encoded:
            case {"object": key}:
                if key in tensors and not isinstance(self.objects.get(key), Array):  # the run itself made this one
                    self.objects[key] = Array(tensors[key])
                return self.objects[key]
            case {"numpy": key, "shape": shape}:
                return tensors[key].reshape(shape).copy()[()]
            case {"member": name, "of": kind}:
                return decoded(kind)[name]
            case {"path": path}:
                return Path(path)
            case {"flag": flag}:
                return Bool(flag)
            case {"generator": state}:
                state = decoded(state)
                kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
                bits = kinds[state["bit_generator"]]()
                bits.state = state
                return np.random.Generator(bits)
            case {"random_state": state}:
                legacy = np.random.RandomState()
                legacy.set_state(decoded(state))
                return legacy
            case {"random": state}:
                generator = random.Random()
                generator.setstate(decoded(state))
                return generator
            case {"fields": fields, "of": kind}:
                return _record(decoded(kind), {name: decoded(item) for name, item in fields.items()})
            case {"deque": items, "maxlen": maxlen}:
                return deque(decoded(items), maxlen)
            case dict():
                ((name, items),) = encoded.items()
                return _CONTAINERS[name](map(decoded, items))
        return encoded


def _attributes(path: str, holder: Any) -> Iterator[Attribute]:
    """Private attributes of built-in classes belong to a device or a process, so they are left out."""
    kinds = type(holder).__mro__
    left_out = transient_names(type(holder))
    names = [*getattr(holder, "__dict__", ())]
    if isinstance(holder, Workflow):
        left_out |= _OF_A_WORKFLOW
        names.append("layers")  # a block has them in a property
    elif isinstance(holder, Unit):
        left_out |= _OF_A_UNIT
    elif dataclasses.is_dataclass(holder):
        names += [field.name for field in dataclasses.fields(holder)]
    all_are_users = not any(
        is_ours(kind.__module__) for kind in kinds if kind not in (Watched, Unit, Repeater, Workflow)
    )
    methods = (method for kind in kinds if not is_ours(kind.__module__) for method in vars(kind).values())
    mentioned = {name for method in methods if isinstance(method, FunctionType) for name in method.__code__.co_names}
    for name in dict.fromkeys(names):
        is_users = all_are_users or name in mentioned
        if name not in left_out and (is_users or not name.startswith("_")) and hasattr(holder, name):
            yield Attribute(holder, name, f"{path}/{name}", is_users)


def _is_users_object(value: object) -> bool:
    """A dataclass, or an object of a class that the program defines. What libraries keep in theirs is their affair."""
    if isinstance(value, type) or is_ours(type(value).__module__):
        return False
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        return True
    modules = {kind.__module__ for kind in type(value).__mro__[:-1]} - {"abc", "typing"}
    return hasattr(value, "__dict__") and not any(map(is_a_library, modules))


def _frozen_fields(value: Any) -> list[str]:
    """The fields of a named tuple or of a user's frozen dataclass, which are replaced whole when they change."""
    if isinstance(value, tuple):
        return [*getattr(value, "_fields", ())]
    if (
        hasattr(type(value), "__dataclass_params__")
        and value.__dataclass_params__.frozen
        and not is_ours(type(value).__module__)
    ):
        return [field.name for field in dataclasses.fields(value)]
    return []


def _record(kind: Any, fields: dict[str, Any]) -> Any:
    if issubclass(kind, tuple):
        return kind(**fields)
    record = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def _merged(old: Any, new: Any) -> Any:
    """The new value, in the old object where that can be, since gates and other units may hold that one too."""
    match old, new:
        case Bool(), Bool() if old is not new:
            old.set(new)
        case list(), list():
            old[:] = new
        case dict(), dict():
            items = {name: _merged(old.get(name), item) for name, item in new.items()}
            old.clear()
            old.update(items)
        case set(), set():
            old.clear()
            old.update(new)
        case np.random.Generator(), np.random.Generator() if type(old.bit_generator) is type(new.bit_generator):
            old.bit_generator.state = new.bit_generator.state
        case _:
            return new
    return old
