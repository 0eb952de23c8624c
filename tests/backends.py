"""The devices that tests run on, by label."""

import os
from dataclasses import replace
from functools import cache

import cuda_glue
import pytest

from veles_lite import DeviceError, open_device

KERNEL_BACKENDS = ["opencl", "opencl-gpu", "cuda"]
EVERY_BACKEND = ["numpy", *KERNEL_BACKENDS]

GPU = {"shapes": "gpu", "width": 1, "group_limit": 256, "local_memory": 32768}
# Shapes forced onto an OpenCL device, whatever its own are.
FORCED = {
    "opencl-width16": {"shapes": "cpu", "width": 16},
    "opencl-width8": {"shapes": "cpu", "width": 8},
    "opencl-width4": {"shapes": "cpu", "width": 4},
    "opencl-gpu": GPU,
    "opencl-gpu64": GPU | {"group_limit": 64},
    "opencl-gpu1": GPU | {"group_limit": 1},
}
# Compiling is what tests spend their time on. `make test` is thorough on these, and samples the other shapes.
MAIN = ["opencl-width16", "opencl-gpu", "cuda"]


def random_runs(quick, long):
    """Pairs of a label and a number of examples: a few on the main backends, and a sweep on all."""
    sweeps = [pytest.param(label, long, marks=pytest.mark.sweep) for label in [*FORCED, "cuda"]]
    return [(label, quick) for label in MAIN] + sweeps


def unavailable(reason):
    """What is missing is a failure in CI, and elsewhere a skip."""
    if os.environ.get("CI"):
        pytest.fail(f"CI must run this: {reason}")
    pytest.skip(reason)


@cache
def open_backend(label):
    if label == "cuda" and (reason := cuda_glue.provide_a_driver()):
        unavailable(reason)
    try:
        device = open_device(label.partition("-")[0])
    except DeviceError as error:
        unavailable(str(error))
    if label in FORCED:
        device.target = replace(device.target, **FORCED[label])
    return device
