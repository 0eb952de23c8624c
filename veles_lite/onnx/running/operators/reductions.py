"""Reductions, running totals, and the largest values."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from veles_lite import ops
from veles_lite.onnx.running.calls import Call, computes
from veles_lite.onnx.running.tensors import Tensor, along, namespace, reshaped
from veles_lite.ops.graph import Value
from veles_lite.ops.pending import under_transpose
from veles_lite.ops.sizes import axes_of, axis_of


def _extreme(name: str) -> Callable[..., Tensor]:
    def reduce(xp: Any, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        if x.size:
            return getattr(xp, name)(x, axes, keepdims=True)
        whole = np.iinfo(x.dtype) if x.dtype.kind in "iu" else None
        ends = (whole.min, whole.max) if whole else (-np.inf, np.inf) if x.dtype.kind == "f" else (False, True)
        return getattr(np, name)(x, axes, keepdims=True, initial=ends[name == "min"])

    return reduce


def _sum(xp: Any, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return xp.sum(x, axes, keepdims=True)


def _mean(xp: Any, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if xp is ops and x.dtype.kind == "f":
        return ops.mean(x, axes, keepdims=True)
    total, count = _sum(xp, x, axes), math.prod(int(x.shape[axis]) for axis in axes)
    return total / count if x.dtype.kind == "f" else xp.sign(total) * (abs(total) // count)


def _log_sum_exp(xp: Any, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return ops.logsumexp(x, axes, keepdims=True) if x.size else np.log(_sum(np, x, axes))


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    **{"Sum": _sum, "Mean": _mean, "Max": _extreme("max"), "Min": _extreme("min"), "LogSumExp": _log_sum_exp},
    "Prod": lambda xp, x, axes: xp.prod(x, axes, keepdims=True),
    "L1": lambda xp, x, axes: _sum(xp, abs(x), axes),
    "SumSquare": lambda xp, x, axes: _sum(xp, x * x, axes),
    "L2": lambda xp, x, axes: xp.sqrt(_sum(xp, xp.square(x if x.dtype.kind == "f" else x.astype(float)), axes)),
    "LogSum": lambda xp, x, axes: xp.log(_sum(xp, x, axes)),
}


@computes(" ".join(f"Reduce{name}" for name in _REDUCTIONS))
def _reduce(call: Call) -> Tensor:
    x, name, xp = call[0], call.kind.removeprefix("Reduce"), namespace(call[0])
    axes = axes_of(call.ints(1, "axes") or ([] if call["noop_with_empty_axes"] else None), x.ndim)
    y = under_transpose(lambda x, *axes: _REDUCTIONS[name](xp, x, axes).astype(x.dtype), [x], axes)
    return y if call["keepdims"] else _without(y, axes)


@computes("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def _pool_globally(call: Call) -> Tensor:
    def pooled(x: Value, *axes: int) -> Tensor:
        if call.kind == "GlobalLpPool":
            return _sum(ops, abs(x) ** call["p"], axes) ** (1 / call["p"])
        return _REDUCTIONS["Max" if "Max" in call.kind else "Mean"](ops, x, axes)

    return under_transpose(pooled, [call.value(0)], range(2, call[0].ndim))


@computes("ArgMax ArgMin")
def _first(call: Call) -> Tensor:
    def place(x: Tensor, axis: int) -> Tensor:
        xp = namespace(x)
        find = xp.argmax if call.kind == "ArgMax" else xp.argmin
        if call["select_last_index"]:
            return int(x.shape[axis]) - 1 - find(xp.flip(x, axis), axis, keepdims=True)
        return find(x, axis, keepdims=True)

    y = under_transpose(place, [call[0]], [call.axis()]).astype(np.int64)
    return y if call["keepdims"] else _without(y, (call.axis(),))


@computes("CumSum CumProd")
def _running(call: Call) -> Tensor:
    x, axis, adds = call[0], axis_of(call.ints(1, "axis")[0], call[0].ndim), call.kind == "CumSum"
    if not x.size:
        return x
    y = ops.flip(call.value(0), axis) if call["reverse"] else call.value(0)
    y = (ops.cumulative_sum if adds else ops.cumulative_prod)(y, axis, dtype=x.dtype, include_initial=call["exclusive"])
    y = y[along(axis, slice(-1))] if call["exclusive"] else y
    return ops.flip(y, axis) if call["reverse"] else y


@computes("TopK")
def _top(call: Call) -> tuple[Tensor, Tensor]:
    (k,), axis = call.ints(1, "k"), call.axis()
    if not 0 <= k <= call[0].shape[axis]:
        raise ValueError(f"k is {k}")
    if not k:
        shape = [0 if place == axis else size for place, size in enumerate(call[0].shape)]
        return np.zeros(shape, call[0].dtype), np.zeros(shape, np.int64)
    x = keys = call.value(0)
    if call["largest"] == 0:
        keys = ops.where(ops.isnan(x), -ops.inf, -x) if x.dtype.kind == "f" else ~x
    _, indices = ops.top_k(keys, k, axis)
    return ops.take_along_axis(x, indices, axis), indices.astype(np.int64)


def _without(y: Tensor, axes: tuple[int, ...]) -> Tensor:
    return reshaped(y, [size for axis, size in enumerate(y.shape) if axis not in axes])
