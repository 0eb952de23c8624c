"""An OnnxGraph layer is written as the nodes that it was read from."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, inliner, numpy_helper, version_converter

from veles_lite.errors import VelesError
from veles_lite.onnx.layer import OnnxGraph
from veles_lite.onnx.writing.draft import OPSET, Draft, Term, stored_type, writes
from veles_lite.ops.graph import DType, Value


@writes("onnx_graph")
def _graph(draft: Draft, node: Any, *inputs: Value) -> Term:
    layer, names, at_once = (node.op.settings[key] for key in ("layer", "names", "at_once"))
    if at_once not in (None, 1):
        raise VelesError(f"{layer} can't be exported: its graph takes only batches of {at_once}, and ours are free.")
    model, y, prefix = _converted(layer), node.outputs[0], f"{draft.new_name('graph')}/"
    draft.opsets |= {own.domain: own.version for own in model.opset_import if own.domain not in ("", "ai.onnx")}
    _rename(model.graph, prefix)
    draft.constants += model.graph.initializer
    given, nodes = [draft.last(x) for x in inputs], list[NodeProto]()
    sources = [f"{prefix}sample{place}" for place in range(len(inputs))] if at_once else given
    for source, name, x in zip(sources, names, inputs, strict=True):
        port = layer.file.inputs[name]
        sizes = [*x.shape[1 : None if port.shape is None else len(port.shape)]]
        nodes += _as(draft, source, prefix + name, [-1, *sizes], port.dtype)
    result = f"{prefix}result"
    nodes += model.graph.node
    last = prefix + layer.result
    if layer.channels_last and y.ndim > 2:
        nodes.append(helper.make_node("Transpose", [last], [last := f"{result}:moved"], perm=[0, *range(2, y.ndim), 1]))
    nodes += _as(draft, last, result, [*([] if at_once else [-1]), *y.shape[1:]], stored_type(y.dtype))
    if not at_once:
        draft.nodes += nodes
        return Term(result, y.ndim)
    takes, gives = (
        [helper.make_tensor_value_info(name, _code(stored_type(x.dtype)), x.shape[1:]) for name, x in pairs]
        for pairs in (zip(sources, inputs, strict=True), [(result, y)])
    )
    body = helper.make_graph(nodes, "sample", takes, gives)
    return Term(draft.node("Scan", *given, body=body, num_scan_inputs=len(given)), y.ndim)


def _converted(layer: OnnxGraph) -> ModelProto:
    """What leads to its result, in our operator set."""
    model, (nodes, used) = layer.as_proto(), layer.file.graph.needed([layer.result])
    inputs = [given for given in model.graph.input if given.name in layer.file.inputs]
    for given in (given for given in inputs if given.type.tensor_type.shape.dim):
        given.type.tensor_type.shape.dim[0].dim_param = "batch"
    constants = [tensor for tensor in model.graph.initializer if tensor.name in used]
    outputs = [helper.make_empty_tensor_value_info(layer.result)]
    graph = helper.make_graph([node.proto for node in nodes], "graph", inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=model.opset_import, functions=model.functions)
    try:
        return version_converter.convert_version(inliner.inline_local_functions(model), OPSET)
    except Exception as error:  # it raises every kind
        why = str(error).rpartition("failed: ")[2].splitlines()[0]
        raise VelesError(
            f"{layer} can't be exported: onnx can't bring its graph to operator set {OPSET} ({why})."
        ) from None


def _rename(graph: GraphProto, prefix: str) -> None:
    del graph.value_info[:]
    named: Iterable[Any] = (*graph.input, *graph.output, *graph.initializer)
    for item in named:
        item.name = prefix + item.name
    for place, node in enumerate(graph.node):
        node.name = f"{prefix}{node.name or node.op_type}_{place}"
        for names in (node.input, node.output):
            names[:] = [name and prefix + name for name in names]
        for attribute in (attribute for attribute in node.attribute if attribute.HasField("g")):
            _rename(attribute.g, prefix)


def _as(draft: Draft, source: str, name: str, shape: Sequence[int], dtype: DType) -> list[NodeProto]:
    draft.constants.append(numpy_helper.from_array(np.array(shape, np.int64), f"{name}:shape"))
    return [
        helper.make_node("Reshape", [source, f"{name}:shape"], [f"{name}:shaped"]),
        helper.make_node("Cast", [f"{name}:shaped"], [name], to=_code(dtype)),
    ]


def _code(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)
