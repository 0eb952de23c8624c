"""Learning rates that change over a run."""

import math
from dataclasses import dataclass

from veles_lite.units import settings


@dataclass(frozen=True)
class Schedule:
    """A constant rate. Subclasses override `at`."""

    rate: float

    def __post_init__(self) -> None:
        settings.number("rate", self.rate)

    def at(self, step: int, steps_per_epoch: int, epochs: int) -> float:
        """The rate of a step, counted from 0 over the whole run."""
        return self.rate


@dataclass(frozen=True)
class Cosine(Schedule):
    """Falls from `rate` to `final` along half a cosine, step by step, over the whole run."""

    final: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.number("final", self.final)

    def at(self, step: int, steps_per_epoch: int, epochs: int) -> float:
        progress = min(1.0, step / (steps_per_epoch * epochs))
        return self.final + (self.rate - self.final) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Step(Schedule):
    """Multiplies the rate by `factor` after `every` so many epochs."""

    every: int
    factor: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.whole("every", self.every)
        settings.number("factor", self.factor)

    def at(self, step: int, steps_per_epoch: int, epochs: int) -> float:
        return self.rate * self.factor ** (step // steps_per_epoch // self.every)
