"""The first half of fusion: which elementwise values get memory, and which are computed wherever they are needed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from veles_lite.compiler.graph import Graph, unshaped
from veles_lite.compiler.layouts import Layout, Path, path_to
from veles_lite.compiler.patterns import kernel_type, operands, pools_its_target, reduction_space
from veles_lite.compiler.product_updates import Copy
from veles_lite.compiler.regions import can_read_through, inputs_along, is_placed, region_of, share_of
from veles_lite.compiler.sealing import is_seal_between, is_sealed
from veles_lite.ops.convolution import Conv
from veles_lite.ops.elementwise import Elementwise, Foreign
from veles_lite.ops.graph import Node, Value
from veles_lite.ops.leaves import Iota, Scalar
from veles_lite.ops.narrow import ROUND_TO_BFLOAT16
from veles_lite.ops.pooling import Pick, SelectPool
from veles_lite.ops.products import MatMul
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.slicing import Assemble, Slice
from veles_lite.ops.views import Broadcast, Named, Reshape, View, unviewed

# In simple operations. Computing a value twice must cost less than writing and reading it.
_CHEAP, _EXPENSIVE = 4, 8
_SIMPLE = {"add", "subtract", "multiply", "negative", "abs", "maximum", "minimum", "where", "equal", "not_equal"}
_SIMPLE |= {"less", "less_equal", "greater", "greater_equal", "invert", "bitwise_and", "bitwise_or", "top_bits"}
# A kernel's text and its arguments stay within what every compiler takes.
MOST_OPERATIONS, MOST_OPERANDS = 96, 24
MOST_PARTS, _MOST_PATHS, _MOST_COPIED_OPERATIONS = 12, 32, 400
# What a stencil may compute again for each entry, in simple operations and loads, to spare a pass of its own.
_WORTH_A_PASS = 16
LEAST_REPEATED, _MANY_REPEATS = 2**15, 32
"""The entries of a broadcast from which copying its operand can pay, and how often that must be repeated."""


class Assembly(Enum):
    """How an `Assemble` that has memory is written."""

    ABREAST = auto()
    """One kernel computes all parts at each of their indices. They have one shape, like a cell's gates."""
    THROUGH = auto()
    """One kernel goes over the whole, and reads through it as other kernels could."""
    BY_PARTS = auto()


@dataclass(frozen=True)
class _Cost:
    """Of computing a value from what is in memory."""

    work: int = 0
    reads: int = 0
    """Of arrays as large as the value."""
    nodes: frozenset[Node] = frozenset()
    leaves: frozenset[Value] = frozenset()


def is_inlinable(node: Node) -> bool:
    return isinstance(node.op, Elementwise | View | Scalar | Iota | Assemble)


def is_simple(node: Node) -> bool:
    """Whether it takes about one instruction at most."""
    if isinstance(node.op, Elementwise):
        return node.op.name in _SIMPLE or node.op.name.startswith("to_")
    return isinstance(node.op, Broadcast | Named | Reshape | Scalar)


def assembly_of(node: Node, fuse: bool, fixed_sizes: bool) -> Assembly:
    (whole,), (first, *others) = node.outputs, node.inputs
    if not fuse or node.scope.on_host or len(node.inputs) > MOST_PARTS:
        return Assembly.BY_PARTS
    if others and all(x.shape == first.shape for x in others) and first.size * len(node.inputs) == whole.size:
        return Assembly.ABREAST
    return Assembly.THROUGH if fixed_sizes and can_read_through(node, ()) else Assembly.BY_PARTS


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


def choose_roots(graph: Graph, pooled: Mapping[Node, Node], fuse: bool, fixed_sizes: bool) -> set[Value]:
    """The values of inlinable nodes that are computed once, into memory."""
    # A value is rounded in order to be stored.
    roots = {node.outputs[0] for node in graph.nodes if node.op == ROUND_TO_BFLOAT16 or isinstance(node.op, Copy)}
    for node in graph.nodes:
        if isinstance(node.op, Assemble):
            if not (fuse and fixed_sizes) or node.scope.on_host or len(node.inputs) > MOST_PARTS:
                roots.add(node.outputs[0])
        elif fuse and fixed_sizes and _repeats_a_strided_view(node, graph):
            roots.add(unshaped(node.inputs[0]))
        elif not is_inlinable(node) and not isinstance(node.op, Reduce):
            needed = node.inputs[1:] if node in pooled else operands(node, fuse)
            roots.update(value for value in needed if is_inlinable(value.node) and not _host_view(node, value, roots))
    costs, wide = _costs(graph, roots, fuse), _wide_values(graph, pooled)
    uses: defaultdict[Value, set[tuple[Node, Path]]] = defaultdict(set)
    for node in reversed(graph.nodes):
        if isinstance(node.op, View) and node.outputs[0] not in roots:
            continue
        if is_inlinable(node) and (value := node.outputs[0]) not in roots:
            cost = costs.get(value, _Cost())
            if isinstance(node.op, Assemble):
                is_root = _is_intricate(node, uses[value])
            else:
                is_root = _is_worth_memory(node, uses[value], cost) and not _is_cheaper_twice(value, uses, cost)
            if isinstance(node.op, Assemble) or (_adds_a_border(node) and not _follows_a_product(value, cost)):
                is_root = is_root or not all(_reads_through(user, costs, wide) for user, _ in uses[value])
            if is_root:
                roots.add(value)
        if is_inlinable(node) and node.outputs[0] not in roots:
            steps = [(user, step) for user, path in uses[node.outputs[0]] for step in inputs_along(node, path)]
        elif isinstance(node.op, Assemble) and assembly_of(node, fuse, fixed_sizes) is Assembly.THROUGH:
            steps = [(node, step) for step in inputs_along(node, ())]
        elif isinstance(node.op, View):  # which has memory, so a kernel reads through it
            steps = [(node, path_to(node.outputs[0], (), {*node.inputs}))]
        else:
            steps = [(node, (value, ())) for value in node.inputs]
        for user, step in steps:
            base, longer = path_to(*step, roots)
            uses[base].add((user, longer))
    return roots - wide


def _repeats_a_strided_view(node: Node, graph: Graph) -> bool:
    """Whether many lines of a generated kernel would each gather the same entries, which are better copied first."""
    if not isinstance(node.op, Broadcast) or node.scope.on_host or is_sealed(node.scope):
        return False
    (view,), (repeated,) = node.inputs, node.outputs
    if repeated.size < max(LEAST_REPEATED, _MANY_REPEATS * view.size) or unshaped(view).node.scope.on_host:
        return False
    base, path = path_to(repeated)
    line = Layout.of(base.size, path).dims[-1]
    is_strided = abs(line.stride) > 1 and line.size >= _MANY_REPEATS
    return is_strided and all(isinstance(user.op, Elementwise) for user in graph.users[repeated])


def _wide_values(graph: Graph, pooled: Mapping[Node, Node]) -> set[Value]:
    """Those between a convolution and the pool that it does itself, which have no memory."""
    waiting = [product.outputs[0] for pool, product in pooled.items() if isinstance(pool.op, SelectPool)]
    wide = set[Value]()
    while waiting:
        if (value := waiting.pop()) not in wide:
            wide.add(value)
            waiting += (user.outputs[0] for user in graph.users[value] if isinstance(user.op, Elementwise))
    return wide


def _reads_through(user: Node, costs: Mapping[Value, _Cost], wide: Collection[Value]) -> bool:
    """Whether the user's kernel should read through an `Assemble`. It then can't be a product's epilogue."""
    if user.scope.on_host or is_sealed(user.scope):
        return False
    if isinstance(user.op, Reduce):
        return runs_along_lines(reduction_space(user))
    if not is_inlinable(user) or (value := user.outputs[0]) in wide:
        return False
    return not _follows_a_product(value, costs.get(value, _Cost()))


def _follows_a_product(value: Value, cost: _Cost) -> bool:
    return any(isinstance(leaf.node.op, Conv | MatMul) and leaf.size == value.size for leaf in cost.leaves)


def runs_along_lines(space: tuple[tuple[int, int, int], Path]) -> bool:
    """Whether a reduction takes in the last axes."""
    (_, _, inner), path = space
    return inner == 1 and not path


def _adds_a_border(node: Node) -> bool:
    """As the gradients of slices do. Where they need memory, their sum is written in place of each."""
    wholes = [x for x in node.inputs if isinstance(x.node.op, Assemble)]
    has_gaps = any(sum(part.size for part in whole.node.inputs) < whole.size for whole in wholes)
    return has_gaps and isinstance(node.op, Elementwise) and node.op.name == "add"


def _is_intricate(assembly: Node, uses: set[tuple[Node, Path]]) -> bool:
    paths = {path for _, path in uses}
    return len(paths) > _MOST_PATHS or not all(can_read_through(assembly, path) for path in paths)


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

    for node in (node for node in graph.nodes if isinstance(node.op, Elementwise | Assemble)):
        if isinstance(node.op, Assemble) and (not fuse or len(node.inputs) > MOST_PARTS):
            continue
        (value,), inputs = node.outputs, [*dict.fromkeys(node.inputs)]
        while _is_too_large(cost := _sum(node, [*map(of, inputs)])):
            roots.add(path_to(max(inputs, key=lambda v: len(of(v).nodes) + len(of(v).leaves)), (), roots)[0])
        costs[value] = cost
        if isinstance(node.op, Assemble):
            continue
        is_mask = value.size == 1 or (value.dtype.kind != "f" and cost.work <= _CHEAP and not cost.reads)
        crossing = any(user.scope.on_host != node.scope.on_host for user in graph.users[value])
        fuses = (fuse or is_sealed(node.scope)) and not node.scope.on_host
        at_a_seal = any(is_seal_between(node.scope, user.scope) for user in graph.users[value])
        if (crossing and node.scope.on_host) or ((at_a_seal or not fuses) and not is_mask):
            roots.add(value)
    return costs


def _sum(node: Node, parts: list[_Cost]) -> _Cost:
    nodes = frozenset([node]).union(*(part.nodes for part in parts))
    leaves = frozenset[Value]().union(*(part.leaves for part in parts))
    if not isinstance(node.op, Elementwise):  # each entry of an Assemble comes from one part
        return _Cost(max(part.work for part in parts), max(part.reads for part in parts), nodes, leaves)
    # A kernel computes a scalar before its loop.
    work = 0 if node.outputs[0].size == 1 else (1 if is_simple(node) else _EXPENSIVE) + sum(part.work for part in parts)
    return _Cost(work, sum(part.reads for part in parts), nodes, leaves)


def _is_too_large(cost: _Cost) -> bool:
    """Whether it exceeds one kernel's limits, or needs two users' kernel files, whose names would clash."""
    files = {node.op.source for node in cost.nodes if isinstance(node.op, Foreign)}
    return len(cost.nodes) > MOST_OPERATIONS or len(cost.leaves) > MOST_OPERANDS or len(files) > 1


def _is_worth_memory(node: Node, uses: set[tuple[Node, Path]], cost: _Cost) -> bool:
    """A backward pass always computes again, since keeping costs memory too."""
    paths, size = {path for _, path in uses}, node.outputs[0].size
    if size > 1 and not _follows_a_product(node.outputs[0], cost):  # an epilogue stores it in passing
        assembles = any(isinstance(own.op, Assemble) for own in cost.nodes)
        if any(map(is_placed, paths)) or (assembles and any(paths)):
            return _is_worth_a_pass(paths, size, cost)
        if _are_parts(paths, size):
            return False
    near = [(user, path) for user, path in uses if user.scope.region == node.scope.region]
    repeated = len(near) > 1 or any(_repeats(path, size) for path in paths)
    return repeated and (cost.work > _CHEAP or cost.reads > 1)


def _is_cheaper_twice(value: Value, uses: Mapping[Value, set[tuple[Node, Path]]], cost: _Cost) -> bool:
    """Whether two users had better each read its two operands, which later kernels need anyway.

    A write costs more than those two reads. Higher derivatives are full of such terms.
    """
    large = [leaf for leaf in cost.leaves if leaf.size >= value.size]
    if cost.work > _CHEAP or len(large) != 2 or not _follows_a_product(value, cost):
        return False
    return [path for _, path in uses[value]] == [(), ()] and all(uses.get(leaf) for leaf in large)


def _is_worth_a_pass(paths: Collection[Path], size: int, cost: _Cost) -> bool:
    """For a field that a stencil reads. Its neighbours' operands are in the cache, and a thin border counts little."""
    times = sum(share_of(region_of(path)) * Layout.of(size, path).size for path in paths) / size
    is_long = len(paths) > 1 and len(paths) * len(cost.nodes) > _MOST_COPIED_OPERATIONS
    return is_long or (times - 1) * (cost.work + cost.reads) > _WORTH_A_PASS


def _are_parts(paths: Collection[Path], size: int) -> bool:
    """Whether they are slices that together take no more than the whole, as those of a split."""
    sliced = all(path and all(isinstance(step, Slice) for step, _ in path) for path in paths)
    return len(paths) > 1 and sliced and sum(Layout.of(size, path).size for path in paths) <= size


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
    if kernel_type(product) != pool.inputs[0].dtype:
        return {}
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
