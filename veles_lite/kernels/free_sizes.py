"""Sizes that a program leaves free, such as its batch and its time.

The program is traced and planned with a prime for each, its marker, which divides none of the program's own sizes.
So a shape or a stride shows by its factors how it grows, and the compiler's passes need not know of free sizes.
Only a product of such sizes has that property: `ceil_div(rows, 6)` hasn't, and must be left to the kernel.
"""

import math
from collections.abc import Sequence

from veles_lite.errors import VelesError

Markers = tuple[int, ...]


class NotFreeError(VelesError):
    """A graph, or its kernels, can't serve other sizes than those that it was traced with."""


def factors(size: int, markers: Markers) -> tuple[int, ...]:
    """The size's constant factor, and then its power of each marker."""
    rest, powers = int(size), []
    for marker in markers:
        power = 0
        while rest and rest % marker == 0:
            rest, power = rest // marker, power + 1
        powers.append(power)
    return rest, *powers


def is_free(size: int, markers: Markers) -> bool:
    return size != 0 and any(size % marker == 0 for marker in markers)


def size_at(size: int, markers: Markers, actual: Sequence[int]) -> int:
    """What it becomes with these in the markers' places."""
    constant, *powers = factors(size, markers)
    return constant * math.prod(int(own**power) for own, power in zip(actual, powers, strict=True))


def size_code(size: int, markers: Markers) -> int | str:
    """For a kernel's text. The launch has the `free_names` among its sizes."""
    if not is_free(size, markers):
        return int(size)
    constant, *powers = factors(size, markers)
    names = [name for name, power in zip(free_names(markers), powers, strict=True) for _ in range(power)]
    return f"({' * '.join([str(constant), *names])})"


def free_names(markers: Markers) -> dict[str, int]:
    return {f"FREE_SIZE_{place}": marker for place, marker in enumerate(markers)}


def require_fixed(markers: Markers, *sizes: int) -> None:
    if any(is_free(size, markers) for size in sizes):
        raise NotFreeError("a kernel needs a size as a constant.")
