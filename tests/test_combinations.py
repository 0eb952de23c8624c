"""Features that were built apart, used together."""

import warnings
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import onnxruntime
import pytest
import torch
from typer.testing import CliRunner

from tests.backends import EVERY_BACKEND, open_backend
from tests.compiler.test_fusion import Valley
from tests.serving.servers import started
from tests.units.parallel.test_ranks import job
from veles_lite import ops, selection
from veles_lite import units as u
from veles_lite.benchmark import ALL_NETS
from veles_lite.cli.app import app
from veles_lite.flow.unit import wiring
from veles_lite.testing import assert_close

SWEEP = pytest.mark.sweep
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((21, 6, 6, 2), np.float32), RANDOM.integers(3, size=21)


class PowerCut(Exception):
    pass


def in_sweeps_but(quick):
    return [label if label == quick else pytest.param(label, marks=SWEEP) for label in EVERY_BACKEND]


def losses(history):
    return [[epoch["train_loss"], epoch["validation_loss"]] for epoch in history]


@pytest.mark.parametrize("label", in_sweeps_but("cpu"))
def test_branches_with_fusion_depooling_and_export(label, tmp_path):
    def trained(device, fuse):
        pool = u.MaxPooling(2)
        back = [u.Depooling(pool), u.Deconv(2, padding=1), u.Tanh()]
        layers = [u.Residual(u.Conv(3, padding=1), u.Tanh(), pool, u.Merge(back, [u.Upsample(), u.Conv(2, 1)]))]
        training = u.Training(u.Dataset(X), layers, u.MeanSquaredError(), u.SGD(0.1), epochs=2, batch_size=8)
        return training, losses(training.fit(device, fuse=fuse))

    (training, curve), (reference, expected) = trained(open_backend(label), True), trained("numpy:float64", False)
    assert (wiring(training["pool1"]).fused_into is None) == (label == "numpy")
    assert_close(curve, expected)
    training.save(tmp_path / "snapshot")
    u.load_model(tmp_path / "snapshot", "numpy").export(tmp_path / "a.onnx")
    assert_close(onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"input": X})[0], reference.predict(X))


@pytest.mark.parametrize("label", in_sweeps_but("numpy"))
def test_recurrent_layers_and_ones_own_with_resume(label, tmp_path, monkeypatch):
    def build():
        data = u.Dataset((u.Sequences(X[:, :, 0], 1 + np.arange(21) % 6), Y))
        both_ways = u.Concat(u.LSTM(3, "last"), [u.Dropout(), u.Recurrent(2, "last", reverse=True)])
        return u.Training(
            data, [both_ways, Valley(), u.FullyConnected(3)], u.SoftmaxCrossEntropy(), epochs=2, batch_size=8
        )

    def run(self, real=u.Adam.run):
        if self is stopped.optimizer and self.step == 4:
            raise PowerCut
        real(self)

    device, (unbroken, stopped, resumed) = open_backend(label), (build() for _ in range(3))
    monkeypatch.setattr(u.Adam, "run", run)
    with pytest.raises(PowerCut):
        stopped.fit(device, out=tmp_path, snapshot_seconds=0)
    assert losses(resumed.fit(device, out=tmp_path, resume=True)) == losses(unbroken.fit(device))
    x = unbroken.data.validation.x
    assert np.array_equal(u.load_model(tmp_path / "best.safetensors", device).predict(x), unbroken.predict(x))


def test_an_imported_model_on_several_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(6, 4, 2), torch.nn.PReLU(), torch.nn.Flatten(), torch.nn.Linear(20, 3)]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(torch.nn.Sequential(*layers), (torch.tensor(X),), "a.onnx", dynamo=False)
    np.savez("data.npz", x=X, y=Y)
    Path("further.py").write_text(
        "from veles_lite.units import *\n"
        "def workflow():\n"
        "    network = load_model('a.onnx', 'numpy').network()\n"
        "    return Training(load_dataset('data.npz'), network, SoftmaxCrossEntropy(), SGD(0.1), batch_size=5)\n"
    )
    for ranks in (1, 2):
        assert job(ranks, "-m", "veles_lite", "run", "further.py", "--device", "numpy", "--out", ranks).returncode == 0
    before, alone, shared = (u.load_model(p, "numpy").predict(X) for p in ("a.onnx", *Path().glob("?/last.*")))
    assert_close(shared, alone)
    assert np.abs(alone - torch.tensor(before).softmax(1).numpy()).max() > 0.01


@pytest.mark.parametrize("backend", ["numpy", "cpu", "opencl", "cuda"])
@pytest.mark.slow
def test_each_command_on_each_backend(backend, tmp_path, monkeypatch):
    open_backend(backend)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(selection, "BACKENDS", (*{backend} - {"numpy"}, "numpy"))
    monkeypatch.setitem(ALL_NETS, "mlp", replace(ALL_NETS["mlp"], layers=lambda: [u.FullyConnected(10)], steps=1))
    Path("t.csv").write_text("a,b,kind\n" + "".join(f"{n % 2 + n / 99},{n % 5},k{n % 2}\n" for n in range(40)))
    table = "classify_table data=t.csv label=kind hidden=[] epochs=9"
    for command, expected in [
        ("devices", f"auto takes {backend}"),
        (f"graph {table}", "dense1"),
        (f"run {table} rate=0.2 --out run", "accuracy 100.00%"),
        (f"run {table} rate=0.2 --out run --resume --profile", "accuracy 100.00%"),
        (f"search {table} rate=0.2,0.3 --out study", "2 trials: 2 finished"),
        ("export run/best.safetensors a.onnx", ""),
        ("predict a.onnx t.csv", "t.csv:3,k1,"),
        ("evaluate run/best.safetensors a.onnx study/trials/1/best.safetensors t.csv", "100.00%"),
        ("selftest Identity", "1 of 1 cases agree"),
        ("bench mlp", "ms per step"),
        (f"tune {table}", "Only a GPU's kernels" if backend != "cuda" else "kernels"),
        ("train t.csv --label kind ignore=b categorical=a folds=1 epochs=1 --out trained", "test accuracy"),
        ("run heat size=5 --out plate", "settled at 25.00"),
    ]:
        result = CliRunner().invoke(app, command.split())
        assert (result.exit_code, expected in result.stdout) == (0, True), (command, result.output)


OWN = """
import os, signal
import numpy as np
from veles_lite import Unit, ops
from veles_lite.units import *

class Gate(Layer):
    def forward(self, x):
        noise = ops.normal(x.shape, std=0.1) if self.training else 0
        return x * ops.sigmoid(x @ self.parameter("weights", (x.shape[1], x.shape[1]), init=0.1) + noise)

class Cut(Unit):
    def run(self):
        if self.step == self.at:
            os.kill(os.getpid(), signal.SIGKILL)

def workflow(at: int = -1):
    layers = [FullyConnected(5), Gate(), FullyConnected(3)]
    training = Training(load_dataset("data.npz"), layers, SoftmaxCrossEntropy(), SGD(0.1), epochs=3, batch_size=6)
    Cut().link_from(training.optimizer).link_attrs(training.optimizer, "step").at = at
    return training
"""


def test_a_users_layer_with_ranks_resume_export_and_serving(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=X, y=Y)
    Path("own.py").write_text(OWN)
    run = "-m", "veles_lite", "run", "own.py", "--device", "numpy", "--out"
    assert job(1, *run, "alone").returncode == 0
    assert job(2, *run, "shared", "at=5").returncode != 0
    assert job(2, *run, "shared", "--resume").returncode == 0
    Path("own.py").unlink()
    expected = u.load_model("alone/best.safetensors", "numpy").predict(X)
    u.load_model("shared/best.safetensors", "numpy").export("exported.onnx")
    with started("serve", "shared/best.safetensors", "exported.onnx", "--device", "numpy") as (_, url):
        for name in ("shared", "exported"):
            response = httpx.post(f"{url}/predict?model={name}", json={"inputs": X.tolist()}, timeout=60)
            answers = response.raise_for_status().json()["predictions"]
            assert_close([[*answer["probabilities"].values()] for answer in answers], expected)


@pytest.mark.parametrize("label", in_sweeps_but("cpu"))
def test_attention_with_unequal_lengths_and_bfloat16(label):
    def trained(padding, precision):
        lengths = 1 + np.arange(21) % 6
        x = np.where(np.arange(6)[:, None] < lengths[:, None, None], X.reshape(21, 6, 12), padding)
        layers = [u.TransformerBlock(2, 16, causal=True), u.GlobalAvgPooling(), u.FullyConnected(3)]
        data = u.Dataset((u.Sequences(x, lengths), Y))
        training = u.Training(data, layers, u.SoftmaxCrossEntropy(), u.SGD(0.1), epochs=3, batch_size=8)
        return training, losses(training.fit(open_backend(label), precision=precision))

    training, curve = trained(0, "bfloat16")
    assert curve == trained(9, "bfloat16")[1]
    assert assert_close(curve, trained(0, "float32")[1], tolerance=2**-6) > 1e-6  # bfloat16 keeps eight bits
    x = training.data.train.x
    assert_close(training.predict(x[1][None]), training.predict(x[:5])[1:2], tolerance=2**-6)


def test_several_inputs_with_search(tmp_path):
    class Both(u.Layer):
        def __init__(self):
            super().__init__()
            self.head = u.FullyConnected(1)

        def forward(self, a, b):
            return self.head(ops.concatenate([a, b], axis=1))

    def workflow(rate):
        data = u.Dataset((x, x["a"] - 2 * x["b"]))
        return u.Training(data, [Both()], u.MeanSquaredError(), u.SGD(rate), epochs=30, batch_size=8)

    x = {"a": X[:, 0, 0, :1], "b": X[:, 1, 1, :1]}
    best, *others = u.search(workflow, {"rate": [1e-4, 0.1, 99]}, tmp_path, device="numpy")
    assert (best.settings, [trial.outcome for trial in others]) == ({"rate": 0.1}, ["finished", "diverged"])
    assert_close(u.load_model(best.snapshot, "numpy").predict(x), x["a"] - 2 * x["b"], tolerance=1e-3)
