"""The stand-in driver must run correct CUDA correctly, and catch each fault that it promises to."""

import functools
import math
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import cuda_stand_in
from tests.cuda_stand_in import build_pycuda

pytestmark = pytest.mark.slow

KERNELS = Path(cuda_stand_in.__file__).parent / "kernels"


@functools.cache
def image_of(file):
    return cuda_stand_in.compile_ptx(f'#line 1 "{file}"\n' + (KERNELS / file).read_text())


class Gpu:
    """Short forms of the calls that these tests repeat, all on one stream."""

    def __init__(self, cuda):
        self.cuda = cuda
        self.stream = cuda.Stream()

    def kernel(self, name, signature, file="clean.cu"):
        return self.cuda.module_from_buffer(image_of(file)).get_function(name).prepare(signature)

    def launch(self, kernel, *arguments, grid=(1, 1), block=(32, 1, 1)):
        kernel.prepared_async_call(grid, block, self.stream, *arguments)

    def zeros(self, count):
        return self.cuda.to_device(np.zeros(count, np.float32))

    def read(self, buffer, shape, dtype=np.float32):
        return self.cuda.from_device(buffer, shape, dtype)


@pytest.fixture(scope="module")
def cuda():
    if reason := cuda_stand_in.missing():
        (pytest.fail if "CI" in os.environ else pytest.skip)(reason)
    cuda_stand_in.load()
    import pycuda.driver

    pycuda.driver.init()
    return pycuda.driver


@pytest.fixture(scope="module")
def context(cuda):
    """The product's, which lasts. pycuda would leave one that it drops current."""
    from veles_lite.devices.cuda.drivers import _pycuda_context

    return _pycuda_context(0)


@pytest.fixture
def gpu(cuda, context):
    context.push()
    try:
        yield Gpu(cuda)
    finally:
        cuda_stand_in.clear_fault()
        context.pop()


# Correct kernels


def test_describes_the_device(cuda):
    device = cuda.Device(0)
    assert "stand-in" in device.name()
    assert (cuda.Device.count(), device.compute_capability(), device.total_memory()) == (1, (9, 0), 4 << 30)
    assert (device.multiprocessor_count, device.max_shared_memory_per_block) == (132, 48 << 10)
    assert (device.warp_size, device.max_threads_per_block, device.max_grid_dim_y) == (32, 1024, 65535)


def test_describes_a_kernel(gpu):
    matmul, increment = gpu.kernel("matmul", "PPPiii"), gpu.kernel("increment", "Pi")
    assert (matmul.max_threads_per_block, matmul.shared_size_bytes) == (256, 4 * 16 * (16 + 17))
    assert (increment.max_threads_per_block, increment.shared_size_bytes) == (1024, 0)


def test_tiled_matmul_from_two_modules_of_one_source(gpu):
    rng = np.random.default_rng(0)
    a, b = rng.random((37, 50), np.float32), rng.random((50, 45), np.float32)
    inputs = gpu.cuda.to_device(a), gpu.cuda.to_device(b)
    for matmul in [gpu.kernel("matmul", "PPPiii") for _ in range(2)]:
        c = gpu.cuda.mem_alloc(4 * 37 * 45)
        gpu.launch(matmul, *inputs, c, 37, 45, 50, grid=(3, 3), block=(16, 16, 1))
        gpu.launch(gpu.kernel("increment", "Pi"), c, 37 * 45, grid=(53, 1))
        assert_allclose(gpu.read(c, (37, 45)), a @ b + 1, rtol=1e-5)


def test_shuffles_and_atomics(gpu):
    x = np.random.default_rng(0).integers(1000, size=192, dtype=np.int32)
    values, results = gpu.cuda.to_device(x), gpu.zeros(2)
    gpu.launch(gpu.kernel("sum_and_max", "PP"), values, results, grid=(3, 1), block=(64, 1, 1))
    assert_array_equal(gpu.read(results, 2, np.int32), [x.sum(), x.max()])


def test_float4_through_aligned_shared_memory(gpu):
    x = gpu.cuda.to_device(np.arange(128, dtype=np.float32))
    gpu.launch(gpu.kernel("reverse", "P"), x)
    assert_array_equal(gpu.read(x, 128), np.arange(128)[::-1])


def test_tables_local_arrays_bytes_and_a_null_argument(gpu):
    out = gpu.cuda.mem_alloc(7)
    gpu.launch(gpu.kernel("look_up", "PP"), out, 0, block=(7, 1, 1))
    assert_array_equal(gpu.read(out, 7, np.uint8), [2, 4, 9, 16, 2, 4, 9])


def test_mathematics(gpu):
    x, huge = 1.25, 1.25 * 2**60
    names = ["exp", "log", "log1p", "expm1", "sqrt", "tanh", "erf", "erfc", "atan", "asinh", "floor", "cbrt"]
    expected = [
        *(getattr(math, name)(x) for name in names),
        math.sin(huge),
        math.cos(huge),
        math.tan(huge),
        huge**-0.75,
    ]
    out = gpu.zeros(4 * len(expected))
    gpu.launch(gpu.kernel("mathematics", "Pf"), out, x, block=(1, 1, 1))
    floats, doubles = gpu.read(out, (len(expected), 2), np.float64).T
    assert_allclose(floats, expected, rtol=1e-6)
    assert_allclose(doubles, expected, rtol=1e-15)


def test_120_pointers_after_a_padded_scalar(gpu):
    inputs, out = [gpu.cuda.to_device(np.float32([i])) for i in range(120)], gpu.zeros(120)
    gpu.launch(gpu.kernel("gather_120", "f" + "P" * 121), 2.0, out, *inputs, block=(1, 1, 1))
    assert_array_equal(gpu.read(out, 120), 2 * np.arange(120))


# Ordering


def test_results_are_stale_until_a_synchronizing_call(gpu):
    increment, x, host = gpu.kernel("increment", "Pi"), gpu.zeros(4), np.zeros(4, np.float32)
    gpu.launch(increment, x, 4)
    gpu.cuda.memcpy_dtoh_async(host, x, gpu.stream)
    assert_array_equal(host, 0)
    gpu.stream.synchronize()
    assert_array_equal(host, 1)


def test_an_upload_consumes_its_source_at_once_and_keeps_its_turn(gpu):
    x, host = gpu.cuda.mem_alloc(16), np.ones(2, np.float32)
    gpu.cuda.memset_d8_async(x, 0, 16, gpu.stream)
    gpu.cuda.memcpy_htod_async(x, host, gpu.stream)
    host[:] = 7
    assert_array_equal(gpu.read(x, 4), [1, 1, 0, 0])


def test_an_event_waits_only_for_the_work_before_it(gpu):
    x, early, late = gpu.zeros(1), np.ones(1, np.float32), np.ones(1, np.float32)
    gpu.cuda.memcpy_dtoh_async(early, x, gpu.stream)
    first = gpu.cuda.Event().record(gpu.stream)
    gpu.cuda.memcpy_dtoh_async(late, x, gpu.stream)
    second = gpu.cuda.Event().record(gpu.stream)
    first.synchronize()
    assert (early[0], late[0], first.query()) == (0, 1, True)
    assert [second.query(), second.query(), late[0]] == [False, True, 0]


# Planted faults

FAULTS = {
    "write_past_end": r"out-of-bounds write: .* offset 512 of the 512-byte .* thread \(63, 0, 0\).* faulty.cu:7",
    "read_before_start": "out-of-bounds read: 4 bytes at offset -4 ",
    "used_end_of_a_vector": "out-of-bounds read: 4 bytes at offset 12 of the 12-byte shared",
    "null_pointer": "out-of-bounds read: .* outside device memory",
    "past_shared_array": "out-of-bounds write: .* shared array first",
    "past_local_array": "out-of-bounds read: .* local memory",
    "no_barrier_before_read": "data race with another thread's write: .* shared array staged",
    "no_barrier_before_overwrite": "data race with another thread's",
    "shuffle_as_barrier": "data race with another thread's read",
    "blocks_write_one_place": "data race with another block's write",
    "block_overwrites_input": "data race with another block's read",
    "total_read_too_early": "data race with another block's write",
    "two_barriers": r"divergent barrier .* thread \(32, 0, 0\) waits",
    "return_before_barrier": r"divergent barrier .* thread \(60, 0, 0\) has returned",
    "half_warp_shuffles": "divergent warp.* shfl",
    "misaligned_global": "misaligned address",
    "shared_without_align": "misaligned address",
    "uninitialised_global": "read of uninitialised memory: .* allocation",
    "shared_left_by_another_block": r"read of uninitialised memory: .* staged .* block \(1, 0, 0\)",
    "divide_by_zero": "integer division by zero",
    "syncwarp_across_warps": "data race with another thread's read: .* staged",
    "stale_read_only_cache": "read-only cache of what this launch has written",
    "past_dynamic_shared": "out-of-bounds write: .* 0-byte shared array dynamic",
    "outside_own_mask": r"missing from its own mask .* thread \(16, 0, 0\)",
    "copy_in_the_pending_group": "a cp.async that nothing has waited for: 4 bytes at offset 256",
    "copy_never_committed": "a cp.async that nothing has waited for",
    "barrier_before_the_wait": "data race with another thread's write",
    "copy_over_what_is_being_read": "data race with another thread's read.* cp.async",
    "misaligned_matrix_row": "misaligned address: .* offset 24 .* ldmatrix",
    "matrix_for_half_a_warp": "divergent warp.* ldmatrix",
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught_and_sticks_until_cleared(gpu, name):
    faulty, increment = gpu.kernel(name, "PP", "faulty.cu"), gpu.kernel("increment", "Pi")
    x, fresh, bystander = gpu.zeros(128), gpu.cuda.mem_alloc(512), gpu.zeros(64)
    gpu.launch(faulty, x, fresh, grid=(2, 1), block=(64, 1, 1))
    with pytest.raises(gpu.cuda.Error, match=FAULTS[name]):
        gpu.stream.synchronize()
    with pytest.raises(gpu.cuda.Error, match=f"in {name}, block"):
        gpu.cuda.mem_alloc(4)
    cuda_stand_in.clear_fault()
    gpu.launch(increment, bystander, 64, block=(64, 1, 1))
    assert_array_equal(gpu.read(bystander, 64), 1)


def test_a_partial_upload_initialises_only_its_part(gpu):
    increment, x = gpu.kernel("increment", "Pi"), gpu.cuda.mem_alloc(16)
    gpu.cuda.memcpy_htod(x, np.zeros(3, np.float32))
    gpu.launch(increment, x, 4)
    with pytest.raises(gpu.cuda.Error, match="uninitialised memory: 4 bytes at offset 12"):
        gpu.stream.synchronize()


@pytest.mark.parametrize(
    ("signature", "grid", "block", "message"),
    [
        ("Pi", (1, 1), (64, 32, 1), "size is 2048, but must be from 1 to 1024"),
        ("Pi", (1, 65536), (1, 1, 1), "grid.y is 65536"),
        ("Pi", (0, 1), (1, 1, 1), "grid.x is 0"),
        ("Pq", (1, 1), (1, 1, 1), "takes 12 bytes of arguments, but got 16"),
    ],
)
def test_a_bad_launch_is_refused(gpu, signature, grid, block, message):
    with pytest.raises(gpu.cuda.Error, match=message):
        gpu.launch(gpu.kernel("increment", signature), 0, 0, grid=grid, block=block)


def test_launch_bounds_are_enforced(gpu):
    with pytest.raises(gpu.cuda.Error, match="size is 33, but must be from 1 to 32"):
        gpu.launch(gpu.kernel("reverse", "P"), 0, block=(33, 1, 1))


def test_another_thread_has_no_context(gpu):
    with ThreadPoolExecutor(1) as pool, pytest.raises(gpu.cuda.Error, match="no current context"):
        pool.submit(gpu.cuda.mem_alloc, 4).result()


def test_allocations_are_counted_and_bounded(gpu):
    x = gpu.zeros(4)
    with pytest.raises(gpu.cuda.MemoryError):
        gpu.cuda.mem_alloc(4 << 30)
    with pytest.raises(gpu.cuda.Error, match="not inside one device allocation"):
        gpu.read(x, 5)
    live = cuda_stand_in.counts().live_allocations
    x.free()
    assert cuda_stand_in.counts().live_allocations == live - 1


def test_what_the_stand_in_lacks_fails_by_name(gpu):
    with pytest.raises(gpu.cuda.Error, match="lacks cuMemHostAlloc"):
        gpu.cuda.pagelocked_empty(1, np.float32)
    image = cuda_stand_in.compile_ptx('__global__ void nap() { asm("nanosleep.u32 9;"); }')
    with pytest.raises(gpu.cuda.Error, match=r"lacks the instruction nanosleep\.u32"):
        gpu.cuda.module_from_buffer(image)


def test_more_than_48_kb_of_shared_memory_must_be_asked_for(gpu):
    increment = gpu.kernel("increment", "Pi")
    with pytest.raises(gpu.cuda.Error, match="more shared memory than it has asked for"):
        increment.prepared_async_call((1, 1), (1, 1, 1), gpu.stream, 0, 0, shared_size=49 << 10)


# Building


def test_simultaneous_requests_build_once(cuda, tmp_path):
    target, builds, together = tmp_path / "module.so", [], threading.Barrier(4)

    def build(output):
        builds.append(output)
        subprocess.run(["g++", "--version"], capture_output=True, check=True)  # lets the others catch up
        output.write_text("whole")

    def request(_):
        together.wait()
        return cuda_stand_in.toolchain.build_once(target, build).read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(request, range(4))) == ["whole"] * 4
    assert len(builds) == 1


def test_build_pycuda_names_a_missing_tool(cuda, tmp_path):
    command = [sys.executable, build_pycuda.__file__, tmp_path]
    done = subprocess.run(command, env={**os.environ, "PATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "Can't build pycuda: g++ is not on the PATH.\n")
