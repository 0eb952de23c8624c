"""The special functions that probability distributions need, from series and from fitted polynomials."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from veles_lite import ops
from veles_lite.array import Values
from veles_lite.ops.dtypes import DOUBLE
from veles_lite.ops.elementwise import promote
from veles_lite.ops.graph import Gradients, Value
from veles_lite.torch.operators.elementwise import elementwise, with_gradient
from veles_lite.torch.operators.table import refuse

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6, 16: -3617 / 510}
_ROOT_OF_PI, _ROOT_OF_HALF = math.sqrt(math.pi), math.sqrt(0.5)


def _with_slope(y: Value, x: Value, slope: Callable[[Value, Value], Value]) -> Value:
    """The slope follows from x and y."""
    return with_gradient(y, lambda dy, y, x: [dy * slope(x, y)], x)


def _polynomial(coefficients: Sequence[float], x: Value) -> Any:
    """From the constant term on."""
    total: Any = float(coefficients[-1])
    for term in coefficients[-2::-1]:
        total = total * x + float(term)
    return total


@functools.cache
def _series(function: Callable[[Values], Values], middle: float, degree: int) -> list[float]:
    return [*map(float, Chebyshev.interpolate(lambda t: function(middle * (1 + t) / (1 - t)), degree).coef)]


def _fitted(function: Callable[[Values], Values], x: Value, middle: float, degree: int) -> Value:
    """A function that is smooth from 0 to infinity, as a Chebyshev series in (x - middle) / (x + middle)."""
    first, *terms = _series(function, middle, 3 * degree if x.dtype == DOUBLE else degree)
    t = 1 - 2 * middle / (x + middle)
    total, previous = ops.zeros_like(x), ops.zeros_like(x)
    for term in terms[::-1]:
        total, previous = 2 * t * total - previous + term, total
    y: Value = t * total - previous + first
    return y


def _flattened_erfcx(places: Values) -> Values:
    """(1 + 2x) exp(x²) erfc(x). Far out, it goes by Laplace's continued fraction."""
    fraction = functools.reduce(lambda rest, k: places + k / 2 / rest, range(60, 0, -1), places)
    near = [math.exp(x * x) * math.erfc(x) for x in np.minimum(places, 4)]
    y: Values = (1 + 2 * places) * np.where(places < 4, near, 1 / (_ROOT_OF_PI * fraction))
    return y


def _tail(x: Value) -> Value:
    """erfcx(|x|)"""
    return _fitted(_flattened_erfcx, abs(x), 3.0, 10) / (1 + 2 * abs(x))


@elementwise("special_erfcx")
def _erfcx(x: Value) -> Value:
    y = ops.where(x < 0, 2 * ops.exp(x * x) - _tail(x), _tail(x))
    return _with_slope(y, x, lambda x, y: 2 * x * y - 2 / _ROOT_OF_PI)


@elementwise("erfc")
def _erfc(x: Value) -> Value:
    y = ops.where(x < 0.5, 1 - ops.erf(x), ops.exp(-x * x) * _tail(x))
    return _with_slope(y, x, lambda x, y: -2 / _ROOT_OF_PI * ops.exp(-x * x))


@elementwise("special_log_ndtr")
def _log_normal_cdf(x: Value) -> Value:
    t = x * _ROOT_OF_HALF
    y = ops.where(x < -1, ops.log(_tail(t) / 2) - t * t, ops.log1p(-_erfc(t) / 2))
    return _with_slope(y, x, lambda x, y: ops.exp(-(y + x * x / 2)) * (_ROOT_OF_HALF / _ROOT_OF_PI))


def _inverse_erf(x: Value, rest: Value) -> Value:
    """`rest` is 1 - |x|, with all its digits. Newton's steps improve Winitzki's guess, near 1 those for log(erfc)."""
    logarithm = ops.where(rest < 0.5, ops.log(rest * (2 - rest)), ops.log1p(-x * x))
    half, product = 2 / (math.pi * 0.147) + logarithm / 2, -logarithm / 0.147
    y = ops.sqrt(ops.sqrt(half * half + product) - half)
    for _ in range(3 if x.dtype == DOUBLE else 2):
        tail = _tail(y)
        far, near = (ops.log(tail) - y * y - ops.log(rest)) * tail, (abs(x) - ops.erf(y)) * ops.exp(y * y)
        y = y + ops.where(rest < 0.5, far, near) * (_ROOT_OF_PI / 2)
    return ops.where(rest < 0, math.nan, ops.copysign(ops.where(rest == 0, math.inf, ops.where(x == 0, 0, y)), x))


@elementwise("erfinv")
def _erfinv(x: Value) -> Value:
    return _with_slope(_inverse_erf(x, 1 - abs(x)), x, lambda x, y: ops.exp(y * y) * (_ROOT_OF_PI / 2))


@elementwise("special_ndtri")
def _normal_quantile(p: Value) -> Value:
    y = _inverse_erf(2 * p - 1, 2 * ops.minimum(p, 1 - p)) / _ROOT_OF_HALF
    return _with_slope(y, p, lambda p, y: ops.exp(y * y / 2) * (_ROOT_OF_PI / _ROOT_OF_HALF))


def _shift(x: Value) -> int:
    """How far recurrences carry an argument, so that the asymptotic series have all digits."""
    return 10 if x.dtype == DOUBLE else 4


@elementwise("lgamma")
def _lgamma(x: Value) -> Value:
    """Stirling's series, and below 0 the reflection."""
    positive = ops.where(x < 0, 1 - x, x)
    is_small = positive < _shift(x)
    z = ops.where(is_small, positive + _shift(x), positive)
    passed = ops.where(is_small, math.prod(positive + k for k in range(_shift(x))), 1)
    series = _polynomial([number / (k * (k - 1)) for k, number in _BERNOULLI.items()], 1 / (z * z)) / z
    y = (z - 0.5) * (ops.log(z) - 1) - ops.log(passed) + (series + (math.log(2 * math.pi) - 1) / 2)
    y = ops.where(x < 0, math.log(math.pi) - ops.log(abs(ops.sin(math.pi * (x - ops.round(x))))) - y, y)
    y = ops.where(ops.isinf(x), math.inf, ops.where((x == 1) | (x == 2), 0, y))
    return _with_slope(y, x, lambda x, y: _polygamma(0, x))


@elementwise("polygamma")
def _polygamma(order: int, x: Value) -> Value:
    """The derivatives of Stirling's series, and below 0 those of the reflection."""
    refuse(order > 8, "of so high an order")
    positive, sign = ops.where(x < 0, 1 - x, x), (-1) ** (order + 1)
    inverse = 1 / (positive + 2 * _shift(x))
    terms = [number * math.factorial(k + order - 1) / math.factorial(k) for k, number in _BERNOULLI.items()]
    series = inverse * (math.factorial(order) / 2 + inverse * _polynomial(terms, inverse * inverse))
    y = (math.factorial(order - 1) + series) * inverse**order if order else ops.log(inverse) + series
    y = sign * (y + math.factorial(order) * sum((1 / (positive + k)) ** (order + 1) for k in range(2 * _shift(x))))
    slope = Polynomial([0, math.pi])  # π cot(πx) and its derivatives are polynomials in that cotangent
    for _ in range(order):
        slope = slope.deriv() * Polynomial([-math.pi, 0, -math.pi])
    mirrored = -sign * y - _polynomial([*slope.coef], 1 / ops.tan(math.pi * (x - ops.round(x))))
    y = y if order else ops.where(x == 0, -1 / x, y)
    y = ops.where(x < 0, ops.where(x == ops.round(x), sign * math.inf if order else math.nan, mirrored), y)
    return _with_slope(y, x, lambda x, y: _polygamma(order + 1, x))


elementwise("digamma")(lambda x: _polygamma(0, x))


def _scaled_bessel(order: int, places: Values) -> Values:
    """exp(-x) I(x) √(1 + x), and for order 1 times (1 + x) / x: Poisson's integral, as far as its integrand counts."""
    nodes, weights = np.polynomial.legendre.leggauss(80)
    x, reach = places[:, None], np.minimum(math.pi, 16 / np.sqrt(places))
    angles = (nodes + 1) / 2 * reach[:, None]
    integrand = np.exp(-2 * x * np.sin(angles / 2) ** 2) * ((1 + x) * np.sin(angles) ** 2) ** order
    y: Values = integrand @ weights * reach / (2 * math.pi) * np.sqrt(1 + places)
    return y


_BESSELS = [functools.partial(_scaled_bessel, order) for order in (0, 1)]


@elementwise("special_i0e")
def _i0e(x: Value) -> Value:
    y = _fitted(_BESSELS[0], abs(x), 4.0, 20) / ops.sqrt(1 + abs(x))
    return _with_slope(y, x, lambda x, y: _i1e(x) - ops.sign(x) * y)


@elementwise("special_i1e")
def _i1e(x: Value) -> Value:
    y = _fitted(_BESSELS[1], abs(x), 4.0, 20) / ops.sqrt(1 + abs(x)) * ops.where(ops.isinf(x), 1, x / (1 + abs(x)))
    return _with_slope(y, x, lambda x, y: ops.where(x == 0, 0.5, _i0e(x) - y * (ops.sign(x) + 1 / x)))


elementwise("i0 special_modified_bessel_i0")(lambda x: _i0e(x) * ops.exp(abs(x)))
elementwise("special_i1 special_modified_bessel_i1")(lambda x: _i1e(x) * ops.exp(abs(x)))


# The decompositions of the next ones divide by zero in a branch that they don't take, which makes their gradient NaN.
@elementwise("sinc")
def _sinc(x: Value) -> Value:
    angle = math.pi * ops.where(x == 0, 1, x)
    return ops.where(x == 0, 1, ops.sin(angle) / angle)


def _times_a_logarithm(logarithm: Callable[[Value], Value], shift: int) -> Callable[[Any, Any], Value]:
    """x × log(shift + y), which is 0 where x is."""

    def rule(dy: Value, _: Value, x: Value, y: Value) -> Gradients:
        return ops.where((x == 0) & (y + shift <= 0), 0, dy * logarithm(y)), dy * x / (y + shift)

    def compute(x: Any, y: Any) -> Value:
        x, y = promote(x, y)
        return with_gradient(ops.where((x == 0) & (y == y), 0, x * logarithm(y)), rule, x, y)

    return compute


elementwise("xlogy special_xlogy")(_times_a_logarithm(ops.log, 0))
elementwise("special_xlog1py")(_times_a_logarithm(ops.log1p, 1))
