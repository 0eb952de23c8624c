"""Checks for constructor arguments. Each returns the argument in its normal form, or quotes it in an error."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Literal, TypeGuard

from veles_lite.errors import BadFormatError

Pair = tuple[int, int]
Sides = tuple[Pair, Pair]
Size = int | tuple[int, ...]
Padding = int | tuple[int | Pair, ...] | Literal["same"]


def integer(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    if not _is_integer(value, least) or (most is not None and value > most):
        limit = "up" if most is None else f"to {most}"
        raise BadFormatError(f"{name} must be a whole number from {least} {limit}, not {value!r}.")
    return int(value)


def number(name: str, value: object, least: float = 0.0, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) < below:
        limit = "up" if below == math.inf else f"to below {below:g}"
        span = "" if least == -math.inf else f" from {least:g} {limit}"
        raise BadFormatError(f"{name} must be a number{span}, not {value!r}.")
    return float(value)


def numbers(name: str, values: object) -> list[float]:
    if not isinstance(values, Iterable) or isinstance(values, str | Mapping):
        raise BadFormatError(f"{name} must be a list of numbers, not {values!r}.")
    return [number(f"each of {name}", value) for value in values]


def fraction(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise BadFormatError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return float(value)


def choice(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        listing = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
        raise BadFormatError(f"{name} must be {listing}, not {value!r}.")
    return value


def pair(name: str, value: object, least: int = 1) -> Pair:
    if both := _as_pair(value, least):
        return both
    raise BadFormatError(f"{name} must be a whole number from {least} up, or (rows, columns), not {value!r}.")


def margins(name: str, value: object, alternative: str = "") -> Sides:
    match value:
        case (rows, columns) if (vertical := _as_pair(rows, 0)) and (horizontal := _as_pair(columns, 0)):
            return vertical, horizontal
        case _ if _is_integer(value, 0):
            return (int(value), int(value)), (int(value), int(value))
    raise BadFormatError(
        f"{name} must be {alternative}a whole number from 0 up, (rows, columns) or ((top, bottom), (left, right)), "
        f"not {value!r}."
    )


def sides(value: object) -> Sides | Literal["same"]:
    return "same" if isinstance(value, str) and value == "same" else margins("padding", value, '"same", ')


def window_size(name: str, value: object, least: int = 1) -> tuple[int, ...]:
    """As `pair`, or for volumes with a number for each axis."""
    if isinstance(value, tuple | list) and len(value) > 2:
        return tuple(integer(f"each of {name}", size, least) for size in value)
    return pair(name, value, least)


def window_sides(value: object) -> tuple[Pair, ...] | Literal["same"]:
    """As `sides`, or for volumes with a pair for each axis."""
    if isinstance(value, tuple | list) and len(value) > 2:
        return tuple(margins("padding", (both, both))[0] for both in value)
    return sides(value)


def _as_pair(value: object, least: int) -> Pair | None:
    match value if isinstance(value, tuple | list) else (value, value):
        case (first, second) if _is_integer(first, least) and _is_integer(second, least):
            return int(first), int(second)
    return None


def _is_integer(value: object, least: int) -> TypeGuard[int]:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least
