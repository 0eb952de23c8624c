"""What a graph is compiled with."""

from dataclasses import dataclass, field

from numpy.typing import DTypeLike

from veles_lite.compiler.constants import Constants
from veles_lite.compiler.precision import Precision
from veles_lite.devices.device import Device
from veles_lite.ops.graph import FLOAT


@dataclass
class Options:
    device: Device
    fuse: bool = True
    dtype: DTypeLike = FLOAT
    """If it is float64, all floats of the trace are."""
    constants: Constants = field(default_factory=Constants)
    precision: Precision = "float32"
    free: tuple[int, ...] = ()
    """The markers of the sizes that it leaves free. See kernels/free_sizes.py."""
