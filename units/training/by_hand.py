"""Snapshots of a workflow that was wired by hand."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite import settings
from veles_lite.errors import BadFormatError, GraphError, blame, spelt
from veles_lite.flow.schedule import Signals
from veles_lite.flow.unit import wiring
from veles_lite.flow.workflow import Workflow
from veles_lite.snapshot import Snapshot, read_snapshot, understanding
from veles_lite.units.data.loader import Loader
from veles_lite.units.optimizers.optimizer import Optimizer
from veles_lite.units.training.checkpoint import fingerprints
from veles_lite.units.training.decision import Decision, DivergenceError
from veles_lite.units.training.recorder import Recorder
from veles_lite.units.training.run_folder import FINAL, LAST, claimed_for_a_run
from veles_lite.units.training.signals import HeldSignals
from veles_lite.units.training.status import reporting_status
from veles_lite.units.training.training import Training
from veles_lite.units.training.unit_state import UnitState

_OBSTACLE = "its workflow was wired by hand. Build that, and call load_state(flow, path)."
_LOG = logging.getLogger("veles_lite.run")


def run_with_snapshots(flow: Workflow, out: str | Path, *, resume: bool = False, snapshot_seconds: float = 300) -> None:
    """Run a workflow that was just initialized, so that it can be killed and go on bit for bit.

    Args:
        out: A folder for `last.safetensors`, to resume from, and `final.safetensors`, with the state at the end.
        resume: Go on with the run in `out`, if it has a snapshot yet.
        snapshot_seconds: The longest time between snapshots. Each epoch's end, SIGINT and SIGTERM bring one too.
    """
    folder = Path(out).expanduser()
    if any(isinstance(unit, Training) for unit in (flow, *flow.walk())):
        raise GraphError("A Training keeps its own snapshots. Use fit(out=...).")
    run = _Run(flow, folder, settings.number("snapshot_seconds", snapshot_seconds))
    with ExitStack() as stack:
        stack.enter_context(claimed_for_a_run(folder, resume))
        stack.callback(vars(flow).update, first_signals=None, between_steps=None)
        if resume and (folder / LAST).exists():
            run.take_up(folder / LAST)
        elif resume:
            _LOG.warning("%s holds no snapshot to resume, so the run starts from the beginning.", out)
        for recorder in (unit for unit in flow.walk() if isinstance(unit, Recorder)):
            if recorder.path_of("").resolve() != folder.resolve():
                stack.enter_context(recorder.claimed())
            stack.enter_context(recorder.recording())
        stack.enter_context(reporting_status(flow, folder, {}))
        stack.enter_context(run.signals.holding())
        flow.between_steps = run.between_steps
        flow.run()
        if not run.write(FINAL, None):
            raise DivergenceError(f"Some of the units' state is NaN or infinite, so {folder / FINAL} isn't written.")


def load_state(flow: Workflow, path: str | Path) -> None:
    """Give the units of an initialized workflow what they had learned in a snapshot of `run_with_snapshots`."""
    path = Path(path).expanduser()
    snapshot = read_snapshot(path)
    with understanding(path), blame(path):
        _require_same(snapshot, {"units": _Run(flow, path, 0).identity["units"]})
        UnitState(flow).restore({}, {key: snapshot.tensors[key] for key in snapshot.facts["learned"]})


class _Run:
    def __init__(self, flow: Workflow, folder: Path, seconds: float) -> None:
        if not wiring(flow).ready:
            raise GraphError(f"{flow}: call initialize(device) first.")
        self._flow, self._folder, self._seconds, self._due = flow, folder, seconds, time.monotonic() + seconds
        self._state, self.signals, self._units = UnitState(flow), HeldSignals(), [*flow.walk()]
        self._loaders = [unit for unit in self._units if isinstance(unit, Loader)]
        self._decisions = [unit for unit in self._units if isinstance(unit, Decision)]
        self._optimizers = [unit for unit in self._units if isinstance(unit, Optimizer)]
        self._epochs = self._ended_epochs()
        self.identity = {
            "units": [
                f"{unit.path} ({type(unit).__name__})" for unit in self._units if not hasattr(unit, "ONLY_PRINTS")
            ],
            "seed": flow.seed,
            "precision": flow.precision,
            "batches": [[loader.batch_size, loader.shuffle] for loader in self._loaders],
            "data": [fingerprints(loader.data) for loader in self._loaders],
        }

    def between_steps(self, signals: Callable[[], Signals]) -> None:
        epochs = self._ended_epochs()
        if (self.signals.number or epochs != self._epochs or time.monotonic() >= self._due) and self._is_at_rest():
            if self.write(LAST, signals()) and self.signals.number:
                _LOG.warning("Saved %s. %s goes on from there.", self._folder / LAST, spelt("resume=True", "--resume"))
            self._epochs, self._due = epochs, time.monotonic() + self._seconds
            if self.signals.number:
                self.signals.release()

    def write(self, name: str, signals: Signals | None) -> bool:
        """The last good snapshot stays if the run has diverged."""
        self._flow.wait_for_workers()
        values, tensors = self._state.capture()
        learned = [key for unit in self._units for name in unit.state() if (key := f"{unit.path}/{name}") in tensors]
        for decision in self._decisions:
            tensors |= {f"/best/{decision.path}/{n}": best for n, best in enumerate(decision.best_state.values())}
        progress = {loader.path: loader.saved_progress() for loader in self._loaders}
        progress |= {decision.path: decision.saved_progress() for decision in self._decisions}
        facts = {"obstacle": _OBSTACLE, "workflow": self.identity, "signals": signals, "learned": learned}
        if finite := all(np.isfinite(tensors[key]).all() for key in learned):
            Snapshot(facts | {"values": values, "progress": progress}, tensors).write(self._folder / name)
        return finite

    def take_up(self, path: Path) -> None:
        snapshot = read_snapshot(path)
        facts, tensors = snapshot.facts, snapshot.tensors
        with understanding(path), blame(f"{path} can't be resumed"):
            _require_same(snapshot, self.identity)
            self._state.restore(facts["values"], tensors)
            for loader in self._loaders:
                loader.resume_from(**facts["progress"][loader.path])
            for decision in self._decisions:
                arrays = dict.fromkeys(array for layer in decision.layers for array in layer.state().values())
                keys = {array: f"/best/{decision.path}/{place}" for place, array in enumerate(arrays)}
                best = {array: tensors[key] for array, key in keys.items() if key in tensors}
                decision.resume_from(best, **facts["progress"][decision.path])
            for optimizer in self._optimizers:
                optimizer.rate = optimizer.rate if optimizer.assigned_rate is None else optimizer.assigned_rate
            self._flow.first_signals, self._epochs = facts["signals"], self._ended_epochs()

    def _ended_epochs(self) -> list[int]:
        return [one.epoch - (bool(one.training) or one.position < one.samples) for one in self._loaders]

    def _is_at_rest(self) -> bool:
        """No gradient is half summed, and no Decision has put its best weights back for the test set."""
        tensors = (tensor for optimizer in self._optimizers for tensor in optimizer.listed_tensors())
        pending = any(getattr(tensor, "gradient_terms", None) for tensor in tensors)
        return not pending and not any("test" in (loader.split, loader.next_split) for loader in self._loaders)


def _require_same(snapshot: Snapshot, identity: dict[str, Any]) -> None:
    if "workflow" not in snapshot.facts:
        raise BadFormatError("it is the snapshot of a Training, and not of a workflow that was wired by hand.")
    for name, ours in identity.items():
        if (theirs := snapshot.facts["workflow"][name]) != ours:
            odd = sorted({*theirs} ^ {*ours}) if name == "units" else []
            detail = f", such as {odd[0]}" if odd else f": {theirs}, and here {ours}" * (name != "data")
            raise BadFormatError(f"it differs in its {name}{detail}. Change that back, or use another folder.")
