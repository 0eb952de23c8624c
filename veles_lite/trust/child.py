"""The child process in which a driver may crash or hang. It stays for a few seconds, since trials come in runs."""

import atexit
import os
import pickle
import threading
from collections.abc import Callable
from typing import TypeVar

from veles_lite.devices.device import KernelDevice
from veles_lite.devices.interpreter import can_start_python
from veles_lite.errors import DeviceError
from veles_lite.locks import Lock
from veles_lite.sanitizer.isolation import Worker
from veles_lite.sanitizer.worker import Watch

TIMEOUT = 120.0
"""The seconds after which a small kernel counts as hanging, with its compiler."""
_IDLE_SECONDS = 10
_TURNS = Lock()
_IDLE: dict[tuple[int, str, int], tuple[Worker, threading.Timer]] = {}
"""By the process that started them, and the device."""

Result = TypeVar("Result")


def in_a_child(device: KernelDevice, task: Callable[[KernelDevice, Watch], Result], extra_seconds: float = 0) -> Result:
    """A crash or a hang raises MismatchError. DeviceError means that nothing was learnt of the driver.

    That is so in a frozen or embedded interpreter, and on a GPU that admits only one process.
    """
    if not can_start_python():
        raise DeviceError("this interpreter can't start another.")
    key = os.getpid(), str(device), device.number
    with _TURNS:
        worker, timer = _IDLE.pop(key, (None, None))
        if timer is not None:
            timer.cancel()
        if worker is None or not worker.is_alive:
            worker = Worker(device, unattended=True)
        try:
            result: Result = worker.run(pickle.dumps(task), "the driver", TIMEOUT + extra_seconds)
            return result
        finally:
            timer = threading.Timer(_IDLE_SECONDS, _stop, [key])
            timer.daemon, _IDLE[key] = True, (worker, timer)
            timer.start()


def _stop(key: tuple[int, str, int]) -> None:
    with _TURNS:
        if key[0] == os.getpid() and key in _IDLE:
            worker, timer = _IDLE.pop(key)
            timer.cancel()
            worker.stop()


@atexit.register
def stop_children() -> None:
    for key in [*_IDLE]:
        _stop(key)
