"""Kernels whose last axes are short, or whose operands are transposed."""

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import jit, ops
from veles_lite.testing import assert_close

SLOW = "cpu-width8", "cpu-width4", "opencl-gpu", "cuda"
LABELS = ["cpu", *(pytest.param(label, marks=pytest.mark.slow) for label in SLOW)]
SHORT = {
    "colours": (lambda xp, x, mean: (x - mean) * mean[::-1], [(19, 23, 3), (3,)]),
    "unit vectors": (lambda xp, x: x / xp.sqrt(xp.sum(x * x, axis=1, keepdims=True)), [(301, 3)]),
    "distances": (lambda xp, a, b: xp.sum((a[:, None] - b[None]) ** 2, axis=2), [(21, 2), (53, 2)]),
    "differences": (lambda xp, a, b: a[:, None] - b[None], [(5, 3), (70, 3)]),
    "small products": (lambda xp, a, b: a @ xp.swapaxes(b, 1, 2), [(75, 3, 4), (75, 2, 4)]),
    "rotation": (lambda xp, points, matrix: points @ matrix, [(7, 45, 3), (3, 3)]),
    "interleaving": (lambda xp, planes: planes.T + xp.arange(3), [(3, 211)]),
    "small transposes": (lambda xp, x: xp.swapaxes(x, 1, 2) > 0, [(41, 5, 5)]),
    "part of each row": (lambda xp, x: x[:, 1:4], [(150, 6)]),
    "largest of few": (lambda xp, x: xp.argmax(x, axis=1), [(300, 4, 2)]),
    "means of colours": (lambda xp, x, mean: xp.mean(abs(x - mean), axis=(1, 2)), [(2, 37, 41, 3), (3,)]),
}
TRANSPOSED = {
    "matrix": (lambda xp, x: x.T, [(45, 150)]),
    "symmetric part": (lambda xp, x, row: (x + x.T) * row, [(70, 70), (70,)]),
    "reversed axes": (lambda xp, x: xp.transpose(x, (0, 3, 2, 1)), [(2, 19, 3, 9)]),
    "slice": (lambda xp, x, y: x[::-2, 3:].T - y.T, [(40, 36), (20, 33)]),
}


def launches_if_right(label, function, shapes, dtype):
    rng = np.random.default_rng(0)
    arrays = [(9 * rng.standard_normal(shape)).astype(dtype) for shape in shapes]
    compiled = jit(lambda *values: function(ops, *values), device=open_backend(label))
    assert_close(np.asarray(compiled(*arrays), float), np.asarray(function(np, *arrays), float))
    (program,) = compiled.programs
    return [launch for step in program.executable.programs([0]) for launch in step.launches]


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("name", SHORT)
def test_short_last_axes_take_generated_kernels(label, name):
    launches = launches_if_right(label, *SHORT[name], np.float32)
    assert all(launch.file.startswith("generated/") for launch in launches)


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("name", TRANSPOSED)
def test_transposed_operands_are_read_in_tiles(label, name):
    assert [launch.name for launch in launches_if_right(label, *TRANSPOSED[name], np.float32)] == ["tile_lines"]


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float64])
def test_other_types_move_alike(label, dtype):
    assert len(launches_if_right(label, *SHORT["colours"], dtype)) == 1
    assert len(launches_if_right(label, *TRANSPOSED["symmetric part"], dtype)) == 1
