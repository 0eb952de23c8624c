"""Mistakes in a unit's data links."""

import difflib

from veles_lite.errors import GraphError, suggest
from veles_lite.flow.links import attributes, data_links
from veles_lite.flow.unit import Unit, wiring


def check_demands(unit: Unit) -> None:
    demands = wiring(unit).demands
    for name in demands:
        if getattr(unit, name, None) is None:
            check_links(unit)
            near = difflib.get_close_matches(name, attributes(unit).keys() - {name, *demands}, 1, 0.8)
            hint = f" It has {near[0]!r}: is that misspelt?" if near else ""
            raise GraphError(f"it needs {name!r}. Assign it, or link it with link_attrs.{hint}")


def check_links(unit: Unit) -> None:
    for name, source in data_links(unit):
        if not hasattr(source.unit, source.name):
            origin = source.origin()
            public = (known for known in dir(origin.unit) if known[0] != "_" and hasattr(origin.unit, known))
            outside = unit.workflow is not None and origin.unit.workflow is None
            raise GraphError(
                f"{name!r} is linked to {origin.name!r} of {origin.unit}, which has no such attribute"
                f"{' and is not part of the workflow' if outside else ''}.{suggest(origin.name, public)}"
            )
    for name in vars(unit):
        if name.startswith("gate") and difflib.get_close_matches(name, ("gate_block", "gate_skip"), 1, 0.8):
            raise GraphError(f"{name!r} is not a gate.{suggest(name, ('gate_block', 'gate_skip'))}")
