"""The cpu device for another processor, whose kernels and thread pool run in a process under qemu-user."""

import itertools
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np

from tests.backends import unavailable
from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.devices.cpu.toolchain import Toolchain, host_toolchain
from veles_lite.devices.device import Kernel

MEMORY_BYTES, THREADS = 2**32, 3


class EmulatedDevice(CPUDevice):
    """`processor` is what clang compiles for, and `model` is what qemu allows, which refuses any other instruction."""

    def __init__(self, architecture, processor, model, folder):
        native = architecture == host_toolchain().architecture
        root = Path("/" if native else f"/usr/{architecture}-linux-gnu")
        libc = root / "lib" / (f"{architecture}-linux-gnu" if native else "") / "libc.so.6"
        if not (shutil.which(f"qemu-{architecture}") and libc.exists()):
            unavailable(f"qemu-user, or the C library for {architecture}, is not installed")
        super().__init__(toolchain := Toolchain(architecture, "linux", processor))
        self.use_threads(THREADS)
        self._folder, self._files, self._used = folder, itertools.count(), 0
        server = self._file(toolchain.build(Path(__file__).with_name("emulated.c").read_text()))
        # The C library can be run as a program, which spares linking one.
        command = [f"qemu-{architecture}", "-cpu", model, "-L", root, "-E", f"LD_PRELOAD={server}", libc]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        self._memory = np.memmap(folder / "memory", np.uint8, "w+", shape=MEMORY_BYTES)
        self._shift = self._ask("m", MEMORY_BYTES, folder / "memory") - self._memory.ctypes.data
        self._ask("p", THREADS, self._file(toolchain.build(toolchain.pool_text())))

    def allocate(self, size):
        start, self._used = self._used, self._used + size + 128 - size % 128
        assert self._used <= MEMORY_BYTES
        return self._memory[start : start + size]

    def constant_buffer(self, values):
        return self._copy(values.tobytes())

    def load(self, binary, name):
        place = binary.symbol.removeprefix("veles_entry_")
        return Kernel(self._ask("k", place, self._file(binary.library.code)), self.target.group_limit, None)

    def bind(self, kernel, buffers, groups, group_size, sizes=()):
        pointers = [0 if buffer is None else self._address(buffer) for buffer in buffers]
        arguments = self._copy(np.array([*pointers, *sizes], np.int64).tobytes())
        time = self._address(self._copy(bytes(8)))
        return self._copy(struct.pack("QQiiQ", kernel.handle, self._address(arguments), groups, THREADS, time))

    def submit(self, launches):
        for launch in launches:
            self._ask("r", self._address(launch), "-")

    def submit_repeatedly(self, launches, times):
        self.submit(launches * times)

    def _address(self, buffer):
        return buffer.ctypes.data + self._shift

    def _copy(self, content):
        (buffer := self.allocate(len(content)))[:] = np.frombuffer(content, np.uint8)
        return buffer

    def _file(self, binary):
        (path := self._folder / f"{next(self._files)}.so").write_bytes(binary)
        return path

    def _ask(self, request, number, path):
        self.process.stdin.write(f"{request} {number} {path}\n")
        reply, _, fault = self.process.stdout.readline().partition(" ")
        if not reply or not int(reply):
            raise RuntimeError(fault or f"the emulated process has ended with status {self.process.wait()}")
        return int(reply)
