"""Operators that make tensors from shapes, or only rearrange values."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from veles_lite import ops
from veles_lite.array import Values
from veles_lite.onnx import shapes
from veles_lite.onnx.file import dtype_of
from veles_lite.onnx.refusals import LONGEST_TABLE, RefusalError, require_room
from veles_lite.onnx.running.calls import Call, computes
from veles_lite.onnx.running.counting import at_each_turn
from veles_lite.onnx.running.operators.elementwise import elementwise
from veles_lite.onnx.running.tensors import Labels, Tensor, along, is_constant, namespace, reshaped
from veles_lite.ops.graph import Value
from veles_lite.ops.pending import transposed, under_transpose
from veles_lite.ops.sizes import axis_of

_LITERALS = {"float": np.float32, "int": np.int64, "string": object}


@computes("Constant", sparse_value=[])
def _constant(call: Call) -> Tensor:
    ((name, value),) = call.node.attributes.items()
    return value if name == "value" else np.array(value, _LITERALS[name.removeprefix("value_").rstrip("s")])


@computes("ConstantOfShape")
def _constant_of_shape(call: Call) -> Tensor:
    call.fits(shape := call.ints(0, "shape"))
    return np.broadcast_to(np.float32(0) if call["value"] is None else call["value"].reshape(()), shape)


@computes("Range")
def _range(call: Call) -> Tensor:
    start, limit, delta = (call.known(place, "bounds").reshape(()) for place in range(3))
    count = max(0, math.ceil((limit.item() - start.item()) / delta.item()))
    require_room([count], call.walk.room // 8)
    return (start.item() + np.arange(count) * delta.item()).astype(start.dtype)


@computes("EyeLike")
def _eye(call: Call) -> Tensor:
    dtype = call[0].dtype if call["dtype"] is None else dtype_of(call["dtype"])
    rows, columns = call[0].shape
    return np.eye(int(rows), int(columns), call["k"], dtype)


@computes("Shape")
def _shape(call: Call) -> Tensor:
    return np.array(_numbers(call[0]).shape[call["start"] : call["end"]], np.int64)


@computes("Size")
def _size(call: Call) -> Tensor:
    return np.array(_numbers(call[0]).size, np.int64)


@computes("Identity")
def _identity(call: Call) -> Tensor:
    return call[0]


@computes("Reshape")
def _reshape(call: Call) -> Tensor:
    old, sizes = _numbers(call[0]).shape, call.ints(1, "shape")
    return _in_shape(call[0], [size or (0 if call["allowzero"] else old[axis]) for axis, size in enumerate(sizes)])


@computes("Flatten")
def _flatten(call: Call) -> Tensor:
    return _in_shape(call[0], shapes.flattened(_numbers(call[0]).shape, call["axis"]))


@computes("Squeeze Unsqueeze")
def _squeeze(call: Call) -> Tensor:
    shape = shapes.squeezed(_numbers(call[0]).shape, call.ints(1, "axes"), unsqueeze=call.kind == "Unsqueeze")
    return _in_shape(call[0], shape)


@computes("Transpose")
def _transpose(call: Call) -> Tensor:
    return transposed(call[0], range(call[0].ndim)[::-1] if call["perm"] is None else call["perm"])


@computes("Expand")
def _expand(call: Call) -> Tensor:
    call.fits(shape := np.broadcast_shapes(call[0].shape, call.ints(1, "shape")))
    return np.zeros(shape, call[0].dtype) if 0 in shape else namespace(call[0]).broadcast_to(call[0], shape)


@computes("Tile")
def _tile(call: Call) -> Tensor:
    x, repeats = call[0], call.ints(1, "repeats")
    call.fits(shape := [int(size) * times for size, times in zip(x.shape, repeats, strict=True)])
    return np.zeros(shape, x.dtype) if 0 in shape else x if shape == [*x.shape] else namespace(x).tile(x, repeats)


@computes("Concat")
def _concat(call: Call) -> Tensor:
    return concatenated(call, call.inputs, call.axis(default=1))


def concatenated(call: Call, tensors: Sequence[Tensor], axis: int) -> Tensor:
    call.fits([sum(x.size for x in tensors)])
    parts = [x for x in tensors if x.size] or tensors
    if namespace(*parts) is np:
        return np.concatenate(parts, axis)
    return under_transpose(
        lambda *given: ops.concatenate([*map(call.walk.as_traced, given[:-1])], given[-1]), parts, [axis]
    )


def stacked(call: Call, tensors: Sequence[Tensor], axis: int) -> Tensor:
    axis = axis_of(axis, tensors[0].ndim + 1)
    return concatenated(call, [x[along(axis, None)] for x in tensors], axis)


@computes("Split")
def _split(call: Call) -> tuple[Tensor, ...]:
    even = shapes.split_sizes(int(call[0].shape[call.axis()]), len(call.wanted))
    return tuple(pieces(call[0], call.axis(), call.ints(1, "split") or even))


def pieces(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    return [cut(x, {axis: own}) for own in shapes.split_slices(x.shape[axis], sizes)]


@computes("Slice")
def _slice(call: Call) -> Tensor:
    traced = [bound for bound in call.inputs[1:3] if isinstance(bound, Value)]
    if turns := at_each_turn(traced, call.walk.counts):
        return _window(call, *turns)
    x, starts, ends = call[0], call.ints(1, "starts"), call.ints(2, "ends")
    return cut(x, shapes.slices(x.shape, starts, ends, call.ints(3, "axes"), call.ints(4, "steps")))


def _window(call: Call, counter: Value, turns: Sequence[dict[Value, Values]]) -> Tensor:
    """As x[:, i : i + 3] in a loop: a lookup, if each turn takes as many entries."""
    x, axes, steps, cuts = call.value(0), call.ints(3, "axes"), call.ints(4, "steps"), []
    for known in turns:
        starts, ends = ((bound if is_constant(bound) else known[bound]).tolist() for bound in call.inputs[1:3])
        cuts.append(shapes.slices(x.shape, starts, ends, axes, steps))
    for axis in cuts[0]:
        taken = [range(x.shape[axis])[own[axis]] for own in cuts]
        if len({*map(len, taken)}) > 1 or not taken[0]:
            raise RefusalError("whose size changes from step to step")
        require_room([len(taken), len(taken[0])], LONGEST_TABLE)
        x = ops.take(x, ops.take(np.array(taken), counter, 0), axis)
    return x


def cut(x: Tensor, cuts: dict[int, slice]) -> Tensor:
    shape = [len(range(size)[cuts.get(axis, slice(None))]) for axis, size in enumerate(x.shape)]
    if 0 in shape:
        return np.zeros(shape, x.dtype)

    def sliced(x: Tensor, *axes: int) -> Tensor:
        own = dict(zip(axes, cuts.values(), strict=True))
        return x[(*(own.get(axis, slice(None)) for axis in range(x.ndim)), ...)]

    return under_transpose(sliced, [x], [*cuts])


@computes("Pad", mode=["constant", "edge", "reflect", "wrap"])
def _pad(call: Call) -> Tensor:
    x = call[0]
    sides = shapes.pad_widths(x.ndim, call["paddings"] or call.ints(1, "pads"), call.ints(3, "axes"))
    call.fits(shape := [int(size) + sum(sides.get(axis, ())) for axis, size in enumerate(x.shape)])
    x = cut(x, {a: slice(max(0, -before), min(0, after) or None) for a, (before, after) in sides.items()})
    grown = {axis: (max(0, before), max(0, after)) for axis, (before, after) in sides.items() if max(before, after) > 0}
    fill = np.asarray(call["value"] or 0, x.dtype) if call[2] is None or not call[2].size else reshaped(call[2], ())
    if not x.size and (call["mode"] == "constant" or 0 in shape):
        return np.zeros(shape, x.dtype) if 0 in shape else namespace(fill).broadcast_to(fill, shape)
    if call["mode"] != "constant":
        require_room([max(shape)], LONGEST_TABLE)

    def padded(x: Tensor, *axes: int) -> Tensor:
        own = dict(zip(axes, grown.values(), strict=True))
        widths = [own.get(axis, (0, 0)) for axis in range(x.ndim)]
        if call["mode"] != "constant":
            return namespace(x).pad(x, widths, call["mode"])
        if is_constant(fill):
            return namespace(x).pad(x, widths, constant_values=fill.item())
        inside = ops.pad(ops.ones(x.shape), widths) > 0
        return ops.where(inside, ops.pad(call.walk.as_traced(x), widths), call.walk.as_traced(fill))

    return under_transpose(padded, [x], [*grown]) if grown else x


@computes("DepthToSpace SpaceToDepth", mode=["DCR", "CRD"])
def _blocks(call: Call) -> Tensor:
    (batch, channels, rows, columns), block, depth_first = call[0].shape, call["blocksize"], call["mode"] == "CRD"
    x = transposed(call[0], [0, 2, 3, 1])
    if call.kind == "DepthToSpace":
        x = x.reshape((batch, rows, columns, *((-1, block, block) if depth_first else (block, block, -1))))
        x = transposed(x, [0, 1, 4, 2, 5, 3] if depth_first else [0, 1, 3, 2, 4, 5])
        return transposed(x.reshape((batch, rows * block, columns * block, -1)), [0, 3, 1, 2])
    x = x.reshape((batch, rows // block, block, columns // block, block, channels))
    x = transposed(x, [0, 1, 3, 5, 2, 4] if depth_first else [0, 1, 3, 2, 4, 5])
    return transposed(x.reshape((batch, rows // block, columns // block, -1)), [0, 3, 1, 2])


@computes("Trilu")
def _triangle(call: Call) -> Tensor:
    x, (rows, columns) = call[0], map(int, call[0].shape[-2:])
    if not x.size:
        return x
    k = np.array(0) if call[1] is None else reshaped(call[1], ())
    xp, k = namespace(x, k), np.asarray(k.clip(-rows, columns)) if is_constant(k) else k
    distance = xp.arange(columns) - xp.arange(rows)[:, None]
    kept = distance >= k if call["upper"] else distance <= k
    return elementwise(call, lambda xp, *terms: xp.where(*terms), kept, x, np.zeros((), x.dtype))


def _numbers(x: Tensor) -> Tensor:
    if isinstance(x, list):
        raise RefusalError("on a sequence")
    return x.places if isinstance(x, Labels) else x


def _in_shape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return replace(x, places=reshaped(x.places, shape)) if isinstance(x, Labels) else reshaped(x, shape)
