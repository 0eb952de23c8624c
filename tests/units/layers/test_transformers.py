"""Attention layers, positions and the transformer block."""

import numpy as np
import pytest
import torch

from tests.onnx.test_export import check, model_with
from veles_lite import BadFormatError
from veles_lite import units as u
from veles_lite.flow.kernel_unit import launches_of
from veles_lite.testing import assert_close
from veles_lite.units.layers.embedding import PairEmbedding
from veles_lite.units.layers.normalization import L2Norm
from veles_lite.units.layers.tokens import Unembedding

RANDOM = np.random.default_rng(0)
X, CONTEXT = RANDOM.standard_normal((3, 7, 8)), RANDOM.standard_normal((3, 4, 5))


def stirred(layer, x):
    """No bias is zero, and no factor one."""
    layer(x, "numpy")
    for tensor in layer.parameters():
        tensor.write(tensor.read() + np.random.default_rng(tensor.size).normal(0, 0.2, tensor.shape))
    return layer


def like(layer, names):
    return {theirs: torch.tensor(layer.state()[ours].read().T) for theirs, ours in names.items()}


def attention_state(layer, prefix=""):
    own = like(
        layer, {"q": "query_weights", "k": "key_weights", "v": "value_weights", "a": "query_bias", "c": "value_bias"}
    )
    state = like(layer, {"out_proj.weight": "output_weights", "out_proj.bias": "output_bias"})
    state["in_proj_bias"] = torch.cat([own["a"], torch.ones(8), own["c"]])  # the keys' bias changes nothing
    if own["k"].shape == own["q"].shape:
        state["in_proj_weight"] = torch.cat([own[name] for name in "qkv"])
    else:
        state |= {f"{name}_proj_weight": own[name] for name in "qkv"}
    return {prefix + name: values for name, values in state.items()}


@pytest.mark.parametrize(("norm", "activation", "causal"), [("pre", "gelu", True), ("post", "relu", False)])
def test_a_block_against_pytorch(norm, activation, causal):
    block = stirred(u.TransformerBlock(2, 11, norm=norm, activation=activation, causal=causal), X)
    twin = torch.nn.TransformerEncoderLayer(8, 2, 11, 0, activation, batch_first=True, norm_first=norm == "pre")
    parts = {"linear1": "up", "linear2": "down", "norm1": "attention_norm", "norm2": "dense_norm"}
    names = {f"{a}.{c}": f"{b}_{d}" for a, b in parts.items() for c, d in [("weight", "weights"), ("bias", "bias")]}
    twin.double().load_state_dict(like(block, names) | attention_state(block, "self_attn."))
    x = torch.tensor(X, requires_grad=True)
    expected = twin(x, torch.ones(7, 7, dtype=bool).triu(1) if causal else None)
    expected.backward(x.detach())
    assert_close(block(X, "numpy"), expected.detach().numpy())
    assert_close(block.backward(X), x.grad.numpy())
    assert_close(block.query_weights.gradient.read(), twin.self_attn.in_proj_weight.grad[:8].T.numpy())


def test_cross_attention_against_pytorch():
    layer = stirred(u.CrossAttention(4), inputs := {"x": X, "context": CONTEXT})
    twin = torch.nn.MultiheadAttention(8, 4, kdim=5, vdim=5, batch_first=True).double()
    twin.load_state_dict(attention_state(layer))
    assert_close(layer(inputs, "numpy"), twin(*map(torch.tensor, (X, CONTEXT, CONTEXT)))[0].detach().numpy())


def test_sinusoidal_positions():
    added = u.SinusoidalPositions(100)(np.zeros((1, 3, 4)), "numpy")[0]
    assert_close(added, [[np.sin(t), np.cos(t), np.sin(t / 10), np.cos(t / 10)] for t in range(3)])


def test_rotary_products_depend_only_on_the_distance():
    q, k = (u.RotaryPositions()(np.tile(row, (1, 1, 6, 1)), "numpy")[0, 0] for row in X[0, :2])
    products = q @ k.T
    assert_close(products[1:, 1:], products[:-1, :-1])
    assert_close(products[0, 0], X[0, 0] @ X[0, 1])
    assert abs(products[0, 3] - products[0, 0]) > 0.1


def every_kind():
    block = u.TransformerBlock(2, 9, norm="post", activation="gelu_tanh", layer_scale=0.5)
    first = [PairEmbedding(4, 8), u.ClassToken(), u.LearnedPositions(21), u.SinusoidalPositions()]
    return [*first, u.MultiHeadAttention(2, causal=True, rotary=True), block, L2Norm(), Unembedding(3), u.FirstStep()]


def test_sequences_of_unequal_length_give_what_they_give_alone(device):
    tokens, dy = [RANDOM.integers(8, size=length) for length in (20, 1, 6)], RANDOM.standard_normal((3, 3))
    network = u.Sequential(every_kind()[:-1], u.GlobalAvgPooling())
    alone, terms = [], []
    for own, row in zip(tokens, dy, strict=True):
        alone.append(network(own[None], "numpy")[0])
        network.backward(row[None])
        terms.append([tensor.gradient.read() for tensor in network.parameters()])
    assert_close(network(u.Sequences(tokens), device), alone)
    network.backward(dy)
    for tensor, expected in zip(network.parameters(), zip(*terms, strict=True), strict=True):
        assert_close(tensor.gradient.read(), sum(expected))


@pytest.mark.parametrize(("reader", "skipped"), [(u.FullyConnected, True), (u.Conv, False)])
def test_padding_skips_an_epilogue_that_holds_no_mask(cpu, reader, skipped):
    """A convolution needs its input masked, and a dense layer doesn't."""
    x = u.Sequences([np.ones((length, 4)) for length in range(3, 13)])
    layers = [u.FullyConnected(9), u.Gelu(), reader(2), u.GlobalAvgPooling()]
    u.Training(u.Dataset((x, np.arange(10) % 2)), layers, u.SoftmaxCrossEntropy()).initialize(cpu)
    (product,) = (launch for launch in launches_of(layers[:1]) if launch.name == "matmul")
    assert product.constants["CLEARS"] == skipped


def test_training_resumes_travels_and_exports(tmp_path):
    tokens = [RANDOM.integers(8, size=RANDOM.integers(2, 12)) for _ in range(60)]
    data = u.Dataset((u.Sequences(tokens), np.array([own[0] % 3 for own in tokens])))

    def training(epochs):
        layers = [u.Embedding(8, 8), u.ClassToken(), u.LearnedPositions(20)]
        layers += [u.TransformerBlock(2, dropout=0.1, attention_dropout=0.1), u.FirstStep(), u.FullyConnected(3)]
        return u.Training(data, layers, u.SoftmaxCrossEntropy(), u.Adam(0.01), epochs=epochs, batch_size=16)

    history = (whole := training(12)).fit("numpy")
    assert history[-1]["train_loss"] < 0.8 * history[0]["train_loss"]
    training(5).fit("numpy", out=tmp_path)
    assert training(12).fit("numpy", out=tmp_path, resume=True)[-1]["train_loss"] == history[-1]["train_loss"]
    model = u.load_model(tmp_path / "best.safetensors", "numpy")
    assert_close(model.predict(data.train.x), whole.predict(data.train.x))
    import onnxruntime

    session, longer = (
        onnxruntime.InferenceSession(model.as_onnx().SerializeToString()),
        RANDOM.integers(8, size=(2, 17)),
    )
    assert_close(session.run(None, {"input": longer.astype("f4")})[0], model.predict(longer))


def test_every_kind_exports():
    check(model_with(every_kind()[:-1], x := RANDOM.integers(8, size=(4, 6)).astype("f4")), x)


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (u.TransformerBlock(3), X, "the 8 features of its 3×7×8 input don't make 3 heads"),
        (u.MultiHeadAttention(1), X[0], "put an Embedding before it"),
        (u.MultiHeadAttention(8, rotary=True), X, "even head_dim, not 1"),
        (u.LearnedPositions(6), X, "3×7×8 input is longer than its 6 positions"),
        (u.LearnedPositions(6), u.Sequences([X[0], X[1, :2]]), "a sequence of 7 steps is longer than its 6 positions"),
    ],
)
def test_mistakes(layer, x, message):
    with pytest.raises(BadFormatError, match=message):
        layer(x, "numpy")
