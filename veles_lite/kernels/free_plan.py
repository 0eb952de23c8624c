"""What a `FreeProgram` runs, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from veles_lite.array import Shape, Values
from veles_lite.kernels.free_sizes import Markers


class Port(NamedTuple):
    """An input or an output. An output whose first axis isn't the batch is a sum over the samples."""

    shape: Shape
    dtype: str


class FreeLaunch(NamedTuple):
    kernel: int
    """Its place among the plan's sources."""
    slots: tuple[int | None, ...]
    sizes: tuple[int, ...]
    groups: int


@dataclass(frozen=True)
class FreePlan:
    """Plain data. Shapes and sizes are those of the `markers`: the batch's, and the time's if that is free too.

    Without markers, it serves only those very shapes.
    Slots are numbered through the inputs, the outputs, the temporaries, the counters and the constants.
    """

    markers: Markers
    least: tuple[int, ...]
    most: tuple[int, ...]
    """The range of each free size. A larger batch runs in pieces."""
    sources: Sequence[tuple[str, str]]
    """Each kernel's text and name."""
    launches: Sequence[FreeLaunch]
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    temporaries: Sequence[Sequence[int]]
    """For each, the bytes of all the arrays that take turns in it."""
    counters: Sequence[int]
    """The bytes of each slot that has one size: the scratch memory, and then those that start as zeros."""
    constants: Sequence[Values]
    largest_values: Sequence[int]
    """Sizes that a kernel must be able to index."""
