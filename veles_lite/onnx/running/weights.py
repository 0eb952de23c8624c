"""Which of a file's initializers are weights, and how they are kept apart from its graph."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from veles_lite.array import Values
from veles_lite.onnx.file import File, Graph, Node
from veles_lite.onnx.gates import CELLS
from veles_lite.onnx.running.support import SHAPE_OPS, unsupported_features
from veles_lite.onnx.running.tensors import Tensor
from veles_lite.ops.pending import transposed

# For each operator, the first of its inputs that are floats, but settings or statistics and not weights.
_SETTINGS = {"Resize": 1, "Upsample": 1, "Range": 0, "OneHot": 1, "Clip": 1, "Pad": 1, "Dropout": 1, "Pow": 1}
_SETTINGS |= {"BatchNormalization": 3, "QuantizeLinear": 1, "DequantizeLinear": 1}
_SETTINGS |= {"QLinearMatMul": 1, "QLinearConv": 1, "com.microsoft.QGemm": 1}
_SETTINGS |= {f"com.microsoft.QLinear{name}": 1 for name in ("Add", "Mul", "Sigmoid", "GlobalAveragePool")}
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu", "BatchNormalization")
# Exporters fill masks with values from minus this down to minus infinity.
_MASKING = 1e4
_MOST_COPIED = 2**22


def untie_initial_values(model: ModelProto, file: File) -> bool:
    """Exporters store equal weights once. All ones or all zeros are equal by chance, so each use gets its own.

    It says whether it changed the model.
    """
    constants, used, copied = file.graph.constants, set[str](), 0
    for node, proto in zip(file.graph.nodes, [*model.graph.node], strict=True):
        for place, name in enumerate(() if node.kind in SHAPE_OPS else node.inputs):
            values, is_an_alias = constants.get(name), node.kind == "Identity" and any(node.outputs)
            if not is_an_alias and (name not in used or values is None or not values.ndim):
                used.add(name)
            elif values is not None and _is_one_value(values) and values.size < _MOST_COPIED - copied:
                own = node.outputs[0] if is_an_alias else f"{name}:{len(model.graph.initializer)}"
                model.graph.initializer.append(numpy_helper.from_array(values, own))
                copied += values.size
                if is_an_alias:
                    model.graph.node.remove(proto)
                    break
                proto.input[place] = own
    return copied > 0


def norms_that_learn(graph: Graph) -> list[Node]:
    """The batch norms whose running statistics are initializers."""
    computed = {*graph.inputs, *graph.producers}
    norms = (node for node in graph.nodes if node.kind == "BatchNormalization" and node.body is None)
    return [node for node in norms if computed.isdisjoint(node.inputs[3:]) and node.attributes.get("spatial", 1)]


def statistics_of(graph: Graph) -> list[str]:
    return [*dict.fromkeys(name for node in norms_that_learn(graph) for name in node.inputs[3:])]


def split_weights(model: ModelProto, file: File) -> tuple[bytes, dict[str, Values]]:
    """The model without the values of its weights and running statistics, and those values as they are stored."""
    graph, (kernels, settings) = file.graph, (_kernels(file.graph), _settings(file.graph) | _scalings(file.graph))
    singles = {
        name for own in graph.with_bodies for node in own.nodes if _is_weighted(own, node) for name in node.inputs
    }
    first_states = {name for node in _all_nodes(graph) if node.kind in CELLS for name in node.inputs[5:7]}
    statistics = {*statistics_of(graph)}

    def is_learned(name: str, values: Values) -> bool:
        if values.dtype.name not in ("float32", "float64") or not values.size:
            return False
        if name in settings:
            return name in statistics
        is_a_scalar = values.size == 1 and not (values.ndim and name in singles)
        is_a_blank_state = name in first_states and not values.any()
        is_a_mask = not -(np.inf if name in singles else _MASKING) < values.min() <= values.max() < np.inf
        return not (is_a_scalar or is_a_blank_state or is_a_mask)

    weights = {
        name: values.transpose(_channels_last(values.ndim)) if name in kernels and values.ndim > 2 else values
        for name, values in graph.constants.items()
        if is_learned(name, values)
    }
    bare = ModelProto(**_fields(model, but="graph"), graph=GraphProto(**_fields(model.graph, but="initializer")))
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            fields = {"name": tensor.name, "dims": [*tensor.dims], "data_type": tensor.data_type}
            bare.graph.initializer.add(**fields, data_location=TensorProto.EXTERNAL)
        else:
            bare.graph.initializer.append(tensor)
    return bare.SerializeToString(), weights


def joined(bare: bytes, file: File, weights: Mapping[str, Values]) -> ModelProto:
    """Puts the weights back into a model from `split_weights`. Those that aren't given are left out."""
    model: ModelProto = ModelProto.FromString(bare)
    values = as_in_the_file(file, weights)
    for tensor in [*model.graph.initializer]:
        if tensor.name in values:
            dtype = np.float64 if tensor.data_type == TensorProto.DOUBLE else np.float32
            tensor.CopyFrom(numpy_helper.from_array(values[tensor.name].astype(dtype), tensor.name))
        elif tensor.name in file.held:
            model.graph.initializer.remove(tensor)
    return model


def as_in_the_file(file: File, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A convolution's are stored as ours are, so that no program has to transpose them."""
    kernels = _kernels(file.graph)
    return {
        name: transposed(w, np.argsort(_channels_last(w.ndim)).tolist()) if name in kernels and w.ndim > 2 else w
        for name, w in weights.items()
    }


def _is_one_value(values: Values) -> bool:
    return values.dtype == np.float32 and values.size > 0 and values.min() == values.max()


def _fields(message: ModelProto | GraphProto, but: str) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name != but}


def _channels_last(rank: int) -> list[int]:
    return [*range(2, rank), 1, 0]


def _all_nodes(graph: Graph) -> list[Node]:
    return [node for own in graph.with_bodies for node in own.nodes]


def _kernels(graph: Graph) -> set[str]:
    return {name for node in _all_nodes(graph) if node.kind in ("Conv", "ConvTranspose") for name in node.inputs[1:2]}


def _is_weighted(graph: Graph, node: Node) -> bool:
    """Whether even a single number is a weight here. Elsewhere it is more likely a constant of some formula."""
    producers = [graph.producers[name] for name in node.inputs if name in graph.producers]
    dense = any(maker.kind == "MatMul" and maker.inputs[-1] in graph.constants for maker in producers)
    return node.kind in _WEIGHTED or (node.kind == "Add" and dense)


def _settings(graph: Graph) -> set[str]:
    """Those that reach such an input, or an operator that we lack, through constants alone."""
    names, fixed = set[str](), {name for own in graph.with_bodies for name in own.constants}
    for node in (nodes := _all_nodes(graph)):
        fixed.update(node.outputs if node.kind in SHAPE_OPS or fixed.issuperset(node.reads) else ())
    for node in reversed(nodes):
        names.update(node.inputs[0 if unsupported_features(node) else _SETTINGS.get(node.kind, len(node.inputs)) :])
        if node.kind not in SHAPE_OPS and names.intersection(fixed.intersection(node.outputs)):
            names.update(node.reads)
    return names


def _scalings(graph: Graph) -> set[str]:
    """Those that normalize an input. What is only added to one may be a table of positions."""
    raw, scaled, names = {*graph.inputs}, set[str](), set[str]()
    for node in (node for node in graph.nodes if raw.intersection(node.inputs[:1])):
        values = graph.constants.get(node.inputs[-1])
        is_a_vector = values is not None and values.size in (1, *values.shape)
        if is_a_vector and (node.kind in ("Sub", "Mul", "Div") or (node.kind == "Add" and node.inputs[0] in scaled)):
            names.add(node.inputs[-1])
            scaled.update(node.outputs)
            raw.update(node.outputs)
        elif node.kind in ("Identity", "Cast", "Transpose"):
            raw.update(node.outputs)
    return names
