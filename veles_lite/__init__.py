"""A dataflow workflow engine whose units run on numpy, OpenCL and CUDA."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

# In a checkout, units/, workflows/, ocl/ and cuda/ lie beside this folder; installing moves them inside it.
if not (Path(__file__).parent / "ocl").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

from veles_lite.array import Array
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
from veles_lite.transforms.function import jit
from veles_lite.transforms.grad import grad, value_and_grad

if TYPE_CHECKING:
    from veles_lite.checks import bench, selftest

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
    "OpsUnit",
    "Repeater",
    "Target",
    "Unit",
    "VelesError",
    "Workflow",
    "bench",
    "build_unit",
    "grad",
    "graph",
    "jit",
    "open_device",
    "selftest",
    "value_and_grad",
]


def __getattr__(name: str) -> object:
    """Those two are built on the units, so they are imported only when asked for."""
    if name not in ("bench", "selftest"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("veles_lite.checks"), name)
