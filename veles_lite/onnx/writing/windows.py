"""The ONNX nodes for convolution, pooling and resampling."""

import functools
from typing import Any

import numpy as np

from veles_lite.compiler.graph import unshaped
from veles_lite.errors import VelesError
from veles_lite.onnx.writing.draft import Draft, Term, UnwritableError, writes
from veles_lite.ops.convolution import Conv
from veles_lite.ops.graph import Value
from veles_lite.ops.pooling import Average, Pick, SelectPool, Unpool
from veles_lite.ops.resampling import Resample
from veles_lite.ops.sizes import time_axes, time_of
from veles_lite.ops.window import Axis, Window


@writes(Conv, "convolution")
def _convolution(draft: Draft, node: Any, x: Value, weights: Value, *bias: Value) -> Term:
    op = node.op if isinstance(node.op, Conv) else node.op.settings["op"]
    return _convolved(draft, node, _axes(op.window, x), op.groups, op.transposed, x, weights, *bias)


@writes("volume_convolution")
def _volume_convolution(draft: Draft, node: Any, x: Value, weights: Value) -> Term:
    given = node.op.settings
    return _convolved(draft, node, [*given["axes"]], given["groups"], given["transposed"], x, weights)


@writes("volume_pool")
def _volume_pool(draft: Draft, node: Any, x: Value) -> Term:
    window, count_padding = _attributes([*node.op.settings["axes"]]), node.op.settings["count_padding"]
    if count_padding is None:
        return Term(draft.node("MaxPool", draft.first(x), **window), x.ndim, True)
    return Term(
        draft.node("AveragePool", draft.first(x), **window, count_include_pad=bool(count_padding)), x.ndim, True
    )


def _convolved(
    draft: Draft, node: Any, axes: list[Axis], groups: int, transposed: bool, x: Value, weights: Value, *bias: Value
) -> Term:
    name, window = draft.first(x), _attributes(axes)
    arrays = [draft.permuted(weights, [x.ndim - 1, x.ndim - 2, *range(x.ndim - 2)]), *map(draft.last, bias)]
    if not transposed:
        return Term(draft.node("Conv", name, *arrays, group=groups, **window), x.ndim, True)
    steps = time_of(node.outputs[0].shape)
    if steps is not None and axes[0].stride > 1 and any(time_of(value.shape) is steps for value in draft.terms):
        raise UnwritableError(node, "the gradient of a strided convolution along a free time")
    extra = np.array([a.source - (a.cells_under(a.target) - a.before - a.after) for a in axes])
    window["pads"][len(axes) :] = (window["pads"][len(axes) :] + np.maximum(-extra, 0)).tolist()  # a pool's ceil mode
    extra = np.maximum(extra, 0)
    # ONNX allows less output padding than we do. The rest is zeros in the input.
    if (zeros := extra // window["strides"]).any():
        name = draft.node("Pad", name, np.array([0] * (x.ndim + 2) + zeros.tolist()))
    window["output_padding"] = (extra % window["strides"]).tolist()
    return Term(draft.node("ConvTranspose", name, *arrays, group=groups, **window), x.ndim, True)


@writes(Average)
def _average(draft: Draft, node: Any, x: Value) -> Term:
    axes, count_padding = _axes(node.op.window, x), node.op.count_padding
    ceil_mode = any(axis.target != axis.windows_over(axis.source) for axis in axes)
    if window := _plain_window(axes, x, ceil_mode, count_padding):
        return Term(draft.node("AveragePool", draft.first(x), **window, count_include_pad=count_padding), x.ndim, True)
    name, window = _padded(draft, node, draft.first(x), 0.0)
    factors = (axis.kernel / axis.taps_inside(padding_counts=count_padding) for axis in axes)
    means = draft.node("AveragePool", name, **window)
    return Term(draft.node("Mul", means, functools.reduce(np.outer, factors)), x.ndim, True)


@writes(SelectPool)
def _select(draft: Draft, node: Any, x: Value) -> Term:
    """ONNX can only take the largest, so the others are ranked for it."""
    (result, offsets), rank = node.outputs, node.op.rank
    if result.ndim < x.ndim and offsets not in draft.depooled:
        axes = np.array([draft.term(x).axis(axis) for axis in range(1, x.ndim - 1)])
        return Term(draft.node(f"Reduce{rank.title()}", draft.term(x).name, axes, keepdims=0), 2)
    name, window = draft.first(x), _plain_window(_axes(node.op.window, x), x, node.op.ceil_mode, False)
    ranks = name if rank == "max" else draft.node("Neg" if rank == "min" else "Abs", name)
    if window is None:
        name = _padded(draft, node, name, 0.0)[0] if rank == "max_abs" else name
        ranks, window = _padded(draft, node, ranks, -np.inf)
    best, *indices = draft.node_with(1 + (rank == "max_abs" or offsets in draft.depooled), "MaxPool", ranks, **window)
    draft.choices[offsets] = (indices[0] if indices else "", name)
    if rank != "max":
        flat = draft.node("Reshape", name, np.array([-1])) if rank == "max_abs" else ""
        best = draft.node("Gather", flat, indices[0]) if flat else draft.node("Neg", best)
    return Term(best, x.ndim, True) if result.ndim == x.ndim else Term(draft.node("Flatten", best), 2)


@writes("depool")
def _depool(draft: Draft, node: Any, x: Value, offsets: Value) -> Term:
    (result,) = node.outputs
    indices, unpooled = _choices(draft, node, offsets, result)
    name = draft.first(x) if x.ndim > 2 else draft.node("Unsqueeze", draft.last(x), np.arange(2, result.ndim))
    # The shape alone decides the output, so the window needs to be none in particular.
    name = draft.node("MaxUnpool", name, indices, draft.node("Shape", unpooled), kernel_shape=[1] * (result.ndim - 2))
    return Term(name, result.ndim, True)


@writes(Unpool)
def _unpool(draft: Draft, node: Any, values: Value, offsets: Value) -> Term:
    """MaxUnpool wouldn't add up the values of windows that overlap."""
    (result,), flat = node.outputs, np.array([-1])
    indices, unpooled = _choices(draft, node, offsets, result)
    zeros = draft.node("Expand", 0.0, draft.node("Reshape", draft.node("Size", unpooled), flat))
    entries = (draft.node("Reshape", name, flat) for name in (indices, draft.first(values)))
    sums = draft.node("ScatterElements", zeros, *entries, reduction="add")
    return Term(draft.node("Reshape", sums, draft.node("Shape", unpooled)), result.ndim, True)


@writes(Pick)
def _pick(draft: Draft, node: Any, x: Value, offsets: Value) -> Term:
    indices, _ = _choices(draft, node, offsets, x)
    picked = draft.node("Gather", draft.node("Reshape", draft.first(x), np.array([-1])), indices)
    return Term(picked, x.ndim, True) if node.outputs[0].ndim == x.ndim else Term(draft.node("Flatten", picked), 2)


def _choices(draft: Draft, node: Any, offsets: Value, indexed: Value) -> tuple[str, str]:
    chosen = unshaped(offsets)
    if chosen not in draft.choices or chosen.node.inputs[0].padded_shape != indexed.padded_shape:
        raise UnwritableError(node, "depooling by other offsets than a pool's")
    return draft.choices[chosen]


@writes("upsample")
def _upsample(draft: Draft, node: Any, x: Value) -> Term:
    given, settings = node.op.settings, {"mode": "nearest", "coordinate_transformation_mode": "half_pixel"}
    if given["mode"] != "nearest":
        way = "align_corners" if given["align_corners"] else "half_pixel"
        settings = {"mode": "linear", "coordinate_transformation_mode": way}
    return Term(draft.node("Resize", draft.first(x), "", [1, 1, *given["factors"]], **settings), x.ndim, True)


@writes(Resample)
def _resample(draft: Draft, node: Any, x: Value) -> Term:
    both = node.op.rows, node.op.columns
    name = draft.node("MatMul", draft.first(x), both[1].matrix().T)
    if x.ndim == 4:
        name = draft.node("MatMul", draft.node("Transpose", name, perm=[0, 1, 3, 2]), both[0].matrix().T)
        name = draft.node("Transpose", name, perm=[0, 1, 3, 2])
    if node.op.fill:
        empty = np.logical_or.outer(*(taps.cells[:, 0] < 0 for taps in both))
        name = draft.node("Add", name, np.where(empty, node.op.fill, 0.0))
    return Term(name, x.ndim, True)


def _axes(window: Window, x: Value) -> list[Axis]:
    return [window.y, window.x][4 - x.ndim :]


def _attributes(axes: list[Axis]) -> dict[str, Any]:
    names = {"kernel_shape": "kernel", "strides": "stride", "dilations": "dilation"}
    window = {theirs: [getattr(axis, ours) for axis in axes] for theirs, ours in names.items()}
    return window | {"pads": [axis.before for axis in axes] + [axis.after for axis in axes]}


def _plain_window(axes: list[Axis], x: Value, ceil_mode: bool, count_padding: bool) -> dict[str, Any] | None:
    """A pool's attributes, or None if its padding needs a node of its own.

    Runtimes refuse as much padding as the kernel has taps, which dilation allows. And in ceil mode, ONNX's checker
    counts a last window that starts in the padding.
    """
    window = _attributes(axes) | {"ceil_mode": ceil_mode}
    overcounted = any(a.cells_under(a.target) < a.before + a.source + a.after for a in axes)
    if ceil_mode and overcounted and not time_axes(x.shape):
        if count_padding:
            return None
        window |= {"ceil_mode": False, "pads": np.transpose(_reach(axes)).ravel().tolist()}
    return window if (np.reshape(window["pads"], (2, -1)) < window["kernel_shape"]).all() else None


def _padded(draft: Draft, node: Any, name: str, value: float) -> tuple[str, dict[str, Any]]:
    """The input with all the padding that the pool's windows reach, and the window without it."""
    x = node.inputs[0]
    if node.outputs[-1] in draft.depooled or time_axes(x.shape):
        raise VelesError(
            f"{node.scope.owner} has too much padding for ONNX's runtimes. It must be less than the kernel."
        )
    axes = _axes(node.op.window, x)
    window = {key: setting for key, setting in _attributes(axes).items() if key != "pads"}
    return draft.node("Pad", name, np.pad(_reach(axes), [(2, 0), (0, 0)]).T.ravel(), value), window


def _reach(axes: list[Axis]) -> list[tuple[int, int]]:
    """How far the windows go past each side."""
    return [(axis.before, max(0, int(axis.taps.max()) + 1 - axis.source)) for axis in axes]
