"""Lookups along an axis move whole lines where the entries of a line share their index."""

import numpy as np

from veles_lite import grad, jit, ops
from veles_lite.ops.gathering import Lookup
from veles_lite.testing import assert_close

X = np.random.default_rng(0).standard_normal((3, 2, 5, 19)).astype(np.float32)
# Those out of range must not reach the table of a neighbour.
INDICES = np.int32([[0, -1, 4, 5], [-6, 2, 2, -5], [7, 1, -2, 3]])[:, None, :, None]


def both_ways(x, indices):
    taken = ops.take_along_axis(x, indices, 2)
    return taken, grad(lambda x: (ops.take_along_axis(x, indices, 2) * X[:, :, :4]).sum())(x)


def test_they_give_what_numpy_gives(kernel_device):
    compiled = jit(both_ways, device=kernel_device)
    for actual, expected in zip(compiled(X, INDICES), jit(both_ways, device="numpy")(X, INDICES), strict=True):
        assert_close(actual, expected)
    (program,) = compiled.programs
    nodes = (value.node for group in program.executable.groups for value in group.results)
    assert [node.op.along for node in nodes if isinstance(node.op, Lookup)] == [False, False]
