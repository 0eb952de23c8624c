"""Complex arithmetic on real and imaginary parts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from veles_lite.ops.creation import zeros_like
from veles_lite.ops.elementwise import (
    asinh,
    atan2,
    copysign,
    cos,
    cosh,
    exp,
    expm1,
    hypot,
    log,
    log1p,
    sin,
    sinh,
    sqrt,
    square,
    tan,
    where,
)
from veles_lite.ops.graph import Value


class Parts(NamedTuple):
    real: Value
    imaginary: Value | None
    """None for a number that is known to be real."""
    pairs: Value | None = None
    """Both parts on a last axis, as in numpy's arrays, if they lie so in memory."""

    @property
    def both(self) -> tuple[Value, Value]:
        return self.real, zeros_like(self.real) if self.imaginary is None else self.imaginary

    def mapped(self, linear: Callable[[Value], Value]) -> Parts:
        return Parts(linear(self.real), None if self.imaginary is None else linear(self.imaginary))


def product(x: Parts, y: Parts, times: Callable[[Value, Value], Value] = Value.__mul__) -> Parts:
    if y.imaginary is None:
        return x.mapped(lambda part: times(part, y.real))
    if x.imaginary is None:
        return y.mapped(lambda part: times(x.real, part))
    (a, b), (c, d) = x.both, y.both
    return Parts(times(a, c) - times(b, d), times(a, d) + times(b, c))


def _quotient(x: Parts, y: Parts) -> Parts:
    """Smith's algorithm, which squares nothing that could overflow."""
    if y.imaginary is None:
        return x.mapped(lambda part: part / y.real)
    (a, b), (c, d) = x.both, y.both
    is_flat = abs(c) >= abs(d)
    larger, smaller = where(is_flat, c, d), where(is_flat, d, c)
    ratio = where(smaller == 0, 0, smaller / larger)
    size = larger + smaller * ratio
    return Parts(
        where(is_flat, a + b * ratio, a * ratio + b) / size, where(is_flat, b - a * ratio, b * ratio - a) / size
    )


def _exp(z: Parts) -> Parts:
    size, y = exp(z.real), z.both[1]
    return Parts(size * cos(y), where(y == 0, y, size * sin(y)))


def _log(z: Parts) -> Parts:
    x, y = z.both
    return Parts(log(hypot(x, y)), atan2(y, x))


def _sqrt(z: Parts) -> Parts:
    """The larger part comes from a sum that cancels nothing, and the smaller from that."""
    x, y = z.both
    larger = sqrt(abs(x) / 2 + hypot(x, y) / 2)
    smaller = where(larger == 0, 0, abs(y) / (2 * larger))
    return Parts(where(x >= 0, larger, smaller), copysign(where(x >= 0, smaller, larger), y))


def _power(base: Parts, exponent: Parts) -> Parts:
    (x, y), is_zero = _exp(product(exponent, _log(base))).both, _equal(base, Parts(zeros_like(base.real), None))
    at_zero = where(exponent.real > 0, 0, where(exponent.real == 0, 1, x))
    return Parts(where(is_zero, at_zero, x), where(is_zero, 0, y))


def _expm1(z: Parts) -> Parts:
    x, y = z.both
    return Parts(expm1(x) * cos(y) - 2 * square(sin(y / 2)), _exp(z).imaginary)


def _log1p(z: Parts) -> Parts:
    x, y = z.both
    whole = _log(Parts(1 + x, y))
    return Parts(where(hypot(x, y) < 0.5, log1p(x * (2 + x) + y * y) / 2, whole.real), whole.imaginary)


def _sinh(z: Parts) -> Parts:
    x, y = z.both
    return Parts(sinh(x) * cos(y), where(y == 0, y, cosh(x) * sin(y)))


def _cos(z: Parts) -> Parts:
    x, y = z.both
    return Parts(cos(x) * cosh(y), where(x == 0, x, -sin(x) * sinh(y)))


def _tanh(z: Parts) -> Parts:
    """This and the inverse functions are Kahan's, from "Branch Cuts for Complex Elementary Functions"."""
    x, y = z.both
    slope, rise, is_far = tan(y), sinh(x), abs(x) > 20
    secants = 1 + slope * slope
    divisor = 1 + secants * rise * rise
    return Parts(
        where(is_far, copysign(1, x), secants * cosh(x) * rise / divisor),
        where(is_far, 4 * slope / secants * exp(-2 * abs(x)), slope / divisor),
    )


def _asin(z: Parts) -> Parts:
    x, y = z.both
    (a, b), (c, d) = _sqrt(Parts(1 - x, -y)).both, _sqrt(Parts(1 + x, y)).both
    return Parts(atan2(x, a * c - b * d), asinh(a * d - b * c))


def _acos(z: Parts) -> Parts:
    x, y = z.both
    (a, b), (c, d) = _sqrt(Parts(1 - x, -y)).both, _sqrt(Parts(1 + x, y)).both
    return Parts(2 * atan2(a, c), asinh(b * c - a * d))


def _acosh(z: Parts) -> Parts:
    angle, rise = _acos(z).both
    return Parts(abs(rise), copysign(angle, z.both[1]))


def _atanh(z: Parts) -> Parts:
    x, y = z.both
    distance = hypot(1 - abs(x), y)
    size = log1p(4 * (abs(x) / distance) / distance) / 4
    return Parts(copysign(size, x), atan2(2 * y, (1 - x) * (1 + x) - y * y) / 2)


def _swapped(z: Parts) -> Parts:
    """Around an odd function, it turns the hyperbolic one into the circular one, and back."""
    return Parts(z.both[1], z.real)


def _equal(x: Parts, y: Parts) -> Value:
    return (x.real == y.real) & (x.both[1] == y.both[1])


FUNCTIONS: dict[str, Callable[..., Parts | Value]] = {
    "add": lambda x, y: Parts(x.real + y.real, x.both[1] + y.both[1]),
    "subtract": lambda x, y: Parts(x.real - y.real, x.both[1] - y.both[1]),
    "multiply": product,
    "divide": _quotient,
    "negative": lambda z: z.mapped(Value.__neg__),
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "power": _power,
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": lambda z: _log(z).mapped(lambda part: part / math.log(2)),
    "log10": lambda z: _log(z).mapped(lambda part: part / math.log(10)),
    "sinh": _sinh,
    "cosh": lambda z: _cos(Parts(-z.both[1], z.real)),
    "tanh": _tanh,
    "asinh": lambda z: _swapped(_asin(_swapped(z))),
    "acosh": _acosh,
    "atanh": _atanh,
    "asin": _asin,
    "acos": _acos,
    "atan": lambda z: _swapped(_atanh(_swapped(z))),
    "sin": lambda z: _swapped(_sinh(_swapped(z))),
    "tan": lambda z: _swapped(_tanh(_swapped(z))),
    "cos": _cos,
    "equal": _equal,
    "not_equal": lambda x, y: ~_equal(x, y),
    "where": lambda condition, x, y: Parts(*(where(condition, *pair) for pair in zip(x.both, y.both, strict=True))),
    "real": lambda z: z.real,
    "imag": lambda z: z.both[1],
    "conj": lambda z: Parts(z.real, -z.both[1]),
    "modulus": lambda z: hypot(*z.both),
    "complex": Parts,
}
"""By the name of each `Elementwise` that takes or gives complex numbers."""
