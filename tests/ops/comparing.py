"""Holding a function of `ops`, and its gradients, to PyTorch in float64."""

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import grad, jit, ops

BACKENDS = ["numpy", "cpu", "cuda", pytest.param("opencl", marks=pytest.mark.slow)]
OTHER_SHAPES = [pytest.param(one, marks=pytest.mark.slow) for one in ("opencl-gpu", "cpu-width4", "opencl-width8")]


def normal(*shape, dtype=np.float32, seed=0):
    real, imaginary = np.random.default_rng([seed, *shape]).normal(size=(2, *shape))
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real, dtype)


def computed(label, function, *arrays):
    return jit(function, device=open_backend(label))(*arrays)


def assert_near(actual, expected, tolerance):
    """As a part of the largest expected value."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def assert_like_torch(label, ours, theirs, *arrays, tolerance=2e-5):
    """PyTorch's gradient by a complex value is the conjugate of ours."""
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(x.astype(np.result_type(x, np.float64)), requires_grad=True) for x in arrays]
    expected = theirs(*tensors)
    weights = normal(*expected.shape, dtype=np.complex128 if expected.is_complex() else np.float64, seed=1)
    (expected * torch.tensor(weights)).sum().real.backward()

    def loss(*values):
        total = ops.sum((y := ours(*values)) * ops.asarray(weights, y.dtype))
        return total.real if total.dtype.kind == "c" else total, y

    slopes, y = computed(label, grad(loss, argnums=tuple(range(len(arrays))), has_aux=True), *arrays)
    assert_near(y, expected.detach().resolve_conj().numpy(), tolerance)
    for slope, tensor, x in zip(slopes, tensors, arrays, strict=True):
        assert slope.dtype == x.dtype
        assert_near(slope, tensor.grad.resolve_conj().numpy().conj(), tolerance)
