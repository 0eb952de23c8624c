"""The pass that lets a CPU run the two directions of a recurrent layer side by side.

Each takes a sample through time on one core, so in turn they would leave the others idle. It joins fusion's groups.
"""

from __future__ import annotations

from dataclasses import replace

from veles_lite.compiler.fusion import Fusion, Group
from veles_lite.ops.graph import Node
from veles_lite.ops.recurrence import Recur


def join_directions(fusion: Fusion) -> None:
    """Only in prediction, where no backward pass needs what the steps have kept."""
    groups = fusion.groups
    waiting = [group for group in groups if _is_prediction(group, fusion)]
    while waiting:
        first = waiting.pop(0)
        second = next((other for other in waiting if _are_opposite(first.anchor, other.anchor)), None)
        if second is None:
            continue
        start, end = groups.index(first), groups.index(second)
        between = groups[start + 1 : end]
        if start > end or not all(_can_move(group, first) for group in (*between, second)):
            continue
        # What needs the first direction has to follow both.
        made, before, after = {*first.results}, list[Group](), list[Group]()
        for group in between:
            follows = not made.isdisjoint(group.inputs)
            (after if follows else before).append(group)
            made.update(group.results if follows else ())
        if made.isdisjoint(second.inputs):
            groups[start : end + 1] = [*before, first, *after]
            first.opposite = second.anchor
            first.absorb(second)
            waiting.remove(second)


def _is_prediction(group: Group, fusion: Fusion) -> bool:
    if group.anchor is None or not isinstance(group.anchor.op, Recur) or group.scope.on_host:
        return False
    return fusion.in_memory.isdisjoint(group.anchor.outputs[2:])


def _are_opposite(first: Node | None, second: Node | None) -> bool:
    assert first is not None
    assert second is not None
    assert isinstance(first.op, Recur)
    are_alike = [x.type for x in first.inputs] == [x.type for x in second.inputs]
    return are_alike and second.op == replace(first.op, reverse=not first.op.reverse)


def _can_move(group: Group, first: Group) -> bool:
    is_pure = bool(group.results) and all(node.op.PURE for node in group.nodes)
    return is_pure and not group.scope.on_host and group.scope.position == first.scope.position
