"""One graph for batches of any size, made by comparing traces node by node."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from veles_lite.array import Values
from veles_lite.errors import VelesError
from veles_lite.ops.control.nesting import Control
from veles_lite.ops.control.scanning import Scan
from veles_lite.ops.graph import Node, Value
from veles_lite.ops.leaves import Constant, Load
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.slicing import Assemble
from veles_lite.ops.steps import Lengths
from veles_lite.ops.subgraph import Parameter
from veles_lite.ops.symbolic import extent
from veles_lite.ops.views import Named, View
from veles_lite.transforms.batch_size import (
    FIRST_SIZE,
    LARGE_SIZES,
    SECOND_SIZE,
    BatchSizeError,
    Linear,
    fitted,
    holds_at,
    lines_in,
    traced_at,
    traced_large,
)

Ends = tuple[Sequence[Value], Sequence[Value]]
"""The inputs and the outputs of a trace."""
TraceAt = Callable[[int], Ends]
Operands = Callable[[Node], Sequence[Value]]
FreeShape = tuple[int | Linear, ...]

# Constants that grow with the batch take real memory while a large batch is traced.
_MOST_CONSTANT_VALUES = 2**24


class FreeGraph:
    """The trace of `FIRST_SIZE` samples, with its sizes and numbers as lines in the batch size.

    Any two numbers lie on a line, so it is a guess until `confirm_large` and `confirm_single` have passed. With
    `operands`, a composed operation can stand for its parts. The bodies of loops and branches are among its `nodes`.
    """

    def __init__(self, trace_at: TraceAt, operands: Operands = lambda node: node.inputs) -> None:
        self._trace_at, self.operands = trace_at, operands
        self.inputs, self.outputs = ends = traced_at(FIRST_SIZE, trace_at)
        first, second = self._listed(ends), self._listed(traced_at(SECOND_SIZE, trace_at))
        self.nodes = [entry.node for entry in first.entries]
        self.shapes: dict[Value, FreeShape] = {}
        self.settings: dict[Node, dict[str, Any]] = {}
        """The fields of each node's operation, or the settings of a composed one. Ranges are slices here."""
        self._first = first
        for ours, theirs in _side_by_side(first, second):
            try:
                shapes = fitted(_shapes(ours.node), _shapes(theirs.node))
                self.shapes.update(zip(ours.node.outputs, shapes, strict=True))
                self.settings[ours.node] = fitted(self._settings(ours, ours), self._settings(ours, theirs))
            except BatchSizeError:
                raise dependence_error(ours.node) from None

    def free_axes(self, value: Value) -> list[int]:
        return [axis for axis, size in enumerate(self.shapes[value]) if isinstance(size, Linear)]

    def has_free_settings(self, node: Node) -> bool:
        return any(lines_in(self.settings[node]))

    def confirm_large(self) -> None:
        constants = (node.outputs[0] for node in self.nodes if isinstance(node.op, Constant))
        per_sample = sum(value.padded_size for value in constants if self.free_axes(value)) / FIRST_SIZE
        sizes = [size for size in LARGE_SIZES if size * per_sample <= _MOST_CONSTANT_VALUES]
        self._confirm(*traced_large(self._trace_at, sizes or LARGE_SIZES[-1:]))

    def holds_for(self, size: int) -> bool:
        """Whether the trace of so many samples is this graph."""
        try:
            ends = traced_at(size, self._trace_at)
            if size == 1:
                self.confirm_single(ends)
            else:
                self._confirm(size, ends)
        except VelesError:
            return False
        return True

    def _confirm(self, size: int, ends: Ends) -> None:
        for ours, theirs in _side_by_side(self._first, self._listed(ends)):
            shapes = [self.shapes[value] for value in ours.node.outputs]
            if not holds_at(size, shapes, _shapes(theirs.node)) or not self._settings_hold(size, ours, theirs):
                raise dependence_error(ours.node)

    def confirm_single(self, ends: Ends) -> None:
        """`ends` are those of one sample. Its trace lacks moves and sums along the batch, so only the rest counts."""
        computing = [
            [entry for entry in listing.entries if not _only_moves_or_sums(entry.node)]
            for listing in (self._first, self._listed(ends))
        ]
        longer = max(computing, key=len)
        for place, (ours, theirs) in enumerate(zip_longest(*computing)):
            if ours is None or theirs is None or _kind(ours.node) != _kind(theirs.node):
                raise dependence_error(longer[place].node)
            same_size = self._size_for_one(ours.node.outputs[0]) == theirs.node.outputs[0].padded_size
            if not same_size or not self._settings_hold(1, ours, theirs):
                raise dependence_error(ours.node)
        for y, single in zip(self.outputs, ends[1], strict=True):
            if self._size_for_one(y) != single.padded_size:
                raise dependence_error(y.node)

    def _size_for_one(self, value: Value) -> int:
        return math.prod(size.at(1) if isinstance(size, Linear) else extent(size) for size in self.shapes[value])

    def _settings_hold(self, size: int, ours: _Entry, theirs: _Entry) -> bool:
        return holds_at(size, self.settings[ours.node], self._settings(ours, theirs))

    def _settings(self, ours: _Entry, entry: _Entry) -> dict[str, Any]:
        """Those of `entry`, which stands where `ours` does in the first trace."""
        op = entry.node.op
        if isinstance(op, Scan):
            return {"length": op.length, "reverse": op.reverse, "carries": op.carries, "sequences": op.sequences}
        if entry.input_number is not None or not op.PURE:
            return {}
        if isinstance(op, Load):
            # Each trace has its own lengths, and may have its own placeholders.
            return {"array": op.array if op.array.allocated and not isinstance(op.array, Lengths) else None}
        if isinstance(op, Constant):
            if axes := self.free_axes(ours.node.outputs[0]):
                return {"values": _repeated_row(entry.node, op.values, axes)}
            return {"values": op.source}
        settings: dict[str, Any] = plain_data(op.settings if isinstance(op, Named) else op)
        return {name: setting for name, setting in settings.items() if name != "shape"}

    def _listed(self, ends: Ends) -> _Listing:
        inputs, outputs = ends
        numbers = {x.node: number for number, x in enumerate(inputs)}
        operands: dict[Node, Sequence[Value]] = dict.fromkeys(numbers, ())
        waiting = [y.node for y in outputs]
        while waiting:
            if (node := waiting.pop()) not in operands:
                operands[node] = [*self.operands(node), *_ends_of_its_bodies(node)]
                waiting += (value.node for value in operands[node])
        nodes = sorted(operands, key=lambda node: node.serial)
        places = {value: place for place, value in enumerate(value for node in nodes for value in node.outputs)}
        entries = [_Entry(node, numbers.get(node), [places[value] for value in operands[node]]) for node in nodes]
        return _Listing(entries, [places[y] for y in outputs])


def dependence_error(node: Node) -> BatchSizeError:
    return BatchSizeError(
        f"what {node.scope.owner or 'the loss'} computes depends on the size of the batch, or differs from call to call"
    )


class _Entry(NamedTuple):
    node: Node
    input_number: int | None
    operands: list[int]


class _Listing(NamedTuple):
    """A trace's nodes in order. Values are numbered as they come."""

    entries: list[_Entry]
    outputs: list[int]


def _side_by_side(first: _Listing, second: _Listing) -> list[tuple[_Entry, _Entry]]:
    """Raises unless both are the same operations, wired in the same way."""
    longer = max(first.entries, second.entries, key=len)
    for place, (ours, theirs) in enumerate(zip_longest(first.entries, second.entries)):
        if ours is None or theirs is None or _kind(ours.node) != _kind(theirs.node) or ours[1:] != theirs[1:]:
            raise dependence_error(longer[place].node)
    if first.outputs != second.outputs:
        raise dependence_error(longer[-1].node)
    return [*zip(first.entries, second.entries, strict=True)]


def _ends_of_its_bodies(node: Node) -> list[Value]:
    bodies = node.op.subgraphs if isinstance(node.op, Control) else ()
    return [value for body in bodies for value in (*body.inputs, *body.results)]


def _kind(node: Node) -> object:
    return node.op.name if isinstance(node.op, Named) else type(node.op), [value.dtype for value in node.outputs]


def _shapes(node: Node) -> list[tuple[int, ...]]:
    return [value.shape for value in node.outputs]


def _only_moves_or_sums(node: Node) -> bool:
    if isinstance(node.op, Named):
        return node.op.name in ("concat", "slice")
    return isinstance(node.op, View | Assemble | Reduce | Parameter)


def _repeated_row(node: Node, values: Values, axes: Sequence[int]) -> Values:
    """A constant may grow with the batch if it only repeats itself, as np.zeros((len(x), 5)) does."""
    row = values[tuple(slice(1 if axis in axes else None) for axis in range(values.ndim))]
    if not (values == row).all():
        raise dependence_error(node)
    return row


def plain_data(item: Any) -> Any:
    """With dataclasses as dicts, and ranges as slices, which can hold a `Linear`."""
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        names = [field.name for field in dataclasses.fields(item) if field.compare]
        return {name: plain_data(getattr(item, name)) for name in names}
    if isinstance(item, Mapping):
        return {key: plain_data(part) for key, part in item.items()}
    if isinstance(item, list | tuple):
        return [*map(plain_data, item)]
    return slice(item.start, item.stop, item.step) if isinstance(item, range) else item
