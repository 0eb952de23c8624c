"""Tensors whose values lie in files beside the model's."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto, TensorProto
from onnx.external_data_helper import ExternalDataInfo, load_external_data_for_tensor

from veles_lite.array import Values


def fill_in(model: ModelProto, read: Callable[[str], Values]) -> None:
    """Moves the values into the model. `read` gives the bytes of a file by its name."""
    in_functions = (tensor for function in model.functions for tensor in _of_nodes(function.node))
    for tensor in (*_of_graph(model.graph), *in_functions):
        if tensor.data_location == TensorProto.EXTERNAL:
            place = ExternalDataInfo(tensor)
            data, start = read(place.location), place.offset or 0
            end = len(data) if place.length is None else start + place.length
            if not 0 <= start <= end <= len(data):
                raise ValueError(f"the tensor {tensor.name!r} goes past the end of {place.location}")
            tensor.raw_data, tensor.data_location = data[start:end].tobytes(), TensorProto.DEFAULT
            del tensor.external_data[:]


def require_beside(name: str, folder: Path) -> None:
    """Has onnx refuse a data file that is missing, is a link, or lies outside the folder."""
    probe = TensorProto(name=name, data_location=TensorProto.EXTERNAL)
    probe.external_data.add(key="location", value=name)
    probe.external_data.add(key="length", value="0")
    load_external_data_for_tensor(probe, str(folder))


def _of_graph(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    yield from _of_nodes(graph.node)


def _of_nodes(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        for graph in [attribute.g] if attribute.type == attribute.GRAPH else attribute.graphs:
            yield from _of_graph(graph)
