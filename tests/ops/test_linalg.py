import math

import numpy as np
import pytest

from tests.ops.comparing import BACKENDS, OTHER_SHAPES, assert_like_torch, assert_near, computed, normal
from veles_lite import BadFormatError, grad, ops, vmap
from veles_lite.ops import linalg
from veles_lite.sequences import Sequences

torch = pytest.importorskip("torch")
SHAPES = [(19, 3, 3), (2, 70, 70)]


def regular(*shape, dtype=np.float32):
    """Well conditioned, and with small entries on the diagonal, so that it needs pivoting."""
    x = normal(*shape, dtype=np.float64) / math.sqrt(9 * shape[-1])
    return (x + np.roll(np.eye(shape[-1]), 1, 0)).astype(dtype)


def definite(*shape, dtype=np.float32):
    return (x := regular(*shape, dtype=dtype)) @ x.swapaxes(-1, -2)


@pytest.mark.parametrize("label", BACKENDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_solve(label, shape):
    assert_like_torch(label, linalg.solve, torch.linalg.solve, regular(*shape), normal(shape[-1], 2))


@pytest.mark.parametrize("label", BACKENDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_cholesky(label, shape):
    assert_like_torch(label, linalg.cholesky, torch.linalg.cholesky, definite(*shape))


@pytest.mark.parametrize("label", BACKENDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_determinants(label, shape):
    def both(space):
        return lambda x: space.det(x) + space.slogdet(x).sign * space.slogdet(x).logabsdet

    assert_like_torch(label, both(linalg), both(torch.linalg), regular(*shape))


@pytest.mark.parametrize("label", ["cpu", *OTHER_SHAPES])
@pytest.mark.parametrize("order", [5, 33])
def test_in_float64(label, order):
    x = definite(3, order, order, dtype=np.float64)
    inverse, root, size = computed(label, lambda x: (linalg.inv(x[:, ::-1]), linalg.cholesky(x), linalg.det(x)), x)
    assert_near(inverse, np.linalg.inv(x[:, ::-1]), 1e-13)
    assert_near(root, np.linalg.cholesky(x), 1e-13)
    assert_near(size, np.linalg.det(x), 1e-13)


@pytest.mark.parametrize("label", ["numpy", "cpu"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_bad_matrix_spoils_only_its_own_result(label, shape):
    x = definite(*shape)
    x[0, :, 1] = x[0, 1] = 0
    results = computed(label, lambda x: (linalg.solve(x, x[0, :, :2]), linalg.cholesky(x), linalg.det(x)), x)
    solution, root, size = map(np.asarray, results)
    assert not np.isfinite(solution[0]).all()
    assert np.isnan(root[0]).any()
    assert size[0] == 0
    assert_near(solution[1:], np.linalg.solve(x[1:], x[:1, :, :2]), 1e-5)
    assert_near(root[1:], np.linalg.cholesky(x[1:]), 1e-5)


@pytest.mark.parametrize(
    "formula",
    [
        *(f"vector_norm(x, ord={order})" for order in (0.5, 1, 2, 3, -1, "math.inf", "-math.inf")),
        *(f"matrix_norm(x, ord={order})" for order in ("'fro'", 1, -1, "math.inf", "-math.inf")),
        *(f"matrix_power(x, {n})" for n in (1, 5, -2)),
        "diagonal(x[:, :2], offset=1)",
        "diagonal(x, offset=-2)",
        "cross(x, x[:1] ** 2)",
        "solve(x[0], x[:2, :, :2] ** 2)",
        "solve(x, x[0, 0] ** 2)",
    ],
)
def test_a_formula(formula):
    def of(space):
        return lambda x: eval(f"space.{formula}", {"space": space, "x": x, "math": math})

    assert_like_torch("numpy", of(linalg), of(torch.linalg), regular(4, 3, 3))


@pytest.mark.parametrize("label", ["numpy", "cpu"])
def test_complex_matrices(label):
    def of(space):
        def function(z):
            signs, sizes = space.slogdet(z)
            root = space.cholesky(z @ z.conj().mT, upper=True)
            return root * (space.det(z) + signs * sizes)[:, None, None] + space.solve(z, z[0] ** 2)

        return function

    assert_like_torch(label, of(linalg), of(torch.linalg), regular(2, 4, 4) + normal(2, 4, 4, dtype=np.complex64) / 9)


def test_what_has_no_slope():
    x = np.float32([[1, 0], [3, 4]])
    assert [float(linalg.trace(x, offset=offset)) for offset in (0, -1, 2)] == [5, 3, 0]
    assert np.asarray(linalg.outer(x[0], x[1])).tolist() == [[3, 4], [0, 0]]
    assert np.asarray(linalg.vector_norm(x, axis=1, ord=0, keepdims=True)).tolist() == [[1], [2]]
    assert np.asarray(linalg.matrix_power(x, 0)).tolist() == [[1, 0], [0, 1]]
    assert not np.asarray(computed("numpy", grad(linalg.vector_norm), 0 * x)).any()


def test_second_derivatives_under_vmap():
    def bent(space, slope):
        def size(x):
            return space.slogdet(x).logabsdet + space.cholesky(x @ x.mT).sum()

        return lambda x: (slope(size)(x) ** 2).sum()

    x = regular(3, 4, 4)
    expected = torch.func.vmap(torch.func.grad(bent(torch.linalg, torch.func.grad)))(torch.tensor(x).double())
    assert_near(computed("numpy", vmap(grad(bent(linalg, grad))), x), expected, 1e-4)


def test_the_padding_of_sequences_adds_nothing_to_a_gradient():
    @grad
    def slope(scale, x):
        x = scale * x.reshape(*x.shape[:-1], 2, 2)
        return ops.sum(linalg.inv(x) + linalg.cholesky(x)) + ops.sum(linalg.slogdet(x).logabsdet + linalg.det(x))

    samples = [definite(length, 2, 2).reshape(-1, 4) for length in (1, 3)]
    expected = computed("numpy", slope, 2.0, np.concatenate(samples))
    assert_near(computed("numpy", slope, 2.0, Sequences(samples)), expected, 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.inv(normal(2, 3)), "inv needs square matrices"),
        (lambda: linalg.solve(normal(2, 2), normal(3)), "sides don't fit"),
        (lambda: linalg.matrix_norm(normal(2, 2), ord=2), "no singular values"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(BadFormatError, match=message):
        call()


def cofactors(x):
    def minor(row, column):
        return np.linalg.det(np.delete(np.delete(x, row, 0), column, 1))

    return np.array([[(-1) ** (i + j) * minor(i, j) for j in range(len(x))] for i in range(len(x))])


@pytest.mark.parametrize("label", ["numpy", "cpu"])
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_the_gradient_of_a_singular_determinant(label, dtype):
    rows = np.arange(1.0, 10).reshape(3, 3)
    rounded = normal(3, 2, dtype=dtype) @ normal(2, 3, dtype=dtype)
    lack_one = [rows, rows * [[1e4], [1], [1e-3]], rows * [1, 0, 1], np.diag([2, 0, 3]), np.eye(3, k=1), rounded]
    lack_more = [np.ones((3, 3)), np.zeros((3, 3)), np.outer([0.1, 0.7, 0.3], [0.9, 0.2, 0.6])]
    x = np.array([*lack_one, *lack_more, np.diag([1e5, 1, 1e-5]), np.full((3, 3), np.nan)], dtype)
    slopes = computed(label, grad(lambda x: ops.real(ops.linalg.det(x)).sum()), x).read()
    for slope, matrix in zip(slopes, x[: len(lack_one)].astype(complex), strict=False):
        assert_near(slope, cofactors(matrix), 100 * np.finfo(dtype).eps)
    assert np.abs(slopes[len(lack_one) : -2]).max() < 1e-6
    np.testing.assert_allclose(slopes[-2], np.diag([1e-5, 1, 1e5]), rtol=1e-6)
    assert np.isnan(slopes[-1]).all()


def test_the_second_derivative_of_a_singular_determinant():
    mixed = grad(lambda x: grad(ops.linalg.det)(x)[0, 0])
    assert_near(computed("numpy", mixed, np.array([[1.0, 2], [2, 4]])), [[0, 0], [0, 1]], 1e-14)
    assert computed("numpy", grad(ops.linalg.det), np.zeros((1, 1))).item() == pytest.approx(1)
