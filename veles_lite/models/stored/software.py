"""The code and the settings that a compiled model follows from, besides its own files."""

import functools
import hashlib
import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import veles_lite
from veles_lite.lazy import IMPORTED_AT

_SOURCES = (".py", ".cl", ".c", ".h")
_LIBRARIES = ("numpy", "ml_dtypes", "onnx", "tokenizers")
# A file's time comes from a coarser clock.
_DOUBTFUL_SECONDS = 0.1


def software() -> str | None:
    """For a key. None if one of our files has changed since we were imported, so that it is unknown which code runs."""
    try:
        files = _our_files()
        digest = _digest(files)
        newest = max(os.stat(path).st_ctime for path in files)
    except (OSError, ValueError):  # a file has gone, or there are none, as in a zipped package
        return None
    if newest > IMPORTED_AT - _DOUBTFUL_SECONDS:
        return None
    limits = os.environ.get("VELES_LITE_FILE_LIMITS")
    return repr((digest, sys.version, _library_versions(), limits))


@functools.cache
def _our_files() -> tuple[str, ...]:
    package = os.path.dirname(veles_lite.__file__)
    beside = [os.path.join(root, name) for root in veles_lite.__path__[1:] for name in ("units", "ocl")]
    return tuple(path for folder in (package, *beside) for path in _sources_in(folder))


def _sources_in(folder: str) -> Iterator[str]:
    with os.scandir(folder) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.endswith(_SOURCES):
            yield entry.path
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _sources_in(entry.path)


@functools.cache
def _digest(files: tuple[str, ...]) -> str:
    """By content, since times and places differ among the containers that share a cache."""
    digest = hashlib.sha256()
    for path in files:
        with open(path, "rb", buffering=0) as file:
            digest.update(b"%b\0%b\0" % (os.fsencode(os.path.basename(path)), file.readall()))
    return digest.hexdigest()


@functools.cache
def _library_versions() -> list[str]:
    """From the names of their records, since importing them takes long."""
    homes = {Path(spec.origin).parent.parent for spec in map(find_spec, _LIBRARIES) if spec and spec.origin}
    starts = tuple(f"{name}-" for name in _LIBRARIES)
    return sorted(name for home in homes for name in os.listdir(home) if name.startswith(starts))
