"""A model as an ONNX file. Its input and output are laid out as ours."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

import veles_lite
from veles_lite.array import Array
from veles_lite.compiler.graph import unshaped
from veles_lite.compiler.tracing import Trace
from veles_lite.devices.device import NumpyDevice
from veles_lite.onnx.writing import arithmetic, graphs, shapes, windows  # noqa: F401 (they register)
from veles_lite.onnx.writing.draft import OPSET, WRITERS, Draft, Term, UnwritableError, stored_type
from veles_lite.ops.elementwise import Elementwise, astype
from veles_lite.ops.graph import FLOAT, INT, Node, Scope, Value, emit
from veles_lite.ops.leaves import Load, as_value
from veles_lite.ops.sizes import BatchSize, Padded, Steps
from veles_lite.ops.views import Named
from veles_lite.units.batches.parts import as_parts, each_part, from_parts
from veles_lite.units.data.signature import Signature
from veles_lite.units.layers.tracer import Tracer
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.network import Network

_IR_VERSION = 9
CLASSES_KEY, SIGNATURE_KEY, REGRESSION_KEY = "classes", "veles_lite_signature", "veles_lite_regression"
# The file's batch is free. The one that is traced only has to be more than one.
_SOME_BATCH = 3


def to_onnx(network: Network, loss: Loss, signature: Signature) -> onnx.ModelProto:
    inputs, outputs = _traced(network, loss, signature)
    draft = write_graph(inputs, outputs)
    ends = [
        [_described(name, value, f"{name}_{time}" if len(values) > 1 else time) for name, value in values.items()]
        for values, time in ((inputs, "time"), (outputs, "steps"))
    ]
    proto = helper.make_model(
        helper.make_graph(draft.nodes, "veles-lite", ends[0], ends[1], draft.constants),
        opset_imports=[
            helper.make_opsetid(domain, version) for domain, version in ({"": OPSET} | draft.opsets).items()
        ],
        ir_version=_IR_VERSION,
        producer_name="veles-lite",
        producer_version=veles_lite.__version__,
    )
    metadata: dict[str, object] = {SIGNATURE_KEY: _unscaled(signature).to_json()}
    metadata |= {CLASSES_KEY: signature.classes} if signature.classes else {}
    metadata |= {REGRESSION_KEY: True} if loss.predicts_the_output() else {}
    helper.set_model_props(proto, {key: json.dumps(value) for key, value in metadata.items()})
    return proto


def _described(name: str, value: Value, time: str) -> onnx.ValueInfoProto:
    sizes = [
        time if isinstance(size, Steps) else "batch" if isinstance(size, BatchSize) else size for size in value.shape
    ]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(stored_type(value.dtype)), sizes)


def _unscaled(signature: Signature) -> Signature:
    inputs = signature.inputs and {key: _unscaled(part) for key, part in signature.inputs.items()}
    return replace(signature, preprocessing=replace(signature.preprocessing, inputs=None, targets=None), inputs=inputs)


def write_graph(inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> Draft:
    draft, operands, waiting = (
        Draft(next(iter(inputs))),
        dict[Node, Sequence[Value]](),
        [y.node for y in outputs.values()],
    )
    while waiting:
        if (node := waiting.pop()) not in operands:
            operands[node] = _operands(node)
            waiting += (value.node for value in operands[node])
            draft.depooled.update(map(unshaped, operands[node][1:]) if _kind(node) == "depool" else ())
    draft.terms |= {x: Term(name, x.ndim) for name, x in inputs.items()}
    for node in sorted(operands.keys() - {x.node for x in inputs.values()}, key=lambda node: node.serial):
        free = any(isinstance(size, Padded) for size in node.outputs[0].shape)
        if draft.fixed.issuperset(operands[node]) and not free and node.op.PURE and not isinstance(node.op, Load):
            draft.fixed.update(node.outputs)
        elif _kind(node) not in WRITERS:
            raise UnwritableError(node, "random values" if isinstance(node.op, Load) else "")
        elif unshaped(node.outputs[0]) not in draft.depooled:
            draft.prefix = getattr(node.scope.unit, "path", "output" if draft.nodes else "input")
            draft.terms[node.outputs[0]] = WRITERS[_kind(node)](draft, node, *operands[node])
    for name, y in outputs.items():
        last = draft.last(y)
        draft.nodes.append(helper.make_node("Identity", [last], [name]))
    return draft


def _kind(node: Node) -> object:
    return node.op.name if isinstance(node.op, Named) and node.op.name in WRITERS else type(node.op)


def _operands(node: Node) -> Sequence[Value]:
    if isinstance(node.op, Named) and node.op.name in WRITERS:
        return node.op.operands
    return arithmetic.unbroadcast(node.inputs) if isinstance(node.op, Elementwise) else node.inputs


def _traced(network: Network, loss: Loss, signature: Signature) -> tuple[dict[str, Value], dict[str, Value]]:
    """From a batch to what `predict` gives for it, under their names in the file."""
    trace, batch = Trace(), BatchSize(_SOME_BATCH, None)
    weights = {array for layer in network.layers for array in layer.state().values()}
    tracer = Tracer(trace, NumpyDevice(), FLOAT, False, weights=weights, carry=False)
    inputs, scaled, outputs = {}, {}, {}
    with trace.at(Scope(on_host=True)), tracer.active():
        for key, part in signature.parts.items():
            shape = (batch, *([Steps(part.sample[0], None)] if part.ragged else part.sample[:1]), *part.sample[1:])
            x = inputs[key or "input"] = emit(Load(Array()), (), shape, INT if part.integer else FLOAT)
            scaling = part.preprocessing.inputs
            scaled[key] = (x - np.array(scaling.mean)) / np.array(scaling.deviation) if scaling else x
        for key, y in as_parts(each_part(as_value, loss.predict(network.apply(from_parts(scaled))))).items():
            scaling, like = signature.scaling_of(key), signature.parts.get(key)
            if (
                signature.reconstructs
                and like
                and (scaling or not key)
                and y.size == _SOME_BATCH * math.prod(like.sample)
            ):
                y = y if y.shape[1:] == like.sample else y.reshape(y.shape[0], *like.sample)
            if scaling:
                y = astype(y, FLOAT) * np.array(scaling.deviation) + np.array(scaling.mean)
            outputs[f"{key}_output" if key in inputs else key or "output"] = y  # ONNX has one name for each value
    return inputs, outputs
