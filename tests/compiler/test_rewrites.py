"""Expressions that the compiler's passes rewrite, beside some that look alike and must stay as they are."""

import numpy as np
import pytest
import torch

from tests.backends import open_backend
from veles_lite import Array, OpsUnit, ops
from veles_lite import units as u
from veles_lite.parity.fused import FusedLayers
from veles_lite.testing import assert_close

RNG = np.random.default_rng(0)
X, WEIGHTS, TABLE = (RNG.normal(size=shape).astype(np.float32) for shape in [(2, 4, 4, 4), (4, 4), (4, 4)])
FORMULAS = {
    "a shift and then a scale": lambda m, x: (x @ WEIGHTS + TABLE[0]) * TABLE[1] - TABLE[2],
    "a scale for each row too": lambda m, x: (x @ WEIGHTS) * TABLE,
    "two transposes": lambda m, x: m.transpose(m.transpose(x, (0, 2, 1, 3)), (0, 1, 3, 2)),
    "one mask with two fills": lambda m, x: m.where(x > 0, m.where(x > 0, x, 1), 2),
    "pads with a fill": lambda m, x: (
        m.pad(x, [(0, 0)] * 3 + [(0, 4)], constant_values=1) + m.pad(x, [(0, 0)] * 3 + [(4, 0)])
    ),
}


class Formula(u.Layer):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, x):
        return FORMULAS[self.formula](ops, x) + self.parameter("bias", (1,), init=0.0)


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("label", ["numpy", "cpu"])
def test_a_prediction_gives_what_numpy_does(label, formula):
    expected = FORMULAS[formula](np, X).astype(np.float32)
    data = u.Dataset((X, expected), (X, expected))
    training = u.Training(data, [Formula(formula)], u.MeanSquaredError(), u.SGD(0.1), epochs=1)
    training.initialize(open_backend(label))
    assert_close(training.predict(X), expected)


class PoolBesideItsInput(u.Layer):
    def forward(self, x):
        return ops.max_pool(x, 2)[0] + x.mean((1, 2), keepdims=True)


def test_a_pools_gradient_is_added_to_a_dense_one(cpu):
    flow, x = FusedLayers([PoolBesideItsInput()]), torch.tensor(X, requires_grad=True)
    flow.input = Array(X)
    flow.initialize(cpu)
    flow.run()
    y = torch.max_pool2d(x.movedim(3, 1), 2).movedim(1, 3) + x.mean((1, 2), keepdim=True)
    y.backward(torch.tensor(flow.output.gradient.read()))
    assert_close(flow.batch.gradient.read(), x.grad)


def test_constants_that_differ_only_in_type_are_folded_apart(cpu):
    class Both(OpsUnit):
        def forward(self, x, counts):
            mask = ops.asarray(np.tril(np.ones((3, 3), bool)))
            return {"kept": counts * ops.where(mask, 1, 0), "output": x @ ops.where(mask, 1.0, 0.0)}

    unit = Both()
    unit.x, unit.counts = Array(np.ones((1, 3), np.float32)), Array(np.ones((3, 3), np.int32))
    unit.initialize(cpu)
    unit.run()
    assert (unit.output.read().tolist(), unit.kept.read().sum()) == ([[3, 2, 1]], 6)


def test_constants_are_folded_in_float32(cpu):
    class Compare(OpsUnit):
        def forward(self, x):
            return x * (ops.asarray(np.float32([0.1, 0.3, 0.4])) <= 0.3) + ops.floor(ops.full(3, 0.29) * 100)

    unit = Compare()
    unit.x = Array(np.ones(3, np.float32))
    unit.initialize(cpu)
    unit.run()
    assert unit.output.read().tolist() == [30, 30, 29]
