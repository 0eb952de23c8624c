"""Linear algebra, as far as `ops.linalg` has it."""

from __future__ import annotations

import math

from veles_lite import ops
from veles_lite.ops.graph import Value
from veles_lite.torch.operators.requirements import require
from veles_lite.torch.operators.table import computes

computes("linalg_det det")(ops.linalg.det)
computes("linalg_slogdet slogdet")(lambda x: [*ops.linalg.slogdet(x)])
computes("linalg_cross")(lambda x, y, *, dim=-1: ops.linalg.cross(x, y, axis=dim))


def _checked(y: Value, x: Value, complaint: str) -> Value:
    require(ops.all(ops.isfinite(y)) | ~ops.all(ops.isfinite(x)), complaint, shows_as_nan=True)
    return y


@computes("linalg_inv inverse")
def _inverse(x: Value) -> Value:
    return _checked(ops.linalg.inv(x), x, "inv: a matrix is singular")


@computes("linalg_tensorinv")
def _tensor_inverse(x: Value, axes: int) -> Value:
    return ops.reshape(_inverse(ops.reshape(x, (math.prod(x.shape[:axes]), -1))), (*x.shape[axes:], *x.shape[:axes]))


@computes("logdet")
def _logdet(x: Value) -> Value:
    sign, size = ops.linalg.slogdet(x)
    return size + ops.log(sign)


@computes("linalg_matrix_power matrix_power")
def _matrix_power(x: Value, n: int) -> Value:
    y = ops.linalg.matrix_power(x, n)
    return _checked(y, x, "matrix_power: a matrix is singular") if n < 0 else y


@computes("linalg_solve")
def _solve(a: Value, b: Value, *, left: bool = True) -> Value:
    if b.ndim > 1 and b.shape == a.shape[:-1]:  # a vector for each matrix
        return _solve(a, b[..., None])[..., 0]
    y = ops.linalg.solve(a, b) if left else ops.linalg.solve(a.mT, b.mT).mT
    return _checked(y, ops.sum(a) + ops.sum(b), "solve: a matrix is singular")


@computes("linalg_tensorsolve")
def _tensor_solve(a: Value, b: Value, last_axes: list[int] | None) -> Value:
    a = ops.moveaxis(a, last_axes, range(-len(last_axes), 0)) if last_axes else a
    return ops.reshape(_solve(ops.reshape(a, (b.size, -1)), ops.reshape(b, -1)), a.shape[b.ndim :])


@computes("linalg_cholesky_ex")
def _cholesky_with_failures(x: Value, *, upper: bool = False) -> list[Value]:
    """With 0 for each matrix that is positive definite, and otherwise the order of its first minor that isn't."""
    factor = _factor(x, upper)
    fails = ~(ops.real(ops.linalg.diagonal(factor)) > 0)
    return [factor, ops.where(ops.any(fails, -1), ops.argmax(fails, -1) + 1, 0) if x.size else ops.zeros(x.shape[:-2])]


@computes("linalg_cholesky")
def _cholesky(x: Value, *, upper: bool = False) -> Value:
    return _checked(_factor(x, upper), x, "cholesky: a matrix isn't positive definite")


def _factor(x: Value, upper: bool) -> Value:
    """It reads the triangle that it gives."""
    return ops.linalg.cholesky(ops.conj(x).mT if upper else x, upper=upper)


computes("cholesky")(lambda x, upper: _cholesky(x, upper=upper))


@computes("linalg_solve_triangular")
def _solve_triangular(a: Value, b: Value, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Value:
    a = ops.triu(a, int(unitriangular)) if upper else ops.tril(a, -int(unitriangular))
    a = a + ops.eye(a.shape[-1], dtype=a.dtype) if unitriangular else a
    return ops.linalg.solve(a, b) if left else ops.linalg.solve(a.mT, b.mT).mT


@computes("triangular_solve")
def _triangular_solve(b: Value, a: Value, upper: bool, transpose: bool, unitriangular: bool) -> list[Value]:
    y = _solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular)
    return [y, ops.broadcast_to(a, (*y.shape[:-2], *a.shape[-2:]))]


@computes("cholesky_solve")
def _cholesky_solve(b: Value, factor: Value, upper: bool) -> Value:
    """It reads one triangle. Yet PyTorch's gradient is that of the whole factor."""
    lower = ops.conj(factor).mT if upper else factor
    lower = lower - ops.stop_gradient(ops.triu(lower, 1))
    return ops.linalg.solve(ops.conj(lower).mT, ops.linalg.solve(lower, b))


computes("cholesky_inverse")(lambda x, upper: _cholesky_solve(ops.eye(x.shape[-1], dtype=x.dtype), x, upper))
