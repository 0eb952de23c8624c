"""Sorts, searches and running totals: against numpy, in every shape of kernel, and under the transforms."""

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import BadFormatError, grad, jit, ops, vmap
from veles_lite.testing import assert_close

SWEEPS = ("opencl", "opencl-gpu", "cpu-width8", "cpu-width4", "cpu-width16")
LABELS = ["numpy", "cpu", "cuda", *(pytest.param(label, marks=pytest.mark.sweep) for label in SWEEPS)]


def run(label, function, *arrays):
    return [*map(np.asarray, jit(function, device=open_backend(label))(*arrays))]


def awkward(shape, dtype):
    """With ties, the type's ends, both zeros and NaN of both signs."""
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        x, odd = rng.normal(size=shape).astype(dtype), [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1]
    else:
        info = np.iinfo(dtype)
        x, odd = rng.integers(info.min, info.max, shape, dtype), [info.min, info.max, 0, 1]
    return np.where(rng.random(shape) < 0.3, rng.choice(np.array(odd, dtype), shape), x)


def descending_order(x, axis=-1):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks, axis, stable=True)


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [((70, 5), 1, "int8"), ((301, 3), 0, "uint32"), ((2, 41003), 1, "float32"), ((9001,), 0, "float64")],
)
def test_a_sort_gives_numpys_order(label, shape, axis, dtype):
    x = awkward(shape, dtype)
    values, places = run(label, lambda x: (ops.sort(x, axis), ops.argsort(x, axis, descending=True)), x)
    np.testing.assert_array_equal(values, np.sort(x, axis), strict=True)
    np.testing.assert_array_equal(places, descending_order(x, axis))


@pytest.mark.sweep
@pytest.mark.parametrize("label", ["cpu", "cuda"])
@pytest.mark.parametrize(("length", "dtype"), [(1, "float32"), (64, "int64"), (257, "uint64"), (1_100_001, "float32")])
def test_the_other_directions_at_other_lengths(label, length, dtype):
    x = awkward(length, dtype)
    values, places = run(label, lambda x: (ops.sort(x, descending=True), ops.argsort(x)), x)
    np.testing.assert_array_equal(values, np.sort(x)[::-1], strict=True)
    np.testing.assert_array_equal(places, np.argsort(x, stable=True))


@pytest.mark.parametrize("label", LABELS)
def test_the_largest_values_and_searches(label):
    x, table = awkward((3, 5003), "float32"), np.sort(awkward(37, "float32"))
    x[1], x[2], x[2, -1] = -np.inf, np.nan_to_num(x[2], posinf=0).round(), 9

    def searches(x, table):
        return *ops.top_k(x, 20), ops.searchsorted(table, x), ops.searchsorted(table, x, "right"), ops.isin(x, table)

    order = descending_order(x)[:, :20]
    found = [np.searchsorted(table, x, side) for side in ("left", "right")]
    expected = [np.take_along_axis(x, order, -1), order, *found, np.isin(x, table)]
    for ours, theirs in zip(run(label, searches, x, table), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("label", ["numpy", "cpu"])
def test_searches_of_integers_with_one_table_and_with_one_each(label):
    tables, x = np.sort(awkward((3, 20), "uint64")), awkward((3, 21), "uint64")
    one, each = run(label, lambda t, x: (ops.searchsorted(t[0], x), vmap(ops.searchsorted)(t, x)), tables, x)
    np.testing.assert_array_equal(one, np.searchsorted(tables[0], x))
    np.testing.assert_array_equal(each, [*map(np.searchsorted, tables, x)])


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"), [((3, 4999), 1, "float32"), ((2, 300, 531), 1, "int16"), ((300, 7), 1, "int64")]
)
def test_running_totals(label, shape, axis, dtype):
    x = np.random.default_rng(0).integers(-9, 9, shape).astype(dtype)
    totals = run(label, lambda x: (ops.cumulative_sum(x, axis), ops.cumulative_prod(x % 2 * 2 - 1, axis)), x)
    np.testing.assert_array_equal(totals[0], np.cumsum(x, axis), strict=True)
    np.testing.assert_array_equal(totals[1], np.cumprod(x % 2 * 2 - 1, axis), strict=True)


@pytest.mark.parametrize("label", ["numpy", "cpu"])
def test_a_long_running_sum_stays_accurate(label):
    x = np.full(3_000_000, 0.1, np.float32)
    (sums,) = run(label, lambda x: [ops.cumulative_sum(x)], x)
    np.testing.assert_allclose(sums, np.cumsum(x, dtype=np.float64), rtol=3e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.sort(x, 0, descending=True),
        lambda x: ops.top_k(x, 2)[0],
        lambda x: ops.cumulative_sum(x, 0, include_initial=True),
        lambda x: ops.cumulative_prod(x, 1),
        lambda x: ops.diff(x, 2, prepend=1.0),
    ],
)
def test_mapped_gradients_match_differences(function):
    def cost(x):
        y = function(x)
        return ops.sum(ops.sin(y + ops.arange(y.size).reshape(y.shape)))

    def steepness(x):
        return ops.sum(grad(cost)(x) ** 2)

    members, direction = np.random.default_rng(0).normal(size=(2, 3, 4, 5))
    members[:, 1, 2] = 0
    for scalar in (cost, steepness):
        (slopes,) = run("numpy", lambda x, scalar=scalar: [vmap(grad(scalar))(x)], members)
        one = jit(scalar, device="numpy")
        rises = [float(one(x + 1e-6 * d)) - float(one(x - 1e-6 * d)) for x, d in zip(members, direction, strict=True)]
        assert_close((slopes * direction).sum((1, 2)), np.array(rises) / 2e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.top_k(x, 4), "can't take 4 values"),
        (lambda x: ops.searchsorted(x, 1), "one sorted axis"),
        (ops.cumulative_sum, "needs an axis"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(BadFormatError, match=message):
        call(np.ones((2, 3)))


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(("dtype", "power"), [("float32", 120), ("float64", 1000)])
def test_a_running_product_stays_finite_where_a_stretch_of_its_factors_would_not(label, dtype, power):
    x = np.random.default_rng(0).choice([-1, 1], (2, 300, 3)).astype(dtype)
    x[:, [3, 40, 41]], x[:, [17, 20, 280]] = 2.0**-power, 2.0**power
    x[0, 100, 0], x[0, 290, 1], x[1, 7, 2] = 0, np.inf, np.nan
    (products,) = run(label, lambda x: [ops.cumulative_prod(x, 1)], x)
    np.testing.assert_array_equal(products, np.cumprod(x, 1), strict=True)
