"""Running a graph: passing signals from the start point until the end point fires."""

from collections.abc import Callable, Iterator, Sequence
from heapq import heapify, heappop, heappush

from veles_lite.errors import GraphError, VelesError
from veles_lite.flow.graph import listing
from veles_lite.flow.unit import Repeater, Unit, wiring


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

    def run(self, rounds: Iterator[Sequence[Callable[[], None]]]) -> None:
        """Run to the end point. `rounds` gives, for each round, what to call for each unit."""
        order, wirings, targets, needed = self.order, self._wirings, self._targets, self._needed
        heard: dict[int, set[int]] = {}
        ready, ended = [0], False
        for actions in rounds:
            next_round: set[int] = set()
            blocked: list[Unit] = []
            last = -1
            while ready:
                index = heappop(ready)
                if index == last:  # a Repeater that was signalled twice in one round
                    continue
                last, unit, gates = index, order[index], wirings[index]
                if gates.gate_block:
                    blocked.append(unit)
                    continue
                if not gates.gate_skip:
                    try:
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
            if ended:
                return
            if not next_round:
                raise self._stalled(heard, blocked)
            ready = list(next_round)
            heapify(ready)

    def _stalled(self, heard: dict[int, set[int]], blocked: list[Unit]) -> GraphError:
        facts = [f"{unit} was blocked by its gate_block" for unit in blocked]
        for index in sorted({*heard, self._end}):
            unit, signalled = self.order[index], {self.order[source] for source in heard.get(index, ())}
            if unit not in blocked:
                facts.append(f"{unit} waited for {listing(s for s in wiring(unit).sources if s not in signalled)}")
        return GraphError(f"The run stopped before its end point: {'; '.join(facts)}.")
