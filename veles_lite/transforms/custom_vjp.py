"""`custom_vjp`: a function that states its own gradient."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from types import MethodType
from typing import Any

from veles_lite.errors import BadFormatError, NoGradientError
from veles_lite.ops import recording
from veles_lite.ops.control.nesting import closed, traced
from veles_lite.ops.creation import zeros_like
from veles_lite.ops.elementwise import as_float
from veles_lite.ops.graph import Gradients, Value, values_in
from veles_lite.ops.joint_rules import with_joint_rule
from veles_lite.ops.leaves import as_value
from veles_lite.ops.subgraph import parameter
from veles_lite.ops.views import named
from veles_lite.transforms.arguments import is_run_time
from veles_lite.transforms.function import Function
from veles_lite.transforms.tracing import current_trace
from veles_lite.trees import leaves_of, map_leaves, with_leaves

_Backward = Callable[[Sequence[Value], Sequence[Value]], Gradients]
"""From the results' gradients and the values that were kept for it, to the gradients of the arguments' values."""
_UNDER_WAY = ContextVar[tuple["CustomVJP", ...]]("under_way", default=())


class CustomVJP:
    """What `custom_vjp` gives."""

    fwd: Callable[..., Any]
    bwd: Callable[..., Any]
    rules: object
    """What it is known by while it is under way, also in the copy that is recorded."""
    form: object = None
    """In such a copy, that of its arguments."""

    def __init__(self, function: Callable[..., Any], nondiff_argnums: Sequence[int]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.nondiff_argnums = function, tuple(nondiff_argnums)
        self.name = getattr(function, "__name__", "a custom_vjp function")
        self._compiled = Function(self._traced, name=self.name)

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*arguments)` gives (result, residuals), and `bwd(residuals, gradient)` the arguments' gradients."""
        self.fwd, self.bwd = fwd, bwd
        self.rules = fwd, bwd

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not hasattr(self, "fwd"):
            raise BadFormatError(f"{self.name} has no gradient yet. Call its defvjp(fwd, bwd) first.")
        bound = inspect.signature(self.function).bind(*arguments, **keywords)
        bound.apply_defaults()
        if bound.kwargs:
            raise BadFormatError(f"{self.name} takes {', '.join(bound.kwargs)} only by name, which fwd and bwd can't.")
        if not all(0 <= place < len(bound.args) for place in self.nondiff_argnums):
            raise BadFormatError(f"nondiff_argnums is {self.nondiff_argnums}, but the call has {len(bound.args)}.")
        return self._compiled(*bound.args)

    def __get__(self, instance: object, owner: type) -> Any:
        """As a method."""
        return self if instance is None else MethodType(self, instance)

    def _traced(self, *arguments: Any) -> Any:
        trace = current_trace()
        assert trace is not None
        for name in "function", "fwd", "bwd":
            trace.guards.watch(self, name)
            trace.guards.follow(getattr(self, name))
        watcher = recording.WATCHER.get()
        return self.applied(arguments) if watcher is None else self._recorded(watcher, arguments)

    def _recorded(self, watcher: recording.Watcher, arguments: Sequence[Any]) -> Any:
        """A call within its own fwd or bwd names the two that are being recorded, so it must be one of their form."""
        outer, twin = self._under_way(), copy.copy(self)
        given = (item if place in self.nondiff_argnums else _as_values(item) for place, item in enumerate(arguments))
        twin.form = map_leaves(_form_of, [*given])
        if outer is not None and outer.form != twin.form:
            raise BadFormatError(f"the fwd or the bwd of {self.name} calls it with other shapes or settings.")
        twin.function = watcher.following(self.function)
        twin.fwd, twin.bwd = (outer.fwd, outer.bwd) if outer else map(watcher.following, (self.fwd, self.bwd))
        functions, stored = (twin.function, twin.fwd, twin.bwd), recording.without_functions(arguments)
        with recording.step("custom_vjp", *functions, stored, self.nondiff_argnums) as note:
            return note(twin.applied(arguments))

    def _under_way(self) -> CustomVJP | None:
        return next((custom for custom in _UNDER_WAY.get() if custom.rules == self.rules), None)

    def applied(self, arguments: Sequence[Any]) -> Any:
        fixed = [item for place, item in enumerate(arguments) if place in self.nondiff_argnums]
        varied = [item for place, item in enumerate(arguments) if place not in self.nondiff_argnums]
        call = _Call(self, fixed, map_leaves(_variable, varied))
        variables = [*values_in(call.varied)]
        if not variables:
            return self.function(*arguments)
        backward: _Backward
        if self._under_way():  # its own fwd or bwd calls it, so tracing those again now would never end
            result = _as_values(call.apply(self.function))
            kept, backward = variables, call.deferred_backward
        else:
            result, residuals = call.forward()
            kept, backward = call.traced_backward(result, residuals)
        outputs = _floats_in(result)
        closed_over = [self._refusing(value) for value in closed(variables, outputs)[1] if value.dtype.kind in "fc"]
        first_kept = len(variables) + len(closed_over)

        def rule(dys: Sequence[Value], *operands: Value) -> Gradients:
            return [*backward(dys, operands[first_kept:]), *map(zeros_like, operands[len(variables) : first_kept])]

        finished = with_joint_rule(outputs, "custom_vjp", [*variables, *closed_over, *kept], rule)
        return with_leaves(result, finished, _is_float)

    def _refusing(self, value: Value) -> Value:
        """Its rule is reached only if the value needs a gradient."""

        def rule(*values: Value) -> Gradients:
            raise NoGradientError(
                f"{self.name} states its own gradient, but none for a value or a weight that isn't among the arguments "
                "that it differentiates. Pass that as one, or put it through ops.stop_gradient."
            )

        return named(value, "closed_over", value, rule=rule)


class _Call:
    """`fixed` are the arguments at `nondiff_argnums`, and `varied` the others."""

    def __init__(self, custom: CustomVJP, fixed: list[Any], varied: list[Any]) -> None:
        self.custom, self.fixed, self.varied = custom, fixed, varied

    def apply(self, function: Callable[..., Any]) -> Any:
        fixed, varied = iter(self.fixed), iter(self.varied)
        places = range(len(self.fixed) + len(self.varied))
        return self._within(function, *(next(fixed if p in self.custom.nondiff_argnums else varied) for p in places))

    def forward(self) -> tuple[Any, Any]:
        pair = self.apply(self.custom.fwd)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise BadFormatError(f"the fwd of {self.custom.name} must give a pair (result, residuals), not {pair!r}.")
        return _as_values(pair[0]), pair[1]

    def traced_backward(self, result: Any, residuals: Any) -> tuple[list[Value], _Backward]:
        """`bwd` as a subgraph, which `vmap` and loops can replay on other values. Also the values that it needs."""
        dys, own = ([parameter(*x.type) for x in values] for values in (_floats_in(result), values_in(residuals)))
        if not dys:
            return [], lambda dys, kept: ()
        terms = self._backward(result, _with_values(residuals, own), dys)
        (subgraph,), captured = closed([*dys, *own], [term for term in terms if term is not None])
        given = [term is not None for term in terms]

        def backward(dys: Sequence[Value], kept: Sequence[Value]) -> Gradients:
            found = iter(subgraph.replay([*dys, *kept]))
            return [next(found) if is_given else None for is_given in given]

        return [*values_in(residuals), *captured], backward

    def deferred_backward(self, dys: Sequence[Value], kept: Sequence[Value]) -> Gradients:
        call = _Call(self.custom, self.fixed, _with_values(self.varied, kept))
        return call._backward(*call.forward(), dys)

    def _backward(self, result: Any, residuals: Any, dys: Sequence[Value]) -> Gradients:
        name, rest = self.custom.name, iter(dys)
        gradient = map_leaves(lambda leaf: next(rest) if _is_float(leaf) else None, result)
        given, written = traced(lambda: self._within(self.custom.bwd, *self.fixed, residuals, gradient), {})
        if written:
            raise BadFormatError(f"the bwd of {name} writes an Array, but it may only give gradients.")
        if not isinstance(given, tuple | list) or len(given) != len(self.varied):
            raise BadFormatError(
                f"the bwd of {name} must give a tuple with one gradient for each of {len(self.varied)} arguments, "
                f"not {given!r}. None stands for zero."
            )
        return [term for pair in zip(self.varied, given, strict=True) for term in self._terms(*pair)]

    def _terms(self, argument: Any, given: Any) -> Gradients:
        """One for each value in the argument."""
        if given is None or not _floats_in(argument):
            return [None] * len(values_in(argument))
        if isinstance(argument, dict) and isinstance(given, dict) and argument.keys() == given.keys():
            return [term for key, item in argument.items() for term in self._terms(item, given[key])]
        if isinstance(argument, tuple | list) and isinstance(given, tuple | list) and len(argument) == len(given):
            return [term for pair in zip(argument, given, strict=True) for term in self._terms(*pair)]
        term = _as_values(given)
        if isinstance(argument, Value) and isinstance(term, Value) and term.padded_shape == argument.padded_shape:
            return [as_float(term)]
        raise BadFormatError(
            f"the bwd of {self.custom.name} gives {term!r} as the gradient of {argument!r}. "
            "Their forms and shapes must agree."
        )

    def _within(self, function: Callable[..., Any], *arguments: Any) -> Any:
        token = _UNDER_WAY.set((*_UNDER_WAY.get(), self.custom))
        try:
            return function(*arguments)
        finally:
            _UNDER_WAY.reset(token)


def custom_vjp(function: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> CustomVJP:
    """A function whose gradient is what its `defvjp(fwd, bwd)` states, as in JAX.

    `fwd` takes the same arguments, and gives the result and any residuals. `bwd` takes the arguments at
    `nondiff_argnums`, the residuals and the result's gradient. It gives a tuple of the other arguments' gradients.

    Examples:
        >>> from veles_lite import grad, ops
        >>> rounded = custom_vjp(ops.round)
        >>> rounded.defvjp(lambda x: (ops.round(x), None), lambda residuals, gradient: (gradient,))
        >>> float(grad(lambda x: rounded(x) ** 2)(2.75))
        6.0
    """
    if not callable(function):
        raise BadFormatError(f"custom_vjp takes a function, not {function!r}.")
    if not isinstance(nondiff_argnums, tuple | list) or not all(type(place) is int for place in nondiff_argnums):
        raise BadFormatError(f"nondiff_argnums is a tuple of places, not {nondiff_argnums!r}.")
    return CustomVJP(function, nondiff_argnums)


def _as_values(tree: Any) -> Any:
    return map_leaves(lambda leaf: as_value(leaf) if is_run_time(leaf) else leaf, tree)


def _variable(leaf: Any) -> Any:
    """A node of its own, so that the same value counts as closed over where it comes by another way."""
    return named(value, "variable") if isinstance(value := _as_values(leaf), Value) else leaf


def _form_of(leaf: Any) -> object:
    if isinstance(leaf, Value):
        return leaf.padded_shape, leaf.dtype
    return leaf if isinstance(leaf, Hashable) else id(leaf)


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, Value) and leaf.dtype.kind in "fc"


def _floats_in(tree: Any) -> list[Value]:
    return [*filter(_is_float, leaves_of(tree))]


def _with_values(tree: Any, values: Sequence[Value]) -> Any:
    return with_leaves(tree, values, lambda leaf: isinstance(leaf, Value))
