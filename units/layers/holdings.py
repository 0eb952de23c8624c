"""What a layer holds: its weights, its sub-layers, and how they are tuned. It lies outside the layer's attributes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Array, Shape
from veles_lite.errors import GraphError
from veles_lite.flow.unit import Unit, engine_name, wiring
from veles_lite.transforms.guards import Watched
from veles_lite.units.batches.tensor import Tensor

if TYPE_CHECKING:
    from veles_lite.units.layers.layer import Layer

Init: TypeAlias = ArrayLike | Callable[[np.random.Generator, Shape], ArrayLike]


def uniform(bound: float) -> Init:
    return lambda random, shape: random.uniform(-bound, bound, shape)


def normal(deviation: float) -> Init:
    return lambda random, shape: random.normal(0, deviation, shape)


@dataclass
class Tuning(Watched):
    frozen: bool = False
    rate_factor: float = 1.0
    weight_decay: float | None = None


@dataclass
class Holdings:
    tuning: Tuning = field(default_factory=Tuning)
    inputs: list[str] = field(default_factory=lambda: ["input"])
    made: dict[str, Array] = field(default_factory=dict)
    """State beyond STATE, which twins share even before it exists."""
    untrainable: set[str] = field(default_factory=set)
    was_traced: bool = False
    part_of: tuple[Unit, str] | None = None
    """For a sub-layer: what holds it, and under which path."""


class LaterWeights(Tensor):
    """In a list of parameters, it stands for those that its owner will make when it is first traced."""


class Untrained(Array):
    """Among stacked weights, running statistics or the weights of frozen layers. Optimizers leave it as it is."""


def holdings_of(layer: Unit) -> Holdings:
    holdings: Holdings = wiring(layer).work.holdings
    return holdings


def is_a_layer(item: object) -> bool:
    return isinstance(item, Unit) and hasattr(wiring(item).work, "holdings")


def output_of(layer: Unit) -> Tensor:
    output: Tensor = getattr(layer, engine_name(layer, "output"))
    return output


def input_names(layer: Unit) -> list[str]:
    return [engine_name(layer, name) for name in holdings_of(layer).inputs]


def input_arrays(layer: Unit) -> list[Array]:
    return [getattr(layer, name) for name in input_names(layer)]


def held_units(path: str, item: object) -> Iterator[tuple[str, Any]]:
    if isinstance(item, Unit):
        yield path, item
    elif isinstance(item, dict | list | tuple):
        for key, inner in item.items() if isinstance(item, dict) else enumerate(item):
            yield from held_units(f"{path}/{key}", inner)


def children(layer: Layer) -> dict[str, Layer]:
    """The layers in its attributes, lists and dicts, by path. A network stands for its layers."""
    found: dict[str, Layer] = dict(vars(layer).get("_parts_by_path", {}))
    skipped = {"workflow", "_parts_by_path", *layer.UNIT_ARGUMENTS}
    for name, value in () if wiring(layer).work.is_opaque() else vars(layer).items():
        if name in skipped or not isinstance(value, (Unit, dict, list, tuple)):
            continue
        for path, unit in held_units(name, value):
            if is_a_layer(unit):
                found[path] = unit
            elif hasattr(unit, "lay_out"):
                found |= {f"{path}/{place}": part for place, part in enumerate(unit.layers)}
    return found


def sub_layers(layer: Layer) -> dict[str, Layer]:
    """Its children, and theirs. Each learns here what it is a part of."""
    found, seen, waiting = dict[str, "Layer"](), {layer}, [("", layer)]
    for prefix, holder in waiting:
        for path, child in children(holder).items():
            if child not in seen:
                seen.add(child)
                found[prefix + path] = child
                waiting.append((f"{prefix}{path}/", child))
                if holdings_of(child).part_of is None and child.workflow is None:
                    holdings_of(child).part_of = holder, path
    return found


def outermost(unit: Unit) -> Unit:
    while is_a_layer(unit) and (part_of := holdings_of(unit).part_of):
        unit = part_of[0]
    return unit


def own_state(layer: Layer) -> dict[str, Array]:
    arrays = {name: _wrapped(layer, name) for name in (*layer.STATE, *holdings_of(layer).made)}
    return {name: array for name, array in arrays.items() if array is not None}


def whole_state(layer: Layer) -> dict[str, Array]:
    inner = ((path, own_state(part)) for path, part in sub_layers(layer).items())
    return own_state(layer) | {f"{path}/{name}": a for path, own in inner for name, a in own.items() if a.allocated}


def holder_of(layer: Layer, path: str) -> tuple[Layer, str]:
    """The layer and the attribute that a key of `whole_state` stands for."""
    owner, _, name = path.rpartition("/")
    return sub_layers(layer)[owner] if owner else layer, name


def state_array(layer: Layer, name: str, trainable: bool) -> Array:
    """The array of this name, which is made if it is missing."""
    holdings = holdings_of(layer)
    if not trainable:
        holdings.untrainable.add(name)
    if name not in layer.STATE and name not in holdings.made:
        is_free = isinstance(getattr(layer, name, None), Array | np.ndarray | None)
        is_a_name = name.isidentifier() or ({".", ":"} & {*name} and "/" not in name)  # as PyTorch's and ONNX's have
        if name in ("input", "output") or not is_a_name or not is_free:
            raise GraphError(f"a parameter can't be named {name!r}. Choose an attribute name that is free.")
        holdings.made[name] = Tensor(owner=layer) if trainable else Array()
    if (array := _wrapped(layer, name)) is None:
        setattr(layer, name, array := Tensor(owner=layer) if trainable else Array())
    return array


def share_state(layer: Layer, name: str, array: Array) -> None:
    setattr(layer, name, array)
    if name not in layer.STATE:
        holdings_of(layer).made[name] = array


def tensors(layer: Layer, *, trained: bool = False) -> list[Tensor]:
    """Its weights and those of its sub-layers. With `trained`, those of frozen layers are left out."""
    found: dict[Tensor, None] = {}
    for part in (layer, *sub_layers(layer).values()):
        if not (trained and holdings_of(part).tuning.frozen):
            own = (array for name, array in own_state(part).items() if name not in holdings_of(part).untrainable)
            found |= {array: None for array in own if isinstance(array, Tensor) and (array.allocated or part is layer)}
    return [*found]


def running_arrays(layer: Layer) -> list[Array]:
    parts = (part for part in (layer, *sub_layers(layer).values()) if not holdings_of(part).tuning.frozen)
    return [getattr(part, name) for part in parts for name in part.RUNNING]


def tunings(layer: Layer) -> dict[Array, tuple[float, float | None]]:
    """Each weight's rate factor and decay. On the way down to a sub-layer, factors multiply and the last decay wins."""
    reached: dict[str, tuple[float, float | None]] = {"": (1.0, None)}
    found: dict[Array, tuple[float, float | None]] = {}
    for path, part in {"/": layer, **{f"/{path}/": part for path, part in sub_layers(layer).items()}}.items():
        above = path
        while above not in reached:
            above = above[: above.rfind("/", 0, -1) + 1]
        tuning, (outer_factor, outer_decay) = holdings_of(part).tuning, reached[above]
        reached[path] = (
            outer_factor * tuning.rate_factor,
            outer_decay if tuning.weight_decay is None else tuning.weight_decay,
        )
        found |= {array: reached[path] for array in own_state(part).values() if array not in found}
    return found


def _wrapped(layer: Layer, name: str) -> Array | None:
    """Plain values may have been assigned in an array's place."""
    holdings, given = holdings_of(layer), getattr(layer, name, None)
    if given is None and name in holdings.made:
        setattr(layer, name, given := holdings.made[name])
    trainable = name not in holdings.untrainable and (name in holdings.made or name in layer.TRAINED)
    if given is not None and not isinstance(given, Tensor if trainable else Array):
        values = given.peek() if isinstance(given, Array) else given
        setattr(layer, name, given := Tensor(values, owner=layer) if trainable else Array(values))
    return given
