"""Large shapes of every operation must fill a large GPU, and what gets them there must be right."""

import importlib

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import ops
from veles_lite import units as u
from veles_lite.compiler import executable, memory
from veles_lite.compiler.attention_gradients import JointGradient
from veles_lite.compiler.lowering import generated, lookups, recurrence
from veles_lite.compiler.lowering.site import LOWERINGS
from veles_lite.compiler.selections import FirstExtreme, SortedHead
from veles_lite.compiler.weight_orders import ReorderedConv, ReorderedGradient
from veles_lite.ops.narrow import IntegerConv, IntegerMatMul, LargestBytes, Unfold
from veles_lite.testing import check_parity
from veles_lite.units.loading import loader

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)


class Reordered(u.Layer):
    def forward(self, x):
        order = ops.astype(ops.uniform((*x.shape[:-1], 8)) * x.shape[-1], ops.int32)
        return ops.take_along_axis(x, order, axis=-1)


class Algebraic(u.Layer):
    """A work-group takes a whole panel, so only a stack of matrices fills a GPU throughout."""

    def forward(self, x):
        matrices = ops.fft.irfft2(ops.fft.rfft2(x, axes=(1, 2)) * 1j, axes=(1, 2)).reshape(-1, 64, 64)
        scales = ops.linalg.det(matrices.reshape(-1, 1024, 2, 2))[:, :1, None]
        return (ops.linalg.solve(matrices, ops.linalg.cholesky(matrices)) * scales).reshape(x.shape)


class Ordered(u.Layer):
    def forward(self, x):
        rows = ops.sort(x.reshape(-1, 512))
        places = ops.searchsorted(rows[0], rows) % 512
        totals = ops.cumulative_sum(ops.scatter_max(rows, places, rows), axis=1)
        return totals.reshape(x.shape) * ops.cumulative_prod(ops.stop_gradient(x).reshape(-1)).reshape(x.shape)


def pictures(layers, loss=u.SoftmaxCrossEntropy):
    x, y = np.zeros((8, 256, 256, 3), np.uint8), np.zeros((8, 256, 256), np.int32)
    return u.Training(u.Dataset((x, y), (x, y)), layers, loss(), u.Adam(clip_norm=1), batch_size=8)


def texts(layers, vocabulary):
    x, y = u.Sequences(np.zeros((64, 256), int), np.arange(64) * 4 + 4), np.zeros((64, 256), np.int32)
    layers = [u.Embedding(vocabulary, 256), layers, u.FullyConnected(8)]
    return u.Training(u.Dataset((x, y), (x, y)), layers, u.SoftmaxCrossEntropy(), batch_size=64)


def pooled(pool, *between):
    return [u.Conv(32, padding=1), pool, *between, u.Depooling(pool), u.Conv(11, 1)]


LARGE = {
    "norms": lambda: pictures(
        [u.Conv(32, padding=1), u.BatchNorm(), u.LocalResponseNorm(), u.GroupNorm(4), u.Softmax(), u.Conv(11, 1)]
    ),
    "pools": lambda: pictures(pooled(u.MaxPooling(2), u.Conv(32, padding=1, groups=32), u.AvgPooling(3, 1, 1))),
    "overlapping": lambda: pictures(pooled(u.MaxPooling(3, 2, 1), u.Deconv(32, 3, padding=1)), u.Dice),
    "moved": lambda: pictures(
        [u.Conv(16, 1), u.RandomFlip(), u.Concat(u.Tanh(), []), u.AvgPooling(2), u.Upsample(2), Reordered()]
    ),
    "turned": lambda: pictures([u.RandomRotation(), u.Conv(11, 1)]),
    "joined": lambda: pictures([u.Conv(16, 1), u.Concat(*(u.Conv(1 + n % 2, 1) for n in range(14))), u.Conv(11, 1)]),
    "algebra": lambda: pictures([u.Conv(8, 1), Algebraic(), u.Conv(11, 1)]),
    "ordered": lambda: pictures([u.Conv(8, 1), Ordered(), u.Conv(11, 1)]),
    "transformer": lambda: texts(u.TransformerBlock(4, causal=True), 50_000),
    "many tokens": lambda: texts(u.Tanh(), 100_000),
    "few tokens": lambda: texts(u.LSTM(1024), 65),
    "gru": lambda: texts(u.GRU(1024), 65),
}  # fmt: skip


def test_large_shapes_of_every_operation_fill_the_gpu(monkeypatch):
    kernels, seen, real = importlib.import_module("benchmarks.gpu_kernels"), set(), executable.lower
    monkeypatch.setattr(
        executable, "lower", lambda group, *more: seen.add(group.anchor and type(group.anchor.op)) or real(group, *more)
    )
    monkeypatch.setattr(memory, "SMALL_BYTES", 2**40)  # so that each array has its own size
    idle = []
    for name, make in LARGE.items():
        for unit, launch in kernels.planned_launches(make()):
            grid, cores = launch.grid_on(kernels.H100), kernels.H100.cores
            # Each core needs four warps to keep its schedulers busy. The model plans for 128 cores.
            fills = grid.groups >= 0.9 * cores and grid.groups * grid.group_size >= 0.9 * 128 * cores
            work = getattr(launch, "vectors", max(array.size for array in launch.arrays if array))
            if work >= 2**20 and not (fills and grid.group_size >= 32):
                idle.append((name, unit, launch.name, grid))
    assert idle == []
    for_cpus = {IntegerConv, IntegerMatMul, LargestBytes, Unfold, JointGradient}
    for_cpus |= {FirstExtreme, SortedHead, ReorderedConv, ReorderedGradient}
    assert {*LOWERINGS} - seen <= for_cpus


def test_a_large_recurrent_layer_reads_each_weight_for_many_samples():
    kernels = importlib.import_module("benchmarks.gpu_kernels")
    steps = [launch for unit, launch in kernels.planned_launches(LARGE["few tokens"]()) if "lstm" in unit]
    products = [launch for launch in steps if launch.constants.get("ROWS") == 64 and not launch.constants["FINISHING"]]
    assert len(products) == 2
    assert all(float(kernels.tile_figures(launch)[-1]) < 0.07 for launch in products)


@pytest.mark.parametrize("label", ["opencl-gpu", "cuda"])
@pytest.mark.parametrize(
    "make",
    [lambda: u.LSTM(5, carry=True), lambda: u.GRU(6, "last"), lambda: u.Recurrent(3, reverse=True)],
    ids=["lstm", "gru", "rnn"],
)
def test_the_stepwise_schedule(label, make, monkeypatch):
    monkeypatch.setattr(recurrence, "_MOST_RESIDENT_WEIGHTS", 0)
    assert check_parity(make, open_backend(label), firings=2, input=(3, 4, 2)) <= 1e-4


@pytest.mark.parametrize("label", ["opencl-gpu", "opencl-gpu1", "cuda"])
@pytest.mark.parametrize("lines", [16, 10**6], ids=["split", "whole"])
def test_an_embeddings_gradient_over_many_tokens(label, lines, monkeypatch):
    monkeypatch.setattr(lookups, "_LINES_PER_SPLIT", lines)
    tokens = np.minimum(RNG.integers(12, size=(3, 50)), 6).astype(np.int32)
    assert check_parity(lambda: u.Embedding(8, 5), open_backend(label), input=tokens) <= 1e-4
    assert check_parity(Reordered, open_backend(label), input=(2, 3, 5)) <= 1e-4


@pytest.mark.parametrize("label", ["opencl-gpu", "cuda"])
def test_generated_kernels_in_fours(label, monkeypatch):
    monkeypatch.setattr(generated, "_LEAST_IN_FOURS", 0)
    assert check_parity(lambda: u.Sequential(u.BatchNorm(), u.Gelu()), open_backend(label), input=(5, 7, 3, 12)) <= 1e-4


@pytest.mark.parametrize("label", ["cpu", "opencl-gpu", "cuda"])
def test_several_work_groups_share_a_large_sample(label, monkeypatch):
    monkeypatch.setattr(loader, "_PIECE", {"cpu": 100, "gpu": 100})
    data = u.Dataset((RNG.integers(256, size=(8, 19, 17, 3), dtype=np.uint8), np.arange(8)), normalize=True)
    assert check_parity(lambda: u.Loader(data, 3), open_backend(label), firings=4) <= 1e-4
    assert check_parity(lambda: u.RandomShift(3), open_backend(label), input=(2, 19, 17, 2)) <= 1e-4
