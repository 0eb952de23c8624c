"""Programs that run in a fixed order, with no look at the shapes that their arrays have meanwhile."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from veles_lite.array import Array
from veles_lite.kernels.program import Program


class Series:
    """Each part is some programs of one device, and how often they repeat. They keep the buffers that they have now."""

    def __init__(self, parts: Sequence[tuple[Sequence[Program], int]]) -> None:
        self._device = parts[0][0][0].device
        self._parts = [(tuple(bound for own in part for bound in own.bound or ()), times) for part, times in parts]
        inputs, writes = dict[Array, None](), Counter[Array]()
        for programs, times in parts:
            for program in programs:
                inputs |= {array: None for array in program.inputs if array not in writes}
                writes.update(dict.fromkeys(program.outputs, times))
        self._inputs, self._outputs = [*inputs], defaultdict[int, list[Array]](list)
        for array, times in writes.items():
            self._outputs[times].append(array)

    def run(self) -> None:
        device = self._device
        with device.lock:
            for array in self._inputs:
                if device not in array.fresh_on:
                    array.send(device)
            for times, arrays in self._outputs.items():
                Array.all_written_on(arrays, (device,), times)
            for launches, times in self._parts:
                device.submit_repeatedly(launches, times)
