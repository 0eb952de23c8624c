"""What a checkpoint needs to know of Python's own types, and how it finds the program's classes by name."""

import array
import collections
import datetime
import decimal
import fractions
import functools
import hashlib
import io
import itertools
import pickle
import re
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from veles_lite.errors import BadFormatError
from veles_lite.transforms.places import is_a_library, is_ours

_BY_ARGUMENTS = (
    complex, range, slice, frozenset, fractions.Fraction, decimal.Decimal,
    datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone,
)  # fmt: skip
_CLASSES = (
    *_BY_ARGUMENTS, bytearray, array.array, itertools.count, SimpleNamespace, int, float, bool, str, list, dict, set,
    collections.Counter, collections.OrderedDict, collections.defaultdict, collections.deque,
)  # fmt: skip
_CODE = type, ModuleType, FunctionType, MethodType, BuiltinFunctionType, functools.partial
_SEQUENCES: tuple[Any, ...] = [], (), range(0), "", "é", b"", np.empty(0)
_SEQUENCE_ITERATORS = {type(iter(sequence)) for sequence in _SEQUENCES}


def arguments_of(value: Any) -> tuple[Any, ...] | None:
    """What its class makes an equal value of, for the types of the standard library that can be stored so."""
    if type(value) in _BY_ARGUMENTS:
        return tuple(value.__reduce__()[1]) if type(value) is not complex else (value.real, value.imag)
    if type(value) is bytearray:
        return (bytes(value),)
    if type(value) is array.array:
        return value.typecode, value.tobytes()
    if type(value) is itertools.count and (numbers := re.fullmatch(r"count\((-?\d+)(?:, (-?\d+))?\)", repr(value))):
        return int(numbers[1]), int(numbers[2] or 1)
    return None


def place_of(iterator: Any) -> tuple[Any, int | None] | None:
    """The sequence that an iterator goes through, and the state that tells how far it has come."""
    if type(iterator) not in _SEQUENCE_ITERATORS:
        return None
    _, (sequence,), *state = iterator.__reduce__()
    return sequence, state[0] if state else None


def name_of_class(kind: object) -> str | None:
    """Only the program's own classes have one, and the standard ones that hold plain values."""
    if not isinstance(kind, type):
        return None
    module = kind.__module__
    is_users = not is_ours(module) and (module.startswith("veles_lite.") or not is_a_library(module))
    return f"{module}:{kind.__qualname__}" if is_users or kind in _CLASSES else None


def class_named(name: str) -> type:
    """One that is defined already. Of several definitions, as inside a function, it is the latest."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    for kind in itertools.chain([found], _CLASSES, _subclasses(object)):
        if isinstance(kind, type) and kind.__qualname__ == qualified and name_of_class(kind) == name:
            return kind
    raise BadFormatError(f"it holds an object of the class {qualified}, which {module} doesn't define.")


def made_of(kind: type, arguments: list[Any]) -> Any:
    """The way back from `arguments_of`. No other class is ever called."""
    if kind not in (*_BY_ARGUMENTS, bytearray, array.array, itertools.count):
        raise ValueError(f"{kind.__name__} isn't stored by its arguments")
    return kind(*arguments)


def hides_its_place(value: object) -> bool:
    """Whether it is an iterator, such as a generator or a file that is being read."""
    if isinstance(value, io.IOBase):
        return not value.closed and not value.writable()
    return isinstance(value, Iterator)


def fingerprint(value: object) -> bytes | None:
    """It changes with the contents of another library's object. None where those are unknown, or only output."""
    module = type(value).__module__
    if isinstance(value, _CODE) or is_ours(module) or module.startswith("matplotlib"):
        return None
    digest = hashlib.blake2b()
    try:
        _ContentPickler(SimpleNamespace(write=digest.update), pickle.HIGHEST_PROTOCOL).dump(value)
    except Exception:
        return None
    return digest.digest()


class _ContentPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A tensor's pickle names the address of its memory."""
        if hasattr(type(value), "detach") and hasattr(type(value), "numpy"):
            return tuple, ([value.detach().cpu().numpy()],)
        return NotImplemented


def _subclasses(kind: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in reversed(subclasses):
        yield subclass
        yield from _subclasses(subclass)
