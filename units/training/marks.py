"""What a healthy run keeps, so that a failed one can be replayed. See divergence.py."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from veles_lite.array import Array
from veles_lite.flow.checkpoint import Mark
from veles_lite.units.layers.holdings import running_arrays
from veles_lite.units.layers.layer import Layer
from veles_lite.units.training.resuming import batch_test, start_over

if TYPE_CHECKING:
    from veles_lite.units.training.training import Training

# Marks take at most this share of a run's time, and are at least so far apart.
_SHARE_OF_THE_TIME, _LEAST_SECONDS = 1 / 500, 1.0
_STEPS_BETWEEN_VOTES = 100


class Marks:
    """Keeps the last finite state of a run. Make it as the run begins."""

    def __init__(self, training: Training) -> None:
        self._training, self._is_batch = training, batch_test(training)
        self._due = 0.0
        self._take()

    def after_round(self) -> None:
        training = self._training
        loader, ranks, decision = training.loader, training.ranks, training.decision
        is_due = time.monotonic() >= self._due
        if ranks.size > 1:
            is_a_vote = decision.epoch_ended or loader.position // loader.batch_size % _STEPS_BETWEEN_VOTES == 0
            is_due = bool(is_a_vote and ranks.largest([is_due])[0])
        if is_due and (loader.training or decision.epoch_ended) and not (decision.finished or decision.stop_asked):
            if ranks.largest([not are_finite([training.loss.totals, *learned_arrays(training)])])[0]:
                self._due = math.inf
            else:
                self._take()

    def rewind(self) -> None:
        training = self._training
        start_over(training)
        self._mark.rewind()
        training.optimizer.rate = self._rate

    def _take(self) -> None:
        training, start = self._training, time.monotonic()
        self.epoch, self._rate = training.loader.epoch, training.optimizer.rate
        vars(self).pop("_mark", None)  # or two would be in memory at once
        self._mark = Mark(training, self._is_batch, with_progress=self.epoch > 0)
        now = time.monotonic()
        self._due = now + max(_LEAST_SECONDS, (now - start) / _SHARE_OF_THE_TIME)


def learned_arrays(training: Training) -> list[Array]:
    arrays = (array for layer in training.layers for array in (*Layer.parameters(layer), *running_arrays(layer)))
    return [*dict.fromkeys(arrays)]


def are_finite(arrays: Iterable[Array]) -> bool:
    return all(np.isfinite(array.peek()).all() for array in arrays)
