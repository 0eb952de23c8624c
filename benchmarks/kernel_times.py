"""Where a training step's time goes: each launch of a benchmark net, timed within whole steps."""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from veles_lite import KernelUnit, Launch, Workflow, open_device
from veles_lite.benchmark import NETS, ODD_NETS, step_seconds
from veles_lite.units import load_dataset


def launch_times(flow: Workflow, work: Callable[[], object]) -> list[tuple[KernelUnit, Launch, list[float]]]:
    device, submit, times = flow.device, flow.device.submit, defaultdict(list)

    def one_by_one(launches: tuple[object, ...]) -> None:
        for launch in launches:
            start = time.perf_counter()
            submit((launch,))
            device.synchronize()
            times[id(launch)].append(time.perf_counter() - start)

    device.submit = one_by_one
    work()
    device.submit = submit
    return [
        (unit, launch, times[id(bound)])
        for unit in flow.walk()
        if isinstance(unit, KernelUnit)
        for launch, bound in zip(unit._program.launches, unit._program._bound, strict=True)
    ]


def print_launch_times(flow: Workflow, work: Callable[[], object]) -> None:
    print("Each launch includes one wait for the device.")
    for unit, launch, times in launch_times(flow, work):
        tile = "×".join(str(value) for key, value in launch.constants.items() if key.startswith("TILE_"))
        print(f"{unit.path:18}{Path(launch.file).stem:28}{tile:10}{1e3 * statistics.median(times):8.3f} ms")


def main() -> None:
    nets = NETS | ODD_NETS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="+", choices=nets)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    device, pictures = open_device(options.device, replay=False), load_dataset("fashion-mnist").train
    for name in options.nets:
        training = nets[name].training(pictures)
        training.initialize(device)
        whole = statistics.median(step_seconds(training) for _ in range(5))
        print(f"\n{name}: {1e3 * whole:.3f} ms a step.")
        print_launch_times(training, training.run)


if __name__ == "__main__":
    main()
