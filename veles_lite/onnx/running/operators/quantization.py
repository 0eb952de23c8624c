"""Linear quantization to 8 bits. The compiler finds the bytes under these products: see compiler/byte_products.py."""

import numpy as np

from veles_lite import ops
from veles_lite.onnx.file import Graph, dtype_of
from veles_lite.onnx.refusals import RefusalError
from veles_lite.onnx.running.calls import Call, computes
from veles_lite.onnx.running.operators.windows import convolution
from veles_lite.onnx.running.tensors import Tensor, reshaped, spread, type_name
from veles_lite.onnx.windows import AUTO_PADS
from veles_lite.ops.graph import FLOAT, INT, DType, Value
from veles_lite.ops.pending import channels_first, channels_last, under_transpose

_ONNXRUNTIME = "com.microsoft"
"""The domain of the operators that its quantizer writes where the standard has none."""


def quantized_weights(graph: Graph) -> set[str]:
    """The second operands of products whose operands are both dequantized. Folding them would hide their bytes."""
    dequantized = {name for node in graph.nodes if node.kind == "DequantizeLinear" for name in node.outputs}
    products = (node for node in graph.nodes if node.kind in ("MatMul", "Gemm", "Conv"))
    return {name for node in products if dequantized.issuperset(node.inputs[:2]) for name in node.inputs[1:2]}


@computes("QuantizeLinear", precision=[0, 1])
def _quantize(call: Call) -> Tensor:
    dtype = dtype_of(call["output_dtype"] or 2) if call[2] is None else call[2].dtype
    operands = call.value(0), _lined_up(call, 1), _lined_up(call, 2)
    return under_transpose(lambda x, scale, zero: _levels(x / scale, zero, dtype), operands)


@computes("DequantizeLinear", output_dtype=[0, 1])
def _dequantize(call: Call) -> Tensor:
    operands = call.value(0), _lined_up(call, 1), _lined_up(call, 2)
    return under_transpose(lambda x, scale, zero: (x.astype(FLOAT) - zero) * scale, operands)


@computes("MatMulInteger")
def _integer_product(call: Call) -> Tensor:
    return _centered(call, 0, 2, axis=-2) @ _centered(call, 1, 3, axis=-1)


@computes("QLinearMatMul")
def _quantized_product(call: Call) -> Tensor:
    sums = _centered(call, 0, 2, axis=-2) @ _centered(call, 3, 5, axis=-1)
    return _requantized(call, sums, _along(call.value(1), -2, call[0].ndim) * call.value(4), 6)


@computes("ConvInteger", auto_pad=AUTO_PADS)
def _integer_convolution(call: Call) -> Tensor:
    return channels_first(convolution(call, _centered(call, 0, 2, axis=1), _centered(call, 1, 3, axis=0)))


@computes("QLinearConv", auto_pad=AUTO_PADS)
def _quantized_convolution(call: Call) -> Tensor:
    sums = convolution(call, _centered(call, 0, 2, axis=1), _centered(call, 3, 5, axis=0))
    sums = sums if call[8] is None else sums + call.value(8)
    return channels_first(_requantized(call, sums, call.value(1) * call.value(4), 6))


@computes("QGemm", _ONNXRUNTIME)
def _quantized_gemm(call: Call) -> Tensor:
    a, b = _centered(call, 0, 2, axis=0), _centered(call, 3, 5, axis=0 if call["transB"] else 1)
    sums = (a.T if call["transA"] else a) @ (b.T if call["transB"] else b)
    sums = sums if call[6] is None else sums + call.value(6)
    scale = call.value(1) * call.value(4) * (1.0 if call["alpha"] is None else call["alpha"])
    return sums.astype(FLOAT) * scale if call[7] is None else _requantized(call, sums, scale, 7)


@computes("QLinearAdd QLinearMul", _ONNXRUNTIME)
def _quantized_arithmetic(call: Call) -> Tensor:
    function = ops.add if call.kind == "QLinearAdd" else ops.multiply
    return _quantized(call, under_transpose(function, [_dequantized(call, 0), _dequantized(call, 3)]), 6)


@computes("QLinearSigmoid", _ONNXRUNTIME)
def _quantized_sigmoid(call: Call) -> Tensor:
    return _quantized(call, under_transpose(ops.sigmoid, [_dequantized(call, 0)]), 3)


@computes("QLinearGlobalAveragePool", _ONNXRUNTIME, channels_last=[0])
def _quantized_average(call: Call) -> Tensor:
    x = channels_last(_dequantized(call, 0))
    return _quantized(call, channels_first(ops.mean(x, tuple(range(1, x.ndim - 1)), keepdims=True)), 3)


def _dequantized(call: Call, place: int) -> Value:
    """An input that is followed by its one scale and zero point."""
    x, scale = _centered(call, place, place + 2, axis=0), reshaped(call.value(place + 1), ())
    y: Value = under_transpose(lambda x: x.astype(FLOAT) * scale, [x])
    return y


def _quantized(call: Call, y: Value, scale_place: int) -> Value:
    """In the type of the first input, by the scale at this place and the zero point after it."""
    scale, zero = (reshaped(call.value(scale_place + i, ops.asarray(0)).astype(FLOAT), ()) for i in (0, 1))
    levels: Value = under_transpose(lambda y: _levels(y / scale, zero, call[0].dtype), [y])
    return levels


def _centered(call: Call, place: int, zero_place: int, axis: int) -> Value:
    """An input less its zero point, in int32. A vector of zero points goes along this axis."""
    x, zero = call.value(place), call.value(zero_place, ops.asarray(0)).astype(INT)
    centered: Value = under_transpose(lambda x, zero: x.astype(INT) - zero, [x, _along(zero, axis, x.ndim)])
    return centered


def _requantized(call: Call, sums: Value, own_scale: Value, scale_place: int) -> Value:
    scale, zero = own_scale / call.value(scale_place), call.value(scale_place + 1)
    return _levels(sums.astype(FLOAT) * scale, zero.astype(FLOAT), zero.dtype)


def _levels(steps: Value, zero: Value, dtype: DType) -> Value:
    if dtype.name not in ("int8", "uint8", "int16", "uint16"):
        raise RefusalError(f"to {type_name(dtype)}")
    return ops.clip(ops.round(steps) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def _along(given: Value, axis: int, rank: int) -> Value:
    lined_up: Value = (
        reshaped(given, ()) if given.size == 1 else spread(given, axis, rank) if given.ndim == 1 else given
    )
    return lined_up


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
