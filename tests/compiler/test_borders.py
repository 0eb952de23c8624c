"""A border of zeros becomes the convolution's own padding."""

import numpy as np
import pytest

from tests.compiler.test_producers import files_if_right, random
from veles_lite import grad, ops

NONE = (0, 0)


def convolved(x, **settings):
    return [ops.conv(x, random(3, 3, x.shape[-1], 7), **settings)]


FOLDED = {
    "after alone, strided": lambda x: convolved(ops.pad(x, [NONE, (0, 1), (0, 1), NONE]), stride=2),
    "besides its own": lambda x: convolved(ops.pad(x, [NONE, (1, 0), (3, 2), NONE]), padding=1, dilation=2),
    "channels first": lambda x: convolved(
        ops.pad(x.transpose(0, 3, 1, 2), [NONE, NONE, (2, 1), (0, 1)]).transpose(0, 2, 3, 1)
    ),
}
KEPT = {
    "ones": lambda x: convolved(ops.pad(x, [NONE, (1, 1), (1, 1), NONE], constant_values=1)),
    "channels": lambda x: convolved(ops.pad(x, [NONE, (1, 1), (1, 1), (0, 1)])),
    "wider than the kernel": lambda x: convolved(ops.pad(x, [NONE, (3, 0), NONE, NONE])),
}


@pytest.mark.parametrize("label", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FOLDED | KEPT)
def test_only_zeros_around_the_pixels_are_folded(name, label):
    files = files_if_right((FOLDED | KEPT)[name], random(2, 8, 9, 5), label)
    assert any(file.startswith("generated/") for file in files) == (name in KEPT)


def test_gradients_go_through_the_border():
    def loss(x, weights):
        return ops.sum(ops.conv(ops.pad(x, [NONE, (0, 1), (2, 1), NONE]), weights, stride=2) ** 2)

    files_if_right(lambda x: grad(loss, (0, 1))(x, x[0, :3, :3, :, None] * np.ones(4, np.float32)), random(2, 8, 9, 5))
