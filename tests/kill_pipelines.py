"""Kills pipelines at random moments, resumes each, and demands one right line for each item.

python -m tests.kill_pipelines [KILLS] [--device D] [--seed N]. The pipelines take turns: one without state whose list
changes between attempts, and one with state in its stages and its `write`, random draws and items that fail, which
must give the very lines of a run that was left alone.
"""

import argparse
import json
import logging
import multiprocessing
import multiprocessing.connection
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.units.pipelines.conftest import Counting, RunningMean, frame
from veles_lite import OnHost, Pipeline, Sink, Source, VelesError, ops

FORK = multiprocessing.get_context("fork")  # a fresh interpreter would spend its life importing
ITEMS, BAD = [*range(400)], {3, 200}


def attempt_in_a_child(out, device, has_state, items, writing):
    def read(item):
        if has_state and item == min(BAD):
            raise OSError("unreadable")
        return frame(item)

    counts = {"written": 0}

    def write(item, x):
        if has_state:
            counts["written"] += 1
        if has_state and item == max(BAD):
            raise OSError("unwritable")
        writing.send(item)
        return {"values": x, **counts}  # long lines, so that a kill can cut one

    logging.disable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    stages = [RunningMean(), OnHost(np.sort), Counting()] if has_state else []
    source, sink = Source(items, read, threads=2), Sink(write, threads=1 if has_state else 2)
    pipeline = Pipeline(source, lambda x: x + ops.normal(x.shape), *stages, sink, on_error="skip")
    pipeline.initialize(device)
    pipeline.snapshot_seconds = 0.003
    try:
        pipeline.run(out, resume=True)
    except KeyboardInterrupt:
        sys.exit(130)
    except VelesError as error:
        if not (has_state and str(error).startswith("2 of the items failed")):
            raise


def attempt(out, device, has_state, items=ITEMS, delay=None, after_a_write=True, number=signal.SIGKILL):
    """Whether it was killed. No item that had a line may be written again."""
    done, written = {int(line["item"]) for line in lines_in(out)}, set()
    listening, writing = FORK.Pipe(duplex=False)
    (process := FORK.Process(target=attempt_in_a_child, args=(out, device, has_state, items, writing))).start()
    if after_a_write:
        multiprocessing.connection.wait([listening, process.sentinel])
    process.join(delay)
    if process.exitcode is None:
        process.kill() if number == signal.SIGKILL else process.terminate()
    process.join()
    while listening.poll():
        written.add(listening.recv())
    after = [int(line["item"]) for line in lines_in(out)]
    if process.exitcode not in (0, -number):
        sys.exit(f"A run ended with {process.exitcode}.")
    if len(after) != len({*after}) or not done <= {*after} or written & done:
        sys.exit(f"In {out}, an item has lost its line, has two, or was written again.")
    if (number == signal.SIGTERM or not process.exitcode) and not written <= {*after}:
        sys.exit(f"In {out}, a run that ended cleanly has left an item that it wrote without a line.")
    return process.exitcode != 0


def lines_in(out):
    """But for one that a kill has cut short."""
    text = (out / "results.jsonl").read_text(encoding="utf-8") if (out / "results.jsonl").exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def warm_up(out):
    """On numpy, which starts no threads that a fork would lack."""
    attempt_in_a_child(out, "numpy", True, [0, *BAD], type("Nowhere", (), {"send": id}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", nargs="?", type=int, default=1000)
    parser.add_argument("--device", default="numpy")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    moments, kills, ended, expected = random.Random(options.seed), 0, 0, {}
    with tempfile.TemporaryDirectory() as name:
        warm_up(Path(name, "warm"))
        for has_state in False, True:
            start = time.monotonic()
            attempt(whole := Path(name, f"whole-{has_state}"), options.device, has_state)
            expected[has_state], seconds = lines_in(whole), time.monotonic() - start
        while kills < options.kills or ended < 2:
            out, has_state = Path(name, str(ended)), bool(ended % 2)
            for _ in range(min(25, max(1, options.kills // 2))):
                items = ITEMS if has_state else moments.sample(ITEMS, moments.randrange(len(ITEMS)))
                number = moments.choice([signal.SIGKILL] * 9 + [signal.SIGTERM])
                # Most kills come among the items. Others hit the start, where the folder is repaired.
                after_a_write = moments.random() < 0.8
                delay = moments.uniform(0, 0.005 if after_a_write else min(0.05, seconds))
                kills += attempt(out, options.device, has_state, items, delay, after_a_write, number)
            attempt(out, options.device, has_state)
            lines = lines_in(out) if has_state else sorted(lines_in(out), key=lambda line: int(line["item"]))
            if lines != expected[has_state]:
                sys.exit(f"Run {ended} differs from the one that was left alone, after {kills} kills.")
            ended += 1
    print(f"{kills:,} kills, in {ended} runs. In the end each item had one line, with the bits of an unbroken run.")


if __name__ == "__main__":
    main()
