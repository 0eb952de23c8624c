"""A model as an ONNX graph. Its input and output are laid out as ours, and between them channels come first."""

import json
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper

import veles_lite
from veles_lite.errors import VelesError
from veles_lite.onnx import pool_nodes  # noqa: F401 (it registers)
from veles_lite.onnx.drafting import Draft, Term
from veles_lite.onnx.layer_nodes import WRITERS
from veles_lite.units.data.signature import Signature
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.network import Network

OPSET, _IR_VERSION = 20, 9
CLASSES_KEY, SIGNATURE_KEY = "classes", "veles_lite_signature"


def to_onnx(network: Network, loss: Loss, signature: Signature) -> onnx.ModelProto:
    """The network is initialized, so that its shapes are known."""
    draft, output = Draft(), network.layers[-1].output
    if foreign := [str(layer) for layer in network.layers if type(layer) not in WRITERS]:
        raise VelesError(f"ONNX has no operator for {', '.join(foreign)}.")

    name, scaling = "input", signature.preprocessing.inputs
    if scaling:
        name = draft.node("Div", draft.node("Sub", name, scaling.mean), scaling.deviation)
    terms = {network.layers[0].input: Term(name, 1 + len(signature.sample))}
    for layer in network.layers:
        draft.prefix = str(layer.name)
        terms[layer.output] = WRITERS[type(layer)](draft, layer, *(terms[array] for array in layer._input_arrays))

    draft.prefix, name, result = "output", draft.last(terms[output]), output.shape[1:]
    if loss.INCLUDES:
        name = draft.node(loss.INCLUDES.__name__, name)
    if signature.reconstructs and result != signature.sample and np.prod(result) == np.prod(signature.sample):
        name, result = draft.node("Reshape", name, np.array([0, *signature.sample])), signature.sample
    if scaling := signature.output_scaling:
        name = draft.node("Add", draft.node("Mul", name, scaling.deviation), scaling.mean)
    draft.nodes.append(helper.make_node("Identity", [name], ["output"]))

    ends = [
        helper.make_tensor_value_info(end, TensorProto.FLOAT, ["batch", *([time] if free else shape[:1]), *shape[1:]])
        for end, shape, time, free in (
            ("input", signature.sample, "time", signature.ragged),
            ("output", result, "steps", output.lengths is not None),
        )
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
