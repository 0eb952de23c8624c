"""Sorts, searches and running sums under `jit`, from numpy to numpy."""

import numpy as np

from benchmarks.races import peers
from benchmarks.races.functions import Function, shapes_of
from benchmarks.races.race import Draw, Lineup, Peer, race
from veles_lite import jit, ops

SHAPES = {"small": (1, 4000), "large": (1, 1_000_000), "rows": (1000, 1000), "short-rows": (50_000, 12)}


def _values(draw: Draw, shape: str) -> np.ndarray:
    rows, length = SHAPES[shape]
    return draw.floats(draw.near(rows), draw.near(length))


def _lineup(*arrays: np.ndarray, ours: Function, numpy: Function, torch: Function, jax: Function) -> Lineup:
    compiled = jit(ours, device="cpu")
    rivals = [Peer("numpy", "numpy", lambda: [lambda: numpy(*arrays)])]
    rivals += [peers.pytorch(torch, *arrays), peers.jax(jax, *arrays)]
    return Lineup(shapes_of(arrays), lambda: np.asarray(compiled(*arrays)), rivals)


@race(shape=SHAPES)
def sort(draw: Draw, shape: str) -> Lineup:
    return _lineup(
        _values(draw, shape),
        ours=ops.sort,
        numpy=np.sort,
        torch=lambda _, x: x.sort().values,
        jax=lambda jax, x: jax.numpy.sort(x),
    )


@race(shape=SHAPES)
def argsort(draw: Draw, shape: str) -> Lineup:
    """No two values are equal, so the peers may take their faster, unstable sorts."""
    x = _values(draw, shape)
    return _lineup(
        x.argsort().astype(np.float32),
        ours=ops.argsort,
        numpy=np.argsort,
        torch=lambda _, x: x.argsort(),
        jax=lambda jax, x: jax.numpy.argsort(x, stable=False),
    )


@race(batch=["one", "many"])
def top_k(draw: Draw, batch: str) -> Lineup:
    k = draw.near(50)
    return _lineup(
        draw.floats(1 if batch == "one" else draw.near(32), draw.near(50_000)),
        ours=lambda x: ops.top_k(x, k)[0],
        numpy=lambda x: np.sort(np.partition(x, -k)[:, -k:])[:, ::-1],
        torch=lambda _, x: x.topk(k).values,
        jax=lambda jax, x: jax.lax.top_k(x, k)[0],
    )


@race(size=["small", "large"])
def searchsorted(draw: Draw, size: str) -> Lineup:
    count = 1000 if size == "small" else 200_000
    return _lineup(
        np.sort(draw.floats(draw.near(count))),
        draw.floats(draw.near(count)),
        ours=ops.searchsorted,
        numpy=np.searchsorted,
        torch=lambda torch, table, x: torch.searchsorted(table, x),
        jax=lambda jax, table, x: jax.numpy.searchsorted(table, x),
    )


@race(shape=[*SHAPES, "columns"])
def cumulative_sum(draw: Draw, shape: str) -> Lineup:
    x, axis = (_values(draw, "rows"), 0) if shape == "columns" else (_values(draw, shape), 1)
    return _lineup(
        x,
        ours=lambda x: ops.cumulative_sum(x, axis),
        numpy=lambda x: np.cumsum(x, axis),
        torch=lambda _, x: x.cumsum(axis),
        jax=lambda jax, x: jax.numpy.cumsum(x, axis),
    )
