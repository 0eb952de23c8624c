"""Kohonen's self-organizing map: a grid of prototypes, of which neighbours come to look alike."""

import numpy as np

from veles_lite import ops, settings
from veles_lite.array import Array
from veles_lite.errors import BadFormatError, blame
from veles_lite.flow.ops_unit import OpsUnit
from veles_lite.ops import Value
from veles_lite.ops.elementwise import as_float
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.holdings import uniform
from veles_lite.units.layers.layer import Layer


class KohonenMap(Layer):
    """Each sample's squared distance to each prototype, as (batch, rows, columns).

    `weights` is (rows, columns, features). A `KohonenTrainer` moves them.

    Examples:
        >>> KohonenMap(rows=4, columns=5)(np.ones((2, 3))).shape
        (2, 4, 5)
    """

    MAPPING = ("kohonen_map",)
    STATE = TRAINED = ("weights",)

    weights: Tensor

    def __init__(self, rows: int, columns: int, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.rows, self.columns = settings.integer("rows", rows), settings.integer("columns", columns)

    def forward(self, x: Value) -> Value:
        samples = as_float(x).reshape(x.shape[0], -1)
        weights = self.parameter("weights", (self.rows, self.columns, samples.shape[1]), init=uniform(0.1))
        # Around the prototypes' centre, the three terms lose few digits when they cancel.
        centre = ops.stop_gradient(ops.mean(weights, axis=(0, 1)))
        samples, prototypes = samples - centre, (weights - centre).reshape(-1, samples.shape[1])
        squares = ops.sum(samples**2, axis=1, keepdims=True) + ops.sum(prototypes**2, axis=1)
        return ops.maximum(squares - 2 * (samples @ prototypes.T), 0).reshape(x.shape[0], self.rows, self.columns)


class KohonenTrainer(OpsUnit):
    """Each firing pulls the prototypes around each sample's nearest one toward that sample.

    With a batch of one this is Kohonen's online rule, and with a large one at a rate of 1 his batch rule.

    Args:
        som: The map, from which it links `input`, `distances` and `weights`.
        steps: Over so many firings, the rate and the radius shrink geometrically.
        rate: At the first firing and at the last.
        radius: The same for the deviation of the Gaussian neighbourhood, in cells of the grid.

    `winners` holds each sample's nearest prototype, counted row by row.

    Examples:
        >>> som = KohonenMap(4, 5)
        >>> trainer = KohonenTrainer(som, steps=5000).link_from(som)
    """

    MAPPING = ("kohonen_trainer",)
    STATE = ("step",)
    UNIT_ARGUMENTS = ("som",)

    def __init__(
        self,
        som: KohonenMap | None = None,
        steps: int = 1000,
        rate: tuple[float, float] = (0.5, 0.05),
        radius: tuple[float, float] = (3.0, 0.5),
        *,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.steps = settings.integer("steps", steps)
            self.rate, self.radius = _first_and_last("rate", rate), _first_and_last("radius", radius)
        self.step, self.winners = Array.zeros([1], np.int32), Array()
        if som is not None:
            self.link_attrs(som, "input", ("distances", "output"), "weights")

    def forward(self, input: Value, distances: Value, weights: Value, step: Value) -> dict[str, Value]:
        done = ops.minimum(step / max(1, self.steps - 1), 1)
        rate, radius = (first * ops.exp(done * float(np.log(last / first))) for first, last in (self.rate, self.radius))
        rows, columns, features = weights.shape
        winners, cells = ops.argmin(distances.reshape(len(distances), -1), axis=1), ops.arange(rows * columns)
        down, across = cells // columns - winners[:, None] // columns, cells % columns - winners[:, None] % columns
        pulls = ops.exp(-(down * down + across * across) / (2 * radius**2))
        total, prototypes = ops.sum(pulls, axis=0)[:, None], weights.reshape(-1, features)
        moves = (pulls.T @ input.reshape(len(input), -1) - total * prototypes) / ops.maximum(total, 1)
        return {"weights": (prototypes + rate * moves).reshape(weights.shape), "winners": winners, "step": step + 1}


def _first_and_last(name: str, given: tuple[float, float]) -> tuple[float, ...]:
    if np.shape(given) != (2,):
        raise BadFormatError(f"{name} must be two numbers, the first and the last, not {given!r}.")
    return tuple(settings.number(name, value, least=1e-9) for value in given)
