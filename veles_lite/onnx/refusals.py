"""Saying no to a file: for what it uses, or for the memory that it would take."""

import math
from collections.abc import Iterable

from veles_lite.array import MAX_ELEMENTS
from veles_lite.errors import BadFormatError, shape_text

MOST_ON_THE_HOST = 2**26
"""How many elements a constant or an index table may have, unless the file itself holds that many."""
LONGEST_TABLE = 2**22
"""How long an axis may get where each of its cells has an entry in a table."""


class RefusalError(Exception):
    """What a node does that we can't. The message follows the operator's name."""


class UnsupportedError(BadFormatError):
    def __init__(self, reasons: Iterable[str]) -> None:
        self.reasons = list(dict.fromkeys(reasons))
        super().__init__(f"it uses what veles-lite doesn't have: {'; '.join(self.reasons)}.")


def require_room(shape: Iterable[int], most: int = MAX_ELEMENTS) -> None:
    """To be called before anything of this shape is allocated."""
    sizes = [int(size) for size in shape]
    if math.prod(sizes) > most:
        raise RefusalError(f"with a result of {shape_text(sizes)} elements, where the limit is {most:,}")
