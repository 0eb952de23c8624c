"""What follows from a loop's counter and from constants, which the host can work out for each turn."""

from collections.abc import Mapping, Sequence

import numpy as np

from veles_lite.array import Values
from veles_lite.ops.control.branches import Cond
from veles_lite.ops.control.nesting import Control
from veles_lite.ops.graph import FLOAT, Node, Value
from veles_lite.ops.leaves import Load
from veles_lite.ops.subgraph import Parameter, Subgraph, nodes_between

_LARGEST_VALUE, _MOST_NODES = 64, 2**19


def affordable_turns(nodes: Sequence[Node]) -> int:
    """How often the host may compute these nodes. Never, unless they only count."""
    inner = [own for node in nodes if isinstance(node.op, Cond) for own in node.op.all_nodes]
    for node in (*nodes, *inner):
        needs_a_run = isinstance(node.op, Control | Load | Parameter) and not isinstance(node.op, Cond)
        if needs_a_run or any(y.size > _LARGEST_VALUE for y in node.outputs):
            return 0
    return _MOST_NODES // (1 + len(nodes) + len(inner))


def at_each_turn(
    values: Sequence[Value], counts: Mapping[Value, int]
) -> tuple[Value, list[dict[Value, Values]]] | None:
    """The counter that they follow from, and their contents in each turn. `counts` has each counter's turns."""
    made = (y for node in nodes_between((), values) for y in node.outputs)
    if (counter := next(filter(counts.__contains__, made), None)) is None:
        return None
    turn = Subgraph((counter,), (*values,))
    if counts[counter] > affordable_turns(turn.nodes):
        return None
    contents = (turn.compute([np.array(count, counter.dtype)], FLOAT) for count in range(counts[counter]))
    return counter, [dict(zip(values, own, strict=True)) for own in contents]
