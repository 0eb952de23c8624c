"""The pass that lets a CPU's convolution measure its result's mean and variance in passing, as for a batch norm.

The centre that those are summed around isn't known before the convolution ends. So each part of its pixels is summed
around its own first one, which keeps a large mean from swallowing the variance.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from veles_lite.array import Values
from veles_lite.compiler.fusion import SMALL_BYTES
from veles_lite.compiler.graph import Graph, copied, unshaped
from veles_lite.compiler.sealing import is_sealed
from veles_lite.ops.convolution import Conv
from veles_lite.ops.elementwise import operands_of
from veles_lite.ops.graph import FLOAT, Node, Value
from veles_lite.ops.leaves import Constant, Load
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.views import Broadcast, with_shape


@dataclass(frozen=True)
class Moments(Reduce):
    """Of each channel: its first value, its mean's offset from that, and the sum of its squared deviations.

    Only an epilogue computes it.
    """

    def compute(self, node: Node, *inputs: Values) -> tuple[Values, ...]:  # type: ignore[override]
        rows = inputs[0].reshape(-1, inputs[0].shape[-1]).astype(np.float64)
        return rows[0], (rows - rows[0]).mean(axis=0), len(rows) * rows.var(axis=0)


def measure_in_epilogues(graph: Graph) -> Graph:
    """Rewrites the sums of `x - centre` and of its square over all pixels, where a convolution makes x."""
    sums = {node: found for node in graph.nodes if (found := _summed_deviations(node))}
    measured = {x for x, _, is_squared in sums.values() if is_squared and _is_an_epilogues(x, graph)}
    if not measured:
        return graph
    new: dict[Value, Value] = {}
    moments: dict[Value, Sequence[Value]] = {}

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node in sums and sums[node][0] in measured:
            x, centre, is_squared = sums[node]
            (first, offset, spread), count = moments[x], x.size // x.shape[-1]
            rest = first - with_shape(new[centre], first.shape) + offset
            outputs = [with_shape(spread + count * rest * rest if is_squared else count * rest, node.outputs[0].shape)]
        else:
            outputs = [*copied(node, inputs)]
        new.update(zip(node.outputs, outputs, strict=True))
        if node.outputs and (x := node.outputs[0]) in measured:
            moments[x] = Node(Moments("sum", (*range(x.ndim - 1),)), outputs, [(x.shape[-1:], FLOAT)] * 3).outputs
        return outputs

    return graph.rewritten(rule)


def _summed_deviations(node: Node) -> tuple[Value, Value, bool] | None:
    """The x and the centre, and whether their difference is squared."""
    if type(node.op) is not Reduce or node.op.kind != "sum" or node.scope.on_host:
        return None
    (terms,) = node.inputs
    factors = operands_of(terms, "multiply")
    is_squared = bool(factors) and factors[0] is factors[1]
    deviations = terms.node.inputs[0] if is_squared else terms
    if not operands_of(deviations, "subtract") or node.op.axes != (*range(terms.ndim - 1),):
        return None
    x, centre = unshaped(deviations.node.inputs[0]), _per_channel(deviations.node.inputs[1])
    return (x, centre, is_squared) if centre is not None and x.shape[-1:] == terms.shape[-1:] else None


def _is_an_epilogues(x: Value, graph: Graph) -> bool:
    """Whether it is a large result of a convolution, with at most a bias added."""
    product = x.node
    if operands_of(x, "add"):
        sums, bias = x.node.inputs[0], _per_channel(x.node.inputs[1])
        if bias is None or not isinstance(unshaped(bias).node.op, Load) or len(graph.users[sums]) > 1:
            return False
        product = sums.node
    if not isinstance(product.op, Conv) or isinstance(product.inputs[1].node.op, Constant):
        return False
    scopes = product.scope, x.node.scope
    is_apart = any(scope.on_host or is_sealed(scope) for scope in scopes) or scopes[0].region != scopes[1].region
    return not is_apart and x.dtype == FLOAT and 4 * x.size >= SMALL_BYTES and x.shape[-1] > 1


def _per_channel(value: Value) -> Value | None:
    """What it repeats for each pixel."""
    if not isinstance(value.node.op, Broadcast):
        return None
    (source,) = value.node.inputs
    return source if source.shape[-1:] == value.shape[-1:] == (source.size,) else None
