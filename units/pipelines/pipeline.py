"""The pipeline: a workflow that takes items from a source, through stages, to a sink."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, Literal

from veles_lite import settings
from veles_lite.array import Array
from veles_lite.devices.device import Device
from veles_lite.errors import DeviceError, GraphError, VelesError, spelt
from veles_lite.flow.gates import Bool
from veles_lite.flow.placement import Placement
from veles_lite.flow.schedule import Actions
from veles_lite.flow.traced import CompiledUnit
from veles_lite.flow.unit import Repeater, Unit, wiring
from veles_lite.flow.workflow import Workflow
from veles_lite.selection import with_fallback
from veles_lite.units.parallel.launcher import world
from veles_lite.units.pipelines.chain import Chain
from veles_lite.units.pipelines.folder import opened
from veles_lite.units.pipelines.identity import Identity
from veles_lite.units.pipelines.keeper import draw_counters
from veles_lite.units.pipelines.progress import Tally, shown
from veles_lite.units.pipelines.selection import Selection, key_hash
from veles_lite.units.pipelines.sink import Sink
from veles_lite.units.pipelines.source import Source
from veles_lite.units.pipelines.stream import Rules, StoppedError, Stream
from veles_lite.units.training.signals import HeldSignals
from veles_lite.units.training.status import reporting_status


class Loop(Repeater):
    """Waits for the next item, or sets `done`."""

    IS_BOOKKEEPING = True
    TRANSIENT = ("done",)

    def __init__(self) -> None:
        super().__init__(name="loop")
        self.done = Bool()
        self.advance: Callable[[], bool]

    def run(self) -> None:
        self.done.value = not self.advance()


class Pipeline(Workflow):
    """Takes each item of a `Source` through stages to a `Sink`. Reading, computing and writing overlap.

    Args:
        stages: A `Source`, then any functions of `ops`, units, layers and loaded models, then a `Sink`.
        on_error: Whether an item that fails stops the run, or is skipped. Either way, `run` raises in the end.

    Examples:
        >>> source = Source([2, 3], lambda size: np.ones(size, np.float32))
        >>> Pipeline(source, lambda x: (2 * x).sum(), Sink(lambda size, total: {"total": total})).run()
        {"item": "2", "total": 4.0}
        {"item": "3", "total": 6.0}
    """

    TRANSIENT = ("source", "sink", "stages", "out", "resume", "snapshot_seconds", "settings", "console", "tally")

    def __init__(self, *stages: Any, on_error: Literal["stop", "skip"] = "stop", name: str | None = None) -> None:
        super().__init__(name=name)
        if len(stages) < 2 or not (isinstance(stages[0], Source) and isinstance(stages[-1], Sink)):
            raise GraphError(
                "A Pipeline starts with a Source and ends with a Sink: Pipeline(Source(...), ..., Sink())."
            )
        self.on_error = settings.choice("on_error", on_error, ("stop", "skip"))
        self.source, self.sink, self._loop = stages[0], stages[-1], Loop()
        self._chain = Chain(self.source.link_from(self._loop), stages[1:-1], self.sink)
        self.stages = self._chain.stages
        """The unit of each stage between the source and the sink."""
        self._loop.link_from(self.start_point, self.source)  # not from the sink, so that a gate may block an item
        self.end_point.link_from(self._loop)
        self.source.gate_block, self.end_point.gate_block = self._loop.done, ~self._loop.done
        self.out: str | Path | None = None
        self.resume, self.snapshot_seconds = False, 300.0
        self.settings: dict[str, object] = {}
        self.console: Any = None
        self.tally = Tally()
        self._uninitialized: dict[Unit, None] = {}
        self._stream: Stream | None = None
        self._identity = Identity(self)
        self._spent_items: object = None
        self._counters: list[Array] = []
        self._repeats: Counter[str] = Counter()

    def run(self, out: str | Path | None = None, *, resume: bool = False) -> None:
        """Do all items, on the device that it was initialized on, or else on "auto".

        Args:
            out: A folder for `results.jsonl`. Without one, the lines are printed.
            resume: Go on with the run in `out`, and do only the items that have no line there.
        """
        out, resume, ranks = self.out if out is None else out, resume or self.resume, world()
        if resume and out is None:
            raise VelesError(f"Resuming needs a folder: {spelt('out=', '--out DIR')}.")
        if self.source.items is self._spent_items:
            raise GraphError(f"{self.source}: an earlier run has read ahead in its iterator. Give it a new one.")
        if not wiring(self).ready:
            self.initialize(ranks.as_device("auto"))
        self._take_up_gates()
        signals = HeldSignals()
        rules = Rules(self.on_error == "skip", self.snapshot_seconds, ranks.size > 1, lambda: bool(signals.number))
        with ranks.together(), signals.holding(), ExitStack() as stack:
            folder = None
            if out is not None:
                stack.enter_context(self._identity.around_a_run())
                folder = stack.enter_context(opened(Path(out).expanduser(), resume, self._identity, ranks))
            selection = Selection(self.source, folder.done if folder else None, ranks)
            stream = Stream(self.source, selection.jobs(), self.sink, folder, rules)
            stack.enter_context(closing(stream))
            self.tally = Tally(stream, selection.remaining, 1 if folder else ranks.size)
            if folder and ranks.leads:
                stack.enter_context(reporting_status(self, folder.path, self.settings, self.tally))
            with shown(self.tally, self.console if ranks.leads else None):
                self._run_items(stream)
                counts, named = zip(*ranks.gathered((stream.failure_count, stream.failures)), strict=True)
                stream.journal.append([])  # counts the lines of the ranks that ended later
            if stream.is_exhausted:
                self._spent_items = None
            if sum(counts):
                ranks.stop_together()
                raise VelesError(_failures_text(sum(counts), [*named], folder is not None, ranks.leads))

    def stop(self) -> None:
        """Take no more items, and end the run once those under way are written. Any thread may call it."""
        if (stream := self._stream) is not None:
            stream.has_ended = True

    def run_into(self, out: Path, resume: bool, snapshot_seconds: float) -> None:
        self.snapshot_seconds = snapshot_seconds
        self.run(out, resume=resume)

    def _run_items(self, stream: Stream) -> None:
        self._stream, self._repeats = stream, Counter()
        self._has_workers = any(unit.THREADED for unit in self.units)
        self._loop.advance, self.source.take, self.sink.put = partial(self._advance, stream), stream.take, stream.put
        if isinstance(self.source.items, Iterator):
            self._spent_items = self.source.items
        self._follow([unit for unit in self.units if unit not in self._uninitialized])
        try:
            while not self._run_to_the_end(stream):
                for bypass in self._chain.bypasses.values():
                    bypass.is_skipping = True
                self.first_signals = {"ready": [str(self._loop.name)], "heard": {}}
        finally:
            self.first_signals = self._stream = None
            del self._loop.advance, self.source.take, self.sink.put

    def _run_to_the_end(self, stream: Stream) -> bool:
        """False if an item has failed."""
        try:
            super().run()
        except Exception as error:
            if stream.job is not None:
                if isinstance(error, GraphError | DeviceError):
                    stream.abort(error)
                else:
                    stream.fail(error, self.source if error is stream.job.error else _unit_that_raised(error, self))
                return False
            if not isinstance(error, StoppedError):
                raise
        else:
            return True
        raise stream.error or KeyboardInterrupt  # a signal itself acts once all is closed

    def _advance(self, stream: Stream) -> bool:
        if self._has_workers:
            self.wait_for_workers()  # so that their errors are this item's
        if stream.advance():
            if self._counters:
                self._seed_draws(self._counters)
            return True
        if stream.error is not None or stream.is_signalled:
            raise StoppedError
        stream.state.restore_idle([*self._uninitialized])
        return False

    def _seed_draws(self, counters: list[Array]) -> None:
        """An item's random values follow from its key, so they don't depend on the other items, or on ranks."""
        if self._stream is None or (job := self._stream.job) is None:
            return
        if job.draws is None:
            job.draws = key_hash(f"{self._repeats[job.key]} {job.key}")
            if not self._stream.has_unique_keys:
                self._repeats[job.key] += 1
        for counter in counters:
            counter.write([job.draws])

    def _take_up_gates(self) -> None:
        if wiring(self.source).gate_skip is not None or self.source.gate_block is not self._loop.done:
            raise GraphError(f"{self.source} can't have a gate. Filter its items, or put the gate on a later unit.")
        if bypasses := self._chain.add_bypasses():
            self._uninitialized |= dict.fromkeys(bypasses)
            self._survey()
            self.follow_links()

    # Only an item has a shape, and after a stage on the host only one that has come so far. So each unit is
    # initialized as it first fires, together with those that it may be fused with.

    def _initialize_units(self, placement: Placement, order: list[Unit]) -> None:
        super()._initialize_units(placement, [])
        self._uninitialized = dict.fromkeys(order)

    def _initialized_units(self) -> Iterator[Unit]:
        return iter(())

    def _actions(self, order: list[Unit]) -> Actions:
        actions_of, bypasses, is_new = super()._actions(order), self._chain.bypasses, self._uninitialized.__contains__

        def with_first_firings(number: int) -> tuple[Sequence[Callable[[], None]], int]:
            if not special:
                return actions_of(number)
            actions = [*actions_of(number)[0]]
            for place, unit in special:
                if unit in bypasses:
                    actions[place] = partial(bypasses[unit].around, actions[place])
                if is_new(unit):
                    actions[place] = partial(self._first_firing, unit, actions[place])
                if unit.THREADED:  # its first firing, which initializes it, stays on this thread
                    threaded.discard(place) if is_new(unit) else threaded.add(place)
            special[:] = [(place, unit) for place, unit in special if unit in bypasses or is_new(unit)]
            return actions, 0

        assert self._schedule is not None
        threaded = self._schedule.workers.threaded
        threaded.update(place for place, unit in enumerate(order) if unit.THREADED)
        # The end point fires once, and needs no initializing.
        special = [(place, unit) for place, unit in enumerate(order) if unit is not self.end_point]
        return with_first_firings

    def _first_firing(self, unit: Unit, action: Callable[[], None]) -> None:
        if unit in self._uninitialized:
            group = _fusible_run(unit, [*self._uninitialized])
            with_fallback(self.device, partial(self._initialize_group, group))
            for member in group:
                del self._uninitialized[member]
            self._follow(group)
        action()
        self._chain.follow_output(unit)

    def _initialize_group(self, group: list[Unit], device: Device) -> None:
        placement = self.placement if device is self.device else Placement(device)
        super()._initialize_units(placement, group)
        self._finish([unit for member in group for unit in _with_inner_units(member)])

    def _follow(self, units: list[Unit]) -> None:
        """Keeps these units' state, and seeds their random values."""
        assert self._stream is not None
        self._stream.keep_state_of([unit for unit in units if unit not in (self._loop, self.source, self.sink)])
        counters = [array for unit in units for own in _with_inner_units(unit) for array in draw_counters(own)]
        self._counters = [*dict.fromkeys(self._counters + counters)]
        if counters:
            self._seed_draws(counters)


def _with_inner_units(unit: Unit) -> list[Unit]:
    return [unit, *unit.walk()] if isinstance(unit, Workflow) else [unit]


def _fusible_run(first: Unit, order: list[Unit]) -> list[Unit]:
    group = [first]
    for unit in order[order.index(first) + 1 :]:
        are_traced = isinstance(unit, CompiledUnit) and isinstance(group[-1], CompiledUnit)
        if not are_traced or [*wiring(unit).sources] != group[-1:]:
            break
        group.append(unit)
    return group


def _unit_that_raised(error: Exception, pipeline: Pipeline) -> Unit:
    """The innermost one whose method the error came through."""
    found, traceback = Unit(), error.__traceback__
    while traceback is not None:
        if isinstance(unit := traceback.tb_frame.f_locals.get("self"), Unit) and unit.workflow is pipeline:
            found = unit
        traceback = traceback.tb_next
    return found if found.workflow else pipeline


def _failures_text(count: int, named: list[list[str]], can_resume: bool, in_full: bool) -> str:
    lines = [f"  {message}" for messages in named for message in messages]
    advice = f" {spelt('resume=True', '--resume')} tries them again." if can_resume else ""
    more = [f"  and {count - len(lines):,} more"] if count > len(lines) else []
    return "\n".join([f"{count:,} of the items failed.{advice}", *(lines + more if in_full else [])])
