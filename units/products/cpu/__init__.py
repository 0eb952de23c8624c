"""Products in register tiles, for CPUs. The kernels are in ocl/cpu/."""

from veles_lite.units.products.cpu.correlate import correlate
from veles_lite.units.products.cpu.matmul import matmul
from veles_lite.units.products.cpu.weight_gradient import weight_gradient

__all__ = ["correlate", "matmul", "weight_gradient"]
