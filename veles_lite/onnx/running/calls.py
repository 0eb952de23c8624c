"""The table of operators, and what each is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from veles_lite import ops
from veles_lite.onnx import shapes
from veles_lite.onnx.file import Graph, Node
from veles_lite.onnx.refusals import require_room
from veles_lite.onnx.running.tensors import Tensor, compact, is_constant
from veles_lite.ops.gathering import as_int32
from veles_lite.ops.graph import Value
from veles_lite.ops.sizes import axis_of


@dataclass
class Learning:
    """What acts as in training while a graph learns from a batch."""

    norms: Collection[Node]
    drops: bool
    moved: dict[str, Value] = field(default_factory=dict)
    """By name, the running statistics after this batch."""


class Walk(Protocol):
    """What operators need from whoever goes through the graph."""

    room: int
    """How many elements a tensor may have."""
    differentiated: bool
    learning: Learning | None
    counts: dict[Value, int]
    """The counters of loops, each with the number that it stays below."""
    has_compiled_bodies: bool
    prefers_unrolling: bool

    def as_traced(self, tensor: Tensor) -> Value: ...

    def known(self, tensor: Tensor, what: str) -> Any: ...

    def require(self, holds: Value, complaint: str) -> None:
        """Each run checks that it holds everywhere."""

    def own_checks(self) -> AbstractContextManager[list[tuple[Value, str]]]:
        """What is required meanwhile goes into this list, and not into the walk's."""

    def subgraph(self, graph: Graph, inputs: Sequence[Tensor], outer: Mapping[str, Tensor]) -> list[Tensor]: ...


@dataclass(frozen=True)
class Call:
    """A node, with its inputs. `call["axis"]` is an attribute, and `call[0]` an input, or None if it is left out."""

    node: Node
    inputs: Sequence[Tensor]
    wanted: Sequence[bool]
    """For each output, whether anything uses it."""
    walk: Walk
    scope: Mapping[str, Tensor]

    @property
    def kind(self) -> str:
        return self.node.kind.rpartition(".")[2]

    def __getitem__(self, key: int | str) -> Any:
        if isinstance(key, str):
            return self.node.attributes.get(key)
        return self.inputs[key] if key < len(self.inputs) else None

    def value(self, place: int, default: Any = None) -> Any:
        """An input as a traced value."""
        return default if self[place] is None else self.walk.as_traced(self[place])

    def known(self, place: int, name: str, default: Any = None) -> Any:
        """An input that decides shapes. Earlier versions of the operator may have had it as an attribute."""
        if self[place] is None:
            return default if self[name] is None else np.asarray(self[name])
        return self.walk.known(self[place], name)

    def ints(self, place: int, name: str, default: Any = None) -> Any:
        given = self.known(place, name)
        if given is None:
            return default
        require_room(given.shape, 2**16)
        return [*map(int, given.ravel())]

    def axis(self, name: str = "axis", default: int = 0) -> int:
        """Of the first input, counted from 0."""
        return axis_of(default if self[name] is None else self[name], self[0].ndim)

    def wants(self, place: int) -> bool:
        return any(self.wanted[place : place + 1])

    def fits(self, shape: Sequence[int]) -> None:
        require_room(shape, self.walk.room)

    def indices(self, given: Tensor, size: int) -> Tensor:
        """Into an axis of this size, checked, and counted from 0."""
        if is_constant(given):
            return np.broadcast_to(shapes.from_zero(compact(given), size), given.shape)
        if self.walk.counts.get(given, size + 1) <= size:
            return given
        given = as_int32(given) if given.dtype.kind != "f" else given.astype(ops.int32)
        self.require((given >= -size) & (given < size), shapes.out_of_range(size))
        return ops.where(given < 0, given + size, given)

    def require(self, holds: Value, complaint: str) -> None:
        self.walk.require(holds, f"in its {self.node}, {complaint}.")


Compute = Callable[[Call], Any]
"""It gives its output, or a tuple of them."""


@dataclass(frozen=True)
class Operator:
    compute: Compute
    only: Mapping[str, Sequence[object]]
    """The attributes of which it takes only some values."""


OPERATORS: dict[str, Operator] = {}


def computes(kinds: str, domain: str = "", **only: Sequence[object]) -> Callable[[Compute], Compute]:
    """If all inputs are known, a result that is traced is computed at once."""

    def register(compute: Compute) -> Compute:
        OPERATORS.update({f"{domain}.{kind}".lstrip("."): Operator(compute, only) for kind in kinds.split()})
        return compute

    return register
