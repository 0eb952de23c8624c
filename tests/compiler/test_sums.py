"""Long sums and products keep their accuracy, whatever their shapes."""

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import grad, jit, ops

LABELS = ["cpu", *(pytest.param(label, marks=pytest.mark.slow) for label in ("cpu-width4", "opencl-gpu"))]
EPSILON = np.finfo(np.float32).eps


def error(actual, exact):
    return np.abs(np.asarray(actual) / exact - 1).max()


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2**22 + 5,), None), ((70, 30_001), 1), ((3001, 1100), 0), ((400_003, 3), 0), ((90, 7, 3000), (0, 2))],
)
def test_a_sum_of_equal_terms_is_nearly_exact(label, shape, axis):
    """Their roundings all go one way."""
    x = np.full(shape, 0.1, np.float32)
    total = jit(lambda x: ops.sum(x, axis), device=open_backend(label))(x)
    assert error(total, x.sum(axis, float)) <= 2 * EPSILON


@pytest.mark.parametrize("label", LABELS)
def test_a_long_sum_passes_on_what_is_not_finite(label):
    x = np.ones((4, 5000), np.float32)
    x[0, 7], x[1, 4000], x[2, [5, 3000]] = np.inf, np.nan, (np.inf, -np.inf)
    totals = jit(lambda x: ops.sum(x, 1), device=open_backend(label))(x)
    np.testing.assert_array_equal(totals, [np.inf, np.nan, np.nan, 5000])


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(
    ("left", "right"),
    [((2**21,), (2**21,)), ((5, 100_003), (100_003,)), ((9, 200_001), (200_001, 20)), ((2, 3, 70_000), (2, 70_000, 5))],
)
def test_a_long_product_is_within_a_few_roundings(label, left, right):
    rng = np.random.default_rng(0)
    a, b = rng.random(left, np.float32), rng.random(right, np.float32)
    product = jit(ops.matmul, device=open_backend(label))(a, b)
    assert error(product, a.astype(float) @ b.astype(float)) <= 4 * EPSILON


@pytest.mark.parametrize("rows", [3, 40])
def test_a_product_on_a_cpu_sums_its_slices_apart(rows):
    rng = np.random.default_rng(0)
    a, b = rng.random((rows, 32_000), np.float32), rng.random((32_000, 70), np.float32)
    assert error(jit(ops.matmul, device="cpu")(a, b), a.astype(float) @ b.astype(float)) <= 4 * EPSILON


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("function", [ops.softmax, ops.log_softmax, ops.layer_norm])
def test_a_long_row_is_normalized_within_a_few_roundings(label, function):
    """Rows that repeat themselves round one way."""
    x, dy = (np.resize(np.float32(period), (2, 1_000_003)) for period in ([3.1, 2.3, 0.7], [0.9, 0.2, 1.7, 1.1, 0.3]))

    def both(x, dy):
        return function(x), grad(lambda x: ops.sum(function(x) * dy))(x)

    exact = jit(both, device="numpy")(x.astype(float), dy.astype(float))
    for ours, theirs in zip(jit(both, device=open_backend(label))(x, dy), exact, strict=True):
        assert np.abs(ours - theirs).max() <= 8 * EPSILON * np.abs(theirs).max()


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(("left", "right"), [((700, 37), (700,)), ((2, 300, 21), (2, 300, 1))])
def test_a_transposed_matrix_times_a_vector(label, left, right):
    rng = np.random.default_rng(0)
    a, b = rng.random(left, np.float32), rng.random(right, np.float32)
    product = jit(lambda a, b: a.mT @ b, device=open_backend(label))(a, b)
    assert error(product, a.astype(float).mT @ b.astype(float)) <= 4 * EPSILON


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(("shape", "kind"), [((20, 2, 37, 2), "sum"), ((9, 3, 19, 4, 3), "max")])
def test_the_bins_of_an_image_are_written_out(label, shape, kind):
    x = np.random.default_rng(0).integers(2**16, size=shape, dtype=np.uint16)
    binned = jit(lambda x: getattr(x, kind)((1, 3)), device=open_backend(label))
    np.testing.assert_array_equal(binned(x), getattr(x, kind)((1, 3)), strict=True)
    (program,) = binned.programs
    assert [launch.name for launch in program.executable.programs([0])[0].launches] == ["map_lines"]


@pytest.mark.parametrize("label", LABELS)
def test_pairwise_distances_read_each_coordinate_from_a_row_of_its_own(label):
    a, b = (np.random.default_rng(rows).integers(-9, 9, (rows, 3)).astype(np.float32) for rows in (170, 203))
    squares = jit(lambda a, b: ((a[:, None] - b) ** 2).sum(-1), device=open_backend(label))
    np.testing.assert_array_equal(squares(a, b), ((a[:, None] - b) ** 2).sum(-1))
    (program,) = squares.programs
    last = program.executable.programs([0])[0].launches[-1]
    assert sorted(array.size for array in last.reads) == [203, 203, 203, a.size]
