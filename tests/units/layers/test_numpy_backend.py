"""The numpy backend, which the others are held to, against naive loops and PyTorch."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from benchmarks.torch_twin import Twin, from_torch, to_torch
from tests.units.layers import naive
from tests.units.layers.geometries import convolutions, poolings
from veles_lite import BadFormatError
from veles_lite.ops import convolution
from veles_lite.testing import assert_close
from veles_lite.units import (
    AvgPooling,
    Conv,
    Deconv,
    Depooling,
    Elu,
    FullyConnected,
    Gelu,
    LeakyRelu,
    MaxAbsPooling,
    MaxPooling,
    MinPooling,
    Relu,
    Sigmoid,
    Sinusoid,
    Softplus,
    Tanh,
)

EXACT = 1e-12


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


@given(convolutions())
def test_conv_matches_loops(case):
    shape, settings = case
    layer, x = Conv(**settings), normal(shape)
    y = layer(x, device="numpy")
    geometry = [settings[name] for name in ("stride", "padding", "dilation", "groups")]
    assert_close(y, naive.conv(x, layer.weights.read(), *geometry) + layer.bias.read(), tolerance=EXACT)


@given(convolutions(transposed=True))
def test_deconv_matches_loops(case):
    shape, settings = case
    layer, x = Deconv(**settings), normal(shape)
    y = layer(x, device="numpy")
    geometry = [settings[name] for name in ("stride", "padding", "dilation", "groups", "output_padding")]
    assert_close(y, naive.deconv(x, layer.weights.read(), *geometry) + layer.bias.read(), tolerance=EXACT)


@given(poolings(), st.booleans())
@pytest.mark.parametrize(
    ("kind", "rule"), [(MaxPooling, max), (MinPooling, min), (MaxAbsPooling, naive.farthest), (AvgPooling, sum)]
)
def test_pooling_matches_loops(kind, rule, case, count_padding):
    shape, settings = case
    settings |= {"count_padding": count_padding} if kind is AvgPooling else {}
    layer, x = kind(**settings), normal(shape).round()
    expected = naive.pool(x, rule, **settings)
    if expected is None:
        with pytest.raises(BadFormatError, match=r"doesn't fit|only padding"):
            layer(x, device="numpy")
        return
    assert_close(layer(x, device="numpy"), expected[0], tolerance=EXACT)
    if kind is not AvgPooling:
        assert_close(layer.input_offset.read(), expected[1])


def assert_like_torch(layers, shape):
    y = x = normal(shape)
    for layer in layers:
        y = layer(y, device="numpy")
    dx = dy = normal(y.shape, 1)
    for layer in reversed(layers):
        dx = layer.backward(dx)
    twin, inputs = Twin(layers), to_torch(x).requires_grad_()
    outputs = twin(inputs)
    outputs.backward(to_torch(dy))
    assert_close(y, from_torch(outputs), "the output", EXACT)
    assert_close(dx, from_torch(inputs.grad), "the input's gradient", EXACT)
    for label, ours, theirs in twin.gradient_pairs():
        assert_close(ours, theirs, label, EXACT)


@given(convolutions(even_padding=True))
def test_conv_matches_torch(case):
    assert_like_torch([Conv(**case[1])], case[0])


@given(convolutions(transposed=True, even_padding=True))
def test_deconv_matches_torch(case):
    assert_like_torch([Deconv(**case[1])], case[0])


@given(poolings(even_padding=True), st.booleans())
@pytest.mark.parametrize("kind", [MaxPooling, MinPooling, AvgPooling])
def test_pooling_matches_torch(kind, case, count_padding):
    shape, settings = case
    settings |= {"dilation": (1, 1), "count_padding": count_padding} if kind is AvgPooling else {}
    assume(naive.pool(np.zeros(shape), max, **settings) is not None)
    assert_like_torch([kind(**settings)], shape)


@pytest.mark.parametrize("shape", [(3, 7), (3, 4, 7), (3, 4, 5, 2)])
def test_dense_layers_match_torch(shape):
    assert_like_torch([Relu(), FullyConnected(6), Relu(), FullyConnected(2, bias=False)], shape)


@pytest.mark.parametrize(
    "layer", [LeakyRelu(), LeakyRelu(0.3), Elu(), Elu(0.4), Sigmoid(), Tanh(), Softplus(), Gelu(), Sinusoid()], ids=str
)
def test_activations_match_torch(layer):
    assert_like_torch([layer], (9, 31))


def test_depooling_matches_torch():
    assert_like_torch([pool := MaxPooling(2), Conv(3, 1), Depooling(pool)], (2, 5, 7, 3))


def test_a_batch_in_pieces_matches_torch(monkeypatch):
    monkeypatch.setattr(convolution, "_PIECE_VALUES", 2000)
    assert_like_torch([Conv(4, 3, groups=2), Deconv(2, 3)], (5, 9, 9, 2))


@pytest.mark.parametrize(("size", "stride", "kernel"), [(7, 1, 4), (7, 2, 3), (8, 2, 3), (8, 3, 1)])
def test_same_padding_puts_the_odd_cell_last(size, stride, kernel):
    layer, x = Conv(2, kernel, stride, "same", bias=False), normal((1, size, size, 1))
    y = layer(x, device="numpy")
    total = max(0, (-(-size // stride) - 1) * stride + kernel - size)
    padding = ((total // 2, total - total // 2),) * 2
    assert_close(y, naive.conv(x, layer.weights.read(), (stride,) * 2, padding, (1, 1), 1), tolerance=EXACT)
    assert Deconv(1, kernel, stride, "same")(x, device="numpy").shape == (1, size * stride, size * stride, 1)
