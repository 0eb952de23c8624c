"""Running a workflow for a few rounds, and collecting what each unit writes.

After a unit has fired, its arrays get the reference's values. So each unit is judged on the right inputs, and rounding
errors don't grow from step to step.
"""

import copy
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from veles_lite.array import Array, Values
from veles_lite.devices.device import Device, NumpyDevice
from veles_lite.errors import BadFormatError, MismatchError, blame
from veles_lite.flow.accelerated import AcceleratedUnit
from veles_lite.flow.plan import Firing
from veles_lite.flow.traced import CompiledUnit, work_of
from veles_lite.flow.unit import Unit, wiring
from veles_lite.flow.workflow import Workflow
from veles_lite.selection import as_device
from veles_lite.testing.dry_runs import DryRuns
from veles_lite.testing.inputs import feed
from veles_lite.testing.jit_calls import JitCalls
from veles_lite.testing.subject import Label, Run, Subject
from veles_lite.testing.units import fire, public_arrays
from veles_lite.trees import leaves_of
from veles_lite.units.optimizers.optimizer import Optimizer

_FEWEST_TURNS = 3
# A unit behind a gate, or after an inner loop, is waited for so many turns.
_MOST_TURNS = 30

_Written = dict[str, Values]


class _End(BaseException):
    """Ends a run. A pipeline would take an Exception for one item's failure, and go on."""


class WholeWorkflow(Subject):
    def __init__(self, make: Callable[[], Unit], firings: int) -> None:
        self._make, self._firings, self._is_unfused = make, firings, False
        self._dry_runs = DryRuns(max(firings, _FEWEST_TURNS))
        self._script: list[tuple[str, _Written]] | None = None
        """The reference's firings, each with what it wrote."""
        self._jit_calls: JitCalls | None = None
        """They are compared if no unit writes an Array."""

    def observe(self, run: Run) -> None:
        if self._jit_calls is None:
            self._observe_units(run)
        if not run.results and self._jit_calls is None:
            with self._dry_runs.of(flow := self._made(numpy := NumpyDevice(), run), numpy):
                self._jit_calls = JitCalls(flow, self._firings)
        if self._jit_calls is not None:
            self._jit_calls.observe(run)
        if not run.results:
            raise BadFormatError(
                f"no unit of {self.name} writes a public Array or calls a jit function, so there is nothing to compare."
            )

    def _made(self, device: Device, run: Run) -> Workflow:
        flow = feed(self._make(), device, run.inputs)
        assert isinstance(flow, Workflow)
        return flow

    def _observe_units(self, run: Run) -> None:
        flow = self._made(run.device, run)
        with self._dry_runs.of(flow, run.device):
            self._initialize(flow, run)
            self.name, units = str(flow), [flow, *flow.walk()]
            if not any(isinstance(unit, AcceleratedUnit) or _holds_an_array(unit) for unit in units):
                return
            observer = _Reference(run, units, self._firings) if self._script is None else _Follower(run, self._script)
            for unit in units:
                wiring(unit).around_firings = observer.around
            with suppress(_End):
                for _ in range(self._firings):
                    flow.run()
                    if max(observer.counts.values(), default=0) >= self._firings:
                        break
        if observer.error is not None:
            raise observer.error
        self._script = observer.finish()
        if isinstance(observer, _Reference):
            self.unreached = [str(unit) for unit in units if unit in observer.waiting]

    def unit_by_unit(self) -> Subject | None:
        if self._jit_calls is not None:
            return None
        unfused = copy.copy(self)
        unfused._is_unfused, unfused._script = True, None  # noqa: SLF001
        return unfused

    def _initialize(self, flow: Workflow, run: Run) -> None:
        for unit in [flow, *flow.walk()]:
            if (own := wiring(unit).own_device) not in (None, "auto", run.device.backend):
                wiring(unit).own_device = run.place(as_device(own or run.device))
        if self._is_unfused:
            flow.fuse = False
        flow.initialize(run.device)


class _Observer:
    def __init__(self, run: Run) -> None:
        self._run, self.counts = run, Counter[Unit]()
        self.error: Exception | None = None

    def around(self, unit: Unit, action: Callable[[], None]) -> None:
        if isinstance(unit, Workflow):
            action()
            return
        try:
            with blame(f"{unit} on {self._run.device.backend}"):
                self._follow(unit, action)
        except Exception as error:
            self.error = error
            raise _End from None

    def _follow(self, unit: Unit, action: Callable[[], None]) -> None:
        raise NotImplementedError

    def _fire(self, unit: Unit, action: Callable[[], None]) -> Label:
        """Gives the label of this firing, with no array's name yet."""
        fire(unit, action)
        self.counts[unit] += 1
        return Label(str(unit), self.counts[unit] - 1, "")


class _Reference(_Observer):
    def __init__(self, run: Run, units: list[Unit], firings: int) -> None:
        super().__init__(run)
        self.waiting = {unit for unit in units if isinstance(unit, AcceleratedUnit)}
        self._turns = max(firings, _FEWEST_TURNS)
        self._script: list[tuple[str, _Written]] = []

    def _follow(self, unit: Unit, action: Callable[[], None]) -> None:
        if self.counts[unit] >= (max(self._turns, _MOST_TURNS) if self.waiting else self._turns):
            raise _End
        versions = {array: array.version for array in _arrays_of(unit).values()}
        label = self._fire(unit, action)
        self.waiting.discard(unit)
        changed = {name: array for name, array in _arrays_of(unit).items() if array.version != versions.get(array)}
        written = {name: array.peek() for name, array in changed.items() if not isinstance(array.elided, str)}
        self._script.append((unit.path, written))
        self._run.results |= {label._replace(array=name): values for name, values in written.items()}

    def finish(self) -> list[tuple[str, _Written]]:
        return self._script


class _Follower(_Observer):
    """Fires what the reference has fired."""

    def __init__(self, run: Run, script: list[tuple[str, _Written]]) -> None:
        super().__init__(run)
        self._script, self._place = script, 0
        self._due: dict[Array, tuple[Label, Values, bool]] = {}
        """What the region at hand has to write, the reference's values, and whether to compare them."""

    def _follow(self, unit: Unit, action: Callable[[], None]) -> None:
        if self._place == len(self._script):
            raise _End
        path, written = self._script[self._place]
        if path != unit.path:
            raise MismatchError(f"it fires where the reference fires {path}, so a gate differs.")
        self._place += 1
        label, arrays = self._fire(unit, action), _arrays_of(unit)
        own = wiring(unit).program
        region = own.region if isinstance(own, Firing) else [unit]
        # Adam makes a whole step of a gradient that is only rounding, so it must get the reference's.
        is_compared = not (isinstance(unit, Optimizer) and region[0] is not unit)
        for name in filter(arrays.__contains__, written):
            self._due[arrays[name]] = label._replace(array=name), written[name], is_compared
        if unit is region[-1]:
            self._settle()

    def _settle(self) -> None:
        readable = {array: due for array, due in self._due.items() if not isinstance(array.elided, str)}
        self._run.results |= {label: array.peek() for array, (label, _, compared) in readable.items() if compared}
        for array, (_, values, _) in readable.items():
            if array.elided is None and array.dtype.kind in "fc" and array.shape == values.shape:
                array.hold(values.astype(array.dtype))
        self._due = {}

    def finish(self) -> list[tuple[str, _Written]]:
        if self._place < len(self._script):
            raise MismatchError(f"the run ends where the reference fires {self._script[self._place][0]}.")
        return self._script


def _holds_an_array(unit: Unit) -> bool:
    return any(isinstance(leaf, Array) for leaf in leaves_of(vars(unit)))


def _arrays_of(unit: Unit) -> dict[str, Array]:
    """A backward pass writes its layer's."""
    layer = work_of(unit).traced_with() if isinstance(unit, CompiledUnit) else None
    return (public_arrays(layer) if layer else {}) | public_arrays(unit)
