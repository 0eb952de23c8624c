"""The devices that tests run on, by label."""

import os
import sys
from dataclasses import replace
from functools import cache

import pytest

from tests import cuda_glue
from veles_lite import DeviceError, VelesError, open_device
from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.devices.cpu.toolchain import Toolchain, host_toolchain
from veles_lite.models.pretrained.folder import downloaded

COMPILING = True
"""False in `make check`."""
KERNEL_BACKENDS = ["cpu", "opencl", "cuda"]
EVERY_BACKEND = ["numpy", *KERNEL_BACKENDS]
# One backend for CPU shapes and one for GPU shapes. Both check more than PoCL, and compile three times as fast.
EVERY_SHAPE = ["cpu", "cuda"]

GPU = {"shapes": "gpu", "width": 1, "group_limit": 256, "local_memory": 32768}
# Shapes forced onto a device, whatever its own are.
FORCED = {
    "cpu-width16": {"width": 16, "cores": 40},  # work is cut finer for many cores
    "cpu-width8": {"width": 8},
    "cpu-width4": {"width": 4},
    "opencl-width16": {"shapes": "cpu", "width": 16},
    "opencl-width8": {"shapes": "cpu", "width": 8},
    "opencl-width4": {"shapes": "cpu", "width": 4},
    "opencl-gpu": GPU,
    "opencl-gpu64": GPU | {"group_limit": 64},
    "opencl-gpu1": GPU | {"group_limit": 1},
}
CPU_SHAPES = [label for label in FORCED if "width" in label]


def random_runs(quick, long):
    """Pairs of a label and a number of examples: a few in each shape, and a sweep on all."""
    sweeps = [pytest.param(label, long, marks=pytest.mark.sweep) for label in [*FORCED, "cuda"]]
    return [(label, quick) for label in EVERY_SHAPE] + sweeps


def unavailable(reason):
    """What is missing is a failure in CI, and elsewhere a skip."""
    if os.environ.get("CI"):
        pytest.fail(f"CI must run this: {reason}")
    pytest.skip(reason)


def require_the_hub():
    try:
        downloaded("sentence-transformers/all-MiniLM-L6-v2")
    except VelesError as error:
        unavailable(str(error))


@cache
def open_backend(label):
    if not (COMPILING or label.startswith("numpy")):
        pytest.skip("it needs a compiler")
    if label.startswith("cuda") and (reason := cuda_glue.provide_a_driver()):
        unavailable(reason)
    try:
        device = open_device(label.partition("-")[0])
    except DeviceError as error:
        unavailable(str(error))
    if label == "cpu-width8" and "+avx2" in host_toolchain().features:
        device = CPUDevice(Toolchain("x86_64", sys.platform, "haswell"))  # AVX2 alone, with its 16 registers
    if label == "cuda-bindings":
        from veles_lite.devices.cuda import device as cuda
        from veles_lite.devices.cuda.drivers import Bindings

        device = cuda.CUDADevice(0, Bindings)
    if label in FORCED:
        device.target = replace(device.target, **FORCED[label])
    return device
