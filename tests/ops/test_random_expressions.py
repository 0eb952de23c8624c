"""Seeded random expression graphs against PyTorch: values and gradients, on every backend, fused and unfused."""

import numpy as np
import pytest
import torch

from tests.backends import FORCED, open_backend
from tests.onnx.test_export import check, model_with
from tests.ops.expressions import Expression, input_for
from veles_lite import Array
from veles_lite.parity.fused import FusedLayers
from veles_lite.testing import assert_close

QUICK = {"numpy": 150, "cpu": 16, "cpu-width16": 3, "cpu-width4": 3, "opencl": 1, "opencl-gpu": 1, "cuda": 3}


def runs():
    """Each backend gets other seeds."""
    for number, label in enumerate(dict.fromkeys([*QUICK, *FORCED])):
        for place in range(max(QUICK.get(label, 0), 25)):
            yield pytest.param(label, 1000 * number + place, marks=[pytest.mark.sweep] * (place >= QUICK.get(label, 0)))


def compare(seed, device, fuse):
    layer, x = Expression(seed), input_for(seed)
    flow = FusedLayers([layer], fuse, whole_weights=False)
    flow.input = Array(x)
    flow.initialize(device)
    flow.run()
    given = torch.tensor(x, dtype=float, requires_grad=True)
    y, weights = layer.in_torch(given)
    assert_close(flow.output.read(), y.detach())
    y.backward(torch.tensor(flow.output.gradient.read(), dtype=float))
    # As one vector, since a gradient that cancels to zero has no scale of its own.
    ours = [flow.batch, *(getattr(layer, name) for name in weights)]
    theirs = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in [given, *weights.values()]]
    assert_close(np.hstack([a.gradient.read().ravel() for a in ours]), np.hstack([g.ravel() for g in theirs]))


@pytest.mark.parametrize(("label", "seed"), list(runs()))
@pytest.mark.slow
def test_an_expression_agrees_with_pytorch(label, seed, share_everything):
    for fuse in (True, False):
        compare(seed, open_backend(label), fuse)


@pytest.mark.parametrize("seed", range(60))
def test_an_expression_exports_and_imports(seed):
    model = model_with(layer := Expression(seed), x := input_for(seed))
    check(model, x[:2], and_back=not layer.builder.mixes_samples)
