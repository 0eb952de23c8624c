"""A network as plain data, and back. Only types that the program has defined can come of it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, is_dataclass
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np

from veles_lite.array import Array
from veles_lite.errors import BadFormatError, VelesError, spelt
from veles_lite.flow.checkpoint import state_of
from veles_lite.flow.descriptions import build_among
from veles_lite.flow.links import data_links
from veles_lite.flow.registry import find_type, is_built_in, type_names
from veles_lite.flow.unit import Unit, constructor_arguments
from veles_lite.units.batches.arguments import current_arguments, first_arguments
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.holdings import held_units, holder_of, holdings_of, input_names, sub_layers
from veles_lite.units.layers.layer import Layer
from veles_lite.units.losses.loss import Loss
from veles_lite.units.losses.several import Losses
from veles_lite.units.networks.composite import Composite
from veles_lite.units.networks.network import Network
from veles_lite.units.networks.plain_attributes import describe_attributes, restore_attributes
from veles_lite.units.networks.recorded import Entry, RecordedLayer, RecordedLoss, stored_of

Kind = TypeVar("Kind", bound=Unit)

_UNSAVED, _NUMBER, _PART = "instance_of", "float", "built_from"
_PARTS = (Layer, Composite, Loss)


def describe_unit(unit: Unit) -> Entry:
    """Defaults are spelt out, so that a later version's can't change what the file means."""
    if isinstance(unit, RecordedLayer | RecordedLoss):
        return {
            name: value for name, value in stored_of(unit).entry.items() if name in ("type", "settings", "attributes")
        }
    is_users = isinstance(unit, Layer | Loss) and not is_built_in(type(unit))
    return _construction(unit, set()) | ({"attributes": describe_attributes(unit)} if is_users else {})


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
        links = ((name, slot) for name, slot in data_links(layer) if name not in input_names(layer))
        state, parts = state_of(layer), describe_parts(layer)
        untrained = [name for name, array in state.items() if not _is_trainable(layer, name, array)]
        entries.append(
            {
                "name": layer.name,
                **describe_unit(layer),
                "inputs": [source and source.name for source in sources],
                "links": {name: [slot.unit.name, slot.name] for name, slot in links if slot.unit in network.sources},
                "state": {name: keys.setdefault(array, f"{layer.name}/{name}") for name, array in state.items()},
                **asdict(holdings_of(layer).tuning),
                "untrained": untrained,
                "parts": parts,
            }
        )
    return entries, {key: array for array, key in keys.items()}


def describe_parts(layer: Layer) -> dict[str, Entry]:
    """Its sub-layers, by path. Only the built-in ones have a type."""
    parts, entries = sub_layers(layer), dict[str, Entry]()
    paths = {part: path for path, part in parts.items()}
    stored = stored_of(layer).entry["parts"] if isinstance(layer, RecordedLayer) else {}
    for path, part in parts.items():
        entries[path] = asdict(holdings_of(part).tuning)
        if attributes := stored.get(path, {}).get("attributes", {}) | describe_attributes(part):
            entries[path]["attributes"] = attributes
        if is_built_in(type(part)):
            entries[path] |= describe_unit(part) | {"built_in": True}
            given = constructor_arguments(part)
            entries[path]["settings"] |= {name: paths.get(given[name]) for name in part.UNIT_ARGUMENTS if name in given}
    return entries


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
        if name in kind.UNIT_ARGUMENTS and not kind.NESTS and not isinstance(value, str | None):
            raise BadFormatError(f"the {name!r} of its {entry['type']} must be the name of a layer.")
    unit = build_among(
        {**_restored(entry["settings"]), "type": entry["type"]}, dict(known or {}), {entry["type"]: kind}
    )
    assert isinstance(unit, base)
    restore_attributes(unit, entry.get("attributes", {}))
    return unit


def first_difference(saved: Sequence[Entry], network: Network, weights_exist: bool) -> str | None:
    """Why a run of one network can't go on as a run of the other. Rates and decays may change."""
    ours, layers = describe_network(network)[0], network.layers
    for place, (old, new) in enumerate(itertools.zip_longest(saved, ours)):
        if old is None or new is None:
            return f"it has {len(saved)} layers, and this network has {len(ours)}"
        if (old["name"], old["type"]) != (new["name"], new["type"]):
            return (
                f"its layer {place + 1} is {old['name']} ({old['type']}), but here it is {new['name']} ({new['type']})"
            )
        names = ["inputs", "links", "frozen", "state"] if weights_exist else ["inputs", "links", "frozen"]
        if change := setting_difference(old, new, layers[place]) or changed_setting({n: old[n] for n in names}, new):
            return f"its {old['name']} {change}"
        for path, part in old.get("parts", {}).items():
            if path in new["parts"] and (change := changed_setting({"frozen": part["frozen"]}, new["parts"][path])):
                return f"its {old['name']}/{path} {change}"
    return None


def setting_difference(old: Entry, new: Entry, unit: Unit) -> str | None:
    """How the settings of a stored entry differ from those of `new`, which describes the unit as it is now."""
    theirs, ours = old["settings"], new["settings"]
    if is_built_in(type(unit)):
        return changed_setting(theirs, ours) and changed_setting(_canonical(theirs, unit), _canonical(ours, unit))
    assigned = {name: value for name, value in new.get("attributes", {}).items() if name in ours}
    if "attributes" in old:
        earlier = {name: value for name, value in old["attributes"].items() if name in assigned}
        return changed_setting(theirs, ours) or changed_setting(earlier, assigned)
    # Releases stored an argument as it had been assigned since, and of a layer only its name.
    same = {name for name in assigned if theirs.get(name) == _plain(getattr(unit, name, None), set())}
    same |= {name for name, value in first_arguments(unit).items() if any(held_units(name, value))}
    return changed_setting({name: value for name, value in theirs.items() if name not in same}, ours)


def changed_setting(old: Entry, new: Entry) -> str | None:
    changed = (name for name in old if name != "force_numpy" and old[name] != new.get(name))
    return next((f"has {name}={old[name]!r}, but here it is {new.get(name)!r}" for name in changed), None)


def _construction(unit: Unit, described: set[Unit]) -> Entry:
    """The layers among its arguments are described whole, unless it only refers to them by name."""
    arguments = current_arguments(unit) if isinstance(unit, Layer | Loss) else first_arguments(unit)
    references = () if unit.NESTS else unit.UNIT_ARGUMENTS
    kind, *_ = *type_names(type(unit)), type(unit).__name__
    settings = {name: _plain(value, None if name in references else described) for name, value in arguments.items()}
    settings.pop("name", None)
    return {"type": kind, "settings": settings}


def _canonical(settings: Entry, like: Unit) -> Entry:
    """A built-in class's settings as its constructor keeps them, so that a kernel of 3 equals one of (3, 3)."""
    references = {name: value for name, value in first_arguments(like).items() if name in like.UNIT_ARGUMENTS}
    with suppress(VelesError):
        unit = build_among({**_restored(settings), **references, "type": ""}, {}, {"": type(like)})
        kept = describe_unit(unit)["settings"]
        return {name: value if name in references else kept.get(name) for name, value in (kept | settings).items()}
    return settings


def _is_trainable(layer: Layer, path: str, array: Array) -> bool:
    holder, name = holder_of(layer, path)
    return isinstance(array, Tensor) and name not in holdings_of(holder).untrainable


def _plain(value: object, described: set[Unit] | None) -> object:
    """Without the set of units that are `described` already, a unit goes by its name."""
    match value:
        case np.ndarray() | np.generic():
            return _plain(value.tolist(), described)
        case float() if not math.isfinite(value):  # which JSON lacks
            return {_NUMBER: str(value)}
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple():
            return [_plain(item, described) for item in value]
        case dict() if all(isinstance(key, str) for key in value):
            return {key: _plain(item, described) for key, item in value.items()}
        case Unit() if described is None or not isinstance(value, _PARTS):
            return value.name
        case Unit() if described is not None and value not in described:
            described.add(value)
            return {_PART: _construction(value, described) | {"built_in": is_built_in(type(value))}}
        case PurePath():
            return str(value)
    # What a schedule was made of is worth keeping, though only a workflow file makes it again.
    names = [field.name for field in fields(value)] if is_dataclass(value) else []
    return {_UNSAVED: type(value).__name__, **{name: _plain(getattr(value, name), None) for name in names}}


def _restored(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_restored, value)]
    if not isinstance(value, dict):
        return value
    if [*value] == [_PART]:
        kind = find_type(value[_PART]["type"], built_in=bool(value[_PART]["built_in"]))
        return rebuild_unit(value[_PART], kind if kind and issubclass(kind, _PARTS) else Layer)
    if _UNSAVED in value:
        raise BadFormatError(f"one of its arguments held a {value[_UNSAVED]}, which a snapshot can't hold.")
    return float(value[_NUMBER]) if [*value] == [_NUMBER] else {key: _restored(item) for key, item in value.items()}
