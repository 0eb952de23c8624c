"""Layers called on numpy values, and what they say about bad settings."""

import numpy as np
import pytest

from veles_lite import Array, BadFormatError, GraphError
from veles_lite.testing import MismatchError, assert_close, check_gradients
from veles_lite.units import (
    SGD,
    Adam,
    AvgPooling,
    Conv,
    Cosine,
    Deconv,
    Depooling,
    FullyConnected,
    MaxPooling,
    Relu,
)

X = np.random.default_rng(0).standard_normal((3, 6, 5, 2)).astype(np.float32)


def test_weights_outlast_a_change_of_batch_size_and_device(device):
    layer = Conv(4)
    whole = layer(X, device)
    assert_close(layer.one(X[1], "numpy"), whole[1])
    assert_close(layer(X[:2], device), whole[:2])


def test_written_weights_take_effect_at_once(device):
    layer = Conv(4, bias=False)
    before = layer(X, device)
    layer.weights.write(2 * layer.weights.read())
    assert_close(layer(X), 2 * before)


def test_gradients_are_arrays_in_the_weights_layout(device):
    layer = FullyConnected(4)
    layer(X, device)
    layer.backward(np.ones((3, 4)))
    assert isinstance(layer.weights.gradient, Array)
    assert_close(layer.weights.gradient.read(), np.outer(X.reshape(3, -1).sum(axis=0), np.ones(4)))


def test_results_are_the_callers_own(device):
    layer = Relu()
    first = layer(X, device)
    layer(-X)
    first += 0
    assert_close(first, np.maximum(X, 0))


def test_depooling_follows_its_pool_to_another_shape(device):
    pool = MaxPooling(2)
    depool = Depooling(pool)
    assert [depool(pool(x, device), device).shape for x in (X, X[:, :, :4])] == [X.shape, (3, 6, 4, 2)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Conv(0), "filters must be a whole number from 1 up, not 0"),
        (lambda: Conv(4, kernel=2.5), r"kernel must be .* not 2.5"),
        (lambda: Conv(4, stride=(1,)), r"stride must be .* not \(1,\)"),
        (lambda: Conv(4, padding="SAME"), "padding must be .* not 'SAME'"),
        (lambda: Conv(4, padding=-1), "padding must be .* not -1"),
        (lambda: Conv(4, groups=3), "4 filters can't be split into 3 groups"),
        (lambda: Conv(3, groups=3)(X, "numpy"), "2 channels .* can't be split into 3 groups"),
        (lambda: Conv(4, 7)(X, "numpy"), "a 7×7 kernel doesn't fit its 6×5 input"),
        (lambda: Conv(4, (3, 2))(X[..., 0], "numpy"), r"add an axis"),
        (lambda: Deconv(4, output_padding=1), "less than the stride"),
        (lambda: Deconv(4, padding=9)(X, "numpy"), "crops away all"),
        (lambda: Depooling(AvgPooling(2)), "a pool that stores offsets"),
        (lambda: FullyConnected(True), "outputs must be"),
        (lambda: FullyConnected(2)(X[0, 0, 0], "numpy"), r"needs \(batch, features\)"),
        (lambda: Relu()(X[:0], "numpy"), "holds no samples"),
        (lambda: Relu()([["a"]], "numpy"), "must hold numbers"),
        (lambda: Adam(-1), "rate must be a number from 0 up, not -1"),
        (lambda: Adam(Cosine("0.1")), "rate must be"),
        (lambda: Adam(betas=(0.9, 1.0)), "betas must be a number from 0 to below 1"),
        (lambda: SGD(nesterov=True), "needs a momentum"),
    ],
)
def test_bad_settings_are_quoted(make, message):
    with pytest.raises(BadFormatError, match=message):
        make()


def test_an_input_that_needs_other_weights_is_refused_and_they_stay():
    layer = Conv(4)
    before = layer(X, "numpy")
    with pytest.raises(BadFormatError, match=r"its weights array is 3×3×2×4, but .* needs 3×3×1×4"):
        layer(X[..., :1])
    assert_close(layer(X), before)


def test_backward_needs_a_call_and_a_fitting_gradient():
    layer = Relu()
    with pytest.raises(GraphError, match="call the layer on a batch before backward"):
        layer.backward(X)
    layer(X, "numpy")
    with pytest.raises(BadFormatError, match="gradient doesn't fit"):
        layer.backward(X[0])


def test_the_gradient_check_catches_a_wrong_derivative():
    class Wrong(Relu):
        def derivative(self, x, y):
            return np.where(y > 0, 1.0, 0.001)

    with pytest.raises(MismatchError, match="gradient of its input"):
        check_gradients(Wrong, input=(3, 4))
