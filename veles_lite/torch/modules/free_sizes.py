"""The free sizes of a module's inputs: the nodes that compute with them, and what the forward has assumed of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.reference import PythonReferenceAnalysis

from veles_lite.torch.aliases import FunctionalGraph, aten
from veles_lite.torch.graphs import SYMBOLS, hint_of
from veles_lite.torch.modules.captures import size_name
from veles_lite.torch.modules.sizes import FUNCTIONS, Expression
from veles_lite.torch.operators.table import UnsupportedError
from veles_lite.trees import map_leaves


class SizedGraph(FunctionalGraph):
    """Its inputs and the arithmetic on their sizes come before all operators."""

    def __init__(self, mode: FakeTensorMode) -> None:
        super().__init__()
        assert mode.shape_env is not None
        self._shapes, self._tracer = mode.shape_env, fx.proxy.GraphAppendingTracer(self.graph)
        self._start = self.graph.call_function(int)  # nothing uses it, so it goes with the dead code
        self._symbols: dict[sympy.Symbol, fx.Proxy] = {}
        self._sizes: dict[sympy.Expr, fx.Node] = {}

    def input(self, name: str, like: torch.Tensor, free_axes: Sequence[int]) -> fx.Node:
        sizes: list[Any] = [*like.shape]
        with self.graph.inserting_before(self._start):
            node = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
            for axis in free_axes:
                source = ConstantSource(size_name(name, axis))
                symbol = self._shapes.create_symbol(
                    sizes[axis], source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True
                )
                sizes[axis] = self._shapes.create_symintnode(symbol, hint=sizes[axis], source=source)
                self._shapes.constrain_symbol_range(symbol, compiler_min=1, compiler_max=int_oo)
                size = self._sizes[symbol] = self.graph.call_function(aten.sym_size.int, (node, axis))
                size.meta["val"], self._symbols[symbol] = sizes[axis], fx.Proxy(size, self._tracer)
        node.meta["val"] = torch.empty(sizes, dtype=like.dtype, device="cpu")
        return node

    def emit(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], example: Any) -> fx.Node:
        args, kwargs = map_leaves(self._computed, ([*args], {**kwargs}))
        return super().emit(target, args, kwargs, example)

    def _computed(self, argument: Any) -> Any:
        if not isinstance(argument, SYMBOLS):
            return argument
        expression = argument.node.expr
        if not expression.free_symbols <= self._symbols.keys():
            raise UnsupportedError("a number or a size that depends on values")
        if not expression.free_symbols:
            return argument.node.pytype(expression)
        if expression not in self._sizes:
            last = self._start.prev
            with self.graph.inserting_before(self._start):
                self._sizes[expression] = sympy_interp(PythonReferenceAnalysis, self._symbols, expression).node
            while (last := last.next) is not self._start:
                function: Any = last.target
                last.meta["val"] = function(*fx.node.map_arg(last.args, lambda size: hint_of(size.meta["val"])))
            self._sizes[expression].meta["val"] = argument
        return self._sizes[expression]


def conditions_on(inputs: Mapping[str, torch.Tensor]) -> list[Expression]:
    """Of the fake inputs. Raises a KeyError or an AttributeError for one that can't be written."""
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
    for function, bound, least in [("ge", bounds.lower, 1), ("le", bounds.upper, 0)]:
        if bound.is_Integer and bound > least:
            yield [function, name, int(bound)]


class _Writer:
    """PyTorch calls a method of it for each function in an expression."""

    def constant(self, number: Any, dtype: torch.dtype) -> Expression:
        return bool(number) if dtype == torch.bool else float(number) if dtype.is_floating_point else int(number)

    def __getattr__(self, function: str) -> Callable[..., Expression]:
        if function not in FUNCTIONS:
            raise AttributeError(f"a condition on sizes uses {function}")
        return lambda *operands: [function, *(own for own in operands if not isinstance(own, torch.dtype))]
