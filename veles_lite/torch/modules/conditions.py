"""What an export has assumed of its inputs' sizes, in the form of sizes.py."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._sympy.interp import sympy_interp

from veles_lite.torch.modules.captures import size_name
from veles_lite.torch.modules.sizes import FUNCTIONS, Expression


def conditions_on(inputs: Mapping[str, torch.Tensor]) -> list[Expression]:
    """Of an exported graph's fake inputs. Raises a KeyError or an AttributeError for one that can't be written."""
    sizes: dict[str, Any] = {
        size_name(name, axis): size for name, x in inputs.items() for axis, size in enumerate(x.shape)
    }
    conditions: list[Expression] = [["eq", name, size] for name, size in sizes.items() if isinstance(size, int)]
    symbolic = {name: size.node for name, size in sizes.items() if isinstance(size, torch.SymInt)}
    names = {node.expr: name for name, node in reversed(symbolic.items()) if node.expr.is_Symbol}

    def written(expression: Any) -> Expression:
        own: Expression = sympy_interp(_Writer(), names, expression)
        return own

    conditions += (["eq", name, written(node.expr)] for name, node in symbolic.items() if names.get(node.expr) != name)
    if symbolic:
        shapes = next(iter(symbolic.values())).shape_env
        for symbol, name in names.items():
            conditions += _bounds(name, shapes.var_to_range[symbol])
        assertions = (own for listed in shapes.deferred_runtime_asserts.values() for own in listed)
        conditions += (written(shapes.replace(guard.expr)) for guard in (*shapes.guards, *assertions))
    return [condition for condition in conditions if condition is not True]


def _bounds(name: str, bounds: Any) -> Iterator[Expression]:
    for function, bound in [("ge", bounds.lower), ("le", bounds.upper)]:
        if bound.is_Integer and bound > 0:
            yield [function, name, int(bound)]


class _Writer:
    """PyTorch calls a method of it for each function in an expression."""

    def constant(self, number: Any, dtype: torch.dtype) -> Expression:
        return bool(number) if dtype == torch.bool else float(number) if dtype.is_floating_point else int(number)

    def __getattr__(self, function: str) -> Callable[..., Expression]:
        if function not in FUNCTIONS:
            raise AttributeError(f"a condition on sizes uses {function}")
        return lambda *operands: [function, *(own for own in operands if not isinstance(own, torch.dtype))]
