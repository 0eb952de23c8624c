"""Python's arithmetic, which a graph does on symbolic sizes, and `getitem`, which picks one of several results."""

import math
import operator

from veles_lite.torch.operators.table import computes, refuse

for _name in "getitem add sub mul truediv floordiv mod pow neg eq ne lt le gt ge and_ or_".split():  # noqa: SIM905
    computes(f"python::{_name}")(getattr(operator, _name))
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
