"""The file itself: safetensors, with our JSON and a checksum in its metadata."""

import json
import logging
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import veles_lite
from veles_lite.array import Values
from veles_lite.errors import BadFormatError, distrusting
from veles_lite.files import replace_file
from veles_lite.migrations import migrated
from veles_lite.tensor_files import DamagedFileError, UnknownTypeError, parse_tensors

FORMAT = 4
CONSTANTS = "/constants/"
"""How the keys of recorded constants begin. Those may be infinite, as a mask is."""
_KEY, _CHECKSUM_KEY = "veles_lite", "veles_lite_crc32"
_HALVES = ("float16", "bfloat16")
_LOG = logging.getLogger("veles_lite.data")
_LONGEST_FACTS = 80_000_000  # safetensors takes a header of 100 MB, in which quotes are escaped


@dataclass(frozen=True)
class Snapshot:
    facts: dict[str, Any]
    tensors: dict[str, Values]
    was_converted: bool = False
    """Whether another tool has converted the file to 16 bits."""

    @property
    def finite(self) -> bool:
        return all(np.isfinite(values).all() for key, values in self.tensors.items() if not key.startswith(CONSTANTS))

    def write(self, path: Path) -> None:
        text = json.dumps({**self.facts, "format": FORMAT, "version": veles_lite.__version__})
        if len(text) > _LONGEST_FACTS:
            raise BadFormatError(
                f"{path} can't hold {len(text):,} bytes of texts and numbers from the units' attributes and variables. "
                "Keep such data in arrays, or name it in the class's TRANSIENT."
            )
        tensors = {key: np.asarray(values, order="C") for key, values in self.tensors.items()}
        replace_file(path, safetensors.numpy.save(tensors, {_KEY: text, _CHECKSUM_KEY: _checksum(text, tensors)}))


def read_snapshot(path: Path) -> Snapshot:
    with opening(path):
        require_safetensors(path)
        data = np.fromfile(path, np.uint8)
    return parse_snapshot(path, data)


def parse_snapshot(path: Path, data: Values) -> Snapshot:
    """From the file's bytes, of which its tensors are views."""
    try:
        tensors, metadata = parse_tensors(data)
    except DamagedFileError as error:
        raise BadFormatError(f"{path} is truncated or damaged ({error}). Copy it again.") from None
    if _KEY not in metadata:
        raise BadFormatError(f"{path} is a safetensors file, but not a snapshot of veles-lite.")
    with understanding(path):
        facts = json.loads(metadata[_KEY])
        if facts["format"] > FORMAT:
            raise BadFormatError(
                f"{path} is a snapshot of format {facts['format']}, from veles-lite {facts.get('version')}. "
                f"This version reads up to format {FORMAT}. Upgrade veles-lite."
            )
    if was_converted := _checksum(metadata[_KEY], tensors) != metadata.get(_CHECKSUM_KEY):
        tensors = _widened(path, tensors)
    with understanding(path):
        return Snapshot(*migrated(facts, tensors), was_converted)


def _widened(path: Path, tensors: dict[str, Values]) -> dict[str, Values]:
    """A wrong checksum is forgiven only in a file that another tool has converted to 16 bits."""
    halves = {key: values.astype(np.float32) for key, values in tensors.items() if values.dtype.name in _HALVES}
    if not halves:
        raise BadFormatError(f"{path} is damaged: its checksum is wrong. Copy it again.")
    if not Snapshot({}, tensors | halves).finite:
        raise BadFormatError(f"{path} was converted to 16 bits, and some of its values overflowed. Use bfloat16.")
    _LOG.warning("%s was converted to 16 bits, so its checksum can't show whether it is whole.", path)
    return tensors | halves


def is_foreign(data: Values) -> bool:
    """Whether these bytes are a sound safetensors file that another program wrote."""
    try:
        return _KEY not in parse_tensors(data).metadata
    except DamagedFileError as error:
        return isinstance(error, UnknownTypeError)


def understanding(path: Path) -> AbstractContextManager[None]:
    """Goes around code that trusts a snapshot's facts to be as they were written."""
    return distrusting(f"{path} is damaged: its contents aren't as veles-lite writes them")


@contextmanager
def opening(path: Path) -> Iterator[None]:
    """Goes around reading what should be a snapshot."""
    try:
        yield
    except OSError as error:
        hint = " Name its best.safetensors or last.safetensors." if path.is_dir() else ""
        raise BadFormatError(f"{path} can't be read: {error.strerror}.{hint}") from None


def require_safetensors(path: Path) -> None:
    """Goes by its start, so that a large file of another kind isn't read."""
    with path.open("rb") as file:
        start = file.read(9)
    if len(start) < 9:
        raise BadFormatError(f"{path} is truncated: it has only {len(start)} bytes.")
    if start[8:] != b"{":
        raise BadFormatError(f"{path} is not a safetensors file, so it is no snapshot of veles-lite.")


def _checksum(text: str, tensors: Mapping[str, Values]) -> str:
    checksum = zlib.crc32(text.encode())
    for key in sorted(tensors):
        checksum = zlib.crc32(f"{key} {tensors[key].shape}".encode(), checksum)
        checksum = zlib.crc32(tensors[key].reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"
