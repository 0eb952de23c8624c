"""Matrix products."""

import math
import string
from collections.abc import Sequence

import numpy as np

from veles_lite import ops
from veles_lite.onnx.running import patterns
from veles_lite.onnx.running.calls import Call, computes
from veles_lite.onnx.running.tensors import Tensor, along, reshaped, transposed
from veles_lite.ops.graph import FLOAT, Value

Term = tuple[Value, str]
"""An operand of Einsum, with a letter for each axis."""


@computes("MatMul")
def _matmul(call: Call) -> Tensor:
    return _product(call, call[0], call[1])


@computes("Gemm")
def _gemm(call: Call) -> Tensor:
    a, b = (
        patterns.swapped(x) if call[name] and x.ndim > 1 else x
        for x, name in ((call[0], "transA"), (call[1], "transB"))
    )
    product = _product(call, a, b)
    if not product.size:
        return product
    y = call.walk.as_traced(product) if call["alpha"] == 1 else call.walk.as_traced(product) * call["alpha"]
    if call[2] is not None and call["beta"]:
        y = y + (call.value(2) if call["beta"] == 1 else call.value(2) * call["beta"])
    return y.astype(product.dtype)


def _product(call: Call, a: Tensor, b: Tensor) -> Tensor:
    if not (a.size and b.size):
        call.fits([max(1, size) for size in (*a.shape[:-1], *b.shape[-1:])])
        return np.matmul(
            np.broadcast_to(np.zeros((), a.dtype), a.shape), np.broadcast_to(np.zeros((), a.dtype), b.shape)
        )
    a, b = call.walk.as_traced(a), call.walk.as_traced(b)
    if a.dtype == FLOAT:
        attention = patterns.attention_of(a, b)
        return a @ b if attention is None else attention
    estimate = a @ b  # which has the right shape, but only float32's digits
    call.require_int32(estimate)
    rows, columns = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    return reshaped(ops.sum(rows[..., None] * columns[..., None, :, :], -2), estimate.shape)


@computes("Einsum")
def _einsum(call: Call) -> Tensor:
    values = [*map(call.value, range(len(call.inputs)))]
    labels, wanted = _spelt_out(call["equation"], [x.ndim for x in values])
    (y, own), *others = (_diagonal(*term) for term in zip(values, labels, strict=True))
    while others:
        second = others.pop(0)
        y, own = _contracted(call, (y, own), second, wanted + "".join(letters for _, letters in others))
    y, own = _summed((y, own), wanted)
    return transposed(y, [own.index(letter) for letter in wanted])


def _spelt_out(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """With digits for the axes of an ellipsis, which line up from the last."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if {*equation} - {*string.ascii_letters, *",.-> "} or len(terms) != len(ranks):
        raise ValueError(f"the equation {equation!r} doesn't fit them")
    hidden = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    digits = string.digits[: max(hidden)]
    labels = [term.replace("...", digits[len(digits) - count :]) for term, count in zip(terms, hidden, strict=True)]
    if [*map(len, labels)] != ranks:
        raise ValueError(f"the equation {equation!r} doesn't fit them")
    once = "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    return labels, right.replace("...", digits) if arrow else digits + once


def _diagonal(x: Value, letters: str) -> Term:
    """Until no letter is there twice."""
    for letter in (letter for letter in letters if letters.count(letter) > 1):
        first, last = letters.index(letter), letters.rindex(letter)
        if x.shape[first] != x.shape[last]:
            raise ValueError(f"the axes of {letter} differ in size")
        rest = [axis for axis in range(x.ndim) if axis not in (first, last)]
        flat = reshaped(transposed(x, [*rest, first, last]), [*(x.shape[axis] for axis in rest), -1])
        taken = flat[along(len(rest), slice(None, None, int(x.shape[first]) + 1))]
        return _diagonal(taken, "".join(letters[axis] for axis in rest) + letter)
    return x, letters


def _summed(term: Term, kept: str) -> Term:
    x, letters = term
    axes = [axis for axis, letter in enumerate(letters) if letter not in kept]
    return ops.sum(x, axes) if axes else x, "".join(letter for letter in letters if letter in kept)


def _contracted(call: Call, first: Term, second: Term, kept: str) -> Term:
    """As one batched matrix product."""
    (a, left), (b, right) = _summed(first, kept + second[1]), _summed(second, kept + first[1])
    both = [letter for letter in left if letter in right]
    stack, inner = [c for c in both if c in kept], [c for c in both if c not in kept]
    rows, columns = [c for c in left if c not in both], [c for c in right if c not in both]
    sizes = {c: max(int(x.shape[own.index(c)]) for x, own in ((a, left), (b, right)) if c in own) for c in left + right}

    def matrices(x: Value, own: str, down: list[str], across: list[str]) -> Value:
        x = ops.broadcast_to(x, [sizes[letter] for letter in own])
        shape = [*(sizes[c] for c in stack), *(math.prod(sizes[c] for c in side) for side in (down, across))]
        laid_out: Value = reshaped(transposed(x, [own.index(c) for c in (*stack, *down, *across)]), shape)
        return laid_out

    product = _product(call, matrices(a, left, rows, inner), matrices(b, right, inner, columns))
    letters = "".join([*stack, *rows, *columns])
    return reshaped(product, [sizes[letter] for letter in letters]), letters
