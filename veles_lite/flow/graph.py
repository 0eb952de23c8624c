"""The graph of a workflow: finding its units, naming them, checking it, and ordering it.

Importing networkx takes a tenth of a start, so that waits for a graph that is faulty, fed back, or asked for.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

from veles_lite.errors import GraphError
from veles_lite.flow.links import data_links
from veles_lite.flow.unit import Repeater, Unit, name_stem, wiring

if TYPE_CHECKING:
    import networkx as nx


def connected(*ends: Unit) -> list[Unit]:
    """All units that control links join to these, in either direction."""
    found: dict[Unit, None] = {}
    for end in ends:
        waiting, found[end] = deque([end]), None
        while waiting:
            unit = waiting.popleft()
            for other in (*wiring(unit).targets, *wiring(unit).sources):
                if other not in found:
                    found[other] = None
                    waiting.append(other)
    return list(found)


def control_graph(units: Sequence[Unit]) -> nx.DiGraph[Unit]:
    """With an edge for each control link."""
    import networkx as nx

    graph: nx.DiGraph[Unit] = nx.DiGraph()
    graph.add_nodes_from(units)
    graph.add_edges_from((unit, target) for unit in units for target in wiring(unit).targets)
    return graph


def give_names(units: Sequence[Unit], reserved: Collection[str | None] = ()) -> None:
    """Number the unnamed units of each kind in order. A name, once given, stays."""
    taken = Counter(unit.name for unit in units if unit.name)
    for name, count in taken.items():
        if count > 1:
            raise GraphError(f"{count} units are named {name!r}. Names must differ within a workflow.")
    numbers: Counter[str] = Counter()
    for unit in units:
        while unit.name is None:
            stem = name_stem(type(unit))
            numbers[stem] += 1
            if (name := f"{stem}{numbers[stem]}") not in taken and name not in reserved:
                unit.name, taken[name] = name, 1


def firing_order(start: Unit) -> list[Unit]:
    """The units that can fire, each after its sources. A link to an earlier unit closes a loop."""
    order: list[Unit] = []
    signals: Counter[Unit] = Counter()
    ready, repeaters = [start], deque[Unit]()
    while ready or repeaters:
        # Repeaters go last, so that all their links from outside the loop point forward.
        unit = ready.pop() if ready else repeaters.popleft()
        order.append(unit)
        for target in reversed(wiring(unit).targets):
            signals[target] += 1
            if target is start:
                continue
            if isinstance(target, Repeater):
                if signals[target] == 1:
                    repeaters.append(target)
            elif signals[target] == len(wiring(target).sources):
                ready.append(target)
    return order


def check(units: Sequence[Unit], order: Sequence[Unit], start: Unit, end: Unit) -> None:
    """Refuse a graph in which some unit could never fire."""
    if len(order) == len(units) and not wiring(start).sources:
        return
    import networkx as nx

    graph = control_graph(units)
    plain = graph.copy()
    plain.remove_nodes_from([unit for unit in graph if isinstance(unit, Repeater)])
    for component in nx.strongly_connected_components(plain):
        if len(component) > 1 or any(plain.has_edge(unit, unit) for unit in component):
            loop = [source for source, *_ in nx.find_cycle(plain.subgraph(component))]
            raise GraphError(
                f"The loop {' → '.join(unit.path for unit in [*loop, loop[0]])} has no Repeater, so its units "
                "would wait for each other. Enter the loop through a Repeater."
            )
    if wiring(start).sources:
        raise GraphError(f"Nothing can signal the start point, but {listing(wiring(start).sources)} is linked to it.")
    reachable = nx.descendants(graph, start) | {start}
    if end not in reachable:
        last = [unit for unit in order if not wiring(unit).targets] or order[-1:]
        raise GraphError(
            f"No control link leads from the start point to the end point: signals stop at {listing(last)}. "
            "Call flow.end_point.link_from(...)."
        )
    for unit in graph:
        if unit not in reachable and not wiring(unit).sources:
            raise GraphError(
                f"{unit} can never fire: no control link leads to it, yet {listing(wiring(unit).targets)} waits for it."
            )
    fired = set(order)
    for unit in graph:
        if unit not in fired:
            missing = [source for source in wiring(unit).sources if source not in fired]
            raise GraphError(f"{unit} can never fire: it waits for {listing(missing)}, which can't fire before it.")


def dependency_order(order: Sequence[Unit]) -> list[Unit]:
    """The order to initialize in: a unit comes after its sources, and after the units whose data it links.

    Where data is fed back, so that both can't hold, firing order decides.
    """
    place = {unit: index for index, unit in enumerate(order)}

    def member(unit: Unit | None) -> Unit | None:
        while unit is not None and unit not in place:
            unit = unit.workflow
        return unit

    edges: list[tuple[int, int]] = []
    for unit, index in place.items():
        edges += [(place[source], index) for source in wiring(unit).sources if place.get(source, index) < index]
        owners = (member(source.unit) for _, source in data_links(unit))
        edges += [(place[owner], index) for owner in owners if owner is not None]
    if all(first <= second for first, second in edges):
        return list(order)
    import networkx as nx

    needs: nx.DiGraph[int] = nx.DiGraph(edges)
    needs.add_nodes_from(range(len(order)))
    knots = nx.condensation(needs)
    members = {knot: sorted(knots.nodes[knot]["members"]) for knot in knots}
    in_order = nx.lexicographical_topological_sort(knots, key=lambda knot: members[knot][0])
    return [order[index] for knot in in_order for index in members[knot]]


def loop_heads(order: Sequence[Unit]) -> list[Unit]:
    """The Repeater by which each outermost loop is entered."""
    repeaters = [unit for unit in order if isinstance(unit, Repeater)]
    reached = {repeater: _downstream(repeater) for repeater in repeaters}
    return [
        repeater
        for place, repeater in enumerate(repeaters)
        if not any(earlier in reached[repeater] and repeater in reached[earlier] for earlier in repeaters[:place])
    ]


def _downstream(unit: Unit) -> set[Unit]:
    """All units that its signals can lead to."""
    reached, waiting = set[Unit](), [unit]
    while waiting:
        new = {*wiring(waiting.pop()).targets} - reached
        reached |= new
        waiting += new
    return reached


def listing(units: Iterable[Unit]) -> str:
    return " and ".join(map(str, units))
