"""What `check_parity` takes for rounding, and its keywords."""

import numpy as np
import pytest

from tests.testing.test_functions import plant
from veles_lite import Array, BadFormatError, OpsUnit, Unit, Workflow, ops
from veles_lite import units as u
from veles_lite.sanitizer.locations import location
from veles_lite.testing import MismatchError, assert_close, check_parity

X = np.random.default_rng(0).uniform(1, 2, (16, 16)).astype(np.float32)


def spoilt(spoil):
    """Copies its input, and spoils the copy on any device but numpy."""

    class Spoilt(Unit):
        def run(self):
            x = self.input.read()
            self.output = Array(x if self.device.backend == "numpy" else np.asarray(spoil(x), x.dtype))

    return Spoilt


@pytest.mark.parametrize("peak", [65535, 1e9, 1e30])
def test_a_large_value_excuses_no_error_in_the_others(peak, cpu):
    (x := X.copy())[3, 3] = peak
    with pytest.raises(MismatchError, match="255 of 256 values are off by more than rtol"):
        check_parity(spoilt(lambda x: np.where(x > 2, x, 1.001 * x)), cpu, input=x)


CANCELLING = {
    "a sum that is all rounding": (lambda x: ops.sum(x - ops.mean(x)), X),
    "rows of unlike sizes": (lambda x: x @ x.T, (X - 1.5) * np.float32(10) ** np.arange(-8, 8, dtype="f")[:, None]),
    "a pure tone": (lambda x: ops.fft.rfft(x), np.sin(np.arange(256) * np.pi / 8).astype(np.float32)),
    "saturation": (lambda x: ops.tanh(40 * (x - 1.5)), X),
    "a Laplacian on an offset": (lambda x: 0.1 * x[2:] + 0.1 * x[:-2] - 0.2 * x[1:-1], X + np.float32(3000)),
}


@pytest.mark.parametrize("name", CANCELLING)
def test_honest_cancellation_passes(name, device):
    function, x = CANCELLING[name]
    check_parity(function, device, x=x)


def test_the_logarithm_of_rounding_errors_excuses_only_its_own_places(cpu, monkeypatch, caplog):
    class Levels(OpsUnit):
        def forward(self, input):
            levels = ops.log(abs(ops.fft.rfft(input)) + 1e-12)
            return levels + ops.sin(input[:, :1] - 1)

    tones = (
        np.sin(np.arange(256) * np.pi / 8).astype(np.float32) + np.float32([[0], [0], [0], [1], [1], [1]]) * X.ravel()
    )
    assert check_parity(Levels, cpu, input=tones) > 0.01
    assert "values of output can hardly be checked" in caplog.text
    plant(monkeypatch, "sin", "({0})")
    with pytest.raises(MismatchError):
        check_parity(Levels, cpu, input=tones)


def test_a_bias_before_a_batch_norm_passes(cpu):
    assert check_parity(lambda: u.Sequential(u.FullyConnected(5), u.BatchNorm()), cpu, input=(8, 3)) > 1
    with pytest.raises(MismatchError, match="of the largest"):
        check_parity(lambda: u.Sequential(u.FullyConnected(5), u.BatchNorm()), cpu, input=(8, 3), tolerance=1e-4)


@pytest.mark.parametrize("limits", [{"tolerance": 1e-12}, {"rtol": 1e-12}, {"rtol": 0, "atol": 1e-12}])
def test_tight_limits_fail_float32(limits):
    with pytest.raises(MismatchError, match=r"1e-12(?!.*other places)"):
        check_parity(lambda: u.Conv(4), "numpy", input=(2, 5, 5, 3), **limits)


@pytest.mark.parametrize("limits", [{"tolerance": 0.02}, {"rtol": 0.02}, {"atol": 0.03}])
def test_wide_limits_pass_what_the_defaults_fail(limits, cpu):
    make = spoilt(lambda x: 1.01 * x)
    assert 0.009 < check_parity(make, cpu, input=X, **limits) < 0.011
    with pytest.raises(MismatchError):
        check_parity(make, cpu, input=X)


def test_both_kinds_of_limit_hold_together(cpu):
    with pytest.raises(MismatchError, match="of the largest"):
        check_parity(spoilt(lambda x: 1.01 * x), cpu, input=X, rtol=0.02, tolerance=1e-3)


def test_integers_are_exact_unless_atol_says_otherwise(cpu):
    make, x = spoilt(lambda x: x + 1), np.full(5, 2**60)
    with pytest.raises(MismatchError, match="5 of 5 values differ"):
        check_parity(make, cpu, input=x, rtol=0.1, tolerance=0.1)
    check_parity(make, cpu, input=x, atol=1)


@pytest.mark.parametrize("dtype", ["uint16", "int64", "float16", "float64", "complex64", "complex128", "bool"])
def test_an_input_keeps_its_type(dtype, cpu):
    seen = []
    check_parity(spoilt(lambda x: seen.append(x.dtype) or x), cpu, input=X.astype(dtype))
    assert {*seen} == {np.dtype(dtype)}


def test_an_imaginary_part_counts(cpu):
    with pytest.raises(MismatchError):
        check_parity(spoilt(np.conj), cpu, input=(X + 1j).astype(np.complex64))
    with pytest.raises(MismatchError):
        assert_close([1 + 1j], [1 - 1j])


def test_assert_close_takes_limits_for_each_element():
    assert_close([1e6, 1.1], [1e6, 1], atol=0.2)
    with pytest.raises(MismatchError, match="in the last value"):
        assert_close([1e6, 1.1], [1e6, 1], rtol=0.01)


def empty_workflow():
    (flow := Workflow()).end_point.link_from(flow.start_point)
    return flow


@pytest.mark.parametrize(
    ("make", "keywords", "message"),
    [
        (u.Tanh, {"input": (2, 3), "tolerence": 1e-9}, "no use of 'tolerence'.* Did you mean 'tolerance'"),
        (u.Tanh, {"input": (2, 3), "mask": (2, 3)}, "no use of 'mask'"),
        (lambda x: x, {"x": (2, 3), "rtl": 0.1}, "'rtl'.* Did you mean 'rtol'"),
        (u.Tanh, {"input": (2, 3), "rtol": -1}, "rtol must be"),
        (u.Tanh, {"input": (2, 3), "firings": 0}, "firings must be"),
        (u.Tanh, {"input": (2, 3), "timeout": 0}, "timeout must be"),
        (u.Tanh(), {"input": (2, 3)}, "a function that makes one"),
        (lambda unit=u.Tanh(): unit, {"input": (2, 3)}, "the same Tanh each time"),  # noqa: B008
        (Unit, {}, "nothing to compare"),
        (empty_workflow, {}, "or calls a jit function, so there is nothing to compare"),
    ],
)
def test_what_would_be_ignored_is_refused(make, keywords, message):
    with pytest.raises(BadFormatError, match=message):
        check_parity(make, "numpy", **keywords)


@pytest.mark.parametrize(
    ("shape", "index", "words"),
    [
        ((6, 8), np.s_[:], "everywhere"),
        ((6, 8), np.s_[:, -1], "in the last column"),
        ((6, 8), np.s_[:2], "in the first 2 rows"),
        ((6, 8), np.s_[1:], "in all but the first row"),
        ((6, 8), np.s_[:, [0, -1]], "in the first and the last column"),
        ((6, 8), np.s_[:, 1::2], "in one of every 2 columns"),
        ((6, 8), np.s_[[0, 1, 4], [5, 2, 3]], "here and there"),
        ((6, 8), np.arange(48).reshape(6, 8) > 36, "in the last 11 values"),
        ((6, 8), np.pad(np.zeros((4, 6), bool), 1, constant_values=True), "on the border"),
        ((2, 5, 5, 3), np.s_[..., 2], "in the last slice of axis 3"),
        ((40,), np.s_[8:16], "in the values from 8 to 15"),
    ],
)
def test_a_location_is_put_in_words(shape, index, words):
    (marked := np.zeros(shape, bool))[index] = True
    assert location(marked) == words
