"""Runs to share among ranks: a workflow file, and a script that trains each. shared_runs.py DEVICE FOLDER RUN..."""

import os
import signal
import sys
from pathlib import Path

import numpy as np

from tests.units.layers.own_layers import Focal, Gain, Variational
from tests.units.training import two_headed
from veles_lite import Unit
from veles_lite import units as u
from veles_lite.data import rows
from veles_lite.units.loading import streaming
from veles_lite.units.training import buckets

X, Y = u.load_dataset("digits").train.take(np.arange(60))


def split(x, y):
    """In batches of 7, the last one of training has one sample, and that of validation two."""
    return u.Dataset(*((x[part], y[part]) for part in (slice(29), slice(29, 45), slice(45, 60))))


def images(*more):
    layers = [
        u.RandomShift(1),
        u.RandomFlip(),
        u.Conv(3, bias=not more),
        *more,
        u.Tanh(),
        u.Dropout(0.2),
        u.FullyConnected(10),
    ]
    loss = u.SoftmaxCrossEntropy(class_weights=range(1, 11), ignore=3)
    return split(X, Y), layers, loss


def sequences():
    tokens = u.Sequences((X.reshape(60, -1)[:, 18:24] > 0.5).astype(int), 1 + np.arange(60) % 6)
    layers = [u.Embedding(2, 3), u.GRU(4), u.LayerNorm(), u.FullyConnected(1)]
    return split(tokens, X.reshape(60, -1)[:, 30:36, None].astype(np.float32)), layers, u.Huber()


def table(length):
    """With long texts, the rows are few only on a rank with fewer samples."""
    tokens = np.random.default_rng(0).integers(40, size=(60, length)) * 200
    layers = [u.Embedding(9000, 8), u.GlobalAvgPooling(), u.FullyConnected(10)]
    return split(tokens, Y), layers, u.SoftmaxCrossEntropy(class_weights=range(1, 11), ignore=3)


def streamed():
    data = split(X, Y)
    data.train = data.train._replace(x=rows.Rows(np.asarray(data.train.x)))
    return data, [u.FullyConnected(10)], u.SoftmaxCrossEntropy()


def own():
    return split(X, Y), [Variational(3), Gain(), u.FullyConnected(10)], Focal()


def items():
    class Items:
        def __len__(self):
            return 29

        def __getitem__(self, number):
            return X[number], Y[number]

    layers = [u.RandomRotation(), u.RandomResizedCrop(), u.ColorJitter(), u.FullyConnected(10)]
    return u.Dataset(Items(), lambda: [(X[29:34], Y[29:34]), (X[34:45], Y[34:45])], (X[45:], Y[45:])), layers, u.Focal()


def pytorch():
    import torch
    from torch import nn

    torch.manual_seed(0)
    convolution = nn.Conv2d(1, 3, 3, bias=False)
    module = nn.Sequential(convolution, nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(108, 10))
    return split(X, Y), [u.Transpose((2, 0, 1)), u.from_torch(module, torch.zeros(2, 1, 8, 8))], u.SoftmaxCrossEntropy()


OPTIONS = {"two heads": {"accumulate": 2, "ema": 0.8, "metrics": {"kind": "roc_auc"}, "loss_weights": {"price": 0.1}}}
OPTIONS["sequences"] = {"accumulate": 2}
OPTIONS["synchronized"] = OPTIONS["pytorch"] = {"sync_batch_norm": True}
RUNS = {
    "two heads": two_headed.parts,
    "items": items,
    "images": images,
    "doubles": images,
    "own": own,
    "pytorch": pytorch,
    "sequences": sequences,
    "streamed": streamed,
    "rows": lambda: table(5),
    "many rows": lambda: table(130),
    "normalized": lambda: images(u.BatchNorm()),
    "synchronized": lambda: images(u.BatchNorm(), u.Conv(2, 2, bias=False), u.Residual(u.BatchNorm())),
}


def build(run, epochs=3):
    optimizer = u.SGD(u.Cosine(0.2), 0.9, clip_norm=1)
    training = u.Training(*RUNS[run](), optimizer, epochs=epochs, batch_size=7, **OPTIONS.get(run, {}))
    if run in ("doubles", "pytorch"):
        training.precision = "float64"
    return training


def outcome(run, device):
    """The figures, and each array of state."""
    training = build(run)
    history = training.fit(device)
    figures = [[value for key, value in epoch.items() if key.endswith(("loss", "auc"))] for epoch in history]
    state = {f"{layer.name}.{name}": a.read() for layer in training.layers for name, a in layer.state().items()}
    return {"losses": np.array(figures), "test": np.array(training.decision.test.loss), **state}


class Mishap(Unit):
    def __init__(self, training, kind, at):
        super().__init__()
        self.training, self.kind, self.left = training, kind, at

    def run(self):
        self.left -= 1
        if self.left or self.training.ranks.rank != 1:
            return
        if self.kind == "raise":
            raise RuntimeError("the sensor has failed")
        if self.kind == "complete":
            self.training.decision.complete.set(True)
        elif self.kind == "stop":
            self.training.stop()
        else:
            os.kill(os.getpid(), getattr(signal, self.kind))


def workflow(mishap: str = "", at: int = 11, uneven: bool = False) -> u.Training:
    training = build("images")
    training.epochs += uneven * training.ranks.rank
    print("built")
    if mishap:
        Mishap(training, mishap, at).link_from(training.loader)
    return training


if __name__ == "__main__":
    device, folder, *runs = sys.argv[1:]
    streaming._WINDOW_BYTES, buckets._BUCKET_VALUES = 4000, 10
    for run in runs:
        np.savez(Path(folder, f"{run}-{os.environ['PMI_RANK']}"), **outcome(run, device))
