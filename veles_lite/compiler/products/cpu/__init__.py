"""Products in register tiles, for CPUs. The kernels are in ocl/cpu/.

Where several kernels can make a product, the one with the fewest estimated cycles per sample and group does.
"""

from collections.abc import Iterator

from veles_lite.array import Array
from veles_lite.compiler.products.cpu import by_offsets, dense_correlation, dense_gradient, few_filters, winograd
from veles_lite.compiler.products.cpu.matmul import matmul, paired_matmul
from veles_lite.compiler.products.geometry import Correlation
from veles_lite.compiler.products.operands import Epilogue, Images
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch

__all__ = ["correlate", "matmul", "paired_matmul", "weight_gradient"]

CORRELATIONS = (dense_correlation, winograd, few_filters, by_offsets)
GRADIENTS = (dense_gradient, winograd, by_offsets)


def correlate(
    target: Target, geometry: Correlation, source: Images, weights: Array, epilogue: Epilogue
) -> Iterator[Launch]:
    methods = CORRELATIONS[:1] if source.words or target.dtype.kind != "f" else CORRELATIONS
    method = min(methods, key=lambda way: way.correlation_cycles(target, geometry, source, epilogue))
    yield from method.correlate(target, geometry, source, weights, epilogue)


def weight_gradient(
    target: Target, geometry: Correlation, source: Images, delta: Images, gradient: Array
) -> Iterator[Launch]:
    ways = [(1.0, geometry, source, delta)]
    if not geometry.reversed().upsamples:
        # The reversed correlation has the same weight gradient. It pads the other operand, so NaN at a border
        # spreads to other taps than on numpy: it has to be much faster to be worth that.
        ways.append((1.5, geometry.reversed(), delta, source))
    options = [
        (handicap * method.gradient_cycles(target, way, first, second), method, way, first, second)
        for handicap, way, first, second in ways
        for method in GRADIENTS
    ]
    _, method, geometry, source, delta = min(options, key=lambda option: option[0])
    yield from method.weight_gradient(target, geometry, source, delta, gradient)
