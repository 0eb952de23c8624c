"""What the races of `jit` functions share. Each goes from numpy to numpy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.races import peers
from benchmarks.races.race import Draw, Lineup, Peer
from veles_lite import jit, ops

SIZES = "small", "large"
Function = Callable[..., Any]


def function_lineup(
    draw: Draw, function: Function, *arrays: np.ndarray, more: Sequence[Peer] = (), **own: Function | None
) -> Lineup:
    """`function` takes a library's namespace and the arrays. `own` has others for `numpy`, `torch` or `jax`."""
    compiled = jit(lambda *values: function(ops, *values), device="cpu")
    in_numpy, in_torch = own.get("numpy", function), own.get("torch", function)
    in_jax = own.get("jax", lambda jax, *values: function(jax.numpy, *values))
    rivals = [*more, peers.jax(in_jax, *arrays), peers.pytorch(in_torch, *arrays, compiled=draw.options.torch_compile)]
    if in_numpy:
        rivals.append(Peer("numpy", "numpy", lambda: [lambda: np.ascontiguousarray(in_numpy(np, *arrays))]))
    return Lineup(shapes_of(arrays), lambda: np.asarray(compiled(*arrays)), rivals)


def sized(draw: Draw, size: str, small: int, large: int) -> int:
    """A number near the one for this size."""
    return draw.near(small if size == "small" else large)


def shapes_of(arrays: Sequence[np.ndarray]) -> str:
    return ", ".join("×".join(map(str, array.shape)) for array in arrays)
