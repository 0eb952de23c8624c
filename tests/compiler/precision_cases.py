"""Layers in bfloat16 and int8, for any device."""

from dataclasses import replace

import numpy as np

from veles_lite import open_device
from veles_lite.data.signature import Signature
from veles_lite.models.model import Model
from veles_lite.testing import assert_close, check_parity
from veles_lite.units import (
    BatchNorm,
    Conv,
    Deconv,
    FullyConnected,
    Gelu,
    MaxPooling,
    MeanSquaredError,
    Relu,
    Sequential,
)  # fmt: skip
from veles_lite.units.networks.building import build_network

# One product each, so that all backends round the very same operands.
PRODUCTS = {
    "dense": (lambda: FullyConnected(70), (22, 300)),
    "dense, all odd": (lambda: FullyConnected(19), (5, 7, 37)),
    "dense, one row": (lambda: FullyConnected(33), (1, 64)),
    "1×1": (lambda: Conv(36, 1), (3, 9, 7, 40)),
    "strided": (lambda: Conv(44, 3, 2, 1), (5, 11, 12, 34)),
    "groups, odd channels": (lambda: Conv(12, (2, 3), groups=2), (2, 6, 7, 10)),
    "Winograd": (lambda: Conv(40, 3, padding=1), (4, 16, 14, 33)),
    "depthwise": (lambda: Conv(18, 3, groups=18), (2, 6, 7, 18)),
    "deconv": (lambda: Deconv(20, 4, 2, 1), (2, 5, 6, 24)),
}
# One product that is quantized. In the last two, K is no whole number of words.
QUANTIZED = {
    "dense": (lambda: [FullyConnected(70), Gelu()], (22, 1200)),
    "dense, one row": (lambda: [FullyConnected(33)], (1, 64)),
    "dense on steps": (lambda: [FullyConnected(19)], (3, 7, 36)),
    "padded conv": (lambda: [Conv(44, 3, 2, 1), BatchNorm(), Relu()], (3, 11, 12, 68)),
    "conv, pool": (lambda: [Conv(20, (2, 3), padding=2, dilation=2), MaxPooling(2)], (2, 9, 8, 72)),
    "1×1": (lambda: [Conv(36, 1)], (3, 9, 7, 80)),
    "conv on steps": (lambda: [Conv(8, 3, padding=1)], (2, 30, 76)),
    "odd dense": (lambda: [FullyConnected(9)], (4, 37)),
    "odd conv": (lambda: [Conv(9, 3, padding=1)], (2, 5, 6, 67)),
}


def in_bfloat16(flow):
    flow.precision = "bfloat16"
    return flow


def with_dots(monkeypatch, device, *kinds):
    """Kernels then take the path for these instructions, with plain arithmetic in place of any that is missing."""
    monkeypatch.setattr(
        device, "target", replace(device.target, dot_types=frozenset(kinds), sums_pairs=False, has_amx=False)
    )
    return device


def with_pair_sums(monkeypatch, device):
    """As on AVX2 without VNNI."""
    monkeypatch.setattr(device, "target", replace(device.target, dot_types=frozenset(), sums_pairs=True, has_amx=False))
    return device


def samples(shape):
    """Off centre and of very different sizes, so that each needs its own scale and zero point."""
    rng = np.random.default_rng(0)
    sizes = np.geomspace(1, 1000, shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    return ((rng.standard_normal(shape) + 1) * sizes).astype(np.float32)


def model_of(layers, x, device, precision):
    """Untrained, and with the same weights each time."""
    Sequential(*layers)(x, "numpy")
    signature = Signature(x.shape[1:], integer=x.dtype.kind == "i")
    network = build_network([layer.twin() for layer in layers])
    return Model(network, MeanSquaredError(), signature, device, len(x)).in_precision(precision)


def assert_samples_close(actual, expected, tolerance=1e-4):
    for own, wanted in zip(actual, expected, strict=True):
        assert_close(own, wanted, tolerance=tolerance)


def check_int8(case, device):
    """numpy in float32 gives each activation the same level, and sums without any of the kernels' tricks."""
    make, shape = QUANTIZED[case]
    x = samples(shape)
    ours, reference = (model_of(make(), x, own, "int8").predict(x) for own in (device, open_device("numpy")))
    assert_samples_close(ours, reference)


def check_bfloat16(case, device):
    make, shape = PRODUCTS[case]
    made = []
    assert check_parity(lambda: made.append(in_bfloat16(Sequential(make()))) or made[-1], device, input=shape) <= 1e-4
    plain = made[0].layers[0].twin()(made[0].input.read(), "numpy")
    assert assert_close(made[0].output.read(), plain, tolerance=0.02) > 1e-4
