"""What the loops are held to: the same steps, taken by Python."""

import numpy as np

from veles_lite import jit, ops
from veles_lite.devices.device import NumpyDevice
from veles_lite.testing import assert_close
from veles_lite.trees import leaves_of, map_leaves


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) / 2


def unrolled_scan(step, carry, xs=None, *, length=None, axis=0, reverse=False, recompute=None):
    length = length or leaves_of(xs)[0].shape[axis]
    ys = [None] * length
    for turn in range(length)[:: -1 if reverse else 1]:
        entry = None if xs is None else map_leaves(lambda x, turn=turn: ops.moveaxis(x, axis, 0)[turn], xs)
        carry, ys[turn] = step(carry, entry)
    columns = iter(zip(*map(leaves_of, ys), strict=True))

    def stacked(leaf):
        column = next(columns)
        return None if leaf is None else ops.stack(column, min(axis, leaf.ndim))

    return carry, map_leaves(stacked, ys[0])


def assert_same_trees(actual, expected):
    for ours, theirs in zip(leaves_of(actual), leaves_of(expected), strict=True):
        if ours is not None or theirs is not None:
            assert_close(np.asarray(ours), np.asarray(theirs))


def assert_as_unrolled(device, make, *arguments):
    """`make` takes a scan, and gives the function. A second call must not see what the first has left."""
    ours = jit(make(ops.scan), device=device)
    ours(*map_leaves(lambda x: x[::-1] if isinstance(x, np.ndarray) else x, arguments))
    assert_same_trees(ours(*arguments), jit(make(unrolled_scan), device=NumpyDevice(np.float64))(*arguments))
    return ours
