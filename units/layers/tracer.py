"""What layers need while their `forward` is traced."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Array, Values
from veles_lite.compiler.constants import Constants
from veles_lite.compiler.graph import unshaped
from veles_lite.compiler.tracing import Trace
from veles_lite.devices.device import Device
from veles_lite.errors import GraphError, blame
from veles_lite.flow.traced import key_drawer
from veles_lite.ops.graph import FLOAT, Value, current_scope, scoped
from veles_lite.ops.leaves import CONTEXT, Load
from veles_lite.ops.views import named, stop_gradient
from veles_lite.units.batches.parts import from_parts
from veles_lite.units.batches.tensor import Live, Tensor, batch_type, origin_of, parts_of
from veles_lite.units.layers.decoding import Decoding

Traced: TypeAlias = Value | dict[str, Value]


@dataclass
class Tracer:
    """Traces one `unit` of a workflow on its own arrays, or any layers as a function, which leaves theirs alone.

    A function takes the arrays in `weights` as constants. Its layers' other state goes to `substitutes`.
    """

    trace: Trace
    device: Device
    dtype: DTypeLike
    training: bool
    unit: Any = None
    constants: Constants = field(default_factory=Constants)
    weights: Collection[Array] = ()
    substitutes: MutableMapping[Array, Array] = field(default_factory=dict)
    carry: bool | None = None
    """If set, it overrides that of recurrent layers."""
    decoding: Decoding | None = None

    callers: list[Any] = field(default_factory=list)
    sources: dict[Array, Value] = field(default_factory=dict)
    """What it has loaded that could have a gradient."""
    published: dict[Array, Value] = field(default_factory=dict)
    """What arrays would hold, such as a pool's offsets, if each layer were a unit."""
    outputs: dict[object, Traced] = field(default_factory=dict)
    """Each layer's, of its last call."""
    losses: dict[str, Value] = field(default_factory=dict)
    """Those that layers have added, by name."""
    _drawers: dict[object, Callable[[], Value]] = field(default_factory=dict)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = CONTEXT.set(self)
        try:
            yield
        finally:
            CONTEXT.reset(token)

    @contextmanager
    def inside(self, layer: Any) -> Iterator[None]:
        """Goes around a layer's forward."""
        scope = current_scope()
        own = replace(scope, unit=scope.unit if self.unit else layer, on_host=scope.on_host or layer.force_numpy)
        self.callers.append(layer)
        try:
            with blame(layer), scoped(own):
                yield
        finally:
            self.callers.pop()

    def load(self, array: Array, live: Live | None = None) -> Value:
        """With `live`, the array is a batch."""
        if array in self.published:
            return self.published[array]
        if array in self.weights:
            return self.constants.frozen(array)
        array = self.substitutes.get(array, array)
        live = live or (array.live if isinstance(array, Tensor) else None)
        value = self.trace.load(array, batch_type(array, live) if live else None)
        if live is None and not (isinstance(array, Tensor) and value.dtype == FLOAT):
            return value
        if live is None and any(layer.frozen for layer in self.callers):
            return stop_gradient(value)
        if array not in self.sources:
            # A node of its own ends the search for gradients here.
            self.sources[array] = named(value, "source", rule=lambda dy: ())
            self.sources[array].origin = origin_of(array)
        return self.sources[array]

    def load_batch(self, batch: Array, live: Live) -> Traced:
        loaded: Traced = from_parts({key: self.load(part, live) for key, part in parts_of(batch).items()})
        return loaded

    def variable(self, array: Array) -> Array:
        """The array that a layer is to load and store in place of this one."""
        if array not in self.substitutes and (
            array in self.weights or (self.unit is None and not self._is_state(array))
        ):
            self.substitutes[array] = Array(array.read() if array in self.weights else None)
        return self.substitutes.get(array, array)

    def random_key(self) -> Value:
        layer = self.callers[-1]
        if layer not in self._drawers:
            self._drawers[layer] = key_drawer(layer, self.trace, lambda: self.variable(layer.draw_counter()))
        return self._drawers[layer]()

    def check_on_the_host(self, value: Value, check: Callable[[Values], None]) -> None:
        """Before each firing, if the value is an array that the host has. Asking a device would stall it."""
        if isinstance(load := unshaped(value).node.op, Load):
            live = getattr(value.shape[0], "live", None)

            def hook() -> None:
                if load.array.on_host:
                    check(load.array.read()[: live and live.read()[0]])

            self.trace.before_region(hook)

    def _is_state(self, array: Array) -> bool:
        return any(array is own for own in self.callers[-1].state().values())


def current_tracer(what: str = "this") -> Tracer:
    if not isinstance(tracer := CONTEXT.get(), Tracer):
        raise GraphError(f"{what} works only while a layer's forward is traced.")
    return tracer


def dtype_for(device: Device, *parts: Values) -> np.dtype[Any]:
    wide = np.float64 in (device.dtype, *(values.dtype for values in parts))
    return np.dtype(np.float64 if device.backend == "numpy" and wide else FLOAT)
