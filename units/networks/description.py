"""A network as plain data, and back. Only types that the program has defined can come of it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np

from veles_lite.array import Array
from veles_lite.errors import BadFormatError, spelt
from veles_lite.flow.descriptions import build_among
from veles_lite.flow.links import data_links
from veles_lite.flow.registry import find_type, type_names
from veles_lite.flow.unit import Unit
from veles_lite.units.batches.arguments import current_arguments, first_arguments
from veles_lite.units.batches.batch_unit import BatchUnit
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.losses.loss import Loss
from veles_lite.units.losses.several import Losses
from veles_lite.units.networks.network import Network
from veles_lite.units.networks.recorded import Entry, RecordedLayer, RecordedLoss

Kind = TypeVar("Kind", bound=Unit)

_TUNING = ("frozen", "rate_factor", "weight_decay")
_UNSAVED, _NUMBER = "instance_of", "float"


def describe_unit(unit: Unit) -> Entry:
    """Defaults are spelt out, so that a later version's can't change what the file means."""
    if isinstance(unit, RecordedLayer | RecordedLoss):
        return {name: unit.entry[name] for name in ("type", "settings")}
    arguments = current_arguments(unit) if isinstance(unit, BatchUnit) else first_arguments(unit)
    kind, *_ = *type_names(type(unit)), type(unit).__name__
    return {"type": kind, "settings": {name: _plain(value) for name, value in arguments.items() if name != "name"}}


def describe_loss(loss: Loss) -> Entry:
    if not isinstance(loss, Losses):
        return describe_unit(loss)
    heads = {key: describe_unit(head) for key, head in loss.losses.items()}
    return {"type": "losses", "settings": {"losses": heads, "loss_weights": loss.loss_weights}}


def describe_network(network: Network) -> tuple[list[Entry], dict[str, Array]]:
    """An entry for each layer, and the arrays that those name. A shared array has the key of its first holder."""
    keys: dict[Array, str] = {}
    entries = []
    for layer, sources in network.sources.items():
        links = ((name, slot) for name, slot in data_links(layer) if name not in layer.input_names)
        made = {name: array for name, array in layer.state().items() if name not in layer.STATE}
        untrained = [name for name, array in made.items() if not isinstance(array, Tensor)]
        entries.append(
            {
                "name": layer.name,
                **describe_unit(layer),
                "inputs": [source and source.name for source in sources],
                "links": {name: [slot.unit.name, slot.name] for name, slot in links if slot.unit in network.sources},
                "state": {name: keys.setdefault(a, f"{layer.name}/{name}") for name, a in layer.state().items()},
                **{name: getattr(layer, name) for name in _TUNING},
                **({"untrained": untrained} if untrained else {}),
            }
        )
    return entries, {key: array for array, key in keys.items()}


def rebuild_unit(entry: Entry, base: type[Kind], known: Mapping[str, Unit] | None = None) -> Kind:
    kind = find_type(entry["type"], built_in=bool(entry.get("built_in")))
    if kind is None or not issubclass(kind, base):
        why = f", and can't run without its class: {entry['needs_its_class']}" if "needs_its_class" in entry else ""
        raise BadFormatError(
            f"it has a {base.__name__.lower()} of the type {entry['type']!r}, which isn't built in{why}. "
            + spelt("Import the file that defines it first.", "Name the file that defines it: --workflow FILE.")
        )
    for name, value in entry["settings"].items():
        if isinstance(value, dict) and _UNSAVED in value:
            raise BadFormatError(
                f"the {name!r} of its {entry['type']} was a {value[_UNSAVED]}, which a snapshot can't hold. Give that "
                "class arguments that are numbers, text or lists."
            )
        if name in kind.UNIT_ARGUMENTS and not isinstance(value, str | None):
            raise BadFormatError(f"the {name!r} of its {entry['type']} must be the name of a layer.")
    unit = build_among(
        {**_restored(entry["settings"]), "type": entry["type"]}, dict(known or {}), {entry["type"]: kind}
    )
    assert isinstance(unit, base)
    return unit


def first_difference(saved: Sequence[Entry], ours: Sequence[Entry], weights_exist: bool) -> str | None:
    """Why a run of one network can't go on as a run of the other. Rates and decays may change."""
    for place, (old, new) in enumerate(itertools.zip_longest(saved, ours), start=1):
        if old is None or new is None:
            return f"it has {len(saved)} layers, and this network has {len(ours)}"
        if (old["name"], old["type"]) != (new["name"], new["type"]):
            return f"its layer {place} is {old['name']} ({old['type']}), but here it is {new['name']} ({new['type']})"
        facts = {name: old[name] for name in ("inputs", "links", "frozen", *["state"] * weights_exist)}
        if change := changed_setting(old["settings"] | facts, new["settings"] | new):
            return f"its {old['name']} {change}"
    return None


def changed_setting(old: Entry, new: Entry) -> str | None:
    changed = (name for name in old if name != "force_numpy" and old[name] != new.get(name))
    return next((f"has {name}={old[name]!r}, but here it is {new.get(name)!r}" for name in changed), None)


def _plain(value: object) -> object:
    match value:
        case np.ndarray() | np.generic():
            return _plain(value.tolist())
        case float() if not math.isfinite(value):  # which JSON lacks
            return {_NUMBER: str(value)}
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple():
            return [_plain(item) for item in value]
        case dict() if all(isinstance(key, str) for key in value):
            return {key: _plain(item) for key, item in value.items()}
        case Unit():
            return value.name
        case PurePath():
            return str(value)
    # What a schedule was made of is worth keeping, though only a workflow file makes it again.
    parts = {field.name: _plain(getattr(value, field.name)) for field in fields(value)} if is_dataclass(value) else {}
    return {_UNSAVED: type(value).__name__, **parts}


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        return float(value[_NUMBER]) if [*value] == [_NUMBER] else {key: _restored(item) for key, item in value.items()}
    return [*map(_restored, value)] if isinstance(value, list) else value
