"""What ONNX's node suite checks only weakly or not at all, with random values against onnxruntime or PyTorch."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

from tests.onnx import torch_nets
from tests.onnx.graphs import check_against_onnxruntime, model_from, normal, operations_of, parsed
from veles_lite import open_device
from veles_lite.models.imported import GraphModel, model_of
from veles_lite.onnx import backend
from veles_lite.testing import assert_close

NUMPY = open_device("numpy")
TYPES = {"f": "float", "i": "int64", "b": "bool"}


def check(body, opset=20, gives="float y", constants=(), **inputs):
    """It gives the model. No input is a constant."""
    types = {name: "int32" if x.dtype == np.int32 else TYPES[x.dtype.kind] for name, x in inputs.items()}
    takes = ", ".join(f"{types[name]}{[*x.shape] or ''} {name}" for name, x in inputs.items())
    proto = parsed(f"net ({takes}, float unused) => ({gives}) {{ {body} }}", opset, **dict(constants))
    for output in proto.graph.output:
        output.type.tensor_type.ClearField("shape")
    model = model_of(proto, NUMPY, 2)
    check_against_onnxruntime(model, proto, inputs | {"unused": np.zeros((), np.float32)})
    return model


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("seed", range(6))
def test_windows(rank, seed):
    random = np.random.default_rng([seed, rank])
    kernel, strides, dilations = (random.integers(low, high, rank) for low, high in ((2, 4), (1, 4), (1, 3)))
    pads, x = random.integers(0, 2, 2 * rank).tolist(), normal(2, 4, *random.integers(5, 8, rank))
    window = f"kernel_shape = {kernel.tolist()}, strides = {strides.tolist()}, pads = {pads}"
    dilated = f"{window}, dilations = {dilations.tolist()}"
    check(f"y = Conv <{dilated}, group = 2> (x, w, b)", x=x, w=normal(6, 2, *kernel), b=normal(6))
    extra = f"output_padding = {random.integers(strides).tolist()}"
    check(f"y = ConvTranspose <{dilated}, {extra}, group = 2> (x, w, b)", x=x, w=normal(4, 3, *kernel), b=normal(6))
    check(f"y = MaxPool <{dilated}, ceil_mode = {seed % 2}> (x)", x=x)
    check(f"y = AveragePool <{window}, ceil_mode = {seed % 2}, count_include_pad = {seed // 3}> (x)", x=x)
    if rank < 3:
        check(f"y, i = MaxPool <{dilated}> (x)", gives="float y, int64 i", x=x)


@pytest.mark.parametrize("lengths", ["", "n"])
@pytest.mark.parametrize(
    ("kind", "gates", "more", "tuned"),
    [
        ("RNN", 1, "", 2),
        ("RNN", 1, ', activations = ["Relu", "Softsign"], clip = 1.5', 0),
        ("GRU", 3, ", linear_before_reset = 1", 2),
        ("GRU", 3, "", 0),
        ("LSTM", 4, "", 2),
        ("LSTM", 4, ", clip = 9.0", 0),
    ],
)
def test_recurrent_operators_with_first_states_and_lengths(kind, gates, more, tuned, lengths):
    inputs = {"x": normal(5, 3, 2), "w": normal(2, 4 * gates, 2), "r": normal(2, 4 * gates, 4) / 2}
    inputs |= {"b": normal(2, 8 * gates), "n": np.int32([5, 0, 3]), "h": normal(2, 3, 4), "c": normal(2, 3, 4, seed=1)}
    cell, peepholes = ", c" * (kind == "LSTM"), ", p" * (kind == "LSTM" and not tuned)
    node = f'{kind} <hidden_size = 4, direction = "bidirectional"{more}> (x, w, r, b, {lengths}, h{cell}{peepholes})'
    gives = "float y, float last" + ", float cell" * bool(cell)
    model = check(f"{gives.replace('float ', '')} = {node}", gives=gives, p=normal(2, 12), **inputs)
    assert operations_of(model)["Recur"] == tuned


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("bii->b", [(2, 3, 3)]),
        ("i,j", [(3,), (4,)]),
        ("Ba,aA", [(2, 3), (3, 4)]),
        ("abc,cd->d", [(2, 3, 4), (4, 2)]),
    ],
)
def test_einsum(equation, shapes):
    inputs = {f"x{place}": normal(*shape) for place, shape in enumerate(shapes)}
    (y,) = backend.run_node(helper.make_node("Einsum", [*inputs], ["y"], equation=equation), inputs.values(), "numpy")
    assert_close(y, np.einsum(equation, *inputs.values()))


@pytest.mark.parametrize("k", [3, 11])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_with_ties(k, largest):
    body, x = f"y, i = TopK <axis = 1, largest = {largest}> (x, k)", normal(2, 13, 3).round()
    check(body, gives="float y, int64 i", x=x, k=np.array([k]))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Softmax (x)"),
        (11, "y = LogSoftmax <axis = 2> (x)"),
        (9, "y = Slice <starts = [1, -3], ends = [9, -1], axes = [1, 3]> (x)"),
        (9, "y = Pad <pads = [0, 1, 0, 2, 0, 0, 1, 0], value = 1.5> (x)"),
        (9, "y = Clip <min = -0.5> (x)"),
        (9, "a, y = Split <axis = 3, split = [1, 4]> (x)"),
        (11, "a = Unsqueeze <axes = [0, -1]> (x)  y = Squeeze <axes = [0]> (a)"),
        (11, "y = ReduceSum <axes = [1, -1], keepdims = 0> (x)"),
        (7, 'y = Upsample <scales = [1.0, 1.0, 2.0, 1.5], mode = "nearest"> (x)'),
        (7, 'y = Upsample <scales = [1.0, 1.0, 2.0, 3.0], mode = "linear"> (x)'),
        (9, "y, i = TopK <k = 2> (x)"),
    ],
)
def test_old_operator_sets(opset, body):
    check(body, opset, x=normal(2, 3, 4, 5))


def test_broadcasting_by_axis_before_operator_set_7():
    node = helper.make_node("Add", ["a", "b"], ["y"], broadcast=1, axis=1)
    a, b = normal(2, 3, 4), normal(3)
    assert_close(backend.run_node(node, [a, b], "numpy", opset_version=6)[0], a + b[:, None])


@pytest.mark.parametrize("kind", ["Atan", "Asin", "Acos", "Sinh", "Asinh", "Acosh", "Atanh"])
def test_composed_functions_keep_their_digits(kind):
    x = np.float32([0, *np.geomspace(1e-6, 80 if kind == "Sinh" else 1e30, 500), *np.linspace(0, 3, 301)])
    (y,) = backend.run_node(helper.make_node(kind, ["x"], ["y"]), [x := np.hstack([x, -x])], "numpy")
    np.testing.assert_allclose(y, getattr(torch, kind.lower())(torch.tensor(x).double()), rtol=1e-6)


def test_erfc_as_tf2onnx_writes_it():
    model, x = model_from("net (float[N, 3] x) => (float[N, 3] y) { y = Erfc (x) }"), normal(2, 3)
    assert_close(model.predict(x), torch.erfc(torch.tensor(x)))


def test_a_branch_that_the_data_decides():
    body = """s = ReduceSum <keepdims = 0> (x)  c = Greater (s, zero)
        y = If (c) <then_branch = a () => (float[2, 3] t) { t = Neg (x) },
                    else_branch = b () => (float[2, 3] e) { e = Exp (x) }>"""
    for sign in (1, -1):
        check(body, constants={"zero": np.zeros((), np.float32)}, x=sign * np.abs(normal(2, 3)))


def test_sequences_and_the_files_own_functions():
    proto = parsed(
        """net (float[3, 4] x) => (float[3, 4] y) { a = own.Turn <slope = 0.5> (x)  y = own.Turn <slope = 3.0> (a) }
        <domain: "own", opset_import: ["": 20]> Turn <slope> (x) => (y) {
            rows = SplitToSequence (x)  zero = Constant <value_int = 0> ()  first = SequenceAt (rows, zero)
            rest = SequenceErase (rows, zero)  turned = SequenceInsert (rest, first)
            whole = ConcatFromSequence <axis = 0> (turned)  y = LeakyRelu <alpha: float = @slope> (whole)
        }"""
    )
    proto.opset_import.append(helper.make_opsetid("own", 1))
    check_against_onnxruntime(model_of(proto, NUMPY, 2), proto, {"x": normal(3, 4)})


def test_an_operator_that_we_lack_is_computed_on_constants():
    check("d = HannWindow (n)  y = Mul (x, d)", constants={"n": np.array(3)}, x=normal(2, 3))


NORM = "m = ReduceMean <axes = [-1]> (x)  d = Sub (x, m)  s = Mul (d, d)  v = ReduceMean <axes = [{}]> (s)"
NORM += "  e = Add (v, tiny)  r = Sqrt (e)  n = Div (d, r)  g = Mul (n, {})  y = Add (g, w)"
SCORES = "t = Transpose <perm = [0, 1, 3, 2]> (x)  s = MatMul (x, t)  {}"
SCORES += "  p = Softmax <axis = {}> (m)  y = MatMul (p, x)"


@pytest.mark.parametrize(
    ("body", "operation", "count"),
    [
        (NORM.format(-1, "w"), "LayerNorm", 1),
        (NORM.format(-1, "x"), "LayerNorm", 1),
        (NORM.format(-2, "w"), "LayerNorm", 0),
        (SCORES.format("m = Div (s, root)", -1), "Attention", 1),
        (SCORES.format("a = Mul (half, s)  m = Add (w, a)", 3), "Attention", 1),
        (SCORES.format("a = Where (seen, s, low)  m = Add (a, w)", 3), "Attention", 1),
        (SCORES.format("m = Where (seen, low, s)", 3), "Attention", 1),
        (SCORES.format("a = Add (s, w)  m = Mul (a, half)", 3), "Attention", 0),
        (SCORES.format("m = Where (seen, s, half)", 3), "Attention", 0),
        (SCORES.format("m = Identity (s)", 2), "Attention", 0),
        ("a = Div (x, root)  e = Erf (a)  g = Add (e, one)  h = Mul (x, half)  y = Mul (h, g)", "divide", 0),
        ("a = Div (x, half)  e = Erf (a)  g = Add (e, one)  h = Mul (x, half)  y = Mul (h, g)", "divide", 1),
    ],
)
def test_what_is_recognised_and_what_only_looks_like_it(body, operation, count):
    numbers = {"tiny": 0.01, "root": 2**0.5, "half": 0.5, "one": 1, "low": np.finfo(np.float32).min}
    constants = {name: np.array(number, np.float32) for name, number in numbers.items()}
    model = check(body, 13, constants=constants, x=normal(2, 3, 4, 4), w=normal(4), seen=np.tri(4, dtype=bool))
    assert operations_of(model)[operation] == count


@pytest.mark.parametrize("kind", [torch_nets.ResidualNet, torch_nets.DepthwiseNet, torch_nets.UNet])
def test_a_chain_of_convolutions_is_transposed_only_at_its_ends(kind, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        torch_nets.exported(kind, tmp_path / "a.onnx", False, None)
    proto = onnx.load(tmp_path / "a.onnx")
    proto.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "rows"
    model = model_of(proto, NUMPY, 2)
    assert isinstance(model, GraphModel)
    check_against_onnxruntime(model, proto, {"x": torch_nets.example(kind, 2).numpy()})
    # The input's, and that of a U-Net's output or of a dense layer's weights.
    assert operations_of(model)["Transpose"] == 2


@pytest.mark.parametrize("label", ["numpy", "cpu"])
def test_int64_and_double_are_exact(label):
    text = """net (int64[N] x, double[N] t) => (int64[N] square, int64 total, int64[N] hours, double[N] later)
        <float two = {2}, double hour = {3600}> {
        square = Pow (x, two)  total = Einsum <equation = "i->"> (x)  later = Add (t, w)
        a = Cast <to = 11> (x)  b = Div (a, hour)  c = Floor (b)  hours = Cast <to = 7> (c)
    }"""
    x, t, w = np.array([4097, 1_700_006_399, -(2**31)]), np.full(3, 1e5), np.array([1e-3, 0.1, 1 / 3])
    results = model_from(text, device=label, w=w).run({"x": x, "t": t})
    assert [y.tolist() for y in results.values()] == [y.tolist() for y in (x**2, x.sum(), x // 3600, t + w)]


def test_determinants_and_fourier_transforms():
    check("y = Det (x)", x=normal(2, 3, 5, 5))
    sizes = {"n": np.array(12), "a": np.array(1), "step": np.array(3)}
    for parts in (1, 2):
        x = normal(2, 9, 4, parts)
        check("y = DFT (x)", x=x)
        check("y = DFT (x)", opset=17, x=x)
        check("y = DFT <inverse = 1> (x, n, a)", constants=sizes, x=x)
    check("y = DFT <onesided = 1> (x, n, a)", constants=sizes, x=normal(2, 20, 1))
    check("y = STFT (x, step, w)", constants=sizes, x=normal(2, 40, 1), w=normal(8))
    check("y = STFT <onesided = 0> (x, step, , n)", constants=sizes, x=normal(2, 40, 1))


def test_a_scatter_by_product_takes_no_memory_for_each_pair():
    places = np.random.default_rng(0).integers(-9000, 9000, 50_000)
    places[:300] = 7
    factors = 1 + normal(50_000) / 50
    check('y = ScatterElements <reduction = "mul"> (x, i, v)', x=normal(100_000), i=places, v=factors)
