"""Checks the types of a kernel's pointers against a launch's arrays.

Drivers take bare addresses, and a cached binary has no types, so they are read from the kernel's text. Parameters that
a macro lists are passed over, and so are pointers to structs and to void.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from veles_lite.array import Array
from veles_lite.devices.device import Target
from veles_lite.errors import DeviceError
from veles_lite.kernels.launch import Launch
from veles_lite.kernels.number_types import BFLOAT16_BITS, FLOAT32

_SIGNED = {"char": "int8", "short": "int16", "int": "int32", "long": "int64"}
# The types of the arrays that each pointer takes. Hashes and masks read ints as unsigned bits.
_TAKES: dict[str, tuple[str, ...]] = {name: (dtype,) for name, dtype in _SIGNED.items()}
_TAKES |= {f"u{name}": (f"u{dtype}",) for name, dtype in _SIGNED.items()}
_TAKES |= {"float": ("float32", "complex64"), "double": ("float64", "complex128")}  # as pairs of their parts
_TAKES |= {"half": ("float16",), "short": ("int16", BFLOAT16_BITS.name), "bool": ("bool",)}
_TAKES |= {"char": ("int8", "bool"), "uchar": ("uint8", "bool"), "uint": ("uint32", "int32")}
_POINTER_TO = {takes[0]: name for name, takes in _TAKES.items()} | {"bool": "uchar"}

_QUALIFIER = re.compile(r"\b(?:const|volatile|signed|GLOBAL|(?:__)?(?:global|constant|restrict)(?:__)?)\b")
_PARAMETER = re.compile(r"\s*(?:(?:IN|OUT)\s*\(([\w\s]+)\)|([\w\s]+)\*)\s*(\w+)\s*")
COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/")
_UP_TO_THE_BODY = re.compile(r"([^{;]*)\)\s*\{")


class _Pointer(NamedTuple):
    name: str
    type: str
    array: Array

    @property
    def fits(self) -> bool:
        return self.array.device_dtype.name in _TAKES[self.type]

    @property
    def moves_words(self) -> bool:
        """Products pack bytes and bfloat16 into words of 32 bits, which they move as floats."""
        dtype = self.array.dtype
        return (self.type == "float" and dtype.itemsize < 4) or (self.type == "uint" and dtype == FLOAT32)


def checked(launch: Launch, source: str, target: Target, *, is_built_in: bool) -> Launch:
    """The launch, or the same in doubles if all its pointers to float have arrays of float64."""
    first: _Pointer | None = None
    for parameters in _parameter_lists(launch.name, source):  # an #if may choose among several
        pointers = [*_pointers(parameters, launch, source)]
        pointers = [pointer for pointer in pointers if not (is_built_in and pointer.moves_words)]
        wrong = [pointer for pointer in pointers if not pointer.fits]
        if not wrong:
            return launch
        floats = [pointer for pointer in pointers if pointer.type == "float"]
        in_doubles = wrong == floats and all(pointer.array.dtype == np.float64 for pointer in floats)
        if in_doubles and launch.number_type == FLOAT32 and not is_built_in:
            # Its grid and its constants were planned for the target's own vectors.
            return replace(launch, dtype=np.float64, constants={"WIDTH": target.width, **launch.constants})
        first = first or wrong[0]
    if first is None:
        return launch
    given = first.array.device_dtype.name
    raise DeviceError(
        f"kernel {launch.name!r} takes {first.name} as a pointer to {first.type}, but gets an array of {given}. "
        f"Make that array {_TAKES[first.type][0]}, or the parameter a pointer to {_POINTER_TO.get(given, given)}."
    )


def parameter_names(launch: Launch, source: str) -> list[str]:
    """For messages. A parameter that a macro lists goes by its number."""
    names = [f"argument {number + 1}" for number in range(launch.argument_count)]
    for parameters in _parameter_lists(launch.name, source):
        leading, trailing = _declared(parameters)
        if trailing is not None or len(leading) == len(names):
            for place, (_, name) in enumerate(leading[: len(names)]):
                names[place] = name
            break
    return names


def _parameter_lists(name: str, source: str) -> Iterator[str]:
    for found in re.finditer(rf"{re.escape(name)}\s*\(", source):
        before = source[max(0, found.start() - 200) : found.start()]
        is_definition = before[-1:].isspace() and before.rstrip().endswith(("KERNEL", "void"))
        if is_definition and "//" not in before.rpartition("\n")[2]:
            head = _UP_TO_THE_BODY.match(COMMENT.sub(" ", source[found.end() : found.end() + 4000]))
            if head:
                yield head[1]


def _pointers(parameters: str, launch: Launch, source: str) -> Iterator[_Pointer]:
    leading, trailing = _declared(parameters)
    arguments = [*launch.arrays, *[None] * bool(launch.scratch)]
    if trailing is None and len(leading) != len(arguments):  # the device reports that
        return
    pairs = [*zip(leading, arguments, strict=False), *zip(trailing or (), reversed(arguments), strict=False)]
    for (spelled, name), array in pairs:
        if array is not None and (kind := _resolved(spelled, source)):
            yield _Pointer(name, kind, array)


@functools.lru_cache(maxsize=256)
def _declared(parameters: str) -> tuple[list[tuple[str, str]], list[tuple[str, str]] | None]:
    """The types and names up to the first macro. If there is one, also those after the last, backwards."""
    found = [_PARAMETER.fullmatch(_QUALIFIER.sub(" ", text)) for text in parameters.split(",")]

    def plain(matches: list[re.Match[str] | None]) -> list[tuple[str, str]]:
        end = matches.index(None) if None in matches else len(matches)
        return [(match[1] or match[2], match[3]) for match in matches[:end] if match]

    return plain(found), plain(found[::-1]) if None in found else None


def _resolved(spelled: str, source: str, depth: int = 0) -> str | None:
    """A type's name in OpenCL, without its lanes. It follows a macro or a typedef that has one meaning."""
    words = _QUALIFIER.sub(" ", spelled).replace("LONG", "long").split()
    sign, rest = "u" * ("unsigned" in words), [word for word in words if word != "unsigned"] or ["int"]
    if (name := sign + rest[0].rstrip("0123456789")) in _TAKES:
        return name
    alias = re.escape(rest[0])
    meanings = re.findall(rf"#\s*define[ \t]+{alias}[ \t]+([\w \t]+)", source)
    meanings += re.findall(rf"typedef\s+([\w ]+?)\s+{alias}\s*;", source)
    kinds = {_resolved(meaning, source, depth + 1) for meaning in meanings} if depth < 4 else set()
    return kinds.pop() if len(kinds) == 1 else None
