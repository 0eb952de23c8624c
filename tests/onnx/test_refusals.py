"""Files and inputs that can't be run get one clear line, and take no memory first."""

import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from PIL import Image
from typer.testing import CliRunner

from tests.onnx.graphs import by_onnxruntime, model_from, normal, parsed
from veles_lite import BadFormatError, open_device
from veles_lite import units as u
from veles_lite.cli.app import app
from veles_lite.models.imported import model_of
from veles_lite.testing import assert_close

NUMPY, HEAD = open_device("numpy"), "net (float[N, 2, 8, 8] x) => (float[N, C, H, W] y)"


def test_one_error_lists_all_that_is_missing():
    with pytest.raises(BadFormatError) as caught:
        model_from(
            """net (float[N, 4, 4] x, float16[N] h, bool c) => (float[N] y, float[N] z) {
                a = Unique (x)  b = com.example.Magic (a)  y = Gelu <approximate = "fast"> (b)
                z = If (c) <then_branch = t () => (float[N] t) { t = RandomNormalLike (a) },
                            else_branch = e () => (float[N] e) { e = Relu <leak = 1> (a) }>
            }"""
        )
    reasons = [
        "an input of float16",
        "Unique",
        "com.example.Magic",
        "Gelu with approximate=fast",
        "RandomNormalLike",
    ]
    assert str(caught.value).endswith(f": {'; '.join(reasons)}; Relu with leak.")


LOOP = "y = Loop (s, , x) <body = b (int64 i, bool c, float v) => (bool c, float v) {}>"


@pytest.mark.parametrize(
    ("body", "values"),
    [
        ("y = Pad (x, s)", [0, 10**8, 0, 0, 0, 0, 0, 0]),
        ('y = Pad <mode = "edge"> (x, s)', [0, 0, 10**5, 10**5, 0, 0, 0, 0]),
        ("y = Resize (x, , s)", np.float32([1, 1, 1e7, 1e3])),
        ("y = Resize (x, , s)", np.float32([1, 1, 1e4, 1e4])),
        ("y = Tile (x, s)", [1, 10**4, 10**3, 10**3]),
        ("y = Expand (x, s)", [10**8, 1, 1, 1, 1]),
        ("c = ConstantOfShape (s)  y = Add (x, c)", [10**9, 1, 1, 1, 1]),
        ("c = ConstantOfShape (s)  t = Transpose (c)  m = MatMul (c, t)  y = Add (x, m)", [10**5, 1]),
        ("c = ConstantOfShape (s)  t = Transpose (c)  m = Add (c, t)  y = Add (x, m)", [10**5, 1]),
        ("c = ConstantOfShape (s)  d = Det (c)  y = Add (x, d)", [10**4, 10**4]),
        ("z = Sub (s, s)  o = Div (s, s)  r = Range (z, s, o)  y = Gather (x, r)", 10**9),
        ("w = MelWeightMatrix (s, s, s, f, f)  y = Add (x, w)", 10**5),
        ("w = HannWindow (s)  y = Add (x, w)", 10**9),
        ("y = Conv <pads = [60000, 60000, 0, 0]> (x, s)", normal(1, 2, 1, 1)),
        ("y = MaxPool <kernel_shape = [60000, 2], pads = [59999, 0, 59999, 0]> (x)", 0),
        ("y = AveragePool <kernel_shape = [2, 2], pads = [1000000000, 0, 0, 0]> (x)", 0),
        (LOOP, 10**15),
    ],
)
def test_a_tiny_file_takes_no_gigabytes(body, values):
    tracemalloc.start()
    try:
        with pytest.raises(BadFormatError, match=r"limit (is|for)|over \d"):
            model_from(f"{HEAD} <float f = {{1}}> {{ {body} }}", s=np.array(values)).predict(normal(3, 2, 8, 8))
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()


def recursive(proto):
    call = helper.make_node("Again", ["x"], ["y"], domain="own")
    proto.graph.node[0].CopyFrom(call)
    proto.functions.append(helper.make_function("own", "Again", ["x"], ["y"], [call], []))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: p.graph.initializer[0].dims.append(5), "the data of its tensor 'w' doesn't fit"),
        (lambda p: p.graph.initializer[0].dims.append(-1), "the data of its tensor 'w' doesn't fit"),
        (lambda p: setattr(p.graph.initializer[0], "data_type", 99), "the data of its tensor 'w' doesn't fit"),
        (lambda p: setattr(p.graph.initializer[0], "data_location", TensorProto.EXTERNAL), "wasn't loaded"),
        (lambda p: p.graph.node.reverse(), "unsorted: its Relu node 'y' takes 'a'"),
        (lambda p: p.graph.node.pop(), "nothing gives its output 'y'"),
        (lambda p: p.graph.node[0].input.pop(), "its Add node 'a' has 1 inputs"),
        (lambda p: p.graph.node[0].input.append("w"), "its Add node 'a' has 3 inputs"),
        (lambda p: p.graph.input[0].type.tensor_type.shape.dim[3].__setattr__("dim_value", 7), "is \\?×2×8×7"),
        (lambda p: helper.set_model_props(p, {"veles_lite_signature": "[" * 10**5}), "metadata .* is damaged"),
        (lambda p: helper.set_model_props(p, {"classes": "[" * 10**5}), "metadata classes is damaged"),
        (recursive, "nests over 24"),
    ],
)
def test_a_damaged_file(damage, message):
    damage(proto := parsed(f"{HEAD} {{ a = Add (x, w)  y = Relu (a) }}", w=normal(8)))
    with pytest.raises(BadFormatError, match=message) as caught:
        model_of(proto, NUMPY, 2).run({"x": normal(1, 2, 8, 8)})
    assert "\n" not in str(caught.value)


def test_classes_that_are_none_are_passed_over():
    helper.set_model_props(proto := parsed(f"{HEAD} {{ y = Relu (x) }}"), {"classes": "cat, dog"})
    assert model_of(proto, NUMPY, 2).classes is None


@pytest.mark.parametrize("name", ["gru", "convnet", "lstm"])
def test_changed_bytes_end_in_no_traceback(name, tmp_path):
    whole, random, refused = (Path(__file__).parent / f"keras/{name}.onnx").read_bytes(), np.random.default_rng(0), 0
    for _ in range(30):
        content = bytearray(whole)
        content[random.integers(len(content))] = random.integers(256)
        (tmp_path / "a.onnx").write_bytes(content)
        try:
            u.load_model(tmp_path / "a.onnx", "numpy").predict(normal(2, *((8, 8) if name == "convnet" else (6,)), 3))
        except BadFormatError:
            refused += 1
    assert refused > 2


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"ids": [[1]]}, r"also needs 'scale' \(\?\)"),
        ({"idz": [[1]], "scale": [1]}, "no input 'idz'. Did you mean 'ids'"),
        ({"ids": [1], "scale": [1]}, r"its input 'ids' is \?×\?, not 1. For one sample"),
        ({"ids": [[1.5]], "scale": [1]}, "is int64, which can't hold 1.5"),
        ({"ids": [[2**40]], "scale": [1]}, "an index is out of the range of an axis of size 5"),
        ({"ids": [[2**20]], "scale": [2**20]}, "an index is out of the range of an axis of size 5"),
        ({"ids": [[3]], "scale": [2]}, "in its Gather node 'y', an index is out of the range of an axis of size 5"),
        ({"ids": [[1, 1]], "scale": [1, 1, 1]}, "its Mul node 'p' can't take inputs of 1×2 and 3"),
    ],
)
def test_inputs_that_dont_fit(inputs, message):
    text = "net (int64[N, T] ids, int64[T] scale) => (float[N, T] y) { p = Mul (ids, scale)  y = Gather (w, p) }"
    with pytest.raises(BadFormatError, match=message):
        model_from(text, w=normal(5)).run(inputs)


def test_images_need_the_sizes_that_a_file_leaves_free():
    proto, image = (
        parsed("net (float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Abs (x) }"),
        Image.new("RGB", (4, 4), "red"),
    )
    assert model_of(proto, NUMPY, 2).predict(image).shape == (1, 3, 4, 4)
    pooled = parsed("net (float[N, 3, H, W] x) => (float[N, 3, 1, 1] y) { y = GlobalAveragePool (x) }")
    with pytest.raises(BadFormatError, match=r"its samples are 3×\?×\?\. For images, give their sizes: shape="):
        model_of(pooled, NUMPY, 2).predict(image)
    assert model_of(proto, NUMPY, 2, (3, 1, 2)).predict(image).tolist() == [[[[1, 1]], [[0, 0]], [[0, 0]]]]


def test_recurrent_weights_that_dont_fit():
    text = "net (float[T, N, 2] x) => (float[T, 1, N, 3] y) { y = RNN <hidden_size = 3> (x, w, r) }"
    with pytest.raises(BadFormatError, match="its input 2 must be 1×4×2"):
        model_from(text, w=normal(1, 3, 2), r=normal(1, 3, 4)).predict(normal(5, 2, 2))


def test_a_shape_that_the_data_decides():
    with pytest.raises(BadFormatError, match="NonZero whose size the data decides"):
        model_from("net (float[N, 3] x) => (int64[2, K] y) { y = NonZero (x) }").predict(normal(2, 3))


def test_a_file_that_scales_its_own_pixels(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    body = "a = Mul (x, k)  y = ReduceMean <axes = [1, 2], keepdims = 0> (a)"
    text = f"net (float[N, 4, 4, 3] x) => (float[N, 3] y) {{ {body} }}"
    onnx.save(parsed(text, 13, k=np.array(1 / 255, np.float32)), "a.onnx")
    pixels = np.random.default_rng(0).integers(256, size=(8, 4, 4, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{number % 2}/{number}.png")
    expected = by_onnxruntime("a.onnx", {"x": pixels.astype(np.float32)})["y"]

    model = u.load_model("a.onnx", "numpy")
    assert_close(model.predict(pixels.astype(np.float32)), expected)
    assert not caplog.text
    model.predict("photos/0/0.png")
    assert "begins by dividing by 255" in caplog.text
    assert "input_range=(0, 255)" in caplog.text

    caplog.clear()
    model = u.load_model("a.onnx", "numpy", batch_size=3, input_range=(0, 255))
    for x in (pixels, pixels.astype(np.float32), [*map(Image.fromarray, pixels)]):
        assert_close(model.predict(x), expected)
    data = u.load_dataset("photos", preprocessing=model.preprocessing)
    training = u.Training(data, model.network(), u.SoftmaxCrossEntropy())
    training.initialize("numpy")
    assert_close(training.predict(pixels), np.exp(expected) / np.exp(expected).sum(1, keepdims=True))
    command = "predict a.onnx photos/0/0.png --out y.npy --input-range 0,255 --device numpy"
    assert CliRunner().invoke(app, command).exit_code == 0
    assert_close(np.load("y.npy"), expected[:1])
    assert not caplog.text


def test_an_output_without_a_value():
    with pytest.raises(BadFormatError, match="an output without a value"):
        model_from('g (float[N, 3] x) => (float[N, 3] y) { y = Identity("") }').predict(normal(2, 3))


def test_more_axes_than_numpy_has():
    shape = f"s = Constant<value_ints = {[1] * 48}>()"
    with pytest.raises(BadFormatError, match=r"Expand.*dimensions"):
        model_from(f"g (float[N, 3] x) => (float[N, 3] y) {{ {shape} y = Expand(x, s) }}").predict(normal(2, 3))
