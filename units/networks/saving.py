"""A network and its loss in a snapshot, and back. Users' own go in with their recordings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Array, Values
from veles_lite.errors import BadFormatError, VelesError, blame
from veles_lite.flow.checkpoint import state_of
from veles_lite.flow.registry import is_built_in
from veles_lite.flow.unit import Unit, wiring
from veles_lite.snapshot import CONSTANTS
from veles_lite.transforms.guards import Guards
from veles_lite.units.layers.holdings import holder_of, share_state, state_array, sub_layers
from veles_lite.units.layers.layer import Layer
from veles_lite.units.losses.loss import Loss
from veles_lite.units.losses.several import Losses
from veles_lite.units.networks.description import (
    describe_loss,
    describe_network,
    describe_parts,
    rebuild_unit,
    setting_difference,
)
from veles_lite.units.networks.network import Network, Source
from veles_lite.units.networks.plain_attributes import restore_attributes
from veles_lite.units.networks.recorded import Entry, Holder, RecordedLayer, RecordedLoss, stored_of
from veles_lite.units.networks.recordings import Recording, changed_program, record_unit, unit_specs

Kind = TypeVar("Kind", bound=Layer | Loss)
Tensors = Mapping[str, Values]
_PROGRAMS = {
    "evaluation": "its forward",
    "training": "in training, its forward",
    "terms": "its forward",
    "predict": "its predict",
}


class _Recorded(NamedTuple):
    entry: Entry
    constants: dict[str, Values]
    guards: Guards


class Saver:
    """Describes an initialized network and its loss. A user's unit is recorded anew when what it read has changed."""

    def __init__(self, network: Network, loss: Loss) -> None:
        self._network, self._loss = network, loss
        self._recorded: dict[Unit, _Recorded] = {}
        self._numbers: dict[Unit, int] = {}
        self.changed: set[Unit] = set()
        """The units whose recordings have differed from one time to the next."""

    @property
    def constants(self) -> dict[str, Values]:
        """The tensors that the latest entries name."""
        return {key: values for own in self._recorded.values() for key, values in own.constants.items()}

    def record(self) -> None:
        """Bring the recordings up to date."""
        for layer in self._network.layers:
            self.portable_entry(layer)
        for head, _ in self._loss.heads().values():
            self.portable_entry(head)

    def layers(self) -> tuple[list[Entry], dict[str, Array]]:
        entries, arrays = describe_network(self._network)
        return [
            entry | self.portable_entry(layer) for entry, layer in zip(entries, self._network.layers, strict=True)
        ], arrays

    def loss(self, other: Loss | None = None) -> Entry:
        loss = other or self._loss
        heads = {key: self.portable_entry(head) for key, (head, _) in loss.heads().items()}
        return describe_loss(loss) | heads.get("", {"built_in": True, "heads": heads})

    def portable_entry(self, unit: Layer | Loss) -> Entry:
        """What it takes, besides the unit's description, to run it without its class."""
        if is_built_in(type(unit)):
            return {"built_in": True}
        earlier = self._recorded.get(unit)
        if earlier is None or not earlier.guards.hold():
            now = self._recorded[unit] = self._record(unit)
            if earlier and (
                earlier.entry != now.entry or not _same(earlier.constants.values(), now.constants.values())
            ):
                self.changed.add(unit)
        return self._recorded[unit].entry

    def _record(self, unit: Layer | Loss) -> _Recorded:
        guards = Guards()
        if isinstance(unit, RecordedLayer | RecordedLoss):
            recording = Recording(stored_of(unit).entry["recording"], [*stored_of(unit).constants])
        else:
            kinds = unit_specs(unit)
            with guards.recording():
                try:
                    recording = record_unit(unit, kinds, guards)
                except VelesError as error:
                    return _Recorded({"needs_its_class": error.args[0]}, {}, guards)
        number = self._numbers.setdefault(unit, len(self._numbers))
        constants = {f"{CONSTANTS}{number}/{place}": values for place, values in enumerate(recording.constants)}
        return _Recorded({"recording": recording.facts, "constants": [*constants]}, constants, guards)


def rebuild_network(entries: Sequence[Entry], tensors: Tensors, floats: DTypeLike = np.float32) -> Network:
    network, layers, arrays = Network(), dict[str, Layer](), dict[str, Array]()

    def filled(entry: Entry, layer: Layer) -> Layer:
        layer.name = entry["name"]
        _tune(layer, entry)
        for path, part in sorted(sub_layers(layer).items()):
            if stored := entry.get("parts", {}).get(path):
                _tune(part, stored)
                if not isinstance(part, Holder):
                    restore_attributes(part, stored.get("attributes", {}))
        for name, (other, theirs) in entry["links"].items():
            if name in wiring(layer).demands:
                layer.link_attrs(layers[other], (name, theirs))
        for name in dict.fromkeys([*state_of(layer), *entry["state"]]):
            key, values = entry["state"][name], tensors[entry["state"][name]]
            holder, attribute = holder_of(layer, name)
            array = state_array(holder, attribute, trainable=name not in entry.get("untrained", ()))
            if arrays.setdefault(key, array) is array:
                is_kept = values.dtype.kind != "f" or (values.dtype == np.float64 and holder._KEEPS_DOUBLES)  # noqa: SLF001
                with blame(layer):
                    array.write(values if is_kept else values.astype(floats, copy=False))
            share_state(holder, attribute, arrays[key])
        return layer

    for entry in entries:
        layer = _by_its_class(entry, tensors, lambda own: filled(own, rebuild_unit(own, Layer, layers)))
        sources: list[Source] = [None if name is None else layers[name] for name in entry["inputs"]]
        layer = layers[entry["name"]] = layer or filled(entry, _recorded_layer(entry, tensors))
        network.join(layer, sources)
    return network


def rebuild_loss(entry: Entry, tensors: Tensors) -> Loss:
    if "heads" in entry:
        described = entry["settings"]["losses"]
        heads = {key: rebuild_loss(described[key] | more, tensors) for key, more in entry["heads"].items()}
        return Losses(heads, entry["settings"]["loss_weights"])
    loss = _by_its_class(entry, tensors, partial(rebuild_unit, base=Loss))
    return loss or RecordedLoss(entry, [tensors[key] for key in entry["constants"]])


def recording_difference(entry: Entry, tensors: Tensors, unit: Layer | Loss) -> str | None:
    """How an initialized unit differs from what a snapshot's entry recorded, as a clause for a message.

    None if it does the same, or if the entry has no recording.
    """
    for key, head in entry.get("heads", {}).items():
        heads = unit.heads() if isinstance(unit, Loss) else {}
        if key in heads and (difference := recording_difference(head, tensors, heads[key][0])):
            return f"for {key!r}, {difference}"
    if "recording" not in entry:
        return None
    stored = Recording(entry["recording"], [tensors[key] for key in entry["constants"]])
    if isinstance(unit, RecordedLayer | RecordedLoss):
        entry, constants = stored_of(unit)
        if entry["recording"] == stored.facts and _same(constants, stored.constants):
            return None
        return "it comes from another recording"
    if isinstance(unit, Layer) and not _has_these_parts(unit, entry["parts"]):
        return "its sub-layers or their settings have changed"
    if isinstance(unit, Loss) and stored.facts["has_accuracy"] != unit.HAS_ACCURACY:
        return "its HAS_ACCURACY has changed"
    name = changed_program(unit, stored)
    return None if name is None else f"{_PROGRAMS[name]} calls other operations, or calls them with other numbers"


def _by_its_class(entry: Entry, tensors: Tensors, build: Callable[[Entry], Kind]) -> Kind | None:
    """A class that is defined serves only if it still does what the recording does."""
    if "recording" not in entry:
        return build(entry)
    with suppress(VelesError, LookupError, TypeError, ValueError, AttributeError, AssertionError):
        unit = build(entry)
        if recording_difference(entry, tensors, unit) is None:
            return unit
    return None


def _same(first: Iterable[Values], second: Iterable[Values]) -> bool:
    return [values.tobytes() for values in first] == [values.tobytes() for values in second]


def _has_these_parts(layer: Layer, stored: Mapping[str, Entry]) -> bool:
    parts, entries = sub_layers(layer), describe_parts(layer)
    if {path: own.get("type") for path, own in entries.items()} != {
        path: own.get("type") for path, own in stored.items()
    }:
        return False
    built_in = [path for path in parts if "type" in stored[path]]
    return not any(setting_difference(stored[path], entries[path], parts[path]) for path in built_in)


def _recorded_layer(entry: Entry, tensors: Tensors) -> Layer:
    parts, known = dict[str, Layer](), dict[str, Layer]()
    for path, part in entry["parts"].items():
        if "type" in part and not part["built_in"]:
            raise BadFormatError(f"the part {path!r} of its {entry['name']} must be built in.")
        if path not in known:  # a built-in layer makes its own sub-layers
            parts[path] = known[path] = rebuild_unit(part, Layer, known) if "type" in part else Holder()
            known |= {f"{path}/{inner}": layer for inner, layer in sub_layers(parts[path]).items()}
    return RecordedLayer(entry, [tensors[key] for key in entry["constants"]], parts)


def _tune(layer: Layer, entry: Entry) -> None:
    """Freezing reaches the sub-layers too, so their own entries come afterwards."""
    Layer.freeze(layer, entry["frozen"])
    Layer.tune(layer, rate_factor=entry["rate_factor"], weight_decay=entry["weight_decay"])
