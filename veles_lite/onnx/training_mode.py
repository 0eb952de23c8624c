"""Files that were exported for training, and what the others lack for it.

A graph is kept as it predicts. Its batch norms and dropouts act as in training while its layer learns.
"""

from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from veles_lite.onnx.file import File, Graph, Node
from veles_lite.onnx.gates import CELLS
from veles_lite.onnx.running.batches import declared_batch
from veles_lite.onnx.running.weights import norms_that_learn

_OURS = "veles-lite"
_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LayerNormalization", "BatchNormalization", *CELLS)


def switch_to_prediction(model: ModelProto, file: File) -> bool:
    """Does to the model what eval() does to its source. It says whether anything changed."""
    graph, nodes, changed = file.graph, list[NodeProto](), False
    used, norms = graph.needed(graph.outputs)[1], norms_that_learn(graph)
    for node in graph.nodes:
        replacement = None
        is_in_training = node.attributes.get("training_mode") or any(node.outputs[1:])
        if node in norms and is_in_training and used.isdisjoint(node.outputs[1:]):
            replacement = [_with(node, node.inputs, node.outputs[:1])]
        elif node.kind == "Dropout" and len(node.inputs) > 2 and _number(graph, node.inputs[2]):
            replacement = [_with(node, node.inputs[:2], node.outputs)]
        elif node.kind == "Div" and (mask := _random_mask(graph, node)):
            replacement = [*_as_dropout(file, node.outputs[0], *mask)]
        nodes += replacement or [node.proto]
        changed |= replacement is not None
    if changed:
        count = len(model.graph.node)
        model.graph.node.extend(nodes)
        del model.graph.node[:count]
    return changed


def what_training_lacks(file: File, result: str, weights: Collection[str], was_in_training: bool) -> Iterator[str]:
    """Warnings for whoever trains the graph up to this tensor. Each follows the file's name."""
    graph, kinds = file.graph, {node.kind for own in file.graph.with_bodies for node in own.nodes}
    lacking = []
    if kinds & {"Conv", "Gemm"} and not norms_that_learn(graph) and "LayerNormalization" not in kinds:
        lacking += [] if file.producer == _OURS else ["batch norm"]
    # PyTorch's newer exporter says only in its notes that a batch norm was in training.
    notes = (note.value for node in norms_that_learn(graph) for note in node.proto.metadata_props)
    if "Dropout" not in kinds and not was_in_training and not any("norm_legit_functional" in str(own) for own in notes):
        lacking.append("dropout")
    if lacking and file.producer:
        remedy = {
            _OURS: "Train its snapshot instead.",
            "pytorch": "Use from_torch, or export for training: torch.onnx.export(net.train(), ..., optimize=False).",
        }
        yield (
            f"has no {' and no '.join(lacking)}. Exporters fold batch norms into the weights and leave dropout out, so "
            f"if its source had any, it trains otherwise, and may learn far less. {remedy.get(file.producer, '')}"
        ).rstrip()
    if file.producer != _OURS and (tied := _tied(graph, result, weights)):
        yield (
            f"uses {len(tied)} of its weights in several layers, such as {tied[0]!r}, and each trains as one. "
            "Exporters merge weights that are equal, as the layers of an untrained TransformerEncoder are. If they "
            "were separate in PyTorch, use from_torch."
        )


def _with(node: Node, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> NodeProto:
    proto = helper.make_node(node.kind, inputs, outputs, node.proto.name)
    proto.attribute.extend(attribute for attribute in node.proto.attribute if attribute.name != "training_mode")
    return proto


def _maker(graph: Graph, name: str) -> tuple[str, Node | None]:
    """What the tensor is before any casts."""
    while (maker := graph.producers.get(name)) and maker.kind in ("Identity", "Cast", "CastLike"):
        name = maker.inputs[0]
    return name, maker


def _number(graph: Graph, name: str) -> float | None:
    name, maker = _maker(graph, name)
    given = [*maker.attributes.values()] if maker and maker.kind == "Constant" else [graph.constants.get(name)]
    values = np.asarray(given[0] if given else None)
    return float(values.item()) if values.size == 1 and values.dtype.kind in "biuf" else None


def _random_mask(graph: Graph, division: Node) -> tuple[str, float] | None:
    """PyTorch writes Dropout2d and stochastic depth as (uniform < keep) / keep. It gives the mask's like, and keep."""
    less, keep = _maker(graph, division.inputs[0])[1], _number(graph, division.inputs[1])
    if division.opset < 12 or not keep or less is None or less.kind != "Less":
        return None
    draw, bound = graph.producers.get(less.inputs[0]), _number(graph, less.inputs[1])
    if draw is None or draw.kind != "RandomUniformLike" or (draw.attributes["low"], draw.attributes["high"]) != (0, 1):
        return None
    return (draw.inputs[0], keep) if bound and np.isclose(bound, keep) else None


def _as_dropout(file: File, mask: str, like: str, keep: float) -> Iterator[NodeProto]:
    """A dropout of ones, with a row for each sample even if the file fixes the batch."""

    def node(kind: str, name: str, *inputs: str, **attributes: object) -> NodeProto:
        return helper.make_node(kind, [f"{mask}:{own}" for own in inputs], [f"{mask}:{name}"], **attributes)  # type: ignore[arg-type]

    literals = {"start": np.int64([0]), "second": np.int64([1]), "end": np.int64([64]), "ratio": np.float32(1 - keep)}  # type: ignore[arg-type]
    for name, value in literals.items():
        yield node("Constant", name, value=numpy_helper.from_array(np.asarray(value)))
    yield helper.make_node("Shape", [next(iter(file.inputs)) if declared_batch(file) else like], [f"{mask}:batch"])
    yield helper.make_node("Shape", [like], [f"{mask}:sizes"])
    yield node("Slice", "rows", "batch", "start", "second")
    yield node("Slice", "row", "sizes", "second", "end")
    yield node("Concat", "shape", "rows", "row", axis=0)
    yield node("ConstantOfShape", "ones", "shape", value=numpy_helper.from_array(np.ones(1, np.float32)))
    yield helper.make_node("Dropout", [f"{mask}:ones", f"{mask}:ratio"], [mask])


def _tied(graph: Graph, result: str, weights: Collection[str]) -> list[str]:
    """The weights that several nodes of one kind use. An embedding that is also the head is tied on purpose."""
    origins, uses = {name: name for name in weights}, Counter[tuple[str, str]]()
    for node in graph.needed([result])[0]:
        own = {origins[name] for name in node.inputs if name in origins}
        if node.kind in ("Identity", "Transpose") and own:
            origins[node.outputs[0]] = own.pop()
        elif node.kind in _WITH_WEIGHTS:
            uses.update((name, node.kind) for name in sorted(own))
    return [*dict.fromkeys(name for (name, _), count in uses.items() if count > 1)]
