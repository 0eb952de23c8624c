"""Whether a graph is a classifier, and which of its tensors a loss is to get."""

from dataclasses import dataclass

from veles_lite.onnx.file import File, Graph, Node
from veles_lite.onnx.stages import has_channels_first

_UNCHANGING = ("Identity", "Dropout", "ai.onnx.ml.ZipMap")


@dataclass(frozen=True)
class Ending:
    output: str
    """The first that is made of floats."""
    scores: str
    activation: str | None = None
    """The operator between the two."""
    is_activated: bool = False
    """Whether `scores` are probabilities already, since the activation is a part of their node, or comes before it."""
    logits: str | None = None
    """If so, the image that has them with its channels first, where only those were moved since."""


def ending_of(file: File, may_classify: bool) -> Ending:
    graph = file.graph
    floats = (name for name, port in file.outputs.items() if not port.dtype or port.dtype.kind == "f")
    output = next(floats, graph.outputs[0])
    if not may_classify:
        return Ending(output, output)
    name, maker = _behind(graph, output, _UNCHANGING)
    port, linear = file.outputs[output], _behind(graph, name, ("ai.onnx.ml.Normalizer",))[1]
    if linear and linear.kind == "ai.onnx.ml.LinearClassifier" and linear.attributes["post_transform"] != "NONE":
        return Ending(output, name, "Softmax", is_activated=True)
    maker = _sigmoid_of_two_classes(graph, maker) or maker
    if maker and maker.kind in ("Softmax", "Sigmoid") and maker.inputs[0] in graph.producers:
        rank = 2 if port.dtype is None else None if port.shape is None else len(port.shape)
        axis = maker.attributes.get("axis")
        has_classes_last = rank == 2 or not has_channels_first(file, name)
        if has_classes_last if axis is None else axis == -1 or axis + 1 == rank:
            return Ending(output, maker.inputs[0], maker.kind)
    if activation := _moved_activation(graph, name, len(port.shape or ())):
        return Ending(output, name, activation, is_activated=True, logits=_moved_logits(graph, maker))
    return Ending(output, name)


def _moved_logits(graph: Graph, move: Node | None) -> str | None:
    order = move.attributes.get("perm") if move and move.kind == "Transpose" else None
    if not (move and order and order == [0, *range(2, len(order)), 1]):
        return None
    activation = graph.producers[move.inputs[0]]
    return activation.inputs[0] if activation.kind in ("Softmax", "Sigmoid") else None


def _moved_activation(graph: Graph, name: str, rank: int) -> str | None:
    """That of an image whose classes were then put last, and whose rows and columns may have been cropped."""
    axis, maker = rank - 1, graph.producers.get(name)
    while maker and maker.kind in ("Slice", "Transpose") and rank > 3:
        if maker.kind == "Transpose":
            axis = (maker.attributes.get("perm") or range(rank)[::-1])[axis]
        elif (cut := graph.constants.get([*maker.inputs, "", "", ""][3])) is None or axis in cut % rank:
            return None
        maker = graph.producers.get(maker.inputs[0])
    if maker is None or rank <= 3 or maker.kind not in ("Softmax", "Sigmoid"):
        return None
    return maker.kind if maker.kind == "Sigmoid" or maker.attributes.get("axis", -1) in (axis, axis - rank) else None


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
