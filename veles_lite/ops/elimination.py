"""What Gaussian elimination gives, for stacks of square matrices. `ops.linalg` is its public face."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from veles_lite.array import Values
from veles_lite.ops.assembly import concatenate
from veles_lite.ops.control.loops import scan
from veles_lite.ops.creation import arange
from veles_lite.ops.elementwise import sqrt, where
from veles_lite.ops.gathering import take, take_along_axis
from veles_lite.ops.graph import Gradients, Node, Operation, Value, emit
from veles_lite.ops.products import matmul
from veles_lite.ops.reductions import argmax
from veles_lite.ops.views import moveaxis


class Elimination(Operation):
    """Its inputs and its output have the same axes before their matrices."""

    def multiplies(self, node: Node) -> int:
        return node.inputs[0].padded_shape[-1] * sum(x.padded_size for x in node.inputs)


@dataclass(frozen=True)
class Solve(Elimination):
    """The X of A X = B, with partial pivoting. That of a singular A isn't finite."""

    def compute(self, node: Node, *inputs: Values) -> Values:
        return _or_nan(np.linalg.solve, *inputs)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        of_sides = solved(node.inputs[0].mT, dy)
        return -matmul(of_sides, node.outputs[0].mT), of_sides

    def composed(self, node: Node, *inputs: Value) -> Sequence[Value]:
        """Gauss and Jordan's elimination."""
        places = arange(order := int(inputs[0].shape[-1]))

        def eliminate(rest: Value, k: Value) -> tuple[Value, None]:
            rest, row, _ = _pivoted(rest, places, k)
            row = row / take(row, k[None], -1)
            return where((places == k)[:, None], row, rest - take(rest, k[None], -1) * row), None

        return [scan(eliminate, concatenate(inputs, -1), places)[0][..., order:]]


@dataclass(frozen=True)
class Cholesky(Elimination):
    """The lower L of A = L Lᵀ, from the lower triangle of A. It holds NaN if A isn't positive definite."""

    def compute(self, node: Node, *inputs: Values) -> Values:
        return _or_nan(np.linalg.cholesky, *inputs)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        """The symmetric one (Murray, 2016)."""
        upper, places = node.outputs[0].mT, arange(int(dy.shape[-1]))
        product = matmul(upper, where(places[:, None] >= places, dy, 0))
        mirrored = where(places[:, None] >= places, product, product.mT)
        return [solved(upper, solved(upper, mirrored).mT) / 2]

    def composed(self, node: Node, *inputs: Value) -> Sequence[Value]:
        places = arange(int(inputs[0].shape[-1]))

        def next_column(rest: Value, k: Value) -> tuple[Value, Value]:
            column = where(places >= k, take(rest, k, -1), 0)
            column = column / sqrt(take(column, k[None], -1))
            return rest - column[..., None] * column[..., None, :], column

        return [moveaxis(scan(next_column, inputs[0], places)[1], 0, -1)]


@dataclass(frozen=True)
class Pivots(Elimination):
    """(..., N) numbers whose product is the determinant. They have no gradient, since they jump as rows swap."""

    COMPARABLE = False  # a kernel puts the signs elsewhere

    def compute(self, node: Node, *inputs: Values) -> Values:
        order = inputs[0].shape[-1]
        rest, pivots = inputs[0].reshape(-1, order, order).copy(), []
        matrices = np.arange(len(rest))
        for _ in range(order):
            best = np.abs(rest[:, :, 0]).argmax(axis=1)
            row = rest[matrices, best]
            rest[matrices, best] = rest[:, 0]
            pivots.append(np.where(best == 0, row[:, 0], -row[:, 0]))
            factors = rest[:, 1:, 0] / np.where(row[:, :1] == 0, 1, row[:, :1])
            rest = rest[:, 1:, 1:] - factors[:, :, None] * row[:, None, 1:]
        return np.stack(pivots, axis=-1)

    def composed(self, node: Node, *inputs: Value) -> Sequence[Value]:
        return [pivots_in_a_loop(*inputs)]


def solved(matrices: Value, sides: Value) -> Value:
    return emit(Solve(), [matrices, sides], *sides.type)


def pivots_in_a_loop(matrices: Value) -> Value:
    """As `Pivots`. Real matrices can stand in for complex ones, but their determinants have no phase."""
    places = arange(int(matrices.shape[-1]))

    def eliminate(rest: Value, k: Value) -> tuple[Value, Value]:
        rest, row, best = _pivoted(rest, places, k)
        pivot = take(row, k[None], -1)
        factors = take(rest, k[None], -1) / where(pivot == 0, 1, pivot)
        return rest - factors * row, where(best == k, 1, -1) * pivot[..., 0, 0]

    return moveaxis(scan(eliminate, matrices, places)[1], 0, -1)


def _pivoted(rest: Value, places: Value, k: Value) -> tuple[Value, Value, Value]:
    """The matrices with row k in the place of the pivot's row, that row, and its number."""
    best = argmax(where(places >= k, abs(take(rest, k, -1)), -1), -1)
    row = take_along_axis(rest, best[..., None, None], -2)
    return where((places == best[..., None])[..., None], take(rest, k[None], -2), rest), row, best


def _or_nan(function: Callable[..., Values], *stacks: Values) -> Values:
    """numpy raises for a whole stack if one matrix is bad. A device can't, and spoils only that one's result."""
    with contextlib.suppress(np.linalg.LinAlgError):
        return function(*stacks)
    results = np.full_like(stacks[-1], np.nan)
    for place in np.ndindex(results.shape[:-2]):
        with contextlib.suppress(np.linalg.LinAlgError):
            results[place] = function(*(stack[place] for stack in stacks))
    return results
