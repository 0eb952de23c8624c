"""Files in float16 or bfloat16 are computed in float32, so they are widened as they are read."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from veles_lite.onnx.file import dtype_of, values_of
from veles_lite.ops.graph import DType

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_NAMING_A_TYPE = ("to", "dtype", "output_dtype", "output_datatype", "softmax_precision", "stash_type")


def float16_ports(model: ModelProto) -> frozenset[str]:
    ports = (*model.graph.input, *model.graph.output)
    return frozenset(port.name for port in ports if port.type.tensor_type.elem_type == TensorProto.FLOAT16)


def half_outputs(model: ModelProto) -> dict[str, DType]:
    types = {port.name: port.type.tensor_type.elem_type for port in model.graph.output}
    return {name: dtype_of(code) for name, code in types.items() if code in _HALVES}


def widened(x: Any) -> Any:
    return (
        x.astype(np.float32)
        if isinstance(x, np.ndarray | np.generic) and x.dtype.name in ("float16", "bfloat16")
        else x
    )


def widen_float16(model: ModelProto) -> None:
    _widen_graph(model.graph)
    for function in model.functions:
        _widen_nodes(function.node)


def _widen_graph(graph: GraphProto) -> None:
    for tensor in graph.initializer:
        _widen_tensor(tensor)
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type in _HALVES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    _widen_nodes(graph.node)


def _widen_nodes(nodes: Iterable[NodeProto]) -> None:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.type == attribute.TENSOR:
            _widen_tensor(attribute.t)
        elif attribute.type == attribute.GRAPH:
            _widen_graph(attribute.g)
        elif attribute.name in _NAMING_A_TYPE and attribute.i in _HALVES:
            attribute.i = TensorProto.FLOAT


def _widen_tensor(tensor: TensorProto) -> None:
    if tensor.data_type in _HALVES:
        tensor.CopyFrom(numpy_helper.from_array(values_of(tensor).astype(np.float32), tensor.name))
