"""A workflow file for the tests of commands and of ranks."""

import os
import signal

from tests.units.pipelines.conftest import Counting, RunningMean, Summing, frame
from veles_lite import Array, OnHost, Pipeline, Sink, Source, Unit, ops


class Doubling(Unit):
    def __init__(self):
        super().__init__()
        self.output = Array()

    def run(self):
        self.output.write(2 * self.input.read())


STAGES = {"plain": Doubling, "counting": Counting, "mean": RunningMean, "summing": Summing}


def read(item):
    if str(item) == os.environ.get("KILL_AT"):
        os.kill(os.getpid(), signal.SIGKILL)
    if str(item) in os.environ.get("BAD", "").split():
        raise OSError("unreadable")
    return frame(item)


def write(item, x):
    return {"total": x.sum(), "rank": int(os.environ.get("PMI_RANK", "0"))}


def workflow(count: int = 6, gain: float = 1, stage: str = "plain", skip: bool = False, lazy: bool = False) -> Pipeline:
    source = Source(iter(range(count)) if lazy else range(count), read)
    stages = lambda x: gain * x + ops.normal(x.shape), STAGES[stage](), OnHost(abs)
    return Pipeline(source, *stages, Sink(write), on_error="skip" if skip else "stop")
