"""`grad` and `value_and_grad`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from veles_lite.errors import BadFormatError
from veles_lite.ops.creation import ones_like, zeros_like
from veles_lite.ops.differentiation import gradients
from veles_lite.ops.graph import Value
from veles_lite.ops.leaves import as_value
from veles_lite.ops.masks import masked
from veles_lite.ops.recording import watched_as
from veles_lite.ops.views import named
from veles_lite.transforms.arguments import is_run_time
from veles_lite.transforms.function import transformed
from veles_lite.trees import leaves_of, map_leaves


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the value of this one, which is one number, and its gradient.

    The gradient has the form of the argument at the place `argnums`, or is a tuple for several. With `has_aux`, the
    function gives a pair, of which only the first is differentiated. It compiles itself unless a trace calls it.

    Examples:
        >>> value, slope = value_and_grad(lambda x: x**3)(2.0)
        >>> float(value), float(slope)
        (8.0, 12.0)
    """

    @functools.wraps(function, updated=())
    @watched_as(value_and_grad, function, argnums=argnums, has_aux=has_aux)
    def differentiated(*arguments: Any, **keywords: Any) -> Any:
        given, chosen = [*arguments], _places(argnums, len(arguments))
        for place in dict.fromkeys(chosen):
            given[place] = map_leaves(_variable, given[place])
        result = function(*given, **keywords)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise BadFormatError(f"with has_aux, the function must give a pair, not {result!r}.")
        trees = tuple(given[place] for place in chosen)
        terms = iter(loss_gradients(result[0] if has_aux else result, leaves_of(trees)))
        found = map_leaves(lambda _: next(terms), trees)
        return result, found[0] if isinstance(argnums, int) else found

    return transformed(differentiated)


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """As `value_and_grad`, without the value. With `has_aux` it gives the gradient and the pair's second member.

    Examples:
        >>> float(grad(lambda x: x**3)(2.0))
        12.0
    """
    both = value_and_grad(function, argnums, has_aux=has_aux)

    @functools.wraps(function, updated=())
    def gradient(*arguments: Any, **keywords: Any) -> Any:
        result, found = both(*arguments, **keywords)
        return (found, result[1]) if has_aux else found

    return transformed(gradient)


def as_loss(loss: Any) -> Value:
    is_an_operand = isinstance(loss, Value) or is_run_time(loss)
    if not is_an_operand or (value := as_value(loss)).padded_size != 1 or value.dtype.kind != "f":
        raise BadFormatError(f"a gradient is taken of one float, not of {loss!r}. Take a sum or a mean first.")
    return value


def loss_gradients(loss: Any, variables: Sequence[Value]) -> list[Value]:
    """Zeros for the variables that the loss doesn't depend on."""
    value = as_loss(loss)
    terms = gradients([(value, ones_like(value))], variables)
    return [zeros_like(x) if term is None else masked(term) for x, term in zip(variables, terms, strict=True)]


def _places(argnums: int | Sequence[int], count: int) -> list[int]:
    places = [argnums] if isinstance(argnums, int) else [*argnums]
    if not all(-count <= place < count for place in places):
        raise BadFormatError(f"argnums is {argnums!r}, but the call has {count} arguments that aren't keywords.")
    return [place % count for place in places]


def _variable(leaf: Any) -> Value:
    """A node of its own, so that other uses of the same value don't count."""
    if (isinstance(leaf, Value) or is_run_time(leaf)) and (value := as_value(leaf)).dtype.kind in "fc":
        return named(value, "variable")
    advice = " To train a layer, use optimizer.minimize(loss, layer)." if hasattr(leaf, "parameters") else ""
    raise BadFormatError(f"a gradient is taken with respect to floats, not to {leaf!r}.{advice}")
