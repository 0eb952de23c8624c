"""The ONNX nodes for pooling and depooling."""

import functools
from typing import Any

import numpy as np

from veles_lite.errors import VelesError
from veles_lite.onnx.drafting import Draft, Term
from veles_lite.onnx.layer_nodes import axes_of, pads_of, window_of, writes
from veles_lite.units.layers.depooling import Depooling
from veles_lite.units.layers.global_pooling import GlobalAvgPooling, GlobalMaxPooling, GlobalMinPooling
from veles_lite.units.layers.pooling import AvgPooling, MaxAbsPooling, MaxPooling, MinPooling


@writes(AvgPooling)
def _average(draft: Draft, layer: AvgPooling, x: Term) -> Term:
    if window := _plain_window(layer):
        name = draft.node("AveragePool", draft.first(x), **window, count_include_pad=layer.count_padding)
    else:
        name, window = _padded(draft, layer, draft.first(x), 0.0)
        shares = (axis.kernel / axis.taps_inside(padding_counts=layer.count_padding) for axis in axes_of(layer))
        name = draft.node("Mul", draft.node("AveragePool", name, **window), functools.reduce(np.outer, shares))
    return Term(name, x.rank, True)


@writes(MaxPooling, MinPooling, MaxAbsPooling)
def _selecting(draft: Draft, layer: Any, x: Term) -> Term:
    return Term(_chosen(draft, layer, draft.first(x), _plain_window(layer)), x.rank, True)


@writes(GlobalAvgPooling, GlobalMaxPooling, GlobalMinPooling)
def _global(draft: Draft, layer: Any, x: Term) -> Term:
    if _is_depooled(layer):
        chosen = _chosen(draft, layer, draft.first(x), {"kernel_shape": layer.input.shape[1:-1]})
        return Term(draft.node("Flatten", chosen), 2)
    kind = {GlobalAvgPooling: "ReduceMean", GlobalMaxPooling: "ReduceMax"}.get(type(layer), "ReduceMin")
    return Term(draft.node(kind, x.name, np.arange(1, x.rank - 1) + x.channels_first, keepdims=0), 2)


@writes(Depooling)
def _depooling(draft: Draft, layer: Any, x: Term) -> Term:
    pool, rank = layer.output_offset.owner, len(layer.output.shape)
    (indices, unpooled), shape = draft.choices[pool], pool.output.shape
    if layer.input.shape != shape:
        x = Term(draft.node("Reshape", draft.last(x), np.array([0, *shape[1:]])), len(shape))
    name = draft.first(x) if x.rank > 2 else draft.node("Unsqueeze", x.name, np.arange(2, rank))
    # The shape alone decides the output, so the window needs to be none in particular.
    name = draft.node("MaxUnpool", name, indices, draft.node("Shape", unpooled), kernel_shape=[1] * (rank - 2))
    return Term(name, rank, True)


def _chosen(draft: Draft, pool: Any, name: str, window: dict[str, Any] | None) -> str:
    """ONNX can only take the largest, so the others are ranked for it."""
    lowest = isinstance(pool, MinPooling | GlobalMinPooling)
    farthest = isinstance(pool, MaxAbsPooling)
    ranks = draft.node("Neg" if lowest else "Abs", name) if lowest or farthest else name
    if window is None:
        name = _padded(draft, pool, name, 0.0)[0] if farthest else name
        ranks, window = _padded(draft, pool, ranks, -np.inf)
    best, *indices = draft.node_with(1 + (farthest or _is_depooled(pool)), "MaxPool", ranks, **window)
    draft.choices[pool] = (indices[0] if indices else "", name)
    if farthest:
        return draft.node("Gather", draft.node("Reshape", name, np.array([-1])), indices[0])
    return draft.node("Neg", best) if lowest else best


def _plain_window(pool: Any) -> dict[str, Any] | None:
    """The pool's attributes, or None if its padding needs a node of its own.

    Runtimes refuse as much padding as the kernel has taps, which dilation allows. And in ceil mode, ONNX's checker
    counts a last window that starts in the padding.
    """
    axes, window = axes_of(pool), window_of(pool) | {"ceil_mode": pool.ceil_mode}
    overcounted = any((a.narrow - 1) * a.stride < a.before + a.wide + a.after - a.span for a in axes)
    if pool.ceil_mode and overcounted and pool.output.lengths is None:
        if getattr(pool, "count_padding", False):
            return None
        window |= {"ceil_mode": False, "pads": np.transpose(_reach(pool)).ravel().tolist()}
    return window if (np.reshape(window["pads"], (2, -1)) < window["kernel_shape"]).all() else None


def _padded(draft: Draft, pool: Any, name: str, value: float) -> tuple[str, dict[str, Any]]:
    """The input with all the padding that the pool's windows reach, and the window without it."""
    if _is_depooled(pool) or pool.output.lengths is not None:
        raise VelesError(f"{pool} has too much padding for ONNX's runtimes. It must be less than the kernel.")
    window = {key: setting for key, setting in window_of(pool).items() if key != "pads"}
    return draft.node("Pad", name, pads_of(_reach(pool), channels_first=True), value), window


def _reach(pool: Any) -> list[tuple[int, int]]:
    """How far the windows go past each side."""
    return [(axis.before, max(0, int(axis.taps.max()) + 1 - axis.wide)) for axis in axes_of(pool)]


def _is_depooled(pool: Any) -> bool:
    return any(isinstance(unit, Depooling) and unit.output_offset.owner is pool for unit in pool.workflow)  # type: ignore[attr-defined]
