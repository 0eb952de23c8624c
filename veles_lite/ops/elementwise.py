"""Operations that take each value by itself, with numpy's broadcasting and type promotion."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from veles_lite import bits
from veles_lite.array import Array, Values, as_numbers
from veles_lite.errors import BadFormatError
from veles_lite.kernels.launch import Include
from veles_lite.ops.dtypes import (
    DOUBLE,
    LONG,
    common_type,
    complex_type,
    fits,
    real_type,
    refuse_device,
    traced_type,
    weak_float,
)
from veles_lite.ops.graph import (
    BOOL,
    FLOAT,
    INT,
    DType,
    Gradients,
    Node,
    Operand,
    Operation,
    Value,
    complex_refusal,
    emit,
)
from veles_lite.ops.leaves import as_value, as_weak, constant, is_weak, number_of, scalar
from veles_lite.ops.numbers import Varying
from veles_lite.ops.sizes import broadcast_shapes
from veles_lite.ops.views import broadcast_to, named, stop_gradient, stretched
from veles_lite.ops.weak_integers import TYPED, needs_64_bits, span_after, span_of

Rule = Callable[..., Gradients]
"""From the output's gradient, the output and the inputs, to the inputs' gradients."""
Unary = Callable[[Operand], Value]
Binary = Callable[[Operand, Operand], Value]
_ROUNDINGS = ("floor", "ceil", "round", "trunc")
# These are in compiler/complex_arithmetic.py.
_COMPLEX = {"add", "subtract", "multiply", "divide", "negative", "exp", "log", "sqrt", "power", "sin", "cos", "where"}
_COMPLEX |= {"equal", "not_equal", "real", "imag", "conj", "modulus", "to_complex64", "to_complex128"}
_COMPLEX |= {"expm1", "log1p", "log2", "log10", "tan", "asin", "acos", "atan"}
_COMPLEX |= {"sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}


@dataclass(frozen=True)
class Elementwise(Operation):
    """All its inputs have the shape of its output. Without a `rule`, the gradient is zero."""

    name: str
    function: Callable[..., Any] = field(compare=False, repr=False)
    rule: Rule | None = field(default=None, compare=False, repr=False)

    SPREADS = True

    def require_complex(self, dtype: DType) -> None:
        if self.name not in _COMPLEX:
            raise complex_refusal(self.name, dtype)

    def compute(self, node: Node, *inputs: Values) -> Any:
        return self.function(*inputs)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        return self.rule(dy, *node.outputs, *node.inputs) if self.rule else ()

    def __call__(self, inputs: Sequence[Value], dtype: DType | None = None) -> Value:
        shape = broadcast_shapes(*(x.shape for x in inputs))
        return emit(self, [stretched(x, shape) for x in inputs], shape, dtype or inputs[-1].dtype)


@dataclass(frozen=True)
class Foreign(Elementwise):
    """The function `name` of a user's kernel file."""

    source: Include | None = None
    """None if it has no file, and so runs on numpy alone."""
    owner: object = None

    COMPARABLE = False


def promote(*operands: Operand, least: DType = BOOL) -> list[Value]:
    """In their common type, which is a float if `least` is. Numbers and numpy's constants are weak: see dtypes.py."""
    given = [x if is_weak(x) or _is_weak_constant(x) else as_value(x) for x in operands]
    types = [x.dtype for x in given if isinstance(x, Value) and not x.weak]
    if any(map(_is_weak_complex, given)):
        inexact = [dtype for dtype in types if dtype.kind in "fc"]
        types.append(complex_type(inexact[0] if inexact else weak_float(*types)))
    if not any(dtype.kind in "fc" for dtype in types) and (least.kind == "f" or any(map(_is_weak_float, given))):
        dtype = weak_float(*types)
        return [x if isinstance(x, Value) and x.dtype == dtype else as_weak(_converted(x, dtype)) for x in given]
    dtype = common_type(least, *types)
    if dtype.kind in "biu":
        dtype = common_type(dtype, *(_integer_type(x, dtype) for x in given if not isinstance(x, Value)))
    return [_converted(x, dtype) for x in given]


def as_float(x: Operand) -> Value:
    """Floats keep their type, and other values become floats."""
    return promote(x, least=FLOAT)[0]


def _is_weak_constant(x: Any) -> bool:
    return type(x) in (np.ndarray, np.float64, np.int64, np.complex128) and x.dtype in (DOUBLE, LONG, np.complex128)


def _is_weak_float(x: Any) -> bool:
    return x.weak if isinstance(x, Value) else isinstance(x, float) or (not is_weak(x) and x.dtype == DOUBLE)


def _is_weak_complex(x: Any) -> bool:
    return isinstance(x, complex) or (type(x) is np.ndarray and x.dtype.kind == "c")


def _integer_type(x: Any, beside: DType) -> DType:
    """A Python int takes any integer type. numpy's constants widen one of fewer than 32 bits."""
    if isinstance(x, bool) or (is_weak(x) and beside != BOOL):
        return beside
    values = np.asarray(x.value if type(x) is Varying else x)
    return beside if beside.itemsize >= 4 and fits(values, beside) else INT if fits(values, INT) else LONG


def _converted(x: Any, dtype: DType) -> Value:
    """Numbers and constants are rounded only once, to their new type."""
    if is_weak(x):
        return scalar(x, dtype)
    return cast(x, dtype) if isinstance(x, Value) else constant(np.array(x), dtype)


def _function(
    name: str, function: Callable[..., Any], rule: Rule | None = None, takes: str = "iuf", gives: DType | None = None
) -> Callable[..., Value]:
    """`takes` are the kinds of type that it computes in. One that takes only floats converts other values."""
    op = Elementwise(name, function, rule)

    def apply(*operands: Operand) -> Value:
        span = span_after(name, operands)
        is_large = span is not None and needs_64_bits(span, *map(span_of, operands))
        inputs = promote(*operands, least=FLOAT if takes == "f" else LONG if is_large else BOOL)
        if inputs[0].dtype.kind == "c":
            op.require_complex(inputs[0].dtype)
        elif inputs[0].dtype.kind not in takes:
            raise BadFormatError(f"{name} doesn't take {inputs[0].dtype.name}. Convert the values with astype.")
        if name in _ROUNDINGS and inputs[0].dtype.kind != "f":
            return inputs[0]
        result = op(inputs, gives)
        result.span = span
        return result

    def unary(x: Operand) -> Value:
        return apply(x)

    def binary(x1: Operand, x2: Operand) -> Value:
        return apply(x1, x2)

    operands = function.nin if isinstance(function, np.ufunc) else function.__code__.co_argcount
    public: Callable[..., Value] = unary if operands == 1 else binary
    public.__name__ = public.__qualname__ = name
    public.__doc__ = f"`{name}`, element by element, with numpy's broadcasting and type promotion."
    return public


def _comparison(name: str, function: np.ufunc, takes: str = "iuf") -> Binary:
    """Integers are compared exactly with any Python number, also with one that their type doesn't hold."""
    in_one_type = _function(name, function, None, takes, BOOL)

    def compare(x1: Operand, x2: Operand) -> Value:
        is_first = type(x1) in (int, float)
        number: Any = x1 if is_first else x2
        x: Any = x2 if is_first else x1
        is_integer = isinstance(x, Value | Array) and x.dtype.kind in "iu"
        if not is_integer or type(number) not in (int, float) or number != number:
            return in_one_type(x1, x2)
        x, bounds = as_value(x), np.iinfo(x.dtype)
        if_less, if_greater = bool(function(is_first, not is_first)), bool(function(not is_first, is_first))
        if not bounds.min <= number <= bounds.max:
            return equal(x, x) if (if_less if number > bounds.max else if_greater) else not_equal(x, x)
        if number % 1:
            return where(less_equal(x, math.floor(number)), if_less, if_greater)
        return in_one_type(int(number), x) if is_first else in_one_type(x, int(number))

    compare.__name__, compare.__qualname__, compare.__doc__ = name, name, in_one_type.__doc__
    return compare


def logistic(x: Values) -> Values:
    y: Values = 1 / (1 + np.exp(-x))  # where exp overflows, the quotient is the right limit
    return y


def _erf(x: Values) -> Values:
    y: Values = np.vectorize(math.erf, otypes=[x.dtype])(x)  # numpy has none
    return y


def _complex(x: Values, y: Values) -> Values:
    return np.stack([x, y], -1).view(complex_type(x.dtype))[..., 0]  # 1j * inf would be NaN


def _to_the_chosen(second_wins: Value, dy: Value) -> Gradients:
    return where(second_wins, 0, dy), where(second_wins, dy, 0)


def _power_rule(dy: Value, y: Value, x: Value, exponent: Value) -> Gradients:
    # Zeros are replaced beforehand, since a higher derivative would multiply what `where` hides by zero.
    base, nonzero = where((x == 0) & (exponent == 0), 1, x), where(x == 0, 1, x)
    return dy * (exponent * _pow(base, exponent - 1)), dy * where(x == 0, 0, y * log(nonzero))


def _angle_rule(dy: Value, angle: Value, y: Value, x: Value) -> Gradients:
    radius = hypot(y, x)  # its square might overflow
    return dy * (x / radius) / radius, -dy * (y / radius) / radius


def _hypot_rule(dy: Value, y: Value, a: Value, b: Value) -> Gradients:
    nonzero = where(y == 0, 1, y)
    return dy * (a / nonzero), dy * (b / nonzero)


# Where it can, a rule takes the slope from the output, so that the input needn't be kept.
add: Binary = _function("add", np.add, lambda dy, y, a, b: (dy, dy))
subtract: Binary = _function("subtract", np.subtract, lambda dy, y, a, b: (dy, -dy))
multiply: Binary = _function("multiply", np.multiply, lambda dy, y, a, b: (dy * b, dy * a), "biuf")
divide: Binary = _function("divide", np.divide, lambda dy, y, a, b: (dy / b, -dy * y / b), "f")
negative: Unary = _function("negative", np.negative, lambda dy, y, x: (-dy,))
_abs = _function("abs", np.abs, lambda dy, y, x: (dy * sign(x),))
_sign = _function("sign", np.sign)
floor: Unary = _function("floor", np.floor, takes="biuf")
ceil: Unary = _function("ceil", np.ceil, takes="biuf")
round: Unary = _function("round", np.rint, takes="biuf")
trunc: Unary = _function("trunc", np.trunc, takes="biuf")
sqrt: Unary = _function("sqrt", np.sqrt, lambda dy, y, x: (dy / (2 * y),), "f")
exp: Unary = _function("exp", np.exp, lambda dy, y, x: (dy * y,), "f")
expm1: Unary = _function("expm1", np.expm1, lambda dy, y, x: (dy * (y + 1),), "f")
log: Unary = _function("log", np.log, lambda dy, y, x: (dy / x,), "f")
log1p: Unary = _function("log1p", np.log1p, lambda dy, y, x: (dy / (1 + x),), "f")
sin: Unary = _function("sin", np.sin, lambda dy, y, x: (dy * cos(x),), "f")
cos: Unary = _function("cos", np.cos, lambda dy, y, x: (-dy * sin(x),), "f")
tanh: Unary = _function("tanh", np.tanh, lambda dy, y, x: (dy * (1 - y * y),), "f")
sigmoid: Unary = _function("sigmoid", logistic, lambda dy, y, x: (dy * (y * (1 - y)),), "f")
softplus: Unary = _function("softplus", lambda x: np.logaddexp(x, 0), lambda dy, y, x: (dy * -expm1(-y),), "f")
erf: Unary = _function("erf", _erf, lambda dy, y, x: (dy * (2 / math.sqrt(math.pi) * exp(-x * x)),), "f")
log2: Unary = _function("log2", np.log2, lambda dy, y, x: (dy / (x * math.log(2)),), "f")
log10: Unary = _function("log10", np.log10, lambda dy, y, x: (dy / (x * math.log(10)),), "f")
tan: Unary = _function("tan", np.tan, lambda dy, y, x: (dy * (1 + y * y),), "f")
asin: Unary = _function("asin", np.asin, lambda dy, y, x: (dy / sqrt((1 - x) * (1 + x)),), "f")
acos: Unary = _function("acos", np.acos, lambda dy, y, x: (-dy / sqrt((1 - x) * (1 + x)),), "f")
atan: Unary = _function("atan", np.atan, lambda dy, y, x: (dy / (1 + x * x),), "f")
sinh: Unary = _function("sinh", np.sinh, lambda dy, y, x: (dy * cosh(x),), "f")
cosh: Unary = _function("cosh", np.cosh, lambda dy, y, x: (dy * sinh(x),), "f")
asinh: Unary = _function("asinh", np.asinh, lambda dy, y, x: (dy / cosh(y),), "f")
acosh: Unary = _function("acosh", np.acosh, lambda dy, y, x: (dy / (sqrt(x - 1) * sqrt(x + 1)),), "f")
atanh: Unary = _function("atanh", np.atanh, lambda dy, y, x: (dy / ((1 - x) * (1 + x)),), "f")
atan2: Binary = _function("atan2", np.atan2, _angle_rule, "f")
hypot: Binary = _function("hypot", np.hypot, _hypot_rule, "f")
copysign: Binary = _function("copysign", np.copysign, lambda dy, y, a, b: (dy * sign(a) * sign(y),), "f")
nextafter: Binary = _function("nextafter", np.nextafter, lambda dy, y, a, b: (dy,), "f")

signbit: Unary = _function("signbit", np.signbit, None, "f", BOOL)
equal: Binary = _comparison("equal", np.equal, "biuf")
not_equal: Binary = _comparison("not_equal", np.not_equal, "biuf")
less: Binary = _comparison("less", np.less)
less_equal: Binary = _comparison("less_equal", np.less_equal)
greater: Binary = _comparison("greater", np.greater)
greater_equal: Binary = _comparison("greater_equal", np.greater_equal)

bitwise_and: Binary = _function("bitwise_and", np.bitwise_and, takes="biu")
bitwise_or: Binary = _function("bitwise_or", np.bitwise_or, takes="biu")
bitwise_xor: Binary = _function("bitwise_xor", np.bitwise_xor, takes="biu")
bitwise_left_shift: Binary = _function("bitwise_left_shift", np.left_shift, takes="iu")
bitwise_right_shift: Binary = _function("bitwise_right_shift", np.right_shift, takes="iu")
invert: Unary = _function("invert", np.invert, takes="biu")

mix_bits: Binary = _function("mix_bits", lambda key, counter: bits.mix(key, counter).view(INT), takes="i")
top_bits: Unary = _function("top_bits", lambda x: x >> 8 & 0xFFFFFF, takes="i")
"""The upper 24 of 32 bits, which a float32 holds exactly."""

_floor_divide = _function("floor_divide", np.floor_divide, takes="iu")
fmod: Binary = _function("fmod", np.fmod, lambda dy, y, a, b: (dy, -dy * round((a - y) / b)), "f")
"""The exact remainder, with the sign of the dividend."""
_pow = _function("power", np.power, _power_rule, "f")
_maximum = _function("maximum", np.maximum, lambda dy, y, a, b: _to_the_chosen(y <= b, dy))
_minimum = _function("minimum", np.minimum, lambda dy, y, a, b: _to_the_chosen(y >= b, dy))
WHERE = Elementwise("where", np.where, lambda dy, y, c, a, b: (None, where(c, dy, 0), where(c, 0, dy)))


# As in JAX, the gradient by x + iy is the slope by x, minus i times the slope by y. So the rules above still hold.
_REAL = Elementwise("real", np.real, lambda dy, y, z: (cast(dy, z.dtype),))
_IMAG = Elementwise("imag", np.imag, lambda dy, y, z: (dy * -1j,))
_CONJ = Elementwise("conj", np.conj, lambda dy, y, z: (conj(dy),))
_MODULUS = Elementwise("modulus", np.abs, lambda dy, y, z: (conj(z) * (dy / where(y == 0, 1, y)),))
_FROM_PARTS = Elementwise("complex", _complex, lambda dy, z, x, y: (real(dy), -imag(dy)))


def abs(x: Operand) -> Value:
    """The distance from zero."""
    return _MODULUS([x], real_type(x.dtype)) if (x := as_value(x)).dtype.kind == "c" else _abs(x)


def real(x: Operand) -> Value:
    """The real part."""
    return _REAL([x], real_type(x.dtype)) if (x := as_value(x)).dtype.kind == "c" else x


def imag(x: Operand) -> Value:
    """The imaginary part."""
    x = as_value(x)
    return _IMAG([x], real_type(x.dtype)) if x.dtype.kind == "c" else broadcast_to(scalar(0, x.dtype), x.shape)


def sign(x: Operand) -> Value:
    """-1, 0 or 1. Of a complex number, the one in its direction with a modulus of 1."""
    x = as_value(x)
    return where(x == 0, 0, x / where(x == 0, 1, abs(x))) if x.dtype.kind == "c" else _sign(x)


def conj(x: Operand) -> Value:
    """The complex conjugate."""
    return _CONJ([x]) if (x := as_value(x)).dtype.kind == "c" else x


def angle(x: Operand) -> Value:
    """The argument of a complex number, from -π to π."""
    return imag(log(as_complex(x)))


def from_parts(x: Value, y: Value) -> Value:
    """x + iy, of two floats of one type."""
    return _FROM_PARTS([x, y], complex_type(x.dtype))


def as_complex(x: Operand) -> Value:
    return cast(x := as_float(x), complex_type(x.dtype))


@functools.cache
def _cast_to(dtype: DType) -> Elementwise:
    return Elementwise(f"to_{dtype.name}", lambda x: x, lambda dy, y, x: (dy if x.dtype.kind == "c" else real(dy),))


def cast(x: Value, dtype: DType) -> Value:
    """In exactly this type, whatever the trace's precision."""
    if x.dtype.kind == "c" and dtype.kind != "c":
        if dtype != BOOL:
            raise complex_refusal(f"a conversion to {dtype.name}", x.dtype)
        return x != 0
    return x if x.dtype == dtype else _cast_to(dtype)([x], dtype)


def widened(x: Value) -> Value:
    """Bools and small integers as int32, for operations that compute in at least 32 bits."""
    return x if x.dtype.itemsize >= 4 else cast(x, INT)


def astype(x: Operand, dtype: DTypeLike, *, copy: bool = True, device: None = None) -> Value:
    """In another type. Floats become integers by dropping their fractions."""
    refuse_device(device)
    if np.dtype(dtype) == np.float16:
        raise BadFormatError("values can't be float16. Use float32.")
    wanted = traced_type(dtype)
    if wanted.kind in "fc" and is_weak(x) and not isinstance(x, complex):
        return scalar(x, wanted)
    if type(x) is not Varying and isinstance(x, np.ndarray | np.generic | list | tuple | float | complex):
        with np.errstate(all="ignore"):  # on the host, so that it is rounded only once
            return constant(as_numbers(x, "An operand", complex_too=wanted.kind in "bc").astype(wanted), wanted)
    if (y := cast(as_value(x), wanted)).weak or span_of(y):
        y = named(y, TYPED)
        y.weak = False
    return y


def where(condition: Operand, x: Operand, y: Operand) -> Value:
    """x where the condition holds, and y elsewhere."""
    return WHERE([astype(condition, BOOL), *promote(x, y)])


def maximum(x1: Operand, x2: Operand) -> Value:
    """The larger of each pair. NaN wins. In a tie the gradient goes to a constant, or else to the second."""
    return _maximum(*_constant_last(x1, x2))


def minimum(x1: Operand, x2: Operand) -> Value:
    """The smaller of each pair. NaN wins. In a tie the gradient goes to a constant, or else to the second."""
    return _minimum(*_constant_last(x1, x2))


def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Value:
    """Held between two bounds."""
    if isinstance(x, Value | Array) and x.dtype.kind in "iu":  # as in numpy, a bound past the type is none
        min = None if type(min) is int and min < np.iinfo(x.dtype).min else min
        max = None if type(max) is int and max > np.iinfo(x.dtype).max else max
    raised = as_value(x) if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


def positive(x: Operand) -> Value:
    """+x"""
    return as_value(x)


def reciprocal(x: Operand) -> Value:
    """1 / x"""
    return divide(1, x)


def logaddexp(x1: Operand, x2: Operand) -> Value:
    """log(exp(x1) + exp(x2)), without overflow."""
    a, b = promote(x1, x2, least=FLOAT)
    difference = where((a == b) & isinf(a), 0, a - b)
    # Either form alone is smooth, so ties get their gradient from one.
    return where(difference >= 0, a, b) + softplus(where(difference >= 0, -difference, difference))


def square(x: Operand) -> Value:
    """x × x"""
    return multiply(x := as_value(x), x)


def squared_size(x: Value) -> Value:
    return square(real(x)) + square(imag(x)) if x.dtype.kind == "c" else square(x)


def power(x1: Operand, x2: Operand) -> Value:
    """x1 to the power of x2. Of integers, a computed power below 0 drops its fraction."""
    base, exponent = promote(x1, x2)
    fixed = number_of(exponent) if exponent.padded_size == 1 and exponent.ndim <= base.ndim else None
    if fixed == 0.5:
        return sqrt(base)
    if fixed is not None and fixed == 0:
        return broadcast_to(as_value(1.0) if base.weak else scalar(1, base.dtype), base.shape)
    if fixed is not None and fixed >= 1 and (base.dtype.kind in "biu" or fixed in (1, 2, 3, 4)):
        half = power(square(base), int(fixed) // 2) if fixed > 1 else None
        return base if half is None else half * base if fixed % 2 else half
    if base.dtype.kind in "biu":
        if fixed is not None:
            raise BadFormatError("integers take no exponent below 0. Convert them with astype.")
        is_large = needs_64_bits(span_after("power", (x1, x2)))
        dtype = LONG if is_large else base.dtype
        return _by_squaring(astype(base, dtype), cast(exponent, dtype))
    return _pow(base, exponent)


def _by_squaring(base: Value, exponent: Value) -> Value:
    result, factor = scalar(1, base.dtype), base
    for bit in range(int(np.iinfo(base.dtype).max).bit_length()):
        result, factor = where(exponent & 1 << bit, result * factor, result), square(factor)
    return where((exponent < 0) & (abs(base) != 1), 0, result)


def floor_divide(x1: Operand, x2: Operand) -> Value:
    """The quotient, rounded down. An integer divided by zero is zero."""
    a, b = promote(x1, x2)
    if a.dtype.kind != "f":
        return _floor_divide(a, x2 if type(x2) is int else b)  # a Python int keeps the quotient weak
    rest = fmod(a, b)  # a / b may round up to a whole number
    quotient = copysign(round((a - rest) / b) - _differs_in_sign(rest, b), a / b)
    return where(b == 0, floor(a / b), stop_gradient(quotient))


def remainder(x1: Operand, x2: Operand) -> Value:
    """What `floor_divide` leaves, with the sign of x2."""
    a, b = promote(x1, x2)
    if a.dtype.kind != "f":
        return where(b == 0, 0, a - _floor_divide(a, b) * b)
    rest = fmod(a, b)
    rest = where(_differs_in_sign(rest, b), rest + b, rest)
    return where(rest == 0, copysign(0.0, b) - (stop_gradient(rest) - rest), rest)  # a zero has that sign too


def _differs_in_sign(rest: Value, divisor: Value) -> Value:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def logical_and(x1: Operand, x2: Operand) -> Value:
    """Whether both are nonzero."""
    return astype(x1, BOOL) & astype(x2, BOOL)


def logical_or(x1: Operand, x2: Operand) -> Value:
    """Whether either is nonzero."""
    return astype(x1, BOOL) | astype(x2, BOOL)


def logical_xor(x1: Operand, x2: Operand) -> Value:
    """Whether just one is nonzero."""
    return astype(x1, BOOL) ^ astype(x2, BOOL)


def logical_not(x: Operand) -> Value:
    """Whether it is zero."""
    return ~astype(x, BOOL)


def isnan(x: Operand) -> Value:
    """Whether it is NaN."""
    return not_equal(x := as_value(x), x)


def isinf(x: Operand) -> Value:
    """Whether it is infinite, with either sign."""
    if (x := as_float(x)).dtype.kind == "c":
        return isinf(real(x)) | isinf(imag(x))
    return abs(x) == math.inf


def isfinite(x: Operand) -> Value:
    """Whether it is neither NaN nor infinite."""
    return abs(as_float(x)) < math.inf


def _constant_last(*operands: Operand) -> list[Value]:
    return sorted(promote(*operands), key=lambda x: number_of(x) is not None)


def operands_of(x: Value, name: str) -> Sequence[Value]:
    """Those of the elementwise operation of this name, if that has made x. Otherwise there are none."""
    return x.node.inputs if isinstance(x.node.op, Elementwise) and x.node.op.name == name else ()
