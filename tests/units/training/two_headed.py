"""A small run with two inputs, two outputs, an added loss and a weight for each sample."""

import numpy as np

from veles_lite import ops
from veles_lite import units as u

PICTURES, KINDS = u.load_dataset("digits").train.take(np.arange(60))
ROWS = np.random.default_rng(0).normal(5, 2, (60, 3)).astype(np.float32)
X = {"picture": PICTURES, "row": ROWS, "brand": np.arange(60) % 4}
Y = {"kind": KINDS, "price": (ROWS[:, :1] - 5 + KINDS[:, None] / 9).astype(np.float32)}
WEIGHTS = 0.5 + np.arange(60) % 3


def rows_of(samples, rows):
    return {key: values[rows] for key, values in samples.items()}


def triple(rows):
    return rows_of(X, rows), rows_of(Y, rows), WEIGHTS[rows]


class TwoHeads(u.Layer):
    def __init__(self, *, name=None):
        super().__init__(name=name)
        self.look, self.brands = u.FullyConnected(12), u.Embedding(4, 2)
        self.kind, self.price = u.FullyConnected(10), u.FullyConnected(1)

    def forward(self, picture, row, brand):
        seen = ops.tanh(self.look(picture))
        self.add_loss("size", 0.01 * ops.sum(seen**2, axis=-1))
        both = ops.concatenate([seen, row, self.brands(brand)[:, 0]], axis=-1)
        return {"kind": self.kind(seen), "price": self.price(both), "seen": seen}


def parts():
    """In batches of 7, the last one of training has one sample."""
    data = u.Dataset(triple(slice(29)), triple(slice(29, 45)), triple(slice(45, 60)), normalize=["row"])
    return data, [TwoHeads()], {"kind": u.SoftmaxCrossEntropy(), "price": u.MeanSquaredError()}


def two_headed(**options):
    options = {"epochs": 2, "batch_size": 7, "loss_weights": {"price": 0.3}, **options}
    return u.Training(*parts(), u.SGD(0.1, 0.5), **options)
