"""Checking the arrays that users give as samples, and the types that they are kept in."""

import logging
from collections.abc import Iterable
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite.array import Values, as_numbers
from veles_lite.data.preprocessing import Scaling
from veles_lite.data.rows import Rows, chunks, in_doubles
from veles_lite.errors import BadFormatError, suggest
from veles_lite.sequences import Sequences

Stored = Values | Rows
Inputs = Stored | Sequences
PIXEL_RANGE = 255
SHADES = (np.uint8, np.uint16, np.int16)
"""The types of arrays that a model of images takes as it does their files."""


def is_pixels(values: Inputs) -> bool:
    return not isinstance(values, Sequences) and values.dtype == np.uint8 and len(values.shape) == 4


def as_floats(values: Inputs, dtype: DTypeLike = np.float32) -> Values:
    """Values as the network gets them, but for normalization."""
    floats = np.asarray(values, dtype)
    return floats / PIXEL_RANGE if is_pixels(values) else floats


def column_names(x: Any) -> list[str] | None:
    """Of a frame whose columns have names, and not just numbers."""
    columns = [*x.columns] if hasattr(x, "columns") and hasattr(x, "shape") else []
    return columns if columns and all(isinstance(name, str) for name in columns) else None


def in_order_of(names: list[str] | None, x: Any) -> Any:
    """A frame's columns of these names. Anything else stays as it is."""
    if not (names and (own := column_names(x))) or own == names:
        return x
    for name in (name for name in names if name not in own):
        raise BadFormatError(f"The frame has no column {name!r}, which the train set had.{suggest(name, own)}")
    return x[names]


def subset(values: Stored, rows: Values) -> Stored:
    return values.subset(rows) if isinstance(values, Rows) else values[rows]


def read_inputs(x: ArrayLike, what: str, floats: DTypeLike = np.float32) -> Inputs:
    """Pixels stay bytes, and all else becomes floats."""
    x = in_doubles(x) if floats == np.float64 else x
    if _checked_when_read(x) and x.dtype != np.int32:
        return x
    if isinstance(x, Sequences):
        return Sequences(np.asarray(_finite(x.padded, what, floats)), x.lengths)
    values = _read_values(x, what)
    values = np.asarray(values)[:, None] if len(values.shape) == 1 else values
    return values if is_pixels(values) else _finite(values, what, floats)


def read_targets(y: ArrayLike, what: str, floats: DTypeLike = np.float32) -> Stored:
    """As inputs, but whole numbers become int32. So do images of only 0 and 1, which are masks."""
    y = in_doubles(y) if floats == np.float64 else y
    if _checked_when_read(y):
        return y
    values = _read_values(y, what)
    if is_pixels(values) and any(values[rows].max() > 1 for rows in chunks(values.shape)):
        return values
    parts = (values[rows] for rows in chunks(values.shape))
    if values.dtype.kind == "f" or not all(np.array_equal(part, part.astype(np.int32)) for part in parts):
        return _finite(values, what, floats)
    return values.astype(np.int32) if isinstance(values, Rows) else values.astype(np.int32, copy=False)


def read_part(x: ArrayLike, what: str, floats: DTypeLike = np.float32) -> Inputs:
    """An entry of a dict of inputs. It is read as a single input is, but whole numbers stay so."""
    if _checked_when_read(x):
        return x
    values = read_inputs(x, what, floats)
    given = x.padded if isinstance(x, Sequences) else x if isinstance(x, Rows) else as_numbers(x, what)
    if is_pixels(values) or given.dtype.kind == "f" or (whole := read_targets(given, what)).dtype != np.int32:
        return values
    if isinstance(x, Sequences):
        return Sequences(np.asarray(whole), x.lengths)
    return np.asarray(whole)[:, None] if len(whole.shape) == 1 else whole


def read_weights(given: ArrayLike, what: str, floats: DTypeLike = np.float32) -> Stored:
    if _checked_when_read(given):
        return given
    weights = np.asarray(_finite(_read_values(given, what), what, floats))
    if weights.ndim != 1 or weights.min() < 0:
        raise BadFormatError(f"{what} must hold one number from 0 up for each sample.")
    return weights


def unrounded(given: Any, kept: Inputs) -> Rows | None:
    """The values that were given, if keeping them as float32 in memory lost digits."""
    if isinstance(kept, Rows) or kept.dtype != np.float32:
        return None
    whole = in_doubles(given) if isinstance(given, Rows) else as_numbers(given, "A split")
    if whole.dtype == np.float32 or whole.dtype.itemsize < 4:
        return None
    if len(whole.shape) < len(kept.shape):
        whole = np.asarray(whole)[:, None]
    if whole.shape != kept.shape:  # sequences have been padded
        whole = np.pad(whole, [(0, room - size) for room, size in zip(kept.shape, whole.shape, strict=True)])
    if all(np.array_equal(whole[rows], np.asarray(kept)[rows]) for rows in chunks(kept.shape)):
        return None
    return whole if isinstance(whole, Rows) else Rows(whole, dtype=float)


def fit_scaling(parts: Iterable[Values]) -> Scaling:
    """The mean and deviation along the last axis. A constant feature gets the deviation 1, and so scales to 0."""
    count, sums, first = 0, np.zeros((2, 1)), None
    for part in parts:
        rows = part.reshape(-1, part.shape[-1]).astype(float)
        # Taken around the first row, the sums of a constant are exactly zero, and squares stay small.
        first = rows[0].copy() if first is None else first
        rows -= first
        count, sums = count + len(rows), sums + np.stack([rows.sum(axis=0), np.einsum("ij,ij->j", rows, rows)])
    mean, squares = sums / count
    deviation = np.sqrt(np.maximum(0, squares - mean**2))
    return Scaling((first + mean).tolist(), np.where(deviation > 1e-30, deviation, 1).tolist())


def _checked_when_read(values: object) -> TypeGuard[Rows]:
    """Users' code may make other samples at each call, so those are read only once."""
    return isinstance(values, Rows) and getattr(values.stored, "checks_itself", False)


def _read_values(given: ArrayLike, what: str) -> Stored:
    if isinstance(given, np.memmap) and given.ndim:
        given = Rows(given)
    if isinstance(given, Rows) and given.large:
        as_numbers(given[:1], what)
        return given
    values = as_numbers(given, what)
    if not values.ndim or not values.size:
        raise BadFormatError(f"{what} holds no samples: its shape is {values.shape}.")
    return np.ascontiguousarray(values)


def _finite(values: Stored, what: str, dtype: DTypeLike = np.float32) -> Stored:
    with np.errstate(over="ignore"):
        floats = values.astype(dtype) if isinstance(values, Rows) else values.astype(dtype, copy=False)
        for rows in chunks(values.shape):
            if not (finite := np.isfinite(floats[rows])).all():
                place = tuple(np.argwhere(~finite)[0])
                raise BadFormatError(
                    f"{what} holds {values[rows][place]} in sample {rows.start + place[0]}. "
                    f"Values must be finite in {floats.dtype.name}."
                )
    if floats.dtype == np.float32 and (lost := lost_differences(values)):
        feature, spread, typical = lost
        logging.getLogger("veles_lite.data").warning(
            "%s%s varies by only %g around %g, and float32 keeps little of that. Subtract a typical value first.",
            what, f", in feature {feature}," * (len(values.shape) > 1), spread, typical,
        )  # fmt: skip
    return floats


def lost_differences(values: Stored) -> tuple[int, float, float] | None:
    """The first feature whose differences float32 mostly loses, their spread, and one of its values.

    Such are timestamps within an hour. Rounding noise around a constant doesn't count.
    """
    shape = values.shape
    if (values.dtype.itemsize <= 4 and values.dtype.kind not in "iu") or shape[:-1] == (1,):
        return None
    columns = values[next(chunks(shape))].reshape(-1, shape[-1] if shape[1:] else 1)[:10_000].astype(float)
    with np.errstate(all="ignore"):
        size, spread = np.abs(columns).max(axis=0), np.ptp(columns, axis=0)
    places = np.flatnonzero((spread < 1e-5 * size) & (spread > 1e-13 * size))
    return (int(places[0]), spread[places[0]], columns[0, places[0]]) if places.size else None
