"""An entry of the cache: a tree of plain data and arrays, which are mapped where they lie.

The file has the header's digest and length, the header as JSON, and then the arrays.
"""

import hashlib
import json
import math
import mmap
import os
import zlib
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import numpy as np

from veles_lite.array import Values
from veles_lite.devices import cache
from veles_lite.models.background import in_parallel, pieces

SECTION = "programs"
_DIGEST_BYTES, _HEADER_START = 32, 40
_ALIGNMENT = 128  # as the cpu device's own buffers have it
# A map takes a file descriptor, of which a process has few.
_LEAST_MAPPED_BYTES = 2**22


def store(key: str, tree: Any) -> bool:
    """Whether it was kept. The tree is of JSON's types, tuples, dicts with any such keys, bytes and arrays."""
    arrays: list[Values] = []
    described = _described(tree, arrays)
    blocks = [np.ascontiguousarray(values).reshape(-1).view(np.uint8) for values in arrays]
    if sum(map(len, blocks)) > cache.LIMIT_BYTES[SECTION] / 2:
        return False
    layouts = [(values.dtype.str, values.shape) for values in arrays]
    header = json.dumps({"tree": described, "layouts": layouts, "checksums": _checksums(blocks)}).encode()

    def chunks() -> Iterator[Any]:
        yield _digest(key, header) + len(header).to_bytes(8, "little") + header
        position = _HEADER_START + len(header)
        for block in blocks:
            yield bytes(gap := -position % _ALIGNMENT)
            yield block.data
            position += gap + len(block)

    return cache.write_private(_name(key), chunks())


def find(key: str) -> Any:
    """The tree, whose arrays are read-only, or None if it is missing or damaged."""
    if (file := cache.read(_name(key), lambda _: True)) is None:
        return None
    try:
        with file:
            data = _bytes_of(file)
    except (OSError, ValueError):
        return None
    position = _HEADER_START + int.from_bytes(data[_DIGEST_BYTES:_HEADER_START].tobytes(), "little")
    if _digest(key, text := data[_HEADER_START:position].tobytes()) != data[:_DIGEST_BYTES].tobytes():
        return None
    header, blocks = json.loads(text), []
    for dtype, shape in header["layouts"]:
        start = position + -position % _ALIGNMENT
        position = start + math.prod(shape) * np.dtype(dtype).itemsize
        blocks.append(data[start:position])
    if position != len(data) or _checksums(blocks) != header["checksums"]:
        return None
    arrays = [block.view(dtype).reshape(shape) for block, (dtype, shape) in zip(blocks, header["layouts"], strict=True)]
    return _restored(header["tree"], arrays)


def _name(key: str) -> str:
    return f"{SECTION}/{hashlib.sha256(key.encode()).hexdigest()}"


def _digest(key: str, header: bytes) -> bytes:
    return hashlib.sha256(key.encode() + header).digest()


def _checksums(blocks: list[Values]) -> list[int]:
    return in_parallel([partial(zlib.crc32, block[piece].data) for block in blocks for piece in pieces(len(block))])


def _bytes_of(file: IO[bytes]) -> Values:
    if (size := os.fstat(file.fileno()).st_size) >= _LEAST_MAPPED_BYTES:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    room = np.empty(size + _ALIGNMENT, np.uint8)
    data = room[-room.ctypes.data % _ALIGNMENT :][:size]
    data = data[: file.readinto(data.data)]  # type: ignore[attr-defined]
    data.flags.writeable = False
    return data


def _described(tree: Any, arrays: list[Values]) -> Any:
    """What JSON lacks becomes a dict of one item, whose key says what it was."""
    if isinstance(tree, np.ndarray | bytes):
        arrays.append(np.frombuffer(tree, np.uint8) if isinstance(tree, bytes) else tree)
        if arrays[-1].dtype.kind not in "biuf":
            raise TypeError(f"an array of {arrays[-1].dtype} is no plain data")
        return {"bytes" if isinstance(tree, bytes) else "array": len(arrays) - 1}
    if isinstance(tree, dict):
        return {"dict": [[_described(part, arrays) for part in item] for item in tree.items()]}
    if isinstance(tree, list | tuple):
        items = [_described(item, arrays) for item in tree]
        return items if isinstance(tree, list) else {"tuple": items}
    return tree.item() if isinstance(tree, np.generic) else tree


def _restored(described: Any, arrays: list[Values]) -> Any:
    if isinstance(described, list):
        return [_restored(item, arrays) for item in described]
    if not isinstance(described, dict):
        return described
    ((kind, content),) = described.items()
    if kind in ("array", "bytes"):
        return arrays[content] if kind == "array" else arrays[content].tobytes()
    return (dict if kind == "dict" else tuple)(_restored(content, arrays))
