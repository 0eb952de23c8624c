"""The sums of products behind convolutions and dense layers, planned as launches for each kind of device."""

from collections.abc import Iterator

from veles_lite.array import Array
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch
from veles_lite.units.products import cpu, depthwise, gpu
from veles_lite.units.products.geometry import Correlation
from veles_lite.units.products.operands import Images, Matrix, Result


def matmul(target: Target, left: Matrix, right: Matrix, result: Result, depth_per_sample: int = 0) -> Iterator[Launch]:
    """left × right. With `depth_per_sample` the depth runs over the batch, and stops after the live samples."""
    plan = cpu.matmul if target.shapes == "cpu" else gpu.matmul
    return plan(target, left, right, result, depth_per_sample)


def correlate(
    target: Target, geometry: Correlation, source: Images, weights: Array, result: Result
) -> Iterator[Launch]:
    """The correlation's target, from its source and weights."""
    if geometry.depthwise:
        return depthwise.correlate(target, geometry, source, weights, result)
    if geometry.pointwise and not (source.pool or result.images.pool):
        matrix = Matrix(weights, geometry.channels, geometry.filters, transposed=geometry.filter_step > 1)
        return matmul(target, Matrix.of(source.values, geometry.channels), matrix, result)
    plan = cpu.correlate if target.shapes == "cpu" else gpu.correlate
    return plan(target, geometry, source, weights, result)


def weight_gradient(
    target: Target, geometry: Correlation, source: Images, delta: Images, live: Array, gradient: Array
) -> Iterator[Launch]:
    """Each source patch times its target pixel's delta, summed over live samples. The geometry must not upsample."""
    if geometry.depthwise:
        return depthwise.weight_gradient(target, geometry, source, delta, live, gradient)
    plan = cpu.weight_gradient if target.shapes == "cpu" else gpu.weight_gradient
    return plan(target, geometry, source, delta, live, gradient)
