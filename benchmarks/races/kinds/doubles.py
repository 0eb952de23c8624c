"""Products and functions in float64, from numpy to numpy."""

import numpy as np

from benchmarks.races import peers
from benchmarks.races.functions import Function, shapes_of
from benchmarks.races.race import Draw, Lineup, Peer, race
from veles_lite import jit, ops

_FUNCTIONS: dict[str, Function] = {
    "exp": lambda xp, x: xp.exp(x),
    "log": lambda xp, x: xp.log(x),
    "sin": lambda xp, x: xp.sin(x),
    "hypot": lambda xp, x: xp.hypot(x, x - 1),
    "power": lambda xp, x: x**x,
}


def _lineup(function: Function, *arrays: np.ndarray) -> Lineup:
    compiled = jit(lambda *values: function(ops, *values), device="cpu")
    rivals = [Peer("numpy", "numpy", lambda: [lambda: function(np, *arrays)]), peers.pytorch(function, *arrays)]
    return Lineup(shapes_of(arrays), lambda: np.asarray(compiled(*arrays)), rivals, tolerance=1e-12)


@race(size=["small", "large"])
def product(draw: Draw, size: str) -> Lineup:
    rows, k_size, columns = (draw.near(128 if size == "small" else 1000) for _ in range(3))
    left, right = draw.random.standard_normal((rows, k_size)), draw.random.standard_normal((k_size, columns))
    return _lineup(lambda xp, a, b: a @ b, left, right)


@race(of=["matrix", "transpose"])
def product_with_a_vector(draw: Draw, of: str) -> Lineup:
    matrix = draw.random.standard_normal((draw.near(1200), draw.near(1200)))
    if of == "matrix":
        return _lineup(lambda xp, a, x: a @ x, matrix, draw.random.standard_normal(matrix.shape[1]))
    return _lineup(lambda xp, a, x: a.T @ x, matrix, draw.random.standard_normal(len(matrix)))


@race(name=[*_FUNCTIONS])
def function(draw: Draw, name: str) -> Lineup:
    return _lineup(_FUNCTIONS[name], draw.random.uniform(0.1, 9, draw.near(1_000_000)))
