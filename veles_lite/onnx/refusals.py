"""Saying no to a file: for what it uses, or for the memory that it would take."""

import math
from collections.abc import Iterable, Sequence

from veles_lite.errors import BadFormatError, shape_text

LONGEST_TABLE = 2**22
"""How many entries a table of indices may have that the host works out for one node."""


class RefusalError(Exception):
    """What a node does that we can't. The message follows the operator's name."""


class UnsupportedError(BadFormatError):
    def __init__(self, reasons: Iterable[str]) -> None:
        self.reasons = list(dict.fromkeys(reasons))
        super().__init__(f"it uses what veles-lite doesn't have: {'; '.join(self.reasons)}.")


class NeedsValuesError(UnsupportedError):
    """These inputs decide shapes, so the graph can be traced only with their values."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__([f"shapes that depend on the values of {' and '.join(map(repr, names))}"])
        self.names = names


class MisfitError(BadFormatError):
    """A node's inputs don't fit it."""


def require_room(shape: Iterable[int], most: int) -> None:
    """To be called before anything of this shape is allocated."""
    sizes = [int(size) for size in shape]
    if math.prod(sizes) > most:
        raise RefusalError(f"that needs {shape_text(sizes)} elements, where the limit is {most:,}")
