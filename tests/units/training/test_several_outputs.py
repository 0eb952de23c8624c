"""Dicts of inputs and outputs, losses by name, and weights for samples."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional
from typer.testing import CliRunner

from benchmarks.torch_twin import Twin
from tests.units.training.two_headed import KINDS, PICTURES, ROWS, WEIGHTS, X, Y, parts, rows_of, triple, two_headed
from veles_lite import BadFormatError, VelesError, ops
from veles_lite import units as u
from veles_lite.cli.app import app
from veles_lite.testing import assert_close, check_gradients, check_parity
from veles_lite.workflows import fashion_vae, siamese


def figures(history):
    return [[value for key, value in epoch.items() if key.endswith("loss")] for epoch in history]


def test_two_heads_step_as_their_pytorch_twin_does(device):
    training = two_headed(epochs=1, shuffle=False)
    training.initialize(device)
    own = {
        name: torch.tensor(a.read(), dtype=float, requires_grad=True) for name, a in training.layers[0].state().items()
    }
    training.run()

    def dense(name, x):
        return x @ own[f"{name}/weights"] + own[f"{name}/bias"]

    optimizer, sums = torch.optim.SGD(own.values(), 0.1, 0.5), np.zeros(3)
    rows = torch.tensor((ROWS - ROWS[:29].mean(0)) / ROWS[:29].std(0), dtype=float)
    pictures = torch.tensor(PICTURES, dtype=float).flatten(1)
    for batch in torch.arange(29).split(7):
        x, y, weights = triple(batch.numpy())
        seen = dense("look", pictures[batch]).tanh()
        price = dense("price", torch.cat([seen, rows[batch], own["brands/weights"][x["brand"]]], 1))
        kind = functional.cross_entropy(dense("kind", seen), torch.tensor(y["kind"]).long(), reduction="none")
        each = torch.stack([kind, (price - torch.tensor(y["price"]))[:, 0] ** 2, 0.01 * seen.square().sum(1)])
        optimizer.zero_grad()
        (torch.tensor([1, 0.3, 1], dtype=float) @ each @ torch.tensor(weights) / weights.sum()).backward()
        optimizer.step()
        sums += each.detach().numpy() @ weights
    (epoch,) = training.decision.history
    assert_close([epoch[f"train_{name}_loss"] for name in ("kind", "price", "size")], sums / WEIGHTS[:29].sum())
    assert_close(epoch["train_loss"], sums @ [1, 0.3, 1] / WEIGHTS[:29].sum())
    for name, array in training.layers[0].state().items():
        assert_close(array.read(), own[name].detach(), name)


def test_the_vae_steps_as_its_pytorch_twin_does(device):
    class Noise(u.Layer):
        def forward(self, x):
            return x[:, :1] * 0 + ops.normal((x.shape[0], 3))

    class Copier(u.Layer):
        def numpy_forward(self, x):
            noise.append(torch.tensor(x, dtype=float))
            return x

    def fit(layers, targets, loss):
        data = u.Dataset((x, targets), (x, targets)) if targets is not None else u.Dataset(x, x)
        training = u.Training(data, layers, loss, u.SGD(0.05, 0.9), epochs=1, batch_size=8, shuffle=False)
        training.initialize(device)
        return training

    # The draws follow from the seed and the layer's name.
    x, noise = np.random.default_rng(0).random((32, 16), np.float32), []
    fit([Noise(name="latent1"), Copier(force_numpy=True), u.FullyConnected(16)], x, u.Huber()).run()
    training = fit(fashion_vae.layers(10, 3, 16), None, fashion_vae.Bernoulli())
    twin = Twin(training.layers).double()
    twin.steps[2].noise, optimizer, losses = (
        lambda like: noise.pop(0),
        torch.optim.SGD(twin.parameters(), 0.05, 0.9),
        [],
    )
    for batch in torch.tensor(x, dtype=float).split(8):
        optimizer.zero_grad()
        (loss := twin.loss(training.loss, batch, batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    training.run()
    assert_close(training.decision.history[0]["train_loss"], np.mean(losses))
    for tensor, (parameter, convert) in twin.parameter_of.items():
        assert_close(convert(torch.tensor(tensor.read())), parameter.detach(), str(tensor.owner))


def test_a_whole_weight_counts_as_so_many_copies(cpu):
    def fit(*samples):
        training = u.Training(u.Dataset(samples, samples), [u.FullyConnected(10)], u.SoftmaxCrossEntropy(), u.SGD(0.5))
        training.batch_size = 64
        return [[epoch["validation_loss"], epoch["validation_accuracy"]] for epoch in training.fit(cpu)]

    copies = np.repeat(np.arange(20), counts := np.arange(20) % 4)
    assert_close(fit(PICTURES[:20], KINDS[:20], counts), fit(PICTURES[copies], KINDS[copies]))


def test_it_resumes_and_keeps_the_users_keys(cpu, tmp_path):
    (whole := two_headed(epochs=3)).fit(cpu)
    two_headed(epochs=1).fit(cpu, out=tmp_path)
    assert figures(two_headed(epochs=3).fit(cpu, out=tmp_path, resume=True)) == figures(whole.decision.history)
    assert all(f"{name}_loss" in (tmp_path / "report.html").read_text() for name in ("kind", "price", "size"))

    model, (x, _, _) = u.load_model(tmp_path / "best.safetensors", cpu), triple(slice(45, 60))
    predictions = model.predict(x)
    assert {key: values.shape for key, values in predictions.items()} == {
        "kind": (15, 10), "price": (15, 1), "seen": (15, 12)
    }  # fmt: skip
    assert_close(predictions["kind"].sum(axis=1), np.ones(15))
    scores, expected = model.evaluate(triple(slice(45, 60))), whole.decision.test
    assert_close([scores.loss, *scores.others.values()], [expected.loss, *map(expected.others.get, scores.others)])
    assert_close(scores.outputs["price"].rmse ** 2, expected.others["price_loss"])

    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    types = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(int32)": np.int32}
    x["brand"] = x["brand"][:, None]
    feed = {given.name: x[given.name].astype(types[given.type]) for given in session.get_inputs()}
    for key, values in zip(predictions, session.run([*predictions], feed), strict=True):
        assert_close(values, predictions[key], key)


def test_the_command_line_writes_several_outputs_as_json(cpu, tmp_path):
    class Both(u.Layer):
        def forward(self, x):
            return {"double": 2 * x, "sum": ops.sum(x, -1, keepdims=True) * self.parameter("gain", (1,), init=1.0)}

    training = u.Training(u.Dataset((ROWS, ROWS[:, :1])), [Both()], {"sum": u.Huber()})
    training.initialize(cpu)
    training.save(model := tmp_path / "model.safetensors")
    np.save(rows := tmp_path / "rows.npy", np.array([[1, 2, 3.5]]))
    command = ["predict", str(model), str(rows), "--device", "numpy"]
    printed = CliRunner().invoke(app, [*command, "--format", "jsonl"]).stdout
    assert json.loads(printed)["prediction"] == {"double": [2, 4, 7], "sum": [6.5]}
    assert "gives JSON Lines" in CliRunner().invoke(app, command).stderr


def test_a_layer_of_dicts_is_called_and_checked(device):
    pair = {"left": (3, 4, 4, 1), "right": (3, 4, 4, 1)}
    assert check_parity(lambda: siamese.Siamese(2), device, input=pair) <= 1e-4

    class Split(u.Layer):
        def forward(self, a, b):
            return {"sum": a + b, "product": a * b}

    layer, a, b = Split(), ROWS[:2], ROWS[2:4]
    assert_close(layer({"b": b, "a": a}, device)["product"], a * b)
    assert_close(layer.backward({"product": np.ones((2, 3))})["a"], b)
    assert check_gradients(Split, input={"a": (2, 3), "b": (2, 3)}) <= 1e-6


def test_sequences_beside_a_row(cpu):
    class Reader(u.Layer):
        def __init__(self):
            super().__init__()
            self.read, self.head = u.Sequential(u.Embedding(5, 3), u.GRU(4, "last")), u.FullyConnected(2)

        def forward(self, words, row):
            return self.head(ops.concatenate([self.read(words), row], axis=-1))

    words = [np.arange(1 + number % 5) for number in range(20)]
    x = {"words": u.Sequences(words), "row": ROWS[:20]}
    training = u.Training(u.Dataset((x, np.arange(20) % 2)), [Reader()], u.SoftmaxCrossEntropy(), epochs=1)
    training.fit(cpu)
    alone = [training.predict({"words": u.Sequences([words[n]]), "row": ROWS[n : n + 1]})[0] for n in range(6)]
    assert_close(training.predict(x)[:6], alone)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda d, n, losses: u.Training(d, n, losses, loss_weights={"prise": 1}), "no such key. Did you mean 'price'"),
        (lambda d, n, losses: u.Training(d, n, losses["kind"]), r"Give a loss for each output: loss=\{"),
        (lambda d, n, losses: u.Training(d, n, {"kind": losses["kind"]}), "a target 'price', but no loss for it"),
        (lambda d, n, losses: u.Training(d, n, losses | {"age": u.Huber()}), "a loss for 'age', but the network's"),
        (lambda d, n, losses: u.Training(d, [u.Relu(), *n], losses), r"forward\(self, picture, row, brand\)"),
        (lambda *_: u.Dataset((X | {"row": ROWS[1:]}, Y)), "60 samples in picture, but 59 in row"),
        (lambda *_: u.Dataset((X, Y), ({"row": ROWS}, Y)), "x is a dict of 'row' in the validation set"),
        (lambda *_: u.Dataset((X, Y, -WEIGHTS)), "weights"),
        (lambda *_: u.Dataset((X, Y), normalize=["brand"]), "normalize names 'brand'"),
    ],
)
def test_what_does_not_match_is_named(mistake, message):
    with pytest.raises(VelesError, match=message):
        mistake(*parts()).initialize("numpy")


def test_predict_names_a_missing_input():
    (training := two_headed()).initialize("numpy")
    with pytest.raises(BadFormatError, match="x is a dict of 'row', but the network takes a dict of 'picture', 'row'"):
        training.predict({"row": ROWS})
    with pytest.raises(BadFormatError, match="equally many samples"):
        training.predict(rows_of(X, slice(3)) | {"row": ROWS})
