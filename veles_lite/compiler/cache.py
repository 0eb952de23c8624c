"""A bounded cache of what was compiled for each shape, over one copy of the weights."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from veles_lite.array import Array
from veles_lite.compiler.constants import Constants

Compiled = TypeVar("Compiled")
MOST_SHAPES = 16


class ShapeCache(OrderedDict[Hashable, Compiled]):
    """The least recently used comes first. Weights are constants to the compiler, so a change to one empties it."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: dict[Array, int] = {}
        """With their versions."""
        self.clear()

    def clear(self) -> None:
        super().clear()
        self.constants, self._compiled = Constants(), 0

    def follow(self, weights: Iterable[Array]) -> None:
        if (now := {array: array.version for array in weights}) != self.weights:
            self.weights = now
            self.clear()

    def fetch(self, key: Hashable, compile_into: Callable[[], None]) -> Compiled:
        """If the key is missing, `compile_into` must add it."""
        if key not in self:
            if self._compiled >= 16 * MOST_SHAPES:  # the constants of entries that are gone would pile up
                self.clear()
            compile_into()
            self._compiled += 1
            if len(self) > MOST_SHAPES:
                self.popitem(last=False)
        self.move_to_end(key)
        return self[key]
