"""Operations in TF32, bfloat16 and int8. Only the compiler's passes make them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from veles_lite.array import Values
from veles_lite.ops.convolution import Conv
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import FLOAT, Node, Operation
from veles_lite.ops.products import MatMul
from veles_lite.ops.window import Axis, Window


def _round_to_bfloat16(x: Values) -> Values:
    import ml_dtypes  # slow to import

    return x.astype(FLOAT).astype(ml_dtypes.bfloat16)


ROUND_TO_BFLOAT16 = Elementwise("round_to_bfloat16", _round_to_bfloat16)


def _round_to_tf32(x: Values) -> Values:
    bits = np.where(np.isnan(x), np.nan, x).astype(FLOAT).view(np.uint32)
    rounded: Values = np.asarray((bits + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(FLOAT)
    return rounded


ROUND_TO_TF32 = Elementwise("round_to_tf32", _round_to_tf32)


@dataclass(frozen=True)
class IntegerMatMul(MatMul):
    """Of bytes, whose exact sums it gives as int32. Both operands have their K, a multiple of 4, side by side."""

    def compute(self, node: Node, *inputs: Values) -> Values:
        return super().compute(node, *(operand.astype(float) for operand in inputs[:2]), *inputs[2:])


@dataclass(frozen=True)
class IntegerConv(Conv):
    """The same for a convolution, with its weights' filters first. Its third input is what pads each sample."""

    def compute(self, node: Node, *inputs: Values) -> Values:
        x, weights, padding = (operand.astype(float) for operand in inputs)
        weights = np.moveaxis(weights, 0, -1)
        totals = weights.reshape(-1, weights.shape[-1]).sum(axis=0)
        sums: Values = super().compute(node, x - padding, weights) + padding * totals
        return sums


@dataclass(frozen=True)
class Unfold(Operation):
    """For each target column of the axis: the channels under all its taps, side by side, and then zeros.

    A second input is what pads each sample, in place of zeros.
    """

    axis: Axis

    def compute(self, node: Node, *inputs: Values) -> Values:
        (x, *padding), taps, shape = inputs, self.axis.taps, node.outputs[0].shape
        outside = padding[0].astype(x.dtype).reshape(-1, *[1] * x.ndim) if padding else x.dtype.type(0)
        is_inside = (taps >= 0) & (taps < self.axis.source)
        runs = np.where(is_inside[:, :, None], x.take(taps, axis=-2, mode="clip"), outside).reshape(*shape[:-1], -1)
        return np.pad(runs, [*[(0, 0)] * (x.ndim - 1), (0, shape[-1] - runs.shape[-1])])


@dataclass(frozen=True)
class LargestBytes(Operation):
    """A max pool of bytes, whose channels are a multiple of 4."""

    window: Window

    def compute(self, node: Node, *inputs: Values) -> Values:
        (x,) = inputs
        largest: Values = self.window.patches(x, np.iinfo(x.dtype).min).max(axis=(3, 4))
        return largest.reshape(node.outputs[0].shape)
