"""Bringing a traced graph into the form that is written: operations that ONNX lacks give way to their parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from veles_lite.compiler.complex_numbers import in_real_numbers
from veles_lite.onnx.writing import arithmetic
from veles_lite.onnx.writing.control import Loop
from veles_lite.onnx.writing.draft import WRITERS, UnwritableError, kind_of
from veles_lite.ops.attending import Attention
from veles_lite.ops.control.branches import Cond
from veles_lite.ops.control.nesting import Control
from veles_lite.ops.control.repeating import While
from veles_lite.ops.control.scanning import Scan
from veles_lite.ops.convolution import Conv
from veles_lite.ops.creation import ones
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import Node, Operation, Type, Value, emit, scoped
from veles_lite.ops.leaves import Load
from veles_lite.ops.masks import masked
from veles_lite.ops.pooling import Average, SelectPool
from veles_lite.ops.products import MatMul
from veles_lite.ops.recurrence import Recur
from veles_lite.ops.sizes import is_ragged, time_axes
from veles_lite.ops.subgraph import Parameter, Subgraph, nodes_between, parameter
from veles_lite.ops.symbolic import extent
from veles_lite.ops.views import Named, with_shape

# Their writers lay the weights out anew. With weights that are computed, their parts are written.
_WITH_CONSTANT_WEIGHTS = "dense", "batch_norm", "recurrent"


def operands_of(node: Node) -> Sequence[Value]:
    """What its writer reads."""
    if isinstance(node.op, Named) and node.op.name in WRITERS:
        return node.operands
    return arithmetic.unbroadcast(node.inputs) if isinstance(node.op, Elementwise) else node.inputs


def prepared(inputs: Sequence[Value], outputs: Sequence[Value]) -> Sequence[Value]:
    """The same outputs. They must follow from the inputs and from constants."""
    outputs = _copy(Subgraph((*inputs,), (*map(masked, outputs),)), inputs).results
    for node in nodes_between(inputs, outputs):
        if any(y.dtype.kind == "c" for y in node.outputs):
            raise UnwritableError(node, "complex numbers")
        if isinstance(node.op, Load):
            raise UnwritableError(node, "random values")
    return outputs


def _copy(body: Subgraph, inputs: Sequence[Value]) -> Subgraph:
    read = {*body.results, *(value for node in body.nodes for value in node.inputs)}
    return Subgraph((*inputs,), (*body.replay(inputs, partial(_prepared, read)),))


def _prepared(read: set[Value], node: Node, inputs: Sequence[Value], operands: Sequence[Value]) -> Sequence[Value]:
    op, types = node.op, [*map(_plain_type, node.outputs)]
    if isinstance(op, Load):
        return node.outputs
    with scoped(node.scope):
        if any(value.dtype.kind == "c" for value in (*node.inputs, *node.outputs)):
            return _without_complex(node, inputs)
        if kind_of(node) in _WITH_CONSTANT_WEIGHTS and not _are_constant(operands[1:]):
            return inputs
        if isinstance(op, Control):
            op, inputs = _opened(op, inputs)
        elif not op.PURE:
            raise UnwritableError(node)
        elif (parts := _parts(node, inputs, read)) is not None:
            return _copy(Subgraph((*inputs,), (*parts,)), inputs).results
        return Node(op, inputs, types, operands).outputs


def _without_complex(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    """Complex values stay until a real one follows from them. Only that is written, through their parts."""
    if isinstance(node.op, Control) or any(time_axes(value.shape) for value in (*node.inputs, *node.outputs)):
        raise UnwritableError(node, "complex numbers in loops, or along a free time")
    copy = Node(node.op, inputs, [y.type for y in node.outputs])
    if any(y.dtype.kind == "c" for y in node.outputs):
        return copy.outputs
    return [with_shape(new, old.shape) for new, old in zip(in_real_numbers(copy), node.outputs, strict=True)]


def _are_constant(values: Sequence[Value]) -> bool:
    return not any(isinstance(node.op, Load | Parameter) for node in nodes_between((), values))


def _plain_type(value: Value) -> Type:
    """Sequences of computed lengths are written as padded arrays. Their masks are nodes already."""
    return tuple(extent(size) if is_ragged(size) else size for size in value.shape), value.dtype


def _with_masks(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
    """The parts of a node on sequences of computed lengths, which ONNX's own operator for it wouldn't heed."""
    match node.op:
        case Named():
            return inputs
        case MatMul(ragged="rows"):
            return [emit(MatMul(), inputs[:2], *_plain_type(node.outputs[0]))]
        case SelectPool() if len(inputs) > 1:
            raise UnwritableError(node, "windows that reach past computed lengths")
        case Attention() | Recur():
            return node.op.composed(node, *inputs)
    return None


def _parts(node: Node, inputs: Sequence[Value], read: set[Value]) -> Sequence[Value] | None:
    """ONNX's operators give none of the further outputs that gradients read, such as a norm's statistics."""
    has_lengths = any(is_ragged(size) for x in (*node.inputs, *node.operands, *node.outputs) for size in x.shape)
    if has_lengths and (parts := _with_masks(node, inputs)) is not None:
        return parts
    if isinstance(node.op, Average) and node.op.transposed:
        return [_spread(node, node.op, *inputs)]
    if kind_of(node) in WRITERS and read.isdisjoint(node.outputs[1:]):
        return None
    return node.op.composed(node, *inputs)


def _spread(node: Node, op: Average, means: Value) -> Value:
    """The gradient of an average pool, as a transposed convolution of each channel with ones."""
    if time_axes(node.outputs[0].shape):
        raise UnwritableError(node, "the gradient of an average pool along a free time")
    channels = means.shape[-1]
    weights = ones((*op.window.kernel[4 - means.ndim :], 1, channels))
    shares = means / np.multiply.outer(*op.counts).reshape(*means.shape[1:-1], 1)
    return emit(Conv(op.window, channels, transposed=True), [shares, weights], node.outputs[0].shape)


def _opened(op: Control, inputs: Sequence[Value]) -> tuple[Operation, Sequence[Value]]:
    """With bodies of its own, which read the very values that the node captures. So their weights are constants."""
    match op:
        case Scan():
            count = op.carries + op.sequences
            own = *(parameter(*_plain_type(x)) for x in op.body.inputs[:count]), *inputs[count:]
            return replace(op, body=_copy(op.body, own)), inputs
        case Cond():
            return Cond(*(_copy(branch, inputs[1:]) for branch in op.subgraphs)), inputs
        case While():
            (begins,), captured = _copy(op.test, inputs).results, inputs[op.carries :]
            body = _copy(op.body, [*(parameter(*_plain_type(x)) for x in op.body.inputs[: op.carries]), *captured])
            goes_on = _copy(op.test, [*body.results, *captured]).results
            return Loop(Subgraph(body.inputs, (*goes_on, *body.results)), op.carries), [begins, *inputs]
    raise NotImplementedError(type(op))
