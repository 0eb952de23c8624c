"""Operators whose values are those of their input, moved or blended along some axes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from veles_lite.array import Values
from veles_lite.errors import VelesError
from veles_lite.onnx import shapes
from veles_lite.onnx.reading.builder import Builder, DataTensor, Indices, Node, Value, reads
from veles_lite.onnx.reading.views import BatchAxisError, View
from veles_lite.onnx.refusals import RefusalError
from veles_lite.onnx.resizing import resize_taps
from veles_lite.ops.resampling import Taps
from veles_lite.units.layers.embedding import Embedding
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.resampling import Crop, Pad, Remap, Upsample
from veles_lite.units.networks.network import Source

_PAD_MODES = ("constant", "edge", "reflect")


def picked(
    builder: Builder, tensor: DataTensor, axis: int, cells: Values, order: Sequence[int] | None = None
) -> DataTensor:
    """Those cells of an axis, with zero for -1."""
    return _resampled(builder, tensor, {axis: Taps.picking(tensor.shape[axis], cells)}, order=order)


@reads("Reshape", allowzero=[0, 1])
def _reshape(builder: Builder, node: Node) -> Value:
    old = _shape_of(node)
    shape = [
        size or old[axis] for axis, size in enumerate(node.given(1, "a shape").tolist()) if size or axis < len(old)
    ]
    if math.prod(old) % math.prod(shape) or (-1 not in shape and math.prod(shape) != math.prod(old)):
        raise RefusalError("to a shape of another size")
    return _in_shape(builder, node, [math.prod(old) // -math.prod(shape) if size == -1 else size for size in shape])


@reads("Flatten", "axis")
def _flatten(builder: Builder, node: Node) -> Value:
    return _in_shape(builder, node, shapes.flattened(_shape_of(node), node.attributes.get("axis", 1)))


@reads("Squeeze Unsqueeze", "axes")
def _squeeze(builder: Builder, node: Node) -> Value:
    shape = shapes.squeezed(_shape_of(node), node.given(1, "axes"), unsqueeze=node.kind == "Unsqueeze")
    return _in_shape(builder, node, shape)


@reads("Transpose", "perm")
def _transpose(builder: Builder, node: Node) -> DataTensor:
    tensor = node.tensor(integer=True)
    return replace(tensor, view=tensor.view.transposed(node.attributes.get("perm", range(len(tensor.shape))[::-1])))


@reads("DepthToSpace", "blocksize", mode=["DCR", "CRD"])
def _depth_to_space(builder: Builder, node: Node) -> DataTensor:
    (batch, channels, rows, columns), block = node.tensor().shape, node.attributes["blocksize"]
    depth, depth_first = channels // block**2, node.attributes.get("mode") == "CRD"
    parts = (depth, block, block) if depth_first else (block, block, depth)
    tensor = builder.reshape(node.tensor(), (batch, *parts, rows, columns))
    tensor = replace(tensor, view=tensor.view.transposed([0, 1, 4, 2, 5, 3] if depth_first else [0, 3, 4, 1, 5, 2]))
    return builder.reshape(tensor, (batch, depth, rows * block, columns * block))


@reads("Tile")
def _tile(builder: Builder, node: Node) -> DataTensor:
    tensor = node.tensor(integer=True)
    sides = [*enumerate(zip(tensor.shape, node.given(1, "repeats").tolist(), strict=True))]
    builder.fits([size * times for _, (size, times) in sides])
    return _resampled(builder, tensor, {a: Taps.picking(size, np.arange(size * n) % size) for a, (size, n) in sides})


@reads("Slice", "starts ends axes")
def _slice(builder: Builder, node: Node) -> DataTensor:
    tensor, starts, ends = node.tensor(integer=True), node.given(1, "starts"), node.given(2, "ends")
    cuts = shapes.slices(tensor.shape, starts, ends, node.given(3, "axes"), node.given(4, "steps")).items()
    return _resampled(
        builder, tensor, {a: Taps.picking(tensor.shape[a], np.arange(tensor.shape[a])[cut]) for a, cut in cuts}
    )


@reads("Split", "axis split num_outputs")
def _split(builder: Builder, node: Node) -> tuple[DataTensor, ...]:
    tensor, axis = node.tensor(integer=True), node.attributes.get("axis", 0) % len(_shape_of(node))
    size = tensor.shape[axis]
    cuts = shapes.split_slices(size, node.given(1, "split", shapes.split_sizes(size, node.outputs)))
    return tuple(picked(builder, tensor, axis, np.arange(size)[cut]) for cut in cuts)


@reads("Gather", "axis")
def _gather(builder: Builder, node: Node) -> DataTensor:
    table, axis = node.inputs[0], node.attributes.get("axis", 0)
    if isinstance(table, np.ndarray):
        if table.ndim != 2 or axis % 2 or table.dtype.kind != "f":
            raise RefusalError("from a constant that is no table of embeddings")
        tokens, layer = node.tensor(1, integer=True), Embedding(*table.shape)
        order, rank = tokens.view.memory_order, len(tokens.shape)
        builder.add(layer, builder.materialize(tokens, order, lambda _: True), weights=table)
        return DataTensor(
            layer, View((*tokens.view.axes, ())).laid_out([*order, rank], [*tokens.view.sizes, table.shape[1]])
        )
    tensor, cells = node.tensor(integer=True), node.given(1, "indices")
    (axis,) = tensor.view.within_samples(axis)
    taken, axes = picked(builder, tensor, axis, shapes.from_zero(cells.ravel(), tensor.shape[axis])), tensor.view.axes
    middle = View(taken.view.axes[axis : axis + 1]).reshaped(cells.shape)
    assert middle is not None
    return replace(taken, view=View(taken.view.axes[:axis] + middle.axes + taken.view.axes[axis + 1 : len(axes)]))


@reads("Pad", "pads value", mode=[*_PAD_MODES, "wrap"])
def _pad(builder: Builder, node: Node) -> DataTensor:
    tensor, mode = node.tensor(), node.attributes.get("mode", "constant")
    tables, widths = {}, shapes.pad_widths(len(tensor.shape), node.given(1, "pads"), node.given(3, "axes"))
    for axis, (before, after) in widths.items():
        builder.fits([tensor.shape[axis] + max(0, before) + max(0, after)])
        cells = np.arange(tensor.shape[axis])[max(0, -before) : tensor.shape[axis] + min(0, after)]
        sides = max(0, before), max(0, after)
        padded = np.pad(cells, sides, constant_values=-1) if mode == "constant" else np.pad(cells, sides, mode)
        tables[axis] = Taps.picking(tensor.shape[axis], padded)
    return _resampled(builder, tensor, tables, np.asarray(node.given(2, "value", 0)).item())


@reads(
    "Resize",
    "axes cubic_coeff_a exclude_outside extrapolation_value",
    mode=["nearest", "linear", "cubic"],
    nearest_mode=["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
    coordinate_transformation_mode=[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
    ],
    antialias=[0],
    keep_aspect_ratio_policy=["stretch"],
)
def _resize(builder: Builder, node: Node) -> DataTensor:
    tensor, scales = node.tensor(), node.given(2 if node.opset > 10 else 1, "scales")
    tables = resize_taps(tensor.shape, node.attributes, node.opset, scales, node.given(3, "sizes"))
    return _resampled(builder, tensor, tables)


def _resampled(
    builder: Builder,
    tensor: DataTensor,
    tables: Mapping[int, Taps],
    value: float = 0.0,
    order: Sequence[int] | None = None,
) -> DataTensor:
    changed = {axis: taps for axis, taps in tables.items() if not taps.equals(Taps.identity(taps.sources))}
    if any(not len(taps.cells) for taps in changed.values()):
        raise RefusalError("that leaves no values")
    builder.fits([len(changed[axis].cells) if axis in changed else size for axis, size in enumerate(tensor.view.sizes)])
    if tensor.view.batch_axis in changed:
        raise BatchAxisError
    if (
        changed
        and len(tensor.shape) == 4
        and tensor.view.sizes[0] == 1
        and tensor.view.batch_axis == 0
        and min(changed) > 1
    ):
        both = [changed.get(axis, Taps.identity(tensor.shape[axis])) for axis in (2, 3)]
        source = builder.channels_last(tensor)
        moved = builder.channels_first(builder.add(_plainest(builder, source, both, value), source), tensor)
        return replace(tensor, source=moved.source, view=moved.view)
    for axis, taps in changed.items():
        sizes, axes = tensor.view.sizes, list(order or tensor.view.memory_order)
        before = math.prod(sizes[other] for other in axes[: axes.index(axis)])
        shape = (before, taps.sources, math.prod(sizes) // before // taps.sources)
        source = builder.materialize(tensor, axes, shape[before == 1 :])
        layer = builder.add(_plainest(builder, source, [Taps.identity(before), taps], value), source)
        sizes[axis] = len(taps.cells)
        tensor = replace(tensor, source=layer, view=tensor.view.laid_out(axes, sizes))
    return tensor


def _plainest(builder: Builder, source: Source, both: list[Taps], value: float) -> Layer:
    """The everyday layer that has these taps, if there is one."""
    probe = np.random.default_rng(0).standard_normal((1, *builder.stored(source)[:-1], 1))
    rows, columns = ([taps.cells.tolist(), taps.weights.tolist()] for taps in both)
    wanted = Remap(rows, columns, value)(probe, "numpy")
    for layer in _candidates(both, value, is_image=len(builder.stored(source)) == 3):
        try:
            if (given := layer(probe, "numpy")).shape == wanted.shape and np.allclose(given, wanted, 0, 1e-7):
                return layer
        except VelesError:
            continue
    return Remap(rows, columns, value)


def _candidates(both: list[Taps], value: float, is_image: bool) -> Iterator[Layer]:
    def sides(befores: Sequence[int], sign: int) -> tuple[tuple[int, int], tuple[int, int]]:
        rows, columns = ((b, sign * (len(t.cells) - t.sources) - b) for b, t in zip(befores, both, strict=True))
        return (rows, columns) if is_image else ((columns[0],) * 2, (columns[1],) * 2)

    if np.min(margins := sides([int(taps.cells[0, 0]) for taps in both], -1)) >= 0:
        yield Crop(margins)
    for mode in _PAD_MODES:
        zeros = [np.flatnonzero(taps.cells[:, 0] == 0).tolist() or [0] for taps in both]
        if np.min(padding := sides([places[-1 if mode == "edge" else 0] for places in zeros], 1)) >= 0:
            yield Pad(padding, mode, value)  # type: ignore[arg-type]
    rows, columns = (max(1, len(taps.cells) // taps.sources) for taps in both)
    factor = (rows if is_image else columns, columns)
    yield from (Upsample(factor), Upsample(factor, "bilinear"), Upsample(factor, "bilinear", align_corners=True))


def _shape_of(node: Node) -> tuple[int, ...]:
    assert node.inputs[0] is not None
    return node.inputs[0].shape


def _in_shape(builder: Builder, node: Node, shape: Sequence[int]) -> Value:
    if isinstance(indices := node.inputs[0], Indices):
        return replace(indices, shift=indices.shift.reshape(shape))
    return builder.reshape(node.tensor(integer=True), shape)
