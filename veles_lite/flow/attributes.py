"""The attributes of a workflow's units as JSON and arrays, and back, for checkpoints to compare and store."""

from __future__ import annotations

import dataclasses
import hashlib
import queue
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.flow import library_values
from veles_lite.flow.gates import Bool
from veles_lite.flow.traced import CompiledUnit, work_of
from veles_lite.flow.unit import Repeater, Unit, transient_names
from veles_lite.flow.variables import VARIABLES, Variables
from veles_lite.flow.workflow import Workflow
from veles_lite.transforms.function import Function
from veles_lite.transforms.guards import Watched
from veles_lite.transforms.places import is_a_library, is_ours

_OF_A_UNIT = {*vars(Unit()), "device"}
_OF_A_WORKFLOW = {*vars(Workflow()), "device", "placement"}
_JSON = {bool, int, float, str, type(None)}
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
    an array that `is_skipped`. Sub-layers and users' mutable objects are looked into, and lengthen the key. One that
    the run has made gets a "+" too.
    """

    def __init__(
        self,
        known: Mapping[str, object],
        is_skipped: Callable[[Attribute, Array | Values], bool],
        first: Survey | None = None,
        variables: Variables | None = None,
    ) -> None:
        self.values: dict[str, Any] = {}
        self.numpy: dict[str, dict[str, Values]] = {}
        """The numpy arrays of each attribute that holds any array."""
        self.arrays: dict[str, Array] = {}
        self.unknown: list[tuple[Attribute, object]] = []
        self.opaque: dict[str, tuple[Attribute, object]] = {}
        """The objects in users' attributes that it can't look into."""
        self._memory: dict[str, Any] = {}
        """The numpy arrays, and the sequences that iterators go through. Others may share them."""
        self._iterators: set[int] = set()
        self.objects = dict(known)
        self.keys = {id(item): key for key, item in known.items()}
        self._is_skipped, self._first = is_skipped, first
        self._waiting = deque[tuple[str, Any]]((key, unit) for key, unit in known.items() if isinstance(unit, Unit))
        self._variables = variables
        self._look_into_the_waiting()
        if variables is not None:  # last, so that what an attribute holds too has the attribute's key
            self._waiting.append((VARIABLES, SimpleNamespace(**variables.values())))
            self._look_into_the_waiting()
        del self._is_skipped  # its checkpoint holds this survey, and in a circle their arrays would be freed late

    def _look_into_the_waiting(self) -> None:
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

    def assign(self, key: str, encoded: Any, tensors: Mapping[str, Values]) -> None:
        """Give an attribute the value that another survey found. A unit that this program lacks is passed over."""
        path, _, name = key.rpartition("/")
        if path == VARIABLES and self._variables is not None and name in self._variables:
            self._variables.assign(name, self._decoded(encoded, tensors), _merged)
        elif path in self.objects:
            holder = self.objects[path]
            object.__setattr__(holder, name, _merged(getattr(holder, name, None), self._decoded(encoded, tensors)))

    def _encoded(self, value: Any, key: str, attribute: Attribute, around: tuple[int, ...] = ()) -> Any:
        def each(items: Any) -> list[Any]:
            return [self._encoded(item, f"{key}/{place}", attribute, (*around, id(value))) for place, item in items]

        if id(value) in around:
            return self._reference(value, key)
        if isinstance(value, np.ma.MaskedArray):
            return {"masked": each([("data", value.data), ("mask", np.ma.getmaskarray(value))])}
        if isinstance(value, np.ndarray) and value.dtype == object:
            return {"objects": each(enumerate(value.flat)), "shape": value.shape}
        if isinstance(value, Array | np.ndarray | np.generic):
            return self._encoded_array(value, key, attribute)
        if isinstance(value, Enum):
            return {"member": value.name, "of": self._class(type(value), key)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Path):
            return {"path": str(value)}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, Iterator) and id(value) in self._iterators:  # two holders would each get their own
            return self._opaque(value, key, attribute)
        if (place := library_values.place_of(value)) is not None:
            self._iterators.add(id(value))
            sequence = {"memory": key} if self._was_there(place[0], key) else each([("sequence", place[0])])[0]
            return {"iterator": sequence, "state": place[1]}
        if (arguments := library_values.arguments_of(value)) is not None:
            self._iterators.update([id(value)] if isinstance(value, Iterator) else [])
            return {"arguments": each(enumerate(arguments)), "of": self._class(type(value), key)}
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
            return {"fields": dict(zip(names, fields, strict=True)), "of": self._class(type(value), key)}
        if isinstance(value, deque):
            return {"deque": {"list": each(enumerate(value))}, "maxlen": value.maxlen}
        if isinstance(value, dict):
            pairs = zip(each((f"keys/{n}", name) for n, name in enumerate(value)), each(value.items()), strict=True)
            return self._with_its_class(value, {"dict": [{"tuple": [*pair]} for pair in pairs]}, key)
        for name, container in _CONTAINERS.items():
            if isinstance(value, container):
                items = [*value] if _JSON.issuperset(map(type, value)) else each(enumerate(value))
                return self._with_its_class(value, {name: items}, key)
        if isinstance(value, Function):
            self.arrays[f"{key}/draws"] = value.draws
        if id(value) not in self.keys and (isinstance(value, Unit) or _is_users_object(value)):
            is_new = self._first is not None and type(self._first.objects.get(key)) is not type(value)
            if is_new and isinstance(value, Unit | queue.Queue):
                raise UnknownObjectError(value)
            kind, key = (self._class(type(value), key), f"{key}+") if is_new else (None, key)
            self.keys[id(value)], self.objects[key] = key, value
            self._waiting.append((key, value))
            return {"instance": key, "of": kind} if is_new else {"object": key}
        return self._opaque(value, key, attribute)

    def _opaque(self, value: object, key: str, attribute: Attribute) -> Any:
        if attribute.is_users and not (isinstance(value, Unit) or _is_users_object(value)):
            self.opaque[key] = attribute, value
        return self._reference(value, key)

    def _class(self, kind: Any, key: str) -> Any:
        """A class or a function. One that the first survey didn't meet goes by its name."""
        try:
            return self._reference(kind, f"{key}/class")
        except UnknownObjectError:
            if (name := library_values.name_of_class(kind)) is None:
                raise
            return {"class": name}

    def _with_its_class(self, container: Any, items: Any, key: str) -> Any:
        if type(container) in _CONTAINERS.values() or isinstance(container, tuple):
            return items
        factory = container.default_factory if isinstance(container, defaultdict) else None
        factory = factory and self._class(factory, f"{key}/factory")
        return {"items": items, "of": self._class(type(container), key), "factory": factory}

    def _was_there(self, memory: object, key: str) -> bool:
        """Whether the first survey found this very object at the key."""
        if self._first is None and not isinstance(memory, range | np.generic):
            self._memory[key] = memory
        return (self._first or self)._memory.get(key) is memory  # noqa: SLF001

    def _encoded_array(self, array: Any, key: str, attribute: Attribute) -> Any:
        if id(array) in self.keys or self._is_skipped(attribute, array):
            with suppress(UnknownObjectError):
                return self._reference(array, key)
            raise UnknownObjectError(None)
        if isinstance(array, np.str_):
            return str(array)
        if isinstance(array, np.memmap) or array.dtype.kind not in (
            "biuf" if isinstance(array, Array) else "biufcmMSU"
        ):
            return self._opaque(array, key, attribute)
        own = self.numpy.setdefault(attribute.key, {})
        if isinstance(array, Array):
            self.keys[id(array)], self.objects[key], self.arrays[key] = key, array, array
            self._encoded(getattr(array, "parts", {}), key, attribute)
            return {"object": key}
        flat, is_plain = np.ravel(array), array.dtype.kind in "biuf"
        digest = hashlib.blake2b(flat.view(np.uint8).data, digest_size=8).hexdigest()
        name = f"/values/{array.dtype}-{array.size}-{digest}"
        own[name] = flat if is_plain else flat.view(np.uint8)
        encoded = {"numpy": name, "shape": array.shape} | ({} if is_plain else {"dtype": array.dtype.str})
        return encoded | ({"memory": key} if self._was_there(array, key) else {})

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
                values = tensors[key].view(encoded.get("dtype", tensors[key].dtype)).reshape(shape)
                memory = self._memory.get(encoded.get("memory"))
                if not (isinstance(memory, np.ndarray) and memory.flags.writeable) or _form(memory) != _form(values):
                    return values.copy()[()]
                memory[...] = values
                return memory
            case {"masked": [data, mask]}:
                return np.ma.MaskedArray(decoded(data), decoded(mask))
            case {"objects": items, "shape": shape}:
                return np.fromiter(map(decoded, items), object, len(items)).reshape(shape)
            case {"bytes": digits}:
                return bytes.fromhex(digits)
            case {"class": name}:
                return library_values.class_named(name)
            case {"arguments": arguments, "of": kind}:
                return library_values.made_of(decoded(kind), [*map(decoded, arguments)])
            case {"iterator": sequence, "state": state}:
                is_known = isinstance(sequence, dict) and [*sequence] == ["memory"]
                iterator = iter(self._memory[sequence["memory"]] if is_known else decoded(sequence))
                if state is not None:
                    iterator.__setstate__(state)
                return iterator
            case {"instance": key, "of": kind}:
                self.objects[key] = _blank(decoded(kind))  # its attributes follow
                return self.objects[key]
            case {"items": items, "of": kind, "factory": factory}:
                container = _blank(decoded(kind))
                (container.extend if isinstance(container, list) else container.update)(decoded(items))
                if factory is not None:
                    container.default_factory = decoded(factory)
                return container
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
    elif isinstance(holder, queue.Queue):
        names = ["queue", "unfinished_tasks"]
    slotted = (kind for kind in kinds if "__slots__" in vars(kind) and not is_ours(kind.__module__))
    names += [name for kind in slotted for name, item in vars(kind).items() if isinstance(item, MemberDescriptorType)]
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
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace | queue.Queue):
        return True
    modules = {kind.__module__ for kind in type(value).__mro__[:-1]} - {"abc", "typing"}
    return (hasattr(value, "__dict__") or hasattr(value, "__slots__")) and not any(map(is_a_library, modules))


def _form(values: Values) -> tuple[object, ...]:
    return values.shape, values.dtype


def _blank(kind: Any) -> Any:
    """An empty object, for which no code of the program runs."""
    return next(base for base in kind.__mro__ if isinstance(base.__new__, BuiltinFunctionType)).__new__(kind)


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
        case (list(), list()) | (bytearray(), bytearray()):
            old[:] = new
        case dict(), dict() if type(new) in (dict, type(old)):
            items = {name: _merged(old.get(name), item) for name, item in new.items()}
            old.clear()
            old.update(items)
        case deque(), deque() if old is not new and old.maxlen == new.maxlen:
            old.clear()
            old.extend(new)
        case set(), set():
            old.clear()
            old.update(new)
        case np.random.RandomState(), np.random.RandomState():
            old.set_state(new.get_state())
        case random.Random(), random.Random():
            old.setstate(new.getstate())
        case np.random.Generator(), np.random.Generator() if type(old.bit_generator) is type(new.bit_generator):
            old.bit_generator.state = new.bit_generator.state
        case _:
            return new
    return old
