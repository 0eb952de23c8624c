"""Running a graph: passing signals from the start point until the end point fires."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, TypedDict

from veles_lite.errors import GraphError, VelesError
from veles_lite.flow.graph import listing, loop_heads
from veles_lite.flow.stretches import Round, Stretches
from veles_lite.flow.unit import Repeater, Unit, wiring
from veles_lite.flow.workers import Workers


class Signals(TypedDict):
    """Where a run stands between two rounds, by units' names."""

    ready: list[str]
    heard: dict[str, list[str]]
    """Those that wait for more sources, and the ones that have signalled."""


Actions = Callable[[int], tuple[Sequence[Callable[[], None]], int]]
"""For a round's number: what to call for each unit, and how many later rounds may go by without those calls."""


Heard = dict[int, frozenset[int]]
"""By their places: the units that wait for more sources, and the sources that have signalled."""
Outcome = Literal["fired", "skipped", "blocked"]
_SPARE_TURNS = 4096


@dataclass(eq=False, slots=True)
class _Turn:
    """A moment in a round, with all the signals that are under way.

    A turn remembers the one that followed it for each state of its unit's gates, so most rounds only walk these.
    """

    ready: frozenset[int]
    heard: Heard
    later: frozenset[int] = frozenset()
    """The units that are signalled for the next round."""
    came_from: tuple[_Turn, Outcome] | None = None
    place: int = -1
    """In the firing order, of the unit whose turn it is. At a round's end there is none."""
    gates: Any = None
    if_fired: _Turn | None = None
    if_skipped: _Turn | None = None
    if_blocked: _Turn | None = None
    ended: Round = Round((), (), ())  # noqa: RUF009
    """The round that ends here, which the remaining fields describe too."""
    ends_the_run: bool = False
    is_steady: bool = False
    """Whether it has left the signals as it found them."""
    next_round: _Turn | None = None


class Schedule:
    """Fires units in rounds. Within a round they go in a fixed order; a signal that closes a loop waits
    for the next round, so a side branch always runs before its loop goes round again.
    """

    def __init__(self, order: Sequence[Unit], end: Unit) -> None:
        self.order = list(order)
        place = {unit: index for index, unit in enumerate(order)}
        self._end = place[end]
        self._targets = [[place[target] for target in wiring(unit).targets] for unit in order]
        self._needed = [1 if isinstance(unit, Repeater) else len(wiring(unit).sources) for unit in order]
        self.workers, self._stretches = Workers(self.order), Stretches()
        self.last_round = Round((), (), ())
        self._forget_turns()

    def run(
        self,
        actions_of: Actions,
        first: Signals | None = None,
        between_steps: Callable[[Callable[[], Signals]], None] | None = None,
    ) -> Round | None:
        """Run to the end point, from the start point or the `first` signals. If that takes one round, return it.

        `between_steps` is called whenever only outermost loops are about to go round again, except within a stretch.
        It gets a function that gives the signals.
        """
        turn = self._first_turn
        if first:
            place = {unit.name: index for index, unit in enumerate(self.order)}
            heard = {place[name]: frozenset(place[s] for s in own) for name, own in first["heard"].items()}
            turn = self._start(frozenset(place[name] for name in first["ready"]), heard)
        if not self.workers.threaded:
            return self._fire(actions_of, turn, between_steps)
        with self.workers.working():
            return self._fire(actions_of, turn, between_steps)

    def _fire(
        self, actions_of: Actions, turn: _Turn, between_steps: Callable[[Callable[[], Signals]], None] | None
    ) -> Round | None:
        threaded, stretches, number = self.workers.threaded, self._stretches, 0
        while True:
            actions, most = actions_of(number)
            while (place := turn.place) >= 0:
                if threaded:
                    self.workers.before(place)
                if turn.gates.gate_block:
                    turn = turn.if_blocked or self._follow(turn, "blocked")
                elif turn.gates.gate_skip:
                    turn = turn.if_skipped or self._follow(turn, "skipped")
                else:
                    try:
                        if threaded and place in threaded:
                            self.workers.start(place, actions[place])
                        else:
                            actions[place]()
                    except VelesError as error:
                        error.where = error.where or str(self.order[place])
                        raise
                    turn = turn.if_fired or self._follow(turn, "fired")
            if turn.ends_the_run:
                return None if number else turn.ended
            end, turn = turn, turn.next_round or self._next_round(turn)
            self.last_round = end.ended
            if between_steps is not None and end.later <= self._loop_heads:
                between_steps(partial(self._signals, turn))
            if not number:
                stretches.start_over()
                self._on_the_host.clear()
            number += 1
            if stretches.is_timing or end not in self._on_the_host:
                number += stretches.follow(end.ended, most if end.is_steady else 0)
                if not stretches.is_timing:
                    self._on_the_host.add(end)

    def _follow(self, turn: _Turn, outcome: Outcome) -> _Turn:
        """Work out the next turn, and remember it."""
        place, ready, heard, later = turn.place, {*turn.ready} - {turn.place}, {**turn.heard}, {*turn.later}
        for target in () if outcome == "blocked" else self._targets[place]:
            if self._needed[target] > 1:
                heard[target] = heard.get(target, frozenset()) | {place}
                if len(heard[target]) < self._needed[target]:
                    continue
                del heard[target]
            (ready if target > place else later).add(target)
        following = self._completed(_Turn(frozenset(ready), heard, frozenset(later), (turn, outcome)))
        setattr(turn, f"if_{outcome}", following)
        return following

    def _next_round(self, end: _Turn) -> _Turn:
        if not end.later:
            self.workers.wait()
            raise self._stalled(end.heard, end.ended.blocked)
        end.next_round = self._start(end.later, end.heard)
        return end.next_round

    def _start(self, ready: frozenset[int], heard: Heard) -> _Turn:
        key = ready, frozenset(heard.items())
        if key not in self._starts:
            self._starts[key] = self._completed(_Turn(ready, heard))
        return self._starts[key]

    def _completed(self, turn: _Turn) -> _Turn:
        self._turn_count += 1
        if self._turn_count > _SPARE_TURNS + 16 * len(self.order):  # many gates allow ever new paths
            self._forget_turns()
        if turn.ready:
            turn.place = min(turn.ready)
            turn.gates = wiring(self.order[turn.place])
            return turn
        units: dict[Outcome, list[Unit]] = {"fired": [], "skipped": [], "blocked": []}
        start = turn
        while start.came_from is not None:
            start, outcome = start.came_from
            units[outcome].append(self.order[start.place])
            turn.ends_the_run |= start.place == self._end and outcome != "blocked"
        turn.ended = Round(*(tuple(reversed(own)) for own in units.values()))
        turn.is_steady = turn.later == start.ready and not (turn.heard or start.heard)
        return turn

    def _forget_turns(self) -> None:
        self._starts: dict[object, _Turn] = {}
        self._on_the_host: set[_Turn] = set()
        """The ends of this run's rounds that no stretch can repeat."""
        self._turn_count = 0
        self._first_turn = self._start(frozenset([0]), {})

    @cached_property
    def _loop_heads(self) -> set[int]:
        return {*map(self.order.index, loop_heads(self.order))}

    def _signals(self, turn: _Turn) -> Signals:
        names = [str(unit.name) for unit in self.order]
        waiting = {names[index]: [names[source] for source in own] for index, own in turn.heard.items()}
        return {"ready": [names[index] for index in sorted(turn.ready)], "heard": waiting}

    def _stalled(self, heard: Heard, blocked: Sequence[Unit]) -> GraphError:
        facts = [f"{unit} was blocked by its gate_block" for unit in blocked]
        for index in sorted({*heard, self._end}):
            unit, signalled = self.order[index], {self.order[source] for source in heard.get(index, ())}
            if unit not in blocked:
                facts.append(f"{unit} waited for {listing(s for s in wiring(unit).sources if s not in signalled)}")
        return GraphError(f"The run stopped before its end point: {'; '.join(facts)}.")
