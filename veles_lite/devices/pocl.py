"""Settings that PoCL reads from the environment when it starts."""

import atexit
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from veles_lite.devices.cache import cache_folder

_FOLDER = "POCL_CACHE_DIR"
_ABANDONED_SECONDS = 30 * 24 * 3600


@contextmanager
def settings() -> Iterator[None]:
    """Goes around listing the devices. Child processes must not inherit the folder."""
    # Left on, PoCL compiles each kernel twice: for the cached binary, and again at its first launch.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    given = os.environ.get(_FOLDER)
    with suppress(OSError):
        os.environ[_FOLDER] = _own_folder(given)
    try:
        yield
    finally:
        os.environ.pop(_FOLDER, None)
        os.environ.update({} if given is None else {_FOLDER: given})


@cache
def _own_folder(parent: str | None) -> str:
    """Processes that compile into one folder at once get broken binaries. Our own cache is what they share."""
    root = Path(parent or cache_folder() / "pocl").absolute()
    root.mkdir(parents=True, exist_ok=True)
    for left in root.glob("process-*"):  # by processes that were killed
        with suppress(OSError):
            if left.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                shutil.rmtree(left)
    folder = tempfile.mkdtemp(prefix="process-", dir=root)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
