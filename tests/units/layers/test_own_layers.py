"""Layers and losses that users define by `forward`."""

import math
import traceback
from collections import OrderedDict

import einops.array_api as einops
import numpy as np
import pytest
import torch

from tests.compiler.test_fusion import Valley
from tests.onnx.test_export import check, model_with
from tests.units.layers.own_layers import Focal, Gain, OwnGelu, Variational, variational_classifier
from tests.units.training.test_training import DATA, losses
from veles_lite import BadFormatError, GraphError, ops
from veles_lite import units as u
from veles_lite.flow.kernel_unit import launches_of
from veles_lite.testing import assert_close, check_gradients, check_parity

LABELS = np.array([0, 2, 1, 2], np.int32)


def layer_of(function):
    return type("Own", (u.Layer,), {"forward": lambda self, x: function(x)})()


@pytest.mark.parametrize(
    ("make", "inputs"),
    [(Gain, {"input": (3, 4, 5)}), (Variational, {"input": (3, 5)}), (Focal, {"input": (4, 3), "target": LABELS})],
)
class TestTheCheckers:
    def test_gradients(self, make, inputs):
        assert check_gradients(make, **inputs) <= 1e-6

    def test_parity(self, make, inputs, device):
        assert check_parity(make, device, firings=2, **inputs) <= 1e-4


def test_a_wrong_gradient_is_found():
    with pytest.raises(AssertionError, match="gradient of its input"):
        check_gradients(lambda: layer_of(lambda x: x * ops.stop_gradient(x)), input=(2, 3))


def test_training_follows_float64(kernel_device):
    expected = losses(variational_classifier().fit("numpy:float64"))
    assert expected[-1][0] < expected[0][0]
    assert_close(losses(variational_classifier().fit(kernel_device)), expected)


def test_an_added_loss_and_a_partial_batch_against_pytorch(cpu):
    class Shrunk(Gain):
        def forward(self, x):
            y = super().forward(x) - ops.mean(x, axis=0)
            self.add_loss("size", ops.sum(y**2, axis=-1))
            return y

    x, layer = np.random.default_rng(0).standard_normal((4, 3)), Shrunk()
    training = u.Training(u.Dataset((x, LABELS), (x, LABELS)), [layer], Focal(), u.SGD(1.0), epochs=1, batch_size=7)
    (epoch,) = training.fit(cpu)
    gains = torch.ones(3, dtype=float, requires_grad=True)
    y = torch.tensor(x) * gains - torch.tensor(x).mean(0)
    log_p = y.log_softmax(1)[range(4), LABELS]
    (loss := (y.square().sum(1) - (1 - log_p.exp()) ** 2 * log_p).mean()).backward()
    assert_close(epoch["train_loss"], loss.item())
    assert_close(layer.gains.read(), 1 - gains.grad)


def test_it_resumes_predicts_and_exports(cpu, tmp_path):
    whole = variational_classifier(epochs=3)
    whole.fit(cpu)
    variational_classifier(epochs=1).fit(cpu, out=tmp_path)
    resumed = variational_classifier(epochs=3)
    resumed.fit(cpu, out=tmp_path, resume=True)
    assert losses(resumed.decision.history) == losses(whole.decision.history)
    model, x = u.load_model(tmp_path / "best.safetensors", cpu), DATA.test.x / np.float32(1)
    assert np.array_equal(model.predict(x), whole.predict(x))
    assert_close(model.predict(x).sum(axis=1), np.ones(len(x)))
    check(model, x, and_back=False)


def test_draws_differ_between_firings_and_have_their_distribution(device):
    layer = layer_of(lambda x: ops.stack([ops.normal(x.shape), ops.uniform(x.shape), ops.uniform(x.shape)], axis=-1))
    first, second = (layer(np.zeros((8, 500)), device).reshape(-1, 3) for _ in range(2))
    assert np.abs(np.corrcoef(np.hstack([first, second]).T) - np.eye(6)).max() < 0.06
    assert np.allclose([first.mean(0), first.std(0)], [[0, 0.5, 0.5], [1, 12**-0.5, 12**-0.5]], atol=0.05)


def test_an_activation_after_a_dense_layer_adds_no_launch(kernel_device):
    def forward_launches(*activation):
        flow = u.Training(DATA, [u.FullyConnected(20), *activation, u.FullyConnected(10)], u.SoftmaxCrossEntropy())
        flow.initialize(kernel_device)
        return len(launches_of(flow.layers))

    assert forward_launches(OwnGelu()) == forward_launches()


def test_sequences_of_unequal_length_are_fused_and_give_what_they_give_alone(cpu):
    def attend(x):
        weights = ops.softmax(x @ x.mT / math.sqrt(x.shape[-1]), axis=-1)
        return ops.concatenate([ops.mean(weights @ x, axis=1), ops.max(x - 9, axis=1), ops.var(x, axis=1)], axis=-1)

    rng = np.random.default_rng(0)
    x = u.Sequences(rng.standard_normal((9, 6, 3)), rng.integers(2, 7, 9))
    layers = [u.Conv(4, 2), OwnGelu(), layer_of(attend)]
    training = u.Training(u.Dataset((x, np.zeros((9, 12)))), layers, u.MeanSquaredError(), epochs=1)
    training.fit(cpu)
    product = next(launch for launch in launches_of(layers) if launch.name not in ("pack", "gather", "map_lines"))
    assert "hyperbolic" in product.constants["STATEMENTS"]
    alone = u.Sequential([layer.twin() for layer in layers])
    assert_close(training.predict(x), [alone.one(sequence, "numpy") for sequence in x])


def test_sub_layers_in_lists_and_dicts_are_trained_unless_frozen(cpu):
    class Heads(u.Layer):
        def __init__(self):
            super().__init__()
            self.steps, self.ends = [u.FullyConnected(6), u.BatchNorm()], {"a": Gain(), "b": Gain().freeze()}

        def forward(self, x):
            for step in self.steps:
                x = step(x)
            return self.ends["a"](x) * self.ends["b"](x)

    training = u.Training(DATA, [heads := Heads(), u.FullyConnected(10)], u.SoftmaxCrossEntropy(), epochs=1)
    training.initialize(cpu)
    before = {name: array.read() for name, array in heads.state().items()}
    training.run()
    assert [name for name, old in before.items() if np.array_equal(old, heads.state()[name].read())] == ["ends/b/gains"]
    assert "steps/1/running_mean" in before


def test_a_layer_with_kernels_of_its_own_can_be_a_sub_layer(device):
    class Double(u.Layer):
        def numpy_forward(self, x):
            return 2 * x

        def numpy_backward(self, dy):
            return 2 * dy

    class Outer(u.Layer):
        def __init__(self):
            super().__init__()
            self.inner = u.Sequential(Valley(), Double(force_numpy=True), Gain())

        def forward(self, x):
            return ops.sin(self.inner(x[:, 1:]))

    layer, x = Outer(), np.random.default_rng(0).standard_normal((3, 5), np.float32)
    assert_close(layer(x, device), np.sin(inner := 2 * np.abs(x[:, 1:]) - 4))
    assert_close(layer.backward(np.ones((3, 4)))[:, 1:], 2 * np.cos(inner) * np.sign(x[:, 1:]))


@pytest.mark.parametrize("kind", [u.Conv, u.MaxPooling, u.BatchNorm, u.Dropout])
def test_a_subclass_of_a_layer_with_a_forward_cannot_have_backends_of_its_own(kind):
    with pytest.raises(GraphError, match="its numpy_forward would go unused"):
        type("Watched", (kind,), {"numpy_forward": lambda self, x: x})


def test_a_recurrent_subclass_may_have_parameters_of_its_own():
    class Scaled(u.LSTM):
        def forward(self, x):
            return super().forward(x * self.parameter("gains", x.shape[-1:], init=1.0))

    x, own, plain = np.random.default_rng(0).normal(size=(2, 3, 8)), Scaled(2), u.LSTM(2)
    y = own(x, "numpy")
    plain(x, "numpy")
    for name, array in plain.state().items():
        array.write(own.state()[name].read())
    assert_close(y, plain(x, "numpy"))


def test_sub_layers_in_an_ordered_dict():
    layer = layer_of(lambda x: layer.held["dense"](x))
    layer.held = OrderedDict(dense=u.FullyConnected(2))
    assert layer(np.ones((3, 4)), "numpy").shape == (3, 2)
    assert len(layer.parameters()) == 2


def test_einops():
    def patches(x):
        cut = einops.rearrange(x, "b (h p) (w q) c -> b (h w) (p q c)", p=2, q=3)
        return einops.repeat(einops.reduce(cut, "b n d -> b d", "max"), "b d -> b (d r)", r=2)

    x = np.random.default_rng(0).standard_normal((2, 4, 6, 3), np.float32)
    assert_close(layer_of(patches)(x, "numpy"), patches(x))
    check(model_with(layer_of(patches), x), x, and_back=False)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "can't branch on it. Use ops.where"),
        (lambda x: np.ones(4) * (np.float32(2) < x) @ x, "can't be multiplied"),
        (lambda x: x + x.T[:2], "the shapes 3×4 and 2×3 don't broadcast"),
        (lambda x: x @ np.ones((5, 2)), "a 3×4 value can't be multiplied by a 5×2 one"),
        (lambda x: np.concatenate([x, x]), "numpy can't take it"),
        (lambda x: np.sum(x), "numpy can't take it"),
        (lambda x: math.exp(x[:, 0].sum()), "no Python number"),
        (lambda x: x[:, 4], "index 4 is out of range"),
        (lambda x: x.reshape(-1, 2, 2)[:, [0, 2], [0, 1]], "index 2 is out of range"),
        (lambda x: x.reshape(-1, 2, 2)[:, [True, False], [True, False]], "Use ops.where for a mask"),
    ],
)
def test_a_mistake_raises_at_the_users_line(mistake, message):
    with pytest.raises(BadFormatError, match=f"Own: .*{message}") as caught:
        layer_of(mistake)(np.ones((3, 4)), "numpy")
    ours = [frame for frame in traceback.extract_tb(caught.tb) if frame.filename == __file__]
    assert ours[-1].lineno == mistake.__code__.co_firstlineno


def test_numpys_elementwise_functions_take_traced_values():
    assert_close(layer_of(np.exp)(np.ones((3, 4)), "numpy"), np.full((3, 4), math.e))


@pytest.mark.parametrize("function", [lambda x: x[1:], lambda x: x[None]])
def test_an_output_that_loses_the_batch_is_refused(function):
    with pytest.raises(BadFormatError, match="must have the 3 samples of its input as its first axis"):
        layer_of(function)(np.ones((3, 4)), "numpy")


def test_a_computed_index_reads_no_padding(device):
    x = u.Sequences(np.arange(1.0, 7).reshape(2, 3, 1), [2, 3])

    def step(index):
        layer = layer_of(lambda x: ops.take_along_axis(x + 1, index(ops.argmin(x, 1, keepdims=True)), 1)[:, 0, 0])
        return layer(x, device)

    assert_close(step(lambda first: first + 2), [0, 7])
    assert_close(step(lambda first: first - 1), [3, 7])
    assert_close(step(lambda first: first - 3), [np.nan, 5])


def test_weights_that_nobody_holds_are_refused():
    with pytest.raises(GraphError, match="must hold it in an attribute"):
        layer_of(lambda x: u.FullyConnected(2)(x))(np.ones((3, 4)), "numpy")
