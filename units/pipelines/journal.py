"""`results.jsonl`, in which each finished item has one line. It is all that says which items are done."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import date
from pathlib import Path, PurePath
from typing import Any, BinaryIO

import numpy as np

from veles_lite.errors import BadFormatError
from veles_lite.files import writing_into
from veles_lite.units.pipelines.jobs import Job

KEY = "item"
_NUMPY = np.ndarray, np.generic


class Journal:
    """Without a file: the lines are printed."""

    count = 0
    """The lines so far."""

    def line_of(self, job: Job, returned: object) -> bytes:
        return b"" if returned is None else _line(job.key, returned)

    def append(self, lines: Sequence[bytes]) -> None:
        self.count += len(lines)
        if text := b"".join(lines):
            # Ranks' other output is hidden, but for the first one's.
            is_hidden = getattr(sys.stdout, "name", None) == os.devnull
            print(text.decode(), end="", file=sys.__stdout__ if is_hidden else sys.stdout, flush=True)

    def close(self) -> None:
        pass


class FileJournal(Journal):
    """If it `is_shared` among ranks, they take turns by a lock."""

    def __init__(self, path: Path, *, is_shared: bool) -> None:
        import filelock  # slow to import

        self._path, self._size, self._is_shared = path, 0, is_shared
        self._turn: AbstractContextManager[object] = nullcontext()
        if is_shared:
            self._turn = filelock.FileLock(path.with_name(f".{path.name}.lock"))
        with writing_into(path.parent):
            self._file = path.open("a+b", buffering=0)

    def read_keys(self) -> set[str]:
        keys = set()
        with writing_into(self._path.parent), self._turn, self._path.open("r+b") as file:
            for number, line in enumerate(file, 1):
                if (key := _key_in(line)) is not None:
                    keys.add(key)
                elif line.strip() and line.endswith(b"\n"):
                    raise BadFormatError(f"Line {number} of {self._path} names no {KEY}. Repair it, or delete it.")
            self._catch_up(file)
        self.count = len(keys)
        return keys

    def line_of(self, job: Job, returned: object) -> bytes:
        return _line(job.key, {} if returned is None else returned)

    def append(self, lines: Sequence[bytes]) -> None:
        text = b"".join(lines)
        with writing_into(self._path.parent), self._turn:
            if self._is_shared:
                # On a network's disk, only opening a file shows what other machines have written.
                with self._path.open("r+b") as file:
                    self._catch_up(file)
                    file.write(text)
            else:
                rest = memoryview(text)
                while rest:
                    rest = rest[self._file.write(rest) :]
        self.count, self._size = self.count + len(lines), self._size + len(text)

    def sync(self) -> None:
        """The lines then outlast a power cut too."""
        with writing_into(self._path.parent):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file:
            self.sync()

    def _catch_up(self, file: BinaryIO) -> None:
        """Counts the lines that others have added, and takes away one that a kill has cut short."""
        file.seek(self._size)
        for line in iter(file.readline, b""):
            if not line.endswith(b"\n"):
                if _key_in(line) is None:
                    file.truncate(self._size)
                    break
                self._size += file.write(b"\n")
            self.count, self._size = self.count + 1, self._size + len(line)
        file.seek(self._size)


def key_of_line(line: bytes) -> str:
    key: str = json.loads(line)[KEY]
    return key


def _key_in(line: bytes) -> str | None:
    try:
        key = key_of_line(line)
    except (ValueError, LookupError, TypeError):
        return None
    return key if isinstance(key, str) else None


def _line(key: str, returned: Any) -> bytes:
    fields = returned if type(returned) is dict else _as_fields(returned)
    if KEY in fields and str(fields[KEY]) != key:
        raise BadFormatError(f"its line has {fields[KEY]!r} under {KEY!r}, where its key goes. Give that another name.")
    fields = {KEY: key, **fields}
    fields[KEY] = key
    try:
        text = _ENCODER.encode(fields)
    except (TypeError, ValueError):  # for a key of numpy's, or NaN
        text = _ENCODER.encode(_plain(fields))
    return text.encode() + b"\n"


def _as_fields(returned: Any) -> Mapping[Any, object]:
    if hasattr(returned, "_asdict"):
        returned = returned._asdict()
    elif dataclasses.is_dataclass(returned):
        returned = _converted(returned)
    return returned if isinstance(returned, Mapping) else {"result": returned}


def _plain(value: Any) -> Any:
    """JSON has only text for keys, and null for NaN and the infinities."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(name): _plain(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return value if value is None or isinstance(value, int | str) else _plain(_converted(value))


def _converted(value: Any) -> object:
    if isinstance(value, _NUMPY) and value.dtype.kind in "biufUO":
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, PurePath | date | np.datetime64):
        return str(value)
    kind = getattr(value, "dtype", type(value).__name__)
    raise BadFormatError(f"its line can hold real numbers, text, arrays, lists and dicts, but no {kind}.")


_ENCODER = json.JSONEncoder(allow_nan=False, default=_converted)
