"""PyTorch's exports of everyday networks."""

import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import parser
from PIL import Image
from torch import nn
from typer.testing import CliRunner

from tests.backends import KERNEL_BACKENDS, open_backend
from tests.onnx import torch_nets
from veles_lite import BadFormatError, GraphError
from veles_lite import units as u
from veles_lite.cli.app import app
from veles_lite.testing import assert_close

SWEEP = pytest.mark.sweep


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
    assert model.rows_are_independent(torch_nets.example(kind, 2).numpy())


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
    x = torch.randn(6, 5, 3)
    assert_close(u.load_model(tmp_path / "a.onnx", "numpy", batch_size=2).predict(x.numpy()), lstm(x)[0].detach())
    assert_close(u.load_model(tmp_path / "a.onnx", "numpy", shape=(6, 3)).predict(x.numpy()), lstm(x)[0].detach())
    with pytest.raises(BadFormatError, match="has no batch on its first axis"):
        u.load_model(tmp_path / "a.onnx", "numpy").network()(x.numpy(), "numpy")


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


def from_torch(folder, net, example, free, opset=17, device="numpy", **options):
    with warnings.catch_warnings(action="ignore"):
        named = {"input_names": ["x"], "dynamic_axes": {"x": {axis: f"axis{axis}" for axis in free}}}
        torch.onnx.export(
            net.eval(), (torch.zeros(example),), folder / "a.onnx", dynamo=False, opset_version=opset, **named
        )
    return u.load_model(folder / "a.onnx", device, **options)


@pytest.mark.parametrize("pick", [lambda y: y, lambda y: y[-1]], ids=["all", "last"])
def test_a_fixed_batch_may_come_after_the_time(tmp_path, pick):
    net, x = Of(lambda x, f: pick(f(x)[0]), nn.GRU(3, 4)), torch.randn(6, 5, 3)
    assert_close(from_torch(tmp_path, net, (6, 1, 3), (), device="cpu").predict(x.numpy()), net(x).detach())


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
        (Of(lambda x, f: f(x), nn.TransformerEncoderLayer(6, 3, 7, batch_first=True)), (1, 5, 6), (), {}),
        (Of(lambda x, f: f(x), nn.TransformerEncoderLayer(6, 3, 7, batch_first=True)), (2, 5, 6), (), {}),
        (Of(lambda x, f: f(x.view(-1, 3)).view(len(x), 4), nn.Linear(3, 2)), (1, 6), (), {}),
        (Of(lambda x: x[:, None].repeat(1, 4, 2)), (2, 3), (0,), {}),
        (Of(lambda x, f, g: g(f(x)), nn.GroupNorm(2, 8), nn.PixelShuffle(2)), (2, 8, 3, 2), (0,), {}),
    ],
)
def test_everyday_exports(tmp_path, net, shape, free, options):
    model, x = from_torch(tmp_path, net, shape, free, **options), torch.randn(5, *shape[1:])
    assert_close(model.predict(x.numpy()), net(x).detach())


@pytest.mark.parametrize(
    "function",
    [lambda x: x / x.size(0), lambda x: x[-4:] + 1, lambda x: x[:50].exp(), lambda x: (x / 99 + 1) ** x.size(0)],
)
def test_the_size_of_a_free_batch_is_never_baked_in(tmp_path, function):
    model = from_torch(tmp_path, Of(function), (2, 3), (0,), batch_size=2)
    for x in (torch.rand(count, 3) for count in (1, 3, 7, 60)):
        assert_close(model.predict(x.numpy()), function(x))


def test_a_sigmoid_behind_a_transpose_is_not_applied_twice(tmp_path):
    model = from_torch(tmp_path, nn.Sequential(nn.Conv2d(3, 2, 1), nn.Sigmoid()), (1, 3, 4, 4), ())
    data = u.Dataset((np.zeros((4, 3, 4, 4)), np.zeros((4, 2, 4, 4))))
    with pytest.raises(GraphError, match="would do it twice"):
        u.Training(data, model.network(), u.BinaryCrossEntropy()).fit("numpy")


@pytest.mark.parametrize("content", [b"", b"not a model", None])
def test_a_file_that_is_no_model(export, tmp_path, content):
    whole = Path(export(torch_nets.Classic)[1]).read_bytes()
    (tmp_path / "bad.onnx").write_bytes(whole[: len(whole) // 2] if content is None else content)
    with pytest.raises(BadFormatError, match=r"bad.onnx: it is .*truncated"):
        u.load_model(tmp_path / "bad.onnx", "numpy")
