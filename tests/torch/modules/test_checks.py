"""A layer raises where its module would, and the checks cost its samples' independence nothing."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.backends import EVERY_BACKEND, open_backend
from tests.torch.modules.comparing import Module, assert_same_state
from veles_lite import BadFormatError, jit, ops, vmap
from veles_lite import units as u
from veles_lite.ops.complaints import Complain
from veles_lite.testing import assert_close
from veles_lite.units import from_torch

GOOD, BAD = np.int32([[0, 4], [1, 2]]), np.int32([[0, 4], [5, 2]])
OUT_OF_RANGE = "embedding: an index is out of range for a size of 5"


def bag():
    return Module(lambda self, x: self.table(x).mean(1), table=nn.Embedding(5, 3))


def training_of(layer, x):
    data = x, np.arange(len(x), dtype=np.int32) % 3
    return u.Training(u.Dataset(data, data), layer, u.SoftmaxCrossEntropy(), epochs=1)


@pytest.mark.parametrize("label", EVERY_BACKEND)
def test_a_step_raises_before_it_changes_a_weight(label):
    module, optimizer = bag(), u.SGD(0.1)
    layer = from_torch(module, GOOD)
    step = jit(lambda x: optimizer.minimize(ops.sum(layer(x - 1) ** 2), layer), device=open_backend(label))
    with pytest.raises(BadFormatError, match=f"TorchModule: {OUT_OF_RANGE}"):
        step(BAD + 1)
    assert_same_state(layer, module, tolerance=0)
    assert np.isfinite(float(step(GOOD + 1)))


@pytest.mark.parametrize(
    "around", [lambda f: vmap(f), lambda f: lambda xs: ops.scan(lambda _, x: (0, f(x)), 0, xs)[1]], ids=["vmap", "scan"]
)
def test_it_raises_within_transforms(around):
    layer = from_torch(Module(lambda self, x: torch.zeros(len(x), 5).scatter(1, x, 1.0)), torch.tensor(GOOD).long())
    function = jit(around(layer), device="numpy")
    assert function(np.stack([GOOD, GOOD])).read().sum() == 8
    with pytest.raises(BadFormatError, match="scatter: an index is out of range"):
        function(np.stack([GOOD, BAD]))


def test_a_loaders_tokens_are_checked_once(monkeypatch):
    for x, message in (BAD, OUT_OF_RANGE), (GOOD + np.float32(0.5), "its x holds fractions"):
        with pytest.raises(BadFormatError, match=message):
            training_of(from_torch(bag(), GOOD), x).fit(open_backend("cpu"))
    monkeypatch.setattr(Complain, "compute", lambda *_: pytest.fail("a step waits for the host"))
    training_of(from_torch(bag(), GOOD), GOOD).fit(open_backend("cpu"))


def _masked(self, tokens):
    """As transformers builds an attention mask."""
    rows, steps = (torch.arange(size) for size in tokens.shape)
    mask = (tokens > 0)[rows[:, None, None], steps[None, None, :]]
    y = self.table(tokens)
    return (mask.float() @ y)[:, 0] + y[rows, (tokens > 0).sum(1) - 1]


@pytest.mark.parametrize("label", ["numpy", "cpu"])
def test_a_model_raises_and_still_takes_samples_together(label):
    module = Module(_masked, table=nn.Embedding(5, 3))
    training = training_of(from_torch(module, GOOD), GOOD)
    training.initialize(open_backend(label))
    model, tokens = training.as_model(), np.int32([[3, 0], [1, 2], [0, 0]])
    assert_close(model.predict(tokens), module(torch.tensor(tokens)).softmax(1).detach().numpy())
    with pytest.raises(BadFormatError, match=OUT_OF_RANGE):
        model.predict(BAD)
    assert model.rows_are_independent(tokens)
