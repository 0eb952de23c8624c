"""The layers of a workflow that was wired by hand, in a snapshot, and the model that two names cut out of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from veles_lite.array import Array, Values
from veles_lite.data.preprocessing import Scaling
from veles_lite.data.signature import Signature
from veles_lite.errors import VelesError, spelt, suggest
from veles_lite.flow.checkpoint import state_of
from veles_lite.flow.links import attributes, data_links, origin_of
from veles_lite.flow.ops_unit import OpsUnit
from veles_lite.flow.unit import Unit, constructor_arguments, wiring
from veles_lite.flow.workflow import Workflow
from veles_lite.snapshot import CONSTANTS
from veles_lite.units.batches.tensor import parts_of, steps_of
from veles_lite.units.layers.holdings import Tuning, input_names, output_of
from veles_lite.units.layers.layer import Layer
from veles_lite.units.loading.loader import Loader
from veles_lite.units.losses.elementwise import MeanSquaredError
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.network import Network
from veles_lite.units.networks.ops_units import OpsLayer, maps_one_array
from veles_lite.units.networks.recorded import Entry
from veles_lite.units.networks.saving import Saver

_BATCH_SIZE = 32


class WiredLayers:
    """Describes the layers of an initialized workflow, and the `OpsUnit`s that act as layers, by their paths.

    Any other giver of an input is a source.
    """

    def __init__(self, flow: Workflow) -> None:
        self._units = [unit for unit in flow.walk() if not isinstance(unit, Workflow)]
        self._layers = [unit for unit in self._units if isinstance(unit, Layer)]
        self._as_layers: dict[Unit, OpsLayer] = {
            unit: OpsLayer(unit, self._units)
            for unit in self._units
            if isinstance(unit, OpsUnit) and maps_one_array(unit)
        }
        self._undeclared: dict[str, Array] = {}
        self._blocks = [unit for unit in flow.walk() if isinstance(unit, Workflow)]
        self._loaders: dict[Array, Loader] = {unit.output: unit for unit in self._units if isinstance(unit, Loader)}
        self._precision, network = flow.precision, Network()
        network.sources = dict.fromkeys(self._layers, ())
        self._saver = Saver(network, MeanSquaredError())

    @property
    def constants(self) -> dict[str, Values]:
        """The tensors that the latest description names, besides the state."""
        return self._saver.constants | {key: array.read() for key, array in self._undeclared.items()}

    def describe(self, keys: Mapping[Array, str]) -> Entry | None:
        """`keys` say where the snapshot has each array of state."""
        described = self._layer_entries(keys) | dict(self._ops_entries(keys))
        if not described:
            return None
        entries, sources, names = [], dict[str, Entry](), dict[Array, str]()
        for unit in filter(described.__contains__, self._units):
            inputs = []
            for name in [self._as_layers[unit].input_name] if unit in self._as_layers else input_names(unit):
                if (array := getattr(unit, name)) not in names:
                    source, entry = self._source(unit, name, array)
                    names[array], sources[source] = source, entry
                inputs.append(names[array])
            names[output := output_of(unit)] = unit.path
            gives = _signature_of(output).to_json()
            entries.append(described[unit] | {"name": unit.path, "inputs": inputs, "gives": gives})
        losses = [unit for unit in self._units if isinstance(unit, Loss) and unit.input in names]
        blocks = {block.path: names.get(getattr(block, "output", None)) for block in self._blocks}  # type: ignore[arg-type]
        return {
            "layers": entries,
            "sources": sources,
            "blocks": blocks,
            "losses": {names[loss.input]: self._ending(loss) for loss in reversed(losses)},
            "precision": self._precision,
            "plain_loss": self._saver.loss(),
        }

    def _layer_entries(self, keys: Mapping[Array, str]) -> dict[Unit, Entry]:
        entries: dict[Unit, Entry] = {}
        for layer, entry in zip(self._layers, self._saver.layers()[0], strict=True):
            entries[layer] = entry | {
                "settings": entry["settings"] | dict(self._unit_arguments(layer)),
                "links": dict(self._links(layer)),
                "state": {name: keys[array] for name, array in state_of(layer).items()},
            }
        return entries

    def _ops_entries(self, keys: Mapping[Array, str]) -> Iterator[tuple[Unit, Entry]]:
        """One that can't be recorded stays a source."""
        for unit, layer in self._as_layers.items():
            if "recording" in (recorded := self._saver.portable_entry(layer)):
                arrays = state_of(layer)
                state = {name: keys.get(array, f"{CONSTANTS}{unit.path}/{name}") for name, array in arrays.items()}
                self._undeclared |= {state[name]: array for name, array in arrays.items() if array not in keys}
                entry = {"type": type(unit).__name__, "settings": {}, "links": {}, "parts": {}, **asdict(Tuning())}
                yield unit, entry | {"state": state, "untrained": [*state]} | recorded

    def _source(self, layer: Unit, name: str, array: Array) -> tuple[str, Entry]:
        holder, attribute = origin_of(layer, name)
        holders = ((unit, own) for unit in self._units for own, item in vars(unit).items() if item is array)
        if isinstance(holder, Layer | Workflow) and attribute != "output":  # it was assigned
            holder, attribute = next((pair for pair in holders if pair[1] == "output"), (holder, attribute))
        loader = self._loaders.get(array)
        takes_arrays = any(isinstance(getattr(holder, own, None), Array) for own in _given_to(holder))
        entry = {
            "signature": (Signature.of(loader.data) if loader else _signature_of(array)).to_json(),
            "batch_size": loader.batch_size if loader else _BATCH_SIZE,
            "is_computed": not loader and attribute != name and takes_arrays,
        }
        is_plain = attribute == "output" and not isinstance(holder, Layer)
        return holder.path if is_plain else f"{holder.path}.{attribute}", entry

    def _unit_arguments(self, layer: Layer) -> Iterator[tuple[str, str]]:
        given = constructor_arguments(layer)
        return ((name, given[name].path) for name in layer.UNIT_ARGUMENTS if given.get(name) in self._layers)

    def _links(self, layer: Layer) -> Iterator[tuple[str, list[str]]]:
        """What it takes of earlier layers besides its inputs, whether linked or assigned."""
        earlier, linked = self._layers[: self._layers.index(layer)], dict(data_links(layer))
        for name in dict.fromkeys([*linked, *wiring(layer).demands]).keys() - input_names(layer):
            value = getattr(layer, name, None)
            if name in linked and linked[name].unit in earlier:
                yield name, [linked[name].unit.path, linked[name].name]
            elif isinstance(value, Array) and value not in state_of(layer).values():
                holders = ([own.path, key] for own in earlier for key, item in attributes(own).items() if item is value)
                if (holder := next(holders, None)) is not None:
                    yield name, holder

    def _ending(self, loss: Loss) -> Entry:
        """With the signature of the loader whose targets, or whose samples, the loss compares with."""
        signature = None
        for loader in self._loaders.values():
            if loss.target is loader.target:
                signature = Signature.of(loader.data)
            elif loss.target is loader.output:
                signature = replace(Signature.of(loader.data), reconstructs=True, classes=None)
        return {"loss": self._saver.loss(loss), "signature": signature and signature.to_json()}


def model_facts(graph: Entry, first: str | None, last: str | None) -> dict[str, Any]:
    """The layers from `first` to `last`, as a Training's snapshot would describe them."""
    layers = {entry["name"]: entry for entry in graph["layers"]}
    end = _last_layer(graph, layers, last)
    start = None if first is None else _start_of(graph, layers, first)
    needed, sources = _needed_for(layers, end, start)
    if start is None and len(sources) == 1 and not graph["sources"][sources[0]]["is_computed"]:
        start = sources[0]
    elif start is None:
        why = " and ".join(sources) + (
            ", which is no layer, so the model would leave out its work" if len(sources) == 1 else ""
        )
        raise VelesError(f"{end} gets its input from {why}. Say where the model starts: {_option('input', sources)}.")
    elif others := [name for name in sources if name != start]:
        raise VelesError(f"{end} can't be computed from the input of {first} alone, since it needs {others[0]}.")
    if start not in sources:
        raise VelesError(f"{end} doesn't follow {first}.")
    source, ending = graph["sources"].get(start), graph["losses"].get(end)
    takes = Signature.from_json(source["signature"] if source else layers[start]["gives"])
    targets = ending and ending["signature"] and Signature.from_json(ending["signature"])
    return {
        "obstacle": None,
        "layers": [own | {"inputs": [None if name == start else name for name in own["inputs"]]} for own in needed],
        "loss": ending["loss"] if ending else graph["plain_loss"],
        "signature": _joined(takes, targets, Signature.from_json(layers[end]["gives"])).to_json(),
        "run": {"batch_size": source["batch_size"] if source else _BATCH_SIZE, "precision": graph["precision"]},
    }


def _last_layer(graph: Entry, layers: Mapping[str, Entry], name: str | None) -> str:
    if name is None:
        taken = {source for entry in layers.values() for source in entry["inputs"]}
        ends = [own for own in layers if own in graph["losses"]] or [own for own in layers if own not in taken]
        if len(ends) != 1:
            raise VelesError(f"it has several outputs. Say where the model ends: {_option('output', ends)}.")
        return ends[0]
    if name in layers:
        return name
    inner = _layers_in(graph, layers, name, [])
    return str(graph["blocks"][name] if graph["blocks"][name] in layers else inner[-1])


def _start_of(graph: Entry, layers: Mapping[str, Entry], name: str) -> str:
    """The source, or the layer, whose output the model is given."""
    if name in graph["sources"]:
        return name
    first = name if name in layers else _layers_in(graph, layers, name, [*graph["sources"]])[0]
    if len(inputs := {*layers[first]["inputs"]}) > 1:
        raise VelesError(f"{first} has {len(inputs)} inputs, so a model can't start there.")
    return str(inputs.pop())


def _layers_in(graph: Entry, layers: Mapping[str, Entry], block: str, also: list[str]) -> list[str]:
    if block not in graph["blocks"] or not (inner := [name for name in layers if name.startswith(f"{block}/")]):
        known = [*also, *(name for name in graph["blocks"] if graph["blocks"][name]), *layers]
        raise VelesError(f"it has no layer {block!r}.{suggest(block, known)} It has {', '.join(known[:40])}.")
    return inner


def _needed_for(layers: Mapping[str, Entry], end: str, start: str | None) -> tuple[list[Entry], list[str]]:
    """The layers in their order, and the names that their inputs come from, `start` among them if it is reached."""
    wanted, needed = {end}, list[Entry]()
    for name, entry in reversed([*layers.items()]):
        if name in wanted and name != start:
            needed.insert(0, entry)
            wanted |= {*entry["inputs"], *(other for other, _ in entry["links"].values())}
    linked = {other for entry in needed for other, _ in entry["links"].values()}
    if start in linked or start == end:
        raise VelesError(f"{end} needs more of {start} than its output, so the model must start before that.")
    return needed, sorted(wanted - {entry["name"] for entry in needed})


def _joined(takes: Signature, targets: Signature | None, gives: Signature) -> Signature:
    """The inputs of one signature, with the outputs of a loader's, if a loss compares with that loader."""
    if targets and replace(targets, reconstructs=takes.reconstructs, classes=takes.classes) == takes:
        return targets
    scaling = targets and targets.output_scaling
    if scaling and len(gives.sample) == 1 and not gives.sample[0] % len(scaling.mean):  # a flat image
        repeats = gives.sample[0] // len(scaling.mean)
        scaling = Scaling(scaling.mean * repeats, scaling.deviation * repeats)
    preprocessing = replace(takes.preprocessing, targets=scaling or None)
    classes = targets.classes if targets else None
    return Signature(takes.sample, takes.ragged, False, classes, preprocessing, takes.inputs, takes.integer)


def _signature_of(batch: Array) -> Signature:
    parts = {
        key: Signature(part.shape[1:], steps_of(part) is not None, integer=part.dtype.kind in "iu" and bool(key))
        for key, part in parts_of(batch).items()
    }
    return parts.get("") or Signature((), inputs=parts)


def _given_to(unit: Unit) -> list[str]:
    return [*wiring(unit).demands, *dict(data_links(unit)), "input"]


def _option(name: str, choices: list[str]) -> str:
    return " or ".join(spelt(f"{name}={choice!r}", f"--{name} {choice}") for choice in choices)
