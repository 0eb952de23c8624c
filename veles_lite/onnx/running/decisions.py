"""Whether a file's arithmetic on shapes decides otherwise at some size than at those that were traced.

Traces of the fewest and the most steps show what only grows or only shrinks. They miss `T == 100` and `T % 5`, and
what holds only beyond the largest batch that was traced. See kernels/free_sizes.py for the markers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from veles_lite.array import Values
from veles_lite.kernels.free_sizes import Markers, NotFreeError, is_free, size_at
from veles_lite.onnx.running.tensors import compact

_KEEP_PRODUCTS = {
    *("Shape", "Size", "Identity", "Concat", "Split", "Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Flatten"),
    *("Transpose", "Cast", "CastLike", "Where", "Expand", "Tile", "ConstantOfShape", "Mul", "Neg", "Abs", "ReduceProd"),
}
_ORDER = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Min", "Max", "Clip"}
_NEVER_TURN = {"Div", "Sqrt", "Pow", "Reciprocal", "Log", "Floor", "Ceil", "Round"}
_ANY_BATCH, _MOST_ENTRIES, _LONGEST_SHAPE = 2**31, 2**22, 64


class HostStep(NamedTuple):
    """A node that was computed from constants and shapes."""

    kind: str
    inputs: Sequence[Values]
    outputs: Sequence[Values]


def require_steady(steps: Sequence[HostStep], markers: Markers, most: Sequence[int]) -> None:
    """`steps` are those of the trace with the markers. They must also stay cheap up to the `most` of each size."""
    tables = (y for _, inputs, outputs in steps for y in outputs if not any(np.may_share_memory(x, y) for x in inputs))
    growing = (size for y in tables if is_free(size := compact(y).size, markers))
    if sum(size_at(size, markers, most) for size in growing) > _MOST_ENTRIES:
        raise NotFreeError("its shapes would take too large a table to compute.")
    corners = [*itertools.product((2, _ANY_BATCH), *((2, longest) for longest in most[1:]))]
    sizes: set[int] = set()  # the ids of the arrays that may hold a free size, or a multiple of one
    others: set[int] = set()  # and of those that may hold any other function of one
    for kind, inputs, outputs in steps:
        if any(y.size > _LONGEST_SHAPE or is_free(y.size, markers) for y in outputs):
            continue  # traces show whether such a table only gets longer
        has_others = any(id(x) in others for x in inputs)
        has_sizes = kind in ("Shape", "Size") or any(id(x) in sizes and _has_free(x, markers) for x in inputs)
        if not (has_sizes or has_others):
            continue
        decides = kind == "Equal" or kind in _ORDER
        if decides and (has_others or not _compare_alike(kind, inputs, markers, corners)):
            if kind != "Equal" or not any((x < 0).all() for x in inputs):  # as exporters look for a -1 in a shape
                raise NotFreeError(f"its {kind} may decide otherwise for some size.")
        elif decides or (kind in _KEEP_PRODUCTS and outputs[0].dtype != bool) or _is_exact(kind, inputs, has_others):
            sizes.update(map(id, outputs))
            others.update(map(id, outputs if has_others else ()))
        elif kind in ("Add", "Sub") or (kind in _NEVER_TURN and not any(_has_free(x, markers[:1]) for x in inputs)):
            others.update(map(id, outputs))
        else:
            raise NotFreeError(f"its {kind} computes with a size.")


def _numbers(values: Values) -> Iterator[int]:
    return (int(number) for number in values.ravel().tolist() if float(number).is_integer())


def _has_free(values: Values, markers: Markers) -> bool:
    return values.dtype.kind in "iuf" and any(is_free(number, markers) for number in _numbers(values))


def _is_exact(kind: str, inputs: Sequence[Values], has_others: bool) -> bool:
    if kind in ("Add", "Sub"):
        return not all(x.any() for x in inputs)
    return kind in ("Div", "Mod") and not has_others and bool(inputs[1].all() and not (inputs[0] % inputs[1]).any())


def _compare_alike(kind: str, inputs: Sequence[Values], markers: Markers, corners: Sequence[Sequence[int]]) -> bool:
    """The ratio of two products of sizes never turns, so the corners tell."""

    def at(number: float, corner: Sequence[int]) -> float:
        return size_at(int(number), markers, corner) if float(number).is_integer() else number

    for first, second in itertools.combinations(np.broadcast_arrays(*inputs), 2):
        for a, b in zip(first.ravel().tolist(), second.ravel().tolist(), strict=True):
            signs = {(at(a, corner) > at(b, corner)) - (at(a, corner) < at(b, corner)) for corner in corners}
            if len(signs) > 1 if kind == "Equal" else signs >= {-1, 1}:
                return False
    return True
