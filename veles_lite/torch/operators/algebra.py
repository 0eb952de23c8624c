"""Linear algebra, as far as `ops.linalg` has it."""

from __future__ import annotations

from veles_lite import ops
from veles_lite.ops.graph import Value
from veles_lite.torch.operators.requirements import require
from veles_lite.torch.operators.table import computes

computes("linalg_det det")(ops.linalg.det)
computes("linalg_slogdet slogdet")(lambda x: [*ops.linalg.slogdet(x)])
computes("linalg_cross")(lambda x, y, *, dim=-1: ops.linalg.cross(x, y, axis=dim))
computes("linalg_inv inverse")(lambda x: _checked(ops.linalg.inv(x), x, "inv: a matrix is singular"))


def _checked(y: Value, x: Value, complaint: str) -> Value:
    require(ops.all(ops.isfinite(y)) | ~ops.all(ops.isfinite(x)), complaint, shows_as_nan=True)
    return y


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


@computes("linalg_cholesky")
def _cholesky(x: Value, *, upper: bool = False) -> Value:
    """It reads the triangle that it gives."""
    lower = ops.linalg.cholesky(ops.conj(x).mT if upper else x)
    return _checked(ops.conj(lower).mT if upper else lower, x, "cholesky: a matrix isn't positive definite")


computes("cholesky")(lambda x, upper: _cholesky(x, upper=upper))


@computes("linalg_solve_triangular")
def _solve_triangular(a: Value, b: Value, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Value:
    a = ops.triu(a, int(unitriangular)) if upper else ops.tril(a, -int(unitriangular))
    a = a + ops.eye(a.shape[-1], dtype=a.dtype) if unitriangular else a
    return ops.linalg.solve(a, b) if left else ops.linalg.solve(a.mT, b.mT).mT


@computes("cholesky_solve")
def _cholesky_solve(b: Value, factor: Value, upper: bool) -> Value:
    lower = ops.conj(factor).mT if upper else factor
    return _solve_triangular(ops.conj(lower).mT, _solve_triangular(lower, b, upper=False), upper=True)


computes("cholesky_inverse")(lambda x, upper: _cholesky_solve(ops.eye(x.shape[-1], dtype=x.dtype), x, upper))
