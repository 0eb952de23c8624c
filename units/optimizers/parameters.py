"""Which arrays an optimizer's `parameters` stand for, and how their layers tune them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, cast

from veles_lite.array import Array
from veles_lite.errors import GraphError
from veles_lite.flow.graph import listing
from veles_lite.flow.unit import Unit
from veles_lite.units.layers import holdings
from veles_lite.units.layers.layer import Layer
from veles_lite.units.networks.composite import Composite

Tunings = dict[Array, tuple[float, float]]
"""Each parameter's rate factor and weight decay."""


def listed_layers(parameters: Iterable[object]) -> list[Layer]:
    """The layers among the parameters, and those of the networks among them."""
    layers: list[Layer] = []
    for part in parameters:
        if isinstance(part, Layer | Composite):
            layers += part.layers if isinstance(part, Composite) else [part]
    return layers


def listed_arrays(parameters: Iterable[object]) -> list[Any]:
    """A layer, a network or a `LaterWeights` stands for the weights that it trains by now. Each comes once."""
    found: list[object] = []
    for part in parameters:
        if isinstance(part, holdings.LaterWeights) and isinstance(part.owner, Layer):
            found += holdings.tensors(part.owner, trained=True)
        elif isinstance(part, Layer | Composite):
            found += [tensor for tensor in part.parameters() if not isinstance(tensor, holdings.LaterWeights)]
        elif not isinstance(part, holdings.Untrained):
            found.append(part)
    return [*{id(item): item for item in found}.values()]


def owner_of(array: Array) -> Layer | None:
    owner = getattr(array, "owner", None)
    return owner if isinstance(owner, Layer) else None


def is_frozen(layer: Unit | None) -> bool:
    return layer is not None and holdings.holdings_of(layer).tuning.frozen


def tunings_of(trainers: Mapping[Array, Sequence[Layer]], weight_decay: float) -> Tunings:
    """An array takes the tuning of whichever of the layers that train it is tuned. If none does, its owner counts."""
    by_layer, found = cache(holdings.tunings), Tunings()
    for array, layers in trainers.items():
        owner = owner_of(array)
        tuned = {}
        outermost = [cast(Layer, holdings.outermost(owner))] if owner else []
        for layer in layers or outermost:
            factor, decay = by_layer(layer).get(array, (1.0, None))
            if factor != 1 or decay is not None:
                tuned[layer] = factor, decay
        first, *others = [*tuned.values()] or [(1.0, None)]
        if any(other != first for other in others):
            raise GraphError(f"{listing(tuned)} share weights, but are tuned differently.")
        found[array] = first[0], weight_decay if first[1] is None else first[1]
    return found
