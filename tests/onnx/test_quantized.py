"""Quantized files, against onnxruntime and against sums in int64."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static

from tests.backends import open_backend
from tests.onnx.graphs import by_onnxruntime, model_from, normal, parsed
from veles_lite.ops.narrow import IntegerConv, IntegerMatMul
from veles_lite.units import load_model

SLOW = pytest.mark.slow
LABELS = ["numpy", "cpu", *(pytest.param(label, marks=SLOW) for label in ("cpu-width8", "opencl", "cuda"))]
TYPES = {"uint8": QuantType.QUInt8, "int8": QuantType.QInt8}
NET = """net (float[N, 3, 9, 9] x) => (float[N, 7] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, first, bias)  b = Relu (a)
    c = Conv <strides = [2, 2], pads = [1, 0, 1, 2]> (b, second)
    d = Conv <group = 8, pads = [1, 1, 1, 1]> (c, depthwise)
    sum = Add (c, d)  mean = GlobalAveragePool (sum)  gate = Sigmoid (mean)  gated = Mul (sum, gate)
    e = Reshape (gated, rows)  f = MatMul (e, dense)  y = Gemm <transB = 1> (f, last, shift)
}"""
WEIGHTS = {"first": (8, 3, 3, 3), "bias": (8,), "second": (8, 8, 3, 3), "depthwise": (8, 1, 3, 3)}
WEIGHTS |= {"dense": (200, 18), "last": (7, 18), "shift": (7,)}


@pytest.fixture
def byte_products(monkeypatch):
    """Gathers the kinds of those that the compiler makes."""
    made = []
    for module, kind in ("unfolding", IntegerConv), ("byte_products", IntegerMatMul):
        monkeypatch.setattr(
            f"veles_lite.compiler.{module}.{kind.__name__}",
            lambda *own, kind=kind: made.append(kind) or kind(*own),
        )
    return made


def random_bytes(dtype, *shape):
    return np.random.default_rng(shape).integers(256, size=shape).astype(dtype)


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(
    ("form", "activations", "weights", "per_channel"),
    [
        ("dynamic", "uint8", "uint8", False),
        ("QDQ", "int8", "int8", True),
        ("QOperator", "uint8", "int8", True),
        pytest.param("QDQ", "uint8", "uint8", True, marks=SLOW),
        pytest.param("QDQ", "uint8", "int8", False, marks=SLOW),
        pytest.param("QOperator", "int8", "int8", False, marks=SLOW),
    ],
)
def test_files_from_onnxruntimes_quantizer(label, form, activations, weights, per_channel, tmp_path, byte_products):
    plain, file, x = tmp_path / "plain.onnx", tmp_path / "bytes.onnx", normal(5, 3, 9, 9)
    constants = {name: normal(*shape) / 4 for name, shape in WEIGHTS.items()}
    onnx.save(parsed(NET, rows=np.array([-1, 200]), **constants), plain)
    # With all 8 bits, onnxruntime's own sums saturate on AVX2.
    options = {"weight_type": TYPES[weights], "per_channel": per_channel, "reduce_range": True}
    if form == "dynamic":
        quantize_dynamic(plain, file, **options)
    else:
        feeds = iter([{"x": x}])
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        quantize_static(plain, file, reader, QuantFormat[form], activation_type=TYPES[activations], **options)
    if form == "QOperator":
        assert sum(node.op_type.startswith(("QLinear", "QGemm")) for node in onnx.load(file).graph.node) == 9
    device = open_backend(label)
    ours, theirs = load_model(file, device).predict(x), by_onnxruntime(file, {"x": x})["y"]
    errors = np.abs(ours - theirs).max(axis=1) / np.abs(theirs).max()
    # Static files also round sums of floats, whose last bit may move a sample's activation to the next level.
    assert np.median(errors) <= 1e-5
    assert errors.max() <= (1e-5 if form == "dynamic" else 0.02)
    assert {*byte_products} == (set() if label == "cuda" else {IntegerConv, IntegerMatMul})


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8")])
def test_products_are_exact_past_the_digits_of_floats(label, left, right):
    x, weights = random_bytes(left, 3, 1501), random_bytes(right, 1501, 5)
    x[0], weights[:, 0], weights[:, 1] = np.iinfo(left).max, np.iinfo(right).min, np.iinfo(right).max
    rows, columns = np.array([np.iinfo(left).min, 3, 100], left), random_bytes(right, 5)
    columns[0] = np.iinfo(right).max
    text = f"""net ({left}[3, 1501] x, {right}[1501, 5] given) => (int32[3, 5] y, int32[3, 5] z) {{
        y = MatMulInteger (x, weights, rows, columns)  z = MatMulInteger (x, given, rows, columns)
    }}"""
    model = model_from(text, device=open_backend(label), weights=weights, rows=rows, columns=columns)
    expected = (x.astype(int) - rows[:, None]) @ (weights.astype(int) - columns)
    assert expected[0, 0] != int(np.float32(expected[0, 0]))
    for y in model.run({"x": x, "given": weights}).values():
        np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(
    ("shape", "kernel", "attributes"),
    [
        ((2, 130, 5, 6), (5, 130, 3, 3), "pads = [1, 2, 0, 1]"),
        ((2, 64, 12, 12), (32, 32, 3, 3), "group = 2, pads = [1, 1, 1, 1]"),
        pytest.param((1, 5, 17, 18), (5, 1, 16, 16), "group = 5, pads = [1, 0, 0, 1]", marks=SLOW),
        pytest.param((1, 5, 24, 24), (5, 1, 23, 23), "group = 5", marks=SLOW),
        ((2, 6, 11), (4, 6, 3), "dilations = [2], pads = [2, 1]"),
        pytest.param((1, 20, 4, 4), (1, 20, 1, 1), "strides = [1, 1]", marks=SLOW),
        pytest.param((1, 1, 40, 40), (1, 1, 3, 3), 'auto_pad = "SAME_UPPER"', marks=SLOW),
        pytest.param((1, 1, 40, 40), (2, 1, 5, 5), 'auto_pad = "SAME_UPPER"', marks=SLOW),
        pytest.param((1, 4, 3, 4, 5), (3, 4, 2, 2, 2), "pads = [1, 0, 1, 0, 1, 1]", marks=SLOW),
    ],
)
def test_convolutions_are_exact(label, shape, kernel, attributes):
    x, weights = random_bytes("uint8", *shape) | 128, random_bytes("uint8", *kernel) | 128
    text = f"net (uint8{[*shape]} x) => (int32[{', '.join('?' * len(shape))}] y) {{"
    text += f"y = ConvInteger <{attributes}> (x, weights, zero, own_zero) }}"
    constants = {"weights": weights, "zero": np.array(7, np.uint8), "own_zero": np.array(2, np.uint8)}
    ours = model_from(text, device=open_backend(label), **constants).run({"x": x})["y"]
    np.testing.assert_array_equal(ours, by_onnxruntime(parsed(text, **constants), {"x": x})["y"])


def test_a_quantized_file_in_every_precision():
    x, weights = random_bytes("uint8", 3, 32), random_bytes("int8", 32, 5)
    model = model_from("net (uint8[N, 32] x) => (int32[N, 5] y) { y = MatMulInteger (x, w) }", device="cpu", w=weights)
    for precision in ("bfloat16", "tf32", "float64"):
        np.testing.assert_array_equal(model.in_precision(precision).predict(x), x.astype(int) @ weights)
