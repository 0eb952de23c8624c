"""Lookups along an axis move whole lines where the entries of a line share their index."""

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import grad, jit, ops
from veles_lite.compiler.lowering import lookups
from veles_lite.ops.gathering import Lookup
from veles_lite.testing import assert_close

X = np.random.default_rng(0).standard_normal((3, 2, 5, 19)).astype(np.float32)
# Those out of range must not reach the table of a neighbour.
INDICES = np.int32([[0, -1, 4, 5], [-6, 2, 2, -5], [7, 1, -2, 3]])[:, None, :, None]


def both_ways(x, indices):
    taken = ops.take_along_axis(x, indices, 2)
    return taken, grad(lambda x: (ops.take_along_axis(x, indices, 2) * X[:, :, :4]).sum())(x)


def test_they_give_what_numpy_gives(kernel_device):
    compiled = jit(both_ways, device=kernel_device)
    for actual, expected in zip(compiled(X, INDICES), jit(both_ways, device="numpy")(X, INDICES), strict=True):
        assert_close(actual, expected)
    (program,) = compiled.programs
    nodes = (value.node for group in program.executable.groups for value in group.results)
    assert [node.op.along for node in nodes if isinstance(node.op, Lookup)] == [False, False]


@pytest.mark.parametrize("width", [1, 61, 1100])
def test_lines_of_any_width_are_gathered_from_a_large_table(width, kernel_device):
    table = np.random.default_rng(0).standard_normal((2, 2**16 // width, width), np.float32)
    rows = table.shape[1]
    indices = np.int32([0, -1, rows, 5, -rows - 1, rows - 1, *range(9)])
    take = jit(lambda table, indices: ops.take(table, indices, axis=1), device=kernel_device)
    expected = table[:, indices % rows]
    expected[:, [2, 4]] = np.nan
    np.testing.assert_array_equal(take(table, indices), expected)


@pytest.mark.slow
@pytest.mark.parametrize("label", ["cuda", "opencl-gpu"])
@pytest.mark.parametrize(
    ("scatter", "along", "dtype"),
    [(ops.scatter_add, False, "float32"), (ops.scatter_add, True, "int32"), (ops.scatter_max, True, "float64")],
)
def test_a_gpu_sorts_a_long_list_of_indices(scatter, along, dtype, label, monkeypatch):
    monkeypatch.setattr(lookups, "_MOST_PARTIAL_CELLS", 0)
    monkeypatch.setattr(lookups, "_MOST_TURNS", 0)
    random = np.random.default_rng(0)
    table, values = (random.integers(-99, 99, (2, rows, 3)).astype(dtype) for rows in (150, 700))
    # Half name one row, whose run spans many chunks. Some are out of range.
    indices = random.integers(-160, 160, values.shape if along else 700, dtype=np.int32)
    indices[random.random(indices.shape) < 0.5] = 7

    def function(table, indices, values):
        return scatter(table, indices if along else indices[None, :, None], values, axis=1)

    compiled = jit(function, device=open_backend(label))
    expected = jit(function, device="numpy")(table, indices, values)
    np.testing.assert_array_equal(compiled(table, indices, values), expected)
    (program,) = compiled.programs
    assert [launch.name for launch in program.executable.programs([0])[0].launches].count("combine_runs") >= 3
