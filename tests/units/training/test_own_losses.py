import copy
import pickle

import numpy as np
import pytest

from veles_lite import BadFormatError, GraphError, jit, ops
from veles_lite.testing import assert_close
from veles_lite.units import (
    SGD,
    Dataset,
    FullyConnected,
    Huber,
    Layer,
    Loss,
    MeanSquaredError,
    Mixup,
    Residual,
    Sequences,
    Sequential,
    SoftmaxCrossEntropy,
    Tanh,
    Training,
)  # fmt: skip

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((22, 5), np.float32), RANDOM.standard_normal((22, 2), np.float32)
LABELS = RANDOM.integers(0, 3, 22)


def weights_after(training, device="numpy"):
    training.fit(device)
    return np.concatenate([tensor.read().ravel() for layer in training.layers for tensor in layer.parameters()])


class OneNumber(Loss):
    def forward(self, output, target):
        return ops.sum((output - target) ** 2) / (2 * len(output))


def test_one_number_for_the_batch_trains_as_its_mean_does(device):
    def trained(loss):
        return weights_after(Training(Dataset((X, Y), (X, Y)), FullyConnected(2), loss, SGD(0.1), batch_size=8), device)

    assert_close(trained(OneNumber()), trained(MeanSquaredError()))


def test_one_number_cannot_be_weighted():
    with pytest.raises(BadFormatError, match="a value for each sample"):
        OneNumber()(Y, Y, "numpy", weights=np.ones(22))


class TwoHeads(Layer):
    def __init__(self):
        super().__init__()
        self.kind, self.size = FullyConnected(3), FullyConnected(2)

    def forward(self, x):
        pooled = ops.mean(x, axis=1) if x.ndim == 3 else x
        self.add_loss("small", ops.mean(self.size(pooled) ** 2, axis=1))
        return {"kind": self.kind(x), "size": self.size(pooled)}


def two_heads(kind, ragged=False, first=(), weights=(), **options):
    lengths = np.arange(22) % 4 + 1
    x = Sequences([np.tile(row, (n, 1)) for row, n in zip(X, lengths, strict=True)]) if ragged else X
    labels = Sequences([np.full(n, label) for label, n in zip(LABELS, lengths, strict=True)]) if ragged else LABELS
    split = x, {"kind": labels, "size": Y}, *weights
    losses = {"kind": kind, "size": MeanSquaredError()}
    return Training(Dataset(split, split), [*first, TwoHeads()], losses, SGD(0.1), epochs=2, **options)


@pytest.mark.parametrize(
    ("settings", "data"),
    [
        ({"ignore": 1}, {}),
        ({"class_weights": [1, 5, 0.1]}, {"weights": [np.arange(22.0)]}),
        ({}, {"weights": [np.arange(22.0)]}),
        ({}, {"ragged": True}),
    ],
    ids=["ignored labels", "class weights", "sample weights", "steps"],
)
def test_accumulating_several_losses_is_one_large_batch(settings, data, cpu):
    whole = two_heads(SoftmaxCrossEntropy(**settings), **data, batch_size=12)
    pieces = two_heads(SoftmaxCrossEntropy(**settings), **data, batch_size=4, accumulate=3)
    assert_close(weights_after(pieces, cpu), weights_after(whole))


def test_accumulating_unknown_counts_is_refused():
    training = two_heads(SoftmaxCrossEntropy(ignore=1), first=[Mixup()], batch_size=4, accumulate=3)
    with pytest.raises(GraphError, match="must know the targets ahead"):
        training.fit("numpy")


def test_a_called_loss_compares_the_lengths_of_its_target():
    def sequences(*lengths):
        return Sequences([np.ones((n, 2), np.float32) for n in lengths])

    assert MeanSquaredError()(sequences(3, 1), sequences(3, 1), "numpy") == 0
    with pytest.raises(BadFormatError, match="has 3 steps in one and 1 in the other"):
        MeanSquaredError()(sequences(3, 1), sequences(1, 3), "numpy")


def test_a_loss_follows_the_shapes_of_its_calls():
    loss = MeanSquaredError()
    for rows in (2, 9, 3):
        assert_close(loss(Y[:rows], 0 * Y[:rows], "numpy"), np.mean(Y[:rows] ** 2))
        assert_close(loss.backward(), Y[:rows] / rows)
    with pytest.raises(BadFormatError, match="don't fit"):
        loss(Y[:3], Y[:9])


def test_a_loss_in_a_function_gives_what_a_call_does(device):
    loss, scores, weights = SoftmaxCrossEntropy(class_weights=[1, 2, 3], ignore=0), X[:, :3], np.abs(X[:, 3])
    traced = jit(lambda x, y, each: loss(x, y, weights=each), device=device)
    assert_close(float(traced(scores, LABELS, weights)), loss(scores, LABELS, "numpy", weights=weights))
    with pytest.raises(BadFormatError, match="the label 7"):
        traced(scores, np.full(22, 7), weights)
    assert np.isnan(float(jit(lambda x, y: loss(x, y + 7), device=device)(scores, LABELS)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_networks_and_losses_are_copied_out_of_a_training(duplicate):
    net, loss = Sequential(Residual(FullyConnected(5), Tanh(), name="block"), FullyConnected(2)), Huber(0.5)
    Training(Dataset((X, Y), (X, Y)), net, loss, epochs=1).fit("numpy")
    other, before = duplicate(net), net(X)
    assert_close(other(X, "numpy"), before)
    assert other["block"].layers[0] is other.layers[0]
    Training(Dataset((X, Y), (X, Y)), other, duplicate(loss), epochs=1).fit("numpy")
    assert np.array_equal(net(X), before) and not np.array_equal(other(X), before)
    assert duplicate(loss)(Y, 0 * Y, "numpy") == Huber(0.5)(Y, 0 * Y, "numpy")
