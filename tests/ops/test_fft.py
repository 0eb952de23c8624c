import numpy as np
import pytest

from tests.ops.comparing import BACKENDS, OTHER_SHAPES, assert_like_torch, assert_near, computed, normal
from veles_lite import BadFormatError, ops, vmap

torch = pytest.importorskip("torch")


def of(space, formula):
    return lambda x: eval(f"fft.{formula}", {"fft": space.fft, "x": x})


@pytest.mark.parametrize("label", [*BACKENDS[:3], *OTHER_SHAPES])
@pytest.mark.parametrize(
    ("formula", "shape", "dtype"),
    [
        ("fft(x)", (19, 120), np.complex64),
        ("ifft(x)", (2048,), np.complex64),
        ("fft(x, axis=1)", (2, 77, 19), np.complex128),
        ("fft(x)", (3, 101), np.float32),
        ("rfft2(x)", (12, 36), np.float32),
        ("irfft(x)", (21, 17), np.complex128),
        ("rfft(x)", (1000,), np.float64),
    ],
)
def test_it_is_as_accurate_as_its_type(label, formula, shape, dtype):
    x = normal(*shape, dtype=dtype)
    y = computed(label, of(ops, formula), x)
    assert y.dtype == of(np, formula)(x).dtype
    assert_near(y, of(np, formula)(x.astype(np.result_type(dtype, np.float64))), 6 * np.finfo(dtype).eps)


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_each_length_and_its_gradient(name, norm):
    x = normal(3, 6, dtype=np.float64 if name in ("rfft", "ihfft") else np.complex128)
    for length in (None, 1, 2, 3, 4, 9, 37, 74):
        for axis in (0, -1):
            formula = f"{name}(x, {length}, {axis}, {norm!r})"
            assert_like_torch("numpy", of(ops, formula), of(torch, formula), x, tolerance=1e-13)


@pytest.mark.parametrize(
    "formula",
    [
        "fftn(x)",
        "ifftn(x, (2, 7))",
        "rfftn(x, (3, -1), (2, 0))",
        "irfftn(x)",
        "irfft2(x, (4, 5))",
        "fftshift(x)",
        "ifftshift(x, 2)",
    ],
)
def test_several_axes(formula):
    assert_like_torch("numpy", of(ops, formula), of(torch, formula), normal(3, 4, 5))


@pytest.mark.parametrize("label", BACKENDS[1:])
def test_a_filter_and_its_gradients(label):
    def filtered(space):
        return lambda x, taps: space.fft.irfft(space.fft.rfft(x) * space.fft.rfft(taps, 16))

    assert_like_torch(label, filtered(ops), filtered(torch), normal(9, 16), normal(3))


def test_frequencies():
    assert_near(ops.fft.fftfreq(7, 0.5), np.fft.fftfreq(7, 0.5), 1e-7)
    assert_near(ops.fft.rfftfreq(8, dtype=np.float64), np.fft.rfftfreq(8), 0)


def test_it_is_mapped():
    x = normal(4, 5, 6)
    assert_near(computed("cpu", vmap(ops.fft.rfft2, 1), x), np.fft.rfft2(x.swapaxes(0, 1)), 1e-6)


@pytest.mark.parametrize(
    ("formula", "message"),
    [("fft(x, 0)", "length must be"), ("fft(x, norm='x')", "norm must be"), ("rfft(x * 1j)", "doesn't take complex")],
)
def test_bad_input_is_refused(formula, message):
    with pytest.raises(BadFormatError, match=message):
        of(ops, formula)(ops.asarray(normal(4)))
