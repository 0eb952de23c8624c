"""Running a task in another process, so that a crash or a hang is only a failed check.

That process is started afresh, not forked, so it works on every system and after a driver was opened. For a
launch it gets only the kernel's text and its arrays, so nothing of the user's has to be pickled.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from veles_lite.devices.device import KernelDevice
from veles_lite.devices.interpreter import child_environment
from veles_lite.devices.temporary import sweep_beside_own_folders
from veles_lite.errors import DeviceError, MismatchError
from veles_lite.locks import Lock
from veles_lite.sanitizer.worker import Message

COMMAND = [sys.executable, "-m", "veles_lite.sanitizer.worker"]
_WORKERS: dict[tuple[int, str], "Worker"] = {}
"""By the process that started them, and the device. They stay for later checks."""
_TURNS = Lock()
_STOPPED_FROM_OUTSIDE = (-1, -2, -9, -15, 0xC000013A)  # a hang-up, Ctrl-C, a lack of memory, a scheduler, Windows


def run_isolated(device: KernelDevice, task: bytes, title: str, timeout: float) -> Any:
    """What a pickled task returns. All that it says is running has `timeout` seconds."""
    key = os.getpid(), str(device)
    with _TURNS:
        worker = _WORKERS.pop(key, None)
        if worker is None or not worker.is_alive:
            worker = Worker(device)
        try:
            return worker.run(task, title, timeout)
        finally:
            _WORKERS[key] = worker


class Worker:
    def __init__(self, device: KernelDevice, *, unattended: bool = False) -> None:
        """An `unattended` one prints nothing, and has a time limit for its start too."""
        self._unattended = unattended
        try:
            self._process = subprocess.Popen(
                [*COMMAND, device.backend, str(device), str(device.number)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL if unattended else None,
                env=child_environment(),
            )
        except OSError as error:
            raise DeviceError(f"a second process, in which kernels are tried, can't be started: {error}") from None
        self._messages: SimpleQueue[Message | None] = SimpleQueue()
        threading.Thread(target=self._listen, name="veles-lite-sanitizer", daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, task: bytes, title: str, timeout: float) -> Any:
        try:
            kind, content = self._ask(task, title, timeout)
        except BaseException:
            self.stop()
            raise
        if kind == "raised":
            raise content
        return content

    def _ask(self, task: bytes, title: str, timeout: float) -> Message:
        assert self._process.stdin
        with suppress(OSError):  # its death is reported below
            pickle.dump(task, self._process.stdin)
            self._process.stdin.flush()
        is_running = has_run = False
        while True:
            try:
                message = self._messages.get(timeout=timeout if is_running or self._unattended else None)
            except Empty:
                if not has_run:
                    raise DeviceError(f"the process that was to try {title} doesn't answer.") from None
                advice = "" if self._unattended else " If it is only slow, pass a longer timeout."
                raise MismatchError(f"{title} hangs: it didn't end within {timeout:g} s.{advice}") from None
            # A stray write may take effect later.
            if message is None and has_run and self._process.wait() not in _STOPPED_FROM_OUTSIDE:
                raise MismatchError(f"{title} crashed ({self._cause_of_death()}).")
            if message is None:
                raise DeviceError(f"the process that was to try {title} has ended ({self._cause_of_death()}).")
            kind, content = message
            if kind == "crashed":
                raise MismatchError(f"{title} {content}")
            if kind != "running":
                return message
            title, is_running, has_run = content or title, content is not None, True

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()
        sweep_beside_own_folders()

    def _cause_of_death(self) -> str:
        code = self._process.wait()
        return (signal.strsignal(-code) if code < 0 else None) or f"exit code {code:#x}"

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout, suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self._messages.put(pickle.load(self._process.stdout))
        self._messages.put(None)


@atexit.register
def _stop_workers() -> None:
    for (parent, _), worker in _WORKERS.items():
        if parent == os.getpid():
            worker.stop()
