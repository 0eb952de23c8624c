"""Which items a process has to do: those that have no line yet, and are this rank's share."""

from __future__ import annotations

import hashlib
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence, Set, Sized
from operator import length_hint

import numpy as np

from veles_lite.errors import BadFormatError, blame
from veles_lite.units.parallel.ranks import Ranks
from veles_lite.units.pipelines.jobs import Job
from veles_lite.units.pipelines.source import Source

_ADDRESS = re.compile(r"<.* at 0x[0-9a-fA-F]+", re.DOTALL)
_REMEDY = "Give Source a key= that tells items apart by what lasts, such as a name or a number."


class Selection:
    """`done` has the keys with a line, or is None if nothing is recorded."""

    def __init__(self, source: Source, done: set[str] | None, ranks: Ranks) -> None:
        self._source, self._done, self._ranks = source, done, ranks
        self._needs_keys = done is not None or ranks.size > 1
        self._own: set[str] | None = None
        self._done_paths: set[str] | None = None
        size = length_hint(source.items, -1) if isinstance(source.items, Sized) else -1
        self.remaining = None if size < 0 else max(0, size - len(done or ()))
        """How many items all ranks have to do, if that is known."""
        if self._needs_keys and isinstance(source.items, Sequence | Set | Mapping | np.ndarray):
            self._share_out()

    def jobs(self) -> Iterator[Job]:
        source, seen = self._source, set[str]()
        for item in source.items:
            job = Job(item, source.key)
            if self._needs_keys and not self._is_own(job.key):
                continue
            if self._done is not None:
                job.error = _fault_of(item, job.key, seen)
                seen.add(job.key)
            if job.error is not None or not self._done or not self._is_done(item, job.key):
                yield job

    def _is_done(self, item: object, key: str) -> bool:
        """A file is the same one whether its path is relative or absolute."""
        if not self._done or key in self._done:
            return bool(self._done)
        if not (isinstance(item, os.PathLike) and key == str(item)):
            return False
        self._done_paths = self._done_paths or {*map(os.path.abspath, self._done)}
        return os.path.abspath(key) in self._done_paths

    def _is_own(self, key: str) -> bool:
        """Of an endless source, ranks can't compare their lists, so the key alone decides."""
        if self._own is not None:
            return key in self._own
        return self._ranks.size == 1 or key_hash(key) % self._ranks.size == self._ranks.rank

    def _share_out(self) -> None:
        """A list's keys are checked before any work is done."""
        source, ranks, seen, keys = self._source, self._ranks, set[str](), []
        with blame(source):
            for item in source.items:
                key = str(source.key(item))
                if fault := _fault_of(item, key, () if self._done is None else seen):
                    raise fault
                seen.add(key)
                if not self._is_done(item, key):
                    keys.append(key)
            self.remaining = len(keys)
            if ranks.size > 1:
                keys = sorted({*keys})
                if len({*ranks.gathered(hashlib.blake2b(ascii(keys).encode()).digest())}) > 1:
                    raise BadFormatError("the ranks have different items. Give them all the same ones.")
                self._own = {*keys[ranks.rank :: ranks.size]}


def key_hash(key: str) -> int:
    """31 bits that are the same in every process."""
    return zlib.crc32(hashlib.blake2b(key.encode(errors="backslashreplace")).digest()) >> 1


def _fault_of(item: object, key: str, seen: set[str] | tuple[()]) -> BadFormatError | None:
    if "..." in key and hasattr(item, "shape"):
        return BadFormatError("an array's text is too short to be its key. Use Source(range(len(x)), x.__getitem__).")
    if key in seen:
        return BadFormatError(f"two items have the key {key!r:.200}, and each needs a line of its own. {_REMEDY}")
    if _ADDRESS.search(key):
        return BadFormatError(f"the key {key!r:.200} holds an address, which differs from run to run. {_REMEDY}")
    return None
