"""Laying a table's encoded columns out as rows of features."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Values
from veles_lite.data import rows as stored_rows
from veles_lite.data.files.spool import spooled
from veles_lite.data.preprocessing import Column, TableFormat
from veles_lite.data.rows import Rows, chunks
from veles_lite.data.tables.encoding import NO_DATA, Encoded, Encoder, write_features
from veles_lite.data.tables.sheet import Sheet

# Columns become rows in tiles that stay in the processor's cache.
_TILE = 4096, 32


def bare_features(sheet: Sheet, form: TableFormat, dtype: DTypeLike) -> tuple[Values, list[int]] | None:
    """Features with those of `form.bare` in place, if they come as numbers, and the columns that are left to do."""
    shape, bare = (len(sheet), form.starts[-1]), form.bare
    if sheet.numbers is None or not bare.columns or _is_large(shape, dtype):
        return None
    places = sheet.only_places(form.names)
    if (values := sheet.numbers([places[own] for own in bare.columns] if bare.others else places)) is None:
        return None
    x, is_all, odd = np.zeros(shape, dtype), len(bare.columns) == shape[1], set[int]()
    with np.errstate(over="ignore"):
        for rows, own in itertools.product(_pieces(len(x), _TILE[0]), _pieces(len(bare.columns), _TILE[1])):
            tile = values[rows, own] if bare.origins is None else values[rows, own] - bare.origins[own]
            x[rows, own if is_all else bare.features[own]] = tile = tile.astype(dtype, copy=False)
            if not float(np.maximum(tile.max(), -tile.min())) < NO_DATA / 2:
                odd.update(itertools.compress(bare.columns[own], ~(np.abs(tile).max(axis=0) < NO_DATA / 2)))
    return x, sorted([*bare.others, *odd])


def all_features(
    encoder: Encoder,
    form: TableFormat,
    columns: Mapping[int, Column],
    dtype: DTypeLike,
    x: Values | None,
    *,
    fill: bool,
) -> Values:
    """Of the columns at these places. `x` may hold those of the others."""
    shape, encoded = (len(encoder.sheet), form.starts[-1]), dict[int, Encoded]()

    def values() -> Iterator[Values]:
        for place, column in columns.items():
            own = encoder.encoded(column)
            encoded[place] = own._replace(values=np.zeros(0))
            yield own.values

    def write(rows: slice, out: Values) -> Values:
        for place, own in encoded.items():
            write_features(own, rows, out[:, form.starts[place] : form.starts[place + 1]], fill=fill)
        return out

    if _is_large(shape, dtype):  # the columns' values wait on disk too
        for place, own in zip(columns, spooled(values(), (len(columns), len(encoder.sheet)), float), strict=True):
            encoded[place] = encoded[place]._replace(values=own)
        pieces = (write(rows, np.zeros((len(encoder.sheet.lines[rows]), shape[1]), dtype)) for rows in chunks(shape))
        return spooled(pieces, shape, dtype)
    encoded |= {place: encoder.encoded(column) for place, column in columns.items()}
    x = np.zeros(shape, dtype) if x is None else x
    for rows in _pieces(len(x), _TILE[0]):
        write(rows, x[rows])
    return x


def fill_gaps(form: TableFormat, x: Rows) -> None:
    fills = np.repeat([column.fill for column in form.columns], [column.width for column in form.columns])
    for rows in chunks(x.stored.shape):
        np.copyto(x.stored[rows], fills, "unsafe", np.isnan(x.stored[rows]))


def _is_large(shape: tuple[int, int], dtype: DTypeLike) -> bool:
    return shape[0] * shape[1] * np.dtype(dtype).itemsize > stored_rows.IN_MEMORY_BYTES


def _pieces(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]
