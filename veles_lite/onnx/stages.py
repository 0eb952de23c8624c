"""The nodes of a graph that compute, named and numbered as our layers are: conv1, relu1, pool1, dense1."""

import re
from collections import Counter
from typing import NamedTuple

from veles_lite.onnx.file import File, Graph, Node
from veles_lite.onnx.gates import CELLS
from veles_lite.onnx.running.support import SHAPE_OPS
from veles_lite.onnx.running.tensors import Tensor
from veles_lite.ops.pending import transposed

VIEWS = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
_REDUCTIONS = ("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
_WINDOWS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "LRN")
_STEMS = {"ConvTranspose": "deconv", "PRelu": "relu", "LogSoftmax": "softmax", "RNN": "recurrent"}
_STEMS |= dict.fromkeys(("MaxPool", "AveragePool", *_REDUCTIONS), "pool")
_STEMS |= dict.fromkeys(("BatchNormalization", "LayerNormalization", "InstanceNormalization", "LRN"), "norm")


class Stage(NamedTuple):
    name: str
    tensor: str
    moves_channels: bool = False
    """Whether the tensor has its channels first, and the stage gives them last."""


def stages_of(file: File, result: str, channels_last: bool) -> list[Stage]:
    """Those that lead to this tensor, in order. The last one gives it as the file does, or with its channels last."""
    nodes, used = file.graph.needed([result])
    stages, counts = list[Stage](), Counter[str]()
    data, channels_first, products = {*file.inputs}, set[str](), set[str]()

    def add(stem: str, tensor: str) -> None:
        counts[stem] += 1
        stages.append(Stage(f"{stem}{counts[stem]}", tensor, tensor in channels_first))

    for node in nodes:
        sources = [name for name in node.reads if name in data]
        if node.kind in SHAPE_OPS or not sources:
            continue
        data.update(node.outputs)
        output, maker = next(name for name in node.outputs if name in used), file.graph.producers.get(sources[0])
        if node.kind in _WINDOWS and sources[0] not in channels_first and not (maker and maker.kind in VIEWS):
            channels_first.add(sources[0])
            add("transpose", sources[0])
        if node.kind in _WINDOWS or (channels_first.intersection(sources) and _keeps_axes(node)):
            channels_first.add(output)
        is_a_bias = node.kind == "Add" and len(sources) == 1 and sources[0] in products
        follows_the_last = bool(stages) and sources == [stages[-1].tensor]
        # A recurrent operator's batch comes first only after the views that follow it.
        if follows_the_last and (is_a_bias or (node.kind in VIEWS and _is_recurrent(file.graph, node))):
            stages[-1] = stages[-1]._replace(tensor=output)
        elif node.kind not in VIEWS and (node.kind != "MaxPool" or node.outputs[0] in used):  # PyTorch's count cells
            add(stem := _stem(node, data), output)
            products.update([output] if stem == "dense" and node.kind == "MatMul" else [])
    if not stages or (result in channels_first and not channels_last):
        return [*stages, Stage("output", result, channels_last)]
    return [*stages[:-1], Stage(stages[-1].name, result, channels_last)]


def has_channels_first(file: File, tensor: str) -> bool:
    """Whether a convolution or a pool made it, but for steps that keep the axes."""
    return any(stage.moves_channels for stage in stages_of(file, tensor, False) if stage.tensor == tensor)


def laid_out(y: Tensor, file: File, stage: Stage) -> Tensor:
    """A batch of the stage's tensor, as the stage gives it. A global pool leaves only the channels."""
    if not stage.moves_channels or y.ndim < 3:
        return y
    maker = file.graph.producers.get(stage.tensor)
    if maker and maker.kind in _REDUCTIONS and all(size == 1 for size in y.shape[2:]):
        return y.reshape(y.shape[:2])
    return transposed(y, [0, *range(2, y.ndim), 1])


def _stem(node: Node, data: set[str]) -> str:
    if node.kind in ("Gemm", "MatMul") and node.inputs[1] not in data:
        return "dense"
    if node.kind == "Gather" and node.inputs[0] not in data:
        return "embedding"
    return _STEMS.get(node.kind) or re.sub("(?<=[a-z])(?=[A-Z])", "_", node.kind.rpartition(".")[2]).lower()


def _keeps_axes(node: Node) -> bool:
    if node.kind in VIEWS:
        return node.kind in ("Identity", "Cast")
    return node.kind not in ("Gemm", "MatMul", "Gather", *CELLS) and node.attributes.get("keepdims", 1) == 1


def _is_recurrent(graph: Graph, view: Node) -> bool:
    node: Node | None = view
    while node and node.kind in VIEWS:
        node = graph.producers.get(node.inputs[0])
    return node is not None and node.kind in CELLS
