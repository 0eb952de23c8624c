"""A model as an ONNX file. Its input and output are laid out as ours."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace

import onnx
from onnx import helper

import veles_lite
from veles_lite.compiler.constants import Constants
from veles_lite.compiler.fourier import FourierOfParts
from veles_lite.compiler.graph import unshaped
from veles_lite.data.parts import as_parts, each_part, from_parts
from veles_lite.data.signature import Signature
from veles_lite.errors import VelesError
from veles_lite.onnx.writing import (  # noqa: F401 (they register)
    arithmetic,
    control,
    fourier,
    graphs,
    shapes,
    sorting,
    windows,
)
from veles_lite.onnx.writing.draft import OPSET, Draft, Term, kind_of, stored_type
from veles_lite.onnx.writing.preparation import operands_of, prepared
from veles_lite.ops.control.scanning import Scan
from veles_lite.ops.graph import FLOAT, DType, Value
from veles_lite.ops.leaves import Iota, Scalar, as_value
from veles_lite.ops.pooling import Pick, Unpool
from veles_lite.ops.slicing import Assemble, Slice
from veles_lite.ops.steps import Steps
from veles_lite.ops.subgraph import nodes_between
from veles_lite.ops.views import Named
from veles_lite.transforms.batch_size import BatchSizeError, Linear, traced_at
from veles_lite.transforms.free_batch import Ends, FreeGraph, dependence_error
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.network import Network
from veles_lite.units.networks.recordings import Tracing, signature_specs
from veles_lite.units.networks.scalings import scaled, unscaled

_IR_VERSION = 9
CLASSES_KEY, SIGNATURE_KEY, REGRESSION_KEY = "classes", "veles_lite_signature", "veles_lite_regression"
# The writers of these take their numbers from `Draft.graph`, where they may go by the size of the batch.
_WITH_FREE_SETTINGS = Scalar, Iota, Slice, "slice", Assemble, Named, Scan, FourierOfParts
_WITH_OFFSETS = "depool", Unpool, Pick


def to_onnx(network: Network, loss: Loss, signature: Signature, floats: DType = FLOAT) -> onnx.ModelProto:
    prediction = _Prediction(network, loss, signature, floats)
    try:
        graph = _free_graph(prediction)
    except BatchSizeError as error:
        raise VelesError(
            f"The network can't be exported, since {error.args[0]}. A file's batch is free, so don't loop over "
            "the samples, use len(x) only as a * len(x) + b, and number the samples with ops.arange(len(x))."
        ) from error
    inputs = dict(zip(prediction.input_names, graph.inputs, strict=True))
    outputs = dict(zip(prediction.output_names, graph.outputs, strict=True))
    draft = _written(graph, inputs, outputs)
    ends = [
        [
            _described(graph, name, value, f"{name}_{time}" if len(values) > 1 else time)
            for name, value in values.items()
        ]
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


def _described(graph: FreeGraph, name: str, value: Value, time: str) -> onnx.ValueInfoProto:
    def described(size: int | Linear) -> str | int | None:
        if isinstance(size, Linear):
            return "batch" if size == Linear(1, 0) else None
        return time if isinstance(size, Steps) else size

    sizes = [*map(described, graph.shapes[value])]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(stored_type(value.dtype)), sizes)


def _unscaled(signature: Signature) -> Signature:
    inputs = signature.inputs and {key: _unscaled(part) for key, part in signature.inputs.items()}
    return replace(signature, preprocessing=replace(signature.preprocessing, inputs=None, targets=None), inputs=inputs)


def _free_graph(prediction: _Prediction) -> FreeGraph:
    graph = FreeGraph(prediction.trace_at, operands_of)
    for node in graph.nodes:
        if graph.has_free_settings(node) and kind_of(node) not in _WITH_FREE_SETTINGS:
            raise dependence_error(node)
    graph.confirm_large()
    try:
        single = traced_at(1, prediction.trace_at)
    except VelesError:  # as for x[1:]. The file then has no result of ours to differ from.
        return graph
    graph.confirm_single(single)
    return graph


def _written(graph: FreeGraph, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> Draft:
    draft = Draft(graph, next(iter(inputs)))
    draft.terms |= {x: Term(name, x.ndim) for name, x in inputs.items()}
    draft.depooled.update(unshaped(operands_of(node)[1]) for node in graph.nodes if kind_of(node) in _WITH_OFFSETS)
    draft.write(nodes_between(graph.inputs, graph.outputs))
    for name, y in outputs.items():
        last = draft.last(y)
        draft.nodes.append(helper.make_node("Identity", [last], [name]))
    return draft


class _Prediction:
    """From a batch to what `predict` gives for it."""

    def __init__(self, network: Network, loss: Loss, signature: Signature, floats: DType) -> None:
        self._network, self._loss, self._signature, self._floats = network, loss, signature, floats
        self._weights = {array for layer in network.layers for array in layer.state().values()}
        self._constants = Constants()  # so that all traces share one copy of the weights
        self.input_names = [key or "input" for key in signature.parts]
        self.output_names: list[str] = []
        """Known once it has been traced."""

    def trace_at(self, batch: int) -> Ends:
        specs = signature_specs(self._signature)
        tracing = Tracing(
            specs, batch, unequal=False, weights=self._weights, constants=self._constants, floats=self._floats
        )
        with tracing(training=False) as (x,):
            inputs = as_parts(x)
            given = from_parts({key: scaled(part, self._signature.parts[key]) for key, part in inputs.items()})
            predicted = as_parts(each_part(as_value, self._loss.predict(self._network.apply(given))))
            outputs = prepared([*inputs.values()], [unscaled(y, key, self._signature) for key, y in predicted.items()])
        # ONNX has one name for each value.
        self.output_names = [f"{key}_output" if key in self.input_names else key or "output" for key in predicted]
        return [*inputs.values()], outputs
