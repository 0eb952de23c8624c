"""A CPU's tuned kernels for `argmax` and for the head of a sort give exactly numpy's places."""

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import jit, ops, vmap

LABELS = ["cpu", *(pytest.param(own, marks=pytest.mark.slow) for own in ("cpu-width8", "cpu-width4", "opencl-width8"))]


def run(label, function, x):
    compiled = jit(function, device=open_backend(label))
    results = [np.asarray(result) for result in compiled(x)]
    (program,) = compiled.programs
    return results, {launch.name for step in program.executable.programs([0]) for launch in step.launches}


def awkward_rows(length, dtype):
    """Random, full of ties, rising, falling, constant, and with the type's ends."""
    random, dtype = np.random.default_rng(length), np.dtype(dtype)
    rows = [random.permutation(length), random.integers(0, 3, length), np.arange(length), -np.arange(length)]
    # Only every 32nd is large, so most groups have none of those.
    rows += [np.zeros(length), np.where(np.arange(length) % 32, 0, np.arange(length))]
    rows = np.stack(rows).astype(np.int64).astype(dtype)
    ends = [-np.inf, np.inf, np.nan, -0.0] if dtype.kind == "f" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    some, last, only = np.repeat(rows[np.newaxis, :1], len(ends), 1).repeat(3, 0)
    for row, end in enumerate(ends):
        some[row, random.integers(length, size=5)] = last[row, -1] = only[row] = end
    return np.concatenate([rows, some, last, only, -rows[1:2]])


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(
    ("length", "dtype"), [(16, "float32"), (203, "float64"), (77, "uint32"), (40, "int64"), (2**16 + 3, "float32")]
)
def test_the_first_extreme(label, length, dtype):
    x = awkward_rows(length, dtype)
    (largest, smallest), kernels = run(label, lambda x: (x.argmax(1), vmap(ops.argmin)(x)), x)
    assert np.array_equal(largest, x.argmax(1)) and np.array_equal(smallest, x.argmin(1))
    assert "first_extreme" in kernels and "reduce_lines" not in kernels


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(
    ("length", "count", "dtype"), [(97, 1, "float32"), (1500, 85, "float32"), (3001, 20, "uint32"), (999, 9, "int32")]
)
def test_the_head_of_a_sort(label, length, count, dtype):
    def heads(x):
        return ops.argsort(x)[:, :count], ops.argsort(x, descending=True)[:, :count]

    x = awkward_rows(length, dtype)
    results, kernels = run(label, heads, x)
    assert all(map(np.array_equal, results, run("numpy", heads, x)[0])) and kernels == {"select_first"}


def test_what_only_looks_like_them_is_left_alone(cpu):
    def others(x):
        places, top = ops.arange(100), ops.max(x, 1, keepdims=True)
        wins, order = (x == top) | (x != x), ops.argsort(x)
        return [
            ops.min(ops.where(wins, places, 50), 1),
            ops.min(ops.where(wins, places[::-1], 99), 1),
            ops.min(ops.where(wins, places[:, None], 99), 1),
            ops.min(ops.where((x == top.T) | (x != x), places, 99), 1),
            order[:, 1:3],
            ops.argsort(-x)[1:, :2],
        ]

    x = np.random.default_rng(0).integers(0, 90, (100, 100)).astype(np.float32)
    results, kernels = run("cpu", others, x)
    assert all(map(np.array_equal, results, run("numpy", others, x)[0]))
    assert kernels.isdisjoint({"first_extreme", "select_first"})
