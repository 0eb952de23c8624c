"""Learning rates that change over a run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from veles_lite import settings

History = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Schedule:
    """A constant rate. Subclasses override `at`.

    Examples:
        >>> Schedule(rate=0.1).at(step=50, steps_per_epoch=10, epochs=10)
        0.1
    """

    rate: float

    def __post_init__(self) -> None:
        settings.number("rate", self.rate)

    def at(self, step: int, steps_per_epoch: int, epochs: int) -> float:
        """The rate of a step, counted from 0 over the whole run."""
        return self.rate

    @property
    def needs_history(self) -> bool:
        return False

    def scale(self, history: History) -> float:
        """If it `needs_history`: what the epochs so far multiply the rate by."""
        return 1.0


@dataclass(frozen=True)
class Cosine(Schedule):
    """Falls from `rate` to `final` along half a cosine, step by step, over the whole run.

    Examples:
        >>> round(Cosine(0.1).at(step=50, steps_per_epoch=10, epochs=10), 3)
        0.05
    """

    final: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.number("final", self.final)

    def at(self, step: int, steps_per_epoch: int, epochs: int) -> float:
        return _along_cosine(self.rate, self.final, step / (steps_per_epoch * epochs))


@dataclass(frozen=True)
class Step(Schedule):
    """Multiplies the rate by `factor` after `every` so many epochs.

    Examples:
        >>> round(Step(rate=0.1, every=3).at(step=50, steps_per_epoch=10, epochs=10), 3)
        0.01
    """

    every: int
    factor: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.integer("every", self.every)
        settings.number("factor", self.factor)

    def at(self, step: int, steps_per_epoch: int, epochs: int) -> float:
        return self.rate * self.factor ** (step // steps_per_epoch // self.every)


@dataclass(frozen=True)
class OneCycle(Schedule):
    """Rises from `rate` / 25 to `rate` over the fraction `rise` of the run, and falls to next to nothing, in cosines.

    Examples:
        >>> round(OneCycle(0.1).at(step=0, steps_per_epoch=10, epochs=10), 3)
        0.004
    """

    rise: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.number("rise", self.rise, below=1)

    def at(self, step: int, steps_per_epoch: int, epochs: int) -> float:
        steps, first = steps_per_epoch * epochs, self.rate / 25
        peak = self.rise * steps - 1
        if step < peak:
            return _along_cosine(first, self.rate, step / peak)
        return _along_cosine(self.rate, first / 1e4, (step - peak) / (steps - 1 - peak))


@dataclass(frozen=True)
class OnPlateau(Schedule):
    """Multiplies the rate by `factor` whenever more than `patience` epochs haven't lowered the validation loss.

    It never goes below `floor`.

    Examples:
        >>> optimizer = Adam(OnPlateau(rate=1e-3, factor=0.5, patience=2))
    """

    factor: float = 0.1
    patience: int = 2
    floor: float = 0.0
    """The rate never falls below it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        settings.number("factor", self.factor, below=1)
        settings.integer("patience", self.patience, least=0)
        settings.number("floor", self.floor)

    @property
    def needs_history(self) -> bool:
        return True

    def scale(self, history: History) -> float:
        best, waited, scale = math.inf, 0, 1.0
        for epoch in history:
            waited += 1
            # Smaller gains are noise.
            if epoch["validation_loss"] < best * (1 - 1e-4):
                best, waited = epoch["validation_loss"], 0
            elif waited > self.patience:
                scale, waited = scale * self.factor, 0
        return max(scale, min(1.0, self.floor / self.rate)) if self.rate else scale


@dataclass(frozen=True, init=False)
class Warmup(Schedule):
    """Another schedule, or a constant rate, which over the first `epochs` is faded in along a straight line.

    Examples:
        >>> round(Warmup(schedule=0.1, epochs=2).at(step=9, steps_per_epoch=10, epochs=10), 3)
        0.05
    """

    schedule: Schedule
    epochs: float

    def __init__(self, schedule: Schedule | float, epochs: float = 1.0) -> None:
        inner = schedule if isinstance(schedule, Schedule) else Schedule(schedule)
        vars(self).update(rate=inner.rate, schedule=inner, epochs=settings.number("epochs", epochs))

    @property
    def needs_history(self) -> bool:
        return self.schedule.needs_history

    def at(self, step: int, steps_per_epoch: int, epochs: int) -> float:
        faded_in = (step + 1) / max(step + 1, self.epochs * steps_per_epoch)
        return faded_in * self.schedule.at(step, steps_per_epoch, epochs)

    def scale(self, history: History) -> float:
        return self.schedule.scale(history)


def _along_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(1.0, progress))) / 2
