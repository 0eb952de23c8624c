"""The pass that lets a CPU's kernel make its own operand, a part at a time, so that the whole never exists.

It follows fusion, and joins groups. A depthwise convolution takes in the 1×1 convolution before it, and the sums over
each image after it, as in a mobile net's squeeze-and-excite. All weights must be constants, as they are in prediction.
"""

from __future__ import annotations

from collections import defaultdict

from veles_lite.compiler.fusion import Fusion, Group
from veles_lite.compiler.graph import unshaped
from veles_lite.compiler.patterns import is_depthwise
from veles_lite.compiler.products.geometry import Correlation
from veles_lite.devices.device import Target
from veles_lite.kernels.free_sizes import is_free
from veles_lite.ops.convolution import Conv
from veles_lite.ops.elementwise import Foreign
from veles_lite.ops.graph import FLOAT, Node, Value
from veles_lite.ops.leaves import Constant
from veles_lite.ops.reductions import Reduce

_MOST_RING_PIXELS = 4096
"""The source rows under a target row should stay in the second-level cache."""
_WIDEST_KERNEL, _LONGEST_REACH = 9, 32
_MOST_CHANNELS = 1024
"""A 1×1 convolution adds so many terms in one run."""


def runs_in_bands(node: Node | None, target: Target) -> bool:
    """Whether it is a depthwise convolution for ocl/cpu/depthwise_bands.cl."""
    if target.shapes != "cpu" or node is None or not _is_constant_conv(node):
        return False
    assert isinstance(node.op, Conv)
    y, x = node.op.window.y, node.op.window.x
    if not is_depthwise(node.op.groups, node.inputs[1]) or y.kernel == 1 or min(y.before, x.before) < 0:
        return False
    if any(is_free(size, target.free) for size in (y.source, x.source, y.target, x.target)):
        return False
    is_small = x.kernel <= _WIDEST_KERNEL and max(x.reach, x.stride) <= _LONGEST_REACH
    return is_small and (y.reach + 1) * (x.before + x.source + x.after) <= _MOST_RING_PIXELS


def join_producers(fusion: Fusion, target: Target) -> None:
    makers = {value: group for group in fusion.groups for value in group.results}
    readers: defaultdict[Value, list[Group]] = defaultdict(list)
    for group in fusion.groups:
        for value in group.inputs:
            readers[value].append(group)
    for group in [group for group in fusion.groups if runs_in_bands(group.anchor, target)]:
        assert group.anchor is not None
        source = unshaped(group.anchor.inputs[0])
        maker = makers.get(source)
        if maker and readers[source] == [group] and _expands(maker, group) and _can_feed(maker, group, source, fusion):
            fusion.groups.remove(maker)
            fusion.in_memory.remove(source)
            group.producer = maker
            del group.inputs[source]
            for value, paths in maker.inputs.items():
                group.inputs.setdefault(value, set()).update(paths)
        for reader in [reader for value in group.results for reader in readers[value]]:
            if _sums_the_images(reader, group):
                fusion.groups.remove(reader)
                group.absorb(reader)


def _is_constant_conv(node: Node) -> bool:
    if not isinstance(node.op, Conv) or node.op.transposed or node.scope.on_host:
        return False
    return node.outputs[0].dtype == FLOAT and isinstance(unshaped(node.inputs[1]).node.op, Constant)


def _expands(maker: Group, depthwise: Group) -> bool:
    if maker.anchor is None or maker.pool or not _is_constant_conv(maker.anchor):
        return False
    op, (x, weights) = maker.anchor.op, maker.anchor.inputs
    assert isinstance(op, Conv)
    assert depthwise.anchor is not None
    geometry = Correlation.of(op.window, int(x.shape[0]), weights.shape, op.groups)
    fits = maker.anchor.outputs[0].shape == depthwise.anchor.inputs[0].shape and unshaped(x) in maker.inputs
    return fits and geometry.pointwise and geometry.channels <= _MOST_CHANNELS


def _can_feed(maker: Group, group: Group, operand: Value, fusion: Fusion) -> bool:
    """Whether the operand is all that the maker stores, and the group needs it for nothing else."""
    if maker.space or maker.scope.region != group.scope.region or () in group.inputs[operand]:
        return False
    files = {node.op.source for node in maker.nodes | group.nodes if isinstance(node.op, Foreign)}
    return len(files) < 2 and len(group.inputs[operand]) == 1 and fusion.in_memory & maker.results.keys() == {operand}


def _sums_the_images(reader: Group, group: Group) -> bool:
    """Whether all that the reader does is to sum one of the group's results over the pixels of each sample."""
    assert group.anchor is not None
    (images,), (result, *others) = group.anchor.outputs, reader.results or [None]
    if result is None or others or reader.scope.region != group.scope.region or reader.scope.on_host:
        return False
    samples, channels = int(images.shape[0]), int(images.shape[-1])
    is_sum = isinstance(result.node.op, Reduce) and result.node.op.kind == "sum" and result.dtype == FLOAT
    over_pixels = reader.space == ((samples, images.size // (samples * channels), channels), ())
    return is_sum and over_pixels and all(x in group.results and paths == {()} for x, paths in reader.inputs.items())
