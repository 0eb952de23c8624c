"""Resuming a run in which a release had read a model's file as other layers.

An ONNX file was built-in layers, or a graph whose norms didn't learn, and is now one `OnnxGraph`. RoBERTa's positions
were one layer, and are now a branch and its join. The new layers can't hold the stored state, so the stored ones take
their place.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from veles_lite.flow.checkpoint import state_of
from veles_lite.flow.graph import connected
from veles_lite.flow.links import data_links
from veles_lite.flow.unit import Unit, wiring
from veles_lite.snapshot import Snapshot
from veles_lite.units.layers.backward import Backward
from veles_lite.units.layers.holdings import holdings_of, input_names, output_of
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.positions import UnpaddedPositions
from veles_lite.units.layers.work import layer_work
from veles_lite.units.networks.description import describe_unit, setting_difference
from veles_lite.units.networks.network import Network
from veles_lite.units.networks.recorded import Entry
from veles_lite.units.networks.saving import rebuild_network

if TYPE_CHECKING:
    from veles_lite.units.training.training import Training

_LOG = logging.getLogger("veles_lite.run")
Match = dict[Layer, Sequence[Entry]]
"""For each of a network's layers, the stored ones in its place."""


def is_a_graph(layer: Layer) -> bool:
    return "onnx_graph" in type(layer).MAPPING


def is_a_new_branch(layer: Layer | None) -> bool:
    return isinstance(layer, UnpaddedPositions)


def may_differ(layer: Layer) -> bool:
    return is_a_graph(layer) or is_a_new_branch(layer)


def with_stored_layers(training: Training, snapshot: Snapshot) -> Network | None:
    """The network as the snapshot has it, wired into the Training. None if nothing has to be replaced, or can be."""
    saved, network = snapshot.facts["layers"], training.flat_network
    match = _matched(network, saved, {}) if snapshot.facts["run"].get("has_stored_layers") else None
    replaced = {layer: own for layer, own in (match or {}).items() if not _is_as_stored(layer, own, snapshot)}
    if not (match and replaced):
        return None
    names = {entry["name"] for own in replaced.values() for entry in own}
    entries = [e | {"inputs": [n if n in names else None for n in e["inputs"]]} for e in saved if e["name"] in names]
    layers = {layer.name: layer for layer in rebuild_network(entries, snapshot.tensors).layers}
    layers |= {own[0]["name"]: layer for layer, own in match.items() if layer not in replaced}
    stored = Network()
    for entry in saved:
        layer = stored.join(layers[entry["name"]], [layers.get(name) for name in entry["inputs"]])
        layer.name = entry["name"]
        if backward := layer_work(layer).backward:
            backward.name = f"{layer.name}_backward"
    stored.blocks = network.blocks
    for graph, own in replaced.items():
        _replace(training, graph, [layers[entry["name"]] for entry in own], stored)
    if training.ranks.leads:
        _LOG.warning(
            "The run goes on with the layers in its snapshot, as an earlier release had read the model's file. "
            "They share no weights with the model that was loaded now."
        )
    return stored


def _matched(network: Network, saved: Sequence[Entry], found: Match) -> Match | None:
    """Goes on from the layers that are `found`. A graph stands for any built-in layers on its one input."""
    if len(found) == len(network.sources) or not saved:
        return found if len(found) == len(network.sources) and not saved else None
    layer = network.layers[len(found)]
    if is_a_new_branch(layer):
        return _matched(network, saved, found | {layer: []})
    sources = [source for source in network.sources[layer] if not is_a_new_branch(source)]
    inputs = [source and found[source][-1]["name"] for source in sources]
    if not is_a_graph(layer):
        kind = describe_unit(layer)["type"] if sources == [*network.sources[layer]] else "learned_positions"
        fits = saved[0]["inputs"] == inputs and saved[0]["type"] == kind
        return _matched(network, saved[1:], found | {layer: saved[:1]}) if fits else None
    for count, entry in enumerate(saved, start=1):
        if not entry.get("built_in") or not {*inputs}.issuperset(entry["inputs"]):
            break
        inputs.append(entry["name"])
        is_frozen_alike = all(own["frozen"] for own in saved[:count]) == holdings_of(layer).tuning.frozen
        if is_frozen_alike and (match := _matched(network, saved[count:], found | {layer: saved[:count]})):
            return match
    return None


def _is_as_stored(layer: Layer, entries: Sequence[Entry], snapshot: Snapshot) -> bool:
    if not is_a_graph(layer):
        return [entry["type"] for entry in entries] == [describe_unit(layer)["type"]]
    (entry, *others), state = entries, state_of(layer)
    if others or [*entry["state"]] != [*state] or setting_difference(entry, describe_unit(layer), layer):
        return False
    return np.array_equal(snapshot.tensors[entry["state"]["graph"]], state["graph"].peek())


def _replace(training: Training, graph: Layer, layers: Sequence[Layer], network: Network) -> None:
    tuning = holdings_of(graph).tuning
    for layer in layers:
        Layer.tune(layer, rate_factor=tuning.rate_factor, weight_decay=tuning.weight_decay)
    if not wiring(graph).sources:  # its features are cached
        return
    for unit in connected(training.start_point, training.end_point):
        for name, slot in [*data_links(unit)]:
            if slot.unit is graph and layers:
                unit.link_attrs(layers[-1], (name, slot.name))
    given = dict(data_links(graph))[input_names(graph)[0]]
    for layer in layers:
        for name, source in zip(input_names(layer), network.sources[layer], strict=True):
            provider, attribute = (source, "output") if source in layers else (given.unit, given.name)
            layer.link_attrs(cast(Unit, provider), (name, attribute))
        layer_work(layer).loaded_batches = layer_work(graph).loaded_batches
    if graph is training.layers[-1]:
        output_of(layers[-1]).keep()
    backwards = [Backward(layer, name=f"{layer.name}_backward") for layer in reversed(layers)]
    for backward in backwards:
        backward.only_in_training = True
    _splice(graph, layers)
    _splice(cast(Unit, layer_work(graph).backward), backwards)


def _splice(old: Unit, chain: Sequence[Unit]) -> None:
    sources = [*wiring(old).sources]
    old.unlink_from(*sources)
    for unit in chain[:1]:
        unit.link_from(*sources)
    for earlier, later in itertools.pairwise(chain):
        later.link_from(earlier)
    for target in [*wiring(old).targets]:
        target.unlink_from(old).link_from(*chain[-1:] or sources)
