"""Every unit and the benchmarks' nets are planned in both kinds of shapes. That needs no compiler."""

import numpy as np
import pytest

from benchmarks.paper_device import H100, PaperDevice
from veles_lite import Target
from veles_lite.benchmark import ODD_NETS
from veles_lite.flow.kernel_unit import launches_of
from veles_lite.kernels import tuning
from veles_lite.parity.cases import CASES
from veles_lite.testing.inputs import draw, ready
from veles_lite.units import load_dataset

TARGETS = {"cpu": Target("cpu", 8, 4, 4096, 2**19, 2**33), "gpu": H100}


def check_grids(launches, target):
    for launch in launches:
        grid = launch.grid_on(target)
        assert grid.groups >= 1 and 1 <= grid.group_size <= target.group_limit, launch.name


@pytest.mark.parametrize("shapes", TARGETS)
def test_each_units_launches_fit_the_device(shapes, monkeypatch):
    monkeypatch.setattr(tuning, "_is_verified", lambda *_: True)  # nothing can be proven on paper
    for case in CASES:
        values = draw(case.inputs, np.random.default_rng(0))
        unit = ready(case.make, PaperDevice(TARGETS[shapes]), values)
        check_grids(launches_of([unit]), TARGETS[shapes])


@pytest.mark.parametrize("shapes", TARGETS)
@pytest.mark.parametrize("name", ODD_NETS)
def test_a_training_step_writes_every_gradient_and_updates_every_parameter(name, shapes):
    training = ODD_NETS[name].training(load_dataset("digits").train, steps=1)
    training.initialize(PaperDevice(TARGETS[shapes]))
    check_grids(launches := launches_of(training.walk()), TARGETS[shapes])
    written = {array for launch in launches for array in (*launch.writes, *launch.updates)}
    for tensor in training.optimizer.parameters:
        parts = tensor.gradient.expand
        assert {tensor, *(parts.arrays if parts else [tensor.gradient])} <= written
