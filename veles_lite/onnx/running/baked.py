"""Frees a graph of the batch size that its exporter has written into shapes and first states.

Such a graph would otherwise run once for each batch of that size, which is mostly 1.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from veles_lite.array import Shape
from veles_lite.errors import VelesError
from veles_lite.onnx.file import File, Node
from veles_lite.onnx.gates import CELLS
from veles_lite.onnx.running.batches import declared_batch, traced_batch
from veles_lite.onnx.running.calls import Call
from veles_lite.onnx.running.tensors import Tensor, is_constant
from veles_lite.onnx.running.walk import Folded, GraphWalk
from veles_lite.ops.graph import Value
from veles_lite.transforms.independence import rows_are_independent

_KINDS = ("Reshape", "Resize", *CELLS)
Changes = dict[int, Tensor]
"""A node's new inputs by their places. None leaves one out."""


def free_the_batch(model: ModelProto, file: File) -> bool:
    """At the declared size the graph stays what it was. It says whether it changed the model."""
    declared, shapes = declared_batch(file), {name: port.shape for name, port in file.inputs.items()}
    nodes = {node for node in file.graph.nodes if node.kind in _KINDS and node.body is None}
    if not (declared and nodes and all(shape and shape[0] == declared and all(shape) for shape in shapes.values())):
        return False
    samples: Any = {name: (shape or ())[1:] for name, shape in shapes.items()}
    changes: dict[Node, Changes] = {}
    walk = partial(_FreeingWalk, nodes=nodes, declared={}, changes=changes)
    trace_at = partial(traced_batch, file, samples, file.graph.outputs[0], Folded(), [], walk_of=walk)
    try:
        trace_at(declared)
    except VelesError:
        return False
    if not rows_are_independent(trace_at, also_alone=False) or not changes:
        return False
    rewritten = [own for node in file.graph.nodes for own in _rewritten(node, changes.get(node, {}))]
    model.graph.node.extend(rewritten)
    del model.graph.node[: len(file.graph.nodes)], model.graph.value_info[:]
    return True


class _FreeingWalk(GraphWalk):
    """The first walk notes the shapes around these nodes. Later ones, with other batches, change what doesn't fit."""

    def __init__(
        self, *arguments: Any, nodes: set[Node], declared: dict[Node, tuple[Shape, Shape]], changes: dict[Node, Changes]
    ) -> None:
        super().__init__(*arguments)
        self._nodes, self._declared, self._changes = nodes, declared, changes

    def _computed(self, call: Call, constant: bool) -> Any:
        if call.node not in self._nodes or not isinstance(x := call[0], Value):
            return super()._computed(call, constant)
        if call.node not in self._declared:
            y = super()._computed(call, constant)
            self._declared[call.node] = x.shape, (y[0] if isinstance(y, tuple) else y).shape
            return y
        if changes := _changes_for(call, *self._declared[call.node]):
            self._changes[call.node] = changes
            call = replace(call, inputs=[changes.get(place, given) for place, given in enumerate(call.inputs)])
        return super()._computed(call, constant)


def _changes_for(call: Call, before: Shape, after: Shape) -> Changes:
    """`before` and `after` are the shapes of its input and its output at the declared size."""
    shape = call[0].shape
    grown = [axis for axis, size in enumerate(before) if len(shape) == len(before) and shape[axis] != size]
    if len(grown) != 1:
        return {}
    if call.kind == "Reshape":
        # The batch is the slowest part of its axis. It stays so in the axis that has as many entries before it.
        places = [place for place in range(len(after)) if math.prod(after[:place]) == math.prod(before[: grown[0]])]
        has_the_batch = places and is_constant(call[1]) and call[1][places[0]] == after[places[0]]
        sizes = [-1 if place in places[:1] else int(size) for place, size in enumerate(after)]
        return {1: np.array(sizes, np.int64)} if has_the_batch else {}
    if call.kind == "Resize":
        has_the_batch = is_constant(call[3]) and call[3].tolist() == [*after] and after[0] == before[0]
        return {3: np.array([shape[0], *after[1:]], np.int64)} if has_the_batch and grown == [0] else {}
    batch, axis = before[grown[0]], 0 if call["layout"] else 1
    states = (place for place in (5, 6) if is_constant(call[place]) and not call[place].any())
    return {place: None for place in states if call[place].shape[axis : axis + 1] == (batch,)}


def _rewritten(node: Node, changes: Changes) -> list[NodeProto]:
    nodes, inputs = list[NodeProto](), [*node.inputs]

    def add(kind: str, *given: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, given, [name := f"{node.outputs[0]}:sizes{len(nodes)}"], **attributes))
        return name

    def constant(values: Any) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    for place, values in changes.items():
        if node.kind == "Resize":
            batch = add("Gather", add("Shape", inputs[0]), constant([0]))
            inputs[place] = add("Concat", batch, constant(values[1:]), axis=0)
        else:
            inputs[place] = "" if values is None else constant(values)
    node.proto.input[:] = inputs
    return [*nodes, node.proto]
