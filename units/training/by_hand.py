"""Snapshots of a workflow that was wired by hand."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from veles_lite.errors import BadFormatError, DivergenceError, GraphError, blame
from veles_lite.flow.checkpoint import Checkpointer
from veles_lite.flow.schedule import Signals
from veles_lite.flow.unit import wiring
from veles_lite.flow.variables import Variables
from veles_lite.flow.workflow import Workflow
from veles_lite.snapshot import Snapshot, read_snapshot, understanding
from veles_lite.units.loading.loader import Loader
from veles_lite.units.networks.wired import WiredLayers
from veles_lite.units.optimizers.optimizer import Optimizer
from veles_lite.units.parallel.ranks import Ranks
from veles_lite.units.training.recorder import Recorder
from veles_lite.units.training.resuming import fingerprints
from veles_lite.units.training.run_folder import FINAL, LAST, SINGLE, RunKind, claimed_for_a_run
from veles_lite.units.training.settings_survey import SettingsSurvey, checksum, first_change
from veles_lite.units.training.snapshotter import SnapshotTimer
from veles_lite.units.training.status import reporting_status
from veles_lite.units.training.training import Training

_OBSTACLE = "its workflow was wired by hand, and has no layers. Build that, and call load_state(flow, path)."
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
    if hasattr(flow, "run_into"):  # a Pipeline, which goes by its items' keys
        flow.run_into(folder, resume, snapshot_seconds)
        return
    run = _Run(flow, folder, snapshot_seconds)
    with ExitStack() as stack:
        ended = run.ended_as_it_is() if resume else None
        stack.enter_context(claimed_for_a_run(folder, resume, SINGLE if ended is None else RunKind(FINAL)))
        if ended is not None and not any(hasattr(unit, "run_into") for unit in flow.walk()):  # it may have new items
            run.take_up(folder / FINAL, ended)
            _LOG.warning("The run in %s has ended, and no setting has changed, so nothing is left to do.", out)
            return
        stack.callback(vars(flow).update, first_signals=None, between_steps=None)
        if resume and (folder / LAST).exists():
            run.take_up(folder / LAST, read_snapshot(folder / LAST))
        elif resume and ended is None:
            _LOG.warning("%s holds no snapshot to resume, so the run starts from the beginning.", out)
        for recorder in (unit for unit in flow.walk() if isinstance(unit, Recorder)):
            if recorder.path_of("").resolve() != folder.resolve():
                stack.enter_context(recorder.claimed())
            stack.enter_context(recorder.recording())
        stack.enter_context(reporting_status(flow, folder, {}))
        stack.enter_context(run.timer.signals.holding())
        flow.between_steps = run.between_steps
        flow.run()
        if not run.write(FINAL, None):
            raise DivergenceError(f"Some of the weights are NaN or infinite, so {folder / FINAL} isn't written.")


def load_state(flow: Workflow, path: str | Path) -> None:
    """Give the units of an initialized workflow what they had learned in a snapshot of `run_with_snapshots`."""
    path = Path(path).expanduser()
    snapshot = read_snapshot(path)
    with understanding(path), blame(path):
        _require_same(snapshot, {"units": _identity(flow)["units"]})
        Checkpointer(flow).restore_state(snapshot)


class _Run:
    def __init__(self, flow: Workflow, folder: Path, seconds: float) -> None:
        self._flow, self._folder, self._identity = flow, folder, _identity(flow)
        self._checkpointer = Checkpointer(flow, variables=Variables([flow, *flow.walk()]))
        self.timer = SnapshotTimer(folder / LAST, seconds, Ranks())
        self._loaders = [unit for unit in flow.walk() if isinstance(unit, Loader)]
        self._optimizers = [unit for unit in flow.walk() if isinstance(unit, Optimizer)]
        self._epochs, self._has_stepped = self._ended_epochs(), False
        self._layers = WiredLayers(flow)
        self._checkpointer.require_resumable()
        survey = SettingsSurvey()
        self._settings = {name: text for unit in flow.walk() for name, text in survey.entries(unit.path, unit)}
        self._lists = survey.lists

    def ended_as_it_is(self) -> Snapshot | None:
        """The folder's final snapshot, if the workflow that wrote it had the same settings."""
        with suppress(BadFormatError):
            final = read_snapshot(self._folder / FINAL)
            _require_same(final, self._identity)
            if "first_settings" in final.facts and not first_change(final.facts["first_settings"], self._settings):
                return final
        return None

    def between_steps(self, signals: Callable[[], Signals]) -> None:
        if not self._has_stepped:  # the first step shows most of what the units keep
            self._has_stepped = True
            self._checkpointer.require_resumable()
        epochs = self._ended_epochs()
        if (epochs != self._epochs or self.timer.is_due()) and self._is_at_rest():
            self._epochs = epochs
            self.timer.save(lambda: self.write(LAST, signals()))

    def write(self, name: str, signals: Signals | None) -> bool:
        """The last good snapshot stays if the run has diverged."""
        checkpoint = self._checkpointer.capture(to_resume=signals is not None)
        if checkpoint is not None:
            graph = self._layers.describe(self._checkpointer.state_keys())
            facts = {"obstacle": _OBSTACLE, "workflow": self._identity, "signals": signals, "graph": graph}
            if name == FINAL:
                facts["first_settings"] = self._settings
            facts["lists"] = {label: [len(names), checksum(repr(names))] for label, names in self._lists.items()}
            Snapshot(facts | checkpoint.facts, checkpoint.tensors | self._layers.constants).write(self._folder / name)
        return checkpoint is not None

    def take_up(self, path: Path, snapshot: Snapshot) -> None:
        with understanding(path), blame(f"{path} can't be resumed"):
            _require_same(snapshot, self._identity)
            self._check_the_lists(snapshot)
            self._checkpointer.restore(snapshot)
            self._flow.first_signals, self._epochs = snapshot.facts["signals"], self._ended_epochs()

    def _check_the_lists(self, snapshot: Snapshot) -> None:
        """A place in a list of files means another file once the list has changed, other than by growing."""
        changed = snapshot.facts["checkpoint"]["values"]
        for label, (count, earlier) in snapshot.facts.get("lists", {}).items():
            names, path = self._lists.get(label, []), label.partition(".")[0]
            key = label.replace(".", "/")
            is_saved = isinstance(changed.get(key), dict) and "iterator" not in changed[key]
            if checksum(repr(names if is_saved else names[:count])) == earlier:
                continue
            advice = "A Pipeline goes by its items' keys, so its list may change."
            own = [value for name, value in changed.items() if name.startswith(f"{path}/")]
            if not is_saved and any(type(one) is int or (isinstance(one, dict) and "iterator" in one) for one in own):
                raise BadFormatError(
                    f"{label} is another list now, so the run would skip or repeat some of it. Put it back. {advice}"
                )
            outcome = "goes on with what it had left of the old one" if is_saved else "may skip or repeat some of it"
            _LOG.warning("%s is another list now, and the run %s. %s", label, outcome, advice)

    def _ended_epochs(self) -> list[int]:
        return [one.epoch - (bool(one.training) or one.position < one.samples) for one in self._loaders]

    def _is_at_rest(self) -> bool:
        """No gradient is half summed, and no Decision has put its best weights back for the test set."""
        tensors = (tensor for optimizer in self._optimizers for tensor in optimizer.listed_tensors())
        pending = any(getattr(tensor, "gradient_terms", None) for tensor in tensors)
        return not pending and not any("test" in (loader.split, loader.next_split) for loader in self._loaders)


def _identity(flow: Workflow) -> dict[str, Any]:
    """What must stay the same for a run to be resumed."""
    if not wiring(flow).ready:
        raise GraphError(f"{flow}: call initialize(device) first.")
    loaders = [unit for unit in flow.walk() if isinstance(unit, Loader)]
    return {
        "units": [f"{unit.path} ({type(unit).__name__})" for unit in flow.walk() if not hasattr(unit, "ONLY_PRINTS")],
        "seed": flow.seed,
        "precision": flow.precision,
        "batches": [[loader.batch_size, loader.shuffle] for loader in loaders],
        "data": [fingerprints(loader.data) for loader in loaders],
    }


def _require_same(snapshot: Snapshot, identity: dict[str, Any]) -> None:
    if "workflow" not in snapshot.facts:
        raise BadFormatError("it is the snapshot of a Training, and not of a workflow that was wired by hand.")
    for name, ours in identity.items():
        if (theirs := snapshot.facts["workflow"][name]) != ours:
            odd = sorted({*theirs} ^ {*ours}) if name == "units" else []
            detail = f", such as {odd[0]}" if odd else "" if name == "data" else f": {theirs}, and here {ours}"
            raise BadFormatError(f"it differs in its {name}{detail}. Change that back, or use another folder.")
