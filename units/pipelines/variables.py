"""The variables that a function on the host can change, so that a checkpoint keeps them as it does attributes."""

from collections import deque
from collections.abc import Callable
from functools import partial
from types import CellType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from veles_lite.flow.unit import Unit
from veles_lite.transforms.places import MISSING, Place, Reach


class Variables:
    """Those in closures and modules, a `partial`'s keywords, and defaults. Checkpoints see them in `namespace`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        reach = Reach([(function, "function")], lambda item: isinstance(item, Unit))
        places = [place for place in reach.places if _is_a_variable(place)]
        if isinstance(function, partial):
            places += [Place(dict.get, function.keywords, name, name) for name in function.keywords]
            places.append(Place(getattr, function, "args", "arguments"))
        self._places: dict[str, Place] = {}
        for place in places:
            name = place.label
            while name in self._places:
                name += "'"
            self._places[name] = place
        self.namespace = SimpleNamespace()
        self.gather()

    def gather(self) -> None:
        """Before a checkpoint reads the namespace."""
        vars(self.namespace).update({name: place.reader()() for name, place in self._places.items()})

    def scatter(self) -> None:
        """After a checkpoint has written it."""
        for name, place in self._places.items():
            old, new = place.reader()(), vars(self.namespace)[name]
            if not _refilled(old, new):
                place.assign(new)


def _is_a_variable(place: Place) -> bool:
    value = place.reader()()
    if value is MISSING or isinstance(value, ModuleType | type):
        return False
    is_global = isinstance(place.holder, dict) and "__builtins__" in place.holder
    return is_global or isinstance(place.holder, CellType) or place.key in ("__defaults__", "__kwdefaults__")


def _refilled(old: Any, new: Any) -> bool:
    """Puts the new contents into the old object, which others may hold too, if that can be."""
    if old is new:
        return True
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        fits = (old.shape, old.dtype) == (new.shape, new.dtype) and old.flags.writeable
        if fits:
            old[...] = new
        return fits
    if isinstance(old, deque | list) and type(new) is type(old):
        old.clear()
        old.extend(new)
        return True
    if isinstance(old, dict) and isinstance(new, dict):
        old.clear()
        old.update(new)
        return True
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        return all(map(_refilled, old, new))
    return isinstance(old, int | float | str) and type(new) is type(old) and old == new
