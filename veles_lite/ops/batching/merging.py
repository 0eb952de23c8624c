"""The members one after another along an axis of theirs, as more samples or more channels.

What follows a convolution stays in that form. The compiler then sees one plain net, and fuses it as it does any other.
"""

from __future__ import annotations

from collections.abc import Iterable

from veles_lite.array import Shape
from veles_lite.ops.batching.axes import moved
from veles_lite.ops.graph import Value
from veles_lite.ops.sizes import Samples, is_one
from veles_lite.ops.steps import Steps
from veles_lite.ops.symbolic import extent
from veles_lite.ops.views import Broadcast, Named, named, stretched, with_shape

_UNMERGED = "unmerged"


def merged_shape(member: Shape, count: int, axis: int) -> Shape:
    size = member[axis]
    total = size.resized(count * size, size.step) if isinstance(size, Samples) else count * extent(size)
    return *member[:axis], total, *member[axis + 1 :]


def merged(x: Value, axis: int = 0) -> Value:
    """From a mapped value. The axis counts in a member's shape."""
    if merged_axis([x]) == axis:
        return x.node.operands[0]
    count, shape, small = x.shape[0], merged_shape(x.shape[1:], x.shape[0], axis), x
    while isinstance(small.node.op, Broadcast):
        (small,) = small.node.inputs
    if small is x:
        return with_shape(moved(x, 0, axis), shape)
    members, *sizes = (1,) * (x.ndim - small.ndim) + small.shape
    if is_one(members) and is_one(sizes[axis]):
        return stretched(with_shape(small, (*sizes,)), shape)
    sizes[axis] = x.shape[1 + axis]
    lines = moved(stretched(small, (count, *sizes)), 0, axis)
    return stretched(with_shape(lines, merged_shape((*sizes,), count, axis)), shape)


def unmerged(whole: Value, member: Shape, axis: int) -> Value:
    """The reverse of `merged`, which can then take the whole as it is."""
    count = whole.padded_shape[axis] // extent(member[axis])
    x = moved(with_shape(whole, (*member[:axis], count, *member[axis:])), axis, 0)
    return x if isinstance(member[axis], Steps) else named(x, _UNMERGED, whole, axis=axis)


def merged_axis(values: Iterable[Value]) -> int | None:
    """The axis of the first of these mapped values that is at hand in a merged form."""
    for x in values:
        if isinstance(op := x.node.op, Named) and op.name == _UNMERGED:
            axis: int = op.settings["axis"]
            return axis
    return None
