"""Dynamic shared memory, and the instructions of cuda/mma.cuh that fill it and read it."""

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import Array, Launch
from veles_lite.kernels.launch import Grid
from veles_lite.kernels.program import Program

pytestmark = pytest.mark.slow

SOURCE = """
#include "mma.cl"
KERNEL matrices(IN(int) rows, OUT(int) words) {
  DYNAMIC_LOCAL_BYTES(memory);
  char* row = memory + LOCAL_BYTES - 512 + 16 * LOCAL_ID;
  copy_async(row, rows + 4 * LOCAL_ID, LOCAL_ID != 5);
  commit_copies();
  wait_for_copies<0>();
  BARRIER();
  uint own[8];
  load_matrices(own, row);
  load_matrices_transposed(own + 4, row);
  UNROLLED(i, 8) words[32 * i + LOCAL_ID] = own[i];
}
"""


def test_matrices_pass_through_more_than_48_kb(tmp_path):
    device, entries = open_backend("cuda"), np.arange(1, 257, dtype=np.int16).reshape(4, 8, 8)
    (file := tmp_path / "matrices.cl").write_text(SOURCE)
    rows, words = Array(entries.view(np.int32).copy()), Array.zeros([2, 4, 8, 4], np.int32)
    launch = Launch(
        file, grid=Grid(1, 32), reads=[rows], writes=[words], constants={"PACK": 2}, dynamic_local_bytes=64 * 1024
    )
    Program(device, lambda _: [launch]).run()
    entries[0, 5] = 0
    np.testing.assert_array_equal(words.read().view(np.int16), [entries, entries.swapaxes(1, 2)])
