"""Products and functions in float64, from numpy to numpy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.races import peers
from benchmarks.races.race import Draw, Lineup, Peer, race
from veles_lite import jit, ops

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "exp": lambda xp, x: xp.exp(x),
    "log": lambda xp, x: xp.log(x),
    "sin": lambda xp, x: xp.sin(x),
    "power": lambda xp, x: x**x,
}


def _lineup(function: Callable[..., Any], *arrays: np.ndarray) -> Lineup:
    compiled = jit(lambda *values: function(ops, *values), device="cpu")
    rivals = [Peer("numpy", "numpy", lambda: [lambda: function(np, *arrays)]), peers.pytorch(function, *arrays)]
    job = ", ".join("×".join(map(str, array.shape)) for array in arrays)
    return Lineup(job, lambda: np.asarray(compiled(*arrays)), rivals, tolerance=1e-12)


@race(size=["small", "large"])
def product(draw: Draw, size: str) -> Lineup:
    rows, k_size, columns = (draw.near(128 if size == "small" else 1000) for _ in range(3))
    left, right = draw.random.standard_normal((rows, k_size)), draw.random.standard_normal((k_size, columns))
    return _lineup(lambda xp, a, b: a @ b, left, right)


@race(name=[*_FUNCTIONS])
def function(draw: Draw, name: str) -> Lineup:
    return _lineup(_FUNCTIONS[name], draw.random.uniform(0.1, 9, draw.near(1_000_000)))
