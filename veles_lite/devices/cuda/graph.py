"""CUDA graphs, in which a launch waits only for those whose memory it shares. The others run side by side."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from veles_lite.devices.cuda.calls import DriverError, call
from veles_lite.devices.cuda.drivers import Owned
from veles_lite.devices.cuda.launches import BoundLaunch
from veles_lite.errors import DeviceError, spelt


def graph_of(launches: Sequence[BoundLaunch]) -> Owned:
    """Launched as one, they give what they give in their order."""
    try:
        graph, nodes = Owned(call("cuGraphCreate", 0), "cuGraphDestroy"), list[Any]()
        for launch, earlier in zip(launches, dependencies(launches), strict=True):
            before = [nodes[number] for number in earlier]
            nodes.append(call("cuGraphAddKernelNode", graph.handle, before, len(before), launch.as_node()))
        return Owned(call("cuGraphInstantiate", graph.handle, 0), "cuGraphExecDestroy")
    except DriverError as error:
        raise DeviceError(f"{error}. Try {spelt('open_device(replay=False)', '--no-replay')}.") from None


def dependencies(launches: Sequence[BoundLaunch]) -> Iterator[list[int]]:
    """For each launch, the numbers of those that it must wait for, without any that these wait for themselves."""
    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = defaultdict(list)
    ancestors: list[int] = []  # as sets of bits
    for number, launch in enumerate(launches):
        reads, writes = {*launch.pointers[: launch.read_only]} - {0}, {*launch.pointers[launch.read_only :]} - {0}
        needed = {writer[pointer] for pointer in reads | writes if pointer in writer}
        needed |= {reader for pointer in writes for reader in readers.pop(pointer, ())}
        direct, reached = [], 0
        for earlier in sorted(needed, reverse=True):
            if not reached >> earlier & 1:
                direct.append(earlier)
                reached |= ancestors[earlier] | 1 << earlier
        yield direct
        ancestors.append(reached)
        writer |= dict.fromkeys(writes, number)
        for pointer in reads - writes:
            readers[pointer].append(number)
