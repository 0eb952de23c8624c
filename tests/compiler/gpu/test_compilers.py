"""The GPU shapes under real GPU compilers. The parity tests also pass each CUDA kernel through NVRTC."""

import importlib.util
import itertools
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from tests.backends import open_backend, unavailable
from tests.compiler.gpu.test_grids import LARGE
from tests.parity.test_parity import FIRST_CASES
from veles_lite import DeviceError
from veles_lite.benchmark import ALL_NETS, NETS
from veles_lite.kernels import program
from veles_lite.kernels.source import kernel_source

pytestmark = pytest.mark.slow

WORKLOADS = [*NETS, "large-conv"]


@pytest.fixture
def gpu_kernels():
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        unavailable("cuda-bindings is not installed")
    return importlib.import_module("benchmarks.gpu_kernels")


def compilations():
    quick = [(workload, "float32", 90) for workload in [*WORKLOADS, "lstm-512"]]
    quick += [("large-conv", p, a) for p in ("tf32", "bfloat16") for a in (80, 90, 120)]
    quick += [("gpt", "tf32", 80), ("gpt", "bfloat16", 120)]
    yield "cnn", "float64", 90
    for case in itertools.product([*ALL_NETS, "large-conv"], ["float32", "tf32", "bfloat16"], [75, 80, 90, 120]):
        if case[1:] not in [("tf32", 75), ("bfloat16", 75)]:
            yield pytest.param(*case, marks=[] if case in quick else [pytest.mark.sweep])


@pytest.mark.parametrize(("workload", "precision", "architecture"), [*compilations()])
def test_the_benchmark_kernels_spill_no_registers(gpu_kernels, workload, precision, architecture):
    launches = list(gpu_kernels.planned_launches(workload, precision))
    if workload in ("gpt", "large-conv") and precision != "float32":
        launches = [
            (unit, launch) for unit, launch in launches if "mma" in kernel_source(launch, "cuda", gpu_kernels.H100)
        ]
    used = {(unit, i): gpu_kernels.resources(launch, architecture) for i, (unit, launch) in enumerate(launches)}
    assert len(used) >= 3
    assert {key: resources for key, resources in used.items() if resources.spilled_bytes} == {}


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
@pytest.mark.parametrize("architecture", [80, 90])
def test_tensor_cores_wait_for_at_most_four_other_instructions(gpu_kernels, precision, architecture):
    launches = [launch for _, launch in gpu_kernels.planned_launches("large-conv", precision)]
    loops = [gpu_kernels.main_loop(launch, architecture) for launch in launches if launch.dynamic_local_bytes]
    assert len(loops) == 3
    for loop in loops:
        assert loop["LDGSTS"] and not loop["LDG"], "cp.async should bring all operands"
        assert loop.total() - loop["HMMA"] <= 4 * loop["HMMA"], loop


def test_a_spill_would_be_noticed(gpu_kernels):
    _, launch = next(gpu_kernels.planned_launches("large-conv"))
    oversized = replace(launch, constants={**launch.constants, "TILE_ROWS": 32, "TILE_COLUMNS": 16, "SLICE": 4})
    assert gpu_kernels.resources(oversized, 90).spilled_bytes > 0


def test_small_layers_still_fill_a_large_gpu(gpu_kernels):
    for unit, launch in gpu_kernels.planned_launches("cnn"):
        if launch.constants.get("FINISHING") is False and not unit.startswith("dense2"):
            assert launch.grid.groups >= 0.7 * gpu_kernels.H100.cores, unit


def test_a_convolution_and_a_batch_norm_move_their_arrays_in_fours(gpu_kernels):
    launches = [pair for pair in gpu_kernels.planned_launches("resnet") if pair[0].startswith(("conv2", "norm2"))]
    large = [
        launch
        for _, launch in launches
        if getattr(launch, "vectors", 0) >= 2**20 or launch.constants.get("FINISHING") is False
    ]
    assert len(large) >= 6
    for launch in large:
        moves = gpu_kernels.global_moves(launch)
        assert moves["ld", 4] > moves["ld", 1]
        assert launch.name == "reduce_lines" or (moves["st", 4] and not moves["st", 1])


def test_a_card_too_old_for_nvrtc_gets_advice(gpu_kernels):
    with pytest.raises(DeviceError, match=r"can't compile for sm_30\. Older cards need NVRTC 12"):
        gpu_kernels.nvrtc.compile_cubin("", 30)


def compile_for_amd(source, doubles=False):
    if not shutil.which("clang"):
        unavailable("clang is not installed")
    flags = "-x cl -cl-std=CL1.2 -target amdgcn-amd-amdhsa -mcpu=gfx803 -nogpulib -O3 -S -Werror=double-promotion"
    result = subprocess.run(["clang", *flags.split(), "-o", "-", "-"], input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search(r"\.amdhsa_kernel ", result.stdout)
    assert doubles or "_f64" not in result.stdout, "it computes in double precision"


@pytest.mark.parametrize(
    "workload",
    [name if name in ("cnn", "lstm", "gpt") else pytest.param(name, marks=pytest.mark.sweep) for name in WORKLOADS],
)
def test_the_benchmark_kernels_compile_for_amd(gpu_kernels, workload):
    for _, launch in gpu_kernels.planned_launches(workload):
        compile_for_amd(kernel_source(launch, "opencl", gpu_kernels.H100))


def test_the_algebra_kernels_keep_their_numbers_in_registers(gpu_kernels):
    launches = {launch.name: launch for _, launch in gpu_kernels.planned_launches(LARGE["algebra"]())}
    for name in ("fourier", "small_systems", "into_strips", "panel", "triangle", "trailing", "out_of_strips"):
        assert not gpu_kernels.resources(launches[name], 90).spilled_bytes, name
        compile_for_amd(kernel_source(launches[name], "opencl", gpu_kernels.H100))


def test_every_units_kernels_compile_for_amd(monkeypatch):
    """The cuda device plans the same shapes. Its kernels are cached by now, which PoCL's may not be."""
    device, sources = open_backend("cuda"), {}

    def in_both_dialects(launch, backend, target):
        source = kernel_source(launch, backend, target)
        if "mma.sync" not in source:
            sources.setdefault(kernel_source(launch, "opencl", target), "float64" in case.needs)
        return source

    monkeypatch.setattr(program, "kernel_source", in_both_dialects)
    for case in FIRST_CASES:
        case.check(device)
    assert len(sources) > len(FIRST_CASES)
    for source, doubles in sources.items():
        compile_for_amd(source, doubles)
