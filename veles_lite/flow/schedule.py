"""Running a graph: passing signals from the start point until the end point fires."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from heapq import heapify, heappop, heappush
from typing import TypedDict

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


class Schedule:
    """Fires units in rounds. Within a round they go in a fixed order; a signal that closes a loop waits
    for the next round, so a side branch always runs before its loop goes round again.
    """

    def __init__(self, order: Sequence[Unit], end: Unit) -> None:
        self.order = list(order)
        place = {unit: index for index, unit in enumerate(order)}
        self._end, self._wirings = place[end], [*map(wiring, order)]
        self._targets = [[place[target] for target in wiring(unit).targets] for unit in order]
        self._needed = [1 if isinstance(unit, Repeater) else len(wiring(unit).sources) for unit in order]
        self.workers, self._stretches = Workers(self.order), Stretches()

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
        place = {unit.name: index for index, unit in enumerate(self.order)} if first else {}
        ready = sorted(place[name] for name in first["ready"]) if first else [0]
        heard = {place[name]: {place[s] for s in own} for name, own in first["heard"].items()} if first else {}
        with self.workers.working() if self.workers.threaded else nullcontext():
            return self._fire(actions_of, ready, heard, between_steps)

    def _fire(
        self,
        actions_of: Actions,
        ready: list[int],
        heard: dict[int, set[int]],
        between_steps: Callable[[Callable[[], Signals]], None] | None,
    ) -> Round | None:
        order, wirings, targets, needed = self.order, self._wirings, self._targets, self._needed
        threaded, ended, number = self.workers.threaded, False, 0
        self._stretches.start_over()
        while True:
            actions, most = actions_of(number)
            first = None if heard else {*ready}
            next_round: set[int] = set()
            fired: list[Unit] = []
            skipped: list[Unit] = []
            blocked: list[Unit] = []
            last = -1
            while ready:
                index = heappop(ready)
                if index == last:  # a Repeater that was signalled twice in one round
                    continue
                last, unit, gates = index, order[index], wirings[index]
                if threaded:
                    self.workers.before(index)
                if gates.gate_block:
                    blocked.append(unit)
                    continue
                if gates.gate_skip:
                    skipped.append(unit)
                else:
                    fired.append(unit)
                    try:
                        if index in threaded:
                            self.workers.start(index, actions[index])
                        else:
                            actions[index]()
                    except VelesError as error:
                        error.where = error.where or str(unit)
                        raise
                if index == self._end:
                    ended = True
                for target in targets[index]:
                    if needed[target] > 1:
                        heard.setdefault(target, set()).add(index)
                        if len(heard[target]) < needed[target]:
                            continue
                        del heard[target]
                    if target > index:
                        heappush(ready, target)
                    else:
                        next_round.add(target)
            this_round = Round(tuple(fired), tuple(skipped), tuple(blocked))
            if ended:
                return None if number else this_round
            if not next_round:
                self.workers.wait()
                raise self._stalled(heard, blocked)
            ready = list(next_round)
            heapify(ready)
            if between_steps is not None and next_round <= self._loop_heads:
                between_steps(partial(self._signals, ready, heard))
            number += 1 + self._stretches.follow(this_round, most if next_round == first and not heard else 0)

    @cached_property
    def _loop_heads(self) -> set[int]:
        return {*map(self.order.index, loop_heads(self.order))}

    def _signals(self, ready: list[int], heard: dict[int, set[int]]) -> Signals:
        names = [str(unit.name) for unit in self.order]
        waiting = {names[index]: [names[source] for source in own] for index, own in heard.items()}
        return {"ready": [names[index] for index in ready], "heard": waiting}

    def _stalled(self, heard: dict[int, set[int]], blocked: list[Unit]) -> GraphError:
        facts = [f"{unit} was blocked by its gate_block" for unit in blocked]
        for index in sorted({*heard, self._end}):
            unit, signalled = self.order[index], {self.order[source] for source in heard.get(index, ())}
            if unit not in blocked:
                facts.append(f"{unit} waited for {listing(s for s in wiring(unit).sources if s not in signalled)}")
        return GraphError(f"The run stopped before its end point: {'; '.join(facts)}.")
