"""Fourier transforms of complex numbers that are split into their parts, and how many passes they take."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from veles_lite.array import Values
from veles_lite.devices.device import Target
from veles_lite.ops.fourier import Fourier, RealFourier, prime_factors
from veles_lite.ops.graph import Node, Operation

# The most points that a lane takes in one pass: in the second cache of a CPU, or in the registers of a GPU.
_LONGEST_PASS = {"cpu": 2048, "gpu": 16}
# Up to this length, idle lanes cost less than a second pass.
_SHORT = 64


@dataclass(frozen=True)
class FourierOfParts(Operation):
    """Its input is (real, imaginary) pairs, or both parts, or only the real one. It gives pairs or both parts.

    The real signal of a `RealFourier` counts as pairs, and is at most one pass long.
    """

    transform: Fourier | RealFourier
    space: tuple[int, int, int]
    """The pairs as (outer, length, inner)."""
    reads_pairs: bool

    def compute(self, node: Node, *inputs: Values) -> Values | tuple[Values, Values]:
        op, x = self.transform, inputs[0]
        if self.reads_pairs and (isinstance(op, Fourier) or op.inverse):
            inputs = x[..., 0], x[..., 1]
        y = op.compute(node, inputs[0] + 1j * inputs[1] if len(inputs) == 2 else inputs[0])
        if len(node.outputs) == 2:
            return y.real, y.imag
        return np.stack([y.real, y.imag], -1) if y.dtype.kind == "c" else y


def pass_lengths(target: Target, length: int, count: int) -> list[int]:
    """Factors of the length, of about one size, for `count` transforms. Those with the most twos come first."""
    factors, longest = prime_factors(length), _LONGEST_PASS[target.shapes]
    assert factors is not None
    fills_the_lanes = 3 * count >= target.width or length <= _SHORT
    passes = 1 if fills_the_lanes or len(factors) == 1 else 2
    while True:
        lengths = [1] * passes
        for factor in reversed(factors):
            lengths[lengths.index(min(lengths))] *= factor
        if all(points <= longest or points in factors for points in lengths):
            return sorted(lengths, key=lambda points: -math.gcd(points, 2**11))
        passes += 1
