"""Integers that nobody gave a type, such as those of `arange`. They are int32 only as long as that holds them.

numpy counts in 64 bits, where `arange(100_000) ** 2` is right. So such a value keeps its least and greatest entry in
its `span`, and arithmetic that would pass int32 is done in int64.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence

from veles_lite.ops.graph import Value
from veles_lite.ops.numbers import Varying

Span = tuple[int, int]
TYPED = "typed"
"""The name of the view that gives a weak value a type of its own."""
_BEYOND = 2**64
"""No span grows past it, or repeated squares would take all memory."""
# Their extremes lie at the corners of their operands' spans.
_MONOTONIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "bitwise_left_shift": lambda x, bits: x << min(max(bits, 0), 64),
}


def span_of(x: object) -> Span | None:
    if type(x) is not Varying and isinstance(x, int):
        return int(x), int(x)
    if not isinstance(x, Value) or x.dtype.kind != "i":
        return None
    while x.span is None and getattr(x.node.op, "IS_VIEW", False) and getattr(x.node.op, "name", "") != TYPED:
        (x,) = x.node.inputs
    return x.span


def span_after(function: str, operands: Sequence[object]) -> Span | None:
    """That of an elementwise function's result, if all its operands are weak integers."""
    spans = [span for x in operands if (span := span_of(x)) is not None]
    if len(spans) < len(operands):
        return None
    if function == "abs":
        return 0, max(map(abs, spans[0]))
    if function == "power":
        largest = max(map(abs, spans[0])) ** min(max(spans[1][1], 0), 64)
        return -min(largest, _BEYOND), min(largest, _BEYOND)
    known = operator.floordiv if function == "floor_divide" and spans[1][0] > 0 else _MONOTONIC.get(function)
    if known is None:
        return None
    corners = [*itertools.starmap(known, itertools.product(*spans))]
    return max(min(corners), -_BEYOND), min(max(corners), _BEYOND)


def needs_64_bits(*spans: Span | None) -> bool:
    return any(span[0] < -(2**31) or span[1] >= 2**31 for span in spans if span is not None)
