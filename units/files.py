"""Writing a file so that a crash or a full disk leaves the old one whole."""

import os
from contextlib import suppress
from pathlib import Path

from veles_lite.errors import VelesError


def replace_file(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        earlier = " The earlier one is intact." if path.is_file() else ""
        raise VelesError(f"{path} can't be written: {error.strerror}.{earlier}") from None
