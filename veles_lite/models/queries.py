"""What a model can be asked for, besides its output."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from veles_lite import ops
from veles_lite.data.parts import as_parts, first_part, from_parts, keys_text
from veles_lite.errors import BadFormatError, GraphError, shape_text, suggest
from veles_lite.ops import Value
from veles_lite.ops.differentiation import gradients
from veles_lite.units.layers.holdings import sub_layers
from veles_lite.units.layers.tracer import Traced, current_tracer
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.network import Network

# No user's key has this form, so these can travel in the same dicts.
OUTPUT, LOSS, CHOSEN = "\0output", "\0loss ", "\0chosen"


@dataclass(frozen=True)
class Query:
    layer: str | None = None
    """Whose output it is about, if not the last layer's."""
    with_losses: bool = False
    """Whether the losses that layers add come too."""
    gradient_of: str | None = None
    """The key of an output. The input then also has each sample's CHOSEN class, and the result is that score's
    gradient, at `layer` or else at the input."""

    def apply(self, network: Network, x: Traced) -> Any:
        inputs = dict(as_parts(x))
        chosen = inputs.pop(CHOSEN, None)
        x = inputs.get(OUTPUT, inputs) if chosen is not None else x
        y = network.apply(x)
        asked = (x if chosen is not None else y) if self.layer is None else _output_of(network, self.layer)
        if chosen is not None:
            return score_gradients(y, self.gradient_of or "", chosen, asked)
        if not self.with_losses:
            return asked
        losses = current_tracer().losses.items()
        added = {LOSS + name: ops.broadcast_to(loss, first_part(x).shape[:1]) for name, loss in losses}
        return {key or OUTPUT: part for key, part in as_parts(asked).items()} | added


@dataclass(frozen=True, kw_only=True)
class Predictions(Query):
    """The outputs after a loss's `predict`. The predictor then undoes the targets' scaling."""

    loss: Loss

    def apply(self, network: Network, x: Traced) -> Any:
        return self.loss.predict(network.apply(x))


def _output_of(network: Network, name: str) -> Traced:
    layers: dict[str, object] = {key: block.layers[-1] for key, block in network.blocks.items()}  # type: ignore[attr-defined]
    for layer in network.layers:
        layers |= {f"{layer.name}/{path}": part for path, part in sub_layers(layer).items()} | {str(layer.name): layer}
    outputs = current_tracer().outputs
    if layers.get(name) not in outputs:
        known = [key for key, layer in layers.items() if layer in outputs]
        raise GraphError(f"The model has no layer {name!r}.{suggest(name, known)} It has {', '.join(known[:40])}.")
    output: Traced = outputs[layers[name]]
    return output


def score_gradients(y: Traced, key: str, chosen: Value, at: Traced) -> Any:
    if key not in (outputs := as_parts(y)):
        raise BadFormatError(
            f"The model's output is {keys_text(outputs)}. Say which one with output=, or leave that out."
        )
    scores, places = outputs[key], {name: part for name, part in as_parts(at).items() if part.dtype.kind == "f"}
    if scores.dtype.kind != "f" or scores.ndim < 2 or not places:
        raise BadFormatError(
            f"A gradient needs floats, and scores along the last axis, not {shape_text(scores.shape)}."
        )
    labels = ops.expand_dims(chosen, range(1, scores.ndim))
    seed = ops.where(
        labels >= scores.shape[-1], ops.nan, ops.astype(labels == ops.arange(scores.shape[-1]), scores.dtype)
    )
    found = gradients([(scores, ops.broadcast_to(seed, scores.shape))], [*places.values()])
    terms = zip(places.items(), found, strict=True)
    return from_parts({name: ops.zeros_like(part) if term is None else term for (name, part), term in terms})


OUTPUTS_ONLY = Query()
