"""The unit that keeps a run's snapshots."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from veles_lite import settings
from veles_lite.array import Values
from veles_lite.devices.device import Device
from veles_lite.errors import spelt
from veles_lite.flow.unit import Unit
from veles_lite.snapshot import Snapshot
from veles_lite.units.training.recorder import Recorder
from veles_lite.units.training.run_folder import BEST, LAST
from veles_lite.units.training.signals import HeldSignals

_LOG = logging.getLogger("veles_lite.run")


class Snapshotter(Unit):
    """Fires between steps. It writes into the recorder's folder after each epoch, every `seconds`, and on a signal.

    Ranks agree here on when to write and when to stop.
    """

    IS_BOOKKEEPING = True

    def __init__(self, recorder: Recorder, capture: Callable[[Values], Snapshot], *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.recorder, self.seconds, self._capture = recorder, 300.0, capture
        self._due, self._signals = 0.0, HeldSignals()

    def initialize(self, device: Device) -> None:
        super().initialize(device)
        settings.number("snapshot_seconds", self.seconds)

    def run(self) -> None:
        decision, ranks = self.recorder.decision, self.recorder.decision.loader.ranks
        own = [self._signals.number, time.monotonic() >= self._due, decision.stop_asked]
        signalled, due, stopping = ranks.largest(own)
        if self.recorder.out is not None:
            self._save(signalled, bool(due))
        if stopping:
            decision.wind_down()

    def _save(self, signalled: int, due: bool) -> None:
        decision, ranks = self.recorder.decision, self.recorder.decision.loader.ranks
        # The test set comes after the last epoch, whose snapshot is written.
        if decision.loader.split != "test" and (decision.epoch_ended or signalled or due):
            written = self.write(best_too=bool(decision.epoch_ended))
            if signalled and written:
                way_on = spelt("fit(resume=True)", "--resume")
                _LOG.warning("Saved %s. %s goes on from there.", self.recorder.path_of(LAST), way_on)
        if signalled:
            ranks.stop_together()
            self._signals.number = signalled
            self._signals.release()

    def write(self, *, best_too: bool) -> bool:
        """`best_too` is for the end of an epoch. The last good snapshot stays if the run has diverged."""
        decision = self.recorder.decision
        self.workflow.wait_for_workers()
        totals = np.concatenate(decision.loader.ranks.gathered(decision.loss.totals.read()))
        snapshot = self._capture(totals) if self.recorder.is_writing else None
        if written := snapshot is not None and snapshot.finite:
            assert snapshot is not None
            # In this order, since resuming from the first can write the second again.
            snapshot.write(self.recorder.path_of(LAST))
            if best_too and decision.best and decision.best["epoch"] == decision.loader.epoch:
                snapshot.write(self.recorder.path_of(BEST))
        self._due = time.monotonic() + self.seconds if self.recorder.is_writing else math.inf
        return written

    def watching(self) -> AbstractContextManager[None]:
        self._due = time.monotonic() + self.seconds
        return nullcontext() if self.recorder.out is None else self._signals.holding()
