"""The programs behind the files that release efaa747 stored. They use only what its manual shows.

Run as a script under that release, it wrote the folder efaa747. Never write that again.
"""

import json
import os
import shutil
import tempfile
from collections import deque
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from onnx import numpy_helper, parser, save

from tests.releases.released import Interruption, curve, losses_of
from veles_lite import Repeater, Unit, Workflow, ops
from veles_lite import units as u
from veles_lite.automatic import tables

FOLDER = Path(__file__).with_name("efaa747")


def waves(*shape):
    """The stored runs check these very bits, and with AVX-512 numpy's power of a whole array has others."""
    return np.sin(np.array([np.float32(place) ** 1.5 for place in range(np.prod(shape))])).reshape(shape)


LABELS, LENGTHS = np.arange(38) % 3, 3 + np.arange(38) % 5
STEPS, STEP_TARGETS = u.Sequences(waves(38, 7, 4), LENGTHS), u.Sequences(waves(38, 7, 2) / 2, LENGTHS)
LONGER = u.Sequences(waves(3, 11, 4), [11, 4, 9])
IMAGES, ROWS = waves(38, 2, 4, 4), waves(38, 6)
TABLE = [
    {
        "size": n % 9 or None,
        "town": f"t{n % 17}",
        "day": f"2024-{n % 12 + 1:02}-{n % 27 + 1:02}",
        "y": n % 9 + n % 2 / 3,
    }
    for n in range(90)
]


class Timed(u.Layer):
    """Positions, attention and sums over time, for sequences of any length."""

    def __init__(self):
        super().__init__()
        self.split, self.join = u.FullyConnected(12), u.Sequential(u.FullyConnected(4), u.Dropout(0.2))

    def forward(self, x):
        table = self.parameter("table", (16, 4), init=lambda random, shape: random.normal(0, 0.3, shape))
        x = x + table[: x.shape[1]] + ops.sin(ops.arange(x.shape[1]) * 0.5)[:, None]
        q, k, v = (part.reshape(*x.shape[:2], 2, -1).swapaxes(1, 2) for part in ops.split(self.split(x), 3, axis=-1))
        y = self.join(ops.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape))
        self.add_loss("size", 0.01 * ops.mean(y**2, axis=(1, 2)))
        return y - ops.mean(x, axis=1, keepdims=True) + x[:, 0][:, None]


class Changes(u.Layer):
    def forward(self, x):
        gaps = x[:, 1:] - x[:, :-1]
        weights = ops.softmax(gaps @ self.parameter("query", (4, 1), init=0.5), axis=1)
        return ops.concatenate([ops.sum(gaps * weights, axis=1), ops.max(x, axis=1)], axis=-1)


class Drift(u.Loss):
    def forward(self, outputs, targets):
        return ops.mean((outputs - targets) ** 2, axis=(1, 2)) + ops.max(ops.abs(outputs - targets), axis=(1, 2))

    def predict(self, outputs):
        return outputs - ops.mean(outputs, axis=1, keepdims=True)


class Batched(u.Layer):
    """It uses the size of the batch in each way that a snapshot could hold."""

    def forward(self, x):
        pairs = x.reshape(x.shape[0] * 3, 2) @ self.parameter("mix", (2, 2), init=np.float32([[1, 0.5], [-0.5, 1]]))
        y = pairs.reshape(x.shape[0], 6)
        y = y + ops.normal((x.shape[0], 1), std=0.1) if self.training else y
        return y - 0.5 * ops.sum(y, axis=0) / x.shape[0] if self.training else y


def onnx_file(name, text, **shapes):
    model = parser.parse_model('<ir_version: 10, opset_import: ["": 20]>' + text)
    model.graph.initializer.extend(numpy_helper.from_array(waves(*shape) / 2 + 0.6, n) for n, shape in shapes.items())
    save(model, f"{name}.onnx")
    return u.load_model(f"{name}.onnx", "numpy")


def onnx_layers():
    text = """net (float[N, 2, 4, 4] x) => (float[N, 5] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w)  b = BatchNormalization (a, gain, shift, mean, variance)  c = Tanh (b)
        d = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (c)  e = Flatten (d)  y = Gemm (e, dense) }"""
    norm = dict.fromkeys(["gain", "shift", "mean", "variance"], (3,))
    return onnx_file("layers", text, w=(3, 2, 3, 3), dense=(12, 5), **norm).network()


def onnx_graph():
    text = """net (float[N, 6] x) => (float[N, 5] y) <int64 axis = {1}> {
        a = MatMul (x, w)  b = CumSum (a, axis)  c = Sin (b)  y = Mul (c, gain) }"""
    return onnx_file("graph", text, w=(6, 5), gain=(5,)).network()


def training(x, y, layers, loss=None):
    loss = loss or u.SoftmaxCrossEntropy()
    return u.Training(u.Dataset((x, y)), layers, loss, u.Adam(0.02), epochs=3, batch_size=8)


TRAININGS = {
    "timed": (lambda: training(STEPS, STEP_TARGETS, [Timed(), u.FullyConnected(2)], Drift()), LONGER),
    "changes": (lambda: training(STEPS, LABELS, [Changes(), u.FullyConnected(3)]), STEPS[:5]),
    "batched": (lambda: training(ROWS, LABELS, [Batched(), u.FullyConnected(3)]), ROWS[:5]),
    "onnx-layers": (lambda: training(IMAGES, LABELS, [onnx_layers(), u.FullyConnected(3)]), IMAGES[:5]),
    "onnx-graph": (lambda: training(ROWS, LABELS, [onnx_graph(), u.FullyConnected(3)]), ROWS[:5]),
}
QUESTIONS = {f"{name}.safetensors": x for name, (_, x) in TRAININGS.items()}
QUESTIONS |= {"table/best.safetensors": TABLE[:5], "exported.onnx": ROWS[:5]}


def train_table(out, resume=False):
    with mock.patch.object(
        tables, "BatchEnsemble", partial(tables.BatchEnsemble, hidden=(4,), members=2)
    ):  # small files
        return u.train(TABLE, "y", out=out, device="numpy", epochs=2, folds=2, resume=resume)


class Diary(Unit):
    """It keeps a value of each kind that a snapshot holds."""

    def __init__(self, copy=None):
        super().__init__()
        self.steps, self.recent, self.total, self.seen = 0, deque(maxlen=3), np.zeros(2), {}
        self.dice, self.copy = np.random.default_rng(0), copy

    def run(self):
        self.steps += 1
        self.recent.append(int(self.dice.integers(100)))
        self.total, self.seen[self.steps % 2] = self.total + self.dice.random(2), (self.steps, "text")
        if self.copy and self.steps == 9:
            shutil.copy(*self.copy)


def by_hand(copy=None):
    flow, repeater, loader = Workflow(), Repeater(), u.Loader(u.Dataset((ROWS, LABELS)), batch_size=8)
    layers = [u.FullyConnected(5), u.BatchNorm(), u.Dropout(0.2), u.FullyConnected(3)]
    loss, optimizer = u.SoftmaxCrossEntropy(), u.SGD(0.1, 0.9)
    decision, last = u.Decision(loader, loss, layers, epochs=3), loader.link_from(repeater)
    for unit in [*layers, loss]:
        last = unit.link_from(last).link_attrs(last, ("input", "output"))
    loss.link_attrs(loader, "target")
    flow.end_point.link_from(decision.link_from(loss))
    last, evaluate = Diary(copy).link_from(decision), Unit().link_from(decision)
    last.gate_block, evaluate.gate_block = ~loader.training, loader.training
    for unit in [*map(u.Backward, reversed(layers)), optimizer]:
        last = unit.link_from(last)
    optimizer.parameters = [tensor for layer in layers for tensor in layer.parameters()]
    repeater.link_from(flow.start_point, optimizer, evaluate)
    repeater.gate_block, flow.end_point.gate_block = decision.complete, ~decision.complete
    flow.initialize("numpy")
    return flow


def outcome_by_hand(flow):
    diary = flow["diary1"]
    return [*np.ravel(curve(flow["decision1"].history)), diary.steps, *diary.recent, *diary.total, diary.seen[0][0]]


def answers(name, device="numpy"):
    return u.load_model(FOLDER / name, device).predict(QUESTIONS[name]).tolist()


def record():
    figures = {"examples": {page.stem: losses_of(page) for page in sorted(FOLDER.glob("*.md"))}, "losses": {}}
    with mock.patch("veles_lite.selection.BACKENDS", ("numpy",)):
        figures["examples on numpy"] = {"train": losses_of(FOLDER / "train.md")}
    for name, (make, _) in TRAININGS.items():
        run, copier = make(), Interruption()
        copier.link_from(run.loader).loader = run.loader
        copier.paths = f"{name}/last.safetensors", FOLDER / f"{name}.safetensors"
        figures["losses"][name] = curve(run.fit("numpy", out=name, snapshot_seconds=0))
    u.load_model(FOLDER / "batched.safetensors", "numpy").export(FOLDER / "exported.onnx")
    figures["table"] = train_table("table").scores
    shutil.copytree("table", FOLDER / "table", ignore=shutil.ignore_patterns(".*", "*.html"))
    flow = by_hand(("by-hand/last.safetensors", FOLDER / "by-hand.safetensors"))
    u.run_with_snapshots(flow, "by-hand", snapshot_seconds=0)
    figures |= {"by hand": outcome_by_hand(flow), "answers": {name: answers(name) for name in QUESTIONS}}
    (FOLDER / "figures.json").write_text(json.dumps(figures) + "\n", encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        record()
