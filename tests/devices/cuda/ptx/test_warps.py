"""Shuffles, divergence, asynchronous copies and tensor cores."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import cuda_stand_in
from tests.devices.cuda.ptx import run

pytestmark = pytest.mark.slow

SOURCE = (Path(cuda_stand_in.__file__).parent / "kernels" / "warps.cu").read_text()
LANES = np.arange(32)


def test_shuffles_and_votes():
    indexed, up, down, butterfly, *votes = run(SOURCE, "shuffles", np.zeros((7, 32), np.int32))
    assert_array_equal(indexed, LANES // 8 * 8 + 3)
    assert_array_equal(up, np.where(LANES % 16 >= 3, LANES - 3, LANES))
    assert_array_equal(down, np.where(LANES % 8 < 5, LANES + 3, LANES))
    assert_array_equal(butterfly, LANES ^ 5)
    assert [{*vote} for vote in votes] == [{0x02020202}, {1}, {0}]


def test_lanes_part_in_calls_and_loops_and_meet_again():
    def steps_to_one(n):
        return 0 if n == 1 else 1 + steps_to_one(3 * n + 1 if n % 2 else n // 2)

    expected = [steps_to_one(lane + 1) if lane % 3 else -steps_to_one(lane + 2) for lane in range(32)]
    assert run(SOURCE, "divergence", np.zeros(32, np.int32)).tolist() == expected[::-1]


def test_a_partial_copy_ends_in_zeros():
    x = np.random.default_rng(0).integers(1, 256, (32, 16), np.uint8)
    expected = np.where(np.arange(16) < LANES[:, None] % 17, x, 0)
    assert_array_equal(run(SOURCE, "partial_copies", x, np.ones_like(x), shared=512), expected)


@pytest.mark.parametrize(("kind", "depth"), [("tf32", 8), ("bf16", 16)])
def test_a_product_on_tensor_cores(kind, depth):
    rng = np.random.default_rng(0)
    left, right, sums = (rng.integers(-99, 99, shape).astype("f") for shape in [(16, depth), (8, depth), (16, 8)])
    if kind == "bf16":
        operands = [(x.view(np.uint32) >> 16).astype(np.uint16) for x in (left, right)]
    else:
        operands = [x.view(np.uint32) | 0x1FFF for x in (left, right)]  # these bits don't count
    assert_array_equal(run(SOURCE, f"product_{kind}", *operands, sums), left @ right.T + sums)


def test_transposing_moves_of_matrices():
    x = np.arange(64, dtype=np.uint16).reshape(8, 8)
    assert_array_equal(run(SOURCE, "transposes", x, np.zeros((3, 8, 8), np.uint16)), [x.T] * 3)
