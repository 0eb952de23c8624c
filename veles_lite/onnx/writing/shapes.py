"""The ONNX nodes for operations that only move values."""

from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from veles_lite.onnx.writing.draft import Draft, Term, writes
from veles_lite.ops.gathering import Gather, ScatterAdd
from veles_lite.ops.graph import Value
from veles_lite.ops.leaves import Iota
from veles_lite.ops.sizes import BatchSize, Padded, Steps
from veles_lite.ops.views import Broadcast, Named, Reshape, Slice, Transpose

_END = 2**62


@writes(Named)
def _unchanged(draft: Draft, node: Any, x: Value) -> Term:
    return draft.term(x)


@writes(Reshape)
def _reshape(draft: Draft, node: Any, x: Value) -> Term:
    shape, term = node.outputs[0].shape, draft.term(x)
    if shape == x.shape:
        return term
    one_pixel = all(size == 1 and not isinstance(size, Padded) for size in x.shape[1:-1])
    # 0 copies the input's size, and -1 takes the rest.
    copied = [
        axis < x.ndim and size == x.shape[axis] and type(size) is type(x.shape[axis]) for axis, size in enumerate(shape)
    ]
    sizes = [
        (0 if same else -1) if isinstance(size, Padded) else size for size, same in zip(shape, copied, strict=True)
    ]
    wanted = np.array(sizes, np.int64) if sizes.count(-1) < 2 else draft.sizes(shape)
    return Term(draft.node("Reshape", term.name if one_pixel else draft.last(x), wanted), len(shape))


@writes(Transpose)
def _transpose(draft: Draft, node: Any, x: Value) -> Term:
    term = draft.term(x)
    order = [term.axis(axis) for axis in node.op.axes]
    return Term(term.name if order == sorted(order) else draft.node("Transpose", term.name, perm=order), x.ndim)


@writes(Broadcast)
def _broadcast(draft: Draft, node: Any, x: Value) -> Term:
    return Term(draft.node("Expand", draft.last(x), draft.sizes(node.outputs[0].shape)), node.outputs[0].ndim)


@writes(Slice, "slice")
def _slice(draft: Draft, node: Any, x: Value) -> Term:
    given = node.op.settings["cuts"] if isinstance(node.op, Named) else dict(enumerate(node.op.key))
    cuts = {axis: cut for axis, cut in given.items() if range(x.shape[axis])[cut] != range(x.shape[axis])}
    if isinstance(node.op, Named):
        cuts |= {
            axis: cut for axis, cut in given.items() if cut != slice(None) and not isinstance(x.shape[axis], BatchSize)
        }
    starts, ends, steps = zip(*(_bounds(x.shape[axis], cut) for axis, cut in cuts.items()), strict=True)
    axes = np.array([draft.term(x).axis(axis) for axis in cuts], np.int64)
    return draft.then(x, "Slice", draft.sizes(starts), draft.sizes(ends), axes, np.array(steps, np.int64))


def _bounds(size: int, cut: slice) -> tuple[int, int, int]:
    if isinstance(size, BatchSize):
        taken = range(size)[cut]
        return size.resized(taken.start, size.step), size.resized(taken.stop, size.step), 1
    start, stop = (0, _END) if (cut.step or 1) > 0 else (_END, -_END)
    stop = cut.stop if isinstance(cut.stop, Steps) else int(stop if cut.stop is None else cut.stop)
    return int(start if cut.start is None else cut.start), stop, cut.step or 1


@writes("concat")
def _concat(draft: Draft, node: Any, *parts: Value) -> Term:
    like = Term("", parts[0].ndim, any(draft.term(x).channels_first for x in parts if x not in draft.fixed))
    names = [draft.laid_out(x, channels_first=like.channels_first) for x in parts]
    return replace(like, name=draft.node("Concat", *names, axis=like.axis(node.op.settings["axis"])))


@writes("pad")
def _pad(draft: Draft, node: Any, x: Value) -> Term:
    # For every axis, since onnxruntime fails on a Pad with `axes` that follows a Transpose.
    settings, order = node.op.settings, np.argsort([draft.term(x).axis(axis) for axis in range(x.ndim)])
    value = np.asarray(settings["value"], x.dtype if x.dtype.kind in "fb" else np.int32)
    pads = np.array(settings["sides"], np.int64)[order].T.ravel()
    return draft.then(x, "Pad", pads, *[value] * (settings["mode"] == "constant"), mode=settings["mode"])


@writes("embedding")
def _embedding(draft: Draft, node: Any, x: Value, weights: Value) -> Term:
    return Term(
        draft.node("Gather", draft.last(weights), draft.node("Cast", draft.last(x), to=TensorProto.INT64)), x.ndim + 1
    )


@writes(Gather)
def _gather(draft: Draft, node: Any, x: Value, indices: Value) -> Term:
    kind = "GatherElements" if node.op.along else "Gather"
    return Term(draft.node(kind, draft.last(x), draft.last(indices), axis=node.op.axis), node.outputs[0].ndim)


@writes(ScatterAdd)
def _scatter_add(draft: Draft, node: Any, values: Value, indices: Value) -> Term:
    zeros = draft.node("Expand", 0.0, draft.sizes(node.outputs[0].shape))
    operands = zeros, draft.last(indices), draft.last(values)
    return Term(draft.node("ScatterElements", *operands, axis=node.op.axis, reduction="add"), values.ndim)


@writes(Iota)
def _iota(draft: Draft, node: Any) -> Term:
    count = draft.node("Squeeze", draft.sizes(node.outputs[0].shape))
    return Term(draft.node("Cast", draft.node("Range", np.array(0), count, np.array(1)), to=TensorProto.INT32), 1)
