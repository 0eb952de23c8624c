"""Times whole processes: `fashion_cnn` beside a plain PyTorch script, its start, its growth, and two runs at once.

It needs Linux, Debian's dataset-fashion-mnist, and an idle machine.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
RUN = [sys.executable, "-m", "veles_lite", "run"]


@dataclass(frozen=True)
class Process:
    seconds: float
    megabytes: float
    last_line: str


def measure(*command: object, **environment: str) -> Process:
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, env=os.environ | environment) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed:\n{output}")
    return Process(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, (output.splitlines() or [""])[-1])


def start_up() -> None:
    cold, warm = [], []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as folder:
            for times in (cold, warm, warm):
                times.append(measure(*RUN, HERE / "probe_workflow.py", VELES_LITE_CACHE=folder).seconds)
    for name, times in [("cold", cold), ("warm", warm)]:
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"From launch to the end of the first step, {name}: {statistics.median(times):.2f} s ({spread})")


def growth() -> None:
    sizes = (12_800, 128_000)
    runs = [[measure(*RUN, HERE / "probe_workflow.py", f"samples={size}") for size in sizes] for _ in range(4)][1:]
    for size, processes in zip(sizes, zip(*runs, strict=True), strict=True):
        seconds = statistics.median(process.seconds for process in processes)
        megabytes = statistics.median(process.megabytes for process in processes)
        print(f"One epoch of {size:,} samples ({size * 788 / 1e6:.0f} MB): {seconds:.1f} s, {megabytes:.0f} MB peak")


def sharing() -> None:
    """Each run starts a thread for every core. Only its training epochs count, as they are printed."""

    def seconds(*workflow: object) -> float:
        lines = subprocess.run([*RUN, *workflow], capture_output=True, text=True, check=True).stdout.splitlines()
        return sum(float(line.split()[-2]) for line in lines if line.startswith("epoch"))

    for net, steps in [("mlp", 4000), ("lenet", 2500), ("cnn", 300), ("resnet", 25)]:
        workflow, ratios = (HERE / "net_workflow.py", f"net={net}", f"steps={steps}"), []
        for _ in range(5):
            alone = seconds(*workflow)
            with ThreadPoolExecutor(2) as both:
                ratios.append(max(run.result() for run in [both.submit(seconds, *workflow) for _ in range(2)]) / alone)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"The slower of two `{net}` runs takes {statistics.median(ratios):.2f}× its time alone ({spread})")


def beside_torch() -> None:
    measure(*RUN, HERE / "probe_workflow.py")  # fills the kernel cache
    ours, theirs = [*RUN, "fashion_cnn"], [sys.executable, HERE / "fashion_cnn_torch.py"]
    for name, command in [("veles-lite", ours), ("PyTorch", theirs), ("veles-lite", ours)]:
        process = measure(*command)
        print(f"{name}: {process.seconds:.1f} s, {process.megabytes:.0f} MB peak, {process.last_line}", flush=True)


def main() -> None:
    parts = {"start": start_up, "growth": growth, "sharing": sharing, "torch": beside_torch}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for part in parser.parse_args().parts:
        parts[part]()


if __name__ == "__main__":
    main()
