"""What a search may vary, and what it finds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from veles_lite.errors import BadFormatError
from veles_lite.units.training.history import Epoch


@dataclass(frozen=True)
class Range:
    """Any number from `low` to `high`: a whole one if both are ints. With `log`, each tenfold is as likely.

    Examples:
        >>> space = {"rate": Range(1e-4, 1e-1, log=True), "width": Range(16, 128)}
    """

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        if not -math.inf < self.low < self.high < math.inf:
            raise BadFormatError(f"A range goes from a low number to a higher one, not {self.low} to {self.high}.")
        if self.log and self.low <= 0:
            raise BadFormatError(f"A logarithmic range must start above 0, not at {self.low}.")

    def __str__(self) -> str:
        return f"{self.low}..{self.high}{':log' * self.log}"


Space = Mapping[str, Range | Sequence[object]]
"""For each parameter, a range or a list of choices. A list of one fixes it."""

Outcome = Literal["finished", "pruned", "diverged", "failed"]


@dataclass(frozen=True)
class Trial:
    """One run of a search."""

    number: int
    settings: dict[str, object]
    outcome: Outcome
    best: Epoch | None
    """Its best epoch by the validation set."""
    cause: str | None = None
    """Of a divergence or a failure."""
    snapshot: Path | None = None
    """Kept for the leading trials."""
