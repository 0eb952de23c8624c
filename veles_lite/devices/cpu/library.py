"""Loading machine code into the process."""

import ctypes
import shutil
import sys
import tempfile
import weakref
from pathlib import Path

from veles_lite.devices import temporary
from veles_lite.devices.device import StaleBinaryError
from veles_lite.errors import DeviceError


def load(binary: bytes, name: str, *, shared: bool = False) -> ctypes.CDLL:
    """Later libraries see the names of a `shared` one. Any other is unloaded when the result is dropped."""
    try:
        folder = Path(tempfile.mkdtemp(dir=temporary.process_folder()))
        (folder / name).write_bytes(binary)
    except OSError as error:
        raise DeviceError(f"a kernel can't be loaded: {error}. Set TMPDIR to a folder with room.") from None
    try:
        library = ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL if shared else ctypes.RTLD_LOCAL)
    except OSError as error:
        raise StaleBinaryError(f"a kernel can't be loaded: {error}") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # Windows keeps a loaded file
    if not shared:
        # A process has only so many memory maps. At exit, workers may still be running the code.
        weakref.finalize(library, _unload, ctypes.c_void_p(library._handle)).atexit = False  # noqa: SLF001
    return library


def _unload(handle: ctypes.c_void_p) -> None:
    if sys.platform == "win32":
        ctypes.windll.kernel32.FreeLibrary(handle)
    else:
        ctypes.CDLL(None).dlclose(handle)
