"""A softmax or a layer norm of a few long rows fills a GPU."""

import numpy as np
import pytest

from benchmarks.paper_device import H100, PaperDevice
from tests.backends import open_backend
from veles_lite import units as u
from veles_lite.compiler import long_rows
from veles_lite.flow.kernel_unit import launches_of
from veles_lite.testing import check_parity
from veles_lite.testing.inputs import ready

LAYERS = [u.Softmax, u.LayerNorm]


@pytest.mark.parametrize("make", LAYERS)
def test_no_long_row_is_left_to_one_work_group(make):
    launches = launches_of([ready(make, PaperDevice(H100), {"input": np.zeros((2, 2**20), np.float32)})])
    grids = [launch.grid_on(H100) for launch in launches if getattr(launch, "vectors", 2**21) >= 2**20]
    assert grids and min(grid.groups for grid in grids) >= H100.cores


@pytest.mark.parametrize("label", ["opencl-gpu", "cuda"])
@pytest.mark.parametrize("make", LAYERS)
def test_they_give_the_same_written_out(make, label, monkeypatch):
    monkeypatch.setattr(long_rows, "_LONG_ROW", 100)
    assert check_parity(make, open_backend(label), input=(2, 3, 301)) <= 1e-5
