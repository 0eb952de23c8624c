"""Cases that other frameworks have shipped as bugs, on every backend. A row is a 1 × n image of one channel."""

from dataclasses import replace

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from veles_lite import Array, BadFormatError, DeviceError, Workflow
from veles_lite.units import (
    AvgPooling,
    Conv,
    Deconv,
    Depooling,
    Elu,
    FullyConnected,
    Gelu,
    LayerNorm,
    MaxAbsPooling,
    MaxPooling,
    MinPooling,
    Relu,
    Sigmoid,
    Softmax,
    SoftmaxCrossEntropy,
    Softplus,
    Tanh,
)


def row(values, dtype=np.float32):
    return np.array(values, dtype).reshape(1, 1, -1, 1)


def along_row(kind, k, s=1, p=0, d=1, **settings):
    return kind(kernel=(1, k), stride=(1, s), padding=(0, p), dilation=(1, d), **settings)


@pytest.mark.parametrize(
    ("kind", "x", "settings", "y", "offsets"),
    [
        (MaxPooling, [4, 7, 7, 2], {"k": 2}, [7, 7, 7], [1, 1, 2]),
        (MaxPooling, [-inf, -inf], {"k": 2}, [-inf], [0]),
        (MinPooling, [inf, inf], {"k": 2}, [inf], [0]),
        (MaxPooling, [3, nan], {"k": 2}, [nan], [1]),
        (MaxPooling, [nan, 3], {"k": 2}, [nan], [0]),
        (MinPooling, [3, nan], {"k": 2}, [nan], [1]),
        (MinPooling, [nan, 3], {"k": 2}, [nan], [0]),
        (MaxAbsPooling, [2, -3, 3, 1], {"k": 2}, [-3, -3, 3], [1, 1, 2]),
        (MaxPooling, [-5, -4], {"k": 2, "s": 2, "p": 1}, [-5, -4], [0, 1]),
        (MinPooling, [5, 4], {"k": 2, "s": 2, "p": 1}, [5, 4], [0, 1]),
        (MaxPooling, [2, 4, 6, 8, 9], {"k": 2, "s": 2, "p": 1, "ceil_mode": True}, [2, 6, 9], [0, 2, 4]),
        (MaxPooling, [1, 9, 3, 4, 2], {"k": 2, "d": 2}, [3, 9, 3], [2, 1, 2]),
        (AvgPooling, [2, 4, 6, 8, 9], {"k": 2, "s": 2, "ceil_mode": True}, [3, 7, 9], None),
        (AvgPooling, [3, 9], {"k": 3, "p": 1}, [4, 4], None),
        (AvgPooling, [3, 9], {"k": 3, "p": 1, "count_padding": False}, [6, 6], None),
    ],
)
def test_pooling(device, kind, x, settings, y, offsets):
    layer = along_row(kind, **settings)
    assert_allclose(layer(row(x), device), row(y), rtol=1e-6)
    if offsets:
        assert_array_equal(layer.input_offset.read(), row(offsets, np.int32), strict=True)


def test_only_the_first_maximum_gets_the_gradient(device):
    layer = along_row(MaxPooling, 2)
    layer(row([4, 7, 7, 2]), device)
    assert_array_equal(layer.backward(row([1, 10, 100])), row([0, 11, 100, 0]))


def test_the_backward_pass_trusts_the_stored_offsets(device):
    layer = along_row(MaxPooling, 2)
    layer(row([4, 7]), device)
    layer.input.write(row([9, 0]))
    assert_array_equal(layer.backward(row([1])), row([0, 1]))


@pytest.mark.parametrize("kind", [MaxPooling, AvgPooling])
@pytest.mark.parametrize("settings", [{"k": 2, "p": 2}, {"k": 2, "p": 1, "d": 3}])
def test_a_window_of_only_padding_is_refused(device, kind, settings):
    with pytest.raises(BadFormatError, match="only padding"):
        along_row(kind, **settings)(row([1, 2]), device)


def test_relu_passes_nan_on(device):
    assert_array_equal(Relu()(row([nan, -1, 2, -inf]), device), row([nan, 0, 2, 0]))


@pytest.mark.parametrize(
    ("kind", "y", "slopes"),
    [
        (Sigmoid, [0, 1], [0, 0]),
        (Tanh, [-1, 1], [0, 0]),
        (Softplus, [0, 1000], [0, 1]),
        (Elu, [-1, 1000], [0, 1]),
        (Gelu, [0, 1000], [0, 1]),
    ],
)
def test_activations_survive_large_inputs(device, kind, y, slopes):
    layer = kind()
    assert_allclose(layer(row([-1000, 1000]), device), row(y), atol=1e-6)
    assert_allclose(layer.backward(row([1, 1])), row(slopes), atol=1e-6)


def depooling(offsets, cells):
    layer = Depooling()
    layer.output_offset, layer.output_shape_source = Array(offsets), Array(row([0] * cells))
    return layer


def test_the_last_of_colliding_inputs_wins(device):
    layer = depooling(row([1, 1], np.int32), 3)
    assert_array_equal(layer(row([3, 5]), device), row([0, 5, 0]))
    assert_array_equal(layer.backward(row([2, 4, 8])), row([0, 4]))


def test_depooling_returns_each_value_to_its_place(device):
    x = np.random.default_rng(0).random((2, 5, 7, 3), np.float32) + 1
    pool = MaxPooling(2)
    pooled = pool(x, device)
    restored = Depooling(pool)(pooled, device)
    assert restored.shape == x.shape
    assert np.count_nonzero(restored) == pooled.size
    assert_array_equal(restored[restored != 0], x[restored != 0])


@pytest.mark.parametrize("change", ["write", "assign", "assign numpy"])
def test_nothing_is_left_of_an_earlier_depooling(device, change):
    layer, other = depooling(row([0, 1], np.int32), 3), row([2, 1], np.int32)
    layer(row([3, 5]), device)
    if change == "write":
        layer.output_offset.write(other)
    else:
        layer.output_offset = Array(other) if change == "assign" else other
    layer.run()
    assert_array_equal(layer.output.read(), row([0, 5, 3]))


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        (row([0, -1], np.int32), "offset -1 .at index 1. is outside"),
        (row([3, 0], np.int32), "offset 3 .at index 0. is outside"),
        (row([0, 1], np.int64), "must be int32, not int64"),
        (row([0, 1], np.float32), "must be int32, not float32"),
        (row([0], np.int32), "one offset for each value"),
    ],
)
def test_bad_offsets_are_refused(device, offsets, message):
    with pytest.raises(BadFormatError, match=message):
        depooling(offsets, 3)(row([3, 5]), device)


def test_offsets_that_turn_bad_later_are_refused(device):
    layer = depooling(row([0, 1], np.int32), 3)
    layer(row([3, 5]), device)
    layer.output_offset.write(row([0, 3], np.int32))
    with pytest.raises(BadFormatError, match="outside"):
        layer.run()


def test_a_pools_offsets_cannot_be_moved_out_of_its_windows(device):
    pool = along_row(MaxPooling, 2, 2)
    pooled = pool(row([1, 2, 3, 4]), device)
    pool.input_offset.write(row([3, 0], np.int32))
    with pytest.raises(BadFormatError, match="outside its windows"):
        Depooling(pool)(pooled, device)


def test_the_kernel_is_not_flipped(device):
    layer = along_row(Conv, 2, filters=1, bias=False)
    layer.weights.write(np.reshape([1, 10], (1, 2, 1, 1)))
    assert_array_equal(layer(row([1, 2, 3]), device), row([21, 32]))


def test_outputs_in_pure_padding_equal_the_bias(device):
    layer = Conv(3, kernel=3, stride=3, padding=4)
    y = layer(np.ones((1, 4, 2, 2), np.float32), device)
    assert y.shape == (1, 4, 3, 3)
    assert_array_equal(y[0, 0], [layer.bias.read()] * 3)


def test_deconv_with_output_padding(device):
    layer = along_row(Deconv, 3, 2, 1, filters=1, output_padding=(0, 1), bias=False)
    layer.weights.write(np.reshape([1.0, 2.0, 3.0], (1, 3, 1, 1)))
    assert_array_equal(layer(row([2]), device), row([4, 6]))


def test_softmax_of_scores_far_below_zero(device):
    assert_allclose(Softmax()(np.float32([[-1000, -1000, -2000]]), device), [[0.5, 0.5, 0]], atol=1e-7)


def test_layer_norm_of_values_far_from_zero(kernel_device):
    """Their mean lies between two floats."""
    assert_allclose(LayerNorm()(np.float32([[2**23, 2**23 + 1] * 2]), kernel_device), [[-1, 1] * 2], rtol=1e-4)


def test_cross_entropy_of_extreme_scores(device):
    loss = SoftmaxCrossEntropy()
    assert loss(np.float32([[-400, 250, 450]]), [0], device) == 850
    assert_allclose(loss.backward(), [[-1, 0, 1]], atol=1e-30)
    assert loss(np.float32([[3e8, 3e8]]), [1], device) == pytest.approx(0.693147)


@pytest.mark.parametrize("label", [-1, 3, 1.5])
def test_a_label_outside_the_classes_is_refused(device, label):
    with pytest.raises(BadFormatError, match="1 of its labels are not among its classes, 0 to 2"):
        SoftmaxCrossEntropy()(np.zeros((2, 3), np.float32), [0, label], device)


def alone(layer, shape):
    flow = Workflow()
    flow.end_point.link_from(layer.link_from(flow.start_point))
    layer.input = Array.zeros(shape)
    return flow


def test_too_many_elements_are_refused_before_allocating(device):
    with pytest.raises(BadFormatError, match=r"conv1 \(Conv\): a 128×1024×1024×16 array has 2,147,483,648 elements"):
        alone(Conv(16, 1), (128, 1024, 1024, 1)).initialize(device)
    with pytest.raises(BadFormatError, match=r"dense1 \(FullyConnected\): a 65536×32768 array"):
        alone(FullyConnected(2**15), (1, 2**16)).initialize(device)


def test_a_buffer_over_the_devices_cap_is_refused(kernel_device, monkeypatch):
    monkeypatch.setattr(kernel_device, "target", replace(kernel_device.target, largest_buffer=10_000))
    with pytest.raises(DeviceError, match=r"conv1 \(Conv\): a 1×20×20×16 array takes 25,600 bytes"):
        alone(Conv(16, 1), (1, 20, 20, 1)).initialize(kernel_device)
