"""Functions of `ops` under `jit`, from numpy to numpy. Most are written once, for any library's `xp`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.races import peers
from benchmarks.races.functions import SIZES, function_lineup, sized
from benchmarks.races.race import Draw, Lineup, Way, peer, race, require
from veles_lite.units import load_model


@peer("numba", "numba")
def numba(name: str, size: str, *arrays: np.ndarray) -> Iterator[Way]:
    from benchmarks.races import numba_loops

    # On small inputs, sharing the work takes longer than the work.
    compiled = numba_loops.compiled(name, parallel=size == "large")
    yield Way(partial(compiled, *arrays), "parallel" if size == "large" else "")


def _matrix(draw: Draw, size: str) -> np.ndarray:
    return draw.floats(sized(draw, size, 50, 2000), sized(draw, size, 50, 1000))


@race(size=SIZES)
def scale_and_shift(draw: Draw, size: str) -> Lineup:
    a = _matrix(draw, size)
    return function_lineup(draw, lambda xp, a: 2 * a + 1, a, more=[numba("scale_and_shift", size, a)])


@race(size=SIZES)
def long_chain(draw: Draw, size: str) -> Lineup:
    def chain(xp: Any, a: Any) -> Any:
        gelu = 0.5 * a * (1 + xp.tanh(0.8 * (a + 0.045 * a * a * a)))
        return xp.where(a > 0, gelu, xp.exp(-a * a)) + xp.sqrt(xp.abs(a) + 1)

    return function_lineup(draw, chain, _matrix(draw, size))


@race(size=SIZES)
def transpose(draw: Draw, size: str) -> Lineup:
    return function_lineup(draw, lambda xp, a: xp.swapaxes(a, 0, 1), _matrix(draw, size))


@race(size=SIZES)
def stencil(draw: Draw, size: str) -> Lineup:
    def laplacian(xp: Any, u: Any) -> Any:
        return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]

    u = _matrix(draw, size)
    return function_lineup(draw, laplacian, u, more=[numba("laplacian", size, u)])


@race(along=["rows", "columns"], size=SIZES)
def sums(draw: Draw, along: str, size: str) -> Lineup:
    return function_lineup(draw, lambda xp, a: xp.sum(a, axis=1 if along == "rows" else 0), _matrix(draw, size))


@race(size=SIZES)
def argmax(draw: Draw, size: str) -> Lineup:
    return function_lineup(draw, lambda xp, a: xp.argmax(a, axis=1), _matrix(draw, size))


@race(size=SIZES)
def softmax(draw: Draw, size: str) -> Lineup:
    own = {"numpy": None, "jax": lambda jax, a: jax.nn.softmax(a)}
    return function_lineup(draw, lambda xp, a: xp.softmax(a, axis=1), _matrix(draw, size), **own)


@race(size=SIZES)
def matmul(draw: Draw, size: str) -> Lineup:
    rows, inner, columns = (sized(draw, size, 50, 1000) for _ in range(3))
    return function_lineup(draw, lambda xp, a, b: a @ b, draw.floats(rows, inner), draw.floats(inner, columns))


@race(size=SIZES)
def many_products(draw: Draw, size: str) -> Lineup:
    a, b = draw.floats(2, sized(draw, size, 200, 100_000), 3, 3)
    return function_lineup(draw, lambda xp, a, b: a @ b, a, b, more=[numba("products", size, a, b)])


@race(size=SIZES)
def distances(draw: Draw, size: str) -> Lineup:
    def pairwise(xp: Any, points: Any) -> Any:
        return xp.sqrt(xp.sum((points[:, None] - points[None]) ** 2, axis=2))

    points = draw.floats(sized(draw, size, 50, 1000), 3)
    return function_lineup(draw, pairwise, points, more=[numba("distances", size, points)], numpy=None)


@race(size=SIZES)
def colours(draw: Draw, size: str) -> Lineup:
    image, (mean, scale) = draw.floats(sized(draw, size, 32, 700), sized(draw, size, 32, 900), 3), draw.floats(2, 3)
    return function_lineup(draw, lambda xp, image, mean, scale: (image - mean) * scale, image, mean, scale)


@race(size=SIZES)
def bincount(draw: Draw, size: str) -> Lineup:
    length = sized(draw, size, 50, 5000)
    return function_lineup(
        draw,
        lambda xp, x: xp.bincount(x, length=length),
        draw.integers(length, sized(draw, size, 3000, 10**6)),
        numpy=lambda np, x: np.bincount(x, minlength=length),
        torch=lambda torch, x: torch.bincount(x, minlength=length),
    )


@race(size=SIZES)
def gather(draw: Draw, size: str) -> Lineup:
    table = draw.floats(sized(draw, size, 100, 50_000), draw.near(64))
    rows = draw.integers(len(table), sized(draw, size, 100, 50_000))
    own = {"torch": lambda torch, table, rows: table.index_select(0, rows)}
    return function_lineup(draw, lambda xp, table, rows: xp.take(table, rows, axis=0), table, rows, **own)


@race(of=["rows", "numbers"], size=SIZES)
def scatter_add(draw: Draw, of: str, size: str) -> Lineup:
    width = draw.near(32) if of == "rows" else 1
    table, count = draw.floats(sized(draw, size, 50, 5000), width), sized(draw, size, 3000, 10**6) // width
    arrays = table, draw.integers(len(table), count), draw.floats(count, width)
    return function_lineup(
        draw,
        lambda xp, table, rows, values: xp.scatter_add(table, rows[:, None], values, axis=0),
        *arrays,
        more=[numba("scatter_add", "small", *arrays)],  # threads would collide
        numpy=None,
        torch=lambda torch, table, rows, values: table.index_add(0, rows, values),
        jax=lambda jax, table, rows, values: table.at[rows].add(values),
    )


@race(size=SIZES)
def attention(draw: Draw, size: str) -> Lineup:
    def in_jax(jax: Any, *parts: Any) -> Any:
        return jax.nn.dot_product_attention(*(part.swapaxes(1, 2) for part in parts)).swapaxes(1, 2)

    def in_torch(torch: Any, *parts: Any) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(*parts)

    q, k, v = draw.floats(3, 1, 4, sized(draw, size, 32, 1024), draw.near(64, 8))
    return function_lineup(
        draw, lambda xp, *parts: xp.attention(*parts), q, k, v, numpy=None, torch=in_torch, jax=in_jax
    )


@race(size=SIZES)
def onnx_top_k(draw: Draw, size: str) -> Lineup:
    require("onnx")
    import onnx.parser

    x, k = draw.floats(sized(draw, size, 4, 8), sized(draw, size, 100, 1000)), sized(draw, size, 5, 50)
    graph = f"""<ir_version: 9, opset_import: ["": 17]>
        top (float{list(x.shape)} x) => (float[{len(x)}, {k}] values, int64[{len(x)}, {k}] places)
        <int64[1] k = {{{k}}}> {{ values, places = TopK (x, k) }}"""
    onnx.save(onnx.parser.parse_model(graph), file := Path("top.onnx"))
    model, feed = load_model(file, "cpu"), {"x": x}
    return Lineup(f"{k} of {len(x)}×{x.shape[1]}", lambda: model.run(feed)["values"], peers.runtimes(file, feed))
