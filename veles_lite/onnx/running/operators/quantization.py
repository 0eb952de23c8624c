"""Linear quantization to 8 bits. The products run in float32, so such a file is smaller here, but no faster."""

import numpy as np

from veles_lite import ops
from veles_lite.onnx.file import dtype_of
from veles_lite.onnx.refusals import RefusalError
from veles_lite.onnx.running.calls import Call, computes
from veles_lite.onnx.running.tensors import Tensor, along, reshaped, spread, type_name
from veles_lite.ops.graph import FLOAT, INT, Value

# So many products of two bytes add up exactly in float32.
_EXACT_TERMS = 256


@computes("QuantizeLinear", precision=[0, 1])
def _quantize(call: Call) -> Tensor:
    dtype = dtype_of(call["output_dtype"] or 2) if call[2] is None else call[2].dtype
    if dtype.name not in ("int8", "uint8"):
        raise RefusalError(f"to {type_name(dtype)}")
    steps = ops.round(call.value(0) / _lined_up(call, 1)) + _lined_up(call, 2)
    return ops.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


@computes("DequantizeLinear", output_dtype=[0, 1])
def _dequantize(call: Call) -> Tensor:
    return (call.value(0).astype(FLOAT) - _lined_up(call, 2)) * _lined_up(call, 1)


@computes("MatMulInteger")
def _integer_product(call: Call) -> Tensor:
    rows, columns = (call.value(place, ops.asarray(0)).astype(FLOAT) for place in (2, 3))
    a, b = call.value(0) - (rows[:, None] if rows.ndim == 1 else rows), call.value(1) - columns
    cuts = [slice(start, start + _EXACT_TERMS) for start in range(0, a.shape[-1], _EXACT_TERMS)]
    first, *others = ((a[..., cut] @ b[along(max(0, b.ndim - 2), cut)]).astype(INT) for cut in cuts)
    return sum(others, first)


def _lined_up(call: Call, place: int) -> Value:
    """A scale or a zero point: for the tensor, for an axis, or for blocks along one."""
    given = call.value(place, ops.asarray(0)).astype(FLOAT)
    if given.size == 1:
        given = reshaped(given, ())
    elif call["block_size"]:
        axis = call.axis()
        given = ops.take(given, np.arange(call[0].shape[axis]) // call["block_size"], axis)
    else:
        given = spread(given, call.axis(), call[0].ndim)
    lined_up: Value = given
    return lined_up
