"""Discrete Fourier transforms along one axis. `ops.fft` is their public face."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from veles_lite import limits
from veles_lite.array import Values
from veles_lite.ops.assembly import concatenate, pad
from veles_lite.ops.dtypes import complex_type, real_type
from veles_lite.ops.elementwise import cast, conj, real
from veles_lite.ops.graph import Gradients, Node, Operation, Value, emit
from veles_lite.ops.leaves import constant
from veles_lite.ops.slicing import sliced

PRIMES = 2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31
"""Kernels take lengths that have no other factors."""


@dataclass(frozen=True)
class Fourier(Operation):
    """Of complex numbers, times `scale`. The axis counts from the end, so any axes before it hold more transforms."""

    axis: int
    inverse: bool
    scale: float

    TAKES_COMPLEX = True

    def compute(self, node: Node, *inputs: Values) -> Values:
        if self.inverse:
            return np.fft.ifft(inputs[0], axis=self.axis, norm="forward") * self.scale
        return np.fft.fft(inputs[0], axis=self.axis) * self.scale

    def gradient(self, node: Node, dy: Value) -> Gradients:
        return [emit(self, [dy], *dy.type)]  # its matrix is symmetric

    def multiplies(self, node: Node) -> int:
        return 4 * node.outputs[0].padded_size * node.outputs[0].padded_shape[self.axis].bit_length()


@dataclass(frozen=True)
class RealFourier(Operation):
    """Between real signals of this `length` and their frequencies from 0 up, along the last axis."""

    length: int
    inverse: bool
    scale: float

    TAKES_COMPLEX = True

    def compute(self, node: Node, *inputs: Values) -> Values:
        if self.inverse:
            return np.fft.irfft(inputs[0], self.length, norm="forward") * self.scale
        return np.fft.rfft(inputs[0]) * self.scale

    def composed(self, node: Node, *inputs: Value) -> Sequence[Value]:
        return [_through_complex(inputs[0], -1, self.length, self.inverse, self.scale)]

    def multiplies(self, node: Node) -> int:
        return 4 * node.outputs[0].padded_size * self.length.bit_length()


def prime_factors(length: int) -> list[int] | None:
    """In rising order, or None if one isn't among `PRIMES`."""
    factors = []
    for prime in PRIMES:
        while length % prime == 0:
            factors.append(prime)
            length //= prime
    return factors if length == 1 else None


def roots_of_unity(powers: Values, count: int) -> Values:
    """exp(-2πi × powers / count), in complex128."""
    roots: Values = np.exp(-2j * np.pi * (powers % count / count))
    return roots


def transformed(x: Value, axis: int, inverse: bool, scale: float) -> Value:
    """x is complex, and the axis counts from the end."""
    if x.shape[axis] == 1:
        return x
    if prime_factors(x.shape[axis]) is None:
        return _by_chirps(x, axis, inverse, scale)
    return emit(Fourier(axis, inverse, scale), [x], *x.type)


def real_transformed(x: Value, axis: int, length: int, inverse: bool, scale: float) -> Value:
    """x has `length` real numbers along the axis, or for the inverse `length // 2 + 1` complex ones."""
    if axis != -1 or length % 2 or length < 4 or prime_factors(length) is None:
        return _through_complex(x, axis, length, inverse, scale)
    size, dtype = (length, real_type(x.dtype)) if inverse else (length // 2 + 1, complex_type(x.dtype))
    return emit(RealFourier(length, inverse, scale), [x], (*x.shape[:-1], size), dtype)


def resized(x: Value, axis: int, size: int) -> Value:
    """Cut off, or filled up with zeros."""
    if size <= x.shape[axis]:
        return sliced(x, {axis % x.ndim: slice(size)})
    return pad(x, [(0, size - x.shape[axis] if own == axis % x.ndim else 0) for own in range(x.ndim)])


def _through_complex(x: Value, axis: int, length: int, inverse: bool, scale: float) -> Value:
    if not inverse:
        return resized(transformed(cast(x, complex_type(x.dtype)), axis, False, scale), axis, length // 2 + 1)
    if length > 2:
        x = concatenate([x, conj(sliced(x, {axis % x.ndim: slice((length - 1) // 2, 0, -1)}))], axis)
    return real(transformed(x, axis, True, scale))


def _by_chirps(x: Value, axis: int, inverse: bool, scale: float) -> Value:
    """Bluestein's algorithm: a convolution with a chirp, through transforms of a longer and smoother length."""
    length = int(x.shape[axis])
    longer = min(odd << ((2 * length - 2) // odd).bit_length() for odd in (1, 3, 5, 9, 15))
    limits.require_axis(longer)
    chirp = roots_of_unity(np.arange(length, dtype=np.int64) ** 2 * (-1 if inverse else 1), 2 * length)
    wrapped = np.concatenate([chirp, np.zeros(longer - 2 * length + 1), chirp[:0:-1]]).conj()
    chirps, response = (
        constant(own.reshape(-1, *[1] * (-1 - axis)), x.dtype) for own in (chirp, np.fft.fft(wrapped) / longer)
    )
    spectrum = transformed(resized(x * chirps, axis, longer), axis, False, 1.0)
    return resized(transformed(spectrum * response, axis, True, scale), axis, length) * chirps
