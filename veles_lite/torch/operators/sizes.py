"""Python's arithmetic, which a graph does on symbolic sizes, and `getitem`, which picks one of several results."""

import math
import operator
from typing import Any

from veles_lite.torch.operators.table import Compute, computes, refuse


def _on_numbers(function: Compute) -> Compute:
    """A graph may come from a file, and then mustn't repeat a list, or make an integer that fills the memory."""

    def compute(*numbers: Any) -> Any:
        refuse(any(isinstance(x, list | str) or (type(x) is int and abs(x) >= 2**64) for x in numbers), "of no size")
        refuse(function is operator.pow and isinstance(numbers[1], int) and numbers[1] > 64, "to so high a power")
        return function(*numbers)

    return compute


computes("python::getitem")(operator.getitem)
for _name in "add sub mul truediv floordiv mod pow neg eq ne lt le gt ge and_ or_".split():  # noqa: SIM905
    computes(f"python::{_name}")(_on_numbers(getattr(operator, _name)))
for _name in ("floor", "ceil", "trunc", "sqrt"):
    computes(f"python::{_name}")(getattr(math, _name))
computes("python::_sym_sqrt")(lambda size: math.sqrt(size))
computes("python::sym_max")(lambda first, second: max(first, second))
computes("python::sym_min")(lambda first, second: min(first, second))
computes("python::sym_not")(lambda holds: not holds)
computes("python::sym_float")(lambda size: float(size))
computes("python::sym_int")(lambda size: int(size))
computes("python::sym_sum")(lambda sizes: sum(sizes))
computes("python::sym_ite")(lambda holds, first, second: first if holds else second)
computes("sym_size.int")(lambda x, dim: x.shape[dim])
computes("sym_numel")(lambda x: x.size)


@computes("_assert_scalar")
def _assert(holds: bool, complaint: str) -> None:
    refuse(not holds, f"({complaint})")
