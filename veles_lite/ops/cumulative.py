"""Running sums and products, and differences."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from veles_lite import settings
from veles_lite.array import Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.assembly import concatenate, pad
from veles_lite.ops.control.loops import scan
from veles_lite.ops.elementwise import astype, cast, from_parts, imag, promote, real, widened
from veles_lite.ops.graph import BOOL, Gradients, Node, Operand, Operation, Value, emit
from veles_lite.ops.leaves import as_value
from veles_lite.ops.masks import masked, refuse_across_sequences
from veles_lite.ops.reductions import sum_type
from veles_lite.ops.sizes import axis_of
from veles_lite.ops.slicing import flip, sliced
from veles_lite.ops.views import as_plain, broadcast_to, reshape, with_shape


@dataclass(frozen=True)
class Accumulate(Operation):
    """The padding of sequences comes after their steps, so it needs no mask."""

    kind: Literal["sum", "prod"]
    axis: int

    def compute(self, node: Node, *inputs: Values) -> Values:
        (x,) = inputs
        if self.kind == "prod":
            return np.cumprod(x, self.axis, x.dtype)
        return np.cumsum(x, self.axis, np.float64 if x.dtype.kind == "f" else x.dtype)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        (x,), (y,), axis = node.inputs, node.outputs, self.axis
        dy = as_plain(masked(dy, [axis]))
        if self.kind == "sum":
            return [with_shape(flip(cumulative_sum(flip(dy, axis), axis), axis), x.shape)]

        def step(later: Value, entries: tuple[Value, Value]) -> tuple[Value, Value]:
            factor, own = entries
            return factor * (own + later), own + later

        # A quotient would be wrong where x has zeros.
        factors, products = (as_plain(masked(value, [axis])) for value in (x, y))
        nothing = broadcast_to(astype(0, x.dtype), (*dy.shape[:axis], *dy.shape[axis + 1 :]))
        _, after = scan(step, nothing, (factors, dy), axis=axis, reverse=True)
        return [with_shape(sliced(_after(1, products, axis), {axis: slice(-1)}) * after, x.shape)]


def cumulative_sum(
    x: Operand, axis: int | None = None, *, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Value:
    """The running sum along an axis, in the type that `sum` takes. With `include_initial`, a 0 comes first."""
    return _running("sum", as_value(x), axis, dtype, include_initial)


def cumulative_prod(
    x: Operand, axis: int | None = None, *, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Value:
    """The running product along an axis, in the type that `prod` takes. With `include_initial`, a 1 comes first."""
    return _running("prod", as_value(x), axis, dtype, include_initial)


def _running(
    kind: Literal["sum", "prod"], x: Value, axis: int | None, dtype: DTypeLike | None, include_initial: bool
) -> Value:
    if axis is None and x.ndim > 1:
        raise BadFormatError(f"cumulative_{kind} needs an axis for a {shape_text(x.shape)} value.")
    x = cast(x, sum_type(x.dtype)) if dtype is None else astype(x, dtype)
    if x.dtype.kind == "c" and kind == "sum":
        return from_parts(*(_running(kind, part, axis, None, include_initial) for part in (real(x), imag(x))))
    x = x if x.ndim else reshape(x, 1)
    refuse_across_sequences(x.shape, axis := axis_of(axis or 0, x.ndim), "accumulate")
    if x.dtype.kind == "c":
        ones = broadcast_to(astype(1, x.dtype), (*x.shape[:axis], *x.shape[axis + 1 :]))
        _, y = scan(lambda product, factor: (product * factor,) * 2, ones, x, axis=axis) if x.padded_size else (0, x)
    else:
        y = cast(emit(Accumulate(kind, axis), [widened(x)], x.shape), x.dtype)
    return _after(int(kind == "prod"), y, axis) if include_initial else y


def _after(first: int, x: Value, axis: int) -> Value:
    return pad(x, [(int(place == axis), 0) for place in range(x.ndim)], constant_values=first)


def diff(
    x: Operand, n: int = 1, axis: int = -1, prepend: Operand | None = None, append: Operand | None = None
) -> Value:
    """Each value less the one before it along an axis, n times over. The ends are joined to x first."""
    x, n = as_value(x), settings.integer("n", n, 0)
    axis = axis_of(axis, x.ndim)
    line = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    parts = [part for part in (prepend, x, append) if part is not None]
    x = concatenate([part if part.ndim else broadcast_to(part, line) for part in promote(*parts)], axis)
    for _ in range(min(n, x.padded_shape[axis])):
        later, earlier = sliced(x, {axis: slice(1, None)}), sliced(x, {axis: slice(-1)})
        x = later ^ earlier if x.dtype == BOOL else later - earlier
    return x
