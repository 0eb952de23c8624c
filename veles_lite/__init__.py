"""A dataflow workflow engine whose units run on numpy, OpenCL and CUDA."""

import os
from typing import TYPE_CHECKING

# In a checkout, units/, workflows/, ocl/ and cuda/ lie beside this folder; installing moves them inside it.
if not os.path.isdir(os.path.join(__path__[0], "ocl")):
    __path__.append(os.path.dirname(__path__[0]))

from veles_lite.lazy import load_name

if TYPE_CHECKING:
    from veles_lite.array import Array
    from veles_lite.checks import bench, selftest
    from veles_lite.data.files.decoding import imread
    from veles_lite.devices.device import Device, Target
    from veles_lite.errors import BadFormatError, DeviceError, GraphError, VelesError
    from veles_lite.flow.accelerated import AcceleratedUnit, ICUDAUnit, INumpyUnit, IOpenCLUnit
    from veles_lite.flow.descriptions import build_unit
    from veles_lite.flow.drawing import graph
    from veles_lite.flow.gates import Bool
    from veles_lite.flow.kernel_unit import KernelUnit
    from veles_lite.flow.ops_unit import OpsUnit
    from veles_lite.flow.unit import Repeater, Unit
    from veles_lite.flow.workflow import Workflow
    from veles_lite.kernels.launch import Grid, Launch
    from veles_lite.selection import open_device
    from veles_lite.transforms.custom_vjp import custom_vjp
    from veles_lite.transforms.function import jit
    from veles_lite.transforms.grad import grad, value_and_grad
    from veles_lite.transforms.vmap import vmap
    from veles_lite.units.pipelines.pipeline import Pipeline
    from veles_lite.units.pipelines.sink import Sink
    from veles_lite.units.pipelines.source import Source
    from veles_lite.units.pipelines.stages import OnHost

__version__ = "0.1.0"

__all__ = [
    "AcceleratedUnit",
    "Array",
    "BadFormatError",
    "Bool",
    "Device",
    "DeviceError",
    "GraphError",
    "Grid",
    "ICUDAUnit",
    "INumpyUnit",
    "IOpenCLUnit",
    "KernelUnit",
    "Launch",
    "OnHost",
    "OpsUnit",
    "Pipeline",
    "Repeater",
    "Sink",
    "Source",
    "Target",
    "Unit",
    "VelesError",
    "Workflow",
    "bench",
    "build_unit",
    "custom_vjp",
    "grad",
    "graph",
    "imread",
    "jit",
    "open_device",
    "selftest",
    "value_and_grad",
    "vmap",
]


def __getattr__(name: str) -> object:
    return load_name(__name__, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
