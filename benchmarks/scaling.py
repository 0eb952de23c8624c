"""Times a training step on several ranks of one core each, in turns with one rank of one core. It needs Linux."""

import argparse
import os
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.turns import in_turns, milliseconds
from veles_lite.benchmark import NETS, step_seconds
from veles_lite.units import load_dataset


def one_rank(net: str, device: str) -> None:
    training = NETS[net].training(load_dataset("fashion-mnist").train)
    training.initialize(device)
    seconds = statistics.median([step_seconds(training) for _ in range(4)][1:])
    if training.ranks.leads:
        print(seconds, training["gradient_sum"].bytes_per_step if training.ranks.size > 1 else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=["resnet"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options, sent = parser.parse_args(), {}
    if options.inside:
        return one_rank(options.nets[0], options.device)

    def job(net: str, ranks: int) -> float:
        command = [Path(sys.executable).with_name("mpiexec"), "-bind-to", "hwthread", "-n", str(ranks), sys.executable]
        one_thread = dict.fromkeys(["POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT", "OPENBLAS_NUM_THREADS"], "1")
        arguments = [__file__, net, "--device", options.device, "--inside"]
        seconds, sent[ranks] = subprocess.check_output([*command, *arguments], env=os.environ | one_thread).split()
        return float(seconds)

    print(f"| Net | 1 rank, ms | {options.ranks} ranks, ms | Ratio | Bytes summed a step |\n" + "|---" * 5 + "|")
    for net in options.nets:
        one, many = in_turns({str(n): partial(job, net, n) for n in (1, options.ranks)}, options.turns).values()
        ratio, count = statistics.median(one) / statistics.median(many), int(sent[options.ranks])
        print(f"| `{net}` | {milliseconds(one)} | {milliseconds(many)} | {ratio:.2f}× | {count:,} |", flush=True)


if __name__ == "__main__":
    main()
