"""Kernels for processors and systems other than this one: run under qemu-user, or at least compiled and linked."""

import re
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import ziglang

from tests.backends import unavailable
from tests.compiler.precision_cases import PRODUCTS, QUANTIZED, check_bfloat16, check_int8
from tests.devices.cpu.emulated import EmulatedDevice
from veles_lite import Array, Workflow, open_device
from veles_lite.benchmark import NETS
from veles_lite.compiler import products
from veles_lite.compiler.layouts import Dim
from veles_lite.compiler.products.operands import Epilogue, Matrix, Words
from veles_lite.devices.cpu import builtins
from veles_lite.devices.cpu import toolchain as toolchains
from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.devices.cpu.toolchain import Toolchain
from veles_lite.flow.kernel_unit import launches_of
from veles_lite.kernels.source import kernel_source, wide_types_in
from veles_lite.parity.cases import CASES
from veles_lite.parity.number_types import TYPE_CASES
from veles_lite.transforms.free_function import FreeFunctions
from veles_lite.units import load_dataset

pytestmark = pytest.mark.slow

# By the width of their vectors. The last has no fused multiply-add.
PROCESSORS = {
    "arm": ("aarch64", "cortex-a72", "cortex-a72", 4),
    "avx2": ("x86_64", "haswell", "Haswell-v4", 8),
    "sse": ("x86_64", "nehalem", "Nehalem", 4),
}
WITH_DOTS = {"arm with dots": ("aarch64", "neoverse-v1+nosve", "max", 4)}


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    devices = {}

    def device(name):
        if name not in devices:
            devices[name] = EmulatedDevice(*(PROCESSORS | WITH_DOTS)[name][:3], tmp_path_factory.mktemp("qemu"))
        return devices[name]

    yield device
    for opened in devices.values():
        opened.process.communicate()


@pytest.fixture(autouse=True)
def only_submitted_launches(monkeypatch):
    """Direct calls, brief runs, loops' scripts and programs with free sizes would run the kernels in this process."""
    monkeypatch.setattr("veles_lite.compiler.control.lowering.CPUDevice", type(None))
    monkeypatch.setattr("veles_lite.transforms.calls.can_run_directly", lambda steps: False)
    monkeypatch.setattr("veles_lite.kernels.program._RUNS_BEFORE_BRIEF", 0)
    monkeypatch.setattr(FreeFunctions, "get", lambda *arguments, **options: None)


def matrix():
    """Arm takes every case, and the others take turns at an eighth of them. The rest are sweeps."""
    for turn, name in enumerate(PROCESSORS):
        for number, case in enumerate(CASES):
            quick = name == "arm" or number % 8 == turn
            yield pytest.param(name, case, id=f"{name}-{case}", marks=[] if quick else [pytest.mark.sweep])


@pytest.mark.parametrize(("name", "case"), list(matrix()))
def test_parity_under_emulation(emulated, name, case):
    assert emulated(name).target.width == PROCESSORS[name][3]
    assert case.check(emulated(name)) <= 1e-4


@pytest.mark.parametrize(
    ("check", "case"), [*((check_bfloat16, case) for case in PRODUCTS), *((check_int8, case) for case in QUANTIZED)]
)
def test_arms_dot_products_under_emulation(emulated, check, case):
    assert emulated("arm with dots").target.dot_types == {"bfloat16", "int8"}
    check(case, emulated("arm with dots"))


@pytest.mark.parametrize("name", PROCESSORS)
def test_int8_without_a_dot_product_under_emulation(emulated, name):
    assert not emulated(name).target.dot_types
    check_int8("padded conv", emulated(name))


@pytest.mark.parametrize(
    ("architecture", "processor", "words", "instruction"),
    [
        ("x86_64", "znver4", Words.BFLOAT16, r"vdpbf16ps\s+%zmm"),
        ("x86_64", "icelake-server", Words.UINT8, r"vpdpbusd\s+%zmm"),
        ("x86_64", "alderlake", Words.UINT8, r"\{vex\}\s+vpdpbusd\s+%ymm"),
        ("x86_64", "haswell", Words.UINT8, r"vpmaddwd.*%ymm"),
        ("x86_64", "haswell", Words.SMALL_PAIRS, r"vpmaddubsw.*%ymm"),
        ("aarch64", "neoverse-v1", Words.BFLOAT16, "bfdot"),
        ("aarch64", "neoverse-n1", Words.INT8, "sdot"),
    ],
)
def test_products_use_the_processors_instruction(architecture, processor, words, instruction, tmp_path):
    """qemu has no AVX-512 and no VNNI, so this is all that can be shown of those on other processors."""
    device = CPUDevice(Toolchain(architecture, "linux", processor))
    assert (words.name.lower() in device.target.dot_types) == (processor != "haswell")
    side = Matrix(Array.zeros([96, 96]), Dim(96, 96), Dim(96, 1), words=words)
    (launch,) = products.matmul(
        device.target, side, side, Epilogue(value="sum", rank="(x)", output=Array.zeros([96, 96]))
    )
    compiled = device.compile(kernel_source(launch, "cpu", device.target))
    (file := tmp_path / "kernel.so").write_bytes(compiled.library.code)
    assert (
        len(
            re.findall(
                instruction, objdump(file, "-d", "--mattr=+bf16,+dotprod" if architecture == "aarch64" else "-C")
            )
        )
        >= 8
    )


def test_arms_atomics_need_no_library_of_the_compilers(monkeypatch):
    """Clang would call one if it had found gcc, or as here its own."""
    monkeypatch.setattr(toolchains, "_COMMON", (*toolchains._COMMON, "--rtlib=compiler-rt"))
    toolchain = Toolchain("aarch64", "linux", "cortex-a72")
    assert b"__aarch64_" not in toolchain.build(toolchain.pool_text())


@pytest.mark.parametrize("processor", ["cortex-a72", "neoverse-n1", "apple-m1"])
def test_a_product_fills_neons_registers_without_spilling(processor, tmp_path):
    device = CPUDevice(Toolchain("aarch64", "linux", processor))
    side = Matrix(Array.zeros([384, 384]), Dim(384, 384), Dim(384, 1))
    epilogue = Epilogue(value="sum", rank="(x)", output=Array.zeros([384, 384]))
    (launch,) = products.matmul(device.target, side, side, epilogue)
    (file := tmp_path / "kernel.so").write_bytes(
        device.compile(kernel_source(launch, "cpu", device.target)).library.code
    )
    blocks = re.split(r"\t(?:b|b\.\w+|[ct]bn?z)\t", objdump(file, "-d"))
    block = max(blocks, key=lambda block: block.count("fmla"))
    loop = block[block.index("fmla") :]
    assert len({*re.findall(r"fmla\s+(v\d+)", loop)}) >= 20
    assert not re.findall(r"q\d+, \[sp", loop)


def test_a_kernel_reads_its_sizes_once(tmp_path):
    """A call at each use would spill the registers of inner loops."""
    device = CPUDevice(Toolchain("x86_64", "linux", "haswell"))
    side = Matrix(Array.zeros([96, 96]), Dim(96, 96), Dim(96, 1))
    epilogue = Epilogue(value="sum", rank="(x)", output=Array.zeros([96, 96]))
    (launch,) = products.matmul(device.target, side, side, epilogue)
    compiled = device.compile(kernel_source(launch, "cpu", device.target))
    (file := tmp_path / "kernel.so").write_bytes(compiled.library.code)
    calls = re.findall(r"call.*<(\w+)", objdump(file, "-d"))
    assert calls.count("_veles_size") == len(launch.sizes) > 1
    assert calls.count("veles_work_item") == 2  # one to fill it in


def test_the_emulator_would_refuse_an_instruction_too_new(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # for a core file
    with pytest.raises(RuntimeError, match=f"status {-signal.SIGILL}"):
        CASES[0].check(EmulatedDevice("x86_64", "skylake-avx512", "Haswell-v4", tmp_path))


def test_processors_that_share_a_cache_get_their_own_code(tmp_path, monkeypatch):
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path))
    native, masked, newer = (Toolchain("x86_64", "linux", "haswell") for _ in range(3))
    masked.features = [*masked.features, "-fma"]  # as a virtual machine may report it
    newer.version = "clang 99"
    compiled, devices = [], [CPUDevice(toolchain) for toolchain in (native, masked, newer, native)]
    monkeypatch.setattr(Toolchain, "build_kernels", lambda self, sources: compiled.append(self) or b"code")
    for device in devices:
        device.precompile([("the same source", "name")])
    assert compiled == [native, masked, newer]


def sources_of(flow, device):
    flow.initialize(device)
    units = flow.walk() if isinstance(flow, Workflow) else [flow]
    launches = launches_of(units)
    return {kernel_source(launch, "cpu", device.target) for launch in launches}


def objdump(file, *options):
    if not (program := shutil.which("llvm-objdump")):
        unavailable("llvm-objdump is not installed")
    return subprocess.run([program, *options, file], capture_output=True, text=True, check=True).stdout


def listing(binary, folder):
    """The format, and the names that it exports and imports."""
    (folder / "library").write_bytes(binary)
    options = (
        ["--private-headers"]
        if binary[:2] == b"MZ"
        else ["--macho", "--private-header", "--exports-trie", "--bind", "--lazy-bind"]
    )
    return objdump(folder / "library", *options)


SYSTEMS = [
    ("aarch64", "darwin", "apple-m1", "ARM64"),
    ("x86_64", "win32", "skylake-avx512", "coff-x86-64"),
    pytest.param("x86_64", "darwin", "haswell", "X86_64", marks=pytest.mark.sweep),
    pytest.param("x86_64", "win32", "x86-64", "coff-x86-64", marks=pytest.mark.sweep),
    pytest.param("aarch64", "win32", "cortex-a76", "coff-arm64", marks=pytest.mark.sweep),
]


@pytest.mark.parametrize(("architecture", "system", "processor", "form"), SYSTEMS)
def test_a_network_and_the_pool_link_for_other_systems(architecture, system, processor, form, tmp_path):
    toolchain, device = Toolchain(architecture, system, processor), open_device("cpu")
    device.target = replace(device.target, width=toolchain.width)
    sources = sources_of(NETS["cnn"].training(load_dataset("digits").train, steps=1), device)
    assert len(sources) > 20
    pool = listing(toolchain.build(toolchain.pool_text()), tmp_path)
    assert all(word in pool for word in (form, "start", "push", "unfinished", "help", "serve", "veles_work_item"))
    kernels = listing(toolchain.build_kernels([*sources]), tmp_path)
    assert form in kernels
    assert {*re.findall(r"veles_entry_\d+", kernels)} == {*map(toolchains.entry_name, range(len(sources)))}
    # A library for macOS links even if it names what no system has, and leaves that to be looked up.
    assert re.findall(r"flat-namespace +(\w+)", kernels) == ["_veles_work_item"] * (system == "darwin")


@pytest.mark.parametrize(("architecture", "system", "processor", "form"), SYSTEMS)
def test_kernels_in_other_types_link_for_other_systems(architecture, system, processor, form, tmp_path):
    toolchain, device, sources = Toolchain(architecture, system, processor), open_device("cpu"), set()
    device.target = replace(device.target, width=toolchain.width)
    for case in TYPE_CASES[0], TYPE_CASES[4]:
        unit = case.make()
        unit.input = Array.zeros(case.inputs["input"])
        sources |= sources_of(unit, device)
    assert {name for source in sources for name in wide_types_in(source)} == {"float64", "int64"}
    kernels = listing(toolchain.build_kernels([*sources]), tmp_path)
    assert form in kernels
    assert {*re.findall(r"flat-namespace +_(\w+)", kernels)} <= {"veles_work_item", *builtins.LIBM}


def test_windows_has_every_function_that_kernels_may_import():
    """By the lists of exports that come with the compiler."""
    lists = Path(ziglang.__file__).parent / "lib/libc/mingw/lib-common"
    for library, files in {
        "kernel32.dll": "kernel32.def*",
        "ntdll.dll": "ntdll*.def*",
        "ucrtbase.dll": "ucrtbase*",
    }.items():
        exported = {word for file in lists.glob(files) for word in re.findall(r"\w+", file.read_text())}
        assert set(toolchains._WINDOWS_IMPORTS[library]) <= exported


def test_intels_slow_bfloat16_instruction_goes_unused():
    assert Toolchain("x86_64", "linux", "sapphirerapids").dot_types == {"uint8"}
