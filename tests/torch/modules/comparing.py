"""Small modules, and holding a layer to the module that it was made of."""

import torch
from torch import nn

from veles_lite import jit, ops
from veles_lite import units as u
from veles_lite.testing import assert_close
from veles_lite.units import from_torch


class Module(nn.Module):
    """With these attributes, and this function of itself and its inputs as its forward."""

    def __init__(self, forward, **attributes):
        super().__init__()
        self.function = forward
        for name, attribute in attributes.items():
            setattr(self, name, attribute)

    def forward(self, x):
        return self.function(self, x)


def assert_same_state(layer, module, tolerance=1e-4):
    ours, theirs = layer.state_dict(), module.state_dict()
    assert [*ours] == [*theirs]
    for key, tensor in theirs.items():
        assert ours[key].dtype == tensor.dtype
        assert_close(ours[key].numpy(), tensor.numpy(), key, tolerance)


def assert_learns_alike(module, x, device="numpy", fresh=None, example=None):
    layer, module = from_torch(module, x if example is None else example), fresh or module
    ours, theirs = u.SGD(0.1), torch.optim.SGD(module.parameters(), 0.1)
    step = jit(lambda x: ours.minimize(ops.mean(ops.sin(layer(x))), layer), device=device)
    for _ in range(3):
        step(x.numpy())
        theirs.zero_grad()
        module(x.clone()).sin().mean().backward()
        theirs.step()
    assert_same_state(layer, module)
