"""numpy's operators and conversions for `Array`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np


def _operator(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return function(*map(_operand, operands[::-1] if reflected else operands))

    return method


def _method(name: str) -> Callable[..., Any]:
    return lambda array, *arguments, **options: getattr(_operand(array), name)(*arguments, **options)


def _operand(item: Any) -> Any:
    return item.as_operand() if isinstance(item, Arithmetic) else item


class Arithmetic:
    """In a trace these are operations on the array. Elsewhere numpy computes them, on the host."""

    def as_operand(self) -> Any:
        raise NotImplementedError

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, reflected=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, reflected=True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, reflected=True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, reflected=True)
    __matmul__, __rmatmul__ = _operator(operator.matmul), _operator(operator.matmul, reflected=True)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __neg__, __abs__, __invert__ = _operator(operator.neg), _operator(operator.abs), _operator(operator.invert)
    __and__ = __rand__ = _operator(operator.and_)
    __or__ = __ror__ = _operator(operator.or_)
    __getitem__, __float__, __int__ = _operator(operator.getitem), _operator(float), _operator(int)
    sum, mean, max, min, argmax, argmin = map(_method, ("sum", "mean", "max", "min", "argmax", "argmin"))
    any, all, var, std, clip, astype = map(_method, ("any", "all", "var", "std", "clip", "astype"))
    reshape, transpose, item, tolist = map(_method, ("reshape", "transpose", "item", "tolist"))

    __complex__, conj = _operator(complex), _method("conj")

    @property
    def real(self) -> Any:
        return self.as_operand().real

    @property
    def imag(self) -> Any:
        return self.as_operand().imag

    @property
    def T(self) -> Any:
        return self.as_operand().T

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(_operand, inputs), **options)
