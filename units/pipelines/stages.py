"""The units that stand for a pipeline's functions and layers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any

from veles_lite.array import Array
from veles_lite.compiler.options import Options
from veles_lite.devices.device import NumpyDevice
from veles_lite.errors import BadFormatError, GraphError
from veles_lite.flow.precision import floats_of
from veles_lite.flow.traced import TracedUnit
from veles_lite.flow.unit import Unit, name_stem
from veles_lite.ops.elementwise import as_float
from veles_lite.ops.graph import Value
from veles_lite.ops.leaves import as_value
from veles_lite.transforms.places import Reach
from veles_lite.transforms.tracing import Trace, key_drawer
from veles_lite.trees import leaves_of, map_leaves
from veles_lite.units.layers.tracer import Tracer
from veles_lite.units.pipelines.outlets import HostUnit, Outlet, caller_of, owned, split


class Stage(TracedUnit):
    """A function of `ops`. The layers that it calls act as in evaluation."""

    TRANSIENT = ("output",)

    input: Any
    output: Any

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self._outlet, self._draws = Outlet(self), Array()
        self.demand("input")

    def state(self) -> dict[str, Array]:
        return {"draws": self._draws} if self._draws.allocated else {}

    def prepare(self) -> None:
        trace = Trace(Options(NumpyDevice(), dtype=floats_of(self)))
        with trace.at(self):
            self.trace_firing(trace, training=False)

    def trace_firing(self, trace: Trace, training: bool) -> None:
        trace.guards.follow(self.function)
        values = map_leaves(lambda leaf: trace.load(leaf) if isinstance(leaf, Array) else leaf, self.input)
        tracer = _StageTracer(trace, self, key_drawer(trace, partial(Unit.random, self), self._counter))
        with _refusing_counters(self.function), trace.read_by(tracer):
            leaves, form = split(self._apply(values))
            results = [*map(as_value, leaves)]
        if not results:
            raise BadFormatError("it must return an array, or a tuple or a dict of them.")
        for array, value in zip(self._outlet.arrays_for(len(results)), results, strict=True):
            trace.on_entry(partial(array.allocate, value.padded_shape, value.dtype))
            trace.resize(array, value.shape, value.dtype)
            if value.padded_size:
                trace.store(array, value)
        trace.on_entry(partial(self._outlet.arrange, form))

    def _apply(self, values: Any) -> Any:
        try:
            return caller_of(self.function, values)(values)
        except BadFormatError as error:
            if "no contents yet" in str(error):
                error.args = (f"{error.args[0]} Or make the stage OnHost(function), which gets numpy arrays.",)
            raise

    def touched_arrays(self) -> Iterable[Array]:
        return [leaf for leaf in leaves_of((self.input, self.output)) if isinstance(leaf, Array)]

    def intermediate_arrays(self, holders: Callable[[Array], Collection[Unit]]) -> Iterable[Array]:
        return [array for array in self._outlet.arrays if len(holders(array)) > 1]

    def _counter(self) -> Array:
        self._draws.allocate([1], "int32")
        return self._draws


class LayerStage(Stage):
    """A layer or a network, which takes an item as one sample."""

    def _apply(self, values: Any) -> Any:
        # As in a call on numpy values, integers stay so only in a dict.
        batch = map_leaves(lambda x: x[None], as_float(values) if isinstance(values, Value) else values)
        outputs = self.function(*batch) if isinstance(batch, tuple) else self.function(batch)
        return map_leaves(lambda y: y[0], outputs)


class _StageTracer(Tracer):
    """All random values are the stage's own, whichever layer draws them."""

    def __init__(self, trace: Trace, stage: Stage, draw_key: Callable[[], Value]) -> None:
        super().__init__(trace, False, stage)
        self._draw = draw_key

    def random_key(self) -> Value:
        return self._draw()


class OnHost(HostUnit):
    """A stage of a `Pipeline` that calls a function on numpy arrays, for what `ops` lacks.

    Examples:
        >>> lines = Source(["3 1 3"], lambda line: np.array(line.split(), int))
        >>> Pipeline(lines, OnHost(np.unique), lambda x: 2 * x, Sink(lambda line, x: {"doubled": x})).run()
        {"item": "3 1 3", "doubled": [2, 6]}
    """

    input: Any

    def __init__(self, function: Callable[..., Any], *, name: str | None = None) -> None:
        super().__init__(name=name)
        if not callable(function):
            raise BadFormatError(f"OnHost takes a function, not {function!r:.60}.")
        self.function = function

    def run(self) -> None:
        values = owned(self.input)
        if (results := caller_of(self.function, values)(values)) is None:
            raise BadFormatError("its function returns nothing for the next stage.")
        self.give(results)


class Bypass(HostUnit):
    """Follows a stage that has a `gate_skip`, so that an item which skips it keeps its own values."""

    TRANSIENT = ("is_skipping",)

    before: Any
    after: Any

    def __init__(self, stage: Unit, earlier: Unit) -> None:
        super().__init__()
        self._stage, self._earlier = stage, earlier
        self.is_skipping = self._has_skipped = True

    def giver(self) -> Unit:
        """The unit whose values it has passed on."""
        return self._earlier if self._has_skipped else self._stage

    def around(self, action: Callable[[], None]) -> None:
        """Fires the stage."""
        action()
        self.is_skipping = False

    def run(self) -> None:
        self.give(owned(self.before if self.is_skipping else self.after))
        self._has_skipped, self.is_skipping = self.is_skipping, True


def reach_of(function: Callable[..., Any]) -> Reach:
    """The places that a stage's guards look at."""
    return Reach([(function, "function")], lambda item: isinstance(item, Unit))


@contextmanager
def _refusing_counters(function: Callable[..., Any]) -> Iterator[None]:
    """A stage's Python runs at each trace, and not at each item, so a count that it kept would be wrong."""
    numbers = [(place, value) for place in reach_of(function).places if isinstance(value := place.reader()(), Real)]
    yield
    changed = [(place, value) for place, value in numbers if repr(place.reader()()) != repr(value)]
    for place, value in changed:
        place.assign(value)
    if changed:
        raise GraphError(
            f"it assigns the Python number {changed[0][0].label}, but its code runs only when it is traced, and not "
            "for each item. Keep that number in an Array and `write` it, or make the stage OnHost(function)."
        )


def stem_of(function: Any) -> str:
    """What a stage is named after."""
    while isinstance(function, partial):
        function = function.func
    if isinstance(function, Unit):
        return function.name or name_stem(type(function))
    name = getattr(function, "__name__", type(function).__name__.lower())
    return name if name.isidentifier() else "stage"
