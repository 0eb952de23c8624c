"""What is kept of a PyTorch module, apart from its weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from veles_lite.array import Shape
from veles_lite.torch.modules.sizes import Expression, as_text, evaluated
from veles_lite.torch.replay import Graph


@dataclass(frozen=True)
class Variant:
    """The module's forward in one mode, for the shapes that meet its conditions."""

    graph: Graph
    """It takes the inputs and then the `reads`. It gives the new values of the `writes`, and then the results."""
    reads: Sequence[str]
    writes: Sequence[str]
    results: Any
    """Tuples and dicts as the module returned them, with the number of each result."""
    conditions: Sequence[Expression]
    """They name a size like `x.shape[0]`."""

    def is_free(self, name: str, axis: int) -> bool:
        fixed = (own[1] for own in self.conditions if isinstance(own, list) and own[0] == "eq" and type(own[2]) is int)
        return size_name(name, axis) not in fixed

    @property
    def branches_on_the_batch(self) -> bool:
        """Whether it may fail for a batch of several samples, and hold for a smaller and a larger one."""
        of_the_batch = (own for own in self.conditions if ".shape[0]" in as_text(own))
        return not all(map(_is_plain, of_the_batch))

    def unmet(self, shapes: Mapping[str, Shape]) -> str | None:
        """The first condition that these shapes fail."""
        sizes = {size_name(name, axis): size for name, shape in shapes.items() for axis, size in enumerate(shape)}
        return next((as_text(own) for own in self.conditions if not evaluated(own, sizes)), None)


@dataclass(frozen=True)
class Example:
    shape: Sequence[int]
    dtype: str


@dataclass(frozen=True)
class Capture:
    inputs: Mapping[str, Example]
    """By the names of forward's parameters."""
    training: Sequence[Variant]
    evaluation: Sequence[Variant]
    state_dict: Mapping[str, str]
    """For each key of the module's, the name of its array. Tied weights have one."""
    running: Sequence[str]
    """The buffers of floats that training updates."""
    has_doubles: bool


def _is_plain(condition: Expression) -> bool:
    match condition:
        case ["eq", str(), str()] | ["ge" | "gt" | "le" | "lt", str(), int()] | ["ne", _, 0 | 1]:
            return True
    return False


def size_name(name: str, axis: int) -> str:
    return f"{name}.shape[{axis}]"
