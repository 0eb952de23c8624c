"""GPU kernels must not waste memory transactions or instructions, and what spares those must be right."""

import importlib

import numpy as np
import pytest

from tests import cuda_glue
from tests.backends import open_backend
from tests.compiler.test_lanes import launches_if_right
from veles_lite import jit, ops
from veles_lite import units as u
from veles_lite.compiler.lowering import generated
from veles_lite.testing import assert_close, check_parity

pytestmark = pytest.mark.slow

LABELS = ["cuda", "opencl-gpu"]
# At most so many times the fewest sectors and turns of the banks, and so many of PTX's instructions for each entry.
BOUNDS = {
    "erf": (1.0, 1.0, 50),
    "roll": (1.2, 1.0, 50),
    "transpose, tall": (1.05, 1.0, 60),
    "argmax, square, axis 0": (1.2, 1.0, 20),
    "cumulative_sum, square, axis 1": (1.2, 1.3, 70),
    "sort, narrow, axis 1": (1.0, 1.05, 300),
    "softmax, narrow, axis 1": (1.0, 1.0, 80),
    "take, square, axis 1": (4.2, 1.05, 140),
    "max pool": (1.0, 1.0, 50),
    "layer norm": (1.05, 1.0, 80),
}


@pytest.fixture
def gpu_traffic():
    open_backend("cuda")
    if cuda_glue.has_real_driver():
        pytest.skip("this looks inside the stand-in, and a real driver is installed")
    return importlib.import_module("benchmarks.gpu_traffic")


@pytest.mark.parametrize("name", BOUNDS)
def test_an_operation_keeps_within_its_counts(gpu_traffic, name):
    operation, (most_sectors, most_turns, most_instructions) = gpu_traffic.operations()[name], BOUNDS[name]
    launches = gpu_traffic.traffic_of_an_operation(operation)
    sectors, turns, lanes = (gpu_traffic.total(launches, *kinds) for kinds in gpu_traffic.KINDS)
    assert 0 < sectors[0] <= most_sectors * sectors[1]
    assert turns[0] <= most_turns * turns[1]
    assert lanes[0] <= most_instructions * np.prod(operation.inputs[0])


def test_the_command_lists_a_steps_launches(gpu_traffic, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["gpu_traffic", "mlp", "--launches", "99"])
    gpu_traffic.main()
    _, (net, count, *_), *launches = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (net, int(count)) == ("mlp", len(launches))
    assert {"next_batch", "tiles", "merged"} <= {launch[1] for launch in launches}


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(
    "make",
    [lambda: u.MaxPooling(3, 2, 1), lambda: u.AvgPooling(3, 2, 1), lambda: u.Upsample(2, "bilinear")],
    ids=["largest", "average", "upsample"],
)
def test_pixels_move_in_fours(label, make, monkeypatch):
    monkeypatch.setattr(generated, "_LEAST_IN_FOURS", 0)
    assert check_parity(make, open_backend(label), input=(2, 5, 7, 12)) <= 1e-5


@pytest.mark.parametrize("label", LABELS)
def test_entries_that_cant_move_in_fours_lie_apart(label, monkeypatch):
    monkeypatch.setattr(generated, "_LEAST_IN_FOURS", 0)
    (launch,) = launches_if_right(label, lambda xp, x, row: xp.sin(xp.roll(x, 1, 1)) + row, [(12, 31), (31,)], "f")
    assert launch.constants["APART"]


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("shape", [(131, 7), (37, 70), (5, 500)], ids=str)
def test_several_rows_share_a_work_group(label, shape):
    assert check_parity(lambda: u.Sequential(u.LayerNorm(), u.Softmax()), open_backend(label), input=shape) <= 1e-4


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(("colours", "dtype"), [(3, np.int8), (10, np.float64)])
def test_few_rows_are_turned_in_wide_tiles(label, colours, dtype):
    (launch,) = launches_if_right(label, lambda xp, x: xp.swapaxes(x, 1, 2), [(2, 150, colours)], dtype)
    assert (launch.name, launch.constants["TALL"]) == ("tile_lines", colours)


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("count", [9, 75])
def test_a_scatter_into_many_narrow_tables(label, count):
    rng = np.random.default_rng(0)
    table, values = (rng.integers(-99, 99, (41, rows, 2)).astype(np.float32) for rows in (11, count))
    indices = rng.integers(-13, 13, count, dtype=np.int32)  # some are out of range

    def function(table, indices, values):
        return ops.scatter_add(table, indices[None, :, None], values, axis=1)

    actual, expected = (jit(function, device=open_backend(on))(table, indices, values) for on in (label, "numpy"))
    assert_close(actual, expected)
