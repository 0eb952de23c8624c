"""Kernels give numpy's results in every type."""

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import grad, jit, ops
from veles_lite.units.layers.table_members import Additive

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float32", "float64"]
LABELS = ["cpu", "cuda", *(pytest.param(label, marks=pytest.mark.slow) for label in ("cpu-width8", "cpu-width4"))]
LABELS += [pytest.param(label, marks=pytest.mark.slow) for label in ("opencl", "opencl-gpu")]
pytestmark = pytest.mark.parametrize("label", LABELS)
_STEPS = {
    "add": lambda xp, a, b: a + b,
    "subtract": lambda xp, a, b: a - b,
    "less": lambda xp, a, b: a < b,
    "maximum": lambda xp, a, b: xp.maximum(a, b),
    "where": lambda xp, a, b: xp.where(a == b, b, xp.flip(a, -1)),
    "min": lambda xp, a, b: xp.min(a - b, -1, keepdims=True),
}


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def drawn(dtype, shape, seed=0):
    """Integers are of all sizes, with the type's ends and small ones among them."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "fb":
        return random.standard_normal(shape).astype(dtype) if dtype.kind == "f" else random.random(shape) < 0.5
    bounds = np.iinfo(dtype)
    values = random.integers(bounds.min, bounds.max, shape, dtype, endpoint=True)
    special = np.array([bounds.min, bounds.max, 0, 1, 2, 7, max(-1, bounds.min)], dtype)
    choices = [values, values >> random.integers(bounds.bits, size=shape).astype(dtype), random.choice(special, shape)]
    return np.choose(random.integers(3, size=shape), choices)


def check(label, function, *arguments, expected=None):
    """`function` takes numpy or `ops` first, and gives a dict."""
    actual = jit(lambda *given: function(ops, *given), device=open_backend(label))(*arguments)
    for name, wanted in (expected or function(np, *arguments)).items():
        got, wanted = np.asarray(actual[name]), np.asarray(wanted)
        assert got.dtype == wanted.dtype, name
        if wanted.dtype.kind == "f":
            tolerance = 16 * np.finfo(wanted.dtype).eps
            np.testing.assert_allclose(got, wanted, tolerance, tolerance * np.nanmedian(abs(wanted)), err_msg=name)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=name)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_wraps(label, dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max

    def function(xp, a, b):
        return {
            "ring": (a + b) * a - b,
            "overflow": (a + 1 > a) ^ (a * b < a),
            "signs": xp.abs(a) + -b * xp.sign(a),
            "quotient": a // b,
            "remainder": a % b,
            "bits": (a & b) | (~a ^ b),
            "choices": xp.where(a <= b, xp.maximum(a, 5), xp.minimum(b, most - 1)),
            "literals": xp.where(a == least, most, b ^ most),
        }

    check(label, function, drawn(dtype, (301,)), drawn(dtype, (301,), 1))


@pytest.mark.parametrize("given", ["bool", "int8", "uint16", "int32", "uint32", "int64", "uint64", *FLOATS])
def test_casts(label, given):
    x = drawn(given, (3, 37))
    x = np.abs(x * 30) if given in FLOATS else x
    check(label, lambda xp, x: {name: xp.astype(x, name) for name in ("bool", *INTEGERS, *FLOATS)}, x)


def test_functions_of_doubles(label):
    def function(xp, x, y):
        size = xp.abs(x) + 0.1
        results = {name: getattr(xp, name)(x) for name in ("exp", "expm1", "sin", "cos", "tanh", "floor", "round")}
        results |= {name: getattr(xp, name)(size) for name in ("log", "log1p", "sqrt")}
        return results | {"power": size**y, "remainder": x % y, "literal": x * 0.1 + 1e-300, "sign": xp.sign(y)}

    x, y = 5 * drawn("float64", (203,)), drawn("float64", (203,), 1)
    x[::17], x[5::23], x[7::29], y[::5] = np.nan, np.inf, 1e200, 0  # they must not spoil the other lanes
    check(label, function, x, y)


def test_types_mix_in_one_kernel(label):
    def function(xp, x, d, n, small):
        wide = xp.where(x > 0, d, xp.astype(n, "float64")).T
        counted = xp.where(d < 0, small, 7) + xp.astype(n < 0, "uint16")
        return {"wide": wide, "narrow": xp.where(n > 0, xp.tanh(x), xp.astype(d, "float32")), "counted": counted}

    check(label, function, *(drawn(name, (5, 43), 3) for name in ("float32", "float64", "int64", "uint16")))


@pytest.mark.parametrize("dtype", ["int16", "uint32", "int64", "uint64", "float64"])
def test_reductions(label, dtype):
    def function(xp, x, long):
        terms = xp.abs(x) if dtype == "float64" else x
        results = {"columns": xp.sum(terms, 0), "rows": xp.sum(terms, 1), "largest": xp.max(x, 1)}
        return results | {"product": xp.prod(x[:3], 0), "least": xp.min(long), "long": xp.sum(xp.abs(long))}

    check(label, function, drawn(dtype, (21, 75)), drawn(dtype, (20001,)))


@pytest.mark.parametrize("dtype", ["bool", "uint16", "int64", "float64"])
def test_moves(label, dtype):
    def function(xp, x, rows, places):
        stencil = xp.pad(x, 1)[2:, :-2] == xp.roll(x, 3, 1)
        results = {"stencil": xp.where(stencil, x, xp.flip(x, 1)), "stack": xp.stack([x[:, ::2], x[:, 1::2]], -1)}
        return results | {"rows": x[rows], "entries": xp.take_along_axis(x, places, 1)}

    check(label, function, drawn(dtype, (7, 38)), np.array([6, 0, -1, 2]), drawn("uint8", (7, 5)) % 38)


@pytest.mark.parametrize("dtype", ["uint16", "int64", "float64"])
def test_scatters_and_loops(label, dtype):
    def function(xp, x, rows):
        _, running = xp.scan(lambda total, row: (total + row, total + row), x[0], x[1:])
        return {"added": xp.scatter_add(x[:3], rows[:, None], x, axis=0), "running": running}

    x, rows = abs(drawn(dtype, (9, 21))), np.arange(9) % 3
    added = x[:3] + np.sum(x.reshape(3, 3, -1), 0, dtype)
    check(label, function, x, rows, expected={"added": added, "running": np.cumsum(x, 0, dtype)[1:]})


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint64", "float64"])
def test_matrix_products(label, dtype):
    def function(xp, a, b, scale):
        return {"plain": a @ b, "epilogue": xp.astype(xp.maximum(b.T @ a.T, 1), "float32") * scale}

    check(label, function, abs(drawn(dtype, (19, 44))), abs(drawn(dtype, (44, 35), 1)), drawn("float32", (19,)))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 8))])
def test_random_formulas_over_all_types(label, seed):
    """They take only operations that round nothing, or once, so all bits must agree."""
    random, types = np.random.default_rng(seed), ["bool", *INTEGERS, *FLOATS]
    arrays = [drawn(name, [(3, 37), (37,), (3, 1)][random.integers(3)], seed) for name in types]
    steps = [(random.choice([*_STEPS]), *random.integers(len(types) + place, size=2)) for place in range(40)]

    def function(xp, *given):
        values = [*given]
        for name, first, second in steps:
            a, b = values[first], values[second]
            floats = [x.dtype for x in (a, b) if x.dtype.kind == "f"]
            common = np.result_type(*(floats or [a.dtype, b.dtype]))
            if common.kind == "b" or (common.kind == "f" and not floats):
                a, b, common = xp.astype(a, "int16"), xp.astype(b, "uint8"), np.dtype("int16")
            values.append(_STEPS[name](xp, *((a, b) if xp is ops else (a.astype(common), b.astype(common)))))
        return {f"{place}: {step}": y for place, (step, y) in enumerate(zip(steps, values[len(given) :], strict=True))}

    actual = jit(lambda *given: function(ops, *given), device=open_backend(label))(*arrays)
    for name, wanted in function(np, *arrays).items():
        np.testing.assert_array_equal(actual[name].read(), wanted, name, strict=True)


def test_a_gathered_pair_of_doubles_at_the_end_of_a_vector(label):
    """clang 22 gave both the first one's value."""
    layer, random = Additive((0, 3), (1,), (3,), 2, 3), np.random.default_rng(0)
    arguments = random.normal(size=(5, 4)), np.linspace(-2, 2, 4) + np.zeros((2, 4)), random.normal(size=(5, 12))
    slope = grad(lambda x, knots, factors: ops.sum(layer.terms(x, knots)[0] * factors))
    found, expected = (jit(slope, device=device)(*arguments) for device in (open_backend(label), "numpy"))
    assert np.allclose(found, expected, rtol=1e-10, atol=0)
