"""Hands convolutions and matrix products to their planners, with what was fused into them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from veles_lite.array import Array
from veles_lite.compiler import products
from veles_lite.compiler.expressions import Expression
from veles_lite.compiler.graph import unshaped
from veles_lite.compiler.layouts import Layout
from veles_lite.compiler.levels import has_small_pairs
from veles_lite.compiler.lowering.generated import add_parts, reduced_results, store_all
from veles_lite.compiler.lowering.site import Site, lowers
from veles_lite.compiler.lowering.windows import RANKS
from veles_lite.compiler.moments import Moments
from veles_lite.compiler.patterns import matrix_layout, unpooled_operand
from veles_lite.compiler.producers import runs_in_bands
from veles_lite.compiler.products.cpu import depthwise_bands
from veles_lite.compiler.products.geometry import Correlation
from veles_lite.compiler.products.operands import Epilogue, Images, Matrix, Producer, ProducerExpression, Words
from veles_lite.compiler.weight_orders import ReorderedConv, ReorderedGradient
from veles_lite.kernels.free_sizes import size_code
from veles_lite.kernels.launch import Launch, ceil_div, spread
from veles_lite.ops.convolution import Conv, WeightGradient
from veles_lite.ops.graph import FLOAT, Node, Value
from veles_lite.ops.narrow import IntegerConv, IntegerMatMul, Unfold
from veles_lite.ops.pooling import Pick, SelectPool, Unpool
from veles_lite.ops.products import LiveRows, MatMul


@lowers(Conv, ReorderedConv)
def _convolution(site: Site, op: Conv) -> Iterable[Launch]:
    geometry, weights = _geometry(site.node), site.placement.array(site.node.inputs[1])
    images = _images(site, 0)
    on_lanes = products.is_grouped_on_lanes(site.target, geometry, images, pools=site.group.pool is not None)
    epilogue = _epilogue(site, geometry.filters * (geometry.groups if on_lanes else 1))
    if runs_in_bands(site.node, site.target):
        first = site.group.producer.anchor if site.group.producer else site.node
        assert first is not None
        source, first_weights = map(site.placement.array, first.inputs)
        expansion = None
        if first is not site.node:
            expansion = depthwise_bands.Expansion(_geometry(first), first_weights, _producer(site, geometry.groups))
        yield from depthwise_bands.correlate(site.target, geometry, source, weights, epilogue, expansion)
    else:
        yield from products.correlate(site.target, geometry, images, weights, epilogue)
    yield from _add_totals(site, epilogue)


def _geometry(node: Node) -> Correlation:
    op, (x, weights) = node.op, node.inputs
    assert isinstance(op, Conv)
    geometry = Correlation.of(op.window, int(x.shape[0]), weights.shape, op.groups, getattr(op, "order", ()))
    return geometry.reversed() if op.transposed else geometry


def _producer(site: Site, length: int) -> Producer:
    producer = site.group.producer
    assert producer is not None
    code = ProducerExpression(site.target, producer.inputs, site.placement.array, length)
    if producer.anchor:
        code.bind(producer.anchor.outputs[0], "sum")
    return Producer(code, code.name(site.node.inputs[0]))


@lowers(IntegerConv)
def _integer_convolution(site: Site, op: IntegerConv) -> Iterable[Launch]:
    (x, weights, _), (values, levels, padding) = site.node.inputs, site.inputs
    filters, channels, window = int(weights.shape[0]), int(weights.shape[-1]) // 4, op.window
    steps = window.x.kernel * channels, channels, 1, weights.size // (4 * filters)
    geometry = Correlation(window.y, window.x, int(x.shape[0]), 1, channels, filters, 0, 0, *steps)
    source, epilogue = Images(values, padding, words=_words_of_bytes(site, levels)), _epilogue(site, filters)
    yield from products.correlate(site.target, geometry, source, levels, epilogue)
    yield from _add_totals(site, epilogue)


@lowers(Unfold)
def _unfold(site: Site, op: Unfold) -> Iterable[Launch]:
    (source, *padding), (target,) = site.inputs, site.outputs
    batch, *rows, columns, channels = site.node.inputs[0].shape
    pixel, pitch = channels * source.dtype.itemsize, site.node.outputs[0].shape[-1] * source.dtype.itemsize
    constants = {"ROWS": math.prod(rows), "ROW_BYTES": columns * pixel, "COLUMNS": op.axis.target, "PITCH": pitch}
    constants |= {"RUN": op.axis.kernel * pixel, "STEP": op.axis.stride * pixel, "BEFORE": op.axis.before * pixel}
    yield Launch(
        "cpu/unfold.cl",
        grid=spread(site.target, batch * math.prod(rows), least=8),
        reads=[source, padding[0] if padding else None],
        writes=[target],
        constants=constants | {"PADDED": bool(padding)},
        sizes={"BATCH": batch},
    )


@lowers(WeightGradient, ReorderedGradient)
def _weight_gradient(site: Site, op: WeightGradient) -> Iterable[Launch]:
    (x, _), (gradient,) = site.node.inputs, site.node.outputs
    geometry = Correlation.of(op.window, int(x.shape[0]), gradient.shape, op.groups, getattr(op, "order", ()))
    return products.weight_gradient(site.target, geometry, _images(site, 0), _images(site, 1), *site.outputs)


@lowers(MatMul, IntegerMatMul)
def _matmul(site: Site, op: MatMul) -> Iterable[Launch]:
    left, right = _matrix(site, 0), _matrix(site, 1)
    if isinstance(op, IntegerMatMul):
        words = _words_of_bytes(site, right.values)
        rows, columns = left.in_words(words), right.T.in_words(words)
        assert rows and columns
        left, right = rows, columns.T
    live = site.placement.array(site.node.inputs[2]) if len(site.node.inputs) > 2 else None
    epilogue = _epilogue(site, right.columns)
    epilogue = replace(epilogue, masks=_may_mask(site, epilogue))
    pairs = site.pairs and site.node.inputs[1].ndim == 2 and not left.words
    for launch in products.matmul(site.target, left, right, epilogue, live, op, pairs=pairs):
        yield _with_updates(launch, epilogue)
    yield from _add_totals(site, epilogue)


def _words_of_bytes(site: Site, weights: Array) -> Words:
    words = Words[site.node.inputs[0].dtype.name.upper()]
    may_gain = site.target.sums_pairs and words is Words.UINT8 and weights.is_constant
    return Words.SMALL_PAIRS if may_gain and has_small_pairs(weights.peek()) else words


def _with_updates(launch: Launch, epilogue: Epilogue) -> Launch:
    """Planners list what an epilogue changes in place as the first of their writes."""
    updated = epilogue.code.updates if epilogue.code else []
    if {*updated}.isdisjoint(launch.writes):
        return launch
    assert launch.writes[0] is updated[0]
    return replace(launch, updates=[*launch.updates, *updated], writes=launch.writes[len(updated) :])


def _add_totals(site: Site, epilogue: Epilogue) -> Iterable[Launch]:
    if sums := _sums(site):
        yield from add_parts(site.target, sums, epilogue.totals[: len(sums)], [*map(site.placement.array, sums)])
    if node := _moments(site):
        (parts, filters), rows = epilogue.moments[0].shape, node.inputs[0].size // node.outputs[0].size
        yield Launch(
            "cpu/moments.cl",
            grid=spread(site.target, ceil_div(filters, site.target.width), ceil_div(256, parts)),
            reads=epilogue.moments,
            writes=[*map(site.placement.array, node.outputs)],
            constants={"FILTERS": filters},
            sizes={"PARTS": parts, "ROWS": rows},
        )


def _sums(site: Site) -> list[Value]:
    return [value for value in reduced_results(site) if not isinstance(value.node.op, Moments)]


def _moments(site: Site) -> Node | None:
    return next((value.node for value in reduced_results(site) if isinstance(value.node.op, Moments)), None)


def _measure(code: Expression, value: Value) -> tuple[Array, ...]:
    """Adds the statements for its moments, and gives their parts. See ocl/cpu/moments.cl."""
    arrays = [Array.temporary([1, value.shape[-1]]) for _ in range(4)]
    counts, _, sums, squares = (code.pointer(array, FLOAT, writes=True) for array in arrays)
    code.add(f"const vec deviation = from_the_centre(window, {code.name(value)});")
    code.add(f"window->{counts} += 1.0f, window->{sums} += deviation, window->{squares} += deviation * deviation;")
    return (*arrays,)


def _may_mask(site: Site, epilogue: Epilogue) -> bool:
    """A padding mask is made of steps and lengths, so an epilogue of floats alone has none."""
    assert epilogue.code is not None
    dtype = site.target.dtype
    floats = dtype.kind == "f" and all(
        value.dtype == dtype for node in site.group.nodes - {site.node} for value in node.inputs
    )
    return not floats or bool(epilogue.code.updates) or {*epilogue.code.types.values()} != {dtype}


@lowers(LiveRows)
def _live_rows(site: Site, op: LiveRows) -> Iterable[Launch]:
    batch, free, (order,) = site.node.inputs[0].size, site.target.free, site.outputs
    if free:  # with its count in front, its size would be no product of sizes
        order.allocate([2 * batch * op.steps], order.dtype)
    yield Launch(
        "products/live_rows.cl",
        grid=spread(site.target, batch),
        reads=site.inputs,
        writes=[order],
        constants={"STEPS": size_code(op.steps, free)},
        sizes={"BATCH": batch},
    )


def _images(site: Site, place: int) -> Images:
    if site.fused and (unpool := unpooled_operand(site.node, place)):
        assert isinstance(unpool.op, Unpool)
        values, offsets = map(site.placement.array, unpool.inputs)
        return Images(values, offsets, unpool.op.window)
    return Images(site.placement.array(site.node.inputs[place]))


def _matrix(site: Site, place: int) -> Matrix:
    value = site.node.inputs[place]
    shape = value.shape if site.node.inputs[1].ndim > 2 else (math.prod(map(int, value.shape[:-1])), value.shape[-1])
    base, layout = matrix_layout(site.node, place) or (unshaped(value), Layout.of(value.size).split(shape))
    *stack, rows, columns = layout.dims
    return Matrix(site.placement.array(base), rows, columns, Layout(tuple(stack), layout.starts).merged())


def _epilogue(site: Site, length: int) -> Epilogue:
    code, pool, placement = site.expression(length), site.group.pool, site.placement
    code.length_code = "FILTERS"  # so that the text serves other lengths too
    code.bind(site.node.outputs[0], "bits_of(sum)" if isinstance(site.node.op, IntegerMatMul | IntegerConv) else "sum")
    if pool is None:
        terms = {Array.temporary([1, v.size]): code.name(v.node.inputs[0]) for v in _sums(site)}
        moments = _measure(code, node.inputs[0]) if (node := _moments(site)) else ()
        store_all(site, code)
        for array, term in terms.items():
            code.add(f"window->{code.pointer(array, FLOAT, writes=True)} += {term};")
        return Epilogue(code, totals=(*terms, *moments), moments=moments)
    value, (output, *offsets) = code.name(pool.inputs[0]), pool.outputs
    if isinstance(pool.op, Pick):
        return Epilogue(code, value, pool.op.window, placement.array(output), picks=placement.array(pool.inputs[1]))
    assert isinstance(pool.op, SelectPool)
    sums = next((placement.wanted(v) for v in site.group.results if isinstance(v.node.op, Pick)), None)
    chosen = placement.array(output), sums, placement.wanted(offsets[0])
    return Epilogue(code, value, pool.op.window, *chosen, rank=RANKS[pool.op.rank])
