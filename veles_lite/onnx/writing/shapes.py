"""The ONNX nodes for operations that only move values."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
from onnx import TensorProto, helper

from veles_lite.onnx.writing.draft import Draft, Input, Term, UnwritableError, is_free, stored_type, writes
from veles_lite.ops.gathering import Gather, ScatterAdd
from veles_lite.ops.graph import Value
from veles_lite.ops.leaves import Constant, Iota, Scalar
from veles_lite.ops.reductions import Kind, neutral
from veles_lite.ops.scattering import ScatterExtreme
from veles_lite.ops.sizes import time_axes
from veles_lite.ops.slicing import Assemble, Slice
from veles_lite.ops.steps import Steps
from veles_lite.ops.symbolic import Symbolic
from veles_lite.ops.views import Broadcast, Named, Reshape, Transpose
from veles_lite.transforms.batch_size import Linear
from veles_lite.transforms.free_batch import FreeShape

_END = 2**62


@writes(Named)
def _unchanged(draft: Draft, node: Any, x: Value) -> Term:
    return draft.term(x)


@writes(Reshape)
def _reshape(draft: Draft, node: Any, x: Value) -> Term:
    old, shape, term = draft.graph.shapes[x], draft.graph.shapes[node.outputs[0]], draft.term(x)
    if len(shape) == len(old) and all(map(_is_the_same, shape, old)):
        return term
    if not time_axes(node.outputs[0].shape) and any(isinstance(size, Steps) and not size.is_bounded for size in old):
        raise UnwritableError(node, "a step that takes a free time for a fixed one")
    one_pixel = not any(map(is_free, old[1:])) and all(size == 1 for size in old[1:-1])
    # 0 copies the input's size, and -1 takes the rest.
    copied = [axis < x.ndim and _is_the_same(size, old[axis]) for axis, size in enumerate(shape)]
    sizes = [(0 if same else -1) if is_free(size) else size for size, same in zip(shape, copied, strict=True)]
    wanted = np.array(sizes, np.int64) if sizes.count(-1) < 2 else draft.sizes(shape)
    return Term(draft.node("Reshape", term.name if one_pixel else draft.last(x), wanted), len(shape))


def _is_the_same(size: int | Linear, other: int | Linear) -> bool:
    """Two times that are equal in this trace may differ at other lengths."""
    return size is other if isinstance(size, Symbolic) or isinstance(other, Symbolic) else size == other


@writes(Transpose)
def _transpose(draft: Draft, node: Any, x: Value) -> Term:
    term = draft.term(x)
    order = [term.axis(axis) for axis in node.op.axes]
    return Term(term.name if order == sorted(order) else draft.node("Transpose", term.name, perm=order), x.ndim)


@writes(Broadcast)
def _broadcast(draft: Draft, node: Any, x: Value) -> Term:
    return Term(draft.node("Expand", draft.last(x), draft.shape_of(node.outputs[0])), node.outputs[0].ndim)


@writes(Slice)
def _slice(draft: Draft, node: Any, x: Value) -> Term:
    cuts = _cuts(node, x, draft.graph.settings[node], draft.graph.shapes[x])
    return _sliced(draft, x, cuts) if cuts else draft.term(x)


def _cuts(node: Any, x: Value, settings: dict[str, Any], sizes: FreeShape) -> dict[int, slice]:
    """By axis, how a slice cuts a value of these sizes."""
    whole = [slice(0, size.extent if isinstance(size, Symbolic) else size, 1) for size in sizes]
    cuts = {axis: _as_cut(own, sizes[axis]) for axis, own in enumerate(settings["ranges"]) if own != whole[axis]}
    if cuts.keys() & time_axes(x.shape):
        raise UnwritableError(node, "the gradient of padding or joining along a free time")
    return cuts


@writes("slice")
def _slice_of_steps(draft: Draft, node: Any, x: Value) -> Term:
    return _sliced(draft, x, draft.graph.settings[node]["cuts"])


def _as_cut(taken: slice, size: int | Linear) -> slice:
    """From the bounds of a range. Those that keep their distance to the end of a free axis count from there."""

    def bound(place: int | Linear) -> object:
        if isinstance(place, Linear) and isinstance(size, Linear) and place.slope == size.slope:
            return place.offset - size.offset or None
        return None if place == -1 else place

    return slice(bound(taken.start), bound(taken.stop), taken.step)


def _sliced(draft: Draft, x: Value, cuts: dict[int, slice]) -> Term:
    return draft.then(x, "Slice", *_slice_inputs(draft, {draft.term(x).axis(axis): cut for axis, cut in cuts.items()}))


def _slice_inputs(draft: Draft, cuts: dict[int, slice]) -> list[Input]:
    starts, ends, steps = map(draft.sizes, zip(*map(_bounds, cuts.values()), strict=True))
    return [starts, ends, np.array([*cuts], np.int64), steps]


def _bounds(cut: slice) -> tuple[int | Linear, ...]:
    step = cut.step or 1
    start, stop = (0, _END) if (step.slope if isinstance(step, Linear) else step) > 0 else (_END, -_END)
    return start if cut.start is None else cut.start, stop if cut.stop is None else cut.stop, step


@writes("concat")
def _concat(draft: Draft, node: Any, *parts: Value) -> Term:
    like = Term("", parts[0].ndim, any(draft.term(x).channels_first for x in parts if x not in draft.fixed))
    names = [draft.laid_out(x, channels_first=like.channels_first) for x in parts]
    return replace(like, name=draft.node("Concat", *names, axis=like.axis(node.op.settings["axis"])))


@writes("pad")
def _pad(draft: Draft, node: Any, x: Value) -> Term:
    settings, term = node.op.settings, draft.term(x)
    mode, sides, name = settings["mode"], np.array(settings["sides"], np.int64), term.name
    for axis, size in enumerate(draft.graph.shapes[x] if mode in ("reflect", "wrap") else ()):
        if not is_free(size) and sides[axis].max() >= size:  # runtimes go round an axis only once
            name = draft.node(
                "Gather", name, np.pad(np.arange(cast("int", size)), sides[axis], mode), axis=term.axis(axis)
            )
            sides[axis] = 0
    # For every axis, since onnxruntime fails on a Pad with `axes` that follows a Transpose.
    pads = sides[np.argsort([term.axis(axis) for axis in range(x.ndim)])].T.ravel()
    value = [np.asarray(settings["value"], stored_type(x.dtype))] if mode == "constant" else []
    return replace(term, name=draft.node("Pad", name, pads, *value, mode=mode))


@writes("embedding")
def _embedding(draft: Draft, node: Any, x: Value, weights: Value) -> Term:
    return Term(
        draft.node("Gather", draft.last(weights), draft.node("Cast", draft.last(x), to=TensorProto.INT64)), x.ndim + 1
    )


@writes(Gather)
def _gather(draft: Draft, node: Any, x: Value, indices: Value) -> Term:
    kind = "GatherElements" if node.op.along else "Gather"
    return Term(draft.node(kind, draft.last(x), draft.last(indices), axis=node.op.axis), node.outputs[0].ndim)


@writes(ScatterAdd, ScatterExtreme)
def _scatter(draft: Draft, node: Any, values: Value, indices: Value) -> Term:
    axis, shape = node.op.axis, draft.graph.shapes[node.outputs[0]]
    kind: Kind = node.op.kind if isinstance(node.op, ScatterExtreme) else "sum"
    dtype, reduction = stored_type(values.dtype), "add" if kind == "sum" else kind
    table = draft.node("Expand", np.array(neutral(kind, dtype), dtype), draft.sizes(shape))
    places, entries = draft.last(indices), draft.last(values)
    if not node.op.along:
        entries = draft.node("Reshape", entries, draft.sizes([*shape[:axis], -1, *shape[axis + 1 :]]))
        column = draft.node("Reshape", places, np.array([-1, *[1] * (len(shape) - axis - 1)]))
        places = draft.node("Expand", column, draft.node("Shape", entries))
    return Term(draft.node("ScatterElements", table, places, entries, axis=axis, reduction=reduction), len(shape))


@writes(Assemble)
def _assemble(draft: Draft, node: Any, *parts: Value) -> Term:
    """That of a gradient. Users' own are written as a Concat or a Pad."""
    (y,) = node.outputs
    cuts = [_cuts(node, y, settings, draft.graph.shapes[y]) for settings in draft.graph.settings[node]["places"]]
    shape, fill = draft.shape_of(y), np.asarray(node.op.fill, stored_type(y.dtype))
    ranges = draft.graph.settings[node]["places"][0]["ranges"]
    if len(parts) == 1 and all(own.step == 1 for own in ranges):
        name, before = draft.last(parts[0]), draft.sizes([own.start for own in ranges])
        after = draft.node("Sub", draft.node("Sub", shape, before), draft.node("Shape", name))
        return Term(draft.node("Pad", name, draft.node("Concat", before, after, axis=0), fill), y.ndim)
    # Each part is scattered to the numbers that its cuts take from those of all entries.
    size, flat = draft.node("ReduceProd", shape), np.array([-1])
    numbers = draft.node("Reshape", draft.node("Range", np.array(0), draft.node("Squeeze", size), np.array(1)), shape)
    result = draft.node("Expand", fill, size)
    for part, own in zip(parts, cuts, strict=True):
        taken = draft.node("Slice", numbers, *_slice_inputs(draft, own)) if own else numbers
        result = draft.node(
            "ScatterElements", result, *(draft.node("Reshape", x, flat) for x in (taken, draft.last(part)))
        )
    return Term(draft.node("Reshape", result, shape), y.ndim)


@writes(Scalar)
def _number_from_the_batch_size(draft: Draft, node: Any) -> Term:
    number = draft.node("Squeeze", draft.number(draft.graph.settings[node]["number"]))
    return Term(draft.node("Cast", number, to=helper.np_dtype_to_tensor_dtype(stored_type(node.outputs[0].dtype))), 0)


@writes(Constant)
def _repeated_row(draft: Draft, node: Any) -> Term:
    (y,) = node.outputs
    row = draft.graph.settings[node]["values"].astype(stored_type(y.dtype))
    return Term(draft.node("Expand", row, draft.shape_of(y)), y.ndim)


@writes(Iota)
def _iota(draft: Draft, node: Any) -> Term:
    count = draft.node("Squeeze", draft.shape_of(node.outputs[0]))
    return Term(draft.node("Cast", draft.node("Range", np.array(0), count, np.array(1)), to=TensorProto.INT32), 1)
