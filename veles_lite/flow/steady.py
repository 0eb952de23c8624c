"""What the engine's own units tell it, so that it can run many rounds without calling them. See stretches.py."""

import sys
from collections.abc import Iterable

UNLIMITED = sys.maxsize


class Steady:
    """A built-in unit, or a hook of a trace, whose work on the host is mostly no more than counting.

    A steady firing launches what the last one launched, sets no flag, and changes only what `counters` lists.
    """

    def steady_firings(self) -> int:
        """How many of the next firings are steady, as long as those of all other units are."""
        return UNLIMITED

    def skip_firings(self, count: int) -> None:
        """Take the place of so many steady firings. Their launches follow."""

    def counters(self) -> Iterable[tuple[object, str]]:
        """The attributes that a steady firing changes, each with its holder."""
        return ()
