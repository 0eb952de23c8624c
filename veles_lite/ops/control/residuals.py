"""Which values of each turn a scan's gradient keeps, and which it computes again."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from veles_lite.ops.context import is_for_any_size
from veles_lite.ops.control.scanning import Scan
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.gathering import Gather
from veles_lite.ops.graph import Node, Value
from veles_lite.ops.slicing import Assemble
from veles_lite.ops.subgraph import depending_on, nodes_between
from veles_lite.ops.views import View


def residuals_of(op: Scan, seeds: Sequence[Value], terms: Sequence[Value]) -> list[Value]:
    """The values to keep, so that the `terms` follow from them, the `seeds`, the sequences and the captured values."""
    carries, entries, captured = op.split(op.body.inputs)
    nodes = nodes_between([*op.body.inputs, *seeds], terms)
    backward, varying = depending_on(seeds, nodes), depending_on([*carries, *entries], nodes)
    given = {*seeds, *entries, *captured}

    def cut(is_recomputed: Callable[[Node], bool]) -> list[Value]:
        return _cut(terms, given, lambda v: v in backward or v not in varying or is_recomputed(v.node), {*carries})

    if op.recomputes or is_for_any_size():
        return cut(lambda node: True)
    # Elementwise work joins a kernel that runs anyway, so the cut that moves the fewest bytes is the fastest.
    cuts = [cut(lambda node, kinds=kinds: isinstance(node.op, kinds)) for kinds in _RECOMPUTED]  # type: ignore[misc]
    # A carry is written anyway, so it costs a little less than other values.
    return min(cuts, key=lambda kept: _bytes(kept) - _bytes({*kept} & {*carries}) / 8)


def _bytes(values: Collection[Value]) -> int:
    return sum(value.padded_size * value.dtype.itemsize for value in values)


# A wrapped or reflected border is a gather.
_RECOMPUTED = View, View | Assemble | Gather | Elementwise


def _cut(
    terms: Sequence[Value], given: Collection[Value], is_computed: Callable[[Value], bool], carries: Collection[Value]
) -> list[Value]:
    kept, seen, waiting = list[Value](), {*given}, [*terms]
    while waiting:
        if (value := waiting.pop()) in seen:
            continue
        seen.add(value)
        if value not in carries and is_computed(value):
            waiting += (*value.node.inputs, *value.node.operands)
        else:
            kept.append(value)
    return kept
