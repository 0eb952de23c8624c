"""Elementwise functions that ONNX has no operator for, written in those that it has."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from veles_lite.onnx.writing.draft import Draft, stored_type
from veles_lite.ops.graph import DType


@dataclass(frozen=True)
class Terms:
    """Makes nodes whose numbers have the operands' type."""

    draft: Draft
    dtype: DType

    def __call__(self, kind: str, *inputs: str | float) -> str:
        return self.draft.node(
            kind, *(x if isinstance(x, str) else np.array(x, stored_type(self.dtype)) for x in inputs)
        )


def _signbit(node: Terms, x: str) -> str:
    return node("Or", node("Less", x, 0), node("Less", node("Reciprocal", x), 0))


def _copysign(node: Terms, x: str, sign: str) -> str:
    return node("Mul", node("Abs", x), node("Where", _signbit(node, sign), -1, 1))


def _hypot(node: Terms, a: str, b: str) -> str:
    sizes = node("Abs", a), node("Abs", b)
    large, small = node("Max", *sizes), node("Min", *sizes)
    ratio = node("Where", node("Equal", small, large), 1, node("Div", small, large))
    return node("Mul", large, node("Sqrt", node("Add", node("Mul", ratio, ratio), 1)))


def _atan2(node: Terms, y: str, x: str) -> str:
    rise, run = node("Abs", y), node("Abs", x)
    angle = node("Atan", node("Where", node("Equal", rise, run), node("Sign", rise), node("Div", rise, run)))
    return _copysign(node, node("Where", _signbit(node, x), node("Sub", math.pi, angle), angle), y)


FORMULAS: dict[str, Callable[..., str]] = {
    "log2": lambda node, x: node("Div", node("Log", x), math.log(2)),
    "log10": lambda node, x: node("Div", node("Log", x), math.log(10)),
    "trunc": lambda node, x: node("Where", node("Less", x, 0), node("Ceil", x), node("Floor", x)),
    "signbit": _signbit,
    "copysign": _copysign,
    "hypot": _hypot,
    "atan2": _atan2,
}
