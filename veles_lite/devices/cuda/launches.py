"""Kernels on CUDA, and their launches with fixed arguments."""

import itertools
from collections.abc import Sequence

import numpy as np
from cuda.bindings import driver as cu

from veles_lite.devices.cuda.calls import call
from veles_lite.devices.cuda.drivers import Owned
from veles_lite.devices.device import Buffer, Kernel

_SERIALS = itertools.count()


def load_kernel(cubin: bytes, name: str) -> Kernel:
    module = Owned(call("cuModuleLoadData", cubin), "cuModuleUnload")
    function = call("cuModuleGetFunction", module.handle, name.encode())
    limit = call("cuFuncGetAttribute", cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function)
    return Kernel((function, module), limit, None)


def allow_shared_memory(kernel: Kernel) -> None:
    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call("cuFuncSetAttribute", kernel.handle[0], limit, kernel.dynamic_local_bytes)


class BoundLaunch:
    def __init__(self, kernel: Kernel, buffers: Sequence[Buffer | None], blocks: int, threads: int) -> None:
        self.serial, self._kernel, self._buffers = next(_SERIALS), kernel, buffers
        self._blocks, self._threads = blocks, threads
        self.pointers = [0 if buffer is None else int(buffer) for buffer in buffers]
        self.read_only = 0
        """It writes through none of so many first pointers."""
        self.graphs: dict[tuple[int, ...], Owned | None] = {}
        """The sequences that have begun with this launch. Kept here, they go when their workflow goes."""
        # The driver takes the address of each argument. Those come first, and the arguments after them.
        count, self._table = len(buffers), np.array(2 * self.pointers, np.uintp)
        self._arguments = self._table.ctypes.data
        self._table[:count] = self._arguments + self._table.itemsize * np.arange(count, 2 * count)

    def start(self, stream: int) -> None:
        shape, shared = (self._blocks, 1, 1, self._threads, 1, 1), self._kernel.dynamic_local_bytes
        call("cuLaunchKernel", self._kernel.handle[0], *shape, shared, stream, self._arguments, 0)

    def as_node(self) -> cu.CUDA_KERNEL_NODE_PARAMS:
        node = cu.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams = self._kernel.handle[0], self._arguments
        node.gridDimX, node.gridDimY, node.gridDimZ = self._blocks, 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = self._threads, 1, 1
        node.sharedMemBytes = self._kernel.dynamic_local_bytes
        return node
