"""The state of one unit of a pipeline: marking it, capturing it, and telling whether it has changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.compiler.options import Options
from veles_lite.errors import GraphError
from veles_lite.flow.checkpoint import Checkpointer, Mark, state_of
from veles_lite.flow.kernel_unit import overrides
from veles_lite.flow.plan import Firing
from veles_lite.flow.traced import CompiledUnit, TracedUnit
from veles_lite.flow.unit import Unit, wiring
from veles_lite.flow.variables import VARIABLES, Variables, variable_of
from veles_lite.flow.workflow import Workflow
from veles_lite.ops.leaves import Load, Store
from veles_lite.snapshot import Snapshot
from veles_lite.transforms.places import is_ours
from veles_lite.transforms.tracing import Trace
from veles_lite.trees import leaves_of
from veles_lite.units.pipelines.outlets import HostUnit
from veles_lite.units.pipelines.stages import OnHost, Stage, reach_of


class Keeper:
    """The state of one unit."""

    def __init__(self, part: Part, variables: Variables | None = None) -> None:
        self.unit, self._part = (unit := part.unit), part
        self._outputs = {leaf for own in self._part.walk() for leaf in _arrays_in(getattr(own, "output", None))}
        self._outputs -= {*self._part.carried.arrays}
        roots = [own for own in self._part.walk() if _runs_users_code(own)]
        self._variables = variables or Variables([*roots, unit.function] if isinstance(unit, OnHost) else roots)
        self._checkpointer = Checkpointer(self._part, None, self._is_rewritten, self._variables)
        self.first_mark, self._first = self.mark(), self._captured()
        self._reads_its_output = False
        self.watch_outputs()

    @classmethod
    def of(cls, unit: Unit, *, was_saved: bool) -> Keeper | None:
        """None for a function of its input alone. Any other unit has attributes, which later units may change."""
        part = Part(unit)
        return None if type(unit) is Stage and not (was_saved or part.carries_arrays()) else cls(part)

    def may_change(self) -> bool:
        return self._part.carries_arrays() or any(map(_runs_users_code, self._part.walk()))

    def mark(self) -> Callable[[], None]:
        with self._part.being_read():
            mark = Mark(self._part, self._is_rewritten, self._variables, with_progress=True)

        def go_back() -> None:
            with self._part.being_read():
                mark.rewind()

        return go_back

    def capture(self) -> Snapshot:
        return self._captured()

    def _captured(self) -> Snapshot:
        with self._part.being_read():
            snapshot = self._checkpointer.capture(only_finite=False)  # a running minimum starts at infinity
        assert snapshot is not None
        facts = snapshot.facts | {"named": [*self._part.named_arrays()]}
        # Later items change the units' numpy arrays before it is written.
        return Snapshot(facts, {key: values.copy() for key, values in snapshot.tensors.items()})

    def require_room_for(self, snapshot: Snapshot) -> None:
        if missing := [name for name in snapshot.facts["named"] if name not in self._part.carried.named]:
            raise GraphError(
                f"it can't be resumed, since it made the Array {missing[0]} for an earlier item. Make its "
                "Arrays before the run, or keep numpy arrays in an OnHost stage, and start in another folder."
            )

    def restore(self, snapshot: Snapshot) -> None:
        self._checkpointer.restore(snapshot)
        self.first_mark = self.mark()

    def changed(self) -> str | None:
        if self._reads_its_output:
            return f"{self.unit.path}/output"
        now = self._captured()
        progress, first = (snapshot.facts["checkpoint"]["progress"] for snapshot in (now, self._first))
        if self._part.carried.arrays or progress != first:
            return self.unit.path
        return next((key.replace(VARIABLES, self.unit.path, 1) for key in self._changed_keys(now)), None)

    def _changed_keys(self, now: Snapshot) -> list[str]:
        facts = now.facts["checkpoint"]
        arrays = (key for key, values in now.tensors.items() if not _same(values, self._first.tensors.get(key)))
        keys = [*facts["values"], *arrays]
        kept = [key for key in keys if variable_of(key) or key.rpartition("/")[2] not in ("output", "draws")]
        return [*kept, *facts["unkept"]]

    def watch_outputs(self) -> None:
        """An output is state if it is read before it is written again, as a running sum is."""
        reshapings = Array.reshapings[0]

        def noted(values: Values) -> Values:
            # Checkpoints read it too, and so does refitting a unit to another shape.
            self._reads_its_output |= Array.reshapings[0] == reshapings and not self._part.is_being_read
            return values

        if not isinstance(self.unit, CompiledUnit | HostUnit | Workflow):
            for array in (array for array in self._outputs if array.allocated):
                array.compact(partial(noted, array.peek()))

    def _is_rewritten(self, holder: object, array: Array | Values, is_new: bool) -> bool:
        """Only a trace shows that a unit doesn't add to its output."""
        return isinstance(holder, CompiledUnit) and isinstance(array, Array) and array in self._outputs


class Part(Workflow):
    """Shows a checkpoint one unit, and the arrays that its trace carries on, wherever those are held."""

    TRANSIENT = ("is_being_read",)
    is_being_read = False

    def __init__(self, unit: Unit) -> None:
        super().__init__()
        self._units = [unit, *unit.walk()] if isinstance(unit, Workflow) else [unit]
        carried = [array for own in self._units for array in _carried_by(own)]
        # The next item's trace may carry other arrays, so a checkpoint meets them by name first.
        self.carried = SimpleNamespace(named=self.named_arrays(), arrays=carried)

    @property
    def unit(self) -> Unit:
        return self._units[0]

    def carries_arrays(self) -> bool:
        return bool(self.carried.named or self.carried.arrays)

    def named_arrays(self) -> dict[str, Array]:
        unit = self.unit
        function = unit.function if isinstance(unit, Stage) else getattr(unit, "forward", None)
        return _writable_arrays(function) if isinstance(unit, TracedUnit) and function else {}

    @contextmanager
    def being_read(self) -> Iterator[None]:
        self.is_being_read = True
        try:
            yield
        finally:
            self.is_being_read = False

    def walk(self) -> Iterator[Unit]:
        return iter(self._units)

    def wait_for_workers(self) -> None:
        if (workflow := self.unit.workflow) is not None:
            workflow.wait_for_workers()


def draw_counters(unit: Unit) -> list[Array]:
    """The arrays that its random values follow from."""
    return [array for name, array in state_of(unit).items() if name.rpartition("/")[2] == "draws"]


def _carried_by(unit: Unit) -> list[Array]:
    """What a firing both reads and writes."""
    if not isinstance(unit, TracedUnit) or not hasattr(unit, "device"):
        return []
    if isinstance(firing := wiring(unit).program, Firing):
        read, written, _ = firing.plan.current.recorded
        if {*read}.isdisjoint(written):
            return []
    trace = Trace(Options(unit.device))
    with trace.at(unit):
        unit.trace_firing(trace, training=False)
    operations = [node.op for node in trace.finish().nodes]
    loaded = {op.array for op in operations if isinstance(op, Load)} - {*draw_counters(unit)}
    return [op.array for op in operations if isinstance(op, Store) and op.array in loaded]


def _writable_arrays(function: Callable[..., Any]) -> dict[str, Array]:
    """What a traced function that calls `write` can reach, by names such as "sums['left']"."""
    reach = reach_of(function)
    if not reach.mentions("write"):
        return {}
    found = [(place.label, place.reader()()) for place in reach.places]
    arrays: dict[str, Array] = {}
    for label, value in [*found, ("arguments", getattr(function, "args", ()))]:
        for array in _arrays_in(value) if isinstance(value, Array | tuple) else ():
            name = label
            while name in arrays:
                name += "'"
            arrays[name] = array
    return arrays


def _runs_users_code(unit: Unit) -> bool:
    """At each firing, and not only while it is traced."""
    if isinstance(unit, TracedUnit):
        return overrides(unit, CompiledUnit, "run", "numpy_run", "ocl_run", "cuda_run")
    return isinstance(unit, OnHost | CompiledUnit) or not is_ours(type(unit).__module__) or bool(state_of(unit))


def _arrays_in(tree: Any) -> list[Array]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Array)]


def _same(values: Values, other: Values | None) -> bool:
    return other is not None and np.array_equal(values, other, equal_nan=True)
