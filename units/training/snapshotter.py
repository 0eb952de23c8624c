"""When a run writes its snapshots, and the unit that keeps a Training's."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from veles_lite import settings
from veles_lite.devices.device import Device
from veles_lite.errors import spelt
from veles_lite.flow.steady import UNLIMITED, Steady
from veles_lite.flow.unit import Unit
from veles_lite.snapshot import Snapshot
from veles_lite.units.parallel.ranks import Ranks
from veles_lite.units.training.recorder import Recorder
from veles_lite.units.training.run_folder import BEST, LAST
from veles_lite.units.training.signals import HeldSignals

_LOG = logging.getLogger("veles_lite.run")


class SnapshotTimer:
    """Has the snapshot at `path` written after each epoch, every so many `seconds`, and on a signal that it holds."""

    def __init__(self, path: Path, seconds: float, ranks: Ranks) -> None:
        self._path, self._ranks, self.signals = path, ranks, HeldSignals()
        self._seconds = settings.number("snapshot_seconds", seconds) if ranks.leads else math.inf
        self._due = time.monotonic() + self._seconds

    def is_due(self) -> bool:
        return bool(self.signals.number) or time.monotonic() >= self._due

    def save(self, write: Callable[[], bool]) -> None:
        """All ranks call it together. `write` tells whether it has written. A held signal then acts."""
        (signalled,) = self._ranks.largest([self.signals.number])
        if write() and signalled:
            _LOG.warning("Saved %s. %s goes on from there.", self._path, spelt("resume=True", "--resume"))
        self._due = time.monotonic() + self._seconds
        if signalled:
            self._ranks.stop_together()
            self.signals.number = signalled
            self.signals.release()


class Snapshotter(Unit, Steady):
    """Its firing ends a step. Once the rest of that round has fired too, ranks agree on whether to write and to stop.

    All ranks call `capture`, which gives None on those that don't write, and if the run has diverged.
    """

    IS_BOOKKEEPING = ONLY_WATCHES = True

    def __init__(self, recorder: Recorder, capture: Callable[[], Snapshot | None], *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.recorder, self.seconds, self._capture = recorder, 300.0, capture
        self.each_epoch = True
        """Otherwise only the timer and the last epoch write a snapshot, so the best epoch must be the last."""
        self._timer: SnapshotTimer | None = None
        self._has_fired = False

    def initialize(self, device: Device) -> None:
        super().initialize(device)
        settings.number("snapshot_seconds", self.seconds)

    def watching(self) -> AbstractContextManager[None]:
        recorder, self._timer, self._has_fired = self.recorder, None, False
        if recorder.out is None:
            return nullcontext()
        self._timer = SnapshotTimer(recorder.path_of(LAST), self.seconds, recorder.decision.loader.ranks)
        return self._timer.signals.holding()

    def run(self) -> None:
        self._has_fired = True

    def steady_firings(self) -> int:
        return 0 if self._timer is not None and self._timer.is_due() else UNLIMITED

    def after_round(self) -> None:
        if not self._has_fired:
            return
        decision, timer, self._has_fired = self.recorder.decision, self._timer, False
        due, stopping = decision.loader.ranks.largest([timer is not None and timer.is_due(), decision.stop_asked])
        if timer is not None and (due or (decision.epoch_ended and (self.each_epoch or decision.finished))):
            # The test set comes after the last epoch, whose snapshot is written.
            timer.save(lambda: decision.loader.split != "test" and self.write(best_too=bool(decision.epoch_ended)))
        if stopping:
            decision.wind_down()

    def write(self, *, best_too: bool) -> bool:
        """`best_too` is for the end of an epoch. The last good snapshot stays if the run has diverged."""
        decision, snapshot = self.recorder.decision, self._capture()
        if snapshot is None:
            return False
        # In this order, since resuming from the first can write the second again.
        snapshot.write(self.recorder.path_of(LAST))
        if best_too and decision.best and decision.best["epoch"] == decision.loader.epoch:
            snapshot.write(self.recorder.path_of(BEST))
        return True
