"""Counts what the GPU kernels ask of memory, by running their PTX in the tests' interpreter. These aren't timings.

A warp's load or store takes a 32-byte sector of global memory for each that it touches, and in shared memory a turn
for each word that it needs of one bank. Both are given in thousands, and as a multiple of the fewest that could have
moved the same bytes. Caches are left out. Large launches are judged by some of their work-groups.
"""

import argparse
import gc
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.gpu_kernels import WORKLOADS, workflow_of
from benchmarks.gpu_operations import Operation, operations
from benchmarks.paper_device import H100
from tests import cuda_glue, cuda_stand_in
from tests.cuda_stand_in import Requests
from veles_lite import Launch, jit
from veles_lite.devices.cuda.calls import call
from veles_lite.devices.cuda.device import CUDADevice
from veles_lite.devices.cuda.drivers import Bindings
from veles_lite.flow.kernel_unit import launches_of
from veles_lite.kernels import tuning

KINDS = ("load", "store"), ("shared",), ("instructions",)
_INSTRUCTIONS_A_LAUNCH = 50_000
_LINE = "{:38}{:>6}{:>9}{:>6}{:>10}{:>7}{:>9}{:>7}{:>14}{:>7}  {}".format
_HEADINGS = "kernel", "times", "groups", "size", "sectors", "×", "turns", "×", "instructions", "lanes", "worst line"


@dataclass
class Traffic:
    """That of all the runs of one launch."""

    launch: Launch
    requests: list[Requests]
    times: int = 0

    @property
    def waste(self) -> int:
        transactions, fewest = total([self], "load", "store", "shared")
        return transactions - fewest


def total(launches: Sequence[Traffic], *kinds: str) -> tuple[int, int]:
    """The transactions, and the fewest possible."""
    chosen = [requests for traffic in launches for requests in traffic.requests if requests.kind in kinds]
    return sum(own.transactions for own in chosen), sum(own.fewest for own in chosen)


class _StepIsOver(BaseException):
    pass


class RecordingDevice(CUDADevice):
    """Notes its launches in the order that it runs them."""

    def __init__(self) -> None:
        call("cuInit", 0)
        super().__init__(0, Bindings)
        self.replay = False  # a graph may run its launches in another order
        self.order: list[Launch] = []
        self.last: Launch | None = None
        """It stops the work after this one."""

    def annotate(self, bound: object, launch: Launch, is_private: object) -> object:
        return bound, launch

    def submit(self, launches: tuple[Any, ...]) -> None:
        for bound, launch in launches:
            self.order.append(launch)
            super().submit((bound,))
            if launch is self.last:
                raise _StepIsOver

    def submit_repeatedly(self, launches: tuple[Any, ...], times: int) -> None:
        self.submit(launches * times)


def traffic_of(work: Callable[[RecordingDevice], object]) -> list[Traffic]:
    if reason := "a real driver is installed" if cuda_glue.has_real_driver() else cuda_glue.provide_a_driver():
        sys.exit(f"The interpreter can't run: {reason}.")
    gc.collect()  # the last work's arrays
    device, found = RecordingDevice(), dict[int, Traffic]()
    with (
        mock.patch.object(tuning, "_is_verified", return_value=True),
        cuda_stand_in.counted_traffic(_INSTRUCTIONS_A_LAUNCH) as counted,
    ):
        with suppress(_StepIsOver):
            work(device)
        device.synchronize()
    for launch, requests in zip(device.order, counted, strict=True):
        traffic = found.setdefault(id(launch), Traffic(launch, []))
        traffic.requests += requests
        traffic.times += 1
    return [*found.values()]


def traffic_of_a_step(workload: str, precision: str) -> list[Traffic]:
    """What comes after a step would look at its results, which are incomplete."""
    flow = workflow_of(workload, precision)

    def work(device: RecordingDevice) -> None:
        flow.initialize(device)
        device.last = launches_of(flow)[-1]
        flow.run()

    return traffic_of(work)


def traffic_of_an_operation(operation: Operation) -> list[Traffic]:
    return traffic_of(lambda device: jit(operation.function, device=device)(*operation.arguments()))


def figures(launches: Sequence[Traffic]) -> list[str]:
    *of_memory, (lanes, active) = (total(launches, *kinds) for kinds in KINDS)
    cells = []
    for transactions, fewest in of_memory:
        cells += [f"{transactions / 1000:,.0f}", f"{transactions / fewest:.2f}"] if fewest else ["", ""]
    return [*cells, f"{lanes / 32 / 1000:,.0f}", f"{active / lanes:.0%}"]


def worst_line(traffic: Traffic) -> str:
    accesses = [requests for requests in traffic.requests if requests.kind != "instructions"]
    worst = max(accesses, key=lambda requests: requests.transactions - requests.fewest, default=None)
    return f"{worst.kind} at {worst.place}" if worst and traffic.waste else ""


def report(title: str, launches: Sequence[Traffic], most: int) -> None:
    print(_LINE(title, sum(traffic.times for traffic in launches), "", "", *figures(launches), ""))
    for traffic in sorted(launches, key=lambda traffic: -traffic.waste)[:most]:
        launch = traffic.launch
        grid, name = launch.grid_on(H100), f"  {Path(launch.file).stem}: {launch.name}"
        print(_LINE(name, traffic.times, grid.groups, grid.group_size, *figures([traffic]), worst_line(traffic)))
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="benchmark nets, or the beginnings of operations' names; default: all")
    parser.add_argument("--precision", default="float32", help="of the nets")
    parser.add_argument("--launches", type=int, default=5, help="how many of the most wasteful to list for each")
    options, known = parser.parse_args(), operations()
    names = options.names or [*WORKLOADS, ""]
    if unknown := [name for name in names if name not in WORKLOADS and not any(k.startswith(name) for k in known)]:
        parser.error(f"no net or operation is named {unknown[0]!r}")
    print(_LINE(*_HEADINGS))
    for name in names:
        if name in WORKLOADS:
            report(name, traffic_of_a_step(name, options.precision), options.launches)
            continue
        for title, operation in known.items():
            if title.startswith(name):
                report(title, traffic_of_an_operation(operation), options.launches)


if __name__ == "__main__":
    main()
