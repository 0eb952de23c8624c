"""Kills a run at random moments, resumes it each time, and demands the bits of a run that was left alone.

python -m tests.kill_often [KILLS] [--device D] [--seed N]. Whenever the run reaches its end, a new one begins.
"""

import argparse
import logging
import multiprocessing
import multiprocessing.connection
import random
import sys
import tempfile
import time
from pathlib import Path

from tests.units.training import runs

FORK = multiprocessing.get_context("fork")  # a fresh interpreter would spend its life importing


def fit(out: Path, device: str, stepping) -> None:
    logging.disable()
    training = runs.build(epochs=12, ema=0.9, accumulate=2)
    count = training["tripwire"].run

    def step() -> None:
        if training.loader.training:  # resuming may score a validation pass again
            count()
        stepping.send(0)

    training["tripwire"].run = step
    training.fit(device, out=out, resume=True, snapshot_seconds=0, progress=False)


def attempt(out: Path, device: str, delay: float | None, after_a_step: bool = True) -> bool:
    """Whether it was killed."""
    listening, stepping = FORK.Pipe(duplex=False)
    (process := FORK.Process(target=fit, args=(out, device, stepping))).start()
    if after_a_step:
        multiprocessing.connection.wait([listening, process.sentinel])
    process.join(delay)
    process.kill()
    process.join()
    if process.exitcode not in (0, -9):
        sys.exit(f"A run ended with {process.exitcode}.")
    return process.exitcode != 0


def results(out: Path) -> list[object]:
    return [runs.results(out), (out / "report.html").exists()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", nargs="?", type=int, default=1000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    moments, kills, ended = random.Random(options.seed), 0, 0
    with tempfile.TemporaryDirectory() as name:
        attempt(Path(name, "compiling"), options.device, None)
        start = time.monotonic()
        attempt(Path(name, "whole"), options.device, None)
        seconds, expected = time.monotonic() - start, results(Path(name, "whole"))
        while kills < options.kills:
            out, misses = Path(name, str(ended)), 0
            # Most kills come among the steps and snapshots. Others hit the start, the report or the end.
            while attempt(out, options.device, *moment(moments, seconds, misses, kills >= options.kills)):
                kills, misses = kills + 1, misses + 1
            if results(out) != expected:
                sys.exit(f"Run {ended} differs from the one that was left alone, after {kills} kills.")
            ended += 1
    print(f"{kills:,} kills, in {ended} runs that each ended with the same bits.")


def moment(moments: random.Random, seconds: float, kills: int, enough: bool) -> tuple[float | None, bool]:
    """A run that has been killed often gets ever more time, so that it ends."""
    if enough:
        return None, True
    if moments.random() < 0.2:
        return moments.uniform(0, seconds), False
    return moments.uniform(0, seconds * max(0.02, (kills - 30) / 20)), True


if __name__ == "__main__":
    main()
