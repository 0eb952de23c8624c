"""A network and its loss in a snapshot, and back. Users' own go in with their recordings."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.errors import BadFormatError, VelesError, blame
from veles_lite.flow.registry import is_built_in
from veles_lite.flow.unit import Unit, constructor_arguments, wiring
from veles_lite.snapshot import CONSTANTS
from veles_lite.units.layers.layer import Layer
from veles_lite.units.losses.loss import Loss
from veles_lite.units.losses.several import Losses
from veles_lite.units.networks.description import describe_loss, describe_network, describe_unit, rebuild_unit
from veles_lite.units.networks.network import Network, Source
from veles_lite.units.networks.recorded import Entry, Holder, RecordedLayer, RecordedLoss
from veles_lite.units.networks.recordings import Recording, SampleSpecs, record_layer, record_loss, sample_specs

Kind = TypeVar("Kind", bound=Unit)
Tensors = Mapping[str, Values]


class Saver:
    """Describes an initialized network and its loss for snapshots. It records each of the user's units once."""

    def __init__(self, network: Network, loss: Loss) -> None:
        self._network, self._loss = network, loss
        self._entries: dict[Unit, Entry] = {}
        self.constants: dict[str, Values] = {}

    def layers(self) -> tuple[list[Entry], dict[str, Array]]:
        entries, arrays = describe_network(self._network)
        return [
            entry | self._portable_entry(layer) for entry, layer in zip(entries, self._network.layers, strict=True)
        ], arrays

    def loss(self) -> Entry:
        heads = {key: self._portable_entry(head) for key, (head, _) in self._loss.heads().items()}
        return describe_loss(self._loss) | heads.get("", {"built_in": True, "heads": heads})

    def _portable_entry(self, unit: Layer | Loss) -> Entry:
        if unit not in self._entries:
            try:
                self._entries[unit] = {"built_in": True} if is_built_in(type(unit)) else self._recorded(unit)
            except VelesError as error:
                self._entries[unit] = {"needs_its_class": error.args[0]}
        return self._entries[unit]

    def _recorded(self, unit: Layer | Loss) -> Entry:
        if isinstance(unit, RecordedLayer | RecordedLoss):
            recording, parts = Recording(unit.entry["recording"], [*unit.constants]), unit.entry.get("parts", {})
        elif isinstance(unit, Layer):
            recording, parts = record_layer(unit, sample_specs(unit.input_arrays())), _describe_parts(unit)
        else:
            recording, parts = record_loss(unit, sample_specs([unit.input, unit.target])), {}
        keys = [f"{CONSTANTS}{len(self.constants) + number}" for number in range(len(recording.constants))]
        self.constants |= dict(zip(keys, recording.constants, strict=True))
        return {"recording": recording.facts, "parts": parts, "constants": keys}


def _describe_parts(layer: Layer) -> dict[str, Entry]:
    parts, entries = layer.sub_layers(), dict[str, Entry]()
    paths = {part: path for path, part in parts.items()}
    for path, part in parts.items():
        frozen = any(other.frozen for above, other in parts.items() if f"{path}/".startswith(f"{above}/"))
        entries[path] = {"frozen": frozen, "rate_factor": part.rate_factor, "weight_decay": part.weight_decay}
        if is_built_in(type(part)):
            entries[path] |= describe_unit(part) | {"built_in": True}
            given = constructor_arguments(part)
            entries[path]["settings"] |= {name: paths.get(given[name]) for name in part.UNIT_ARGUMENTS if name in given}
    return entries


def rebuild_network(entries: Sequence[Entry], tensors: Tensors) -> Network:
    network, layers, arrays = Network(), dict[str, Layer](), dict[str, Array]()

    def filled(entry: Entry, layer: Layer) -> Layer:
        layer.name = entry["name"]
        _tuned(layer, entry)
        for name, (other, theirs) in entry["links"].items():
            if name in wiring(layer).demands:
                layer.link_attrs(layers[other], (name, theirs))
        for name in dict.fromkeys([*layer.state(), *entry["state"]]):
            key, values = entry["state"][name], tensors[entry["state"][name]]
            array = layer.state_array(name, trainable=name not in entry.get("untrained", ()))
            if arrays.setdefault(key, array) is array:
                with blame(layer):
                    array.write(values.astype(np.float32) if values.dtype.kind == "f" else values)
            layer.share_state(name, arrays[key])
        return layer

    for entry in entries:
        layer = _by_its_class(entry, tensors, lambda own: filled(own, rebuild_unit(own, Layer, layers)), record_layer)
        sources: list[Source] = [None if name is None else layers[name] for name in entry["inputs"]]
        layer = layers[entry["name"]] = layer or filled(entry, _recorded_layer(entry, tensors))
        network.join(layer, sources)
    return network


def rebuild_loss(entry: Entry, tensors: Tensors) -> Loss:
    if "heads" in entry:
        described = entry["settings"]["losses"]
        heads = {key: rebuild_loss(described[key] | more, tensors) for key, more in entry["heads"].items()}
        return Losses(heads, entry["settings"]["loss_weights"])
    loss = _by_its_class(entry, tensors, partial(rebuild_unit, base=Loss), record_loss)
    return loss or RecordedLoss(entry, [tensors[key] for key in entry["constants"]])


def _by_its_class(
    entry: Entry, tensors: Tensors, build: Callable[[Entry], Kind], record: Callable[[Kind, SampleSpecs], Recording]
) -> Kind | None:
    """A class that is defined serves only if it still does what the recording does."""
    if "recording" not in entry:
        return build(entry)
    with suppress(VelesError, LookupError, TypeError, ValueError):
        now = record(unit := build(entry), entry["recording"]["inputs"])
        constants = zip(now.constants, (tensors[key] for key in entry["constants"]), strict=True)
        same_parts = not isinstance(unit, Layer) or _settings(_describe_parts(unit)) == _settings(entry["parts"])
        if now.facts == entry["recording"] and same_parts and all(a.tobytes() == b.tobytes() for a, b in constants):
            return unit
    return None


def _settings(parts: Mapping[str, Entry]) -> object:
    return {path: (part.get("type"), part.get("settings")) for path, part in parts.items()}


def _recorded_layer(entry: Entry, tensors: Tensors) -> Layer:
    parts: dict[str, Layer] = {}
    for path, part in entry["parts"].items():
        if "type" in part and not part["built_in"]:
            raise BadFormatError(f"the part {path!r} of its {entry['name']} must be built in.")
        parts[path] = _tuned(rebuild_unit(part, Layer, parts) if "type" in part else Holder(), part)
    return RecordedLayer(entry, [tensors[key] for key in entry["constants"]], parts)


def _tuned(layer: Layer, entry: Entry) -> Layer:
    return layer.freeze(entry["frozen"]).tune(rate_factor=entry["rate_factor"], weight_decay=entry["weight_decay"])
