import numpy as np
import pytest

from veles_lite import Array, grad, jit, ops
from veles_lite.errors import DivergenceError
from veles_lite.units import SGD

X = np.float32([1, 4, 9])


def test_a_bad_call_is_named_and_undone(device):
    position, optimizer = Array(X), SGD(1.0, 0.5)

    @jit(device=device, debug_nans=True)
    def step(shift):
        return optimizer.minimize(ops.sum(ops.sqrt(position - shift)), position)

    assert float(step(0.0)) == 6
    before = position.read()
    with pytest.raises(DivergenceError, match=r"(?s)^step: .*sqrt\(-1.5\).*line \d+\n    return optimizer.minimize"):
        step(2.0)
    assert position.read().tolist() == before.tolist()
    assert np.isfinite(float(step(0.0)))


def test_masks_and_unselected_values_pass(device):
    masked = jit(lambda x: ops.where(x > 2, ops.log(x - 3), -ops.inf), device=device, debug_nans=True)
    assert np.asarray(masked(X))[:2].tolist() == [-np.inf, 0]
    with pytest.raises(DivergenceError, match=r"log\(0\)"):
        masked(X - 1)


def test_an_argument_is_named(device):
    with pytest.raises(DivergenceError, match="Array 1 of its arguments holds NaN"):
        jit(lambda x, y: x @ y, device=device, debug_nans=True)(X, X * np.nan)


def test_the_function_that_was_called_is_named_in_a_second_derivative():
    second = grad(lambda x: ops.sum(grad(lambda x: ops.std(x))(x) ** 2))
    with pytest.raises(DivergenceError, match="gradient of std made"):
        jit(second, device="numpy", debug_nans=True)(np.ones(3, np.float32))
