"""CUDA graphs."""

import gc
from collections.abc import Callable

from cuda.bindings import driver as cu

from veles_lite.devices.cuda.calls import DriverError, call
from veles_lite.devices.cuda.drivers import Owned
from veles_lite.errors import DeviceError, spelt


def recorded(stream: int, record: Callable[[], None]) -> Owned:
    """The launches that `record` makes on a stream, ready to be launched as one. Recording doesn't run them."""
    collecting = gc.isenabled()
    gc.disable()  # freeing a buffer would spoil the capture
    try:
        # In this mode, other threads may go on using CUDA.
        call("cuStreamBeginCapture", stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            record()
        finally:
            graph = Owned(call("cuStreamEndCapture", stream), "cuGraphDestroy")
        return Owned(call("cuGraphInstantiate", graph.handle, 0), "cuGraphExecDestroy")
    except DriverError as error:
        raise DeviceError(f"{error}. Try {spelt('open_device(replay=False)', '--no-replay')}.") from None
    finally:
        if collecting:
            gc.enable()
