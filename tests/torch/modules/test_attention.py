"""`nn.MultiheadAttention` with its masks."""

import pytest
import torch
from torch import nn

from tests.torch.modules.comparing import Module, assert_learns_alike

FUTURE = torch.ones(4, 4, dtype=torch.bool).triu(1)
MASKS = {
    "causal": lambda x: {"attn_mask": FUTURE, "is_causal": True},
    "padding": lambda x: {"key_padding_mask": x[..., 0] > x[..., 0].mean(1, keepdim=True)},
    "both": lambda x: {"attn_mask": FUTURE, "is_causal": True, "key_padding_mask": x[..., 0] > x[:, :1, 0]},
    "for each head": lambda x: {"attn_mask": torch.cat([x[..., :4], x[..., 2:]])},
    "weights": lambda x: {"attn_mask": FUTURE, "need_weights": True},
}


@pytest.mark.parametrize("name", MASKS)
def test_it_learns_as_in_pytorch(name):
    def forward(self, x):
        settings = {"need_weights": False} | MASKS[name](x)
        y = self.first(x, x, x, **settings)[0].transpose(0, 1)
        return self.second(y, y.flip(0), y.sin(), **settings)[0]

    parts = {"first": nn.MultiheadAttention(6, 2, batch_first=True), "second": nn.MultiheadAttention(6, 2, bias=False)}
    assert_learns_alike(Module(forward, **parts), torch.randn(3, 4, 6), example=torch.randn(2, 4, 6))
