"""Replaying short epochs, in which Python's work between the passes would take most of the time.

An epoch of built-in units leaves the arrays' shapes, the plans' programs and the flags as it found them. So if all that
the traces and the gates read is as it was when the last epoch began, the next one would launch what that one did. A
replayed pass launches that at once, and its last round then fires only the units that work on the host.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from veles_lite.flow import stretches
from veles_lite.flow.checkpoint import state_of
from veles_lite.flow.schedule import Actions, Schedule
from veles_lite.flow.shortcuts import all_pass, stays
from veles_lite.flow.steady import Steady
from veles_lite.flow.stretches import Body, Launched, Round, can_run_unattended
from veles_lite.flow.unit import Unit, wiring
from veles_lite.kernels.series import Series
from veles_lite.transforms.conjunction import Check
from veles_lite.units.training.decision import Decision
from veles_lite.units.training.snapshotter import Snapshotter

Firings = Sequence[Callable[[], None]]


@dataclass
class _Rounds:
    """Rounds in a row that have launched the same."""

    ended: Round
    body: Body
    launched: Launched
    count: int

    @property
    def units(self) -> list[Unit]:
        return [*self.ended.fired, *self.ended.skipped, *self.ended.blocked]

    @property
    def steady_hooks(self) -> list[Steady]:
        """The other hooks have nothing to do in a round that repeats an earlier one."""
        return [hook for hook in self.launched.hooks if isinstance(hook, Steady)]

    def can_run_unattended(self) -> bool:
        programs, guards, _ = self.launched
        return can_run_unattended(programs, guards, [*self.steady_hooks, *self.body.steady])


@dataclass
class _Recording:
    """The rounds of one epoch."""

    train: list[_Rounds] = field(default_factory=list)
    validation: list[_Rounds] = field(default_factory=list)
    checks: list[Check] | None = None
    """That all stays as it was when the epoch began. They go by what the epoch before it had read."""
    checked: set[object] = field(default_factory=set)
    """The `parts` of that epoch."""

    def __iter__(self) -> Iterator[_Rounds]:
        return iter(self.train + self.validation)

    def parts(self) -> set[object]:
        return {part for own in self for part in (*own.units, *own.launched.programs, *own.launched.guards)}

    def following(self) -> _Recording:
        """Call this as the next epoch begins."""
        return _Recording(checks=_checks_of(self), checked=self.parts())


class ShortEpochs:
    """Records the epochs of a Training's schedule, and replays them."""

    def __init__(self, schedule: Schedule, snapshotter: Snapshotter) -> None:
        self.schedule, self._snapshotter, self._decision = schedule, snapshotter, snapshotter.recorder.decision
        self._loader = self._decision.loader
        self._recording: _Recording | None = None
        self._replay: _Replay | None = None

    def in_place_of(self, usual: Actions) -> Actions:
        """For a run that is about to begin."""
        self._recording, self._number, self._is_replaying = None, 0, False
        self._next_recording, self._wait = 0, 1  # in epochs. It doubles with each recording that is of no use.
        return partial(self._actions_of, usual)

    def _actions_of(self, usual: Actions, number: int) -> tuple[Firings, int]:
        loader, (actions, most) = self._loader, usual(number)
        if self._recording is not None:
            self._record(self._recording, number - self._number)
        self._number = number
        if loader.position != loader.samples or "test" in (loader.split, loader.next_split):
            return actions, most
        if loader.next_split == "train":
            self._begin_epoch(actions, is_watched=not most)
        if self._replay is not None and self._is_replaying:
            recorded = self._replay.train if loader.next_split == "train" else self._replay.validation
            # Validation is replayed only after training was. Or it would leave the arrays with the shapes of training.
            self._is_replaying = self._snapshotter.steady_firings() > 0 and recorded.may_run()
            if self._is_replaying:
                return recorded.run(), 0
        return actions, most

    def _begin_epoch(self, actions: Firings, *, is_watched: bool) -> None:
        loader, recorded = self._loader, self._recording
        self._recording, self._is_replaying, self._decision.state_arrays = None, False, ()
        if is_watched:
            return
        if recorded is not None and recorded.checks is not None:
            self._replay = _Replay.of(recorded, self._decision, self.schedule.order, actions)
            if self._replay is None:
                self._give_up()
        if self._replay is None:
            if loader.epoch >= self._next_recording:
                self._recording = _Recording() if recorded is None else recorded.following()
        elif self._number:  # a run's first steps put the optimizer's clocks right
            if self._replay.serves(actions):
                self._is_replaying = self._replay.is_short(loader.train_seconds)
                self._decision.state_arrays = self._replay.state_arrays
            else:
                self._give_up()

    def _record(self, recording: _Recording, count: int) -> None:
        """The last round, and the stretch that has repeated it."""
        ended = self.schedule.last_round
        own = recording.train if self._loader.training else recording.validation
        body = own[-1].body if own and own[-1].ended == ended else Body.of(ended)
        if body is None or body.nested or (launched := body.launched()) is None:
            self._give_up()
        elif own and own[-1].body is body and own[-1].launched == launched:
            own[-1].count += count
        else:
            own.append(_Rounds(ended, body, launched, count))

    def _give_up(self) -> None:
        self._recording = self._replay = None
        self._next_recording, self._wait = self._loader.epoch + self._wait, 2 * self._wait


class _Replay:
    """A recorded epoch, ready to run."""

    def __init__(self, recorded: _Recording, decision: Decision, order: Sequence[Unit], actions: Firings) -> None:
        assert recorded.checks is not None
        self._actions, self._is_unchanged = actions, all_pass(recorded.checks)
        self._length = sum(own.count for own in recorded) / sum(own.count for own in recorded.train)
        self.state_arrays = [array for layer in decision.layers for array in state_of(layer).values()]
        self.train = _Pass(recorded.train, decision, order, actions)
        self.validation = _Pass(recorded.validation, decision, order, actions)

    @classmethod
    def of(cls, recorded: _Recording, decision: Decision, order: Sequence[Unit], actions: Firings) -> _Replay | None:
        is_short = decision.loader.train_seconds < stretches.SECONDS
        if is_short and recorded.parts() <= recorded.checked and all(map(_Rounds.can_run_unattended, recorded)):
            return cls(recorded, decision, order, actions)
        return None

    def serves(self, actions: Firings) -> bool:
        return (actions is self._actions or actions == self._actions) and self._is_unchanged()

    def is_short(self, train_seconds: float) -> bool:
        """Signals, snapshots and progress wait for the end of a pass, as they do for that of a stretch."""
        return train_seconds * self._length < stretches.SECONDS


class _Pass:
    def __init__(self, recorded: list[_Rounds], decision: Decision, order: Sequence[Unit], actions: Firings) -> None:
        self._decision, self._series = decision, Series([(own.launched.programs, own.count) for own in recorded])
        self._firings = Counter[Steady]()
        for own in recorded:
            self._firings.update(dict.fromkeys(own.steady_hooks, own.count))
        fired, body = recorded[-1].ended.fired, recorded[-1].body
        before, launching = fired[: fired.index(decision)], {*body.launching}
        self._ends_at_the_decision = launching <= {*before}
        self._first = [unit for unit in before if isinstance(unit, Steady) and unit not in launching]
        self._last_round = [_nothing if unit in launching else run for unit, run in zip(order, actions, strict=True)]

    def may_run(self) -> bool:
        """In validation, metrics take each batch, and a callback may change what comes after the decision."""
        decision = self._decision
        if decision.loader.next_split == "validation" and (decision.metrics or not self._ends_at_the_decision):
            return False
        return all(hook.steady_firings() >= count for hook, count in self._firings.items())

    def run(self) -> Firings:
        """Launches all its rounds, and gives what is left to do in the last."""
        self._decision.loader.skip_a_pass()
        for unit in self._first:
            unit.run()
        for hook, count in self._firings.items():
            hook.skip_firings(count)
        self._series.run()
        return self._last_round


def _checks_of(recorded: _Recording) -> list[Check] | None:
    """That nothing changes by which an epoch's programs were chosen, or to which they are bound."""
    checks: list[Check] = []
    for guards in {guards: None for own in recorded for guards in own.launched.guards}:
        if (found := guards.checks_as_things_stand()) is None:
            return None
        checks += found
    for own in {wiring(unit): None for rounds in recorded for unit in rounds.units}:
        checks += [stays(own, "program"), stays(own, "gate_block"), stays(own, "gate_skip")]
        gates = [gate for gate in (own.gate_block, own.gate_skip) if gate is not None]
        if not all(gate.is_plain() for gate in gates):
            return None
        checks += [stays(flag, "value") for gate in gates for flag in gate.flags()]
    programs = {program: None for own in recorded for program in own.launched.programs}
    arrays = {array: None for program in programs for array in (*program.inputs, *program.outputs)}
    return [*checks, *(stays(program, "bound") for program in programs), *(stays(own, "generation") for own in arrays)]


def _nothing() -> None:
    pass
