"""The first half of fusion: which elementwise values get memory, and which are computed wherever they are needed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from veles_lite.compiler.graph import Graph, unviewed
from veles_lite.compiler.layouts import Layout, Path, path_to
from veles_lite.compiler.patterns import operands, pools_its_target
from veles_lite.compiler.sealing import is_seal_between, is_sealed
from veles_lite.ops.elementwise import Elementwise, Foreign
from veles_lite.ops.graph import FLOAT, Node, Value
from veles_lite.ops.leaves import Iota, Scalar
from veles_lite.ops.narrow import ROUND_TO_BFLOAT16
from veles_lite.ops.pooling import Pick, SelectPool
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.slicing import Assemble
from veles_lite.ops.views import View

# In simple operations. Computing a value twice must cost less than writing and reading it.
_CHEAP, _EXPENSIVE = 4, 8
_SIMPLE = {"add", "subtract", "multiply", "negative", "abs", "maximum", "minimum", "where", "equal", "not_equal"}
_SIMPLE |= {"less", "less_equal", "greater", "greater_equal", "invert", "bitwise_and", "bitwise_or", "top_bits"}
# A kernel's text and its arguments stay within what every compiler takes.
MOST_OPERATIONS, MOST_OPERANDS = 96, 24


@dataclass(frozen=True)
class _Cost:
    """Of computing a value from what is in memory."""

    work: int = 0
    reads: int = 0
    """Of arrays as large as the value."""
    nodes: frozenset[Node] = frozenset()
    leaves: frozenset[Value] = frozenset()


def is_inlinable(node: Node) -> bool:
    return isinstance(node.op, Elementwise | View | Scalar | Iota)


def pooled_products(graph: Graph) -> dict[Node, Node]:
    """The pools and picks that a convolution's kernel can do, so that its wide result never exists; and that node."""
    found: dict[Node, Node] = {}
    for node in graph.nodes:
        if isinstance(node.op, SelectPool) and len(node.inputs) == 1:
            found |= _pooled_product(graph, node)
        elif isinstance(node.op, Pick) and node not in found:
            (wide, _), product = node.inputs, node.inputs[0].node
            alone = len(graph.users[wide]) == 1 and product.scope.region == node.scope.region
            found |= {node: product} if alone and pools_its_target(product, node.op.window) else {}
    return found


def choose_roots(graph: Graph, pooled: Collection[Node], fuse: bool) -> set[Value]:
    """The values of inlinable nodes that are computed once, into memory."""
    # A value is rounded in order to be stored.
    roots = {node.outputs[0] for node in graph.nodes if node.op == ROUND_TO_BFLOAT16}
    for node in graph.nodes:
        if not is_inlinable(node) and not isinstance(node.op, Reduce | Assemble):
            needed = node.inputs[1:] if node in pooled else operands(node, fuse)
            roots.update(value for value in needed if is_inlinable(value.node) and not _host_view(node, value, roots))
    costs = _costs(graph, roots, fuse)
    uses: defaultdict[Value, set[tuple[Node, Path]]] = defaultdict(set)
    for node in reversed(graph.nodes):
        if not isinstance(node.op, View) or node.outputs[0] in roots:
            inlined = is_inlinable(node) and node.outputs[0] not in roots
            if inlined and _is_worth_memory(node, uses[node.outputs[0]], costs.get(node.outputs[0], _Cost())):
                roots.add(node.outputs[0])
                inlined = False
            for user, path in uses[node.outputs[0]] if inlined else [(node, ())]:
                for value in node.inputs:
                    base, longer = path_to(value, path, roots)
                    uses[base].add((user, longer))
    return roots


def _host_view(user: Node, value: Value, roots: set[Value]) -> bool:
    """numpy takes a view as it is, and needs memory only for what lies under it."""
    if user.scope.on_host and user.outputs and isinstance(value.node.op, View):
        roots.update(base for base in [unviewed(value)] if isinstance(base.node.op, Elementwise))
        return True
    return False


def _costs(graph: Graph, roots: set[Value], fuse: bool) -> dict[Value, _Cost]:
    """It adds to `roots` where an expression would grow too large, or nothing is to fuse."""
    costs: dict[Value, _Cost] = {}

    def of(value: Value) -> _Cost:
        base = path_to(value, (), roots)[0]
        if base in roots or not is_inlinable(base.node):
            return _Cost(0, int(base.size >= value.size > 1), leaves=frozenset([base]))
        cost = costs.get(base, _Cost())
        return (
            cost
            if base.size >= value.size
            else _Cost(cost.work if cost.work <= _CHEAP else 0, 0, cost.nodes, cost.leaves)
        )

    for node in (node for node in graph.nodes if isinstance(node.op, Elementwise)):
        assert isinstance(node.op, Elementwise)
        (value,), inputs = node.outputs, [*dict.fromkeys(node.inputs)]
        while _is_too_large(cost := _sum(node, [*map(of, inputs)])):
            roots.add(path_to(max(inputs, key=lambda v: len(of(v).nodes) + len(of(v).leaves)), (), roots)[0])
        costs[value] = cost
        is_mask = value.size == 1 or (value.dtype != FLOAT and cost.work <= _CHEAP and not cost.reads)
        crossing = any(user.scope.on_host != node.scope.on_host for user in graph.users[value])
        fuses = (fuse or is_sealed(node.scope)) and not node.scope.on_host
        at_a_seal = any(is_seal_between(node.scope, user.scope) for user in graph.users[value])
        if (crossing and node.scope.on_host) or ((at_a_seal or not fuses) and not is_mask):
            roots.add(value)
    return costs


def _sum(node: Node, parts: list[_Cost]) -> _Cost:
    assert isinstance(node.op, Elementwise)
    simple = node.op.name in _SIMPLE or node.op.name.startswith("to_")
    # A kernel computes a scalar before its loop.
    work = 0 if node.outputs[0].size == 1 else (1 if simple else _EXPENSIVE) + sum(part.work for part in parts)
    nodes = frozenset([node]).union(*(part.nodes for part in parts))
    return _Cost(work, sum(part.reads for part in parts), nodes, frozenset().union(*(part.leaves for part in parts)))


def _is_too_large(cost: _Cost) -> bool:
    """Whether it exceeds one kernel's limits, or needs two users' kernel files, whose names would clash."""
    files = {node.op.source for node in cost.nodes if isinstance(node.op, Foreign)}
    return len(cost.nodes) > MOST_OPERATIONS or len(cost.leaves) > MOST_OPERANDS or len(files) > 1


def _is_worth_memory(node: Node, uses: set[tuple[Node, Path]], cost: _Cost) -> bool:
    """A backward pass always computes again, since keeping costs memory too."""
    near = [(user, path) for user, path in uses if user.scope.region == node.scope.region]
    repeated = len(near) > 1 or any(_repeats(path, node.outputs[0].size) for _, path in uses)
    return repeated and (cost.work > _CHEAP or cost.reads > 1)


def _repeats(path: Path, size: int) -> bool:
    return any(not dim.stride for dim in Layout.of(size, path).dims)


def _pooled_product(graph: Graph, pool: Node) -> dict[Node, Node]:
    """Only elementwise nodes may lie between the two, and nothing else may need their values."""
    assert isinstance(pool.op, SelectPool)
    between, products, waiting = {pool}, set[Node](), [pool.inputs[0].node]
    while waiting:
        node = waiting.pop()
        if pools_its_target(node, pool.op.window):
            products.add(node)
        elif isinstance(node.op, Elementwise) and node not in between and not node.scope.on_host:
            between.add(node)
            waiting += (value.node for value in node.inputs)
    if len(products) != 1 or pool.scope.on_host or len(between) > MOST_OPERANDS:
        return {}
    (product,) = products
    wide, picks = {product}, list[Node]()
    for node in sorted(between - {pool}, key=lambda node: node.serial):
        if any(value.node in wide for value in node.inputs):
            wide.add(node)
    for node in wide:
        for user in graph.users[node.outputs[0]]:
            if node is product and isinstance(user.op, Pick) and user.inputs[1] is pool.outputs[1] and not picks:
                picks.append(user)
            elif user not in wide and user is not pool:
                return {}
    files = {node.op.source for node in between if isinstance(node.op, Foreign)}
    return (
        dict.fromkeys([pool, *picks], product) if product.scope.region == pool.scope.region and len(files) < 2 else {}
    )
