"""The file itself: safetensors, with our JSON and a checksum in its metadata."""

import json
import logging
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import veles_lite
from veles_lite.array import Values
from veles_lite.errors import BadFormatError
from veles_lite.files import replace_file
from veles_lite.migrations import migrated

FORMAT = 3
CONSTANTS = "/constants/"
"""How the keys of recorded constants begin. Those may be infinite, as a mask is."""
_KEY, _CHECKSUM_KEY = "veles_lite", "veles_lite_crc32"
_HALVES = ("float16", "bfloat16")
_LOG = logging.getLogger("veles_lite.data")


@dataclass(frozen=True)
class Snapshot:
    facts: dict[str, Any]
    tensors: dict[str, Values]

    @property
    def finite(self) -> bool:
        return all(np.isfinite(values).all() for key, values in self.tensors.items() if not key.startswith(CONSTANTS))

    def write(self, path: Path) -> None:
        text = json.dumps({**self.facts, "format": FORMAT, "version": veles_lite.__version__})
        tensors = {key: np.ascontiguousarray(values) for key, values in self.tensors.items()}
        replace_file(path, safetensors.numpy.save(tensors, {_KEY: text, _CHECKSUM_KEY: _checksum(text, tensors)}))


def read_snapshot(path: Path) -> Snapshot:
    _require_safetensors(path)
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if _KEY not in metadata:
                raise BadFormatError(f"{path} is a safetensors file, but not a snapshot of veles-lite.")
            with understanding(path):
                facts = json.loads(metadata[_KEY])
                if facts["format"] > FORMAT:
                    raise BadFormatError(
                        f"{path} is a snapshot of format {facts['format']}, from veles-lite {facts.get('version')}. "
                        f"This version reads up to format {FORMAT}. Upgrade veles-lite."
                    )
                tensors = tensors_of(file)
    except safetensors.SafetensorError as error:
        raise BadFormatError(f"{path} is truncated or damaged ({error}). Copy it again.") from None
    if _checksum(metadata[_KEY], tensors) != metadata.get(_CHECKSUM_KEY):
        tensors = _widened(path, tensors)
    with understanding(path):
        return Snapshot(*migrated(facts, tensors))


def tensors_of(file: Any) -> dict[str, Values]:
    """All those of an open safetensors file."""
    keys = file.keys()
    if any(file.get_slice(key).get_dtype() == "BF16" for key in keys):
        import ml_dtypes  # noqa: F401 (it teaches numpy that type, and is slow to import)
    return {key: file.get_tensor(key) for key in keys}


def _widened(path: Path, tensors: dict[str, Values]) -> dict[str, Values]:
    """A wrong checksum is forgiven only in a file that another tool has converted to 16 bits."""
    halves = {key: values.astype(np.float32) for key, values in tensors.items() if values.dtype.name in _HALVES}
    if not halves:
        raise BadFormatError(f"{path} is damaged: its checksum is wrong. Copy it again.")
    if not Snapshot({}, tensors | halves).finite:
        raise BadFormatError(f"{path} was converted to 16 bits, and some of its values overflowed. Use bfloat16.")
    _LOG.warning("%s was converted to 16 bits, so its checksum can't show whether it is whole.", path)
    return tensors | halves


def is_foreign(path: Path) -> bool:
    """Whether it is a sound safetensors file that another program wrote."""
    try:
        with safetensors.safe_open(path, "np") as file:
            return _KEY not in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


@contextmanager
def understanding(path: Path) -> Iterator[None]:
    """Goes around code that trusts a snapshot's facts to be as they were written."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise BadFormatError(f"{path} is damaged: its contents aren't as veles-lite writes them ({error!r}).") from None


def _require_safetensors(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        hint = " Name its best.safetensors or last.safetensors." if path.is_dir() else ""
        raise BadFormatError(f"{path} can't be read: {error.strerror}.{hint}") from None
    if len(start) < 9:
        raise BadFormatError(f"{path} is truncated: it has only {len(start)} bytes.")
    if start[8:] != b"{":
        raise BadFormatError(f"{path} is not a safetensors file, so it is no snapshot of veles-lite.")


def _checksum(text: str, tensors: Mapping[str, Values]) -> str:
    checksum = zlib.crc32(text.encode())
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].tobytes(), zlib.crc32(f"{key} {tensors[key].shape}".encode(), checksum))
    return f"{checksum:08x}"
