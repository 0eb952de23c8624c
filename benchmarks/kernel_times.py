"""Where a training step's time goes: each launch of a benchmark net, timed within whole steps."""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from veles_lite import Launch, Workflow, open_device
from veles_lite.benchmark import ALL_NETS, step_seconds
from veles_lite.flow.kernel_unit import programs_of
from veles_lite.kernels.program import Program
from veles_lite.units import load_dataset

Programs = list[tuple[str, Program]]


def programs_by_unit(flow: Workflow) -> Programs:
    return [(unit.path, program) for unit in flow.walk() for program in programs_of(unit)]


def launch_times(programs: Programs, work: Callable[[], object]) -> list[tuple[str, Launch, list[float]]]:
    device, times = programs[0][1].device, defaultdict(list)
    submit = device.submit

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
        (name, launch, times[id(bound)])
        for name, program in programs
        for launch, bound in zip(program.launches, program.bound, strict=True)
    ]


def print_launch_times(programs: Programs, work: Callable[[], object]) -> None:
    print("Each launch includes one wait for the device.")
    for name, launch, times in launch_times(programs, work):
        tile = "×".join(str(value) for key, value in launch.constants.items() if key.startswith("TILE_"))
        print(f"{name:18}{Path(launch.file).stem:28}{tile:10}{1e3 * statistics.median(times):8.3f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="+", choices=ALL_NETS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="float32")
    options = parser.parse_args()
    device, pictures = open_device(options.device, replay=False), load_dataset("fashion-mnist").train
    for name in options.nets:
        training = ALL_NETS[name].training(pictures)
        training.precision = options.precision
        training.initialize(device)
        programs = programs_by_unit(training)  # after an epoch, they would be those of its validation
        whole = statistics.median(step_seconds(training) for _ in range(5))
        print(f"\n{name}: {1e3 * whole:.3f} ms a step.")
        print_launch_times(programs, training.run)


if __name__ == "__main__":
    main()
