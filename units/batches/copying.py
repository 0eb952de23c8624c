"""What a copy of a layer or a loss takes along: its settings and weights, but no part of a workflow or a device."""

from collections.abc import Collection
from typing import Any

from veles_lite.flow.links import data_links, link
from veles_lite.flow.unit import Unit, wiring

_OF_THE_ENGINE = {"_wiring", "_slots", "workflow", "device"}


def portable_state(unit: Unit, ports: Collection[str], family: type[Unit]) -> dict[str, Any]:
    """The `ports` stay behind. Links to units of the `family` stay links, and others become values."""
    own = wiring(unit)
    attributes = {name: value for name, value in vars(unit).items() if name not in {*_OF_THE_ENGINE, *ports}}
    links = {}
    for name, source in data_links(unit):
        if name not in ports and isinstance(source.unit, family):
            links[name] = source.unit, source.name
        elif name not in ports and hasattr(unit, name):
            attributes[name] = getattr(unit, name)
    settings = {"arguments": own.arguments, "demands": [*own.demands], "renamed": {**own.renamed}}
    return {"attributes": attributes, "links": links, "wiring": settings}


def restore_state(unit: Unit, state: dict[str, Any]) -> None:
    vars(unit).update(state["attributes"], workflow=None)
    for name, value in (state["wiring"] | {"constructed": True}).items():
        setattr(wiring(unit), name, value)
    for name, (other, theirs) in state["links"].items():
        link(unit, name, other, theirs)
