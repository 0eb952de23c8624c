"""Intel's AMX. Where the processor lacks it, its instructions trap into the emulation in amx.c."""

import ctypes
import re
import sys
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.backends import open_backend
from tests.compiler.precision_cases import PRODUCTS, QUANTIZED, check_bfloat16, check_int8, model_of, samples, with_dots
from tests.compiler.test_precision import BFLOAT16_STEP, NETS, results
from tests.devices.cpu.test_other_machines import objdump
from veles_lite import Array, jit, open_device, selection
from veles_lite.compiler import products
from veles_lite.compiler.layouts import Dim
from veles_lite.compiler.products.operands import Epilogue, Matrix, Words
from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.devices.cpu.toolchain import Toolchain, host_toolchain
from veles_lite.kernels.source import kernel_source
from veles_lite.testing import assert_close
from veles_lite.trust import amx, child
from veles_lite.units import Conv, FullyConnected

pytestmark = pytest.mark.slow

# The others have too few rows or words, or no words at all.
ON_AMX = {"dense", "dense, all odd", "1×1", "strided", "deconv"}
# No step of 4 to 16 words divides a row of their taps, or K is no whole number of words.
INT8_ON_VECTORS = {"padded conv", "conv on steps", "odd conv", "odd dense"}
VET = selection.vet
X, W = (np.random.default_rng(0).integers(256, size=(40, 40)).astype(kind) for kind in (np.uint8, np.int8))


class Emulation:
    def __init__(self, folder):
        self.file = folder / "amx.so"
        self.file.write_bytes(host_toolchain().build(Path(__file__).with_name("amx.c").read_text()))
        self._library = ctypes.CDLL(str(self.file))

    def request_permission(self):
        return self._library.syscall(*map(ctypes.c_long, (158, 0x1023, 18))) == 0

    def count(self, name):
        return ctypes.c_long.in_dll(self._library, name).value


@pytest.fixture(scope="module")
def emulation(tmp_path_factory):
    """None where the processor has the real thing."""
    if (sys.platform, host_toolchain().architecture) != ("linux", "x86_64"):
        pytest.skip("AMX is used on Linux and x86")
    return None if host_toolchain().has_amx else Emulation(tmp_path_factory.mktemp("amx"))


@pytest.fixture
def on_amx(emulation, monkeypatch):
    """Gives a device with AMX, and demands that the test has multiplied on it, unless it says otherwise."""
    before, wanted = emulation and emulation.count("multiplies"), []

    def device(label="cpu", *, is_used=True):
        opened = open_backend(label)
        assert emulation.request_permission() if emulation else opened.may_use_amx
        monkeypatch.setattr(opened, "target", amx.with_amx(opened.target))
        wanted.append(is_used)
        return opened

    yield device
    if emulation:
        assert emulation.count("multiplies") > before or not any(wanted)
        assert emulation.count("configured_threads") == 0


@pytest.mark.parametrize("case", PRODUCTS)
def test_bfloat16_matches_numpy(on_amx, case):
    check_bfloat16(case, on_amx(is_used=case in ON_AMX))


@pytest.mark.parametrize("case", QUANTIZED)
@pytest.mark.parametrize("label", ["cpu-width16", pytest.param("cpu-width8", marks=pytest.mark.sweep)])
def test_int8_matches_numpy(on_amx, label, case):
    check_int8(case, on_amx(label, is_used=case not in INT8_ON_VECTORS))


@pytest.mark.parametrize(
    ("net", "lengths"),
    [pytest.param("residual", None, marks=pytest.mark.sweep), ("transformer", [50, 3, 9, 1, 40, 50, 8])],
)
def test_networks_train_as_with_rounded_floats(on_amx, net, lengths, monkeypatch):
    make, shape = NETS[net]
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    floats = results(make, x, with_dots(monkeypatch, open_backend("cpu")), "bfloat16", lengths)[1]
    for ours, plain in zip(results(make, x, on_amx(), "bfloat16", lengths)[1], floats, strict=True):
        assert_close(ours, plain, tolerance=2 * BFLOAT16_STEP)


@pytest.mark.parametrize(
    ("make", "shape"), [(lambda: FullyConnected(70), (150, 1000)), (lambda: Conv(70, 3, 2), (2, 19, 23, 32))]
)
def test_any_number_of_cores_gives_the_same_bits(on_amx, make, shape):
    x, device, outputs = samples(shape), on_amx(), []
    for cores in (1, 2, 5):
        device.target = replace(device.target, cores=cores)
        trained = results(lambda: [make()], x, device, "bfloat16")[1]
        outputs.append([model_of([make()], x, device, "bfloat16").predict(x), *trained])
    for first, *others in zip(*outputs, strict=True):
        assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize(("words", "multiply"), [(Words.BFLOAT16, "tdpbf16ps"), (Words.UINT8, "tdpbusd")])
def test_the_machine_code_for_sapphire_rapids(words, multiply, tmp_path):
    device = CPUDevice(Toolchain("x86_64", "linux", "sapphirerapids"))
    side, target = Matrix(Array.zeros([96, 96]), Dim(96, 96), Dim(96, 1), words=words), amx.with_amx(device.target)
    (launch,) = products.matmul(target, side, side, Epilogue(value="sum", rank="(x)", output=Array.zeros([96, 96])))
    (file := tmp_path / "kernel.so").write_bytes(device.compile(kernel_source(launch, "cpu", target)).library.code)
    text = objdump(file, "-d", "-M", "intel")
    assert {*re.findall(rf"{multiply}\s+tmm(\d), tmm(\d), tmm(\d)", text)} == {
        *map(tuple, ["046", "147", "256", "357"])
    }
    assert all(name in text for name in ("ldtilecfg", "tilezero", "tileloadd", "tilestored", "tilerelease"))
    assert not re.search("vpdpbusd|vdpbf16ps", text)


@pytest.fixture
def machine(emulation, tmp_path, monkeypatch):
    """One that reports AMX, also to child processes, and that the cache knows nothing of."""
    if emulation is None:
        pytest.skip("no fault can be planted in real AMX")
    (tmp_path / "sitecustomize.py").write_text(
        "from veles_lite.devices.cpu.toolchain import Toolchain\nToolchain.has_amx = True\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LD_PRELOAD", str(emulation.file))
    monkeypatch.setattr(Toolchain, "has_amx", True)
    monkeypatch.setattr("veles_lite.devices.cpu.amx.request_permission", emulation.request_permission)
    monkeypatch.setattr(amx, "digest_of_kernels", uuid.uuid4().__str__)
    monkeypatch.setattr(selection, "vet", VET)
    child.stop_children()
    yield emulation
    child.stop_children()


def multiplies_on_amx(machine, device):
    before = machine.count("multiplies")
    product = jit(lambda x, w: x.astype(np.int32) @ w.astype(np.int32), device=device)
    np.testing.assert_array_equal(product(X, W), X.astype(int) @ W)
    return machine.count("multiplies") > before


def test_it_is_tried_once_at_the_first_product_in_words(machine, monkeypatch, caplog):
    device = open_device("cpu")
    jit(lambda x: x @ x, device=device)(X.astype(np.float32))
    assert not device.target.has_amx
    model_of([FullyConnected(9)], samples((9, 32)), device, "bfloat16").predict(samples((9, 32)))
    assert device.target.has_amx
    monkeypatch.setattr(child, "in_a_child", None)
    assert multiplies_on_amx(machine, open_device("cpu"))
    assert not caplog.messages


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("crash", "Illegal instruction"), ("bytes", "a product of bytes differs"), ("bfloat16", "in bfloat16 differs")],
)
def test_after_a_failed_trial_the_plain_kernels_run(machine, fault, cause, monkeypatch, caplog):
    monkeypatch.setenv("AMX_FAULT", fault)
    for _ in range(2):
        caplog.clear()
        assert not multiplies_on_amx(machine, open_device("cpu"))
        (message,) = caplog.messages
        assert re.search(f"won't use its AMX.*{cause}", message)
        monkeypatch.setattr(child, "in_a_child", None)  # the cache remembers


def test_without_the_permission_nothing_is_tried(machine, monkeypatch):
    monkeypatch.setenv("AMX_FAULT", "refused")
    monkeypatch.setattr(child, "in_a_child", None)
    assert not multiplies_on_amx(machine, open_device("cpu"))
