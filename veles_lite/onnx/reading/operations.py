"""ONNX's operators in terms of ours. A node that no layer takes is read by these."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from veles_lite import ops
from veles_lite.onnx.reading.builder import Builder, Flow, Node, computes
from veles_lite.onnx.reading.tracing import Function, operands_of, traced, without
from veles_lite.onnx.reading.views import MixingError, View
from veles_lite.onnx.refusals import RefusalError
from veles_lite.ops import Value
from veles_lite.ops.graph import BOOL, FLOAT, INT


def _chained(function: Function) -> Function:
    return lambda *values: functools.reduce(function, values)


def _truncated_remainder(a: Value, b: Value) -> Value:
    return ops.sign(a) * (abs(a) % abs(b))


_ELEMENTWISE: dict[str, Function] = {
    **{name: getattr(ops, name.lower()) for name in ("Abs", "Add", "Ceil", "Cos", "Equal", "Exp", "Floor", "Greater")},
    **{name: getattr(ops, name.lower()) for name in ("Less", "Log", "Round", "Sign", "Sqrt", "Where")},
    **{"Sub": ops.subtract, "Mul": ops.multiply, "Neg": ops.negative, "IsNaN": ops.isnan},
    **{"LessOrEqual": ops.less_equal, "GreaterOrEqual": ops.greater_equal},
    **{"And": ops.logical_and, "Or": ops.logical_or, "Not": ops.logical_not, "BitwiseNot": ops.invert},
    **{"BitwiseAnd": ops.bitwise_and, "BitwiseOr": ops.bitwise_or, "BitwiseXor": ops.bitwise_xor},
    **{"Max": _chained(ops.maximum), "Min": _chained(ops.minimum), "Sum": _chained(ops.add)},
    "Xor": lambda a, b: a.astype(BOOL) ^ b.astype(BOOL),
    "Div": lambda a, b: a / b if a.dtype == FLOAT else (a - _truncated_remainder(a, b)) // b,
    "Mean": lambda *values: _chained(ops.add)(*values) / len(values),
    "Reciprocal": lambda x: 1 / x,
    "Tan": lambda x: ops.sin(x) / ops.cos(x),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Mish": lambda x: x * ops.tanh(ops.softplus(x)),
}
_REDUCTIONS: dict[str, Callable[..., Value]] = {
    **{f"Reduce{name}": getattr(ops, name.lower()) for name in ("Sum", "Max", "Min", "Prod", "Mean", "LogSumExp")},
    "ReduceL1": lambda x, axes, keepdims: ops.sum(abs(x), axes, keepdims=keepdims),
    "ReduceSumSquare": lambda x, axes, keepdims: ops.sum(x * x, axes, keepdims=keepdims),
    "ReduceL2": lambda x, axes, keepdims: ops.sqrt(ops.sum(x * x, axes, keepdims=keepdims)),
    "ReduceLogSum": lambda x, axes, keepdims: ops.log(ops.sum(x, axes, keepdims=keepdims)),
}
_TYPES = {TensorProto.FLOAT: FLOAT, TensorProto.DOUBLE: FLOAT, TensorProto.INT32: INT, TensorProto.INT64: INT}
_TYPES |= {TensorProto.BOOL: BOOL, TensorProto.INT8: np.dtype(np.int8), TensorProto.UINT8: np.dtype(np.uint8)}


@computes(" ".join(_ELEMENTWISE))
def _elementwise(builder: Builder, node: Node) -> Flow:
    return traced(builder, _ELEMENTWISE[node.kind], operands_of(node))


@computes("Pow")
def _power(builder: Builder, node: Node) -> Flow:
    base, exponent = operands_of(node)
    if base.dtype.kind != "f":
        raise RefusalError("on integers")
    return traced(builder, ops.power, [base, exponent])


@computes("Mod", fmod=[0, 1])
def _remainder(builder: Builder, node: Node) -> Flow:
    return traced(builder, _truncated_remainder if node.attributes.get("fmod") else ops.remainder, operands_of(node))


@computes("Cast", "saturate round_mode", to=[*_TYPES])
def _cast(builder: Builder, node: Node) -> Flow:
    return traced(builder, lambda x: x.astype(_TYPES[node.attributes["to"]]), operands_of(node))


@computes(" ".join(_REDUCTIONS), "axes keepdims noop_with_empty_axes")
def _reduce(builder: Builder, node: Node) -> Flow:
    x, axes, reduce = node.flow(whole=True), [*node.given(1, "axes", [])], _REDUCTIONS[node.kind]
    axes = axes or ([] if node.attributes.get("noop_with_empty_axes") else [*range(len(x.shape))])
    y = traced(builder, lambda x, *axes: reduce(x, axes, keepdims=True).astype(x.dtype), [x], *axes)
    return y if node.attributes.get("keepdims", 1) else without(y, axes)


@computes("ArgMax ArgMin", "axis keepdims select_last_index")
def _first(builder: Builder, node: Node) -> Flow:
    find = functools.partial(ops.argmax if node.kind == "ArgMax" else ops.argmin, keepdims=True)

    def last(x: Value, axis: int) -> Value:
        return x.shape[axis] - 1 - find(ops.flip(x, axis), axis)

    axis = node.attributes.get("axis", 0)
    y = traced(builder, last if node.attributes.get("select_last_index") else find, operands_of(node), axis)
    return y if node.attributes.get("keepdims", 1) else without(y, [axis])


@computes("MatMul")
def _matmul(builder: Builder, node: Node) -> Flow:
    a, b = operands_of(node)
    vectors = [axis for axis, operand in ((-2, a), (-1, b)) if len(operand.shape) == 1]
    if a.dtype.kind != "f":
        raise RefusalError("on integers")
    if -1 in vectors:
        b = replace(b, view=View((*b.view.axes, ()))) if isinstance(b, Flow) else b[:, None]
    if -2 in vectors:
        a = replace(a, view=View(((), *a.view.axes))) if isinstance(a, Flow) else a[None]
    if any(isinstance(one, Flow) and one.view.batch_axis in range(len(one.shape))[-2:] for one in (a, b)):
        if not (isinstance(a, Flow) and isinstance(b, np.ndarray) and b.ndim == 2):
            raise MixingError
        return without(traced(builder, lambda x, _: x @ b, [a], -1, moves=True), vectors)
    return without(traced(builder, ops.matmul, [a, b], moves=True), vectors)


@computes("GatherElements", "axis")
def _gather_elements(builder: Builder, node: Node) -> Flow:
    def gather(x: Value, indices: Value, axis: int) -> Value:
        reach = [slice(None if place in (0, axis) else size) for place, size in enumerate(indices.shape)]
        return ops.take_along_axis(x[tuple(reach)], indices, axis)

    return traced(builder, gather, operands_of(node), node.attributes.get("axis", 0))


@computes("ScatterElements", "axis reduction")
def _scatter_elements(builder: Builder, node: Node) -> Flow:
    x, indices, values = operands_of(node)
    axis = node.attributes.get("axis", 0) % len(x.shape)
    if node.attributes.get("reduction") != "add" or x.dtype.kind != "f":
        raise RefusalError("other than to add floats")
    if np.delete(x.shape, axis).tolist() != np.delete(indices.shape, axis).tolist():
        raise RefusalError("into a part of its other axes")
    return traced(builder, ops.scatter_add, [x, indices, values], axis)
