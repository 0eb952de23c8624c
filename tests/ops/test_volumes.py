"""Convolutions and pools in three dimensions."""

from functools import partial

import numpy as np
import pytest

from tests.ops.comparing import BACKENDS, assert_like_torch, assert_near, computed, normal
from veles_lite import BadFormatError, ops, units, vmap

torch = pytest.importorskip("torch")
F = torch.nn.functional
X = normal(2, 7, 6, 5, 4)
WINDOWS = [{"padding": 1}, {"stride": (2, 1, 3), "padding": (2, 0, 1), "dilation": (3, 2, 1), "groups": 2}]


def in_torch(function, **settings):
    def apply(x, *weights):
        laid_out = (w.permute(4, 3, 0, 1, 2) for w in weights)
        return function(x.movedim(-1, 1), *laid_out, **settings).movedim(1, -1)

    return apply


@pytest.mark.parametrize("label", BACKENDS)
@pytest.mark.parametrize("settings", WINDOWS)
def test_convolution(label, settings):
    weights = normal(3, 2, 3, 4 // settings.get("groups", 1), 6)
    assert_like_torch(label, partial(ops.conv, **settings), in_torch(F.conv3d, **settings), X, weights)


@pytest.mark.parametrize("label", BACKENDS)
@pytest.mark.parametrize("settings", [WINDOWS[0], WINDOWS[1] | {"output_padding": (1, 0, 2)}])
def test_transposed_convolution(label, settings):
    ours, theirs = partial(ops.conv_transpose, **settings), in_torch(F.conv_transpose3d, **settings)
    assert_like_torch(label, ours, theirs, X, normal(3, 2, 3, 3, 4))


@pytest.mark.parametrize("label", ["numpy", "cpu"])
@pytest.mark.parametrize(("ours", "theirs"), [(ops.conv, F.conv3d), (ops.conv_transpose, F.conv_transpose3d)])
def test_depthwise(label, ours, theirs):
    settings = {"stride": (2, 1, 1), "padding": 1, "groups": 4}
    assert_like_torch(label, partial(ours, **settings), in_torch(theirs, **settings), X, normal(3, 2, 3, 1, 4))


@pytest.mark.parametrize("label", BACKENDS)
def test_pools(label):
    window = (3, 2, 3), (2, 2, 1), (1, 0, 1)
    assert_like_torch(
        label,
        lambda x: ops.max_pool(x, *window, ceil_mode=True)[0] + ops.avg_pool(x, *window, 1, True, False),
        in_torch(lambda x: F.max_pool3d(x, *window, ceil_mode=True) + F.avg_pool3d(x, *window, True, False)),
        X,
    )


@pytest.mark.parametrize("label", BACKENDS)
def test_depooling(label):
    theirs = in_torch(lambda x: F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2, output_size=x.shape[2:]))
    assert_like_torch(label, lambda x: ops.depool(*ops.max_pool(x)), theirs, X)


def test_they_are_mapped():
    def function(x, weights):
        return ops.conv_transpose(ops.depool(*ops.max_pool(ops.conv(x, weights, padding="same"))), weights, stride=2)

    members = normal(3, 2, 4, 4, 4, 2), normal(3, 2, 3, 1, 2, 3)
    assert_near(computed("cpu", vmap(function), *members), [*map(np.asarray, map(function, *members))], 1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"stride": (1, 2)}, "one for each of the 3 axes"), ({"dilation": (4, 1, 1)}, "depth 3 doesn't fit its 7×6×5")],
)
def test_what_doesnt_fit_is_refused(settings, message):
    with pytest.raises(BadFormatError, match=message):
        ops.conv(X, normal(3, 1, 1, 4, 2), **settings)


def trained(layers, x, y):
    training = units.Training(
        units.Dataset((x, y)), units.Sequential(*layers), units.MeanSquaredError(), units.Adam(0.02)
    )
    training.fit()
    return training


def test_layers_train_and_travel(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    layers = [units.Conv(4, (2, 3, 3), padding=(1, 0, 1)), units.MaxPooling(2), units.Deconv(3, 2, (2, 1, 2))]
    layers += [units.AvgPooling((2, 1, 2)), units.GlobalMaxPooling()]
    x = normal(9, 5, 6, 4, 2)
    training = trained(layers, x, normal(9, 3))
    expected = training.predict(x)
    training.save(tmp_path / "model.safetensors")
    model = units.load_model(tmp_path / "model.safetensors")
    assert_near(model.predict(x[:5]), expected[:5], 1e-5)
    model.export(file := tmp_path / "model.onnx")
    kinds = [node.op_type for node in pytest.importorskip("onnx").load(file).graph.node]
    assert [*map(kinds.count, ("Conv", "MaxPool", "ConvTranspose", "AveragePool"))] == [1, 1, 1, 1]
    session = onnxruntime.InferenceSession(file)
    assert_near(session.run(None, {session.get_inputs()[0].name: x})[0], expected, 1e-5)
    assert_near(units.load_model(file).predict(x), expected, 1e-5)


def test_pools_that_onnx_lacks_are_exported_in_parts(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    layers = [units.Conv(4, 2, 2, "same", groups=2), units.MinPooling(2, 1), units.AvgPooling(2, ceil_mode=True)]
    layers += [units.Deconv(2, 3, 2, 1, output_padding=(1, 0, 1)), units.GlobalAvgPooling()]
    training = trained(layers, X, normal(2, 2))
    training.as_model().export(file := tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(file)
    assert_near(session.run(None, {session.get_inputs()[0].name: X[:1]})[0], training.predict(X)[:1], 1e-5)


def test_a_depooling_layer_undoes_its_pool():
    pool = units.MaxPooling(2)
    assert_near(units.Depooling(pool)(pool(X)), ops.depool(*ops.max_pool(X)), 0)
    layers = [units.Conv(2, padding=1), pool := units.MaxPooling(2), units.Depooling(pool), units.Deconv(4, padding=1)]
    training = trained(layers, X, X)
    assert_near(training.predict(X[:1]), training.predict(X)[:1], 1e-5)
