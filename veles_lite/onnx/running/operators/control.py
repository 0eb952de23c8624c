"""Branches, loops and sequences. Loops are unrolled, so conditions and trip counts must be known when tracing."""

import itertools
from collections.abc import Sequence

import numpy as np

from veles_lite.onnx.refusals import RefusalError
from veles_lite.onnx.running.calls import Call, computes
from veles_lite.onnx.running.operators.elementwise import elementwise
from veles_lite.onnx.running.operators.shapes import concatenated, pieces, stacked
from veles_lite.onnx.running.tensors import Tensor, along, reshaped
from veles_lite.ops.graph import Value
from veles_lite.ops.sizes import axis_of


@computes("If")
def _if(call: Call) -> tuple[Tensor, ...]:
    try:
        branch = "then_branch" if call.known(0, "condition").item() else "else_branch"
    except RefusalError:
        return _both_branches(call)
    return tuple(call.walk.subgraph(call[branch], [], call.scope))


def _both_branches(call: Call) -> tuple[Tensor, ...]:
    """Where the data decides, both are computed."""
    condition, results = reshaped(call[0], ()), []
    for name, taken in (("then_branch", condition), ("else_branch", ~condition)):
        with call.walk.only_if(taken):
            results.append(call.walk.subgraph(call[name], [], call.scope))
    pairs = [*zip(*results, strict=True)]
    if not all(isinstance(y, Value | np.ndarray) and y.shape == pair[0].shape for pair in pairs for y in pair):
        raise RefusalError("whose condition the data decides, and whose branches give different shapes")
    return tuple(elementwise(call, lambda xp, *terms: xp.where(*terms), condition, *pair) for pair in pairs)


@computes("Loop")
def _loop(call: Call) -> tuple[Tensor, ...]:
    limit, going, carried, collected = call.ints(0, "trip count"), call[1], [*call.inputs[2:]], []
    for step in range(limit[0]) if limit else itertools.count():
        if call[1] is not None and not call.walk.known(going, "condition").item():
            break
        counters = [np.array(step, np.int64), np.array(True) if going is None else going]
        going, *results = call.walk.subgraph(call["body"], [*counters, *carried], call.scope)
        carried, scanned = results[: len(carried)], results[len(carried) :]
        collected.append(scanned)
    if not collected and any(call.wanted[len(carried) :]):
        raise RefusalError("that collects outputs from no steps")
    return *carried, *(stacked(call, steps, 0) for steps in zip(*collected, strict=True))


@computes("Scan")
def _scan(call: Call) -> tuple[Tensor, ...]:
    if call.node.opset > 8:
        return _scanned(call, call.inputs, call["scan_input_directions"])
    if call[0] is not None:
        raise RefusalError("with sequence lengths")
    samples = [
        _scanned(call, [x[row, ...] for x in call.inputs[1:]], call["directions"]) for row in range(len(call[1]))
    ]
    return tuple(stacked(call, rows, 0) for rows in zip(*samples, strict=True))


def _scanned(call: Call, inputs: Sequence[Tensor], backwards: Sequence[int] | None) -> tuple[Tensor, ...]:
    count, zeros = len(inputs) - call["num_scan_inputs"], [0] * (len(inputs) + len(call.wanted))
    carried, sequences, collected = [*inputs[:count]], inputs[count:], []
    axes = [axis_of(axis, x.ndim) for axis, x in zip(call["scan_input_axes"] or zeros, sequences, strict=False)]
    (length,) = {int(x.shape[axis]) for axis, x in zip(axes, sequences, strict=True)}
    if not length:
        raise RefusalError("over no steps")
    for step in range(length):
        ways = zip(sequences, axes, backwards or zeros, strict=False)
        items = [x[(*along(axis, length - 1 - step if back else step), ...)] for x, axis, back in ways]
        results = call.walk.subgraph(call["body"], [*carried, *items], call.scope)
        carried = results[:count]
        collected.append(results[count:])
    settings = call["scan_output_axes"] or zeros, call["scan_output_directions"] or zeros
    outputs = zip(zip(*collected, strict=True), *settings, strict=False)
    return *carried, *(stacked(call, steps[::-1] if back else steps, axis) for steps, axis, back in outputs)


@computes("SequenceEmpty SequenceConstruct")
def _sequence(call: Call) -> Tensor:
    return [*call.inputs]


@computes("SequenceLength")
def _length(call: Call) -> Tensor:
    return np.array(len(call[0]), np.int64)


@computes("SequenceAt")
def _at(call: Call) -> Tensor:
    return call[0][call.ints(1, "position")[0]]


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
    sizes = split.tolist() if split.ndim else [min(int(split), size - start) for start in range(0, size, int(split))]
    parts = pieces(x, axis, sizes)
    return parts if call[1] is not None or call["keepdims"] else [part[(*along(axis, 0), ...)] for part in parts]


@computes("ConcatFromSequence")
def _concat_from_sequence(call: Call) -> Tensor:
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
