"""The process in which kernels may crash or hang. It reads pickled tasks, and answers each with `Message`s.

A task is called with the device and a `Watch`.
"""

import os
import pickle
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import IO, Any, Literal

from veles_lite.array import Values
from veles_lite.devices.device import Backend, Buffer, KernelDevice
from veles_lite.errors import DeviceError
from veles_lite.sanitizer.bands import BandedBuffer
from veles_lite.sanitizer.fences import REACH, FaultHandler, fenced
from veles_lite.sanitizer.job import Argument, Job, Runner
from veles_lite.sanitizer.trials import Trials

Message = tuple[Literal["running", "crashed", "returned", "raised"], Any]


class Watch:
    """Tells the parent what is running, and what it crashed on."""

    def __init__(self, answers: IO[bytes]) -> None:
        self._answers, self._handler = answers, FaultHandler(lambda address: self.end(self._explain(address)))
        self._explain: Callable[[int], str] = _at_the_address

    @contextmanager
    def running(self, title: str, explain: Callable[[int], str] | None = None) -> Iterator[None]:
        """`explain` says what a bad access at an address has hit."""
        self._explain = explain or _at_the_address
        self._handler.install()
        self.send(("running", title))
        try:
            yield
        except OSError as error:  # on Windows, ctypes makes one of a crash
            if found := re.search(r"access violation \w+ 0x(\w+)", str(error)):
                self.end(self._explain(int(found[1], 16)))
            if (getattr(error, "winerror", None) or 0) < 0 or str(error).startswith("exception: "):
                self.end(f"crashed ({error.strerror or error}).")
            raise
        self.send(("running", None))

    def send(self, message: Message) -> None:
        self._answers.write(pickle.dumps(message))
        self._answers.flush()

    def end(self, deed: str) -> None:
        self.send(("crashed", deed))
        os._exit(1)


def _at_the_address(address: int) -> str:
    return f"crashed at the address {address:#x}."


def run_job(job: Job, with_trials: bool, device: KernelDevice, watch: Watch) -> list[Values]:
    """A task. It gives the bytes of the job's outputs."""
    runner, kernel = _FencedRunner(device, job, watch), device.kernel(job.source, job.name)
    return [*(Trials(runner, kernel).outputs() if with_trials else runner.run(kernel)).values()]


class _FencedRunner(Runner):
    def __init__(self, device: KernelDevice, job: Job, watch: Watch) -> None:
        self._watch = watch
        self._addresses: dict[Argument, int] = {}
        """Of the bands before those arguments that lie in the host's memory."""
        super().__init__(device, job)

    def _allocate(self, argument: Argument, allocate: Callable[[int], Buffer] | None = None) -> BandedBuffer:
        def in_a_fence(size: int) -> Buffer:
            memory = fenced(size)
            self._addresses[argument] = memory.ctypes.data
            return self.device.host_buffer(memory)

        if self.device.kind == "CPU":
            with suppress(OSError):  # a cluster may limit a process's addresses
                return super()._allocate(argument, in_a_fence)
        return super()._allocate(argument)

    def _launch(self, bound: object) -> None:
        with self._watch.running(self.job.title, self._explain):
            try:
                super()._launch(bound)
            except DeviceError as error:
                self._watch.end(f"failed: {error}")  # a GPU's context is of no more use

    def _explain(self, address: int) -> str:
        for argument, start in self._addresses.items():
            offset = address - start - self.buffers[argument].band
            if -REACH <= offset < REACH + len(argument.contents):
                index = offset // argument.dtype.itemsize
                return f"crashed at index {index:,} of {argument}. Check its bounds and its strides."
        if address < REACH and None in self.job.parameters:
            return f"{_at_the_address(address)} It may have used an argument that is None."
        return _at_the_address(address)


def main(backend: Backend, wanted: str, number: str) -> None:
    """`wanted` is the device as text, and `number` tells it from others like it."""
    watch = Watch(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # kernels may print
    requests = os.fdopen(os.dup(0), "rb")
    # On Windows, a library that looks at the standard input as it loads would wait for the read that is under way.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    tasks: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_receive, args=[requests, tasks], daemon=True).start()
    device = None
    while True:
        task = tasks.get()
        try:
            device = device or _open(backend, wanted, int(number))
            watch.send(("returned", pickle.loads(task)(device, watch)))
        except Exception as error:
            watch.send(("raised", error))


def _receive(requests: IO[bytes], tasks: SimpleQueue[bytes]) -> None:
    """The process ends with its parent, even while a kernel hangs."""
    try:
        while True:
            tasks.put(pickle.load(requests))
    finally:
        os._exit(0)


def _open(backend: Backend, wanted: str, number: int) -> KernelDevice:
    from veles_lite.selection import list_candidates

    # On one thread, work-groups run in a known order, so a race shows every time.
    os.environ.update(POCL_MAX_PTHREAD_COUNT="1", POCL_CPU_MAX_CU_COUNT="1")
    for candidate in sorted(list_candidates(backend), key=lambda candidate: candidate.number != number):
        with suppress(DeviceError):
            if isinstance(device := candidate.open(), KernelDevice) and str(device) == wanted:
                device.kind, device.replay = candidate.kind, False
                device.use_threads(1)
                return device
    raise DeviceError(f"a second process, in which kernels are tried, can't open {wanted}.")


if __name__ == "__main__":
    main(*sys.argv[1:])  # type: ignore[arg-type]
