"""Constant folding. Programs that share a `Constants` share one copy of each result, on the host and on the device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.compiler.levels import dequantize_weights, quantize_weights
from veles_lite.ops.dtypes import value_type
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import FLOAT, DType, Node, Value, emit
from veles_lite.ops.interpreter import evaluate
from veles_lite.ops.leaves import Constant, Scalar, scalar
from veles_lite.ops.narrow import ROUND_TO_BFLOAT16, ROUND_TO_TF32
from veles_lite.ops.views import Named, Reshape, Transpose, View, broadcast_to, unviewed


class Constants:
    def __init__(self) -> None:
        self.prepared: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()
        """What kernels have made of constant arrays, such as packed weights."""
        self._known: dict[Hashable, Constant] = {}
        self._arrays: dict[tuple[Constant, DType], Array] = {}
        self._origins: dict[Constant, Array] = {}
        self._versions: dict[Array, int] = {}
        self._quantized: dict[Hashable, tuple[Constant, ...]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of its function compiles anew."""
        return Constants, ()

    def frozen(self, array: Array) -> Value:
        """The array's values as they were when it was first asked for."""
        if array not in self._known:
            self._known[array] = Constant(array.peek())
            self._origins[self._known[array]], self._versions[array] = array, array.version
        return emit(self._known[array], (), array.shape, value_type(array.dtype))

    def is_stale(self) -> bool:
        """Whether an array was written after it was frozen."""
        return any(array.version != version for array, version in self._versions.items())

    def is_frozen(self, value: Value) -> bool:
        return unviewed(value).node.op in self._origins

    def array(self, value: Value) -> Array:
        op = value.node.op
        assert isinstance(op, Constant)
        if (key := (op, value.dtype)) not in self._arrays:
            if isinstance(op.source, np.ndarray):
                self._arrays[key] = Array.constant(op.source.astype(value.dtype, copy=False))
            else:
                self._arrays[key] = Array.computed(op.source, *value.type)
        return self._arrays[key]

    def folded(self, outputs: Sequence[Value]) -> Sequence[Value]:
        """A node's outputs, computed now if they follow from constants and are no larger than those."""
        node, result = outputs[0].node, outputs[0]
        bases = [unviewed(value) for value in node.inputs]
        known = all(isinstance(base.node.op, Constant | Scalar) for base in bases)
        if not bases or not known or len(outputs) > 1 or isinstance(node.op, View) or not node.op.PURE:
            return outputs
        if isinstance(node.op, Elementwise) and all(isinstance(base.node.op, Scalar) for base in bases):
            (number,) = evaluate(Node(node.op, bases, [((), result.dtype)]).outputs)
            return [broadcast_to(scalar(number.item(), result.dtype), result.shape)]
        if result.size > max(base.size for base in bases):
            return outputs
        if (key := _cache_key(node)) not in self._known:
            # Rounded weights are mostly read once, to be packed, so they are computed then and not kept.
            is_rounding = node.op in (ROUND_TO_BFLOAT16, ROUND_TO_TF32)
            self._known[key] = Constant(partial(_values_of, result) if is_rounding else _values_of(result))
        return [emit(self._known[key], (), *result.type)]

    def evaluated(self, value: Value) -> Value:
        """A value that follows from constants, computed now. The steps towards it aren't kept."""
        if (key := _cache_key(value.node)) not in self._known:
            self._known[key] = Constant(np.asarray(_values_of(value), order="C"))
        return emit(self._known[key], (), *value.type)

    def quantized(self, weights: Value, *, small_pairs: bool) -> list[Value]:
        """With the last axis first: their levels, from -127 to 127. For each entry of that axis: their scale and sum.

        The floats are let go, and whatever reads them from now on gets them rounded.
        """
        if (key := _cache_key(weights.node)) not in self._quantized:
            levels, scales = quantize_weights(np.moveaxis(evaluate([weights])[0], -1, 0), small_pairs=small_pairs)
            totals = levels.reshape(len(levels), -1).sum(axis=1).astype(FLOAT)
            self._quantized[key] = tuple(map(Constant, (levels, scales, totals)))
            self._release_floats(weights, partial(dequantize_weights, levels, scales))
        return [emit(op, (), op.values.shape, op.values.dtype) for op in self._quantized[key]]

    def _release_floats(self, weights: Value, expand: Callable[[], Values]) -> None:
        op = weights.node.op
        if isinstance(op, Transpose | Reshape):
            (source,) = weights.node.inputs
            undo = Transpose(tuple(np.argsort(op.axes))) if isinstance(op, Transpose) else Reshape(source.shape)
            self._release_floats(source, lambda: undo.compute(None, expand()))  # type: ignore[arg-type]
        elif isinstance(op, Constant) and isinstance(op.source, np.ndarray):
            op.source = expand
            if op in self._origins:
                self._origins[op].compact(expand)


def _values_of(value: Value) -> Values:
    return evaluate([value])[0]


def _cache_key(node: Node) -> Hashable:
    """With the types, since 1, 1.0 and True are equal."""
    if isinstance(node.op, Named):  # which is new in each trace
        return _cache_key(node.inputs[0].node)
    return node.op, *(value.type for value in node.outputs), *(_cache_key(value.node) for value in node.inputs)
