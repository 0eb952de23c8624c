"""ONNX's Loop, Scan and If, from scripted PyTorch models and written by hand."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests.onnx.graphs import by_onnxruntime, check_against_onnxruntime, model_from, normal, operations_of, parsed
from veles_lite import BadFormatError, grad, jit, ops
from veles_lite import units as u
from veles_lite.models.imported import model_of
from veles_lite.selection import as_device
from veles_lite.testing import assert_close


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.given, self.kept = nn.Linear(4, 5), nn.Linear(5, 5)

    def forward(self, x):
        h, every = torch.zeros(x.size(0), 5), []
        for i in range(x.size(1)):
            h = torch.tanh(self.given(x[:, i]) + self.kept(h))
            every.append(h)
        return torch.stack(every, 1) + torch.cat(every, 1).reshape(x.size(0), -1, 5)


class Counted(Cell):
    def forward(self, x):
        h, i = torch.zeros(x.size(0), 5), 0
        while i < x.size(1):
            h = torch.tanh(self.given(x[:, i]) + self.kept(h))
            i += 2
        return h


class Nested(Cell):
    def forward(self, x):
        h = torch.zeros(x.size(0), 5)
        for i in range(x.size(1)):
            for _ in range(3):
                h = torch.tanh(self.kept(h))
            h = h + self.given(x[:, i]) if i % 2 == 0 else h * 2
        return h


class Windows(Cell):
    def forward(self, x):
        h = torch.zeros(x.size(0), 5)
        for i in range(x.size(1) - 2, -1, -1):
            h = torch.tanh(self.given(x[:, i : i + 2]).sum(1) + self.kept(h))
        return h


class Unbound(Cell):
    def forward(self, x):
        h, entries = torch.zeros(x.size(0), 5), x.unbind(1)
        for i in range(len(entries)):
            h = torch.tanh(self.given(entries[i]) + self.kept(h))
        return h


class Halving(nn.Module):
    def forward(self, x):
        count = 0
        while bool(x.abs().max() > 1):
            x, count = x / 2, count + 1
            if count > 20:
                break
        if bool(x.sum() > 0):
            x = x * count
        return x


class Growing(Cell):
    def forward(self, x):
        h = self.given(x[:, 0])
        for i in range(x.size(1)):
            h = torch.cat([h, x[:, i]], 1)
        return h


class Reshaping(nn.Module):
    """Its loop counts what then decides a shape."""

    def forward(self, x):
        count = 0
        for _ in range(x.size(1)):
            x, count = x * 0.5, count + 2
        return x.reshape(x.size(0), count, -1)


COMPILED = [Cell, Counted, Nested, Windows, Unbound]


def scripted(kind):
    torch.manual_seed(0)
    module, file = kind(), io.BytesIO()
    options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "time"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(torch.jit.script(module), (torch.zeros(2, 3, 4),), file, **options)
    return module, onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize("kind", [*COMPILED, Halving, Growing, Reshaping])
def test_a_scripted_model(kind, device):
    model = model_of(proto := scripted(kind)[1], as_device(device), 2)
    for factor in (1, -100, 100, 1e9) if kind is Halving else (1,):
        check_against_onnxruntime(model, proto, {"x": factor * normal(3, 5, 4)})


@pytest.mark.parametrize("kind", COMPILED)
def test_a_program_does_not_grow_with_the_turns(kind):
    model, counts = model_of(scripted(kind)[1], as_device("numpy"), 2), []
    for steps in (4, 40):
        model.run({"x": normal(2, steps, 4)})
        counts.append(operations_of(model))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("kind", COMPILED)
def test_a_loop_of_a_fixed_count_keeps_its_samples_apart_and_trains(kind):
    (module, proto), x = scripted(kind), normal(3, 5, 4)
    model = model_of(proto, as_device("numpy"), 2, (5, 4))
    assert model.rows_are_independent(x)
    network = model.network()
    found = jit(lambda x: grad(lambda x: ops.sum(network(x) ** 2))(x), device="numpy")(x)
    (module(given := torch.tensor(x, requires_grad=True)) ** 2).sum().backward()
    assert_close(found, given.grad)
    assert sorted(tensor.size for tensor in network.parameters()) == [5, 5, 20, 25]


def test_it_is_trained_further_saved_and_exported(tmp_path):
    x, network = normal(16, 5, 4), model_of(scripted(Cell)[1], as_device("numpy"), 2, (5, 4)).network()
    before = network(x, "numpy", training=False)
    training = u.Training(u.Dataset((x, np.zeros((16, 5, 5)))), [network], u.MeanSquaredError(), u.Adam(0.1), epochs=5)
    training.fit("numpy")
    training.save(tmp_path / "model")
    model = u.load_model(tmp_path / "model", "numpy")
    assert np.square(model.predict(x)).mean() < np.square(before).mean() / 2
    assert_close(by_onnxruntime(model.as_onnx(), {"input": x})["output"], model.predict(x))


POWER = """net (int64 n, float[3] x) => (float[3] y) { y = Loop (n, , x)
    <body = b (int64 i, bool c, float[3] v) => (bool d, float[3] w) { d = Identity (c)  w = Mul (v, x) }> }"""


def test_one_program_serves_all_trip_counts(device):
    model, x = model_from(POWER, device=device), np.float32([1, -1, 0.5])
    for count in (3, 0, 1, 50, -1):
        assert_close(model.run({"n": count, "x": x})["y"], x ** (1 + max(count, 0)))
    assert len([*model.session.function.programs]) == 1


def test_a_loop_that_never_ends_raises(device, monkeypatch):
    monkeypatch.setattr("veles_lite.limits._WORK_PER_VALUE", 1)
    text = """net (float[1, 256] x) => (float[1, 256] y) { go = Constant <value = bool {1}> ()  y = Loop (, go, x)
        <body = b (int64 i, bool c, float[1, 256] v) => (bool d, float[1, 256] w) {
            t = Transpose (v)  square = Mul (t, v)  w = ReduceMax (square, first)
            top = ReduceMax <keepdims = 0> (w)  d = Equal (top, top) }> }"""
    model, x = model_from(text, device=device, first=np.array([0])), np.ones((1, 256), np.float32)
    with pytest.raises(BadFormatError, match=r"goes on past \d+ turns"):
        model.run({"x": x})
    with pytest.raises(BadFormatError, match=r"goes on past \d+ turns"):
        model.network()(x, device)


@pytest.mark.parametrize("directions", [(0, 0, 0), (1, 0, 1), (1, 1, 0)])
def test_a_scan_along_other_axes(directions, device):
    text = """net (float[2] s, float[2, 5] a, float[5, 2] b) => (float[2] last, float[2, 5] all) {{
        last, all = Scan (s, a, b) <num_scan_inputs = 2, scan_input_axes = [1, 0], scan_output_axes = [-1],
            scan_input_directions = [{}, {}], scan_output_directions = [{}],
            body = b (float[2] v, float[2] p, float[2] q) => (float[2] w, float[2] y) {{
                m = Mul (v, p)  w = Add (m, q)  y = Neg (w) }}> }}""".format(*directions)
    inputs = {"s": normal(2), "a": normal(2, 5), "b": normal(5, 2)}
    check_against_onnxruntime(model_from(text, device=device), parsed(text), inputs)


def test_an_index_is_checked_only_in_the_turns_and_branches_that_run(device):
    text = """net (int64 n, bool skips, float[3] x) => (float y) { zero = Constant <value = float {0}> ()
        y = Loop (n, , zero) <body = b (int64 i, bool c, float v) => (bool d, float w) { d = Identity (c)
            w = If (skips) <then_branch = t () => (float same) { same = Identity (v) },
                            else_branch = e () => (float more) { item = Gather (x, i)  more = Add (v, item) }> }> }"""
    model, x = model_from(text, device=device), np.float32([1, 2, 4])
    assert model.run({"n": 3, "skips": False, "x": x})["y"] == 7
    assert model.run({"n": 9, "skips": True, "x": x})["y"] == 0
    with pytest.raises(BadFormatError, match="Gather"):
        model.run({"n": 4, "skips": False, "x": x})


def test_outputs_whose_length_the_data_decides_are_refused():
    text = """net (float[2, 99] x) => (float[2, 99] y, float[N, 2, 99] all) { go = Constant <value = bool {1}> ()
        y, all = Loop (, go, x)
        <body = b (int64 i, bool c, float[2, 99] v) => (bool d, float[2, 99] w, float[2, 99] z) {
            w = Mul (v, v)  z = Neg (w)  top = ReduceMax <keepdims = 0> (w)  d = Cast <to = 9> (top) }> }"""
    with pytest.raises(BadFormatError, match="Loop that collects outputs for as many steps as the data decides"):
        model_from(text).run({"x": normal(2, 99)})
