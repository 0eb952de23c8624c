"""Times whole processes: `fashion_cnn` beside a plain PyTorch script, its start, and how it grows with its data.

It needs Linux, Debian's dataset-fashion-mnist, and an idle machine.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
RUN = [sys.executable, "-m", "veles_lite", "run", "--device", "opencl:cpu"]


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
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            for times in (cold, warm, warm):
                times.append(measure(*RUN, HERE / "probe_workflow.py", VELES_LITE_CACHE=folder).seconds)
    for name, times in [("cold", cold), ("warm", warm)]:
        spread = f"{min(times):.1f} to {max(times):.1f}"
        print(f"From launch to the end of the first step, {name}: {statistics.median(times):.1f} s ({spread})")


def growth() -> None:
    sizes = (12_800, 128_000)
    runs = [[measure(*RUN, HERE / "probe_workflow.py", f"samples={size}") for size in sizes] for _ in range(4)][1:]
    for size, processes in zip(sizes, zip(*runs, strict=True), strict=True):
        seconds = statistics.median(process.seconds for process in processes)
        megabytes = statistics.median(process.megabytes for process in processes)
        print(f"One epoch of {size:,} samples ({size * 788 / 1e6:.0f} MB): {seconds:.1f} s, {megabytes:.0f} MB peak")


def beside_torch() -> None:
    measure(*RUN, HERE / "probe_workflow.py")  # fills the kernel cache
    ours, theirs = [*RUN, "fashion_cnn"], [sys.executable, HERE / "fashion_cnn_torch.py"]
    for name, command in [("veles-lite", ours), ("PyTorch", theirs), ("veles-lite", ours)]:
        process = measure(*command)
        print(f"{name}: {process.seconds:.1f} s, {process.megabytes:.0f} MB peak, {process.last_line}", flush=True)


def main() -> None:
    parts = {"start": start_up, "growth": growth, "torch": beside_torch}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for part in parser.parse_args().parts:
        parts[part]()


if __name__ == "__main__":
    main()
