"""The generated code of each elementwise operation, in each type. See ocl/generated/lanes.cl."""

from __future__ import annotations

import functools

import numpy as np

from veles_lite.kernels.number_types import is_wide, mask, number_type
from veles_lite.ops.graph import BOOL, FLOAT, INT, DType

_UNARY = ["floor", "ceil", "trunc", "sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "erf"]
_UNARY += ["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"]
_BINARY = ["atan2", "copysign", "hypot", "nextafter"]
_COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">"}
_COMPARISONS["greater_equal"] = ">="
_ARITHMETIC = {"add": "+", "subtract": "-", "multiply": "*"}
_INFIX = _COMPARISONS | _ARITHMETIC | {"divide": "/", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_CODE = {
    **{name: f"{name}({{0}})" for name in _UNARY},
    **{name: f"{name}({{0}}, {{1}})" for name in _BINARY},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    "negative": "-{0}",
    "abs": "fabs({0})",
    "sign": "{0} > {zero} ? {one} : {0} < {zero} ? -{one} : {0}",
    "signbit": "copysign({one}, {0}) < {zero}",
    "round": "rint({0})",
    "power": "pow{suffix}({0}, {1})",
    "fmod": "fmod{suffix}({0}, {1})",
    "sigmoid": "logistic{suffix}({0})",
    "softplus": "({0} < {zero} ? {zero} : {0}) + log1p(exp(-fabs({0})))",
    "maximum": "LARGER({0}, {1})",
    "minimum": "SMALLER({0}, {1})",
    "invert": "~{0}",
    "mix_bits": "mix_lanes({0}, {1})",
    "top_bits": "{0} >> 8 & 0xffffff",
    "round_to_bfloat16": "round_to_bfloat16({0})",
    "round_to_tf32": "round_to_tf32({0})",
    "normal_tail": "normal_tail({0})",
    "bell_over_tail": "bell_over_tail({0})",
    "chance_below": "{0} < {zero} ? {1} : {one} - {1}",
    "activate": "activate({0})",
    # A flat stretch stops the gradient, even an infinite one.
    "chain_rule": "slope({1}, {2}) == {zero} ? {zero} : {0} * slope({1}, {2})",
}
# As in numpy, a count outside the type's bits shifts them all out.
_SHIFTS = "({1} >= {zero}) & ({1} < {bits})"
_ON_INTEGERS = {
    **{name: f"{{wrapping}}({{0}}) {sign} {{1}}" for name, sign in _ARITHMETIC.items()},
    "negative": "-{wrapping}({0})",
    "bitwise_left_shift": f"{_SHIFTS} ? {{wrapping}}({{0}}) << {{1}} : {{zero}}",
}
_BY_KIND = {
    "f": {},
    "i": {
        **_ON_INTEGERS,
        "abs": "max({0}, ({vector})(-{wrapping}({0})))",  # a choice becomes llvm.abs, which Oclgrind lacks
        "floor_divide": "floor_quotient_{vector}({0}, {1})",
        "bitwise_right_shift": f"{{0}} >> ({_SHIFTS} ? {{1}} : {{bits}} - {{one}})",
    },
    "u": {
        **_ON_INTEGERS,
        "abs": "{0}",
        "floor_divide": "{1} == {zero} ? {zero} : {0} / LARGER({1}, {one})",
        "bitwise_right_shift": f"{_SHIFTS} ? {{0}} >> {{1}} : {{zero}}",
    },
    "b": {
        **{name: f"({{0}} & 1) {sign} ({{1}} & 1)" for name, sign in _COMPARISONS.items()},
        **dict.fromkeys(("multiply", "minimum"), "{0} & {1}"),
        **dict.fromkeys(("add", "maximum"), "{0} | {1}"),
        "invert": "{0} == {zero}",
    },
}
_BRANCHING = {*_UNARY, *_BINARY, "power", "fmod", "softplus", "floor_divide", "activate", "chain_rule"}
_BRANCHING -= {"floor", "ceil", "trunc", "sqrt", "copysign", "exp", "tanh"}
_FILES = {"mix_bits": "random/lanes.cl", "round_to_bfloat16": "narrow.cl", "round_to_tf32": "narrow.cl"}
_FILES |= dict.fromkeys(("normal_tail", "bell_over_tail"), "activations/gelu.cl")
_COMBINATIONS = {"sum": "SUM", "prod": "PRODUCT", "max": "LARGER", "min": "SMALLER"}


@functools.cache
def code_of(name: str, given: DType, result: DType) -> str:
    """With {0}, {1} and {2} for the operands, the last of which has the `given` type."""
    own = number_type(given)
    if name.startswith("to_"):
        code = _cast(given, result)
    elif name == "where":
        code = f"{mask('{0}', result)} ? {{1}} : {{2}}"
    elif name == "tanh" and given == FLOAT:
        code = "hyperbolic({0})"
    else:
        code = _BY_KIND[given.kind].get(name) or _CODE[name]
    if result == BOOL:
        code = _truth(code, given)
    elif result.itemsize < 4 and name != "where":
        code = _wrapped(code, result)
    numbers = {"zero": 0, "one": 1, "bits": 8 * given.itemsize}
    words = {word: f"({own.vector})({number})" for word, number in numbers.items()}
    wrapping = "wrapping_long" if is_wide(given) else "wrapping"
    return code.format("{0}", "{1}", "{2}", **words, suffix=own.suffix, vector=own.vector, wrapping=wrapping)


def file_of(name: str, dtype: DType) -> str | None:
    """What must be included for an operation."""
    if name in ("tanh", "sigmoid") and dtype == FLOAT:
        return "activations/squashing.cl"
    if name == "floor_divide" and dtype == np.int64:
        return "generated/long_quotient.cl"
    if name in ("power", "fmod") and dtype == np.float64:
        return "generated/double_powers.cl"
    return _FILES.get(name)


def has_branches(name: str, dtype: DType) -> bool:
    """Whether its code may, in a GPU's library."""
    return name in _BRANCHING or (dtype == np.float64 and name in ("exp", "tanh", "sigmoid"))


def combination(kind: str, dtype: DType) -> str:
    """The macro that takes a term into a reduction's total."""
    if dtype == BOOL:
        return "EITHER" if kind in ("sum", "max") else "BOTH"
    if dtype.kind == "f" or kind in ("max", "min"):
        return _COMBINATIONS[kind]
    return f"{_COMBINATIONS[kind]}_OF_{'LONGS' if is_wide(dtype) else 'INTS'}"


def _cast(given: DType, result: DType) -> str:
    if result == BOOL:
        return "{0} != {zero}"
    if given == BOOL:
        return _converted("({0} & 1)", INT, result)
    if given.kind == "f" and result.kind == "u" and result.itemsize >= 4:
        # Numbers below zero wrap, as they do in numpy.
        signed = np.dtype(f"i{result.itemsize}")
        below = _converted(_converted("{0}", given, signed), signed, result)
        return f"{mask(_truth('{0} < {zero}', given), result)} ? {below} : {_converted('{0}', given, result)}"
    return _converted("{0}", given, result)


def _converted(code: str, given: DType, result: DType) -> str:
    vectors = number_type(given).vector, number_type(result).vector
    if vectors[0] == vectors[1]:
        return code
    plain = {("vec", "ivec"): "to_ints", ("ivec", "vec"): "to_floats"}.get(vectors)
    return f"{plain}({code})" if plain else f"converted({vectors[1]}, {code})"


def _truth(comparison: str, compared: DType) -> str:
    return f"narrow_mask({comparison})" if is_wide(compared) else comparison


def _wrapped(code: str, dtype: DType) -> str:
    """Integers of fewer than 32 bits are computed in 32, and then brought back into their range."""
    ones, sign = 2 ** (8 * dtype.itemsize) - 1, 2 ** (8 * dtype.itemsize - 1)
    return f"({code}) & {ones}" if dtype.kind == "u" else f"((({code}) & {ones}) ^ {sign}) - {sign}"
