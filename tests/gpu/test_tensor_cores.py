"""Kernels for tensor cores, and the guard before them. Without a GPU, the stand-in emulates the instructions."""

from dataclasses import replace

import numpy as np
import pytest
from backends import open_backend

from veles_lite import ops
from veles_lite import units as u
from veles_lite.compiler.products.gpu import products
from veles_lite.compiler.products.gpu.tiling import Tiling
from veles_lite.kernels import program, tuning
from veles_lite.testing import assert_close, check_parity

pytestmark = pytest.mark.slow

PRECISIONS = ["tf32", "bfloat16"]
LAYERS = {
    "conv": (lambda: [u.Conv(36, 2, padding=1)], (2, 6, 5, 8)),
    "deconv": (lambda: [u.Deconv(5, 3, 2)], (2, 5, 4, 7)),
    "dense": (lambda: [u.FullyConnected(68)], (70, 44)),
    "pooled": (lambda: [u.Conv(12, padding=1, bias=False), u.MaxPooling(2)], (2, 6, 6, 4)),
}


@pytest.fixture
def cuda():
    return open_backend("cuda")


@pytest.fixture
def launched(monkeypatch):
    """For each product or attention that gets bound outside a trial, whether it is on tensor cores."""
    found, real = [], tuning.tune

    def tune(programs):
        real(programs)
        found.extend(
            "mma.sync" in text
            for one in programs
            for text, _ in one.sources
            if "#define TILE_" in text and "FINISHING 1" not in text
        )

    monkeypatch.setattr("veles_lite.compiler.executable.tune", tune)
    return found


def force(monkeypatch, down, across, tall, wide, rows):
    def tiling(product, group_limit, local_memory, words):
        return Tiling(product, 8 * down, 4 * across, tall, wide, rows * words, 32, words)

    monkeypatch.setattr(products, "best_tiling", tiling)


def network(layers, precision):
    made = u.Sequential(*layers)
    made.precision = precision
    return made


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("layer", "warps"),
    [("conv", (2, 1, 4, 8, 8)), ("deconv", (2, 1, 8, 8, 8)), ("dense", (1, 2, 8, 16, 16)), ("pooled", (2, 1, 4, 8, 8))],
)
def test_products_match_numpy_with_the_same_rounding(cuda, layer, warps, precision, launched, monkeypatch, caplog):
    force(monkeypatch, *warps)
    make, shape = LAYERS[layer]
    assert check_parity(lambda: network(make(), precision), cuda, input=shape) <= 1e-4
    assert len(launched) >= 3 and all(launched)
    assert "tensor cores" not in caplog.text


class Attending(u.Layer):
    def __init__(self, causal):
        super().__init__()
        self.causal = causal

    def forward(self, x):
        q, k, v = (part.reshape(*x.shape[:2], 2, -1).swapaxes(1, 2) for part in ops.split(x, 3, axis=-1))
        return ops.attention(q, k, v, causal=self.causal).swapaxes(1, 2).reshape(*x.shape[:2], -1)


@pytest.mark.parametrize(("precision", "rounding"), [("tf32", 2**-11), ("bfloat16", 2**-8)])
@pytest.mark.parametrize(("head_dim", "causal", "lengths"), [(16, True, None), (10, False, [37, 5])])
def test_attention_is_within_rounding_of_float32(cuda, precision, rounding, head_dim, causal, lengths, launched):
    rng = np.random.default_rng(0)
    x, dy = (
        rng.standard_normal((2, 37, 6 * head_dim), np.float32),
        rng.standard_normal((2, 37, 2 * head_dim), np.float32),
    )
    x = x if lengths is None else u.Sequences(x, lengths)
    ours, exact = network([Attending(causal)], precision), network([Attending(causal)], "float32")
    assert_close(np.asarray(ours(x, cuda)), np.asarray(exact(x, "numpy")), tolerance=4 * rounding)
    assert_close(np.asarray(ours.backward(dy)), np.asarray(exact.backward(dy)), tolerance=4 * rounding)
    assert launched == [True] * 3


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("layer", "fault"),
    [(lambda: u.FullyConnected(40), ("as_int(b[0][n]), as_int(b[1][n])", "as_int(b[1][n]), as_int(b[0][n])")),
     (lambda: Attending(True), ("8 * part + LANE_GROUP, count - 1", "8 * part + LANE_PLACE, count - 1"))],
    ids=["product", "attention"],
)  # fmt: skip
def test_a_wrong_kernel_is_caught_and_the_plain_one_runs(cuda, layer, fault, precision, launched, monkeypatch, caplog):
    force(monkeypatch, 2, 1, 4, 8, 8)
    real = program.kernel_source
    for module in (program, tuning):
        monkeypatch.setattr(module, "kernel_source", lambda *arguments: real(*arguments).replace(*fault))
    x = np.random.default_rng(0).standard_normal((1, 20, 48), np.float32)
    assert_close(network([layer()], precision)(x, cuda), network([layer()], precision)(x, "numpy"))
    assert launched == [False]
    assert "for tensor cores gives other results than the plain one. The plain one runs instead." in caplog.text


def test_a_proof_holds_for_one_card(cuda, monkeypatch, tmp_path):
    force(monkeypatch, 2, 1, 4, 8, 8)
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path))
    trials, real = [], tuning._Trial
    monkeypatch.setattr(
        tuning, "_Trial", lambda *given, **options: trials.append(cuda.serial) or real(*given, **options)
    )
    for serial in "aab":
        monkeypatch.setattr(cuda, "serial", serial)
        network([u.FullyConnected(8)], "tf32")(np.ones((4, 16)), cuda)
    assert trials == ["a", "b"]


def test_a_card_without_them_rounds_alike_and_says_so(cuda, launched, monkeypatch, caplog):
    monkeypatch.setattr(cuda, "target", replace(cuda.target, dot_types=frozenset()))
    assert check_parity(lambda: network([u.FullyConnected(40), u.Relu()], "tf32"), cuda, input=(9, 32)) <= 1e-4
    assert launched and not any(launched)
    data = u.Dataset((np.ones((8, 3)), np.arange(8) % 2))
    u.Training(data, [u.FullyConnected(2)], u.SoftmaxCrossEntropy(), epochs=1).fit(cuda, precision="tf32")
    assert "no fast instruction for tf32" in caplog.text


@pytest.mark.parametrize("label", ["cpu", "opencl-gpu"])
def test_a_depthwise_convolution_rounds_to_tf32_too(label):
    make = lambda precision: network([u.Conv(8, groups=8)], precision)  # noqa: E731
    assert check_parity(lambda: make("tf32"), open_backend(label), input=(2, 5, 5, 8)) <= 1e-5
    x = np.random.default_rng(0).random((2, 5, 5, 8))
    assert 1e-5 < np.abs(make("tf32")(x, open_backend(label)) - make("float32")(x, "numpy")).max() < 3e-3
