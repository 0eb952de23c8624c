"""The gradient of a class's score at a tensor inside an ONNX graph."""

from dataclasses import dataclass
from typing import Any, cast

from veles_lite import ops
from veles_lite.data.parts import as_parts
from veles_lite.errors import GraphError
from veles_lite.models.queries import CHOSEN, OUTPUT, Query, score_gradients
from veles_lite.onnx.layer import OnnxGraph
from veles_lite.onnx.stages import Stage, laid_out
from veles_lite.units.layers.tracer import Traced, current_tracer
from veles_lite.units.networks.network import Network


@dataclass(frozen=True, kw_only=True)
class GradientAt(Query):
    stage: Stage

    def apply(self, network: Network, x: Traced) -> Any:
        layer, inputs = cast(OnnxGraph, network.layers[0]), dict(as_parts(x))
        chosen = inputs.pop(CHOSEN)
        inputs = dict.fromkeys(layer.file.inputs, inputs[OUTPUT]) if OUTPUT in inputs else inputs
        with current_tracer().inside(layer):
            y, _, probes = layer.applied(inputs, self.stage.tensor)
        if not probes:
            raise GraphError(f"The model's scores don't come from {self.layer!r}.")
        at = {str(number): probe for number, probe in enumerate(probes)}
        pieces = as_parts(score_gradients(y, self.gradient_of or "", chosen, at))
        return laid_out(ops.concatenate([*pieces.values()])[: len(y)], layer.file, self.stage)
