"""Running passes on the cpu device, in the tensors' own memory and on PyTorch's own threads."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from veles_lite.array import Array
from veles_lite.compiler.executable import HostStep
from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.devices.cpu.pool import BoundLaunch
from veles_lite.kernels.control import Step
from veles_lite.kernels.launch import round_up
from veles_lite.kernels.program import Program
from veles_lite.torch.compiling.layouts import Layout
from veles_lite.torch.compiling.passes import BACKWARD, FORWARD, Passes
from veles_lite.torch.compiling.spares import Spares

_ALIGNMENT = 128
# A result is often still held while the next one is computed.
_MOST_RESULTS, _MOST_FRAMES = 2, 256
_address_of = Tensor.data_ptr


def can_run_in_place(passes: Passes) -> bool:
    """Whether nothing but launches sees the arrays at the ends. Loops hold pointers of their own."""
    ends = {*_ends(passes)}
    return isinstance(passes.device, CPUDevice) and all(
        isinstance(step, Program) or (isinstance(step, HostStep) and ends.isdisjoint(step.arrays))
        for steps in passes.steps
        for step in steps
    )


def _ends(passes: Passes) -> list[Array]:
    return [*passes.inputs, *passes.outputs, *passes.residuals, *passes.seeds, *passes.gradients.values()]


class InPlace:
    """The residuals of a forward pass lie in one tensor, its frame, which autograd keeps for as long as it needs to.

    `spares` are those for results, which the programs of one segment share. The `fleeting` outputs are only
    copied elsewhere, such as running statistics, so each thread gets the same tensors for them at every call.
    """

    def __init__(self, passes: Passes, spares: dict[object, Spares], fleeting: Sequence[int]) -> None:
        device = passes.device
        assert isinstance(device, CPUDevice)
        self._lock, self._workspace = device.lock, passes.workspace
        self._frames = passes.workspace.spares.setdefault("frames", Spares(device, _MOST_FRAMES))
        offsets, self._frame_size = dict[Array, int](), 0
        for array in passes.residuals:
            offsets[array] = self._frame_size
            self._frame_size += round_up(array.device_bytes, _ALIGNMENT)

        def result(key: object, layout: Layout, array: Array) -> tuple[Layout, int, Spares]:
            return layout, array.device_bytes, spares.setdefault(key, Spares(device, _MOST_RESULTS))

        outputs = passes.outputs
        order = [*fleeting, *sorted({*range(len(outputs))} - {*fleeting})]
        wanted = [result((FORWARD, place), passes.output_layouts[place], outputs[place]) for place in order]
        self._fleeting, self._lasting = wanted[: len(fleeting)], wanted[len(fleeting) :]
        self._in_order = sorted(range(len(order)), key=order.__getitem__)
        self._of_threads = threading.local()
        self._gradients = [
            result((BACKWARD, place), passes.input_layouts[place], array) for place, array in passes.gradients.items()
        ]
        # The caller may write to an output, so the backward pass reads one in the frame.
        self._copies = [
            (place, offsets[array], array.device_bytes) for place, array in enumerate(outputs) if array in offsets
        ]
        direct = [None if outputs[place] in offsets else outputs[place] for place in order]
        self._forward = _Pass(device, passes.steps[FORWARD], [*passes.inputs, *direct], offsets)
        ends = [*(passes.inputs[place] for place in passes.saved), *passes.seeds, *passes.gradients.values()]
        self._backward = _Pass(device, passes.steps[BACKWARD], ends, offsets)
        for array in _ends(passes):
            array.release()

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """The outputs, and the frame if there is one."""
        addresses, frame, start = [*map(_address_of, inputs)], None, 0
        with self._workspace.lock, self._lock:
            outputs = self._new_outputs(addresses)
            if self._frame_size:
                block = self._frames.take(self._frame_size)
                lease, start = block.memory[: self._frame_size], block.address
                block.lease, frame = weakref.ref(lease), torch.from_numpy(lease)
            self._forward.run(addresses, start)
        for place, offset, size in self._copies:
            ctypes.memmove(outputs[place].data_ptr(), start + offset, size)
        return outputs, frame

    def _new_outputs(self, addresses: list[int]) -> list[Tensor]:
        """It adds their addresses to the list, the fleeting ones' first."""
        if (kept := getattr(self._of_threads, "fleeting", None)) is None:
            own: list[int] = []
            kept = self._of_threads.fleeting = _new_tensors(self._fleeting, own), own
        addresses += kept[1]
        tensors = kept[0] + _new_tensors(self._lasting, addresses)
        return [*map(tensors.__getitem__, self._in_order)]

    def backward(self, frame: Tensor | None, given: Sequence[Tensor]) -> list[Tensor]:
        """The gradients, from the saved inputs and then the seeds."""
        if frame is not None and not (frame.is_cpu and frame.nbytes == self._frame_size and frame.is_contiguous()):
            raise RuntimeError("a hook for saved tensors gave back another tensor than it got.")
        addresses = [*map(_address_of, given)]
        with self._workspace.lock, self._lock:
            gradients = _new_tensors(self._gradients, addresses)
            self._backward.run(addresses, 0 if frame is None else frame.data_ptr())
        return gradients


def _new_tensors(results: Sequence[tuple[Layout, int, Spares]], addresses: list[int]) -> list[Tensor]:
    """It adds their addresses to the list."""
    tensors = []
    for layout, size, spares in results:
        block = spares.take(size)
        lease = layout.over(block.memory)
        block.lease = weakref.ref(lease)
        tensors.append(torch.from_numpy(lease))
        addresses.append(block.address)
    return tensors


class _Pass:
    """Steps whose launches it points at the memory of each call. Callers hold the device's lock."""

    def __init__(
        self, device: CPUDevice, steps: Sequence[Step], ends: Sequence[Array | None], offsets: dict[Array, int]
    ) -> None:
        self._device, self._steps = device, steps
        cells: dict[Array | None, list[tuple[memoryview, int]]] = {array: [] for array in [*ends, *offsets] if array}
        self._packed: dict[Step, tuple[bytes, int]] = {}
        stand_in = Array(np.zeros(1, np.uint8))
        for program in (step for step in steps if isinstance(step, Program)):
            arrays = [launch.arrays for launch in program.launches]
            program.redirect({array: stand_in for array in cells if array})  # so that they need no buffers
            bound = [launch for launch in program.bind() if isinstance(launch, BoundLaunch)]
            for own, launch in zip(arrays, bound, strict=True):
                for place, array in enumerate(own):
                    if array in cells:
                        cells[array].append((launch.referents[0].data, place))
            program.update(program.inputs, device.submit)
            if bound:
                self._packed[program] = b"".join(bound), len(bound)
        self._end_cells = [cells.get(array, []) for array in ends]
        self._frame_cells = [(*cell, offset) for array, offset in offsets.items() for cell in cells[array]]
        self._addresses, self._frame = [-1] * len(ends), -1

    def run(self, addresses: list[int], frame: int) -> None:
        if addresses != self._addresses:
            earlier, self._addresses = self._addresses, [-1] * len(addresses)  # in case it is interrupted
            for address, old, cells in zip(addresses, earlier, self._end_cells, strict=True):
                if address != old:
                    for arguments, place in cells:
                        arguments[place] = address
            self._addresses = addresses
        if frame != self._frame:
            self._frame = -1
            for arguments, place, offset in self._frame_cells:
                arguments[place] = frame + offset
            self._frame = frame
        device, has_host_steps = self._device, len(self._steps) > 1
        for step in self._steps:
            if step not in self._packed:
                step.run()
                continue
            assert isinstance(step, Program)
            if has_host_steps:
                step.update(step.inputs, device.submit)
            if team := _team():  # all of it, since libgomp starts threads anew when a team's size changes
                device.pool.run_in_team(*self._packed[step], team, torch.get_num_threads())
            else:
                _run_on_our_threads(device, step)
            if has_host_steps:
                Array.all_written_on(step.outputs, (device,))


def _run_on_our_threads(device: CPUDevice, program: Program) -> None:
    try:
        device.submit(program.bound or ())
        device.synchronize()
    finally:  # after an interrupt, the launches must still end before the tensors go
        device.synchronize()


@functools.cache
def _team() -> bytes | None:
    """The entry points of PyTorch's OpenMP runtime. LLVM's and Intel's have GNU's too, except on Windows."""
    library = ctypes.CDLL(torch._C.__file__)
    if not (torch._C.has_openmp and hasattr(library, "GOMP_parallel")):
        return None
    functions = library.GOMP_parallel, library.omp_get_thread_num
    return struct.pack("PP", *(ctypes.cast(function, ctypes.c_void_p).value for function in functions))
