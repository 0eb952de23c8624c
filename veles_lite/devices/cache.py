"""Compiled kernels on disk."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("VELES_LITE_CACHE") or platformdirs.user_cache_dir("veles-lite"))


def fetch(key: str, make: Callable[[], bytes]) -> bytes:
    """The bytes stored under the key. If they are missing or damaged, they are made and stored."""
    with contextlib.suppress(OSError):
        stored = _path(key).read_bytes()
        digest, binary = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        # Drivers crash on damaged binaries.
        if hashlib.sha256(binary).digest() == digest:
            return binary
    return store(key, make())


def store(key: str, binary: bytes) -> bytes:
    path = _path(key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(binary).digest() + binary)
        draft.replace(path)  # atomic, so processes can share the folder
    except OSError:  # a full or read-only disk only costs time
        with contextlib.suppress(OSError):
            draft.unlink()
    return binary


def _path(key: str) -> Path:
    return cache_folder() / "kernels" / hashlib.sha256(key.encode()).hexdigest()
