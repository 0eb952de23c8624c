"""Linear algebra as in the Python array API standard. Matrices lie on the last two axes, and their stacks broadcast.

A device can't raise, so a singular matrix gives a result that isn't finite.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from veles_lite import settings
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops import elementwise, reductions
from veles_lite.ops.assembly import concatenate, stack
from veles_lite.ops.contraction import einsum, tensordot, vecdot
from veles_lite.ops.creation import arange, zeros
from veles_lite.ops.elementwise import as_float, cast, conj, from_parts, imag, log, promote, real, sign, where
from veles_lite.ops.elimination import Cholesky, Pivots, pivots_in_a_loop, solved
from veles_lite.ops.graph import FLOAT, Gradients, Operand, Value, emit
from veles_lite.ops.leaves import as_value
from veles_lite.ops.masks import masked, refuse_across_sequences, refuse_padded, valid
from veles_lite.ops.products import matmul
from veles_lite.ops.reductions import Axes
from veles_lite.ops.sizes import broadcast_shapes, time_axes
from veles_lite.ops.views import broadcast_to, matrix_transpose, moveaxis, named, reshape, stop_gradient

__all__ = [
    "cholesky", "cross", "det", "diagonal", "inv", "matmul", "matrix_norm", "matrix_power", "matrix_transpose",
    "outer", "slogdet", "solve", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip


class SlogdetResult(NamedTuple):
    sign: Value
    logabsdet: Value


def solve(x1: Operand, x2: Operand, /) -> Value:
    """The x of x1 @ x = x2, with partial pivoting. An x2 of one axis is a vector, and any other holds matrices."""
    a, b = promote(x1, x2, least=FLOAT)
    order = _order(a, "solve")
    if not b.ndim or b.padded_shape[max(-2, -b.ndim)] != order:
        raise BadFormatError(f"solve got {shape_text(a.shape)} matrices, which {shape_text(b.shape)} sides don't fit.")
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    _require_matrices(b, "solve")
    if a.dtype.kind == "c":
        return _from_rows(solve(_as_real_matrices(a), _as_rows(b)))
    if a.ndim == 2 and b.ndim > 2 and not time_axes(b.shape):  # one elimination serves them all
        sides = moveaxis(b, -2, 0)
        return moveaxis(reshape(solved(a, reshape(sides, (order, math.prod(sides.shape[1:])))), sides.shape), 0, -2)
    both = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return solved(_regular(broadcast_to(a, (*both, order, order))), masked(broadcast_to(b, (*both, *b.shape[-2:]))))


def inv(x: Operand, /) -> Value:
    """The inverse of each matrix."""
    _order(x := as_float(x), "inv")
    return solve(x, _identity(x))


def cholesky(x: Operand, /, *, upper: bool = False) -> Value:
    """The lower L of x = L @ conj(L).mT, or else that. It reads the lower triangle, and its gradient is symmetric.

    A matrix that isn't positive definite gives NaN.
    """
    _order(x := as_float(x), "cholesky")
    if x.dtype.kind == "c":
        lower = _from_rows(cholesky(_as_real_matrices(x))[..., ::2])
    else:
        lower = emit(Cholesky(), [_regular(x)], *x.type)
    return conj(lower).mT if upper else lower


def det(x: Operand, /) -> Value:
    """The determinant of each matrix."""
    _order(x := as_float(x), "det")
    return named(reductions.prod(_pivots(x), -1), "det", x, rule=_det_gradient)


def slogdet(x: Operand, /) -> SlogdetResult:
    """The sign of each determinant, and the logarithm of its size."""
    _order(x := as_float(x), "slogdet")
    pivots = _pivots(x)
    sizes = abs(pivots)
    signs = reductions.prod(sign(pivots), -1)
    if x.dtype.kind == "c":
        signs = named(signs, "phase", x, rule=lambda dy, y, x: _times_the_inverse(1j * imag(dy * y), x))
    size = named(reductions.sum(log(sizes), -1), "logabsdet", x, rule=lambda dy, y, x: _times_the_inverse(dy, x))
    return SlogdetResult(signs, size)


def matrix_power(x: Operand, n: int, /) -> Value:
    """Each matrix times itself n times. A negative n takes its inverse."""
    _order(x := as_value(x), "matrix_power")
    if (n := settings.integer("n", n, -(2**63), 2**63)) <= 0:
        return matrix_power(inv(x), -n) if n else broadcast_to(_identity(x), x.shape)
    if n == 1:
        return x
    even = matrix_power(matmul(x, x), n // 2)
    return matmul(even, x) if n % 2 else even


def vector_norm(x: Operand, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Value:
    """The p-norm along these axes, by default all. Order 0 counts what isn't zero. A norm of zero has no slope."""
    if isinstance(ord, bool) or not isinstance(ord, int | float) or math.isnan(ord):
        raise BadFormatError(f"ord must be a number, not {ord!r}.")
    x = as_float(x)
    if ord == 2:
        return _root(reductions.sum(elementwise.squared_size(x), axis, keepdims=keepdims), 2)
    sizes = elementwise.abs(x)
    if math.isinf(ord):
        return (reductions.max if ord > 0 else reductions.min)(sizes, axis, keepdims=keepdims)
    if ord == 0:
        return reductions.sum(cast(sizes != 0, sizes.dtype), axis, keepdims=keepdims)
    total = reductions.sum(sizes**ord, axis, keepdims=keepdims)
    return total if ord == 1 else _root(total, ord) if ord > 0 else total ** (1 / ord)


def matrix_norm(x: Operand, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro") -> Value:
    """Frobenius's norm. Order 1 is the largest sum of a column's sizes, inf of a row's, and -1 and -inf the least."""
    x = as_value(x)
    if x.ndim < 2:
        raise BadFormatError(f"matrix_norm needs matrices, not a {shape_text(x.shape)} value.")
    if ord == "fro":
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise BadFormatError(f'ord must be "fro", 1, -1, inf or -inf, not {ord!r}. There are no singular values.')
    sums = vector_norm(x, axis=-2 if abs(ord) == 1 else -1, keepdims=True, ord=1)
    return (reductions.max if ord > 0 else reductions.min)(sums, (-2, -1), keepdims=keepdims)


def diagonal(x: Operand, /, *, offset: int = 0) -> Value:
    """Each matrix's diagonal, or the one that lies `offset` above it."""
    _require_matrices(x := as_value(x), "diagonal")
    rows, columns = x.shape[-2:]
    top, left = max(0, -settings.integer("offset", offset, -(2**63))), max(0, offset)
    if (count := min(rows - top, columns - left)) <= 0 or not x.padded_size:
        return zeros((*x.shape[:-2], max(0, count)), x.dtype)
    return einsum("...ii->...i", x[..., top : top + count, left : left + count])


def trace(x: Operand, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Value:
    """The sum of each `diagonal`."""
    return reductions.sum(diagonal(x, offset=offset), -1, dtype=dtype)


def outer(x1: Operand, x2: Operand, /) -> Value:
    """Each entry of one vector times each of another."""
    a, b = promote(x1, x2)
    if (a.ndim, b.ndim) != (1, 1):
        raise BadFormatError(f"outer needs two vectors, not {shape_text(a.shape)} and {shape_text(b.shape)} values.")
    return a[:, None] * b


def cross(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Value:
    """The cross product of the vectors of three along an axis."""
    a, b = (moveaxis(x, axis, -1) for x in promote(x1, x2))
    if (a.padded_shape[-1], b.padded_shape[-1]) != (3, 3):
        raise BadFormatError(f"cross needs vectors of 3, not of {a.shape[-1]} and {b.shape[-1]}.")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return stack(parts, axis)


def _require_matrices(x: Value, name: str) -> None:
    if x.ndim < 2:
        raise BadFormatError(f"{name} needs matrices, not a {shape_text(x.shape)} value.")
    for axis in (x.ndim - 2, x.ndim - 1):
        refuse_padded(x.shape[axis], f"use {name}")
        refuse_across_sequences(x.shape, axis, f"use {name}")


def _order(x: Value, name: str) -> int:
    _require_matrices(x, name)
    if x.shape[-1] != x.shape[-2]:
        raise BadFormatError(f"{name} needs square matrices, not a {shape_text(x.shape)} value.")
    return int(x.shape[-1])


def _identity(like: Value) -> Value:
    places = arange(int(like.shape[-1]))
    return cast(places[:, None] == places, like.dtype)


def _regular(x: Value) -> Value:
    """With the identity in the padding of sequences, so that no NaN comes of it."""
    mask = valid(x.shape, time_axes(x.shape))
    return x if mask is None else where(mask, x, _identity(x))


def _pivots(x: Value) -> Value:
    x = stop_gradient(x)
    return pivots_in_a_loop(x) if x.dtype.kind == "c" else emit(Pivots(), [x], x.shape[:-1], x.dtype)


def _as_rows(z: Value) -> Value:
    """Each complex row as two: its real parts, and its imaginary ones."""
    return reshape(stack([real(z), imag(z)], -2), (*z.shape[:-2], 2 * z.shape[-2], z.shape[-1]))


def _from_rows(x: Value) -> Value:
    return from_parts(x[..., ::2, :], x[..., 1::2, :])


def _as_real_matrices(z: Value) -> Value:
    """Each x + iy as the block [[x, -y], [y, x]], which multiplies alike."""
    columns = stack([_as_rows(z), _as_rows(from_parts(-imag(z), real(z)))], -1)
    return reshape(columns, (*columns.shape[:-2], 2 * z.shape[-1]))


def _times_the_inverse(factors: Value, x: Value) -> Gradients:
    return [factors[..., None, None] * inv(x).mT]


def _det_gradient(dy: Value, y: Value, x: Value) -> Gradients:
    """The cofactors, which a singular matrix has too, though it has no inverse.

    Give x a last row and column, and let the inverse of that be [[X, p], [q, s]]. Then the adjugate of x is the larger
    determinant times sX - pq (Jacobi). That inverse exists unless x lacks two ranks, and then all cofactors are zero.
    """
    order, bordered = _order(x, "det"), _bordered(x)
    inverse = inv(bordered)
    inner, column = inverse[..., :order, :order], inverse[..., :order, order:]
    row, corner = inverse[..., order:, :order], inverse[..., order:, order:]
    adjugate = det(bordered)[..., None, None] * (corner * inner - column * row)
    vanishes = ~reductions.all(elementwise.isfinite(inverse), (-2, -1)) & elementwise.isfinite(y)
    return [dy[..., None, None] * where(vanishes[..., None, None], 0, adjugate.mT)]


def _bordered(x: Value) -> Value:
    """A nearly singular matrix gets irregular numbers of its own scale as a border, and any other the identity's."""
    fixed, order = stop_gradient(x), _order(x, "det")
    # No scaling of rows or columns changes this condition number of the determinant.
    condition = reductions.sum(abs(fixed * inv(fixed).mT), (-2, -1), keepdims=True)
    is_regular = condition < order / math.sqrt(np.finfo(x.dtype).eps)
    heights = _largest(abs(fixed), -1)
    widths = _largest(abs(fixed) / heights, -2)
    irregular = np.cos(np.arange(1, order + 1) ** 2.0)
    column, row = where(is_regular, 0, heights * irregular[:, None]), where(is_regular, 0, widths * irregular)
    return concatenate([concatenate([x, column], -1), concatenate([row, cast(is_regular, row.dtype)], -1)], -2)


def _largest(sizes: Value, axis: int) -> Value:
    largest = reductions.max(sizes, axis, keepdims=True)
    return where(largest == 0, 1, largest)


def _root(x: Value, degree: float) -> Value:
    return where(x == 0, 0, where(x == 0, 1, x) ** (1 / degree))
