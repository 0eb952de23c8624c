"""Reading through an `Assemble`: at which of a kernel's indices each part supplies the value."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from veles_lite.compiler.layouts import Dim, Layout, Path, Placed
from veles_lite.ops.graph import Node, Value
from veles_lite.ops.slicing import Assemble

Region: TypeAlias = Mapping[int, range]
"""The flat indices for which `index % period` lies in the range, for each period: a box."""

SHORTEST_LINE = 5
"""Along shorter lines, most of a vector would be idle."""
_NOWHERE: Region = {1: range(0)}


def inputs_along(node: Node, path: Path) -> list[tuple[Value, Path]]:
    """What a kernel needs to compute the node at this path. Parts that lie outside what it reads are left out."""
    if not isinstance(node.op, Assemble):
        return [(value, path) for value in node.inputs]
    return [(part, longer) for part, longer in _parts(node, path) if all(region_of(longer).values())]


def can_read_through(node: Node, path: Path) -> bool:
    """Whether each part of an `Assemble` fills a box of the kernel's indices, with lines that are worth vectors."""
    regions = [_region_or_none(longer) for _, longer in _parts(node, path)]
    if None in regions:
        return False
    cuts = cuts_of(region for region in regions if region and all(region.values()))
    return not cuts or line_between(cuts) >= SHORTEST_LINE


def region_of(path: Path) -> Region:
    """Where the kernel needs the value at the path's beginning."""
    region = _region_or_none(path)
    assert region is not None
    return region


def is_placed(path: Path) -> bool:
    return any(isinstance(step, Placed) for step, _ in path)


def share_of(region: Region) -> float:
    """How much of the kernel it covers."""
    return math.prod(len(own) / period for period, own in region.items())


def overlap(first: Region, second: Region) -> Region:
    both = dict(first)
    for period, own in second.items():
        other = both.get(period, own)
        both[period] = range(max(own.start, other.start), min(own.stop, other.stop))
    return both


def cuts_of(regions: Iterable[Region]) -> dict[int, list[int]]:
    """For each period, where some region begins or ends, from 0 to the period itself."""
    cuts: dict[int, set[int]] = {}
    for region in regions:
        for period, own in region.items():
            cuts.setdefault(period, {0, period}).update((own.start, own.stop))
    return {period: sorted(cuts[period]) for period in sorted(cuts)}


def line_between(cuts: Mapping[int, list[int]], wanted: int = 0, whole: int = 0) -> int:
    """A length for lines, such that a cut falls either between lines or at the same place in each.

    The operands have one stride along lines that divide `wanted`. It must divide `whole`.
    """
    if not cuts:
        return wanted
    shortest = min(cuts)
    outer = math.gcd(*(cut for period, own in cuts.items() if period != shortest for cut in own))
    uncut = math.gcd(wanted, outer, *cuts[shortest])
    fits = outer % shortest == 0 and whole % shortest == 0
    return shortest if fits and (wanted % shortest == 0 or uncut < SHORTEST_LINE) else uncut


def _parts(node: Node, path: Path) -> list[tuple[Value, Path]]:
    assert isinstance(node.op, Assemble)
    whole = tuple(map(int, node.outputs[0].shape))
    return [
        (part, ((Placed(place, whole), tuple(map(int, part.shape))), *path))
        for part, place in zip(node.inputs, node.op.places, strict=True)
    ]


@functools.lru_cache(4096)
def _region_or_none(path: Path) -> Region | None:
    if not path:
        return {}
    (step, _), region = path[0], _region_or_none(path[1:])
    if region is None or not isinstance(step, Placed):
        return region
    for axis, (taken, size) in enumerate(zip(step.place.ranges, step.shape, strict=True)):
        if len(taken) < size:
            coordinate = Layout(tuple(Dim(own, int(place == axis)) for place, own in enumerate(step.shape)))
            if (bounds := _where_within(coordinate.along(path[1:]), taken)) is None:
                return None
            region = overlap(region, bounds)
    return region


def _where_within(coordinate: Layout, taken: range) -> Region | None:
    """Where a coordinate lies in a range, if that is a box."""
    moving = [place for place, dim in enumerate(coordinate.dims) if dim.stride]
    if coordinate.below or len(moving) > 1 or (abs(taken.step) > 1 and len(taken) > 1):
        return None
    if not moving:
        return {} if coordinate.offset in taken else _NOWHERE
    size, stride = coordinate.dims[moving[0]]
    inner = math.prod(dim.size for dim in coordinate.dims[moving[0] + 1 :])
    near, far = sorted((taken[0] - coordinate.offset, taken[-1] - coordinate.offset), reverse=stride < 0)
    first, end = max(0, -(-near // stride)), min(size, far // stride + 1)
    return {} if (first, end) == (0, size) else {size * inner: range(first * inner, end * inner)}
