"""What layers need while their `forward` is traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from veles_lite.array import Array, Values
from veles_lite.compiler.graph import unshaped
from veles_lite.errors import GraphError, blame
from veles_lite.flow.unit import Unit
from veles_lite.ops.collectives import SHARING
from veles_lite.ops.graph import Value, current_scope, scoped
from veles_lite.ops.leaves import Load
from veles_lite.ops.reductions import mean
from veles_lite.ops.views import stop_gradient
from veles_lite.transforms.tracing import Reader, Trace, current_trace, key_drawer, untraced
from veles_lite.units.batches.tensor import Live, Tensor, load_batch, origin_of
from veles_lite.units.layers.holdings import holdings_of, own_state, state_array, sub_layers

Traced: TypeAlias = Value | dict[str, Value]


class Tracer(Reader):
    """Traces one `unit` of a workflow on its own arrays, or else any layers that a function calls.

    With `substitutes`, the layers' arrays that are no state, and the trace's frozen ones, are left as they are.
    """

    def __init__(
        self,
        trace: Trace,
        training: bool,
        unit: Any = None,
        *,
        live: Live | None = None,
        carry: bool | None = None,
        substitutes: MutableMapping[Array, Array] | None = None,
    ) -> None:
        super().__init__(trace)
        self.training, self.unit, self.live, self.substitutes = training, unit, live, substitutes
        self.carry = carry
        """If set, it overrides that of recurrent layers."""
        self.modes: dict[str, bool] = {}
        """What calls on the way here have given as `training=` and `carry=`."""
        self.rows = 0
        """Of the unit's input."""
        self.published: dict[Array, Value] = {}
        """What arrays would hold, such as a pool's offsets, if each layer were a unit."""
        self.outputs: dict[object, Any] = {}
        """Each layer's, of its last call."""
        self.losses: dict[str, Value] = {}
        """Those that layers have added, by name."""
        self.added: list[tuple[Value, list[Value]]] = []
        """The same losses, each with the outputs of the calls within which it was added."""
        self.names: dict[Unit, str] = {}
        """Those that a function's unnamed layers and networks go by while they are traced."""
        self._drawers: dict[object, Callable[[], Value]] = {}
        self._held: dict[object, set[object]] = {}

    @contextmanager
    def inside(self, layer: Any) -> Iterator[None]:
        """Goes around a layer's forward."""
        scope = current_scope()
        own = replace(scope, owner=scope.owner if self.unit else layer, on_host=scope.on_host or layer.force_numpy)
        if layer not in self._held:
            with untraced():
                self._held[layer] = {*sub_layers(layer).values()}  # which also tells them their paths
        self.callers.append(layer)
        try:
            with blame(layer), scoped(own):
                yield
                self._require_held(layer)
        finally:
            self.callers.pop()

    @contextmanager
    def in_modes(self, **given: bool | None) -> Iterator[None]:
        earlier = self.modes, self.training, self.carry
        self.modes = self.modes | {name: bool(mode) for name, mode in given.items() if mode is not None}
        vars(self).update(self.modes)
        try:
            yield
        finally:
            self.modes, self.training, self.carry = earlier

    @contextmanager
    def sharing_the_batch(self) -> Iterator[None]:
        """Tells batch norms of the other ranks."""
        live = self.live
        # A rank that has no sample left repeats one, which must not count.
        counts = None if live is None or not live.is_shared else self.trace.load(live)[0] > 0
        token = SHARING.set((None if live is None else live.all_reduce, counts))
        try:
            yield
        finally:
            SHARING.reset(token)

    def operand(self, array: Array) -> Value:
        if array in self.published:
            return self.published[array]
        value = self.trace.load((self.substitutes or {}).get(array, array))
        if value.dtype.kind != "f" or array in self.trace.frozen:
            return value
        if isinstance(array, Tensor) and self.callers and holdings_of(self.callers[-1]).tuning.frozen:
            return stop_gradient(value)
        return self.source(array, value)

    def batch(self, array: Array) -> Value:
        value = self.source(array, load_batch(self.trace, array))
        value.origin, self.rows = origin_of(array), self.rows or len(value)
        return value

    def variable(self, array: Array) -> Array:
        """The array that a layer is to load and store in place of this one."""
        if self.substitutes is None:
            return array
        with untraced():
            if array not in self.substitutes and array in self.trace.frozen:
                self.substitutes[array] = Array(array.peek())
            elif array not in self.substitutes and array not in own_state(self.callers[-1]).values():
                self.substitutes[array] = Array()
        return self.substitutes.get(array, array)

    def add_loss(self, name: str, each: Value, outputs: Sequence[Value]) -> None:
        earlier = self.losses.get(name)
        fits = earlier is not None and (not earlier.ndim or not each.ndim or earlier.shape == each.shape)
        self.losses[name] = each if earlier is None else earlier + each if fits else mean(earlier) + mean(each)
        self.added.append((each, [*outputs]))

    def random_key(self) -> Value:
        layer = self.callers[-1]
        if layer not in self._drawers:
            self._drawers[layer] = key_drawer(self.trace, partial(Unit.random, layer), partial(self._counter, layer))
        return self._drawers[layer]()

    def first_row(self, rows: int) -> int:
        return self.live.first_row if self.live is not None and rows == self.rows else 0

    def _counter(self, layer: Any) -> Array:
        """How many firings have drawn random values."""
        with untraced():
            counter = state_array(layer, "draws", trainable=False)
            counter.allocate([1], "int32")
        return self.variable(counter)

    def _require_held(self, layer: Any) -> None:
        if len(self.callers) < 2 or layer in self._held[caller := self.callers[-2]]:
            return
        with untraced():
            if own_state(layer) and layer not in sub_layers(caller).values():
                raise GraphError(
                    f"it has weights or other state, so {caller} must hold it in an attribute, a list or a dict."
                )


def current_tracer(what: str = "this") -> Tracer:
    trace = current_trace()
    if trace is None or not isinstance(trace.reader, Tracer):
        raise GraphError(f"{what} works only while a layer's forward is traced.")
    return trace.reader


def check_on_the_host(trace: Trace, value: Value, check: Callable[[Values], None]) -> None:
    """Before each run, if the value is an array that the host has. Asking a device would stall it."""
    if isinstance(load := unshaped(value).node.op, Load):
        trace.checked_on_the_host.add(load.array)
        trace.before_region(lambda: check(load.array.peek()) if load.array.on_host else None)
