import json

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import Array, OpsUnit, Pipeline, Sink, Source, Unit, ops


def frame(number, shape=(6, 5)):
    return np.random.default_rng(number).random(shape, np.float32)


def lines_in(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text(encoding="utf-8").splitlines()]


def keys_in(folder):
    return [line["item"] for line in lines_in(folder)]


def results(values, *stages, device="numpy", **options):
    """What the sink gets for each of these values."""
    got = []
    source = Source(range(len(values)), values.__getitem__)
    pipeline = Pipeline(source, *stages, Sink(lambda item, y: got.append(y)), **options)
    pipeline.initialize(device)
    pipeline.run()
    return got


class RunningMean(OpsUnit):
    def __init__(self):
        super().__init__()
        self.mean = Array.zeros([1])

    def forward(self, x, mean):
        mean = 0.5 * mean + 0.5 * ops.mean(x)
        return {"mean": mean, "output": x - mean}


class Counting(Unit):
    def __init__(self):
        super().__init__()
        self.count, self.output = 0, Array()

    def run(self):
        self.count += 1
        self.output.allocate(self.input.shape)
        self.output.write(self.input.read() + self.count)


class Summing(Unit):
    def __init__(self):
        super().__init__()
        self.output = Array.zeros((6, 5))

    def run(self):
        self.output.write(self.output.read() + self.input.read())


@pytest.fixture(params=["numpy", "cpu"])
def device(request):
    return open_backend(request.param)
