"""Conditions on the sizes of a module's inputs, as plain data.

An expression is a number, the name of a size, or a list of a function's name and its operands.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Expression: TypeAlias = int | float | str | list[Any]

_HIGHEST_POWER = 64
_SIGNS = {"add": "+", "mul": "*", "floordiv": "//", "mod": "%", "python_mod": "%", "truediv": "/", "int_truediv": "/"}
_SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and_": "and", "or_": "or"}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "python_mod": operator.mod,
    "truediv": operator.truediv,
    "int_truediv": operator.truediv,
    "pow_by_natural": lambda base, exponent: float(base) ** min(exponent, _HIGHEST_POWER),
    "abs": abs,
    "minimum": min,
    "maximum": max,
    "to_dtype": float,
    "trunc_to_int": math.trunc,
    "floor_to_int": math.floor,
    "ceil_to_int": math.ceil,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "and_": operator.and_,
    "or_": operator.or_,
    "not_": operator.not_,
}
"""By the names that PyTorch gives them."""


def evaluated(expression: Expression, sizes: Mapping[str, int]) -> Any:
    if isinstance(expression, list):
        function, *operands = expression
        return FUNCTIONS[function](*(evaluated(operand, sizes) for operand in operands))
    return sizes[expression] if isinstance(expression, str) else expression


def as_text(expression: Expression) -> str:
    if not isinstance(expression, list):
        return str(expression)
    function, *operands = expression
    if function not in _SIGNS:
        return f"{function}({', '.join(map(as_text, operands))})"
    parts = (f"({as_text(operand)})" if isinstance(operand, list) else as_text(operand) for operand in operands)
    return f" {_SIGNS[function]} ".join(parts)
