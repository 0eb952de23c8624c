"""What format 2 added to snapshots: recorded layers and losses, dicts, precisions, encodings, and wiring by hand.

Run as a script, it wrote the folder format-2. Never write that again.
"""

import json
import shutil
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from tests.releases.released import Interruption, curve
from veles_lite import Repeater, Unit, Workflow, ops
from veles_lite import units as u
from veles_lite.automatic import tables
from veles_lite.workflows import forecast

FOLDER = Path(__file__).with_name("format-2")
_STEPS = np.arange(40)
X = {"row": np.sin(np.arange(120, dtype=np.float32)).reshape(40, 3), "tokens": np.arange(200).reshape(40, 5) ** 2 % 7}
Y = {"kind": _STEPS % 3, "price": X["row"][:, :1] * 2}
ROWS = [
    {"size": n % 9 or None, "town": f"t{n % 23}", "day": f"2024-{n % 12 + 1:02}-{n % 27 + 1:02}", "fee": f"${n % 5}.50"}
    | {"note": f"floor {n} of the {['red', 'old', 'tall'][n % 3]} house", "y": "ab"[n % 9 > 4]}
    for n in range(90)
]
SALES = [{"day": str(np.datetime64("2024-01-01") + n), "sold": n % 7 + n / 9} for n in range(120)]


class Both(u.Layer):
    def __init__(self):
        super().__init__()
        self.read = u.Sequential(u.Embedding(7, 4), u.TransformerBlock(2, 6, causal=True), u.GlobalAvgPooling())
        self.kind = u.FullyConnected(3)

    def forward(self, row, tokens):
        seen = ops.concatenate([self.read(tokens), row * self.parameter("gains", (3,), init=1.0)], axis=-1)
        self.add_loss("size", 0.01 * ops.sum(seen**2, axis=-1))
        seen = seen + ops.normal(seen.shape, std=0.1) if self.training else seen
        return {"kind": self.kind(seen), "price": seen[:, -3:] @ np.float32([[1], [0.5], [-1]])}


class Quartic(u.Loss):
    def forward(self, outputs, targets):
        return ops.sum((outputs - targets) ** 4, axis=-1)


def dicts():
    data, losses = u.Dataset((X, Y, 1 + _STEPS % 2)), {"kind": u.SoftmaxCrossEntropy(), "price": Quartic()}
    return u.Training(data, [Both()], losses, u.SGD(0.02, 0.5), epochs=3, batch_size=8, ema=0.8, accumulate=2)


def bfloat16():
    layers = [u.FullyConnected(6), u.BatchNorm(), u.Gelu(), u.FullyConnected(3)]
    data = u.Dataset((X["row"], Y["kind"]))
    training = u.Training(data, layers, u.SoftmaxCrossEntropy(), u.SGD(0.1), epochs=3, batch_size=8)
    training.precision = "bfloat16"
    return training


class Count(Unit):
    steps = 0

    def run(self):
        self.steps += 1
        self.workflow["repeater"].gate_block.set(self.steps == 15)
        self.workflow.end_point.gate_block.set(self.steps < 15)


def by_hand():
    flow, repeater = Workflow(), Repeater(name="repeater")
    loader = u.Loader(u.Dataset((X["row"], X["row"])), 8).link_from(repeater)
    som = u.KohonenMap(2, 3, name="map").link_from(loader).link_attrs(loader, ("input", "output"))
    count = Count().link_from(u.KohonenTrainer(som, 15).link_from(som))
    repeater.link_from(flow.start_point, count)
    flow.end_point.link_from(count)
    flow.initialize("numpy")
    return flow


TRAININGS = {"dicts": (dicts, X), "bfloat16": (bfloat16, X["row"])}
QUESTIONS = {name: x for name, (_, x) in TRAININGS.items()} | {"table": ROWS, "forecast": SALES}


def answers(name):
    """The first few, as lists."""
    found = u.load_model(FOLDER / f"{name}.safetensors", "numpy").predict(QUESTIONS[name])
    return [values[:3].tolist() for values in (found.values() if isinstance(found, dict) else [found])]


def record(scratch):
    losses = {}
    for name, (make, _) in TRAININGS.items():
        training, copier = make(), Interruption()
        copier.link_from(training.loader).loader = training.loader
        copier.paths = scratch / name / "last.safetensors", FOLDER / f"{name}.safetensors"
        losses[name] = curve(training.fit("numpy", out=scratch / name, snapshot_seconds=0))
    with mock.patch.object(
        tables, "BatchEnsemble", partial(tables.BatchEnsemble, hidden=(4,), members=2)
    ):  # a small file
        u.train(ROWS, "y", out=scratch / "table", device="numpy", epochs=2, folds=1)
    forecast.workflow(SALES, "day", "sold", 3, width=4, epochs=2).fit("numpy", out=scratch / "forecast")
    for name in ("table", "forecast"):
        shutil.copy(scratch / name / "best.safetensors", FOLDER / f"{name}.safetensors")
    u.run_with_snapshots(flow := by_hand(), scratch / "by-hand")
    shutil.copy(scratch / "by-hand/last.safetensors", FOLDER / "by-hand.safetensors")
    expected = {"losses": losses, "answers": {name: answers(name) for name in QUESTIONS}}
    expected["prototypes"] = flow["map"].weights.read().tolist()
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


if __name__ == "__main__":
    FOLDER.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))
