"""A workflow as text for Graphviz or Mermaid. Control links are solid and data links dashed."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from veles_lite import settings
from veles_lite.flow.links import data_links
from veles_lite.flow.unit import Unit, wiring
from veles_lite.flow.workflow import EndPoint, StartPoint, Workflow


def to_dot(flow: Workflow) -> str:
    ids = _identifiers(flow)

    def quoted(lines: list[str]) -> str:
        return '"' + r"\n".join(line.replace("\\", r"\\").replace('"', r"\"") for line in lines) + '"'

    forms = "{id} [label={label}];", "subgraph cluster_{id} {{ label={label};", "}"
    lines = ["node [shape=box, style=rounded];", *_nodes(flow, ids, quoted, *forms)]
    for source, target, data in edges(flow):
        style = f" [style=dashed, color=gray, constraint=false, label={quoted([data])}]" if data else ""
        lines.append(f"{ids[source]} -> {ids[target]}{style};")
    return "digraph workflow {\n" + "".join(f"  {line}\n" for line in lines) + "}"


def to_mermaid(flow: Workflow) -> str:
    import html

    ids = _identifiers(flow)

    def quoted(lines: list[str]) -> str:
        # Mermaid writes character references as "#quot;".
        escaped = (html.escape(line.replace("#", "#35;"), quote=False).replace('"', "&quot;") for line in lines)
        return '"' + "<br>".join(line.replace("&", "#") for line in escaped) + '"'

    lines = [*_nodes(flow, ids, quoted, "{id}({label})", "subgraph {id} [{label}]", "end")]
    for source, target, data in edges(flow):
        lines.append(f"{ids[source]} {f'-.->|{quoted([data])}|' if data else '-->'} {ids[target]}")
    return "\n".join(["flowchart TD", *(f"  {line}" for line in lines)])


def _nodes(
    flow: Workflow, ids: dict[Unit, str], quoted: Callable[[list[str]], str], plain: str, opening: str, closing: str
) -> Iterator[str]:
    for unit in flow.units:
        yield (opening if isinstance(unit, Workflow) else plain).format(id=ids[unit], label=quoted(_label(unit)))
        if isinstance(unit, Workflow):
            yield from (f"  {line}" for line in _nodes(unit, ids, quoted, plain, opening, closing))
            yield closing


def _identifiers(flow: Workflow) -> dict[Unit, str]:
    return {unit: f"u{index}" for index, unit in enumerate(flow.walk())}


def _label(unit: Unit) -> list[str]:
    kind = [] if isinstance(unit, StartPoint | EndPoint) else [type(unit).__name__]
    gates = [gate for gate in ("gate_block", "gate_skip") if getattr(wiring(unit), gate) is not None]
    return [str(unit.name), *kind, *gates]


def edges(flow: Workflow) -> Iterator[tuple[Unit, Unit, str]]:
    """Source, target, and the linked attributes, which a control link has none of."""
    units = dict.fromkeys(flow.walk())
    for unit in units:
        entry = unit.start_point if isinstance(unit, Workflow) else unit
        data: defaultdict[Unit, list[str]] = defaultdict(list)
        for _, slot in data_links(unit):
            if slot.unit in units:
                data[slot.unit].append(slot.name)
        links = [*((source, "") for source in wiring(unit).sources), *((s, ", ".join(n)) for s, n in data.items())]
        for source, label in links:
            yield source.end_point if isinstance(source, Workflow) else source, entry, label


def outline(flow: Workflow) -> tuple[list[tuple[str, str]], list[tuple[int, int, str]]]:
    """Each plain unit's path and class in firing order, and the `edges` between their places."""
    places = {unit: place for place, unit in enumerate(unit for unit in flow.walk() if not isinstance(unit, Workflow))}
    links = [(places[source], places[target], data) for source, target, data in edges(flow)]
    return [(unit.path, type(unit).__name__) for unit in places], links


def graph(flow: Workflow, format: str = "dot") -> str:
    """A workflow's graph, as "dot" for Graphviz or "mermaid" for Markdown. Data links are dashed."""
    return to_dot(flow) if settings.choice("format", format, ("dot", "mermaid")) == "dot" else to_mermaid(flow)
