"""Recording what a function computes, from the arrays that it loads to those that it stores."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from veles_lite.array import TRACE, Array, Shape
from veles_lite.compiler.graph import Graph
from veles_lite.compiler.options import Options
from veles_lite.devices.device import NumpyDevice
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.bounds import bounds_of
from veles_lite.ops.dtypes import DOUBLE, fits, is_long, traced_type, value_type
from veles_lite.ops.elementwise import astype, cast, mix_bits
from veles_lite.ops.graph import FLOAT, DType, Node, Scope, Value, current_scope, emit, scoped
from veles_lite.ops.leaves import Load, Store, as_value, constant, lengths_of
from veles_lite.ops.masks import masked
from veles_lite.ops.sizes import time_axes
from veles_lite.ops.steps import Lengths, Steps
from veles_lite.ops.symbolic import extents
from veles_lite.ops.views import Named, named, with_shape
from veles_lite.transforms.guards import Guards, unguarded
from veles_lite.transforms.results import plain

Hook = Callable[[], None]
TakeLoss = Callable[[Value, Sequence[Value]], None]
"""Takes a loss that a layer adds, and results whose use makes it count."""


class Reader:
    """Whoever is being traced: it says what arrays stand for, and where random bits come from."""

    def __init__(self, trace: Trace, draw_key: Callable[[], Value] | None = None) -> None:
        self.trace, self._draw_key = trace, draw_key
        self.sources: dict[Array, Value] = {}
        """What it has loaded that could have a gradient."""
        self.callers: list[Any] = []
        """The layers whose `forward` is under way, from the outermost in."""

    def operand(self, array: Array) -> Value:
        value = self.trace.load(array)
        return self.source(array, value) if value.dtype.kind in "fc" else value

    def source(self, array: Array, value: Value) -> Value:
        """A node of its own ends the search for gradients here."""
        if array in self.trace.replaced:
            return value
        if array not in self.sources or self.sources[array].node.inputs[0] is not value:
            self.sources[array] = named(value, "source", rule=lambda dy, y: (), array=plain(array))
        return self.sources[array]

    def random_key(self) -> Value:
        if self._draw_key is None:
            raise BadFormatError("random values can be drawn only in a forward, or in a jit function.")
        return self._draw_key()

    def first_row(self, rows: int) -> int:
        return 0


class _Body(NamedTuple):
    """Of a loop or a branch that is being traced."""

    contents: dict[Array, Value]
    """What arrays hold within it, where that differs from outside."""
    stored: dict[Array, Value]
    turn: Value | None


class Trace:
    """Within a region, loading an array gives the value that was last stored in it, and only the last store counts.

    Nothing is stored in the `private` arrays, which nobody outside the region sees. The `frozen` ones are constants.
    """

    def __init__(self, options: Options | None = None, guards: Guards | None = None) -> None:
        self.options, self.guards = options or Options(NumpyDevice()), guards or Guards()
        self.private: Collection[Array] = ()
        self.frozen: Collection[Array] = ()
        self.replaced: Collection[Array] = ()
        """The arrays that stand for other values just now. Their gradients go on to those."""
        self.reader = Reader(self)
        self.notes: dict[object, Any] = {}
        """What one part of the traced code leaves for another, as a forward pass does for its backward pass."""
        self.modes: MutableMapping[object, bool] = {}
        """Whether each layer acted as in training when the function first called it."""
        self.is_in_a_loss = self.is_for_any_size = False
        self.member_losses: list[tuple[Value, TakeLoss]] | None = None
        """Those that layers add while `vmap` traces a member."""
        self.shows_prints, self.has_prints = True, False
        self.token = Array.zeros((), np.int32)
        """It orders the prints. See ops/printing.py."""
        self.elided: set[Array] = set()
        """The private arrays that it would have stored to."""
        self.hooks: dict[int, list[tuple[object, Hook]]] = {}
        """By region: what the host has to do before it, and whom errors name."""
        self.conditions: list[Value] | None = None
        """Where the host checks no input, what must be true all over for the results to count."""
        self.checked_on_the_host: set[Array] = set()
        """The arrays that hooks check if the host has their values."""
        self.entry_hooks: list[Hook] = []
        """What makes the arrays fit this trace, after another has run."""
        self.numbers: set[float] = set()
        self.earlier_numbers: Collection[float] | None = None
        """Those of the last trace, if this one is needed because a number keeps changing."""
        self.has_doubles = self.options.dtype == DOUBLE
        """Whether it has met a float64, so that weak floats are float64 too."""
        self.has_weak_singles = False
        """Whether it has made a weak float32. If it has doubles too, it must be traced again."""
        self.has_longs = False
        self._region = 0
        self._contents: dict[Array, Value] = {}
        self._writers: dict[Array, Scope] = {}
        self._stores: list[Node] = []
        self._labels: dict[Array, Value] = {}
        self._loaded: set[Array] = set()
        self._written: set[Array] = set()
        self._resized: set[Array] = set()
        self._new: set[Array] = set()
        self._bodies: list[_Body] = []

    @contextmanager
    def at(self, owner: object = None, position: int = 0, region: int = 0) -> Iterator[None]:
        """Operations are recorded here while it lasts."""
        if region != self._region:
            self._end_region()
            self._region = region
        with self._within(Scope(owner, position, region, self.options.device.backend == "numpy")):
            yield

    @contextmanager
    def read_by(self, reader: Reader) -> Iterator[None]:
        earlier, self.reader = self.reader, reader
        try:
            yield
        finally:
            self.reader = earlier

    def load(self, array: Array) -> Value:
        array = plain(array)
        self.has_longs |= is_long(array.dtype)
        for body in reversed(self._bodies):
            if array in body.contents:
                return body.contents[array]
        if array not in self._contents:
            if array in self.frozen:
                self.guards.expect(array, "version")
                return astype(self.options.constants.frozen(array), value_type(array.dtype))
            if array not in self._resized:
                self._loaded.add(array)
                self.guards.expect(array, "layout")
            self._contents[array] = _loaded(array, array.traced_shape)
        elif array not in self._writers and self._contents[array].node.scope.position > current_scope().position:
            # Stores are recorded last, at their writers' positions, where a later unit's load hasn't happened yet.
            self._contents[array] = _loaded(array, self._contents[array].shape)
        return self._contents[array]

    def load_like(self, array: Array, like: Value) -> Value:
        """Load what somebody will have written in the shape of a value, such as its gradient."""
        self.resize(array, like.shape)
        if array not in self._contents:
            self._contents[array] = emit(
                Load(array), (), like.shape, value_type(array.dtype) if array.allocated else like.dtype
            )
        return cast(with_shape(self.load(array), like.shape), like.dtype)

    def store(self, array: Array, value: Value) -> None:
        array = plain(array)
        self._written.add(array)
        if self._bodies:
            self._bodies[-1].contents[array] = self._bodies[-1].stored[array] = value
        else:
            self._contents[array], self._writers[array] = value, current_scope()

    def withdraw(self, array: Array) -> None:
        """Take back what this region has stored there."""
        del self._contents[array], self._writers[array]

    @property
    def is_nested(self) -> bool:
        """Whether what is being traced may run more or less than once, as a loop's body does."""
        return bool(self._bodies)

    @contextmanager
    def nested(self, state: Mapping[Array, Value], turn: Value | None) -> Iterator[dict[Array, Value]]:
        self._bodies.append(body := _Body({**state}, {}, turn))
        try:
            yield body.stored
        finally:
            self._bodies.pop()

    @contextmanager
    def replacing(self, values: Mapping[Array, Value]) -> Iterator[dict[Array, Value]]:
        """These arrays hold these values meanwhile. As `nested`, it gives all that is stored, and stores nothing."""
        earlier, self.replaced = self.replaced, {*self.replaced, *values}
        try:
            with self.nested(values, None) as stored:
                yield stored
        finally:
            self.replaced = earlier

    def hand_over(self, loss: Value, take: TakeLoss, results: Sequence[Value] = ()) -> None:
        """Under `vmap`, `take` gets the loss only afterwards, as its mean over the members."""
        if self.member_losses is None:
            take(loss, results)
        else:
            self.member_losses.append((loss, take))

    @contextmanager
    def outside_all_bodies(self) -> Iterator[None]:
        """What is stored meanwhile is stored once a run."""
        bodies, self._bodies = self._bodies, []
        try:
            yield
        finally:
            self._bodies = bodies

    @property
    def footprint(self) -> tuple[Collection[Array], Collection[Array]]:
        """The arrays that it has loaded, and those that it has stored to."""
        return self._loaded, self._written

    @property
    def has_stores(self) -> bool:
        return bool(self._written)

    def stored(self, array: Array) -> Value | None:
        """What this region has put there so far."""
        return self._contents[array] if array in self._writers else None

    def resize(self, array: Array, shape: Shape, dtype: DType | None = None) -> None:
        """If the array has a shape, it has this one whenever the trace runs."""
        if array in self._loaded and array.shape != extents(shape):
            raise BadFormatError(
                f"it reads an array as {shape_text(array.shape)}, but gives {shape_text(shape)} for it."
            )
        own = array.dtype if dtype is not None and dtype == value_type(array.dtype) else dtype
        self._resized.add(array)
        self.on_entry(partial(array.resize, extents(shape), own))

    def lasting(self, steps: Steps | None, array: Lengths | None = None) -> Steps | None:
        """The same time, for the host and for other traces. Lengths that this trace computes are stored, in `array`."""
        if steps is None or not steps.is_computed or isinstance(steps.lengths, Lengths):
            return steps
        if (Steps, steps.key) not in self.notes:
            lengths = lengths_of(steps)
            assert lengths is not None
            array = array or Lengths(len(lengths), is_computed=True)
            self.resize(array, lengths.shape)
            self.store(array, lengths)
            self.notes[Steps, steps.key] = Steps(steps.extent, array)
        stored: Steps = self.notes[Steps, steps.key]
        return stored

    def on_entry(self, hook: Hook) -> None:
        """Call it now, and whenever this trace takes over from another."""
        self.entry_hooks.append(hook)
        with untraced():
            hook()

    def finish(self) -> Graph:
        self._end_region()
        return Graph(self._stores, self._labels)

    # What operations ask for. See ops/context.py.

    def operand(self, array: Array) -> Value:
        return self.reader.operand(array)

    def float_type(self, wanted: DType) -> DType:
        self.has_doubles |= wanted == DOUBLE
        return DOUBLE if self.options.dtype == DOUBLE else wanted

    def weak_float(self) -> DType:
        self.has_weak_singles |= not self.has_doubles
        return DOUBLE if self.has_doubles else FLOAT

    def draws_doubles(self) -> bool:
        # numpy:float64 is the reference of float32 kernels too, and must draw what they do.
        is_reference = self.options.device.dtype == DOUBLE and self.options.precision != "float64"
        return self.has_doubles and not is_reference

    def takes_print(self) -> bool:
        self.has_prints = True
        return self.shows_prints

    def run_time_number(self, read: Callable[[], float], dtype: DType) -> Value:
        array, last = Array.zeros((), dtype), list[float | None]([None])

        def refresh() -> None:
            if (number := read()) is not last[0]:
                array.write(number)
                last[0] = number

        self.before_region(refresh)
        return self.load(array)

    def is_volatile(self, number: float) -> bool:
        self.numbers.add(number)
        return self.earlier_numbers is not None and number not in self.earlier_numbers

    def random_key(self) -> Value:
        turns = (body.turn for body in self._bodies if body.turn is not None)
        return reduce(mix_bits, turns, self.reader.random_key())

    def first_row(self, rows: int) -> int:
        return self.reader.first_row(rows)

    def before_region(self, hook: Hook) -> None:
        """Unless the hook is `Steady`, a workflow may skip it once two rounds in a row have only run kernels."""
        self.hooks.setdefault(self._region, []).append((current_scope().owner, hook))

    # What arrays tell it. See array.py.

    def note_new(self, array: Array) -> None:
        self._new.add(array)

    def note_read(self, array: Array) -> None:
        if plain(array) in self._written:
            raise BadFormatError("it calls read() on an array that it has written. Use the array itself as an operand.")
        self.guards.expect(array, "version")

    def takes_write(self, array: Array, values: Any) -> bool:
        """Plain values for an array that the traced code has just made are only its first ones."""
        is_traced = isinstance(values, Value | Array)
        if not is_traced and (array in self._new or not array.allocated):
            return False
        value = astype(values, array.dtype) if array.dtype == DOUBLE else as_value(values)
        if not array.allocated:
            array.allocate(value.padded_shape, value.dtype)
        if array.is_constant or array in self.frozen:
            raise BadFormatError("this array is constant here, so it can't be written.")
        if value.padded_shape != array.shape:
            raise BadFormatError(f"{shape_text(value.shape)} values don't fit a {shape_text(array.shape)} array.")
        array.require_kind(value.dtype)
        _require_room(array.dtype, value)
        self.guards.expect(array, "layout")
        self.store(array, astype(value, value_type(array.dtype)))
        return True

    @contextmanager
    def _within(self, scope: Scope) -> Iterator[None]:
        token = TRACE.set(self)
        try:
            with scoped(scope):
                yield
        finally:
            TRACE.reset(token)

    def _end_region(self) -> None:
        for array, scope in [*self._writers.items()]:
            value = self._contents[array]
            if array not in self.private:
                with self._within(scope):
                    value = cast(masked(value), value_type(array.dtype) if array.allocated else value.dtype)
                    self._stores.append(Node(Store(array), [value], ()))
                continue
            self.elided.add(array)
            if not time_axes(value.shape):  # or its padding wouldn't be zero
                self._labels[array] = value
        self._contents, self._writers = {}, {}


def _loaded(array: Array, shape: Shape) -> Value:
    return cast(emit(Load(array), (), shape, value_type(array.dtype)), traced_type(array.dtype))


def _require_room(dtype: DType, value: Value) -> None:
    """No kernel can raise for an integer that wraps, as a write on the host does."""
    if (
        dtype.kind in "iu"
        and not np.can_cast(value.dtype, dtype)
        and not fits(np.array(bounds_of(value), object), dtype)
    ):
        raise BadFormatError(
            f"{value.dtype.name} values may not fit an array of {dtype.name}. Clip them, convert them with astype, or "
            f"make the array {value.dtype.name}."
        )


def source_array(value: Value) -> Array | None:
    """The array that a `Reader` gave this value for, if one did."""
    op = value.node.op
    return op.settings["array"] if isinstance(op, Named) and op.name == "source" else None


def current_trace() -> Trace | None:
    trace = TRACE.get()
    assert isinstance(trace, Trace | None)
    return trace


@contextmanager
def untraced() -> Iterator[None]:
    """What happens inside happens once, now, and isn't guarded."""
    token = TRACE.set(None)
    try:
        with unguarded():
            yield
    finally:
        TRACE.reset(token)


def key_drawer(
    trace: Trace, generator: Callable[..., np.random.Generator], counter: Callable[[], Array]
) -> Callable[[], Value]:
    """For a `Reader`. `generator` gives the seed of each draw in a run, and `counter` counts the runs that drew."""
    streams, steps = itertools.count(), list[Value]()

    def draw() -> Value:
        if not steps:
            with trace.outside_all_bodies():
                steps.append(trace.load(array := counter()))
                trace.store(array, steps[0] + 1)
        stream = next(streams)
        # As an array, so that other seeds need no other kernels.
        seed = (generator(stream) if stream else generator()).integers(2**31, size=1).astype(np.int32)
        return mix_bits(constant(seed), steps[0])

    return draw
