"""Settings that PoCL and pyopencl read when they start."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import pyopencl

from veles_lite.devices.temporary import process_folder
from veles_lite.errors import DeviceError

_FOLDER = "POCL_CACHE_DIR"
_LOG = logging.getLogger("veles_lite.run")


@contextmanager
def settings() -> Iterator[None]:
    """Goes around listing the devices. Child processes must not inherit the folder."""
    # Left on, PoCL compiles each kernel twice: for the cached binary, and again at its first launch.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    # pyopencl's database in the home saves no time here, and raises if it is read-only, full or deleted.
    # The variable PYOPENCL_NO_CACHE would come too late for a program that imported pyopencl before us.
    pyopencl._PYOPENCL_NO_CACHE = True  # noqa: SLF001
    given = os.environ.get(_FOLDER)
    os.environ[_FOLDER] = _own_folder(given)
    try:
        yield
    finally:
        os.environ.pop(_FOLDER, None)
        os.environ.update({} if given is None else {_FOLDER: given})


@cache
def _own_folder(given: str | None) -> str:
    """Processes that compile into one folder at once get broken binaries. Our own cache is what they share."""
    try:
        return str(process_folder(given or None))
    except DeviceError as error:
        _LOG.warning("PoCL is left out. %s", error)
        return os.path.join(os.devnull, "pocl")  # it then lists no device, instead of aborting later
