"""Writing a file so that a crash or a full disk leaves the old one whole."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from veles_lite.errors import VelesError

_RETRIES, _RETRY_SECONDS = 50, 0.1


def replace_file(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the path's place only if all goes well."""
    draft = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(draft, path)
    except OSError as error:
        earlier = " The earlier one is intact." if path.is_file() else ""
        raise VelesError(f"{path} can't be written: {error.strerror}.{earlier}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def _replace(draft: Path, path: Path) -> None:
    """Windows refuses while anything, such as a prediction or a virus scanner, is reading the old file."""
    for _ in range(_RETRIES):
        with suppress(PermissionError):
            draft.replace(path)
            return
        time.sleep(_RETRY_SECONDS)
    draft.replace(path)
