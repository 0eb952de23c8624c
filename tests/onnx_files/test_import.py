"""Files that others wrote: ONNX's own cases, and PyTorch's exports."""

import re
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import node_cases
import numpy as np
import onnx
import pytest
import torch
import torch_nets
from backends import KERNEL_BACKENDS, open_backend
from node_cases import OPERATORS
from onnx import parser
from PIL import Image
from torch import nn
from typer.testing import CliRunner

from veles_lite import BadFormatError, GraphError
from veles_lite import units as u
from veles_lite.cli.app import app
from veles_lite.testing import assert_close

# What docs/onnx.md says is refused.
REFUSED = [
    r"BatchNormalization with training_mode=1",
    r"Dropout in training mode",
    r"GRU with linear_before_reset=0",
    r"LSTM with peepholes",
    r"MaxPool with storage_order=1",
    r"MaxUnpool with indices that no MaxPool made",
    r"(Pad|Slice) that leaves no values",
    r"Resize with (antialias=1|keep_aspect_ratio_policy=\w+|coordinate_transformation_mode=tf_crop_and_resize)",
    r"Resize with align_corners and a scale that gives no whole size",
    r"ScatterElements other than to add floats",
    r"ScatterND (other than unpooling|with reduction=\w+)",
]
SWEEP = pytest.mark.sweep


def run_node_cases(label, operators, most=None):
    passed, device = Counter(), open_backend(label)
    for name, case in node_cases.cases().items():
        kind = case.model.graph.node[0].op_type
        if kind in operators and passed[kind] != most:
            reason = node_cases.attempt(case, device)
            assert reason is None or all(re.fullmatch("|".join(REFUSED), part) for part in reason.split("; ")), name
            passed[kind] += reason is None
    return passed


def test_each_node_case_passes_or_is_refused_for_a_listed_reason():
    assert run_node_cases("numpy", OPERATORS).total() >= 450


@pytest.mark.parametrize("label", ["cpu", "opencl", "opencl-gpu", "cuda"])
@pytest.mark.parametrize("most", [1, pytest.param(None, marks=SWEEP)])
def test_the_node_cases_on_devices(label, most):
    operators = ["ConvTranspose", "LSTM", "Mul", "Resize", "Transpose"] if most else OPERATORS
    assert run_node_cases(label, operators, most) == run_node_cases("numpy", operators, most)


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    @cache
    def exported(kind, dynamo=False, batch=None):
        path = tmp_path_factory.mktemp("onnx") / "model.onnx"
        with warnings.catch_warnings(action="ignore"):
            return torch_nets.exported(kind, path, dynamo, batch), path

    return exported


def check(net, path, device, count=5):
    x, model = torch_nets.example(type(net), count), u.load_model(path, device, batch_size=3)
    assert_close(model.predict(x.numpy()), net(x).detach())
    return model


@pytest.mark.parametrize(
    ("kind", "dynamo", "batch"),
    [
        pytest.param(kind, dynamo, batch, marks=[SWEEP] * bool(dynamo and batch))
        for kind in torch_nets.NETS
        for dynamo in (False, True)
        for batch in (None, 1)
        if dynamo or kind is not torch_nets.SegNet  # the older exporter can't unpool
    ],
)
def test_pytorchs_exports(export, kind, dynamo, batch):
    model = check(*export(kind, dynamo, batch), "numpy")
    weighted = [place for place, layer in enumerate(model.layers) if layer.tensors()]
    assert not any(isinstance(layer, u.Transpose) for layer in model.layers[weighted[0] : weighted[-1]])


@pytest.mark.parametrize("label", ["cpu", *(pytest.param(label, marks=SWEEP) for label in KERNEL_BACKENDS[1:])])
@pytest.mark.parametrize(
    "kind",
    [kind if kind is torch_nets.ResidualNet else pytest.param(kind, marks=SWEEP) for kind in torch_nets.NETS],
)
def test_pytorchs_exports_on_devices(export, kind, label):
    check(*export(kind, kind is torch_nets.SegNet), open_backend(label))


@pytest.mark.parametrize("kind", [torch_nets.Classic, torch_nets.Tagger])
def test_gradients_go_through_an_imported_network(export, kind):
    net, path = export(kind)
    x, network = torch_nets.example(kind, 3).requires_grad_(), u.load_model(path, "numpy").network()
    y = network(x.detach().numpy(), "numpy", training=False)
    net(x).backward(torch.tensor(y))
    assert_close(network.backward(y), x.grad)


def test_an_imported_network_trains_further_and_is_saved(export, tmp_path):
    x, model = torch_nets.example(torch_nets.UNet, 20).numpy(), u.load_model(export(torch_nets.UNet)[1], "numpy")
    data = u.Dataset((x, np.ones((20, 2, 12, 9), np.float32)))
    training = u.Training(data, model.network(), u.MeanSquaredError(), u.Adam(0.05), epochs=9)
    history = training.fit("numpy", out=tmp_path)
    assert history[-1]["validation_loss"] < history[0]["validation_loss"] / 3
    assert_close(u.load_model(tmp_path / "best.safetensors", "numpy").predict(x), model.predict(x))


def test_predicting_on_images_from_the_command_line(export, tmp_path):
    net, path = export(torch_nets.ResidualNet)
    pixels = np.random.default_rng(0).integers(256, size=(20, 18, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    result = CliRunner().invoke(app, ["predict", str(path), str(tmp_path / "a.png"), "--device", "numpy"])
    expected = net(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)[0].detach()
    assert_close([float(cell) for cell in result.stdout.splitlines()[1].split(",")[1:]], expected)


def written(folder, text):
    onnx.save(parser.parse_model('<ir_version: 9, opset_import: ["": 20]>' + text), folder / "model.onnx")
    return folder / "model.onnx"


def test_time_may_come_before_the_batch(tmp_path):
    lstm = torch.nn.LSTM(3, 4)
    with warnings.catch_warnings(action="ignore"):
        free = {"x": {0: "time", 1: "batch"}}
        torch.onnx.export(
            lstm, (torch.zeros(2, 2, 3),), tmp_path / "a.onnx", dynamo=False, input_names=["x"], dynamic_axes=free
        )
    with pytest.raises(BadFormatError, match=r"its samples are \?×3. Give their sizes"):
        u.load_model(tmp_path / "a.onnx", "numpy")
    x = torch.randn(6, 5, 3)
    assert_close(u.load_model(tmp_path / "a.onnx", "numpy", shape=(6, 3)).predict(x.numpy()), lstm(x)[0].detach())
    with pytest.raises(BadFormatError, match="batch isn't its first axis"):
        u.load_model(tmp_path / "a.onnx", "numpy", shape=(6, 3)).evaluate((x.numpy(), np.zeros((6, 5, 4))))


@pytest.mark.parametrize(("kind", "expected"), [("Add", 12), ("Sub", 4), ("Mul", 32), ("Div", 2)])
def test_arithmetic_with_a_single_number(tmp_path, kind, expected):
    path = written(tmp_path, f"net (float[N, 1] x) => (float[N, 1] y) <float c = {{4}}> {{ y = {kind} (x, c) }}")
    assert u.load_model(path, "numpy").predict([[8]]).tolist() == [[expected]]


@pytest.mark.parametrize("last", ["Cast <to = 1> (a)", "Identity (a)"])
def test_a_cast_drops_fractions(tmp_path, last):
    path = written(tmp_path, f"net (float[N, 1] x) => (float[N, 1] y) {{ a = Cast <to = 7> (x)  y = {last} }}")
    assert u.load_model(path, "numpy").predict([[2.7], [-1.5]]).tolist() == [[2], [-1]]


class Of(torch.nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def from_torch(folder, net, example, free, opset=17, **options):
    with warnings.catch_warnings(action="ignore"):
        named = {"input_names": ["x"], "dynamic_axes": {"x": {axis: f"axis{axis}" for axis in free}}}
        torch.onnx.export(
            net.eval(), (torch.zeros(example),), folder / "a.onnx", dynamo=False, opset_version=opset, **named
        )
    return u.load_model(folder / "a.onnx", "numpy", **options)


@pytest.mark.parametrize(
    ("net", "shape", "free", "options"),
    [
        (Of(lambda x, f: f(x), nn.Conv2d(4, 2, 3)), (1, 4, 5, 6), (2, 3), {"shape": (4, 5, 6)}),
        (Of(lambda x, f: f(x[:, -4:]), nn.Linear(3, 2)), (1, 8, 3), (1,), {"shape": (8, 3)}),
        (Of(lambda x, f: f(x.view(x.size(0), -1)), nn.Linear(6, 2)), (2, 2, 3), (0,), {"opset": 11}),
        (Of(lambda x, f: f(x)[0].sum(1), nn.LSTM(3, 2, batch_first=True)), (2, 4, 3), (0,), {"opset": 11}),
        (Of(lambda x, f: f(x).squeeze(), nn.Linear(3, 2)), (1, 3), (), {}),
        (Of(lambda x: x * x.mean((2, 3), keepdim=True).expand_as(x)), (2, 4, 3, 2), (0,), {}),
        (Of(lambda x: torch.where(x > 0, x.abs().sqrt(), x.exp()) / x.norm(dim=1, keepdim=True)), (2, 3, 4), (0,), {}),
        (Of(lambda x, f: f(x, x, x)[0], nn.MultiheadAttention(6, 2, batch_first=True)), (2, 5, 6), (0,), {}),
        (Of(lambda x, f: f(x), nn.TransformerEncoderLayer(6, 3, 7, batch_first=True)), (2, 5, 6), (0,), {}),
        (
            Of(lambda x: x.gather(2, x.argmin(2, keepdim=True)).maximum(x.transpose(1, 2)[:, :3, :1] ** 2)),
            (2, 3, 4),
            (0,),
            {},
        ),
        (Of(lambda x: x[:, None].repeat(1, 4, 2)), (2, 3), (0,), {}),
        (Of(lambda x, f, g: g(f(x)), nn.GroupNorm(2, 8), nn.PixelShuffle(2)), (2, 8, 3, 2), (0,), {}),
    ],
)
def test_everyday_exports(tmp_path, net, shape, free, options):
    model, x = from_torch(tmp_path, net, shape, free, **options), torch.randn(5, *shape[1:])
    assert_close(model.predict(x.numpy()), net(x).detach())


@pytest.mark.parametrize("function", [lambda x: x / x.size(0), lambda x: x[-4:] + 1, lambda x: x ** x.size(0)])
def test_the_size_of_a_free_batch_is_never_baked_in(tmp_path, function):
    with pytest.raises(BadFormatError, match="across the samples of a batch"):
        from_torch(tmp_path, Of(function), (2, 3), (0,))


def test_a_sigmoid_behind_a_transpose_is_not_applied_twice(tmp_path):
    model = from_torch(tmp_path, nn.Sequential(nn.Conv2d(3, 2, 1), nn.Sigmoid()), (1, 3, 4, 4), ())
    data = u.Dataset((np.zeros((4, 3, 4, 4)), np.zeros((4, 2, 4, 4))))
    with pytest.raises(GraphError, match="would do it twice"):
        u.Training(data, model.network(), u.BinaryCrossEntropy()).fit("numpy")


def test_one_error_lists_all_that_is_missing(tmp_path):
    path = written(
        tmp_path,
        """net (float[N, 1, 4, 4] x) => (float[N, 1, 3, 3] y) {
            zero = Constant <value_ints = [0]> ()
            a = ReduceMean (x, zero)
            b = Atan (a)
            c = MaxPool <kernel_shape = [2, 2], storage_order = 1> (b)
            y = Einsum <equation = "abcd->abcd"> (c)
        }""",
    )
    with pytest.raises(BadFormatError) as caught:
        u.load_model(path, "numpy")
    assert "Atan; MaxPool with storage_order=1; Einsum; ReduceMean across the samples of a batch" in str(caught.value)


@pytest.mark.parametrize("content", [b"", b"not a model", None])
def test_a_file_that_is_no_model(export, tmp_path, content):
    whole = Path(export(torch_nets.Classic)[1]).read_bytes()
    (tmp_path / "bad.onnx").write_bytes(whole[: len(whole) // 2] if content is None else content)
    with pytest.raises(BadFormatError, match=r"bad.onnx: it is .*truncated"):
        u.load_model(tmp_path / "bad.onnx", "numpy")
