"""Whether a repeated step is faster on all threads or on one. The results are the same either way.

Where cores share no cache, moving a small step's data between them takes longer than the step. A virtual machine's
cores move, too, so the slower way gets another trial now and then.
"""

import math
from collections import deque

# Fewer steps than this say little about their pace.
FEWEST_STEPS = 4
_TRIAL_SECONDS = 0.004
_SLOWEST_TRIED = 0.002
# About what it takes to wake the workers and fill their caches.
_SWITCH_SECONDS = 0.0002
_SHARE_LOST_TO_TRIALS = 0.02


class Sharing:
    """Of one step, whose launches take about `work` seconds on one thread."""

    def __init__(self, work: float) -> None:
        self._paces = {False: deque([0.0], maxlen=2), True: deque([max(work, 1e-9)], maxlen=2)}
        """By whether it ran alone: the seconds that a step took, the last two times."""
        self._since_trial = 0.0

    def next_part(self, steps: int) -> tuple[bool, int]:
        """Whether to run alone now, and how many of the steps."""
        alone = self._prefers_alone()
        pace, other = min(self._paces[alone]), min(self._paces[not alone])
        if steps >= FEWEST_STEPS and 0 < other < _SLOWEST_TRIED:
            tried = min(steps, max(FEWEST_STEPS, math.ceil(_TRIAL_SECONDS / other)))
            if _SHARE_LOST_TO_TRIALS * self._since_trial >= tried * (other - pace) + _SWITCH_SECONDS:
                self._since_trial = 0.0
                return not alone, tried
        return alone, steps

    def note(self, alone: bool, steps: int, seconds: float) -> None:
        self._since_trial += seconds
        if steps >= FEWEST_STEPS:
            self._paces[alone].append(seconds / steps)

    def _prefers_alone(self) -> bool:
        """By the better of two times, so that one stall changes nothing."""
        return min(self._paces[True]) < min(self._paces[False])
