"""Models how well each net's step would use 16 and 64 cores, on a machine that has fewer.

It plans the step for so many cores, times each launch on one thread, and divides that time among as many cores as the
launch has pieces for. So it shows how finely the work is cut, and what cutting it costs. It leaves out memory
bandwidth, the wait between launches, and Python.
"""

import argparse
import math

from benchmarks.kernel_times import launch_times, programs_by_unit
from veles_lite import Launch, open_device
from veles_lite.benchmark import NETS, ODD_NETS, Net
from veles_lite.compiler.products.cpu.tasks import TaskLaunch
from veles_lite.data.split import Split
from veles_lite.units import load_dataset

CORES = (16, 64)


def pieces(launch: Launch) -> int:
    return launch.tasks if isinstance(launch, TaskLaunch) else launch.grid.groups


def modelled(net: Net, pictures: Split, cores: int) -> list[tuple[str, Launch, float]]:
    """Each launch's unit, and its seconds on so many cores."""
    device, training = open_device("cpu", replay=False, threads=cores), net.training(pictures, steps=3)
    training.initialize(device)
    device.use_threads(1)
    for _, program in (programs := programs_by_unit(training)):
        program.bind()
    timings = launch_times(programs, lambda: [training.run() for _ in range(5)])
    calling = min(min(times) for *_, times in timings)  # the quickest launch is nearly all Python
    return [
        (name, launch, (min(times) - calling) * math.ceil(pieces(launch) / cores) / pieces(launch))
        for name, launch, times in timings
    ]


def main() -> None:
    nets = NETS | ODD_NETS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(nets), help=", ".join(nets))
    parser.add_argument("--launches", action="store_true", help="also list the dearest launches")
    options, pictures = parser.parse_args(), load_dataset("fashion-mnist").train
    print("| Net |", *(f"Modelled speed-up on {cores} cores |" for cores in CORES), "\n|---|---|---|")
    for name in options.nets:
        plans = [modelled(nets[name], pictures, cores) for cores in (1, *CORES)]
        alone, *shared = (sum(seconds for *_, seconds in plan) for plan in plans)
        print(f"| `{name}` |", *(f"{alone / seconds:.0f}× |" for seconds in shared), flush=True)
        for path, launch, seconds in sorted(plans[-1], key=lambda row: -row[2])[: 8 * options.launches]:
            print(f"    {path:18}{launch.name:28}{seconds / shared[-1]:4.0%} of the step, cut into {pieces(launch)}")


if __name__ == "__main__":
    main()
