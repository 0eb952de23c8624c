"""How an item's values get from one stage to the next: as an `Array`, or as tuples and dicts of them."""

import inspect
from collections.abc import Callable
from numbers import Number
from typing import Any, ClassVar

import numpy as np

from veles_lite.array import Array, Values, as_numbers
from veles_lite.errors import BadFormatError
from veles_lite.flow.links import slots
from veles_lite.flow.unit import Unit
from veles_lite.trees import leaves_of, map_leaves, with_leaves

_ENTRY = "output."
_MOST_PEEKED = 2**11
_ARRAYS = np.ndarray, Array
_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


class Outlet:
    """A unit's `output`. It stays the same object while its form does, since traces are guarded by that."""

    def __init__(self, unit: Unit) -> None:
        self._unit, self._form = unit, 0
        self.arrays = [Array()]
        vars(unit)["output"] = self.arrays[0]

    def arrays_for(self, count: int) -> list[Array]:
        self.arrays += [Array() for _ in range(count - len(self.arrays))]
        return self.arrays[:count]

    def arrange(self, form: Any) -> None:
        """`form` is a tree with each array's place in `arrays`."""
        if form == self._form:
            return
        output = map_leaves(lambda leaf: self.arrays[leaf] if is_data(leaf) else leaf, form)
        attributes, self._form = vars(self._unit), form
        for name in [name for name in attributes if name.startswith(_ENTRY)]:
            attributes[name] = None
        entries = output.items() if isinstance(output, dict) else ()
        attributes.update({entry_name(key): entry for key, entry in entries}, output=output)


class HostUnit(Unit):
    """Makes an item's `values` on the host. Its `output` has them as Arrays, for the units that link it."""

    TRANSIENT: ClassVar[tuple[str, ...]] = ("output", "values")

    output: Any

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.values: Any = None
        self._outlet = Outlet(self)

    def give(self, values: Any) -> None:
        self.values, outlet = values, self._outlet
        if type(values) is np.ndarray and values.dtype.kind in "biufc":
            outlet.arrange(0)
            _hold(outlet.arrays[0], values)
        elif self.is_linked():
            values = _with_lists_as_arrays(values)
            leaves, form = split(values)
            for array, leaf in zip(outlet.arrays_for(len(leaves)), leaves, strict=True):
                _hold(array, _as_array(leaf))
            outlet.arrange(form)

    def is_linked(self) -> bool:
        """Whether another unit takes its `output`."""
        return any(slot.followers for name, slot in slots(self).items() if name.startswith("output"))


def entry_name(key: str) -> str:
    """The attribute by which a unit links one entry of an `output` that is a dict."""
    return f"{_ENTRY}{key}"


def is_data(leaf: object) -> bool:
    """Text and None go from stage to stage as they are."""
    return not (leaf is None or isinstance(leaf, str))


def split(tree: Any) -> tuple[list[Any], Any]:
    """The leaves that are data, and the tree with each one's place among those."""
    leaves = [*filter(is_data, leaves_of(tree))]
    return leaves, with_leaves(tree, range(len(leaves)), is_data)


def owned(values: Any) -> Any:
    """With numpy arrays that nobody else holds, in the place of all arrays."""
    return _owned_leaf(values) if type(values) in _ARRAYS else map_leaves(_owned_leaf, values)


def caller_of(function: Callable[..., Any], values: Any) -> Callable[[Any], Any]:
    """A tuple's entries go to several parameters and a dict's to those of their names. One parameter takes it whole."""
    if not isinstance(values, tuple | dict):
        return function
    try:
        parameters = [*inspect.signature(function).parameters.values()]
    except ValueError:  # as for some of numpy's
        return function
    required = [one for one in parameters if one.default is one.empty and one.kind in _POSITIONAL]
    if isinstance(values, dict):
        by_name = len(required) != 1 or required[0].name in values
        return (lambda entries: function(**entries)) if by_name else function
    return (lambda entries: function(*entries)) if len(required) != 1 else function


def _owned_leaf(leaf: Any) -> object:
    if isinstance(leaf, Array):
        # A brief run copies a small output at once if the host has read it before.
        return leaf.peek().copy() if leaf.size <= _MOST_PEEKED else leaf.copy_out()
    if type(leaf) in (np.ndarray, np.memmap):
        return np.array(leaf, leaf.dtype if leaf.dtype.isnative else leaf.dtype.newbyteorder("="), order="C")
    return leaf


def _as_array(leaf: Any) -> Values:
    if hasattr(leaf, "filled"):
        raise BadFormatError("it gives a masked array, whose mask would be lost. Fill it, or give the mask beside it.")
    return as_numbers(leaf, "What it gives", complex_too=True)


def _hold(array: Array, values: Values) -> None:
    if not (values.flags.c_contiguous and values.dtype.isnative):
        values = owned(values)
    array.allocate(values.shape, values.dtype)
    array.hold(values.view())


def _with_lists_as_arrays(values: Any) -> Any:
    """A list of numbers is one array, and no tree."""
    if isinstance(values, dict):
        return {key: _with_lists_as_arrays(entry) for key, entry in values.items()}
    if isinstance(values, list) and all(isinstance(leaf, Number) for leaf in leaves_of(values)):
        return _as_array(values)
    if type(values) in (tuple, list):
        return type(values)(map(_with_lists_as_arrays, values))
    return values
