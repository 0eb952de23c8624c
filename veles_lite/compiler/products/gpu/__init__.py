"""Products in local-memory tiles, for OpenCL GPUs and CUDA alike. The kernels are in ocl/gpu/."""

from veles_lite.compiler.products.gpu.products import correlate, matmul, weight_gradient

__all__ = ["correlate", "matmul", "weight_gradient"]
