"""Prediction pads a batch only where no layer can tell."""

import numpy as np
import pytest

from veles_lite import ops
from veles_lite import units as u
from veles_lite.data.signature import Signature
from veles_lite.devices.device import NumpyDevice
from veles_lite.errors import BadFormatError
from veles_lite.serving.served import Served
from veles_lite.testing import assert_close
from veles_lite.units.networks.building import build_network

X = np.random.default_rng(0).standard_normal((11, 3), np.float32)


class Applied(u.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class CenteredLoss(u.MeanSquaredError):
    def predict(self, output):
        return output - 1e-6 * ops.mean(output, 0)


def model_of(*layers, loss=u.MeanSquaredError):
    return u.Model(build_network(layers), loss(), Signature(X.shape[1:]), NumpyDevice(), 8)


def compiled_sizes(model):
    return sorted(len(program.recorded.inputs[0].value) for program in model.predictor.function.programs)


@pytest.mark.parametrize("function", [lambda x: x - x.mean(0), lambda x: x / len(x), lambda x: x[::-1]])
def test_a_layer_that_looks_across_the_batch_gets_its_true_size(function):
    model = model_of(Applied(function))
    assert_close(model.predict(X[:5]), function(X[:5]))
    assert_close(model.predict(X), np.concatenate([function(X[:8]), function(X[8:])]))
    assert compiled_sizes(model) == [3, 5, 8]


def test_the_padding_of_a_batch_gives_no_index_that_is_out_of_range():
    model = model_of(Applied(lambda x: 1.0 * ops.asarray([7, 8])[x.astype(ops.int32) - 10]))
    x = 10 + (X[:5] > 0).astype(np.float32)
    assert_close(model.predict(x), x - 3)
    with pytest.raises(BadFormatError, match=r"applied1.*a computed index is out of range"):
        model.predict(x + 1)


def test_independent_rows_share_a_program_until_a_setting_makes_them_dependent():
    model = model_of(layer := Applied(lambda x: 2 * x))
    for count in (5, 6, 7, 11):
        assert_close(model.predict(X[:count]), 2 * X[:count])
    assert compiled_sizes(model) == [8]
    layer.function = lambda x: x - x.mean(0)
    assert_close(model.predict(X[:5]), X[:5] - X[:5].mean(0))


@pytest.mark.parametrize(("function", "sizes"), [(lambda x: 2 * x, [512]), (lambda x: x - x.mean(0), [8])])
def test_many_samples_go_in_larger_batches_if_they_are_independent(function, sizes):
    model, x = model_of(Applied(function)), np.resize(X, (1000, 3))
    assert_close(model.predict(x), np.concatenate([*map(function, np.split(x, 125))]))
    assert compiled_sizes(model) == sizes


def test_a_batch_size_that_was_asked_for_is_kept(tmp_path):
    training = u.Training(u.Dataset((X, X)), [u.FullyConnected(3)], u.Huber())
    training.initialize("numpy")
    training.save(tmp_path / "model.safetensors")
    model = u.load_model(tmp_path / "model.safetensors", "numpy", batch_size=4)
    model.predict(np.resize(X, (100, 3)))
    assert compiled_sizes(model) == [4]


def test_a_memory_is_not_carried_from_one_prediction_to_the_next():
    model = model_of(u.Reshape((3, 1)), u.LSTM(2, carry=True))
    assert np.array_equal(model.predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("function", "loss", "shares"),
    [
        (lambda x: 2 * x, u.SoftmaxCrossEntropy, True),
        (lambda x: x - 1e-6 * x.mean(0), u.MeanSquaredError, False),
        (lambda x: 2 * x, CenteredLoss, False),
    ],
)
def test_requests_share_a_batch_only_if_rows_are_independent(function, loss, shares):
    served = Served("model", model_of(Applied(function), loss=loss))
    served.warm_up()
    assert (served.from_arrays(X[:2]).kind is not None) == shares
