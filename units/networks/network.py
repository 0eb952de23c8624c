"""The flat form of any network: plain layers in firing order, and where each takes its inputs from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, Self, TypeAlias, runtime_checkable

from veles_lite.errors import GraphError
from veles_lite.flow.graph import give_names
from veles_lite.flow.links import data_links
from veles_lite.flow.unit import Unit, wiring
from veles_lite.ops.graph import Value
from veles_lite.transforms.tracing import untraced
from veles_lite.units.layers.applying import apply_as_a_unit
from veles_lite.units.layers.backward import Backward
from veles_lite.units.layers.holdings import holdings_of, input_names, output_of, tensors
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.reshaping import Identity
from veles_lite.units.layers.tracer import Traced, current_tracer
from veles_lite.units.layers.twins import twin_of

Source: TypeAlias = Layer | None
"""A layer's output, or with None the network's input."""


@runtime_checkable
class Block(Protocol):
    def lay_out(self, network: Network, source: Source) -> Source:
        """Add its layers to the network, and give the one whose output is its own."""


LayerLike: TypeAlias = "Layer | Block | Sequence[LayerLike]"


class Network:
    def __init__(self) -> None:
        self.sources: dict[Layer, Sequence[Source]] = {}
        self.blocks: dict[str, Unit] = {}
        """The named blocks that have dissolved in it."""

    @property
    def layers(self) -> list[Layer]:
        """The last one's output is the network's."""
        return list(self.sources)

    def add(self, part: LayerLike, source: Source, place: str = "a network's part") -> Source:
        """Add a layer, a block or a list of them after `source`, and give their end."""
        if isinstance(part, list | tuple):
            for index, item in enumerate(part):
                source = self.add(item, source, f"{place}[{index}]")
            return source
        require_part(part, place)
        if isinstance(part, Block):
            return part.lay_out(self, source)
        assert isinstance(part, Layer)
        return self.join(part, [source])

    def join(self, layer: Layer, sources: Sequence[Source]) -> Layer:
        """Add a layer with a source for each of its inputs."""
        if layer in self.sources:
            raise GraphError(
                f"{layer} stands in two places. Each place needs a layer of its own; its twin() shares its weights."
            )
        if len(sources) != len(input_names(layer)):
            raise GraphError(f"{layer} takes {len(input_names(layer))} inputs, not {len(sources)}.")
        # Snapshots name a layer for each input.
        distinct = [self.join(Identity(), [s]) if s in sources[:place] else s for place, s in enumerate(sources)]
        self.sources[layer] = distinct
        return layer

    def wire(self, first: Unit, provider: Unit, attribute: str) -> Layer:
        """Let the layers fire in turn after `first`, on that attribute of the provider, and give the last."""
        for layer in self.layers:
            if wiring(layer).sources:
                raise GraphError(f"{layer} belongs to another workflow. Make a new one, or take its twin().")
        for layer, sources in self.sources.items():
            first = layer.link_from(first)
            for name, source in zip(input_names(layer), sources, strict=True):
                layer.link_attrs(source or provider, (name, "output" if source else attribute))
        return layer

    def backward_units(self) -> Iterator[Backward]:
        """In the order that they must fire. The layers need their names."""
        return (Backward(layer, name=f"{layer.name}_backward") for layer in reversed(self.layers))

    def apply(self, x: Traced, owner: Unit | None = None) -> Any:
        """Trace the layers on this value. The `owner`'s name sets their first weights apart from another network's."""
        tracer, values = current_tracer("calling a network on a traced value"), dict[Source, Traced]({None: x})
        with self._named_meanwhile(owner):
            for layer, sources in self.sources.items():
                y = values[layer] = apply_as_a_unit(layer, *(values[source] for source in sources))
                if isinstance(y, Value):
                    with untraced():
                        tracer.published[output_of(layer)], y.origin = y, layer.path
        return y

    def summary(self) -> str:
        weights = {tensor for layer in self.layers for tensor in tensors(layer) if tensor.allocated}
        count = "1 layer" if len(self.layers) == 1 else f"{len(self.layers)} layers"
        return f"{count} with {sum(tensor.size for tensor in weights):,} parameters" if weights else count

    def leading_to(self, last: Layer) -> Self:
        """Only the layers that this one needs."""
        needed: set[Unit | None] = {last}
        for layer in reversed(self.layers):
            if layer in needed:
                needed |= {*self.sources[layer], *(slot.unit for _, slot in data_links(layer))}
        part = type(self)()
        part.sources = {layer: sources for layer, sources in self.sources.items() if layer in needed}
        return part

    def copy(self) -> Self:
        """The same network of twins, with the same names. They share its weights."""
        copy, twins = type(self)(), dict[Unit, Unit]()
        by_source: dict[Source, Source] = {None: None}
        for layer, sources in self.sources.items():
            twins[layer] = by_source[layer] = copy.join(twin_of(layer, twins), [by_source[s] for s in sources])
        return copy

    @contextmanager
    def _named_meanwhile(self, owner: Unit | None) -> Iterator[None]:
        """First weights follow from names, but those must stay free for a workflow to give."""
        with untraced():
            unnamed = [layer for layer in self.layers if layer.name is None]
            give_names(self.layers)
            adopted = []
            for layer in self.layers:
                if owner and owner.name and layer.workflow is None and holdings_of(layer).part_of is None:
                    holdings_of(layer).part_of = owner, str(layer.name)
                    adopted.append(layer)
        try:
            yield
        finally:
            for layer in adopted:
                holdings_of(layer).part_of = None
            for layer in unnamed:
                layer.name = None


def require_part(part: object, place: str) -> None:
    if isinstance(part, type) and issubclass(part, Unit):
        raise GraphError(f"{place} is the class {part.__name__}. Call it: {part.__name__}().")
    if not isinstance(part, Layer | Block):
        raise GraphError(f"{place} must be a Layer, not {part!r}.")
