"""Recording what units compute, from the arrays that they load to those that they store."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from veles_lite.array import Array
from veles_lite.compiler.graph import Graph
from veles_lite.errors import BadFormatError
from veles_lite.ops.elementwise import astype
from veles_lite.ops.graph import Node, Scope, Type, Value, current_scope, emit, scoped
from veles_lite.ops.leaves import CONTEXT, Load, Store, value_type
from veles_lite.ops.masks import masked, time_axes


class Trace:
    """Within a region, loading an array gives the value that was last stored in it, and only the last store counts.

    Nothing is stored in the `private` arrays, which nobody outside the region sees.
    """

    def __init__(self, private: Collection[Array] = ()) -> None:
        self.draw_key: Callable[[], Value] | None = None
        """Whichever unit is being traced sets it."""
        self.notes: dict[object, Any] = {}
        """What a unit's forward pass leaves for its backward pass."""
        self.elided: set[Array] = set()
        """The private arrays that it would have stored to."""
        self.hooks: dict[int, list[tuple[object, Callable[[], None]]]] = {}
        """By region: what the host has to do before it, each for some unit."""
        self._private, self._region = private, 0
        self._contents: dict[Array, Value] = {}
        self._writers: dict[Array, Scope] = {}
        self._stores: list[Node] = []
        self._labels: dict[Array, Value] = {}

    @contextmanager
    def at(self, scope: Scope) -> Iterator[None]:
        """Operations are recorded here while it lasts."""
        if scope.region != self._region:
            self._end_region()
            self._region = scope.region
        token = CONTEXT.set(self)
        try:
            with scoped(scope):
                yield
        finally:
            CONTEXT.reset(token)

    def load(self, array: Array, as_type: Type | None = None) -> Value:
        """`as_type` marks the padded axes, and is needed for an array that has no shape yet."""
        if array not in self._contents:
            self._contents[array] = emit(Load(array), (), *(as_type or (array.shape, value_type(array.dtype))))
        elif array not in self._writers and self._contents[array].node.scope.position > current_scope().position:
            # Stores are recorded last, at their writers' positions, where a later unit's load hasn't happened yet.
            self._contents[array] = emit(Load(array), (), *self._contents[array].type)
        return self._contents[array]

    def store(self, array: Array, value: Value) -> None:
        self._contents[array], self._writers[array] = value, current_scope()

    def stored(self, array: Array) -> Value | None:
        """What this region has put there so far."""
        return self._contents[array] if array in self._writers else None

    def before_region(self, hook: Callable[[], None]) -> None:
        self.hooks.setdefault(self._region, []).append((current_scope().unit, hook))

    def random_key(self) -> Value:
        if self.draw_key is None:
            raise BadFormatError("random values can be drawn only in a unit's forward.")
        return self.draw_key()

    def finish(self) -> Graph:
        self._end_region()
        return Graph(self._stores, self._labels)

    def _end_region(self) -> None:
        for array, scope in [*self._writers.items()]:
            value = self._contents[array]
            if array not in self._private:
                with self.at(scope):
                    value = astype(masked(value), value_type(array.dtype) if array.allocated else value.dtype)
                    self._stores.append(Node(Store(array), [value], ()))
                continue
            self.elided.add(array)
            if not time_axes(value.shape):  # or its padding wouldn't be zero
                self._labels[array] = value
        self._contents, self._writers = {}, {}
