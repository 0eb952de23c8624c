"""Checks for constructor arguments. Each returns the argument in its normal form, or quotes it in an error."""

import math
from numbers import Integral, Real
from typing import Literal, TypeGuard

from veles_lite.errors import BadFormatError

Pair = tuple[int, int]
Sides = tuple[Pair, Pair]
Size = int | Pair
Padding = int | Pair | Sides | Literal["same"]


def whole(name: str, value: object, least: int = 1) -> int:
    if not _is_whole(value, least):
        raise BadFormatError(f"{name} must be a whole number from {least} up, not {value!r}.")
    return int(value)


def number(name: str, value: object, least: float = 0.0, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) < below:
        limit = "up" if below == math.inf else f"to below {below:g}"
        raise BadFormatError(f"{name} must be a number from {least:g} {limit}, not {value!r}.")
    return float(value)


def pair(name: str, value: object, least: int = 1) -> Pair:
    if both := _as_pair(value, least):
        return both
    raise BadFormatError(f"{name} must be a whole number from {least} up, or (rows, columns), not {value!r}.")


def sides(value: object) -> Sides | Literal["same"]:
    match value:
        case "same":
            return "same"
        case (rows, columns) if (vertical := _as_pair(rows, 0)) and (horizontal := _as_pair(columns, 0)):
            return vertical, horizontal
        case _ if _is_whole(value, 0):
            return (int(value), int(value)), (int(value), int(value))
    raise BadFormatError(
        'padding must be a whole number from 0 up, (rows, columns), ((top, bottom), (left, right)) or "same", '
        f"not {value!r}."
    )


def _as_pair(value: object, least: int) -> Pair | None:
    match value if isinstance(value, tuple | list) else (value, value):
        case (first, second) if _is_whole(first, least) and _is_whole(second, least):
            return int(first), int(second)
    return None


def _is_whole(value: object, least: int) -> TypeGuard[int]:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least
