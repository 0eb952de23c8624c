"""CUDA graphs, through ctypes, since pycuda has no calls for them."""

import ctypes
import functools
import gc
import sys
import weakref
from collections.abc import Callable

from veles_lite.errors import DeviceError, spelt

_CAPTURE_THIS_THREAD = 1  # other threads may go on using CUDA


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        advice = spelt("open_device(replay=False)", "--no-replay")
        raise DeviceError(f"{name} failed: {(text.value or b'').decode()} (error {status}). Try {advice}.")


class Graph:
    """The launches that `record` makes on a stream, ready to be launched as one. Recording doesn't run them."""

    def __init__(self, stream: int, record: Callable[[], None]) -> None:
        self._stream, self._executable = ctypes.c_void_p(stream), ctypes.c_void_p()
        graph, collecting = ctypes.c_void_p(), gc.isenabled()
        gc.disable()  # freeing a buffer would spoil the capture
        try:
            _call("cuStreamBeginCapture_v2", self._stream, _CAPTURE_THIS_THREAD)
            try:
                record()
            finally:
                _call("cuStreamEndCapture", self._stream, ctypes.byref(graph))
            _call("cuGraphInstantiateWithFlags", ctypes.byref(self._executable), graph, ctypes.c_ulonglong(0))
        finally:
            if graph:
                _driver().cuGraphDestroy(graph)
            if collecting:
                gc.enable()
        # At exit the context may be gone already, and takes its graphs with it.
        weakref.finalize(self, _driver().cuGraphExecDestroy, self._executable).atexit = False

    def launch(self) -> None:
        _call("cuGraphLaunch", self._executable, self._stream)
