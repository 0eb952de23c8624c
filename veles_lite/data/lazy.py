"""Samples that users' code makes when they are needed: by index, or as a stream of batches."""

from __future__ import annotations

import inspect
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from veles_lite.array import Shape, Values, as_numbers
from veles_lite.data.parts import as_parts, from_parts
from veles_lite.data.rows import Rows
from veles_lite.data.samples import read_inputs, read_part, read_targets, read_weights
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.locks import Lock

_LOG = logging.getLogger("veles_lite.data")
_PATIENCE_SECONDS = 10
SIDES = ("x", "y", "weights")
Columns = dict[tuple[str, str], Values]
"""By side and key."""


@dataclass
class _Reading:
    epoch: int = 1
    fetched: dict[SampleSource, tuple[Values, Columns]] = field(default_factory=dict)
    """The last rows of each."""


_READING: ContextVar[_Reading | None] = ContextVar("reading", default=None)


@contextmanager
def reading(epoch: int = 1) -> Iterator[None]:
    """Goes around reading the same rows of several columns. Each sample is then made once, so its x and y match."""
    outer = _READING.get()
    token = _READING.set(outer if outer and outer.epoch == epoch else _Reading(epoch))
    try:
        yield
    finally:
        _READING.reset(token)


class SampleSource:
    """Its first sample decides the shapes and types."""

    def __init__(self, what: str, count: int, first: Columns) -> None:
        self._what, self.count, self._first = what, count, first

    def sides(self) -> list[Any]:
        """x, y and the weights, or None for those that it lacks."""
        found = [{key: Rows(LazyArray(self, (own, key))) for own, key in self._first if own == side} for side in SIDES]
        return [from_parts(parts) if parts else None for parts in found]

    def fetch(self, rows: Values, epoch: int) -> Columns:
        raise NotImplementedError

    def like(self, key: tuple[str, str]) -> Values:
        return self._first[key]

    def _fitting(self, columns: Columns, where: str) -> Columns:
        if columns.keys() != self._first.keys():
            raise BadFormatError(f"{where} of {self._what} has other parts than the first one.")
        for key, first in self._first.items():
            values, name = columns[key], " ".join(filter(None, key))
            if values.shape[1:] != first.shape[1:]:
                raise BadFormatError(
                    f"{where} of {self._what} has {shape_text(values.shape[1:])} values of {name} a sample, but the "
                    f"first has {shape_text(first.shape[1:])}. Resize or pad them, or use Sequences."
                )
            # Bytes are pixels, unless they hold only 0 and 1 in a target.
            fits = values.dtype == np.int32 and (first.dtype.kind == "f" or np.isin(values, (0, 1)).all())
            fits |= values.dtype.kind == first.dtype.kind == "f"
            if values.dtype != first.dtype and not fits:
                raise BadFormatError(
                    f"{where} of {self._what} has {name} of {values.dtype.name}, but the first has {first.dtype.name}."
                )
        return columns


@dataclass(frozen=True)
class LazyArray:
    source: SampleSource
    key: tuple[str, str]
    checks_itself = True

    @property
    def shape(self) -> Shape:
        return (len(self), *self.source.like(self.key).shape[1:])

    @property
    def dtype(self) -> np.dtype[Any]:
        """Its `Rows` round doubles, unless they are asked not to."""
        dtype = self.source.like(self.key).dtype
        return np.dtype(np.float32) if dtype.kind == "f" else dtype

    def __len__(self) -> int:
        return self.source.count

    def __getitem__(self, rows: Values) -> Values:
        if not len(rows):
            return self.source.like(self.key)[:0]
        now = _READING.get() or _Reading()
        if self.source not in now.fetched or not np.array_equal(now.fetched[self.source][0], rows):
            now.fetched[self.source] = rows, self.source.fetch(rows, now.epoch)
        return now.fetched[self.source][1][self.key]


class Items(SampleSource):
    """Anything with `__len__` and `__getitem__`, whose items are x, (x, y) or (x, y, weight)."""

    def __init__(self, items: Any, what: str) -> None:
        if not len(items):
            raise BadFormatError(f"{what} holds no samples.")
        self._items, self._what, self._lock = items, what, Lock()
        super().__init__(what, len(items), self._item(0))

    def fetch(self, rows: Values, epoch: int) -> Columns:
        with self._lock:
            items = [self._fitting(self._item(row), f"Item {row}") for row in rows.tolist()]
        return {key: np.concatenate([item[key] for item in items]) for key in items[0]}

    def _item(self, row: int) -> Columns:
        return _columns(self._items[row], f"Item {row} of {self._what}", one=True)


class Batches(SampleSource):
    """A function that yields batches, each x, (x, y) or (x, y, weights). If it takes an argument, that is the epoch."""

    def __init__(self, function: Callable[..., Iterable[object]], what: str, count: int | None) -> None:
        self._what, self._lock, self._endless = what, Lock(), count is not None
        self._of_epoch = _taking_the_epoch(function)
        self._restart(1)
        if (first := next(self._batches, None)) is None:
            raise BadFormatError(f"{what} yields no batches.")
        super().__init__(what, count or self._counted(first), {key: values[:1] for key, values in first.items()})
        self._epoch = 0

    def fetch(self, rows: Values, epoch: int) -> Columns:
        order, pieces = np.argsort(rows, kind="stable"), list[Columns]()
        waiting = rows[order]
        with self._lock:
            if epoch != self._epoch or waiting[0] < self._start:
                self._restart(epoch)
            while len(waiting):
                here = int(np.searchsorted(waiting, self._end))
                if here:
                    pieces.append({key: values[waiting[:here] - self._start] for key, values in self._batch.items()})
                    waiting = waiting[here:]
                else:
                    self._advance()
            if not self._endless and self._end >= self.count and (self._end > self.count or any(self._batches)):
                raise BadFormatError(f"{self._what} yields more than the {self.count:,} samples that it did at first.")
        return {key: np.concatenate([piece[key] for piece in pieces])[np.argsort(order)] for key in pieces[0]}

    def _restart(self, epoch: int) -> None:
        batches = enumerate(self._of_epoch(epoch))
        self._batches = (_columns(batch, f"Batch {number} of {self._what}", one=False) for number, batch in batches)
        self._epoch, self._start, self._end = epoch, 0, 0

    def _advance(self) -> None:
        epoch, self._epoch = self._epoch, 0  # a generator that has raised can't go on
        if (batch := next(self._batches, None)) is None:
            raise BadFormatError(
                f"{self._what} ended after {self._end:,} of its {self.count:,} samples. "
                "Each call must yield them all anew."
            )
        self._batch = self._fitting(batch, f"The batch from sample {self._end:,}")
        self._epoch, self._start, self._end = epoch, self._end, self._end + _count(batch)

    def _counted(self, first: Columns) -> int:
        count, due = _count(first), time.monotonic() + _PATIENCE_SECONDS
        for batch in self._batches:
            count += _count(batch)
            if time.monotonic() > due:
                due = np.inf
                _LOG.warning("%s is still being counted. If it never ends, give samples_per_epoch.", self._what)
        return count


def _taking_the_epoch(function: Callable[..., Iterable[object]]) -> Callable[[int], Iterable[object]]:
    parameters = inspect.signature(function).parameters
    if "epoch" in parameters and "epoch" not in getattr(function, "keywords", ()):  # unless a partial has bound it
        return function if parameters["epoch"].kind.name == "POSITIONAL_ONLY" else lambda epoch: function(epoch=epoch)
    return function if any(p.default is p.empty for p in parameters.values()) else lambda _: function()


def source_of(given: object, what: str, count: int | None) -> SampleSource | None:
    """None for arrays, and what numpy reads as one."""
    if isinstance(given, tuple | list | Mapping | str | bytes | bytearray | Rows | None) or hasattr(given, "__array__"):
        return None
    if isinstance(given, Iterator):
        raise BadFormatError(f"{what} can be read only once. Pass the function that makes it.")
    if hasattr(given, "__len__") and hasattr(given, "__getitem__"):
        return None if isinstance(given, range) else Items(given, what)
    if isinstance(given, Iterable):
        return Batches(lambda: given, what, count)
    return Batches(given, what, count) if callable(given) else None


def _columns(given: object, where: str, *, one: bool) -> Columns:
    """A list is what PyTorch's DataLoader makes of a tuple."""
    listed = isinstance(given, list) and all(hasattr(side, "__array__") or isinstance(side, Mapping) for side in given)
    sides: Any = given if isinstance(given, tuple) or listed else (given,)
    if not 1 <= len(sides) <= len(SIDES):
        raise BadFormatError(f"{where} must be x, (x, y) or (x, y, weights), not {len(sides)} things.")
    columns: Columns = {}
    for side, parts in zip(SIDES, sides, strict=False):
        for key, part in as_parts(parts).items():
            what = f"{where}'s {key or side}"
            values = as_numbers(part, what)
            if one:
                is_grey = values.dtype == np.uint8 and values.ndim == 2 and side == "x"
                values = values[None, ..., None] if is_grey else values[None]
            read: Any = {"x": read_part if key else read_inputs, "y": read_targets, "weights": read_weights}[side]
            checked = np.asarray(read(values, what))
            is_rounded = checked.dtype == np.float32 and not np.can_cast(values.dtype, np.float32)
            columns[side, key] = values.astype(float).reshape(checked.shape) if is_rounded else checked
    if len({len(values) for values in columns.values()}) > 1:
        raise BadFormatError(f"{where} holds more samples of one part than of another.")
    return columns


def _count(batch: Columns) -> int:
    return len(next(iter(batch.values())))
