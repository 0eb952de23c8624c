"""Kernels for tensor cores, and the guard before them. Without a GPU, the stand-in emulates the instructions."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.gpu_parity import ATTENTIONS, Attending, check_attention, network
from tests.backends import open_backend
from veles_lite import units as u
from veles_lite.kernels import program, tuning
from veles_lite.parity.precisions import ROUNDED_CASES, rounded_case
from veles_lite.testing import assert_close, check_parity

pytestmark = pytest.mark.slow

FAULT = "right[0], right[1]);", "right[1], right[0]);"
PRECISIONS = ["tf32", "bfloat16"]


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


@pytest.mark.parametrize("case", ROUNDED_CASES, ids=lambda case: case.title)
def test_the_selftests_products_are_on_tensor_cores(cuda, case, launched):
    assert case.check(cuda) <= 1e-4
    assert len(launched) >= 3 and all(launched)


@pytest.mark.parametrize(("precision", "rounding"), [("tf32", 2**-11), ("bfloat16", 2**-8)])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_within_rounding_of_float32(cuda, precision, rounding, name, launched):
    assert check_attention(name, precision, cuda) <= 4 * rounding
    assert launched == [True] * 3


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("layer", "fault"),
    [(lambda: u.FullyConnected(40), FAULT),
     (lambda: Attending(True), ("lane / 8 % 2 * 4", "lane / 16 * 4"))],
    ids=["product", "attention"],
)  # fmt: skip
def test_a_wrong_kernel_is_caught_and_the_plain_one_runs(cuda, layer, fault, precision, launched, monkeypatch, caplog):
    real = program.kernel_source
    for module in (program, tuning):
        monkeypatch.setattr(module, "kernel_source", lambda *arguments: real(*arguments).replace(*fault))
    x = np.random.default_rng(0).standard_normal((1, 20, 48), np.float32)
    assert_close(network([layer()], precision)(x, cuda), network([layer()], precision)(x, "numpy"))
    assert launched == [False]
    assert "for tensor cores gives other results than the plain one. The plain one runs instead." in caplog.text


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("rows", "terms"), [(1, 200), (20, 9)], ids=["few rows", "few terms"])
def test_products_that_stay_off_tensor_cores_round_alike(cuda, precision, rows, terms):
    case = rounded_case(precision, "dense", (rows, terms), lambda: [u.FullyConnected(33)])
    assert case.check(cuda) <= 1e-4


def test_a_failed_proof_fails_its_case(cuda, monkeypatch):
    real = tuning.kernel_source
    for module in (program, tuning):
        monkeypatch.setattr(module, "kernel_source", lambda *arguments: real(*arguments).replace(*FAULT))
    assert "for tensor cores gives other results" in ROUNDED_CASES[0].attempt(cuda).failure


def test_a_proof_holds_for_one_card(cuda, monkeypatch, tmp_path):
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path))
    trials, real = [], tuning._Trial
    monkeypatch.setattr(
        tuning, "_Trial", lambda *given, **options: trials.append(cuda.serial) or real(*given, **options)
    )
    for serial in "aab":
        monkeypatch.setattr(cuda, "serial", serial)
        network([u.FullyConnected(16)], "tf32")(np.ones((16, 32)), cuda)
    assert trials == ["a", "b"]


def test_a_card_without_them_rounds_alike_and_says_so(cuda, launched, monkeypatch, caplog):
    monkeypatch.setattr(cuda, "target", replace(cuda.target, dot_types=frozenset()))
    assert check_parity(lambda: network([u.FullyConnected(40), u.Relu()], "tf32"), cuda, input=(9, 32)) <= 1e-4
    assert launched and not any(launched)
    data = u.Dataset((np.ones((8, 3)), np.arange(8) % 2))
    u.Training(data, [u.FullyConnected(2)], u.SoftmaxCrossEntropy(), epochs=1).fit(cuda, precision="tf32")
    assert "no fast instruction for tf32" in caplog.text


@pytest.mark.parametrize("label", ["cpu", "cuda"])
def test_a_depthwise_convolution_rounds_to_tf32_too(label):
    make = lambda precision: network([u.Conv(8, groups=8)], precision)  # noqa: E731
    assert check_parity(lambda: make("tf32"), open_backend(label), input=(2, 5, 5, 8)) <= 1e-5
    x = np.random.default_rng(0).random((2, 5, 5, 8))
    assert 1e-5 < np.abs(make("tf32")(x, open_backend(label)) - make("float32")(x, "numpy")).max() < 3e-3
