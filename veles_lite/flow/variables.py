"""The state that units' code keeps outside their attributes, so that a checkpoint holds it too."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from veles_lite.flow.unit import Unit, transient_names
from veles_lite.flow.workflow import Workflow
from veles_lite.transforms.places import MISSING, Place, Reach, cells_of, defaults_of, is_ours, names_in

VARIABLES = "<variables>"
"""Their path in a checkpoint's keys."""

_IMMUTABLE = int, float, complex, str, bytes, type(None)
_METHODS = FunctionType, staticmethod, classmethod, property, cached_property
_CODE = (*_METHODS, type, ModuleType, MethodType, BuiltinMethodType, partial)
_ASSIGN_ANY_NAME = {"setattr", "globals", "vars", "__dict__"}


class Variables:
    """Globals, closures, attributes of classes and functions, defaults, and what a `partial` or a method is bound to.

    They are found once, by the names in the code of the `roots`, which are units and functions.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self._places: dict[str, Place] = {}
        search = _Search([*roots])
        self.codes = search.codes
        """Of all the users' functions that the roots can reach."""
        for place in search.variables():
            name = place.label
            while name in self._places:
                name += "'"
            self._places[name] = place

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __len__(self) -> int:
        return len(self._places)

    def leave_out(self, names: Iterable[str]) -> None:
        for name in names:
            del self._places[name]

    def values(self) -> dict[str, Any]:
        """Of those that exist by now."""
        values = {name: _value_at(place) for name, place in self._places.items()}
        return {name: value for name, value in values.items() if value is not MISSING}

    def assign(self, name: str, value: Any, merged: Callable[[Any, Any], Any]) -> None:
        """`merged` puts a new value into an old object where that can be."""
        place = self._places[name]
        if isinstance(place.holder, tuple | MethodType | BuiltinMethodType):
            _refill(_value_at(place), value, merged)
        else:
            place.assign(merged(_value_at(place), value))


def variable_of(key: str) -> str | None:
    """The variable that a checkpoint's key lies in, if any."""
    path, _, rest = key.partition("/")
    return rest.partition("/")[0].rstrip("+") if path == VARIABLES else None


def name_in_code(variable: str) -> str:
    return variable.rpartition(".")[2].rstrip("'")


class _Search(Reach):
    """Unlike a trace's guards, it needs no places inside of data, which a checkpoint looks into itself."""

    def __init__(self, roots: list[object]) -> None:
        self._roots = {*map(id, roots)}
        self.codes: list[CodeType] = []
        self._found: list[Place] = []
        self._assigned: set[str] = set()
        self._transient: set[str] = set()
        self._function_attributes: set[int] = set()
        methods = [method for root in roots if isinstance(root, Unit) for method in _methods_of(root)]
        super().__init__([(root, "function") for root in (*methods, *roots)], lambda item: False)

    def variables(self) -> Iterable[Place]:
        places: dict[tuple[int, Any], Place] = {}
        for place in (*self._found, *filter(self._is_a_variable, self.places)):
            places.setdefault(place.identity, place)
        return filter(self._may_change, places.values())

    def _is_a_variable(self, place: Place) -> bool:
        if isinstance(place.holder, type):
            return not place.key.startswith("__") and not hasattr(_value_at(place), "__get__")
        is_global = isinstance(place.holder, dict) and "__builtins__" in place.holder
        return is_global or id(place.holder) in self._function_attributes

    def _may_change(self, place: Place) -> bool:
        """What only other code assigns, as a signal's handler does, isn't the run's state."""
        name, value = name_in_code(place.label), _value_at(place)
        if name in self._transient or _is_a_whole_workflow(value):
            return False
        if value is MISSING or isinstance(value, _IMMUTABLE):
            return name in self._assigned or not self._assigned.isdisjoint(_ASSIGN_ANY_NAME)
        return name in self._assigned or not isinstance(value, _CODE)

    def _visit(self, item: Any, label: str) -> None:
        if id(item) in self._seen:
            return
        if isinstance(item, Unit):
            self._visit_unit(item)
        elif isinstance(item, (*_CODE, tuple, list, deque, dict, set, SimpleNamespace)) or self._is_own(
            type(item).__module__
        ):
            self._note_what_is_bound(item)
            super()._visit(item, label)
        elif callable(item) and (wrapped := getattr(item, "__dict__", {}).get("__wrapped__")):
            self._waiting.append((wrapped, label))

    def _visit_unit(self, unit: Unit) -> None:
        self._seen[id(unit)] = unit
        if _is_a_whole_workflow(unit) and id(unit) not in self._roots:
            return
        transient = transient_names(type(unit))
        declarers = [unit, *(kind for kind in type(unit).__mro__ if not is_ours(kind.__module__))]
        self._transient |= {name for own in declarers for name in vars(own).get("TRANSIENT", ())} - vars(unit).keys()
        self._visit_class(type(unit))
        held = [value for name, value in vars(unit).items() if name not in transient]
        self._waiting += [(item, "function") for item in (*_methods_of(unit), *held)]

    def _note_what_is_bound(self, item: Any) -> None:
        if isinstance(item, partial):
            name = getattr(item.func, "__name__", "partial")
            self._found += [Place(operator.getitem, item.args, n, f"{name}.{n}") for n in range(len(item.args))]
            self._found += [Place(dict.get, item.keywords, key, f"{name}.{key}") for key in item.keywords]
        elif isinstance(item, MethodType | BuiltinMethodType) and not isinstance(item.__self__, Unit):
            self._found.append(Place(getattr, item, "__self__", f"{item.__name__}.self"))

    def _visit_container(self, container: Any, label: str) -> None:
        items = container.values() if isinstance(container, dict) else container
        self._waiting += [(item, label) for item in [*items] if not isinstance(item, _IMMUTABLE)]

    def _visit_function(self, function: FunctionType) -> None:
        if not self._is_own(function.__globals__.get("__name__")):
            return
        super()._visit_function(function)
        self._function_attributes.add(id(vars(function)))
        self.codes.append(code := function.__code__)
        names = names_in(code)
        # What the run only writes may be read once it has ended.
        self._found += [Place(dict.get, function.__globals__, name, name) for name in names.assigned_globals]
        self._names.update(names.assigned_attributes)
        self._assigned.update(names.assigned_globals, names.assigned_attributes, names.assigned_cells)
        self._assigned |= _ASSIGN_ANY_NAME.intersection(code.co_names)
        for place in (*cells_of(function), *defaults_of(function)):
            self._found.append(place._replace(label=f"{function.__name__}.{place.label}"))


def _methods_of(unit: Unit) -> Iterator[object]:
    """The user's own. The engine calls them by names that the user's code needn't mention."""
    for kind in type(unit).__mro__:
        if not is_ours(kind.__module__):
            yield from (item for name, item in vars(kind).items() if isinstance(item, _METHODS) and name != "__init__")


def _is_a_whole_workflow(value: object) -> bool:
    """As opposed to a block of layers. It has snapshots of its own."""
    return isinstance(value, Workflow) and not hasattr(value, "lay_out")


def _value_at(place: Place) -> Any:
    if isinstance(place.holder, type):  # what a class inherits is its base's variable
        return vars(place.holder).get(place.key, MISSING)
    if isinstance(place.holder, CellType):
        try:
            return place.holder.cell_contents
        except ValueError:
            return MISSING
    return place.reader()()


def _refill(old: Any, new: Any, merged: Callable[[Any, Any], Any]) -> None:
    """For what can't be assigned, and so can have changed only in place."""
    if isinstance(old, tuple) and isinstance(new, tuple):
        for pair in zip(old, new, strict=False):
            _refill(*pair, merged)
    else:
        merged(old, new)
