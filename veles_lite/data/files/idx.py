"""IDX files, the format of MNIST."""

import gzip
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files.images import entries
from veles_lite.data.files.loaded import Loaded, RawSplit
from veles_lite.data.files.spool import cached
from veles_lite.errors import BadFormatError, shape_text

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_LONGEST_HEADER = 4 + 4 * 255
# Unpacking Fashion-MNIST takes a third of a start.
_WORTH_CACHING = 2**20
# Archivers and browsers turn "-idx3" into ".idx3", and change the case.
_NAME = re.compile(
    r"(?:.*[-_.])?(train|t10k|test|validation)[-_.](images|labels)[-_.]idx\d[-_.]\w+(\.gz)?", re.IGNORECASE
)


def read_idx(path: Path) -> Values:
    head = _read(path, _LONGEST_HEADER)
    if len(head) < 4 or head[:2] != b"\0\0" or head[2] not in _TYPES or not head[3]:
        hint = " It is compressed: add .gz to its name." if head[:2] == b"\x1f\x8b" else ""
        raise BadFormatError(f"{path} is not an IDX file.{hint}")
    dtype, header = np.dtype(_TYPES[head[2]]), 4 + 4 * head[3]
    shape = tuple(int.from_bytes(head[at : at + 4], "big") for at in range(4, header, 4))
    expected = header + math.prod(shape) * dtype.itemsize

    def values() -> Iterator[Values]:
        if len(content := _read(path)) != expected:
            raise BadFormatError(
                f"{path} is damaged: its header promises {shape_text(shape)} values, which makes {expected:,} bytes, "
                f"but it has {len(content):,}."
            )
        yield np.frombuffer(content, dtype, offset=header).reshape(shape)

    if _is_compressed(path) and expected >= _WORTH_CACHING:
        return np.asarray(cached(f"idx {path.resolve()}", [path], values(), shape, dtype))
    return next(values())


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _read(path: Path, size: int = -1) -> bytes:
    try:
        with gzip.open(path) if _is_compressed(path) else path.open("rb") as file:
            return file.read(size)
    except (OSError, EOFError, zlib.error) as error:
        raise BadFormatError(f"{path} can't be read: {error}.") from None


def holds_idx(folder: Path) -> bool:
    return any(_NAME.fullmatch(path.name) for path in entries(folder))


def read_idx_folder(folder: Path) -> Loaded:
    """The splits in a folder of files named like MNIST's, compressed or not."""
    found: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir()):
        if (name := _NAME.fullmatch(path.name)) and path.is_file() and not path.name.startswith("."):
            key = name[1].lower().replace("t10k", "test"), name[2].lower()
            # A file and its own archive are the same data.
            if key in found and found[key].name != path.stem:
                raise BadFormatError(f"{folder} has two files of {' '.join(key)}: {found[key].name} and {path.name}.")
            found.setdefault(key, path)
    if ("train", "images") not in found:
        raise BadFormatError(f"{folder} has no IDX file of training images, such as train-images-idx3-ubyte.gz.")
    splits = {}
    for split in sorted({split for split, _ in found}):
        for part in ("images", "labels") if ("train", "labels") in found or (split, "labels") in found else ():
            for owner in ("train", split):
                if (owner, part) not in found:
                    raise BadFormatError(f"{folder} has no IDX file of {owner} {part}.")
        images = read_idx(found[split, "images"])
        labels = read_idx(found[split, "labels"]) if (split, "labels") in found else None
        splits[split] = RawSplit(images[..., None] if images.ndim == 3 else images, labels)
    return Loaded(splits)
