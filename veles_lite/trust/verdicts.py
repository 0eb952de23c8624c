"""What the cache remembers of a driver's trials. Processes that try the same at once only store the same twice."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from veles_lite.devices import cache
from veles_lite.devices.device import DriverFaultError, KernelDevice


class Verdict:
    """On one device with one driver, and the `subject` that was tried there."""

    def __init__(self, device: KernelDevice, subject: str) -> None:
        self._key = "\n".join(["verdict", str(device), device.compiler, subject])

    def find(self) -> bytes | None:
        return cache.find(self._key)

    def store(self, verdict: bytes) -> None:
        cache.store(self._key, verdict)

    @contextmanager
    def remembering_a_fault(self, *, retry: bool) -> Iterator[None]:
        """A fault is raised again at once for the rest of the day. Its cause may be gone later, in the same version."""
        key = f"{self._key}\nfault of {time.strftime('%Y-%m-%d')}"
        if not retry and (fault := cache.find(key)):
            raise DriverFaultError(fault.decode())
        try:
            yield
        except DriverFaultError as error:
            cache.store(key, str(error).encode())
            raise
