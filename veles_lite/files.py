"""Writing a file so that a crash or a full disk leaves the old one whole."""

import os
import time
from contextlib import suppress
from pathlib import Path

from veles_lite.errors import VelesError

_RETRIES, _RETRY_SECONDS = 50, 0.1


def replace_file(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        _replace(draft, path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        earlier = " The earlier one is intact." if path.is_file() else ""
        raise VelesError(f"{path} can't be written: {error.strerror}.{earlier}") from None


def _replace(draft: Path, path: Path) -> None:
    """Windows refuses while anything, such as a prediction or a virus scanner, is reading the old file."""
    for _ in range(_RETRIES):
        with suppress(PermissionError):
            draft.replace(path)
            return
        time.sleep(_RETRY_SECONDS)
    draft.replace(path)
