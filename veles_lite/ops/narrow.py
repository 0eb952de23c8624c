"""Operations in TF32, bfloat16 and int8. Only the compiler's passes make them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from veles_lite.array import Values
from veles_lite.ops.convolution import Conv
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import FLOAT, Node
from veles_lite.ops.products import MatMul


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
