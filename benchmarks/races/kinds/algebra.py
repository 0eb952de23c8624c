"""Fourier transforms, linear systems, einsum and a convolution of volumes, from numpy to numpy."""

from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.races.functions import SIZES, function_lineup, sized
from benchmarks.races.race import Draw, Lineup, Peer, race


def _scipy(module: str, name: str, *arrays: np.ndarray, **settings: Any) -> Peer:
    return Peer(
        "scipy", "scipy", lambda: [partial(getattr(import_module(f"scipy.{module}"), name), *arrays, **settings)]
    )


def _transform(draw: Draw, name: str, x: np.ndarray) -> Lineup:
    workers = -1 if x.size > 2**15 else 1
    return function_lineup(
        draw, lambda xp, x: getattr(xp.fft, name)(x), x, more=[_scipy("fft", name, x, workers=workers)]
    )


def _complex(draw: Draw, *shape: int) -> np.ndarray:
    return draw.floats(*shape, 2).view(np.complex64)[..., 0]


@race(size=SIZES)
def fft_of_rows(draw: Draw, size: str) -> Lineup:
    return _transform(draw, "fft", _complex(draw, sized(draw, size, 32, 2000), 128 if size == "small" else 1024))


@race(size=SIZES)
def fft_of_a_signal(draw: Draw, size: str) -> Lineup:
    return _transform(draw, "fft", _complex(draw, 2**12 if size == "small" else 2**20))


@race(size=SIZES)
def fft_of_any_length(draw: Draw, size: str) -> Lineup:
    return _transform(draw, "fft", _complex(draw, sized(draw, size, 1000, 100_000)))


@race(size=SIZES)
def rfft_of_an_image(draw: Draw, size: str) -> Lineup:
    return _transform(draw, "rfft2", draw.floats(*((48, 64) if size == "small" else (1080, 1920))))


def _regular(draw: Draw, *shape: int) -> np.ndarray:
    return draw.floats(*shape) / np.float32(4 * shape[-1] ** 0.5) + np.eye(shape[-1], dtype=np.float32)[::-1]


@race(size=SIZES)
def solve(draw: Draw, size: str) -> Lineup:
    order = sized(draw, size, 50, 1000)
    a, b = _regular(draw, order, order), draw.floats(order)
    scipy = _scipy("linalg", "solve", a, b, check_finite=False, assume_a="gen")
    return function_lineup(draw, lambda xp, a, b: xp.linalg.solve(a, b), a, b, more=[scipy])


@race(size=SIZES)
def many_solves(draw: Draw, size: str) -> Lineup:
    count = sized(draw, size, 100, 50_000)
    return function_lineup(
        draw, lambda xp, a, b: xp.linalg.solve(a, b), _regular(draw, count, 4, 4), draw.floats(count, 4, 1)
    )


@race(size=SIZES)
def cholesky(draw: Draw, size: str) -> Lineup:
    order = sized(draw, size, 50, 1000)
    a = (root := _regular(draw, order, order)) @ root.T
    scipy = _scipy("linalg", "cholesky", a, lower=True, check_finite=False)
    return function_lineup(draw, lambda xp, a: xp.linalg.cholesky(a), a, more=[scipy])


@race(size=SIZES)
def einsum(draw: Draw, size: str) -> Lineup:
    """A step along a matrix product state."""
    equation, bond = "ab,asc,bsd->cd", sized(draw, size, 24, 400)
    arrays = draw.floats(bond, bond), *draw.floats(2, bond, 4, bond)
    in_numpy = partial(np.einsum, equation, optimize=np.einsum_path(equation, *arrays, optimize="optimal")[0])
    return function_lineup(draw, lambda xp, *x: xp.einsum(equation, *x), *arrays, numpy=lambda _, *x: in_numpy(*x))


@race(size=SIZES)
def conv_of_volumes(draw: Draw, size: str) -> Lineup:
    def in_torch(torch: Any, x: Any, weights: Any) -> Any:
        return torch.nn.functional.conv3d(x.movedim(-1, 1), weights.permute(4, 3, 0, 1, 2), padding=1).movedim(1, -1)

    def in_jax(jax: Any, x: Any, weights: Any) -> Any:
        return jax.lax.conv_general_dilated(
            x, weights, (1, 1, 1), "SAME", dimension_numbers=("NDHWC", "DHWIO", "NDHWC")
        )

    side, channels = sized(draw, size, 10, 32), 8 if size == "small" else 32
    arrays = draw.floats(2, side, side, side, channels), draw.floats(3, 3, 3, channels, 2 * channels)
    return function_lineup(
        draw, lambda xp, x, w: xp.conv(x, w, padding=1), *arrays, numpy=None, torch=in_torch, jax=in_jax
    )
