"""A model as an ONNX file. Its input and output are laid out as ours."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

import veles_lite
from veles_lite.array import Array
from veles_lite.compiler.graph import unshaped
from veles_lite.compiler.tracing import Trace
from veles_lite.devices.device import NumpyDevice
from veles_lite.onnx.writing import arithmetic, shapes, windows  # noqa: F401 (they register)
from veles_lite.onnx.writing.draft import WRITERS, Draft, Term, UnwritableError, stored_type
from veles_lite.ops.elementwise import Elementwise, astype
from veles_lite.ops.graph import FLOAT, Node, Scope, Value, emit
from veles_lite.ops.leaves import Load, as_value
from veles_lite.ops.sizes import BatchSize, Padded, Steps
from veles_lite.ops.views import Named
from veles_lite.units.data.signature import Signature
from veles_lite.units.layers.tracer import Tracer
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.network import Network

OPSET, _IR_VERSION = 20, 9
CLASSES_KEY, SIGNATURE_KEY = "classes", "veles_lite_signature"
# The file's batch is free. The one that is traced only has to be more than one.
_SOME_BATCH = 3


def to_onnx(network: Network, loss: Loss, signature: Signature) -> onnx.ModelProto:
    x, y = _traced(network, loss, signature)
    draft = write_graph(x, y)
    ends = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(stored_type(value.dtype)),
            [
                time if isinstance(size, Steps) else "batch" if isinstance(size, BatchSize) else size
                for size in value.shape
            ],
        )
        for name, value, time in (("input", x, "time"), ("output", y, "steps"))
    ]
    proto = helper.make_model(
        helper.make_graph(draft.nodes, "veles-lite", ends[:1], ends[1:], draft.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="veles-lite",
        producer_version=veles_lite.__version__,
    )
    unscaled = replace(signature, preprocessing=replace(signature.preprocessing, inputs=None, targets=None))
    metadata = {SIGNATURE_KEY: unscaled.to_json()} | ({CLASSES_KEY: signature.classes} if signature.classes else {})
    helper.set_model_props(proto, {key: json.dumps(value) for key, value in metadata.items()})
    return proto


def write_graph(x: Value, y: Value) -> Draft:
    """From "input" to "output"."""
    draft, operands, waiting = Draft(), dict[Node, Sequence[Value]](), [y.node]
    while waiting:
        if (node := waiting.pop()) not in operands:
            operands[node] = _operands(node)
            waiting += (value.node for value in operands[node])
            draft.depooled.update(map(unshaped, operands[node][1:]) if _kind(node) == "depool" else ())
    draft.terms[x] = Term("input", x.ndim)
    for node in sorted(operands.keys() - {x.node}, key=lambda node: node.serial):
        free = any(isinstance(size, Padded) for size in node.outputs[0].shape)
        if draft.fixed.issuperset(operands[node]) and not free and node.op.PURE and not isinstance(node.op, Load):
            draft.fixed.update(node.outputs)
        elif _kind(node) not in WRITERS:
            raise UnwritableError(node, "random values" if isinstance(node.op, Load) else "")
        elif unshaped(node.outputs[0]) not in draft.depooled:
            draft.prefix = getattr(node.scope.unit, "path", "output" if draft.nodes else "input")
            draft.terms[node.outputs[0]] = WRITERS[_kind(node)](draft, node, *operands[node])
    draft.nodes.append(helper.make_node("Identity", [draft.last(y)], ["output"]))
    return draft


def _kind(node: Node) -> object:
    return node.op.name if isinstance(node.op, Named) and node.op.name in WRITERS else type(node.op)


def _operands(node: Node) -> Sequence[Value]:
    if isinstance(node.op, Named) and node.op.name in WRITERS:
        return node.op.operands
    return arithmetic.unbroadcast(node.inputs) if isinstance(node.op, Elementwise) else node.inputs


def _traced(network: Network, loss: Loss, signature: Signature) -> tuple[Value, Value]:
    """From a batch to what `predict` gives for it."""
    sample, trace = signature.sample, Trace()
    weights = {array for layer in network.layers for array in layer.state().values()}
    tracer = Tracer(trace, NumpyDevice(), FLOAT, False, weights=weights, carry=False)
    with trace.at(Scope(on_host=True)), tracer.active():
        shape = (
            BatchSize(_SOME_BATCH, None),
            *([Steps(sample[0], None)] if signature.ragged else sample[:1]),
            *sample[1:],
        )
        y = x = emit(Load(Array()), (), shape)
        if scaling := signature.preprocessing.inputs:
            y = (y - np.array(scaling.mean)) / np.array(scaling.deviation)
        y = as_value(loss.predict(network.apply(y)))
        if signature.reconstructs and y.shape[1:] != sample and math.prod(y.shape[1:]) == math.prod(sample):
            y = y.reshape(y.shape[0], *sample)
        if scaling := signature.output_scaling:
            y = astype(y, FLOAT) * np.array(scaling.deviation) + np.array(scaling.mean)
    return x, y
