"""Neighbouring elementwise launches that are independent become one."""

import numpy as np
import pytest

from benchmarks.paper_device import H100, PaperDevice
from tests.backends import EVERY_SHAPE, open_backend
from veles_lite import Array, ops
from veles_lite import units as u
from veles_lite.flow.kernel_unit import launches_of
from veles_lite.flow.traced import TracedUnit
from veles_lite.testing import check_parity


class Mixed(TracedUnit):
    """Five independent parts of three kinds, then one that needs a result of theirs, and one that isn't flat."""

    def __init__(self):
        super().__init__()
        rng = np.random.default_rng(0)
        self.floats = [Array(rng.standard_normal(size, np.float32)) for size in (9001, 5, 37, 1, 11, (3, 7))]
        self.counts = Array(np.arange(21, dtype=np.int32))

    def trace_firing(self, trace, training):
        large, small, other, single, later, matrix = map(trace.load, self.floats)
        small = ops.tanh(small) * 3
        results = [ops.tanh(large) * 2, small, ops.tanh(other) * 2, single + 1]
        trace.store(self.counts, trace.load(self.counts) * 3 // 2)
        results += [later * small[2], matrix * small[:3, None]]
        for array, value in zip(self.floats, results, strict=True):
            trace.store(array, value)


@pytest.mark.parametrize("label", EVERY_SHAPE)
def test_merged_launches_give_what_numpy_does(label):
    assert check_parity(Mixed, open_backend(label), firings=2) <= 1e-4


def test_only_independent_flat_launches_merge():
    unit = Mixed()
    unit.initialize(PaperDevice(H100))
    first, *others = launches_of([unit])
    assert {*first.updates} == {*unit.floats[:4], unit.counts}
    assert first.constants["STATEMENTS"].count("FOR_CHUNK") == 3
    assert [launch.name for launch in others] == ["map_lines", "map_lines"]


def test_averages_take_few_launches_however_many_layers_there_are():
    x, y = np.zeros((8, 5), np.float32), np.arange(8)
    layers = [u.FullyConnected(width) for width in range(20, 7, -1)]
    training = u.Training(u.Dataset((x, y), (x, y)), layers, u.SoftmaxCrossEntropy(), ema=0.9, accumulate=2)
    training.initialize(PaperDevice(H100))
    assert len(launches_of([training.average])) <= 2
    assert len(launches_of([training.accumulator])) <= 4
