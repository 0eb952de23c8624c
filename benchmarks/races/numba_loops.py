"""The kernels' races as plain loops, for numba."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import prange


def compiled(name: str, parallel: bool) -> Callable[..., Any]:
    return numba.njit(globals()[name], parallel=parallel, fastmath=True)


def scale_and_shift(a: np.ndarray) -> np.ndarray:
    return np.float32(2) * a + np.float32(1)


def laplacian(u: np.ndarray) -> np.ndarray:
    result = np.empty((u.shape[0] - 2, u.shape[1] - 2), np.float32)
    for i in prange(result.shape[0]):
        for j in range(result.shape[1]):
            around = u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2]
            result[i, j] = around - np.float32(4) * u[i + 1, j + 1]
    return result


def products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    result = np.empty_like(a)
    for n in prange(len(a)):
        for i in range(3):
            for j in range(3):
                result[n, i, j] = a[n, i, 0] * b[n, 0, j] + a[n, i, 1] * b[n, 1, j] + a[n, i, 2] * b[n, 2, j]
    return result


def distances(points: np.ndarray) -> np.ndarray:
    result, axes = np.empty((len(points), len(points)), np.float32), points.T.copy()
    x, y, z = axes[0], axes[1], axes[2]
    for i in prange(len(points)):
        for j in range(len(points)):
            result[i, j] = np.sqrt((x[i] - x[j]) ** 2 + (y[i] - y[j]) ** 2 + (z[i] - z[j]) ** 2)
    return result


def scatter_add(table: np.ndarray, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    result = table.copy()
    for n in range(len(rows)):
        for column in range(values.shape[1]):
            result[rows[n], column] += values[n, column]
    return result
