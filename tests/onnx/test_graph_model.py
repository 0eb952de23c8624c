"""A model that runs a file's whole graph: its programs, and training it further."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from typer.testing import CliRunner

from tests.backends import open_backend
from tests.onnx.graphs import by_onnxruntime, check_against_onnxruntime, model_from, normal, parsed
from veles_lite import BadFormatError, GraphError, VelesError
from veles_lite import units as u
from veles_lite.cli.app import app
from veles_lite.models.imported import model_of
from veles_lite.serving import limits
from veles_lite.serving.served_onnx import ServedOnnx
from veles_lite.testing import assert_close
from veles_lite.transforms.cache import MOST_PROGRAMS

# Its embedding is also its head.
TIED = """net (int64[{0}, T] tokens, float[{0}, T] mask) => (float[{0}, 5] chances, float[{0}, 3] pooled)
<int64[1] last = {{2}}, int64[1] time = {{1}}, int64[2] rows = {{{1}, 3}}> {{
    vectors = Gather (table, tokens)  wide = Unsqueeze (mask, last)  kept = Mul (vectors, wide)
    sums = ReduceSum (kept, time)  counts = ReduceSum (wide, time)  mean = Div (sums, counts)
    pooled = Reshape (mean, rows)  scores = Gemm <transB = 1> (pooled, table)  chances = Softmax (scores)
}}"""


def tied(batch="N", opset=20, **options):
    return model_from(TIED.format(batch, -1 if batch == "N" else batch), opset, table=normal(5, 3), **options)


def texts(count, length=4):
    random = np.random.default_rng(length)
    return {"tokens": random.integers(5, size=(count, length)), "mask": random.random((count, length), np.float32)}


def by_torch(table, x):
    mask = torch.tensor(x["mask"])[..., None]
    return (table[torch.tensor(x["tokens"])] * mask).sum(1) / mask.sum(1) @ table.T


def test_its_layer_goes_forward_and_backward_on_every_backend(device):
    x, dy = texts(3), normal(3, 5)
    table, network = torch.tensor(normal(5, 3), requires_grad=True), tied().network()
    (scores := by_torch(table, x)).backward(torch.tensor(dy))
    assert_close(network(x, device), scores.detach())
    network.backward(dy)
    (weights,) = network.parameters()
    assert_close(weights.gradient.read(), table.grad)


def test_lengths_vary_over_one_copy_of_the_weights():
    model, proto = tied(), parsed(TIED.format("N", -1), table=normal(5, 3))
    for length in range(1, MOST_PROGRAMS + 4):
        check_against_onnxruntime(model, proto, texts(2, length))
    assert len(model.session.function.programs) == MOST_PROGRAMS + 3
    assert len(model.session.function.programs.constants._arrays) == 1


def test_threads_get_their_own_answers():
    model, batches = tied(device=open_backend("cpu")), [texts(2, 3 + n % 2) for n in range(40)]
    batches = [x | {"mask": np.abs(normal(*x["tokens"].shape, seed=n))} for n, x in enumerate(batches)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(batches, pool.map(model.predict, batches), strict=True):
            assert_close(y, by_torch(torch.tensor(normal(5, 3)), x).softmax(1))


def test_a_small_input_may_decide_shapes():
    model = model_from("net (float[6] x, int64[2] shape) => (float[A, B] y) { y = Reshape (x, shape) }")
    for shape in ([2, 3], [3, 2], [2, 3]):
        assert model.run({"x": range(6), "shape": shape})["y"].tolist() == np.arange(6).reshape(shape).tolist()
    assert len(model.session.function.programs) == 2


@pytest.mark.parametrize(("batch", "label"), [("N", "numpy"), (1, "numpy"), (2, "numpy"), ("N", "cpu")])
def test_training_matches_pytorch_with_a_partial_batch(batch, label):
    """A padding of zeros would divide by zero."""
    model, x, y = tied(batch), texts(5), np.arange(5)
    table = torch.tensor(normal(5, 3), requires_grad=True)
    assert_close(model.predict(x), by_torch(table, x).softmax(1).detach())
    data = u.Dataset((x, y), validation=(x, y))
    training = u.Training(
        data, model.network(), u.SoftmaxCrossEntropy(), u.SGD(0.5, momentum=0), epochs=1, batch_size=7
    )
    training.fit(open_backend(label))
    assert training.loader.output.shape == (5,)
    torch.nn.functional.cross_entropy(by_torch(table, x), torch.tensor(y)).backward()
    expected = by_torch(table - 0.5 * table.grad, x).softmax(1).detach()
    assert len(training.layers[0].parameters()) == 1
    for trained in (training.predict(x), model.predict(x)):
        assert_close(trained, expected)


@pytest.mark.parametrize(("batch", "opset"), [("N", 20), ("N", 13), (1, 20)])
def test_a_trained_graph_is_saved_resumed_and_exported(tmp_path, batch, opset):
    def run(epochs, out):
        layers = [tied(batch, opset).network(until="pooled"), u.FullyConnected(2)]
        training = u.Training(
            u.Dataset((x, x["tokens"][:, 0] % 2)), layers, u.SoftmaxCrossEntropy(), epochs=epochs, batch_size=4
        )
        training.fit("numpy", seed=1, out=tmp_path / out, resume=epochs == 3 and out == "a")
        return training

    x = texts(20)
    run(2, "a")
    expected = run(3, "b").predict(x)
    assert np.array_equal(run(3, "a").predict(x), expected)
    (model := u.load_model(tmp_path / "a/best.safetensors", "numpy")).export(tmp_path / "a.onnx")
    assert_close(model.predict(x), expected)
    onnx.checker.check_model(tmp_path / "a.onnx", full_check=True)
    x["tokens"] = x["tokens"].astype(np.int32)
    assert_close(by_onnxruntime(tmp_path / "a.onnx", x)["output"], expected)
    assert_close(u.load_model(tmp_path / "a.onnx", "numpy").predict(x), expected)


def test_it_is_exported_with_its_weights_as_they_stand():
    text, w = "net (float[N, 2, H, W] x) => (float[N, 3, A, B] y) { a = Conv (x, w)  y = Exp (a) }", normal(3, 2, 1, 2)
    proto, model, x = parsed(text, w=w), model_from(text, w=w), {"x": normal(1, 2, 3, 4)}
    (weights,) = model.network().parameters()
    weights.write(weights.read() * 2)
    check_against_onnxruntime(model, model.as_onnx(), x)
    assert_close(model.predict(x), by_onnxruntime(proto, x)["y"] ** 2)


def test_its_tensors_and_gradients_can_be_asked_for():
    model, x = tied(), texts(3)
    assert_close(model.predict(x, layer="pooled"), model.run(x)["pooled"])
    with pytest.raises(GraphError, match=r"no tensor 'poled'\. Did you mean 'pooled'"):
        model.network(until="poled")
    table, mask = torch.tensor(normal(5, 3)), torch.tensor(x["mask"], requires_grad=True)
    ((table[torch.tensor(x["tokens"])] * mask[..., None]).sum(1) / mask.sum(1, True) @ table[2]).sum().backward()
    assert_close(model.gradient(x, 2)["mask"], mask.grad)


def test_a_graph_that_mixes_its_samples_gets_them_all_at_once():
    text = "net (float[N, 3] x) => (float[N, 3] y) { m = ReduceMean <axes = [0]> (x)  y = Sub (x, m) }"
    model, x = model_from(text, 13, batch_size=2), normal(7, 3)
    assert_close(model.predict(x), x - x.mean(0))
    with pytest.raises(BadFormatError, match="mixes the samples of a batch"):
        model.network()(x, "numpy")


def test_a_mask_that_is_gathered_by_sample_keeps_the_samples_apart():
    text = """net (float[N, 2] x) => (float[N, 2] y) <int64 zero = {0}, int64 one = {1}> {
        count = Size (x)  flat = Range (zero, count, one)  shape = Shape (x)  places = Reshape (flat, shape)
        rest = Constant <value_ints = [-1]> ()  values = Reshape (x, rest)  y = Gather (values, places)
    }"""
    model = model_from(text, batch_size=2)
    assert_close(model.predict(x := normal(7, 2)), x)
    assert [one.recorded.inputs[0].value.shape for one in model.session.function.programs] == [(2, 2)]


def test_a_graph_that_indexes_its_batch_takes_it_whole():
    text = """net (float[N, 3] x) => (float[N, 3] y) {
        first = Constant <value_int = 0> ()  count = Shape <end = 1> (x)  size = Squeeze (count)
        one = Constant <value_int = 1> ()  rows = Range (first, size, one)  next = Add (rows, one)
        places = Mod (next, size)  y = Gather (x, places)
    }"""
    model, x = model_from(text, batch_size=2), normal(7, 3)
    assert_close(model.predict(x), np.roll(x, -1, 0))
    assert_close(model.network()(x, "numpy"), np.roll(x, -1, 0))


def test_a_baked_batch_of_several_is_not_exported():
    x = texts(8)
    training = u.Training(u.Dataset((x, np.arange(8) % 5)), tied(2).network(), u.SoftmaxCrossEntropy(), epochs=1)
    training.fit("numpy")
    with pytest.raises(VelesError, match="takes only batches of 2"):
        training.as_model().as_onnx()


TWICE = "net (float[N, 3] x) => (float[N, 3] y) {{ a = MatMul (x, w)  b = Add (a, c)  t = Tanh (b)  y = {} }}"


@pytest.mark.parametrize(("last", "is_alike"), [("MatMul (t, w)", True), ("Gemm <transB = 1> (t, w)", False)])
def test_weights_that_are_used_twice_stay_one(last, is_alike, caplog):
    model, x = model_from(TWICE.format(last), w=normal(3, 3), c=normal(3)), normal(4, 3)
    network, w = model.network(), torch.tensor(normal(3, 3), requires_grad=True)
    network.backward(np.ones_like(network(x, "numpy")))
    ((torch.tensor(x) @ w + torch.tensor(normal(3))).tanh() @ (w if is_alike else w.T)).sum().backward()
    (ours,) = {tensor for tensor in network.parameters() if tensor.shape == (3, 3)}
    assert_close(ours.gradient.read(), w.grad)
    assert ("uses 1 of its weights in several layers, such as 'w'" in caplog.text) == is_alike
    ours.write(np.zeros((3, 3)))
    assert not model.run({"x": x})["y"].any()


@pytest.mark.parametrize("again", ["first", "second"])
def test_equal_initial_values_are_not_tied(again):
    model = model_from(
        f"""net (float[N, 3] x) => (float[N, 3] y) {{
            second = Identity (first)  a = LayerNormalization (x, first)
            b = Exp (a)  y = LayerNormalization (b, {again})
        }}""",
        first=np.ones(3, np.float32),
    )
    assert len(model.network().parameters()) == 2


def test_settings_statistics_and_masks_are_no_weights():
    model = model_from(
        """net (float[N, 2, 2, 2] x) => (float[N, 2, 4, 4] y) <float[1] half = {0.5}> {
            a = BatchNormalization (x, gain, shift, mean, variance)  scales = Concat <axis = 0> (ones, twos)
            b = Resize (a, , scales)  c = Add (b, mask)  d = Mul (c, half)  y = Exp (d)
        }""",
        **{name: np.abs(normal(2)) for name in ("gain", "shift", "mean", "variance")},
        **{"ones": np.float32([1, 1]), "twos": np.float32([2, 2]), "mask": np.float32([0, 0, -1e9, -1e9])},
    )
    weights = model.layers[0].weights()
    assert [*weights] == ["gain", "shift", "mean", "variance"]
    assert model.network().parameters() == [weights["gain"], weights["shift"]]


def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parsed("net (float[N, 3] x) => (float[N, 3] y) { a = Abs (x)  y = Softmax (a) }"), "a.onnx")
    np.savez("data.npz", x=(x := normal(7, 3)), y=np.abs(x).argmax(1))
    assert CliRunner().invoke(app, "predict a.onnx data.npz --out y.npy --device numpy").exit_code == 0
    assert_close(np.load("y.npy"), torch.tensor(x).abs().softmax(1))
    assert "100.00%" in CliRunner().invoke(app, "evaluate a.onnx data.npz --device numpy").stdout


def test_the_limit_on_answers_holds_for_predict_too(monkeypatch):
    served = ServedOnnx("wide", model_from("net (float[N, 3] x) => (float[N, 3] y) { y = Floor (x) }"))
    served.warm_up()
    monkeypatch.setattr(limits, "ANSWER_VALUES", 5)
    with pytest.raises(limits.RequestError, match="6 values in its answer"):
        served.from_arrays(np.ones((2, 3), np.float32))


def test_weights_go_by_the_files_names():
    proto = parsed("net (float[N, 3] x) => (float[N, 3] y) { y = Sum (x, a, b, c, d) }")
    names = ["fc.bias", "fc/bias", "onnx::Add_7", "output"]
    proto.graph.node[0].input[1:] = names
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(normal(3), name) for name in names)
    (layer,) = model_of(proto, open_backend("numpy"), 2).network().layers
    assert [*layer.weights()] == names
    assert [*layer.state()] == ["graph", "fc.bias", "fc.bias.", "onnx::Add_7", ".output"]
    assert_close(layer(x := normal(2, 3), "numpy"), x + 4 * normal(3))


def test_nan_that_reaches_a_prediction_is_refused():
    model, x = model_from("net (float[N, 3] x) => (float[N, 3] y) { y = Tanh (x) }", device="cpu"), normal(9, 3)
    for _ in range(2):
        assert_close(model.predict(x), np.tanh(x))
    x[6, 1] = np.nan
    with pytest.raises(BadFormatError, match="Sample 6 of x holds NaN"):
        model.predict(x)


def test_the_normalization_of_an_input_does_not_train():
    model = model_from(
        """net (float[N, 2, 3] x) => (float[N, 2, 3] y) {
            a = Sub (x, mean)  b = Div (a, deviation)  c = Add (b, positions)  y = Mul (c, gain) }""",
        **{name: normal(3) for name in ("mean", "deviation", "gain")},
        positions=normal(2, 3),
    )
    assert {*model.layers[0].weights()} == {"positions", "gain"}
