"""Running one race: checking the answers, finding the peers' best modes, and timing those in turns."""

import importlib.util
import math
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.races.race import Lineup, Options, Race, Target, Timed, Way, Work

OURS = "veles-lite"
_TURN_SECONDS, _RACE_SECONDS, _FEWEST_TURNS = 0.04, 4, 3
_CLOSE = 1.3
"""A mode stays in the race if its heat took at most so many times the best one's."""


class DisagreementError(Exception):
    """A peer's answer isn't ours."""


@dataclass
class Times:
    name: str
    mode: str
    seconds: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass
class Result:
    name: str
    target: Target
    job: str = ""
    ours: Times | None = None
    peers: list[Times] = field(default_factory=list)
    """The fastest first."""
    missing: list[str] = field(default_factory=list)
    fault: str = ""
    failure: str = ""

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours."""
        return self.peers[0].median / self.ours.median if self.ours and self.peers else None

    @property
    def gap(self) -> float | None:
        """How many times as fast we must get to meet the target. It is None if the target's peer didn't run."""
        if self.ours is None:
            return None
        if self.target.seconds:
            return self.ours.median / self.target.seconds
        rivals = [peer.median for peer in self.peers if self.target.peer in (None, peer.name)]
        return self.ours.median * self.target.ratio / rivals[0] if rivals else None


class _Contender:
    def __init__(self, name: str, way: Way | Work, lineup: Lineup) -> None:
        self.way, self.per = way if isinstance(way, Way) else Way(way), lineup.per
        self.times, self.fault, self._repeats = Times(name, self.way.mode), "", 1
        self.times_itself = False

    def answer(self) -> Any:
        """Does the job once, which also warms up."""
        self.way.before()
        answer = self.way.answer() if self.way.answer else None
        first = self.way.work()
        self.times_itself = isinstance(first, Timed)
        if self.way.answer:
            return answer
        return first.answer if self.times_itself else first

    def turn(self) -> float:
        """The seconds that the job takes. Short work is repeated, as often as the last turn suggests."""
        settle()
        self.way.before()
        work, repeats = self.way.work, self._repeats
        for _ in range(math.ceil(repeats / 4) if repeats > 1 else 0):  # wakes the threads, and fills the caches
            work()
        start = time.perf_counter()
        for _ in range(repeats):
            last = work()
        seconds = (time.perf_counter() - start) / repeats
        if self.times_itself:
            self.fault = self.fault or last.fault
            return last.seconds / self.per
        self._repeats = math.ceil(_TURN_SECONDS / seconds)
        return seconds / self.per

    def heat(self) -> float:
        """A first time, which doesn't count."""
        seconds = self.turn()
        return self.turn() if self._repeats > 1 else seconds


def settle() -> None:
    """Waits until this process is idle. A library's threads spin for a while after its work, and take cores."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def run(race: Race, options: Options) -> Result:
    lineup = race.line_up(race.draw(options))
    result = Result(race.name, lineup.target or race.target, lineup.job)
    ours, peers = _Contender(OURS, lineup.ours, lineup), []
    for peer in lineup.peers:
        if options.peers and peer.name.lower() not in options.peers:
            continue
        if all(importlib.util.find_spec(module) for module in peer.modules.split()):
            peers += [_Contender(peer.name, way, lineup) for way in peer.ways()]
        elif peer.name not in result.missing:
            result.missing.append(peer.name)
    answer = ours.answer()
    for peer in peers:
        require_agreement(answer, peer.answer(), lineup.tolerance, f"{peer.times.name} {peer.times.mode}".strip())
    if not ours.times_itself:
        ours.heat()
    peers = _finalists(peers, result.target)
    start = time.perf_counter()
    for turn in range(1, options.turns + 1):
        for contender in (ours, *peers):
            contender.times.seconds.append(contender.turn())
        if turn >= _FEWEST_TURNS and time.perf_counter() - start > _RACE_SECONDS:
            break
    result.ours, result.fault = ours.times, ours.fault
    result.peers = sorted((peer.times for peer in peers), key=lambda times: times.median)
    return result


def _finalists(peers: list[_Contender], target: Target) -> list[_Contender]:
    """The modes that come close to the fastest of all, or to the fastest of the target's peer."""
    heats = {peer: peer.heat() for peer in peers}
    groups = peers, [peer for peer in peers if peer.times.name == target.peer]
    close = {peer for group in groups for peer in group if heats[peer] <= _CLOSE * min(map(heats.get, group))}
    return [peer for peer in peers if peer in close]


def require_agreement(ours: Any, theirs: Any, tolerance: float, peer: str) -> None:
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape:
        raise DisagreementError(f"Our answer has the shape {ours.shape}, and that of {peer} has {theirs.shape}.")
    if theirs.dtype.kind != "f":
        if not np.array_equal(ours, theirs):
            raise DisagreementError(f"Our answer is {ours}, and that of {peer} is {theirs}.")
    elif not (error := np.abs(ours - theirs).max()) <= tolerance * (largest := np.abs(theirs).max()):
        raise DisagreementError(f"Our answer is up to {error:.3g} from that of {peer}, which reaches {largest:.3g}.")
