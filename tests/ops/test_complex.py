import numpy as np
import pytest

from tests.backends import open_backend
from tests.ops.comparing import BACKENDS, assert_like_torch, assert_near, computed, normal
from veles_lite import Array, BadFormatError, VelesError, grad, jit, ops, units, vmap

torch = pytest.importorskip("torch")
Z, W, X = normal(3, 19, dtype=np.complex64), normal(19, dtype=np.complex64), normal(3, 1)
GROUPS = {
    "arithmetic": "z * w - x; 1 / z + w / x; -z.conj() * 2j; z**3; abs(z) * w.imag + z.real; m.angle(z)",
    "functions": "m.exp(z); m.log(z); m.sqrt(z); m.sin(z) + m.cos(w); z**w; m.where(x > 0, z, w * (z != w))",
    "hyperbolic functions": "m.sinh(z); m.cosh(z); m.tanh(z); m.tanh(z * 30); m.asinh(z); m.acosh(z); m.atanh(z)",
    "more functions": "m.tan(z); m.asin(z); m.acos(z); m.atan(z); m.log2(z) + m.log10(w); m.expm1(z); m.log1p(z)",
    "reductions": "z.sum(0) * z.mean(); z.prod(0); z.T @ z; z @ w; m.linalg.vector_norm(z); m.linalg.vecdot(z, w)",
    "assembly": "m.concatenate([z, w[None]])[1:, 1::2]; z[:, [3, 0, 3]]; m.roll(z, 1, 1); m.linalg.inv(z[:, :3])",
}


def of(space, group):
    def function(z, w, x):
        names = {"m": space, "z": z, "w": w, "x": x}
        return space.concatenate([eval(formula, names).reshape(-1) + 0j for formula in GROUPS[group].split("; ")])

    return function


@pytest.mark.parametrize("label", BACKENDS)
@pytest.mark.parametrize("group", GROUPS)
def test_values_and_gradients(label, group):
    def with_all(space):
        return lambda z, w, x: of(space, group)(z, w, x) + w.sum() * x.sum()

    assert_like_torch(label, with_all(ops), with_all(torch), Z, W, X)


@pytest.mark.parametrize("label", BACKENDS)
def test_functions_near_zero_far_out_and_on_both_sides_of_their_cuts(label):
    names = ["asin", "acos", "atan", "asinh", "acosh", "atanh", "tanh", "expm1", "sign"]
    cuts = [complex(a, b) for size in (3, -3) for zero in (0.0, -0.0) for a, b in ((size, zero), (zero, size))]
    z = np.array([*cuts, 1e-9 - 2e-9j, -1e20 + 3j, 0], np.complex64)
    results = computed(label, lambda z: [getattr(ops, name)(z) for name in names], z)
    for name, y in zip(names, results, strict=True):
        np.testing.assert_allclose(y, getattr(np, name)(z.astype(np.complex128)), 1e-5, err_msg=name)


@pytest.mark.parametrize("label", BACKENDS)
def test_complex128(label):
    z = normal(2, 9, dtype=np.complex128)
    y = computed(label, lambda z, x: ops.exp(z * 0.1j) / ops.sqrt(z + x) + np.fft.fft(np.arange(9)), z, X[:2])
    assert_near(computed(label, lambda z: ops.cumulative_sum(z, 1), z), np.cumsum(z, 1), 1e-15)
    assert y.dtype == np.complex128
    assert_near(y, np.exp(z * 0.1j) / np.sqrt(z + X[:2]) + np.fft.fft(np.arange(9)), 1e-15)


@pytest.mark.parametrize(
    ("formula", "dtype"),
    [
        ("x * 1j", np.complex64),
        ("ops.arange(3) + 1j", np.complex64),
        ("z * np.ones(19, np.complex128)", np.complex64),
        ("x.astype(ops.float64) * 1j", np.complex128),
        ("z * x.astype(ops.float64)", np.complex128),
        ("abs(z) + ops.var(z)", np.float32),
        ("ops.zeros(2, ops.complex128)", np.complex128),
        ("z.astype(ops.bool)", bool),
    ],
)
def test_types(formula, dtype):
    assert computed("numpy", lambda z, x: eval(formula, globals(), {"z": z, "x": x}), Z, X).dtype == dtype


def test_extremes():
    z = np.complex64([0, -4, complex(-4, -0.0), 3e37 + 4e37j, 3e-30j])
    roots, sizes, ones = computed("cpu", lambda z: (ops.sqrt(z), abs(z), z[1:] / z[1:]), z)
    np.testing.assert_allclose(roots, np.sqrt(z), 1e-6)
    np.testing.assert_allclose(sizes, abs(z), 1e-6)
    np.testing.assert_allclose(ones, 1, 1e-6)


@pytest.mark.parametrize("label", BACKENDS)
def test_loops_and_branches(label):
    def turn(state, row):
        state = ops.cond(row[0].real > 0, lambda: state * row, lambda: ops.conj(state) + row)
        return state, state

    def unrolled(z, w):
        states = [w]
        for row in z:
            states.append(states[-1] * row if row[0].real > 0 else states[-1].conj() + row)
        return torch.stack(states[1:])

    assert_like_torch(label, lambda z, w: ops.scan(turn, w, z)[1], unrolled, Z, W)
    doubled = computed(label, lambda w: ops.while_loop(lambda w: abs(w) < 9, lambda w: w * 2j, w), np.complex64(1))
    assert np.asarray(doubled) == 16


@pytest.mark.parametrize("label", BACKENDS)
def test_an_array_is_updated_in_place(label):
    state = Array(W)
    step = jit(lambda z: state.write(state[::-1] * z[0]), device=open_backend(label))
    for _ in range(2):
        step(Z)
    assert_near(state.read(), (W[::-1] * Z[0])[::-1] * Z[0], 1e-6)


class Spectral(units.Layer):
    """Its constants are complex, and its weights real."""

    def forward(self, x):
        mixing = self.parameter("mixing", (5, 5), init=0.1)
        spectrum = ops.fft.rfft(x) * np.exp(1j * np.arange(5)) + 0.5j
        return ops.fft.irfft(spectrum @ ops.linalg.inv(mixing + np.eye(5)))


def test_a_layer_is_trained_stored_and_exported(tmp_path):
    x = normal(9, 8)
    training = units.Training(units.Dataset((x, x)), Spectral(), units.MeanSquaredError(), epochs=2)
    training.fit()
    training.save(file := tmp_path / "model.safetensors")
    model = units.load_model(file)
    assert_near(model.predict(x[:2]), training.predict(x)[:2], 1e-6)
    model.export(tmp_path / "model.onnx")
    assert_near(units.load_model(tmp_path / "model.onnx").predict(x), training.predict(x), 1e-5)


def test_a_layer_cant_pass_them_on():
    """Its gradient would be lost."""
    spectrum = type("Spectrum", (units.Layer,), {"forward": lambda self, x: ops.fft.fft(x)})
    training = units.Training(units.Dataset((X, X)), [units.FullyConnected(1), spectrum()], units.MeanSquaredError())
    with pytest.raises(BadFormatError, match="only real numbers"):
        training.initialize()


def test_a_loss_that_a_layer_adds_is_found_through_them():
    class Penalized(units.Layer):
        def forward(self, x):
            self.add_loss("penalty", 7 * ops.sum(weight := self.parameter("weight", 1, init=1.0)))
            return x * weight

    layer, optimizer = Penalized(), units.SGD(0.1)
    total = computed("numpy", lambda x: optimizer.minimize(abs(layer(x) * 1j).sum(), layer), X)
    assert_near(total, np.abs(X).sum() + 7, 1e-6)


def test_a_lower_precision_rounds_alike_on_numpy():
    expected, actual = (
        jit(lambda z: ops.fft.fft(z @ z.T), device=one, precision="bfloat16")(Z) for one in ("numpy", "cpu")
    )
    assert_near(actual, expected, 1e-5)


def test_a_result_has_parts():
    total = computed("cpu", ops.sum, np.complex64([1, 2j]))
    assert (complex(total), total.real, total.imag, total.conj()) == (1 + 2j, 1, 2, 1 - 2j)


def test_a_nan_is_traced_to_its_line():
    with pytest.raises(VelesError, match=r"as divide\(.*j"):
        jit(lambda z: ops.fft.fft(z / (z - z)), debug_nans=True)(Z)


def test_it_is_mapped_and_printed(capsys):
    def function(z):
        ops.print("z", z[0, 0])
        return vmap(grad(lambda z: abs(z * z).sum()))(z)

    assert_near(computed("cpu", function, Z), 2 * Z.conj(), 1e-6)
    assert "j" in capsys.readouterr().out


@pytest.mark.parametrize(
    "formula",
    [
        "z < z", "ops.max(z)", "ops.argmax(z)", "ops.maximum(z, 0)", "ops.erf(z)", "ops.softmax(z)", "z // 2",
        "ops.conv(z[None], z[None].mT)", "z.astype(ops.float32)", "ops.logsumexp(z)", "Array(X).write(z[:, :1])",
        "grad(ops.sum)(z)",
    ],
)  # fmt: skip
def test_what_takes_no_complex_numbers_says_so(formula):
    with pytest.raises(BadFormatError, match="complex64"):
        computed("cpu", lambda z: eval(formula), Z)


def test_a_border_may_be_complex():
    padded = jit(lambda x: ops.pad(x, 1, constant_values=2j), device="numpy")(np.complex64([1 + 1j]))
    assert padded.read().tolist() == [2j, 1 + 1j, 2j]


@pytest.mark.parametrize("label", ["numpy", "cpu"])
def test_a_running_product(label):
    z = normal(3, 6, 2, dtype=np.complex64)
    z[1, 2] = 0
    assert_like_torch(label, lambda z: ops.cumulative_prod(z, 1), lambda z: z.cumprod(1), z)
    assert_near(ops.cumulative_prod(z[0, :, 0], include_initial=True), np.cumprod([1, *z[0, :, 0]]), 1e-6)
