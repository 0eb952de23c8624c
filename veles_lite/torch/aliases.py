"""A functional graph of code that writes in place: what each tensor holds now, and which are views of others."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from veles_lite.torch.operators.table import UnsupportedError

aten = torch.ops.aten
memory_of = torch._C._storage_address  # type: ignore[attr-defined]
RESHAPES = {aten.view, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach}
RESHAPES |= {aten.reshape, aten.flatten, aten.unflatten}


@dataclass(frozen=True)
class View:
    """How a tensor follows from the one whose memory it shares."""

    parent: Held
    operator: OpOverload
    args: Sequence[Any]
    """Those after the parent."""
    kwargs: Mapping[str, Any]
    part: int | None = None
    """Its place, if the operator gives several."""


@dataclass(eq=False)
class Held:
    """One tensor of the recorded code."""

    example: torch.Tensor
    node: fx.Node
    view: View | None = None
    is_differentiable: bool = False
    """Of a `root`. See `has_gradient`."""
    writes: int = 0
    """How many its memory had got when `node` was made."""

    @property
    def base(self) -> Held:
        return self if self.view is None else self.view.parent.base

    @property
    def root(self) -> Held:
        """What autograd takes for its base: the nearest that was detached."""
        return self if self.view is None or self.view.operator is aten.detach.default else self.view.parent.root

    @property
    def has_gradient(self) -> bool:
        return self.root.is_differentiable

    @property
    def hides_a_gradient(self) -> bool:
        """Whether it was detached from a tensor that has one."""
        return (view := self.root.view) is not None and (view.parent.has_gradient or view.parent.hides_a_gradient)


class FunctionalGraph:
    def __init__(self) -> None:
        self.graph = fx.Graph()

    def emit(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], example: Any) -> fx.Node:
        node = self.graph.call_function(target, tuple(args), {**kwargs})
        node.meta["val"] = example
        return node

    def part(self, node: fx.Node, place: int) -> fx.Node:
        return self.emit(operator.getitem, (node, place), {}, node.meta["val"][place])

    def read(self, tensor: Held) -> fx.Node:
        """A view is taken anew if its memory was written since."""
        if (view := tensor.view) is not None and tensor.writes != tensor.base.writes:
            if tensor.is_differentiable:
                raise UnsupportedError("a write to a tensor and to its .data")
            example = view.operator(view.parent.example, *view.args, **view.kwargs)
            node = self.emit(view.operator, (self.read(view.parent), *view.args), view.kwargs, example)
            tensor.node, tensor.writes = node if view.part is None else self.part(node, view.part), tensor.base.writes
        return tensor.node

    def write(self, tensor: Held, node: fx.Node) -> None:
        if tensor.view is None:
            tensor.node, tensor.writes = node, tensor.writes + 1
        elif tensor.is_differentiable:  # it has got a gradient since it was detached, and its parent gets none
            self.write(tensor.view.parent, self.emit(aten.detach.default, [node], {}, tensor.example))
            tensor.node, tensor.writes = node, tensor.base.writes
        else:
            self.write(tensor.view.parent, self._put_back(tensor.view, node))

    def _put_back(self, view: View, part: fx.Node) -> fx.Node:
        """The parent, with new values in the view."""
        whole, kind = view.parent.example, view.operator.overloadpacket
        if kind in RESHAPES and view.operator is not aten.view.dtype:
            return self.emit(aten.reshape.default, (part, [*whole.shape]), {}, whole)
        if kind in (aten.t, aten.transpose):
            return self.emit(view.operator, (part, *view.args), {}, whole)
        if kind is aten.permute:
            axes = [axis % whole.ndim for axis in view.args[0]]
            return self.emit(view.operator, (part, [*map(axes.index, range(whole.ndim))]), {}, whole)
        if kind in (aten.select, aten.slice, aten.diagonal):
            scatter = getattr(aten, f"{kind.__name__}_scatter").default
            return self.emit(scatter, (self.read(view.parent), part, *view.args), view.kwargs, whole)
        raise UnsupportedError(f"writing through {kind.__name__}")


@functools.cache
def functional_form(mutating: OpOverload) -> OpOverload | None:
    """The operator that returns what this one writes into its first argument, or into `out`."""

    def signature(overload: OpOverload) -> list[tuple[str, bool]]:
        arguments = overload._schema.arguments
        return [(str(argument.type), argument.kwarg_only) for argument in arguments if not argument.is_out]

    name = mutating.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    if mutating.namespace != "aten" or torch.Tag.inplace_view in mutating.tags:
        return None
    packets = (getattr(aten, own) for own in (f"{name}_functional", name) if hasattr(aten, own))
    overloads = (getattr(packet, own) for packet in packets for own in packet.overloads())
    return next(
        (own for own in overloads if not own._schema.is_mutable and signature(own) == signature(mutating)), None
    )
