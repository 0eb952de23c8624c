"""Which pixels of an image each entry of a graph's results is made of, and how. Each axis is followed by itself.

An entry's footprint along an axis is an anchor, which is the first pixel that it reads, and a hash of all that was
done to the pixels from there on: each window's taps, where padding took their place, and all weights. So an entry of a
tile's graph equals one of the whole image's graph if their hashes are equal along each axis, and their anchors are
the same pixel. That holds for any stride, rounding or padding, with no formula for the receptive field.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from veles_lite.array import Shape, Values
from veles_lite.errors import VelesError
from veles_lite.ops.convolution import Conv
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.gathering import Gather
from veles_lite.ops.graph import Node, Value
from veles_lite.ops.leaves import Constant, Load
from veles_lite.ops.pooling import Average, Pick, SelectPool
from veles_lite.ops.resampling import Resample
from veles_lite.ops.slicing import Assemble, Slice
from veles_lite.ops.views import Broadcast, Named, Reshape, Transpose
from veles_lite.ops.window import Axis
from veles_lite.transforms.free_batch import plain_data
from veles_lite.transforms.independence import moved_axis

NO_ANCHOR = 2**62
"""That of an entry which is made of padding alone."""


class GlobalStepError(VelesError):
    """A node may read pixels at any distance, or treat each place in its own way."""

    def __init__(self, node: Node) -> None:
        owner = node.scope.owner
        super().__init__(f"{owner or 'it'} has a step ({type(node.op).__name__}) that takes in the whole image")


@dataclass(frozen=True)
class Footprint:
    """Of one value, along one axis of the image. Place i of the value's `axis` has entry i // step % len(hashes)."""

    axis: int
    anchors: Values
    hashes: Values
    step: int = 1
    scale: Fraction = Fraction(1)
    """Pixels from one entry to the next."""
    period: int = 1
    """A shift by so many pixels should be one by whole entries in all values up to this one."""

    @property
    def layout(self) -> tuple[int, int, int]:
        return self.axis, self.step, len(self.hashes)

    def through(self, taps: Values, weights: Values | None = None, stride: Fraction | int = 1) -> Footprint:
        """For new entries that each read some of these. `taps` is (new entries, taps), and -1 is padding."""
        anchors, hashes = np.append(self.anchors, NO_ANCHOR)[taps], np.append(self.hashes, np.uint64(0))[taps]
        if weights is not None:
            hashes = hashes + _scrambled(np.asarray(weights, np.float32).view(np.uint32))
        scale = self.scale * stride
        return replace(_made_of(self, anchors, hashes), scale=scale, period=math.lcm(self.period, scale.numerator))


Footprints = list[Footprint]
"""One for each axis of the image."""


@dataclass(frozen=True)
class _Offsets:
    """What a pool's offsets point into."""

    shape: Shape
    source: Footprints
    windows: dict[int, Axis]
    """By the number of each image axis that was pooled."""


def footprints(image: Value, axes: Sequence[int], outputs: Sequence[Value]) -> list[Footprints]:
    """Of each output, along these axes of the image. Raises a GlobalStepError if one can't be followed."""
    walk = _Walk(image, axes)
    for node in _needed(image, outputs):
        walk.follow(node)
    for y in outputs:
        found = walk.found.get(y)
        if found is None or y in walk.offsets or not all(_fills_its_axis(own, y) for own in found):
            raise GlobalStepError(y.node)
    return [walk.found[y] for y in outputs]


class _Walk:
    def __init__(self, image: Value, axes: Sequence[int]) -> None:
        sizes = {axis: image.padded_shape[axis] for axis in axes}
        self.found = {
            image: [Footprint(axis, np.arange(size), np.ones(size, np.uint64)) for axis, size in sizes.items()]
        }
        self.offsets: dict[Value, _Offsets] = {}
        self._constants: dict[Value, int] = {}
        """A hash of each value that the image doesn't reach."""

    def follow(self, node: Node) -> None:
        op, operands, y = node.op, _operands(node), node.outputs[0]
        if all(x in self._constants for x in operands):
            # What only spreads over the image is the same for each pixel, whatever their number.
            spreads = isinstance(op, Broadcast | Elementwise | Named | Transpose)
            sizes = () if spreads else (op if isinstance(op, Slice | Assemble) else None, y.padded_shape)
            digest = hash(
                (_settings(node), sizes, *((self._constants[x], spreads or x.padded_shape) for x in operands))
            )
            self._constants |= {output: hash((digest, place)) for place, output in enumerate(node.outputs)}
            return
        if not all(x in self.found or x in self._constants for x in operands):
            raise GlobalStepError(node)
        if any(x in self.offsets for x in operands):
            self.found[y] = self._with_offsets(node)
        elif isinstance(op, Named | Reshape):
            self.found[y] = _reshaped(node, self.found[operands[0]], operands[0].padded_shape)
        elif isinstance(op, Assemble):
            self.found[y] = self._assembled(node, op)
        elif isinstance(op, Conv | SelectPool | Average | Resample | Slice) or self._picks_pixels(node):
            self.found[y] = self._moved_along(node)
        else:
            found = self._for_each_pixel(node)
            self.found |= {output: found for output in node.outputs if output.padded_shape == y.padded_shape}
        if isinstance(op, SelectPool):
            source, windows = self.found[operands[0]], _windows(node)
            pooled = {number: windows[own.axis] for number, own in enumerate(source) if own.axis in windows}
            self.found[node.outputs[1]] = self.found[y]
            self.offsets[node.outputs[1]] = _Offsets(operands[0].padded_shape, source, pooled)

    def _picks_pixels(self, node: Node) -> bool:
        """As padding by reflection does."""
        if not isinstance(node.op, Gather) or node.op.along:
            return False
        return node.inputs[1] in self._constants and node.inputs[1].ndim == 1

    def _for_each_pixel(self, node: Node) -> Footprints:
        """For an operation that works along other axes, or along none."""
        moved = []
        for number, x in enumerate(node.inputs):
            if x not in self.found:
                continue
            axes = [moved_axis(node, number, own.axis) for own in self.found[x]]
            sizes = [None if axis is None else node.outputs[0].padded_shape[axis] for axis in axes]
            if sizes != [x.padded_shape[own.axis] for own in self.found[x]]:
                raise GlobalStepError(node)
            moved.append([replace(own, axis=axis or 0) for own, axis in zip(self.found[x], axes, strict=True)])
        taken = {own.axis for own in moved[0]}
        for number, x in enumerate(node.inputs):
            if x in self._constants:
                _require_uniform(node, x, [axis for axis in range(x.ndim) if moved_axis(node, number, axis) in taken])
        if isinstance(node.op, Transpose):
            return moved[0]
        return [_salted(_joined(node, alike), self._salt(node)) for alike in zip(*moved, strict=True)]

    def _moved_along(self, node: Node) -> Footprints:
        """For an operation whose entries each read a few places of its first input."""
        x, *others = node.inputs
        if x.ndim != node.outputs[0].ndim or not all(other in self._constants for other in others):
            raise GlobalStepError(node)
        found, tables = self.found[x], _tables(node)
        taken = {own.axis for own in found}
        if isinstance(node.op, Conv) and x.ndim - 1 in taken:
            raise GlobalStepError(node)
        moved = []
        for own in found:
            if own.axis in tables and not _fills_its_axis(own, x):
                raise GlobalStepError(node)
            moved.append(own.through(*tables[own.axis]) if own.axis in tables else own)
        elsewhere = [(axis, table[0].tobytes()) for axis, table in tables.items() if axis not in taken]
        salt = _settings(node) if isinstance(node.op, Gather) else self._salt(node)
        return [_salted(own, (salt, *elsewhere)) for own in moved]

    def _assembled(self, node: Node, op: Assemble) -> Footprints:
        first = next(self.found[x] for x in node.inputs if x in self.found)
        taken, assembled = {own.axis for own in first}, []
        for x in node.inputs:
            if x in self._constants:
                _require_uniform(node, x, [*taken])
        for number, model in enumerate(first):
            size, parts = op.shape[model.axis], []
            for x, place in zip(node.inputs, op.places, strict=True):
                cells = place.ranges[model.axis]
                if x in self.found:
                    own = self.found[x][number]
                else:
                    count = len(model.hashes) if cells == range(size) else len(cells)
                    own = replace(model, anchors=np.full(count, NO_ANCHOR), hashes=np.ones(count, np.uint64))
                if cells != range(size):
                    if not _fills_its_axis(own, x):
                        raise GlobalStepError(node)
                    taps = np.full((size, 1), -1)
                    taps[cells, 0] = range(len(cells))
                    own = own.through(taps, stride=Fraction(1, abs(cells.step)))
                parts.append(own)
            assembled.append(_joined(node, parts))
        elsewhere = [cells for place in op.places for axis, cells in enumerate(place.ranges) if axis not in taken]
        return [_salted(own, (self._salt(node), *elsewhere)) for own in assembled]

    def _with_offsets(self, node: Node) -> Footprints:
        """An offset counts from the corner of its image, so only what undoes its pool may read one."""
        op, operands, y = node.op, _operands(node), node.outputs[0]
        if (offsets := self.offsets.get(operands[-1])) is None or operands[0] not in self.found:
            raise GlobalStepError(node)
        if _is_depooling(node) and y.padded_size == math.prod(offsets.shape) and operands[0] not in self.offsets:
            depooled = []
            for number, source in enumerate(offsets.source):
                own = _joined(node, [self.found[x][number] for x in operands])
                if window := offsets.windows.get(number):
                    own = own.through(_taps_back(window), stride=Fraction(1, window.stride))
                depooled.append(_salted(replace(own, axis=source.axis, step=source.step), "depool"))
            return _reshaped(node, depooled, offsets.shape)
        if isinstance(op, Named | Reshape) and not _is_depooling(node):
            self.offsets[y] = offsets
            return _reshaped(node, self.found[operands[0]], operands[0].padded_shape)
        if isinstance(op, Pick) and (inner := self.offsets.get(operands[0])):  # a volume is pooled in two steps
            self.offsets[y] = replace(inner, windows=inner.windows | offsets.windows)
            return self.found[operands[1]]
        raise GlobalStepError(node)

    def _salt(self, node: Node) -> Hashable:
        return _settings(node), *(self._constants.get(x) for x in node.inputs)


def _needed(image: Value, outputs: Sequence[Value]) -> list[Node]:
    nodes, waiting = {image.node}, [y.node for y in outputs]
    while waiting:
        if (node := waiting.pop()) not in nodes:
            nodes.add(node)
            waiting += (x.node for x in _operands(node))
    return sorted(nodes - {image.node}, key=lambda node: node.serial)


def _is_depooling(node: Node) -> bool:
    return isinstance(node.op, Named) and node.op.name == "depool"


def _operands(node: Node) -> Sequence[Value]:
    return node.operands if _is_depooling(node) else node.inputs


def _settings(node: Node) -> Hashable:
    """All but those that go by the image's size."""
    match op := node.op:
        case Load():
            return id(op.array)
        case Constant():
            return op.values.shape, op.values.tobytes()
        case Named() | Gather():
            return type(op).__name__
        case Resample():
            return type(op), repr(op.fill)
    settings = plain_data(op)
    sized = ("window", "shape", "places", "ranges")
    kept = {name: own for name, own in settings.items() if name not in sized} if isinstance(settings, dict) else op
    return type(op), repr(kept), node.outputs[0].dtype


def _require_uniform(node: Node, x: Value, axes: Sequence[int]) -> None:
    """x is the same for any image. It must also be the same all along these axes."""
    if not all(_is_uniform(x, axis) for axis in axes):
        raise GlobalStepError(node)


def _is_uniform(x: Value, axis: int) -> bool:
    if axis < 0 or x.padded_shape[axis] == 1:
        return True
    match x.node.op:
        case Transpose(axes):
            return _is_uniform(x.node.inputs[0], axes[axis])
        case Broadcast() | Named() | Elementwise():
            return all(_is_uniform(own, axis - x.ndim + own.ndim) for own in x.node.inputs)
    return False


def _fills_its_axis(own: Footprint, x: Value) -> bool:
    return len(own.hashes) == x.padded_shape[own.axis]


def _windows(node: Node) -> dict[int, Axis]:
    """By the axis of its input, where the window does anything."""
    window, rank = node.op.window, node.inputs[0].ndim  # type: ignore[attr-defined]
    both = {1: window.y, 2: window.x} if rank == 4 else {1: window.x}
    return {
        axis: own
        for axis, own in both.items()
        if (own.kernel, own.stride, own.before, own.source) != (1, 1, 0, own.target)
    }


def _tables(node: Node) -> dict[int, tuple[Values, Values | None, Fraction]]:
    """For each axis along which the node moves entries, the arguments of `Footprint.through`."""
    op, shape = node.op, node.inputs[0].padded_shape
    if isinstance(op, Slice):
        cut = {axis: cells for axis, cells in enumerate(op.ranges) if cells != range(shape[axis])}
        return {axis: (np.array(cells)[:, None], None, Fraction(abs(cells.step))) for axis, cells in cut.items()}
    if isinstance(op, Gather):
        places = np.asarray(node.inputs[1])
        places = np.where((places >= -shape[op.axis]) & (places < shape[op.axis]), places % shape[op.axis], -1)
        low, high = len(places) // 4, 3 * len(places) // 4  # away from the borders
        return {op.axis: (places[:, None], None, _stride(abs(int(places[high] - places[low])), high - low))}
    if isinstance(op, Resample):
        both = {1: op.rows, 2: op.columns} if len(shape) == 4 else {1: op.columns}
        return {axis: (taps.cells, taps.weights, _stride(taps.sources, len(taps.cells))) for axis, taps in both.items()}
    tables: dict[int, tuple[Values, Values | None, Fraction]] = {}
    for axis, window in _windows(node).items():
        if isinstance(op, Average) and op.transposed:
            raise GlobalStepError(node)
        if isinstance(op, Conv) and op.transposed:
            tables[axis] = _taps_back(window), None, Fraction(1, window.stride)
        else:
            counts = window.taps_inside(padding_counts=op.count_padding)[:, None] if isinstance(op, Average) else None
            taps = window.taps
            tables[axis] = np.where((taps >= 0) & (taps < window.source), taps, -1), counts, Fraction(window.stride)
    return tables


def _taps_back(window: Axis) -> Values:
    """For each cell of a window's source and each tap, the target that reads it so."""
    reached = np.subtract.outer(np.arange(window.source) + window.before, np.arange(window.kernel) * window.dilation)
    targets, rest = np.divmod(reached, window.stride)
    return np.where((rest == 0) & (targets >= 0) & (targets < window.target), targets, -1)


def _stride(old: int, new: int) -> Fraction:
    """The simple ratio of so many old cells to so many new ones. It only suggests where tiles may start."""
    ratio = Fraction(max(1, old), max(1, new))
    return ratio.limit_denominator(2) if ratio >= 1 else 1 / (1 / ratio).limit_denominator(2)


def _reshaped(node: Node, found: Footprints, old: Shape) -> Footprints:
    new = node.outputs[0].padded_shape
    if old == new:
        return found
    moved = [_in_new_shape(node, own, own.step * math.prod(old[own.axis + 1 :]), new) for own in found]
    axes = [own.axis for own in moved]
    # Where other entries have come between its own, as in a pixel shuffle, each gets a footprint.
    for number, own in enumerate(moved):
        if own.step > 1 and axes.count(own.axis) == 1 and own.step * len(own.hashes) == new[own.axis]:
            cells, phases = np.divmod(np.arange(new[own.axis])[:, None], own.step)
            moved[number] = replace(own.through(cells, phases, Fraction(1, own.step)), step=1)
    return moved


def _in_new_shape(node: Node, own: Footprint, stride: int, shape: Shape) -> Footprint:
    """`stride` is the distance between its entries in memory."""
    span = stride * len(own.hashes)
    for axis in sorted(range(len(shape)), key=lambda axis: shape[axis] == 1):
        inner = math.prod(shape[axis + 1 :])
        if (inner * shape[axis]) % span:
            continue
        if stride % inner == 0:
            return replace(own, axis=axis, step=stride // inner)
        if inner % stride == 0 and span % inner == 0 and span > inner:  # neighbours go to a later axis
            group = inner // stride
            return replace(own.through(np.arange(len(own.hashes)).reshape(-1, group), stride=group), axis=axis, step=1)
    raise GlobalStepError(node)


def _joined(node: Node, parts: Sequence[Footprint]) -> Footprint:
    """For entries that each read the same place of all parts."""
    if len({own.layout for own in parts}) > 1:
        raise GlobalStepError(node)
    anchors, hashes = np.stack([own.anchors for own in parts], 1), np.stack([own.hashes for own in parts], 1)
    return replace(_made_of(parts[0], anchors, hashes), period=math.lcm(*(own.period for own in parts)))


def _made_of(model: Footprint, anchors: Values, hashes: Values) -> Footprint:
    """Both tables are (entries, what each reads)."""
    first = anchors.min(axis=1)
    distances = np.where(anchors == NO_ANCHOR, -1, anchors - first[:, None])
    order = np.arange(anchors.shape[1]) << 40
    return replace(model, anchors=first, hashes=_scrambled(hashes + _scrambled(distances + order)).sum(axis=1))


def _salted(own: Footprint, salt: Hashable) -> Footprint:
    return replace(own, hashes=_scrambled(own.hashes + np.uint64(hash(salt) % 2**64)))


def _scrambled(numbers: Values) -> Values:
    """SplitMix64."""
    bits = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    scrambled: Values = bits ^ bits >> np.uint64(31)
    return scrambled
