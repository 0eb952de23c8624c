"""Each of unequal sequences gives what it would alone, also one of a single step."""

import pytest
import torch
from torch import nn

from tests.torch.modules.comparing import Module
from veles_lite.testing import assert_close
from veles_lite.units import Sequences, from_torch

FORWARDS = {
    "encoder": lambda self, x: self.block(x + self.places[: x.shape[1]]).mean(1),
    "class token": lambda self, x: self.block(torch.cat([self.places[:1].expand(len(x), 1, 4), x], 1))[:, 0],
    "convolution": lambda self, x: self.conv(x.mT).relu().amax(2),
    "products": lambda self, x: ((x @ x.mT).softmax(-1) @ x).logsumexp(1),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_each_gives_what_it_would_alone(name):
    parts = {"block": nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), "conv": nn.Conv1d(4, 4, 3, padding=1)}
    module = Module(FORWARDS[name], places=nn.Parameter(torch.randn(9, 4)), **parts).eval()
    x, lengths = torch.randn(3, 7, 4), [7, 1, 3]
    alone = torch.cat([module(x[row, None, :length]) for row, length in enumerate(lengths)])
    y = from_torch(module, x)(Sequences(x.numpy(), lengths), "numpy", training=False)
    assert_close(y, alone.detach().numpy())
