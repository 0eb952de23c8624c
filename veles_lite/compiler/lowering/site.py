"""What a lowering is given, and the table of lowerings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from veles_lite.array import Array
from veles_lite.compiler.expressions import Expression
from veles_lite.compiler.fusion import Group
from veles_lite.compiler.memory import BufferAssignment
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch
from veles_lite.ops.graph import Node, Operation


class Opaque(Operation):
    """An operation that brings its own launches."""

    PURE, KEEPS_STATE = False, True

    def launches(self, target: Target, inputs: Sequence[Array], outputs: Sequence[Array | None]) -> Iterable[Launch]:
        """An output that nothing reads is None."""
        raise NotImplementedError


@dataclass(frozen=True)
class Site:
    group: Group
    placement: BufferAssignment
    target: Target
    fused: bool
    pairs: bool
    """Whether the operands of products are bfloat16, and the target multiplies pairs of those."""
    float_target: Target | None = None
    """For generated kernels, where `target` is that of a tuned kernel in another type."""

    @property
    def node(self) -> Node:
        assert self.group.anchor is not None
        return self.group.anchor

    @property
    def inputs(self) -> list[Array]:
        """An array may have another shape than its value, with the same size."""
        return [*map(self.placement.array, self.node.inputs)]

    @property
    def outputs(self) -> list[Array]:
        return [*map(self.placement.array, self.node.outputs)]

    def expression(self, length: int) -> Expression:
        return Expression(self.target, self.group.inputs, self.placement.array, length)


Lowering = Callable[[Site, Any], Iterable[Launch]]
LOWERINGS: dict[type[Operation], Lowering] = {}


def lowers(*kinds: type[Operation]) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(kinds, lowering))
        return lowering

    return register
