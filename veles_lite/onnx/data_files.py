"""Tensors whose values lie in files beside the model's."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath

from onnx import GraphProto, ModelProto, NodeProto, TensorProto
from onnx.external_data_helper import ExternalDataInfo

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


def require_beside(name: str, model: Path) -> None:
    """Data files lie in the model's folder. If the model is a link into a store, they may be links into it too."""
    path, homes = model.parent / name, (model.parent.resolve(), model.resolve().parent)
    is_inside = not PurePath(name).anchor and ".." not in PurePath(name).parts
    if not (is_inside and (path.resolve().is_relative_to(homes[0]) or path.resolve().parent == homes[1])):
        raise ValueError(f"{name} lies outside the model's folder")
    if not path.is_file():
        raise ValueError(f"there is no file {name} beside it")


def _of_graph(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    yield from _of_nodes(graph.node)


def _of_nodes(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        for graph in [attribute.g] if attribute.type == attribute.GRAPH else attribute.graphs:
            yield from _of_graph(graph)
