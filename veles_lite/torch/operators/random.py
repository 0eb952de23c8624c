"""Dropout."""

from veles_lite import ops
from veles_lite.ops.graph import Value
from veles_lite.torch.operators.table import computes


@computes("native_dropout")
def _dropout(x: Value, probability: float, training: bool | None) -> list[Value]:
    if training is False or not probability:
        return [x, ops.ones(x.shape, ops.bool)]
    stays = ops.uniform(x.shape) >= round(probability * 2**24) / 2**24
    return [ops.where(stays, x * (1 / (1 - probability)), 0), stays]


computes("dropout")(lambda x, probability, training: _dropout(x, probability, training)[0])
