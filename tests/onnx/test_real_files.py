"""Files from the tools that people use, against onnxruntime."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import skl2onnx
import torch
from huggingface_hub import hf_hub_download
from sklearn import impute, linear_model, metrics, neural_network, pipeline, preprocessing
from torch import nn

from tests.backends import open_backend
from tests.onnx.graphs import by_onnxruntime, check_against_onnxruntime, normal, operations_of
from veles_lite import units as u
from veles_lite.testing import assert_close

KERAS, SWEEP = Path(__file__).with_name("keras"), pytest.mark.sweep


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 12, activation="gelu", batch_first=True)
        self.embedding, self.body = nn.Embedding(11, 8), nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        for weights in self.parameters():
            nn.init.normal_(weights, 0, 0.5)

    def forward(self, tokens, padding):
        y = self.body(self.embedding(tokens), src_key_padding_mask=padding)
        return y[:, 0], y


def sentences(count, length):
    random = np.random.default_rng(length)
    padding = np.arange(length) >= random.integers(1, length + 1, (count, 1))
    return {"tokens": random.integers(11, size=(count, length)), "padding": padding}


@pytest.fixture(scope="module", params=[14, 17, "dynamo"])
def encoder(request, tmp_path_factory):
    torch.manual_seed(0)
    net, path, dynamo = Encoder().eval(), tmp_path_factory.mktemp("onnx") / "a.onnx", request.param == "dynamo"
    free, names = {0: "batch", 1: "time"}, ["tokens", "padding"]
    options = {"dynamic_axes": dict.fromkeys(names, free), "opset_version": request.param}
    with warnings.catch_warnings(action="ignore"):
        example = tuple(map(torch.tensor, sentences(2, 5).values()))
        options = {"dynamic_shapes": [free, free]} if dynamo else options
        torch.onnx.export(net, example, path, input_names=names, dynamo=dynamo, verbose=False, **options)
    return net, path, dynamo


@pytest.mark.parametrize("label", ["numpy", "cpu"])
def test_a_transformer_encoder_runs_on_attention_and_layer_norm(encoder, label, exact_sizes):
    _, path, dynamo = encoder
    model = u.load_model(path, open_backend(label))
    # The older exporter bakes the length in.
    for length in (9, 2, 5) if dynamo and label == "numpy" else (5,):
        check_against_onnxruntime(model, path, sentences(3, length))
    found = operations_of(model)
    gelus = found["normal_tail" if label == "cpu" else "erf"]
    assert (found["Attention"], found["LayerNorm"], gelus) == (2, 4, 2)
    assert not found.keys() & {"Softmax", "sqrt", "divide"}


def test_an_encoder_predicts_in_batches_and_has_pytorchs_gradients(encoder):
    net, path, _ = encoder
    model, x = u.load_model(path, "numpy", batch_size=2), sentences(5, 5)
    net.zero_grad()
    expected = net(*map(torch.tensor, x.values()))[0]
    assert_close(model.predict(x), expected.detach())
    assert [one.recorded.inputs[0].value.shape for one in model.session.function.programs] == [(2, 5)]
    network, dy = model.network(), normal(5, 8)
    assert_close(network(x, "numpy"), expected.detach())
    network.backward(dy)
    expected.backward(torch.tensor(dy))
    ours = network.layers[0].weights()
    assert sum(array.size for array in ours.values()) == sum(weights.numel() for weights in net.parameters())
    for name in ("embedding.weight", "body.layers.0.norm1.weight", "body.layers.1.linear1.bias"):
        assert_close(ours[name].gradient.read(), net.get_parameter(name).grad, name)


@SWEEP
@pytest.mark.parametrize("label", ["numpy", "cpu"])
def test_minilm(label):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model, random = u.load_model(path, open_backend(label)), np.random.default_rng(0)
    for count, length in ((1, 7), (3, 21)):
        tokens, mask = random.integers(30522, size=(count, length)), np.arange(length) < [[7], [21], [2]][:count]
        inputs = {"input_ids": tokens, "attention_mask": mask.astype(np.int64), "token_type_ids": tokens % 2}
        check_against_onnxruntime(model, path, inputs)
    found = operations_of(model)
    assert (found["Attention"], found["LayerNorm"], found["Softmax"], found["divide"]) == (6, 13, 0, 0)


@pytest.mark.parametrize("label", ["numpy", pytest.param("cpu", marks=SWEEP)])
@pytest.mark.parametrize(
    ("name", "samples", "coarse"),
    [
        ("layer_norm", [(5,)], {"LayerNorm": 1}),
        ("gru", [(4, 3), (9, 3), (1, 3)], {}),
        ("lstm", [(6, 3)], {}),
        ("attention", [(5, 4)], {"LayerNorm": 1, "Attention": 1}),
        ("convnet", [(8, 8, 3)], {"LayerNorm": 1}),
    ],
)
def test_keras(name, samples, coarse, label):
    model = u.load_model(path := KERAS / f"{name}.onnx", open_backend(label), batch_size=2)
    for x in (normal(3, *sample) * (100 if name == "convnet" else 1) for sample in samples):
        check_against_onnxruntime(model, path, {"x": x})
        assert_close(model.predict(x), *by_onnxruntime(path, {"x": x}).values())
    assert {kind: operations_of(model)[kind] for kind in coarse} == coarse


X = normal(40, 4) * 3 + 1
KINDS = (X[:, 0] > 0).astype(int) + (X[:, 1] > 2)


def from_sklearn(folder, steps, y, x=X, **options):
    with warnings.catch_warnings(action="ignore"):
        fitted = pipeline.make_pipeline(*steps).fit(x, y)
        proto = skl2onnx.to_onnx(fitted, x[:1], options=options and {id(steps[-1]): options})
    (folder / "a.onnx").write_bytes(proto.SerializeToString())
    return fitted, u.load_model(folder / "a.onnx", "numpy", batch_size=16)


@pytest.mark.parametrize("labels", [KINDS * 5, KINDS % 2, np.array(["low", "mid", "top"])[KINDS]], ids=lambda y: y[0])
@pytest.mark.parametrize(
    "make", [lambda: neural_network.MLPClassifier((5,), max_iter=20, random_state=0), linear_model.LogisticRegression]
)
def test_a_classifier_of_sklearns(tmp_path, make, labels):
    fitted, model = from_sklearn(tmp_path, [preprocessing.StandardScaler(), make()], labels)
    (label, maps), theirs = model.run({"X": X}).values(), [*by_onnxruntime(tmp_path / "a.onnx", {"X": X}).values()]
    assert label.tolist() == theirs[0].tolist() == model.predict(X).tolist() == fitted.predict(X).tolist()
    assert [*maps[0]] == [*theirs[1][0]]
    assert_close([[*row.values()] for row in maps], fitted.predict_proba(X))
    assert model.classes == tuple(map(str, fitted.classes_))
    numbers = np.searchsorted(fitted.classes_, labels)
    scores = model.evaluate((X, numbers))
    assert_close(
        [scores.accuracy, scores.loss], [fitted.score(X, labels), metrics.log_loss(labels, fitted.predict_proba(X))]
    )


@pytest.mark.parametrize(
    "steps",
    [
        [preprocessing.MinMaxScaler(), neural_network.MLPRegressor(hidden_layer_sizes=(5, 3), max_iter=20)],
        [preprocessing.RobustScaler(), linear_model.Ridge()],
        [impute.SimpleImputer(), preprocessing.MaxAbsScaler()],
        [preprocessing.StandardScaler(), preprocessing.Normalizer("l1")],
        [preprocessing.Normalizer("max"), preprocessing.Binarizer(threshold=0.3)],
        [preprocessing.Normalizer("l2"), neural_network.MLPClassifier((3,), "tanh", max_iter=5)],
    ],
    ids=lambda steps: type(steps[-1]).__name__,
)
def test_sklearns_scalers_and_regressors(tmp_path, steps):
    x = np.where(X > 5, np.nan, X) if isinstance(steps[0], impute.SimpleImputer) else X
    options = {"zipmap": False} if isinstance(steps[-1], neural_network.MLPClassifier) else {}
    _, model = from_sklearn(tmp_path, steps, KINDS, x, **options)
    check_against_onnxruntime(model, tmp_path / "a.onnx", {"X": x})
