"""The places in Python's state that a function can read: attributes, items, closures and globals."""

from __future__ import annotations

import dis
import functools
import operator
import site
import sys
import sysconfig
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, KeysView
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

MISSING = object()

# On Windows, `site` also lists the environment's own folder, which may be the user's project.
_SITES = [folder for folder in (*site.getsitepackages(), site.getusersitepackages()) if folder.endswith("-packages")]
_LIBRARIES = (*_SITES, *map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")))
_READ_ANY_NAME = {"getattr", "hasattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
_WRAPPED = "__wrapped__", "__func__", "__self__", "fget", "func"
_PLAIN = int, float, complex, str, bytes, np.generic, type(None), CodeType


class Place(NamedTuple):
    """Where a value is found, as `getter(holder, key)`."""

    getter: Callable[..., Any]
    holder: Any
    key: Any
    label: str
    """For messages."""

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.holder), self.key

    def reader(self) -> Callable[[], Any]:
        """It runs no Python code, so that a hundred take a few microseconds."""
        default = () if self.getter is operator.getitem else (MISSING,)
        return functools.partial(self.getter, self.holder, self.key, *default)

    def assign(self, value: object) -> None:
        if self.getter is not getattr:
            self.holder[self.key] = value
        elif isinstance(self.holder, type):
            setattr(self.holder, self.key, value)
        else:
            object.__setattr__(self.holder, self.key, value)  # it may be a frozen dataclass


def is_ours(module: str | None) -> bool:
    """Bundled workflows are users' code."""
    name = f"{module}."
    return name.startswith("veles_lite.") and not name.startswith("veles_lite.workflows.")


def is_a_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in {*sys.stdlib_module_names, "veles_lite"} or "-packages" in file


def is_users(function: object) -> bool:
    return not is_ours(getattr(function, "__module__", None))


class Reach:
    """All that the code of some functions can get at by the names in it. The insides of libraries don't count."""

    def __init__(self, roots: Iterable[tuple[object, str]], is_watched: Callable[[object], bool]) -> None:
        """The attributes of watched objects are left out, since a trace sees which of them it reads."""
        self.places: list[Place] = []
        self.summaries: list[tuple[Callable[[], object], str]] = []
        """What changes in place: the lengths of lists, the keys of dicts, and the contents of numpy arrays."""
        self._is_watched, self._waiting = is_watched, deque(roots)
        self._seen: dict[int, object] = {}
        self._classes: set[type] = set()
        self._names = {"__call__"}
        self._namespaces: list[tuple[Any, str, set[str]]] = []
        # The functions that are traced are the user's own, even if they are installed.
        self._packages = {_package_of(getattr(root, "__module__", None)) for root, _ in self._waiting if callable(root)}
        while self._waiting:
            while self._waiting:
                self._visit(*self._waiting.popleft())
            for namespace in self._namespaces:
                self._add_attributes(*namespace)

    def mentions(self, attribute: str) -> bool:
        return attribute in self._names

    def _visit(self, item: Any, label: str) -> None:
        if isinstance(item, _PLAIN) or item is MISSING or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, np.ndarray):
            self.summaries += [(item.tobytes, label), (functools.partial(getattr, item, "shape"), label)]
        elif isinstance(item, tuple | list | deque | dict | set):
            self._visit_container(item, label)
            if self._is_own(type(item).__module__):
                self._visit_class(type(item))
                if type(item).__dictoffset__:
                    self._namespaces.append((item, label, set()))
        elif isinstance(item, FunctionType):
            self._visit_function(item)
        elif isinstance(item, functools.partial):
            self._waiting += [(part, label) for part in (item.func, item.args, item.keywords)]
        elif isinstance(item, MethodType | staticmethod | classmethod | property | functools.cached_property):
            self._waiting += [(getattr(item, name, None), label) for name in _WRAPPED]
        elif isinstance(item, type):
            self._visit_class(item)
            for name in _CONSTRUCTORS:
                self._add_definitions(item, name)
        elif isinstance(item, ModuleType):
            if self._is_own(item.__name__):
                self._namespaces.append((item, item.__name__, set()))
        elif not is_ours(type(item).__module__):
            self._namespaces.append((item, label, set()))
            self._visit_class(type(item))
            if isinstance(item, UserDict | UserList | ChainMap):
                self._add(_attribute(item, "maps" if isinstance(item, ChainMap) else "data", label))
            if hasattr(type(item), "__array__") and _contents(item) is not None:
                self.summaries.append((functools.partial(_contents, item), label))
        if not isinstance(item, ModuleType | type):
            self._waiting.append((getattr(item, "__dict__", {}).get("__wrapped__"), label))

    def _visit_class(self, kind: type) -> None:
        if kind not in self._classes and self._is_own(kind.__module__):
            self._classes.add(kind)
            self._namespaces.append((kind, kind.__name__, set()))

    def _visit_container(self, container: Any, label: str) -> None:
        if isinstance(container, tuple):
            self._waiting += [(item, label) for item in container]
        elif isinstance(container, list | deque):
            self.summaries.append((container.__len__, label))
            for index in range(len(container)):
                self._add(Place(operator.getitem, container, index, f"{label}[{index}]"))
        else:
            self.summaries.append((functools.partial(tuple, container), label))
            for key in container if isinstance(container, dict) else ():
                self._add(Place(dict.get, container, key, f"{label}[{key!r}]"))

    def _visit_function(self, function: FunctionType) -> None:
        if not self._is_own(function.__globals__.get("__name__")):
            return
        names = names_in(function.__code__)
        self._names |= names.read_attributes | (names.read_globals & _READ_ANY_NAME)
        for name in sorted(names.read_globals):
            self._add(Place(dict.get, function.__globals__, name, name))
        for place in cells_of(function):
            if place.holder != CellType():
                self._add(place)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):  # a notebook's autoreload replaces these
            self._add(Place(getattr, function, name, function.__name__))
        self._namespaces.append((function, function.__name__, set()))

    def _add_attributes(self, holder: Any, label: str, done: set[str]) -> None:
        attributes, any_name = getattr(holder, "__dict__", {}), not self._names.isdisjoint(_READ_ANY_NAME)
        if isinstance(holder, type):
            own = {name for base in holder.__mro__ if self._is_own(base.__module__) for name in vars(base)}
            # An operator may be called without its name.
            special = {
                name for name in own - _CONSTRUCTORS if name[:2] == "__" and callable(getattr(holder, name, None))
            }
            names = own & self._names if self._is_watched(holder) else (own & self._names) | special
        elif self._is_watched(holder):
            names = {name for name in attributes if name[0] != "_"} if "vars" in self._names else set()
        else:
            shadowing = {name for name in self._names if hasattr(type(holder), name) and name[:2] != "__"}
            named = {name for name in attributes if name in self._names or (any_name and name[:2] != "__")}
            names = named | (shadowing if self._is_own(type(holder).__module__) else set())
            if any_name and "__dict__" not in done and not isinstance(holder, ModuleType | FunctionType):
                done.add("__dict__")  # it may ask for an attribute that is yet to come
                self.summaries.append((functools.partial(tuple, attributes), label))
        for name in sorted(names - done):
            if isinstance(holder, type):
                self._add_definitions(holder, name)
            else:
                self._add(_attribute(holder, name, f"{label}.{name}"))
        done |= names

    def _add_definitions(self, kind: type, name: str) -> None:
        """Those that a class overrides count too, since `super()` leads to them."""
        bases = [base for base in kind.__mro__ if name in vars(base) and self._is_own(base.__module__)]
        for holder in dict.fromkeys([kind, *bases]) if bases else ():
            self._add(Place(getattr, holder, name, f"{holder.__name__}.{name}"))

    def _add(self, place: Place) -> None:
        self.places.append(place)
        self._waiting.append((place.reader()(), place.label))

    def _is_own(self, module: str | None) -> bool:
        if is_ours(module):
            return False
        file = getattr(sys.modules.get(module or ""), "__file__", None)
        in_a_library = file.startswith(_LIBRARIES) if file else _package_of(module) in sys.stdlib_module_names
        return not in_a_library or _package_of(module) in self._packages - {"numpy", *sys.stdlib_module_names}


def _attribute(holder: Any, name: str, label: str) -> Place:
    is_a_slot = isinstance(getattr(type(holder), name, None), MemberDescriptorType)
    if is_a_slot or not isinstance(getattr(holder, "__dict__", None), dict):  # list[int] shows that of its class
        return Place(getattr, holder, name, label)
    return Place(dict.get, vars(holder), name, label)


def _contents(item: Any) -> tuple[object, ...] | None:
    """The numbers in another library's array, such as a tensor of PyTorch's, if numpy can read them."""
    try:
        values = np.asarray(item)
    except (TypeError, ValueError, RuntimeError):
        return None
    return (values.shape, values.dtype, values.tobytes()) if values.dtype.kind in "biuf" else None


def _package_of(module: str | None) -> str:
    return str(module).partition(".")[0]


def cells_of(function: FunctionType) -> list[Place]:
    """The variables of its closure. Some may be empty."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [Place(getattr, cell, "cell_contents", name) for name, cell in cells]


def defaults_of(function: FunctionType) -> list[Place]:
    code, defaults, keywords = function.__code__, function.__defaults__ or (), function.__kwdefaults__ or {}
    names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
    by_position = [Place(operator.getitem, defaults, index, name) for index, name in enumerate(names)]
    return by_position + [Place(dict.get, keywords, name, name) for name in keywords]


class Names(NamedTuple):
    """Those in a function's code, and in that of the functions within it, in their order."""

    read_globals: KeysView[str]
    read_attributes: KeysView[str]
    assigned_globals: KeysView[str]
    assigned_attributes: KeysView[str]
    assigned_cells: KeysView[str]


@functools.lru_cache(1024)
def names_in(code: CodeType) -> Names:
    instructions = [*instructions_of(code)]

    def used_by(*operations: str) -> KeysView[str]:
        return dict.fromkeys(one.argval for one in instructions if one.opname in operations).keys()

    return Names(
        used_by("LOAD_GLOBAL", "LOAD_NAME"),
        used_by("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"),
        used_by("STORE_GLOBAL"),
        used_by("STORE_ATTR"),
        used_by("STORE_DEREF"),
    )


def instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions_of(constant)
