"""Running one race: checking the answers, finding the peers' best modes, and timing those in turns."""

import importlib.util
import itertools
import math
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.races.race import Lineup, Options, Peer, Race, Target, Timed, Way, Work

OURS = "veles-lite"
_TURN_SECONDS = 0.03
_ENOUGH = (7, 0), (3, 1.2), (1, 5)
"""A race ends once it has taken so many turns, and those so many seconds."""
_CLOSE = 1.3
"""A mode stays in the race if its first turn took at most so many times the best one's."""


class DisagreementError(Exception):
    """A peer's answer isn't ours."""


@dataclass
class Times:
    name: str
    mode: str
    seconds: list[float] = field(default_factory=list)
    note: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.mode})" if self.mode else self.name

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
    beside: list[Times] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """The peers that aren't installed."""
    fault: str = ""
    failure: str = ""
    unavailable: str = ""
    """Why it was left out."""

    @property
    def kind(self) -> str:
        return self.name.partition("/")[0]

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
        self.way, self._per = way if isinstance(way, Way) else Way(way), lineup.per
        self.times, self.fault, self._repeats = Times(name, self.way.mode), "", 1

    def answer(self) -> Any:
        """Does the job once, which also warms up."""
        self.way.before()
        if self.way.answer:
            return self.way.answer()
        answer = self.way.work()
        return answer.answer if isinstance(answer, Timed) else answer

    def take_turn(self) -> None:
        settle()
        self.way.before()
        seconds = self._measure()
        if self._repeats > 1 and not self.times.seconds:  # that only showed the work to be short
            seconds = self._measure()
        self.times.seconds.append(seconds / self._per)

    def _measure(self) -> float:
        """The seconds that the work takes. Short work is repeated, as often as the last measurement suggests."""
        work, repeats = self.way.work, self._repeats
        for _ in range(math.ceil(repeats / 4) if repeats > 1 else 0):  # wakes the threads, and fills the caches
            work()
        start = time.perf_counter()
        for _ in range(repeats):
            last = work()
        seconds = (time.perf_counter() - start) / repeats
        if isinstance(last, Timed):
            self.fault, self.times.note = self.fault or last.fault, last.note
            return last.seconds
        self._repeats = math.ceil(_TURN_SECONDS / seconds)
        return seconds


def settle() -> None:
    """Waits until this process is idle. A library's threads spin for a while after its work, and take cores."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def run(race: Race, options: Options) -> Result:
    draw = race.draw(options)
    with draw.cleanup:
        lineup = race.line_up(draw)
        result = Result(race.name, lineup.target or race.target, lineup.job)
        ours = [_Contender(OURS, way, lineup) for way in (lineup.ours, *lineup.beside)]
        wanted = [peer for peer in lineup.peers if not options.peers or peer.name.lower() in options.peers]
        result.missing = sorted({peer.name for peer in wanted if not _is_installed(peer)})
        peers = [_Contender(peer.name, way, lineup) for peer in filter(_is_installed, wanted) for way in peer.ways()]
        answer = ours[0].answer()
        for other in (*ours[1:], *peers):
            require_agreement(answer, other.answer(), lineup.tolerance, str(other.times))
        peers = _in_turns(ours, peers, result.target, options.turns)
    result.ours, *result.beside = (contender.times for contender in ours)
    result.peers, result.fault = sorted((peer.times for peer in peers), key=lambda times: times.median), ours[0].fault
    return result


def _is_installed(peer: Peer) -> bool:
    return all(importlib.util.find_spec(module) for module in peer.modules.split())


def _in_turns(ours: list[_Contender], peers: list[_Contender], target: Target, turns: int | None) -> list[_Contender]:
    """Gives the peers' modes that stayed in the race."""
    start, enough = time.perf_counter(), [(turns, 0)] if turns else _ENOUGH
    for turn in itertools.count(1):
        for contender in (*ours, *peers):
            contender.take_turn()
        if turn == 1:
            peers = _finalists(peers, target)
        if any(turn >= count and time.perf_counter() - start >= seconds for count, seconds in enough):
            break
    return peers


def _finalists(peers: list[_Contender], target: Target) -> list[_Contender]:
    """The modes that come close to the fastest of all, or to the fastest of the target's peer."""
    times = {peer: peer.times.median for peer in peers}
    groups = peers, [peer for peer in peers if peer.times.name == target.peer]
    close = {peer for group in groups for peer in group if times[peer] <= _CLOSE * min(map(times.get, group))}
    return [peer for peer in peers if peer in close]


def require_agreement(ours: Any, theirs: Any, tolerance: float, peer: str) -> None:
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape:
        raise DisagreementError(f"Our answer has the shape {ours.shape}, and that of {peer} has {theirs.shape}.")
    if theirs.dtype.kind not in "fc":
        if not np.array_equal(ours, theirs):
            raise DisagreementError(f"Our answer is {ours}, and that of {peer} is {theirs}.")
        return
    error, largest = np.abs(ours - theirs).max(), np.abs(theirs).max()
    if not error <= tolerance * largest < math.inf:  # NaN disagrees too
        raise DisagreementError(f"Our answer is up to {error:.3g} from that of {peer}, which reaches {largest:.3g}.")
