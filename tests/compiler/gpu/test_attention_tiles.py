"""Attention in GPU shapes: each way of cutting it is right, and the planned ones keep a large GPU busy."""

import importlib
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.paper_device import H100, PaperDevice
from tests import cuda_glue, cuda_stand_in
from tests.backends import open_backend
from tests.compiler.gpu.test_compilers import compile_for_amd
from veles_lite import Workflow, jit, ops
from veles_lite import units as u
from veles_lite.compiler.lowering import attention
from veles_lite.compiler.lowering.attention_tiles import Tiling, tilings
from veles_lite.kernels.source import kernel_source
from veles_lite.ops.attending import attention_after
from veles_lite.testing import assert_close, check_parity

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
PLAIN_GPU = replace(H100, group_limit=256, local_memory=32768, dynamic_local_memory=0, dot_types=frozenset())


@pytest.fixture
def gpu_kernels():
    return importlib.import_module("benchmarks.gpu_kernels")


def shapes(queries, keys, head_dim, value_dim=None):
    return {"q": (1, 2, queries, head_dim), "k": (1, 2, keys, head_dim), "v": (1, 2, keys, value_dim or head_dim)}


class Attending(u.Layer):
    def __init__(self, queries, **options):
        super().__init__()
        self.queries, self.options = queries, options

    def forward(self, x):
        q, k, v = (part.swapaxes(1, 2) for part in ops.unstack(x, axis=2))
        return ops.attention(q[:, :, : self.queries], k, v, **self.options).swapaxes(1, 2)


def planned(gpu_kernels, batch, heads, queries, keys, head_dim, precision="float32", **options):
    """The launches of attention and its gradients."""
    flow, layer = Workflow(), Attending(queries, **options)
    layer.input = u.Tensor(np.zeros((batch, keys, 3, heads, head_dim), np.float32))
    layer.input.gradient.allocate(layer.input.shape)
    layer.output.keep().gradient.write(np.zeros((batch, queries, heads, head_dim), np.float32))
    flow.end_point.link_from(u.Backward(layer).link_from(layer.link_from(flow.start_point)))
    launches = gpu_kernels.planned_launches(flow, precision)
    return [launch for _, launch in launches if launch.file.startswith("attention/")]


@pytest.mark.parametrize("label", ["cuda", pytest.param("opencl-gpu", marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    "sizes",
    [(70, 90, 1), (90, 70, 33, 7), (40, 40, 64), (20, 37, 128, 96), (9, 20, 250), (3, 5, 1024), (2, 700, 12)],
    ids=str,
)
def test_heads_of_any_size(label, sizes):
    def causal(q, k, v):
        return ops.attention(q, k, v, causal=sizes[0] > 2)

    assert check_parity(causal, open_backend(label), **shapes(*sizes)) <= 1e-5


@pytest.mark.parametrize(
    ("precision", "head_dim", "tiles"),
    [("float32", 24, (32, 4, 8, 16)), ("float32", 40, (256, 16, 4, 64)), ("tf32", 128, (64, 4, 4, 16)),
     ("tf32", 40, (256, 4, 2, 64)), ("bfloat16", 128, (64, 4, 4, 32))],
    ids=str,
)  # fmt: skip
def test_the_tiles_of_large_problems(precision, head_dim, tiles, monkeypatch, caplog):
    def forced(problem, target, pack=0, splits=None):
        return [Tiling(problem, *tiles, pack)] if pack or precision == "float32" else tilings(problem, target, 0, 1)

    monkeypatch.setattr(attention, "tilings", forced)
    x, dy = (RNG.standard_normal((1, 83, *parts, 1, head_dim), np.float32) for parts in ([3], []))
    ours, exact = (u.Sequential(Attending(83, causal=True)) for _ in range(2))
    ours.precision, tolerance = precision, {"float32": 1e-5, "tf32": 2**-9, "bfloat16": 2**-6}[precision]
    assert_close(ours(x, open_backend("cuda")), exact(x, "numpy"), tolerance=tolerance)
    assert_close(ours.backward(dy), exact.backward(dy), tolerance=tolerance)
    assert "tensor cores" not in caplog.text


@pytest.mark.parametrize("limits", [{"group_limit": 32}, {"group_limit": 16}, {"local_memory": 4096}], ids=str)
def test_small_limits(limits, monkeypatch):
    device = open_backend("cuda")
    monkeypatch.setattr(device, "target", replace(device.target, dynamic_local_memory=0, **limits))
    assert check_parity(lambda q, k, v: ops.attention(q, k, v, causal=True), device, **shapes(37, 37, 24)) <= 1e-5


def test_doubles():
    x = {name: RNG.standard_normal(shape) for name, shape in shapes(3, 400, 6).items()}
    assert check_parity(lambda q, k, v: ops.attention(q, k, v), open_backend("cuda"), **x) <= 1e-13


@pytest.mark.parametrize("label", ["cuda", "opencl-gpu"])
def test_splits_of_the_keys_that_hold_nothing_or_dwarf_the_others(label):
    bias = np.zeros((4, 600), np.float32)
    bias[0], bias[1, :500], bias[2, 300:], bias[3, :200] = -np.inf, -np.inf, -200, -1e4

    def biased(q, k, v):
        return ops.attention(q, k, v, mask=bias - 300, dropout=0.2)

    assert check_parity(biased, open_backend(label), **shapes(4, 600, 8)) <= 1e-4


@pytest.mark.parametrize("label", ["numpy", "cpu", "cuda"])
@pytest.mark.parametrize(("steps", "position"), [(1, 0), (1, 333), (6, 70), (6, 594)])
def test_a_cache_is_read_no_further_than_it_is_filled(label, steps, position):
    q, k, v = (RNG.standard_normal(shape, np.float32) for shape in shapes(steps, 600, 8).values())
    seen = np.arange(600) <= position + np.arange(steps)[:, None]
    expected = jit(lambda: ops.attention(q, k, v, mask=seen), device="numpy")()
    k[:, :, position + steps :] = v[:, :, position + steps :] = np.nan
    after = jit(lambda *given: attention_after(*given, 8**-0.5, None), device=open_backend(label))
    actual = after(np.array(position, np.int32), q, k, v, np.array(steps, np.int32))
    assert_close(np.asarray(actual), np.asarray(expected))


def compilations():
    for head_dim in (16, 20, 32, 64, 80, 96, 128, 160, 192, 256):
        for precision in ("float32", "tf32", "bfloat16")[: 3 if head_dim <= 128 else 1]:
            for sizes in ((4, 16, 1024, 1024), (2, 4, 150, 150)):
                is_quick = head_dim in (64, 128, 256) and sizes[0] == 4
                yield pytest.param(sizes, head_dim, precision, marks=[] if is_quick else [pytest.mark.sweep])
    yield (1, 12, 1, 1024), 256, "float32"


@pytest.mark.parametrize(("sizes", "head_dim", "precision"), [*compilations()], ids=str)
def test_no_registers_spill(gpu_kernels, sizes, head_dim, precision):
    launches = planned(gpu_kernels, *sizes, head_dim, precision, causal=sizes[2] > 1)
    assert {launch.name for launch in launches} >= {"forward", "queries", "keys"}
    for launch in launches:
        has_tensor_cores = precision != "float32" and launch.name not in ("deltas", "merge")
        assert ("mma.sync" in kernel_source(launch, "cuda", H100)) == has_tensor_cores
        assert gpu_kernels.resources(launch, 90).spilled_bytes == 0, launch.name


@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_a_mask_and_dropout_spill_none_either(gpu_kernels, precision):
    launches = planned(gpu_kernels, 4, 16, 1024, 1024, 64, precision, mask=np.eye(1024) == 0, dropout=0.1)
    assert [gpu_kernels.resources(launch, 90).spilled_bytes for launch in launches] == [0] * 4


@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_local_memory_has_no_bank_conflicts(precision):
    device = open_backend("cuda")
    if cuda_glue.has_real_driver():
        pytest.skip("this looks inside the stand-in, and a real driver is installed")
    layer, x = u.Sequential(Attending(64)), RNG.standard_normal((1, 64, 3, 1, 32), np.float32)
    layer.precision = precision
    layer.backward(layer(x, device))
    with cuda_stand_in.counted_traffic() as launches:
        layer.backward(layer(x, device))
    assert cuda_stand_in.bank_conflicts(launches) == []


@pytest.mark.parametrize("head_dim", [20, 128, 256])
def test_tiles_fit_the_least_local_memory_of_opencl(gpu_kernels, head_dim, monkeypatch):
    monkeypatch.setattr(gpu_kernels, "PaperDevice", lambda _: PaperDevice(PLAIN_GPU))
    for launch in planned(gpu_kernels, 4, 16, 512, 512, head_dim):
        assert launch.file.startswith("attention/gpu/")
        assert not launch.dynamic_local_bytes
        assert gpu_kernels.resources(launch, 90).shared_bytes <= PLAIN_GPU.local_memory
        compile_for_amd(kernel_source(launch, "opencl", PLAIN_GPU))


def test_one_query_on_a_long_cache_fills_the_gpu(gpu_kernels):
    forward, merge, *_ = planned(gpu_kernels, 1, 12, 1, 1024, 64)
    assert forward.grid.groups >= H100.cores and merge.name == "merge"
