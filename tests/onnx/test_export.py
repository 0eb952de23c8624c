"""Exported files under onnxruntime, and imported again."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator
from typer.testing import CliRunner

from tests.units.layers.geometries import convolutions, poolings
from tests.units.layers.test_against_torch import NETWORKS
from veles_lite import BadFormatError, VelesError, grad, open_device, ops, vmap
from veles_lite import units as u
from veles_lite.cli.app import app
from veles_lite.cli.workflow_file import load_workflow
from veles_lite.data.signature import Signature
from veles_lite.models.imported import model_of
from veles_lite.models.model import Model
from veles_lite.parity.cases import CASES, integers
from veles_lite.parity.operations import Operations
from veles_lite.testing import assert_close
from veles_lite.units.networks.building import build_network

NUMPY = open_device("numpy")


def by_onnxruntime(proto, x):
    onnx.checker.check_model(proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return session.run(None, {"input": np.asarray(x, np.float32)})[0]


def check(model, x, *, and_back=True):
    proto, expected = model.as_onnx(), model.predict(x)
    assert_close(by_onnxruntime(proto, x), expected)
    assert_close(by_onnxruntime(proto, x[:1]), model.predict(x[:1]))
    if and_back:
        assert_close(model_of(proto, NUMPY, 2).predict(x), expected)
    return proto


def model_with(layers, x):
    network = u.Sequential(layers)
    network(x, NUMPY)
    for seed, (name, array) in enumerate(network.state().items()):
        if "draws" not in name:
            values = np.random.default_rng(seed).standard_normal(array.shape) / 2
            array.write(np.abs(values) + 0.1 if "variance" in name else values)
    return Model(build_network([network]), u.MeanSquaredError(), Signature(x.shape[1:]), NUMPY, 2)


def normal(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network(name):
    shape, make = NETWORKS[name]
    check(model_with(make(), x := normal(shape)), x, and_back=name != "local response, even")


# They mix their samples, or have types that onnxruntime lacks operators for.
IN_RARE_TYPES = "float64", "uint16", "uint32", "int64", "uint64"


def stands_alone(case):
    unit = case.make()
    return (
        case.title not in ("random values", "attention, a bias and dropout", *IN_RARE_TYPES)
        and isinstance(unit, u.Layer)
        and isinstance(case.inputs["input"], tuple)
        and not isinstance(unit, u.Depooling)
    )


@pytest.mark.parametrize("case", list(filter(stands_alone, CASES)), ids=str)
def test_a_selftest_case(case):
    layer, x = case.make(), normal(case.inputs["input"])
    layer.carry = False
    model = model_with(layer, x)
    x = x if model.rows_are_independent(x) else x[:2]  # or predict would cut it into batches
    check(model, x, and_back=not isinstance(layer, u.MaxAbsPooling | u.LocalResponseNorm))


@pytest.mark.parametrize("case", [case for case in CASES if case.title in IN_RARE_TYPES], ids=str)
def test_a_selftest_case_in_a_rare_type(case):
    model = model_with(Operations(vmap(case.make().forward)), x := normal((2, *case.inputs["input"])))
    proto, expected = model.as_onnx(), model.predict(x)
    onnx.checker.check_model(proto, full_check=True)
    assert_close(model_of(proto, NUMPY, 2).predict(x), expected)
    with np.errstate(over="ignore"):
        assert_close(ReferenceEvaluator(proto).run(None, {"input": x})[0], expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: abs(ops.fft.fft(x, 37, 1, "ortho")),
        lambda x: ops.fft.ifft2(x + 1j * x[:, ::-1]).imag,
        lambda x: ops.angle(ops.exp(1j * x) @ (x.mT + 2j)) + ops.linalg.det(x[..., :5])[:, None, None],
    ],
)
def test_complex_numbers_between_real_ones(function):
    check(model_with(Operations(function), x := normal((3, 5, 8))), x)


def test_complex_numbers_in_a_loop_are_refused():
    layer = Operations(lambda x: abs(ops.cumulative_prod(x + 1j, 1)))
    with pytest.raises(VelesError, match="complex numbers in loops"):
        model_with(layer, normal((3, 5))).as_onnx()


@pytest.mark.parametrize(
    "make", [lambda: u.MaxPooling(3, 1, 1), lambda: u.MinPooling(2, 3), lambda: u.MaxAbsPooling(2), u.GlobalMinPooling]
)
@pytest.mark.parametrize("shape", [(3, 7, 5, 2), (3, 7, 2)])
def test_depooling_with_ties_and_collisions(make, shape):
    pool, x = make(), integers(shape, 5) - 2
    check(model_with([pool, u.Sinusoid(), u.Depooling(pool)], x), x, and_back=type(pool) is u.MaxPooling)


@pytest.mark.parametrize("kind", [u.AvgPooling, u.MinPooling, u.MaxAbsPooling])
@pytest.mark.parametrize("shape", [(2, 7, 6, 2), (2, 7, 2)])
def test_a_dilated_pool_with_wide_padding(kind, shape):
    check(model_with(kind(2, 2, 2, 3, ceil_mode=True), x := normal(shape)), x, and_back=kind is u.AvgPooling)


@pytest.mark.parametrize("kind", [u.AvgPooling, u.MaxPooling])
def test_ceil_mode_that_adds_a_row_but_no_column(kind):
    check(model_with(kind(2, (2, 3), ceil_mode=True), x := normal((2, 5, 3, 2))), x)


@pytest.mark.parametrize("mode", ["reflect", "wrap", "edge"])
def test_a_border_that_is_wider_than_its_image(mode):
    border = Operations(lambda x: ops.pad(x, [(0, 0), (5, 2), (1, 0), (0, 3)], mode))
    check(model_with([u.Conv(3, 1), border], x := normal((2, 2, 3, 1))), x)


@pytest.mark.parametrize("steps", ["last", "all"])
def test_a_file_with_a_free_time_takes_other_lengths(steps):
    x = u.Sequences([normal((3 + n % 4, 2)) + n for n in range(12)])
    y = np.arange(12) % 2 if steps == "last" else u.Sequences([np.arange(n) % 2 for n in x.lengths])
    training = u.Training(u.Dataset((x, y)), [u.LSTM(3, steps), u.FullyConnected(2)], u.SoftmaxCrossEntropy(), epochs=1)
    training.fit(NUMPY)
    model = model_of(training.as_model().as_onnx(), NUMPY, 2)
    for samples in (normal((2, 1, 2)), normal((3, 9, 2)), x):
        assert_close(model.predict(samples), training.predict(samples))
    assert_close(model.evaluate((x, y)).loss, training.evaluate((x, y)).loss)


def test_padding_after_a_transpose():
    check(model_with([u.GRU(2), u.Pad((1, 2))], x := normal((2, 4, 3))), x)


@settings(max_examples=40)
@given(st.one_of(convolutions(), convolutions(transposed=True)), poolings(), st.data())
def test_a_random_network(conv, pooling, data):
    (shape, conv_settings), choose = conv, lambda *options: data.draw(st.sampled_from(options))
    pool = choose(u.MaxPooling, u.MinPooling, u.AvgPooling)(**pooling[1])
    layers = [
        (u.Deconv if "output_padding" in conv_settings else u.Conv)(**conv_settings),
        choose(u.BatchNorm, u.LayerNorm, u.Dropout)(),
        u.Residual(choose(u.Gelu, u.Tanh, u.Softmax)()),
        u.Upsample(2, choose("nearest", "bilinear")) if isinstance(pool, u.AvgPooling) else u.Pad(1, "constant", 0.5),
        pool,
        choose([], u.Concat(u.GlobalAvgPooling(), u.FullyConnected(3)), [u.Reshape((-1, 1)), u.LSTM(2, "last")]),
    ]
    try:
        model = model_with(layers, x := normal(shape))
    except BadFormatError:
        assume(False)
    check(model, x)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("digits", []),
        ("fashion_cnn", ["data=digits"]),
        ("fashion_autoencoder", ["data=digits"]),
        ("fashion_resnet", ["data=digits"]),
        ("classify_images", ["data=digits"]),
        ("segmentation", ["scenes=4"]),
        ("char_lstm", [f"data={__file__}", "hidden=16"]),
        ("classify_table", ["data=table.csv", "label=kind"]),
        ("regress_table", ["data=table.csv", "label=price"]),
    ],
)
def test_a_bundled_network(name, arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "table.csv").write_text(
        "age,price,kind\n" + "".join(f"{n},{9 * n + 500},k{n % 3}\n" for n in range(30))
    )
    training = load_workflow(name).build([*arguments, "epochs=1"])
    training.initialize("numpy")
    if "table" in name or name == "digits":  # an epoch of the others takes long on numpy
        training.run()
    training.save("snapshot")
    assert CliRunner().invoke(app, ["export", "snapshot", "model.onnx"]).exit_code == 0
    x = training.data.validation.x[:3]
    x, proto = x / 255 if x.dtype == np.uint8 else x, onnx.load("model.onnx")
    assert_close(by_onnxruntime(proto, x), training.predict(x))
    again = u.load_model("model.onnx", "numpy")
    assert_close(again.predict(x), training.predict(x))
    metadata = {entry.key: json.loads(entry.value) for entry in proto.metadata_props}
    assert tuple(metadata.get("classes", ())) == (training.data.classes or ()) == (again.classes or ())
    if "table" in name:
        assert_close(again.predict("table.csv"), training.predict("table.csv"))


def test_a_regressor_that_ends_in_a_sigmoid_comes_back_as_one(tmp_path):
    pair = integers((9, 3), 4), integers((9, 1), 5) / 5
    training = u.Training(u.Dataset(pair), [u.FullyConnected(1), u.Sigmoid()], u.MeanSquaredError(), epochs=1)
    training.fit("numpy")
    training.as_model().export(tmp_path / "model.onnx")
    assert_close(u.load_model(tmp_path / "model.onnx", "numpy").evaluate(pair).rmse, training.evaluate(pair).rmse)


def test_sequences_of_any_length():
    data = u.Dataset((u.Sequences(integers((9, 5), 4), 1 + integers((9,), 5, int)), integers((9,), 2, int)))
    layers = [u.Embedding(4, 3), u.Conv(3, padding=1), u.Concat(u.GRU(2, "last", reverse=True), u.GlobalMaxPooling())]
    training = u.Training(data, layers, u.SoftmaxCrossEntropy(), epochs=1)
    training.fit("numpy")
    for steps in (2, 11):
        check(training.as_model(), integers((3, steps), 4), and_back=False)


def test_random_values_are_refused():
    with pytest.raises(VelesError, match="no operator for random values in operations1"):
        model_with(Operations(lambda x: x + ops.uniform(x.shape)), normal((2, 3))).as_onnx()


def test_a_layer_with_backends_of_its_own_is_named():
    class Double(u.Layer):
        def numpy_forward(self, x):
            return 2 * x

    with pytest.raises(VelesError, match=r"no operator for double1 \(Double\)"):
        model_with(Double(), normal((2, 3))).as_onnx()


def exported(function, sample=(6,)):
    return Model(build_network([Operations(function)]), u.MeanSquaredError(), Signature(sample), NUMPY, 2).as_onnx()


def recurrence(x, xp):
    state = xp.zeros((len(x), 2))
    for step in range(3):
        state = xp.tanh(x[:, step : step + 2] + state @ np.tri(2))
    return state


WITH_THE_BATCH_SIZE = {
    "a state of zeros": recurrence,
    "numpy's zeros": lambda x, xp: xp.concatenate([x, np.full((x.shape[0], 2), 0.5)], axis=1),
    "a mean": lambda x, xp: x - x.sum(0) / len(x) + x.mean(0) * x.std(0).max(),
    "arithmetic": lambda x, xp: x * (len(x) - 1) + 0.1 * len(x) + x.size + xp.maximum(x, len(x) - 23),
    "flip": lambda x, xp: xp.flip(x, 0),
    "roll": lambda x, xp: xp.roll(x, 1, 0) - xp.roll(x, (-1, 2), (0, 1)) * 2 + xp.roll(x, 1),
    "roll by indices": lambda x, xp: x[(xp.arange(len(x)) + 1) % len(x)],
    "the rows' numbers": lambda x, xp: x + xp.sin(xp.arange(len(x)) * 0.5)[:, None],
    "two views": lambda x, xp: xp.exp(xp.concatenate([x, -x]))[len(x) :],
    "pairs": lambda x, xp: (x[:, None] * x).reshape(len(x), len(x), 2, 3).sum(1),
    "a reshape across samples": lambda x, xp: x.reshape(6, len(x)).T,
}


@pytest.mark.parametrize("name", WITH_THE_BATCH_SIZE)
def test_a_forward_that_uses_the_size_of_the_batch(name):
    function = WITH_THE_BATCH_SIZE[name]
    proto = exported(lambda x: function(x, ops))
    for x in map(normal, [(1, 6), (2, 6), (3, 6), (40, 6)]):
        assert_close(by_onnxruntime(proto, x), function(x, np))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.stack([2 * row for row in x]),
        lambda x: x * (len(x) // 2),
        lambda x: x / min(len(x), 16),
        lambda x: x / min(len(x), 1000),
        lambda x: x / max(len(x) - 1, 1),
        lambda x: x - x.mean(0) if len(x) > 1 else x,
        lambda x: x + np.arange(len(x))[:, None],
        lambda x: ops.pad(x, [(0, 0), (0, len(x))]),
    ],
)
def test_what_is_not_linear_in_the_size_of_the_batch_is_refused(function):
    with pytest.raises(VelesError, match=r"what operations1 .* depends on the size of the batch"):
        exported(function)


STANDARD = {
    "functions": lambda x, xp: xp.asinh(x) + xp.log2(xp.cosh(x)) + xp.trunc(3 * x) + xp.hypot(x, xp.tan(x)) + x % -0.7,
    "angles": lambda x, xp: xp.atan2(xp.round(x), xp.round(x[:, ::-1])) + xp.copysign(x, xp.round(-x)),
    "sorts": lambda x, xp: xp.sort(x, axis=0) + xp.argsort(xp.round(x), stable=True),
    "the largest": lambda x, xp: ops.top_k(x, 2)[0] if xp is ops else np.sort(x)[:, :-3:-1],
    "a search": lambda x, xp: x + xp.searchsorted(np.linspace(-1, 1, 9), x),
    "running totals": lambda x, xp: xp.cumulative_sum(x, axis=0) + xp.cumulative_prod(x, axis=1),
    "a mirrored border": lambda x, xp: xp.tril(xp.pad(x, [(0, 0), (2, 8)], "symmetric"), 3),
}


@pytest.mark.parametrize("name", STANDARD)
def test_functions_of_the_array_api_standard(name):
    proto = exported(lambda x: STANDARD[name](x, ops))
    for x in map(normal, [(1, 6), (40, 6)]):
        assert_close(by_onnxruntime(proto, x), STANDARD[name](x, np))


def test_built_in_layers_need_no_arithmetic_on_shapes():
    x = normal((2, 4, 4, 2))
    layers = [u.Conv(3, 3), u.BatchNorm(), u.Flatten(), u.FullyConnected(8), u.Reshape((2, 4)), u.GRU(3, "last")]
    assert "Shape" not in {node.op_type for node in check(model_with(layers, x), x).graph.node}


class Slopes(u.Layer):
    """The gradient of a function of layers, and with `twice` that of its square."""

    def __init__(self, layers, twice=False):
        super().__init__()
        self.net, self.twice = u.Sequential(layers), twice

    def forward(self, x):
        slopes = grad(lambda x: ops.sum(ops.sin(self.net(x))))
        return grad(lambda x: ops.sum(slopes(x) ** 2))(x) if self.twice else slopes(x)


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
def test_the_gradient_of_a_network(name, twice):
    shape, make = NETWORKS[name]
    check(model_with([Slopes(make(), twice)], x := normal(shape)), x, and_back=False)


class Moves(u.Layer):
    def forward(self, x):
        return x[:, 1:3, 0] * x[:, ::-2, 1] * x[:, [3, 3], 2] * ops.roll(x, 1, 1)[:, :2, 1] * x[::-1, :2, 1]


def test_the_gradients_of_slices_and_lookups():
    for twice in (False, True):
        check(model_with([Slopes([Moves()], twice)], x := normal((2, 4, 3))), x)


ALONG_THE_TIME = {
    "differences": (lambda x: x[:, 1:] * x[:, :-1], True),
    "the first step": (lambda x: x * x[:, 0][:, None], True),
    "a convolution": (lambda x: ops.conv(x, normal((3, 4, 2)), padding=1), True),
    "a pool": (lambda x: ops.max_pool(x, 2, 1)[0], True),
    "attention": (lambda x: ops.attention(x[:, None], x[:, None], x[:, None], causal=True)[:, 0], True),
    "a scan": (lambda x: ops.scan(lambda h, x: (ops.tanh(h + x), h * x), x[:, 0], x, axis=1, reverse=True)[1], True),
    "a recurrent layer": (u.GRU(3), True),
    "the last step": (lambda x: x[:, -1], True),
    "the last steps": (lambda x: x[:, -6:], True),
    "a flip": (lambda x: x[:, ::-1] * x, True),
    "a class token": (lambda x: ops.concatenate([ops.ones((len(x), 1, 4)), x], 1), False),
    "a stride": (lambda x: ops.conv(x, normal((3, 4, 2)), stride=2), False),
    "an average": (lambda x: ops.avg_pool(x, 2), False),
}


@pytest.mark.parametrize("name", ALONG_THE_TIME)
def test_a_gradient_along_a_free_time_is_right_at_any_length_or_refused(name):
    function, exports = ALONG_THE_TIME[name]
    layer = type("Timed", (u.Layer,), {"forward": lambda self, x: self.function(x)})()
    layer.function = function
    layer(normal((2, 6, 4)), NUMPY)
    signature = Signature((6, 4), ragged=True)
    model = Model(build_network([Slopes([layer])]), u.MeanSquaredError(), signature, NUMPY, 2)
    if exports:
        for steps in (4, 9):
            assert_close(by_onnxruntime(model.as_onnx(), x := normal((2, steps, 4))), np.asarray(model.predict(x)))
    else:
        with pytest.raises(VelesError, match="free time"):
            model.as_onnx()


def test_wide_and_narrow_types_keep_their_values():
    def mixed(x):
        short = (x * 1e4).astype(np.int32).astype(np.int16)
        large = (x * 100).astype(np.int64) * 2**33 // 3 + short.sum(1, keepdims=True)
        return ((large % 1000).astype(np.float64) + (x.astype(np.float64) + 1e10 - 1e10)).astype(np.float32)

    x = 3 * normal((2, 6))
    assert_close(by_onnxruntime(exported(mixed), x), mixed(x), tolerance=1e-7)


def test_a_model_in_float64_gives_a_file_of_doubles(tmp_path):
    x = np.random.default_rng(0).standard_normal((20, 6, 6, 1))
    layers = [u.Conv(3), u.BatchNorm(), u.Gelu(), u.AvgPooling(2), u.FullyConnected(1)]
    training = u.Training(u.Dataset((x, x[:, 0, 0]), normalize=True), layers, u.MeanSquaredError(), epochs=1)
    training.fit(NUMPY, precision="float64")
    training.save(snapshot := str(tmp_path / "model.safetensors"))
    onnx.checker.check_model(proto := u.load_model(snapshot, NUMPY).as_onnx(), full_check=True)
    assert_close(model_of(proto, NUMPY, 2).predict(x), training.predict(x), tolerance=1e-11)
    CliRunner().invoke(app, ["export", snapshot, file := str(tmp_path / "single.onnx"), "--precision", "float32"])
    assert_close(by_onnxruntime(onnx.load(file), x), training.predict(x))
