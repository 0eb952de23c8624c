"""The loader's kernel, however it shares a batch's rows among work-groups and vector lanes."""

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite.units import Dataset, Loader


def batches(device, data, batch_size):
    loader = Loader(data, batch_size)
    loader.initialize(device)
    while loader.epoch < 3:
        loader.run()
        yield loader.indices.read().tolist(), loader.output.read().tobytes(), loader.target.read().tolist()


@pytest.mark.parametrize("label", ["cpu", "cpu-width4", "opencl", "cuda"])
@pytest.mark.parametrize(
    ("samples", "values", "batch_size"), [(3, 1, 2), (257, 3, 37), (1025, 5, 150), (40, 3000, 7), (5, 70_000, 3)]
)
def test_its_batches_are_those_of_numpy(label, samples, values, batch_size):
    split = np.random.default_rng(0).normal(size=(samples, values)).astype(np.float32), np.arange(samples) % 3
    data = Dataset(split, split)
    assert [*batches(open_backend(label), data, batch_size)] == [*batches("numpy", data, batch_size)]
