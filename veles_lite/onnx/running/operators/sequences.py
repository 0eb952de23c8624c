"""Sequences and optional values. A sequence is a list of tensors."""

import numpy as np

from veles_lite import ops
from veles_lite.onnx.running.calls import Call, computes
from veles_lite.onnx.running.operators.indexing import gathered
from veles_lite.onnx.running.operators.shapes import concatenated, pieces, stacked
from veles_lite.onnx.running.tensors import Collected, Tensor, is_constant, reshaped
from veles_lite.ops.graph import Value
from veles_lite.ops.sizes import axis_of


@computes("SequenceEmpty SequenceConstruct")
def _sequence(call: Call) -> Tensor:
    return [*call.inputs]


@computes("SequenceLength")
def _length(call: Call) -> Tensor:
    return np.array(len(call[0]), np.int64)


@computes("SequenceAt")
def _at(call: Call) -> Tensor:
    items = call[0]
    if isinstance(call[1], Value) and all(isinstance(x, Value) for x in items) and len({x.type for x in items}) == 1:
        whole = items.stacked if isinstance(items, Collected) else stacked(call, items, 0)
        return gathered(call, whole, reshaped(call[1], ()), 0)
    return items[call.ints(1, "position")[0]]


@computes("SequenceInsert")
def _insert(call: Call) -> Tensor:
    (place,) = call.ints(2, "position", [len(call[0])])
    if abs(place) > len(call[0]):
        raise IndexError(f"the position {place} is out of range")
    return [*call[0][:place], call[1], *call[0][place:]]


@computes("SequenceErase")
def _erase(call: Call) -> Tensor:
    items = [*call[0]]
    del items[call.ints(1, "position", [-1])[0]]
    return items


@computes("SplitToSequence")
def _split_to_sequence(call: Call) -> Tensor:
    x, axis, split = call[0], call.axis(), call.known(1, "split", np.array(1))
    size = int(x.shape[axis])
    call.fits([2**12, split.size if split.ndim else size // int(split)])  # each piece is a node
    # The standard ignores keepdims beside a split. PyTorch's unbind has both, and onnxruntime then drops the axis.
    if not call["keepdims"] and not split.ndim and split == 1:
        return [*map(np.asarray, np.moveaxis(x, axis, 0))] if is_constant(x) else Collected(ops.moveaxis(x, axis, 0))
    sizes = split.tolist() if split.ndim else [min(int(split), size - start) for start in range(0, size, int(split))]
    return pieces(x, axis, sizes)


@computes("ConcatFromSequence")
def _concat_from_sequence(call: Call) -> Tensor:
    if isinstance(call[0], Collected):
        whole = call[0].stacked
        axis = axis_of(call["axis"], whole.ndim if call["new_axis"] else whole.ndim - 1)
        moved = ops.moveaxis(whole, 0, axis)
        return moved if call["new_axis"] else moved.reshape(*moved.shape[:axis], -1, *moved.shape[axis + 2 :])
    if call["new_axis"]:
        return stacked(call, call[0], call["axis"])
    return concatenated(call, call[0], axis_of(call["axis"], call[0][0].ndim))


@computes("Optional OptionalGetElement")
def _optional(call: Call) -> Tensor:
    if call.kind != "Optional" and call[0] is None:
        raise ValueError("it is empty")
    return call[0]


@computes("OptionalHasElement")
def _has_element(call: Call) -> Tensor:
    return np.array(call[0] is not None)
