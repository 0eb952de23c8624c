"""Cutting a graph, and looking inside it, by a tensor's name or by a node's name or place."""

import numpy as np
import pytest
from torch import nn

from tests.onnx.graphs import by_onnxruntime, normal
from tests.onnx.test_import import from_torch
from veles_lite import GraphError, open_device
from veles_lite import units as u
from veles_lite.models.imported import model_of
from veles_lite.testing import assert_close

NUMPY = open_device("numpy")


def trained(layers, x, y):
    training = u.Training(u.Dataset((x, y)), layers, u.SoftmaxCrossEntropy(), epochs=1)
    training.fit(NUMPY)
    return training.as_model()


def test_our_own_export_has_the_layers_of_its_source():
    layers = [u.Conv(4), u.BatchNorm(), u.Relu(), u.MaxPooling(2), u.Conv(3, 1), u.Tanh(), u.GlobalAvgPooling()]
    source = trained([*layers, u.FullyConnected(2)], x := normal(10, 6, 8, 3), np.arange(10) % 2)
    model = model_of(source.as_onnx(), NUMPY, 4)
    for place, layer in enumerate(source.layers, -len(source.layers)):
        expected = source.predict(x, layer=layer.name)
        assert_close(model.predict(x, layer=layer.name), expected, layer.name)
        assert_close(model.gradient(x, 1, layer=layer.name), source.gradient(x, 1, layer=layer.name), layer.name)
        for until in (place, layer.name):
            assert_close(model.network(until)(x, NUMPY, training=False), expected, layer.name)
    with pytest.raises(GraphError, match=r"Did you mean 'relu1'\? Its layers are conv1, norm1, relu1, pool1, conv2,"):
        model.network("relu2")


def test_a_segmenters_network_leaves_out_its_softmax():
    source = trained([u.Conv(4, padding=1), u.Relu(), u.Conv(3, 1)], x := normal(8, 4, 5, 2), np.ones((8, 4, 5), int))
    model = model_of(source.as_onnx(), NUMPY, 4)
    for until in (-1, -2):
        assert_close(model.network(until)(x, NUMPY), source.network(until)(x, NUMPY))
    assert_close(model.gradient(x, 1), source.gradient(x, 1))


def test_a_tensor_has_the_files_layout_and_a_node_has_its_channels_last(tmp_path):
    model = from_torch(tmp_path, nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 2, 1)), (1, 3, 5, 6), ())
    x = normal(8, 3, 5, 6)
    inner, last = model.predict(x, layer="/1/Relu_output_0"), model.predict(x)
    assert inner.shape == (8, 4, 5, 6)
    assert_close(model.predict(x, layer="relu1"), inner.transpose(0, 2, 3, 1))
    assert_close(model.network()(x, NUMPY), last)
    assert_close(model.network(-2)(x, NUMPY), last.transpose(0, 2, 3, 1))
    further = trained(model.network("conv2"), x, np.ones((8, 5, 6), int))
    assert_close(by_onnxruntime(further.as_onnx(), {"input": x})["output"], further.predict(x))
