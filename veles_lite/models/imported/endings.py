"""Whether a graph is a classifier, and which of its tensors a loss is to get."""

from dataclasses import dataclass

from veles_lite.onnx.file import File, Graph, Node

_UNCHANGING = ("Identity", "Dropout", "ai.onnx.ml.ZipMap")


@dataclass(frozen=True)
class Ending:
    output: str
    """The first that is made of floats."""
    scores: str
    activation: str | None = None
    """The operator between the two."""
    takes_a_logarithm: bool = False
    """Whether `scores` are probabilities already, since one node holds the product and the activation."""


def ending_of(file: File, may_classify: bool) -> Ending:
    graph = file.graph
    floats = (name for name, port in file.outputs.items() if not port.dtype or port.dtype.kind == "f")
    output = next(floats, graph.outputs[0])
    if not may_classify:
        return Ending(output, output)
    name, maker = _behind(graph, output, _UNCHANGING)
    port, linear = file.outputs[output], _behind(graph, name, ("ai.onnx.ml.Normalizer",))[1]
    if linear and linear.kind == "ai.onnx.ml.LinearClassifier" and linear.attributes["post_transform"] != "NONE":
        return Ending(output, name, "Softmax", takes_a_logarithm=True)
    maker = _sigmoid_of_two_classes(graph, maker) or maker
    if maker and maker.kind in ("Softmax", "Sigmoid") and maker.inputs[0] in graph.producers:
        rank = 2 if port.dtype is None else None if port.shape is None else len(port.shape)
        axis = maker.attributes.get("axis")
        if rank == 2 if axis is None else axis == -1 or axis + 1 == rank:
            return Ending(output, maker.inputs[0], maker.kind)
    return Ending(output, name)


def _behind(graph: Graph, name: str, kinds: tuple[str, ...]) -> tuple[str, Node | None]:
    """The tensor that comes before nodes of these kinds, and the node that makes it."""
    while (maker := graph.producers.get(name)) and maker.kind in kinds and maker.inputs[0] in graph.producers:
        name = maker.inputs[0]
    return name, maker


def _sigmoid_of_two_classes(graph: Graph, node: Node | None) -> Node | None:
    """skl2onnx puts 1 - p beside p."""
    if node is None or node.kind != "Concat" or len(node.inputs) != 2:
        return None
    rest, sigmoid = map(graph.producers.get, node.inputs)
    if not (rest and sigmoid and (rest.kind, sigmoid.kind) == ("Sub", "Sigmoid") and rest.inputs[1] == node.inputs[1]):
        return None
    one = graph.constants.get(rest.inputs[0])
    return sigmoid if one is not None and (one == 1).all() else None
