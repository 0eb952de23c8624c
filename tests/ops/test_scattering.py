"""Scatters and counts, against numpy."""

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import grad, jit, ops, vmap
from veles_lite.errors import BadFormatError

LABELS = ["numpy", "cpu", *(pytest.param(label, marks=pytest.mark.slow) for label in ("opencl-gpu", "cuda"))]
SCATTERS = {ops.scatter_add: np.add, ops.scatter_max: np.maximum, ops.scatter_min: np.minimum}


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(("dtype", "width"), [(np.float32, 19), (np.int64, 1), (np.uint8, 70), (np.float64, 3)])
def test_rows_and_entries_go_where_numpy_puts_them(label, dtype, width):
    rng = np.random.default_rng(0)
    table, values = (rng.integers(-99, 99, (rows, width)).astype(dtype) for rows in (40, 4500))
    rows, each = rng.integers(-30, 9, 4500, np.int32), rng.integers(0, 39, values.shape, np.int32)

    def scattered(table, rows, each, values):
        return [scatter(table, indices, values, 0) for scatter in SCATTERS for indices in (rows, each)]

    results = iter(jit(scattered, device=open_backend(label))(table, rows, each, values))
    for function in SCATTERS.values():
        for places in (rows, (each, np.arange(width))):
            function.at(expected := table.copy(), places, values)
            np.testing.assert_array_equal(np.asarray(next(results)), expected, strict=True)


@pytest.mark.parametrize("label", LABELS)
def test_nan_wins_and_ties_share_the_gradient(label):
    def largest(values):
        return ops.scatter_max(ops.zeros(3), ops.asarray([0, 0, 0, 1, 1, 7]) + 0, values)

    device, values = open_backend(label), np.float32([2, 1, 2, -1, -3, 9])
    assert np.asarray(jit(grad(lambda x: largest(x).sum()), device=device)(values)).tolist() == [0.5, 0, 0.5, 0, 0, 0]
    values[3] = np.nan
    np.testing.assert_array_equal(jit(largest, device=device)(values), [2, np.nan, 0])


@pytest.mark.parametrize("label", LABELS)
def test_each_member_gets_its_own_counts_and_extremes(label):
    rng = np.random.default_rng(0)
    x, weights = rng.integers(-2, 8, (3, 4, 50), np.int32), rng.integers(0, 9, (3, 4, 50)).astype(np.float32)

    def member(x, weights):
        largest = ops.scatter_max(ops.zeros(6), x % 6, weights)
        return ops.bincount(x, length=6), ops.bincount(x, weights, length=6), largest

    counts, sums, largest = map(np.asarray, jit(vmap(member), device=open_backend(label))(x, weights))
    hits = x[..., None] == np.arange(6)
    np.testing.assert_array_equal(counts, hits.sum((1, 2), np.int32), strict=True)
    np.testing.assert_array_equal(sums, (hits * weights[..., None]).sum((1, 2)))
    np.testing.assert_array_equal(largest, ((x[..., None] % 6 == np.arange(6)) * weights[..., None]).max((1, 2)))


def test_a_histogram_in_floats_counts_past_their_last_odd_number():
    count = 2**24 + 2**20
    histogram = jit(lambda x: ops.scatter_add(ops.zeros(256), x, 1.0), device="cpu")(np.zeros(count, np.uint8))
    assert np.asarray(histogram)[0] == count


def test_bincount_refuses_floats_and_unfit_weights():
    with pytest.raises(BadFormatError, match="counts integers, not float32"):
        ops.bincount(np.float32([1]), length=2)
    with pytest.raises(BadFormatError, match="3 weights for 2 integers"):
        ops.bincount([0, 1], [1, 2, 3], length=2)
