"""A run with everything that makes resuming hard. It also serves as a workflow file."""

import json
import os
import signal

import numpy as np

from veles_lite import Array, Unit
from veles_lite import units as u
from veles_lite.snapshot import read_snapshot

X, Y = u.load_dataset("digits").train.take(np.arange(70))


# Learning makes its validation loss worse, so an early epoch is the best.
MISLEADING = u.Dataset((X, Y), (X, (Y + 1) % 10), (X[56:], Y[56:]))


class Tripwire(Unit):
    """Counts the batches, which a snapshot must remember, and can act at one of them."""

    STATE = ("count",)

    def __init__(self, at, action):
        super().__init__(name="tripwire")
        self.count, self.at, self.action = Array(np.zeros(1, np.int32)), at, action

    def run(self):
        self.count.write(self.count.read() + 1)
        if self.count.read()[0] == self.at:
            self.action()


def build(epochs=3, at=0, action=None, filters=4, rate=None, data=None, **options):
    dense, pool = u.FullyConnected(10), u.MaxPooling(2)
    layers = [
        u.RandomShift(1), u.Conv(filters, padding=1, bias=False), u.BatchNorm(), u.Tanh(), pool, u.Dropout(0.2),
        u.Residual(u.Depooling(pool), u.AvgPooling(2)), u.Reshape((16, -1)), u.GRU(10, "last"),
        dense.tune(rate_factor=0.5), u.Tanh(), dense.twin(),
    ]  # fmt: skip
    data = data or u.Dataset(
        (X[:42], Y[:42]), (X[42:56], Y[42:56]), (X[56:], Y[56:]), classes="abcdefghij", normalize=True
    )
    optimizer = u.AdamW(rate or u.Warmup(u.Cosine(0.05)), clip_norm=1)
    options = {"batch_size": 8} | options
    training = u.Training(data, layers, u.SoftmaxCrossEntropy(smoothing=0.1), optimizer, epochs=epochs, **options)
    Tripwire(at, action).link_from(training.loader)
    return training


def results(folder):
    """All that a run leaves, but for times."""
    lines = [json.loads(line) | {"train_seconds": 0} for line in (folder / "metrics.jsonl").read_text().splitlines()]
    snapshots = [read_snapshot(folder / f"{name}.safetensors").tensors for name in ("best", "last")]
    bits = [{key: values.tobytes() for key, values in tensors.items()} for tensors in snapshots]
    return lines, (folder / "summary.json").read_text(), bits


def workflow(epochs: int = 3, at: int = 0, send: str = "SIGKILL") -> u.Training:
    return build(epochs, at, lambda: os.kill(os.getpid(), getattr(signal, send)))
