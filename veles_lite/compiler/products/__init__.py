"""The sums of products behind convolutions and dense layers, planned as launches for each kind of device."""

from collections.abc import Iterator
from dataclasses import replace

from veles_lite.array import Array
from veles_lite.compiler.layouts import Dim
from veles_lite.compiler.products import cpu, gpu
from veles_lite.compiler.products.cpu import grouped
from veles_lite.compiler.products.geometry import Correlation
from veles_lite.compiler.products.gpu import depthwise
from veles_lite.compiler.products.operands import Epilogue, Images, Matrix, is_bfloat16
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch
from veles_lite.ops.products import MatMul

_WHOLE = MatMul()


def matmul(
    target: Target,
    left: Matrix,
    right: Matrix,
    epilogue: Epilogue,
    live: Array | None = None,
    op: MatMul = _WHOLE,
    *,
    pairs: bool = False,
) -> Iterator[Launch]:
    """left × right. The `op` says how `live` tells the padding. With `pairs`, a CPU multiplies them as bfloat16."""
    plan = gpu.matmul if target.shapes == "gpu" else cpu.paired_matmul if pairs else cpu.matmul
    return plan(target, left, right, replace(epilogue, live=live), op)


def is_grouped_on_lanes(target: Target, geometry: Correlation, *operands: Images, pools: bool = False) -> bool:
    """Whether a vector has filters of several groups. An epilogue's line is then a whole pixel."""
    if target.shapes == "gpu":
        return geometry.depthwise
    return grouped.fits(target, geometry) and not (pools or any(operand.pool for operand in operands))


def correlate(
    target: Target, geometry: Correlation, source: Images, weights: Array, epilogue: Epilogue
) -> Iterator[Launch]:
    """The correlation's target, from its source and weights."""
    if is_grouped_on_lanes(target, geometry, source, pools=epilogue.pool is not None):
        on_lanes = grouped.correlate if target.shapes == "cpu" else depthwise.correlate
        return on_lanes(target, geometry, source, weights, epilogue)
    if geometry.pointwise and not (source.pool or epilogue.pool):
        channels, pixels = geometry.channels, geometry.batch * geometry.y.source * geometry.x.source
        left = Matrix(source.values, Dim(pixels, channels), Dim(channels, 1), words=source.words)
        dims = Dim(channels, geometry.channel_step), Dim(geometry.filters, geometry.filter_step)
        return matmul(
            target, left, Matrix(weights, *dims, words=source.words), epilogue, pairs=is_bfloat16(source.values)
        )
    plan = cpu.correlate if target.shapes == "cpu" else gpu.correlate
    return plan(target, geometry, source, weights, epilogue)


def weight_gradient(
    target: Target, geometry: Correlation, source: Images, delta: Images, gradient: Array
) -> Iterator[Launch]:
    """Each source patch times its target pixel's delta, summed over the samples. The geometry must not upsample."""
    if is_grouped_on_lanes(target, geometry, source, delta):
        on_lanes = grouped.weight_gradient if target.shapes == "cpu" else depthwise.weight_gradient
        return on_lanes(target, geometry, source, delta, gradient)
    plan = cpu.weight_gradient if target.shapes == "cpu" else gpu.weight_gradient
    return plan(target, geometry, source, delta, gradient)
