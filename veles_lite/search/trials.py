"""Training one trial after another."""

import errno
import shutil
import traceback
from collections.abc import Callable
from typing import Any

import optuna

from veles_lite.devices.device import Device
from veles_lite.errors import DivergenceError, VelesError
from veles_lite.flow.unit import Unit
from veles_lite.search.space import Outcome, Trial
from veles_lite.search.study import Study
from veles_lite.units.parallel.launcher import alone
from veles_lite.units.training.decision import Decision
from veles_lite.units.training.run_folder import LAST
from veles_lite.units.training.training import Training

# A trial fails after so many kills without a new snapshot, as when it takes more memory than there is.
_MOST_STALLS = 3


class Pruner(Unit):
    """Tells the study how each epoch went, and ends a trial that lags behind the others."""

    ONLY_WATCHES = True

    def __init__(self, trial: optuna.Trial, decision: Decision) -> None:
        super().__init__()
        self.trial, self.decision, self._reported = trial, decision, 0
        self.link_from(decision).gate_block = ~decision.epoch_ended

    def run(self) -> None:
        decision = self.decision
        for epoch in decision.history[self._reported :]:  # a resumed trial comes with several
            self.trial.report(decision.cost_of(epoch), epoch["epoch"])
        self._reported = len(decision.history)
        if not decision.is_over() and self.trial.should_prune():
            raise optuna.TrialPruned


def run_trial(study: Study, trial: optuna.Trial, workflow: Callable[..., Any], device: Device, seed: int) -> Trial:
    if trial.user_attrs.get("stalls", 0) >= _MOST_STALLS:
        return study.end(trial, "failed", cause=f"its process was killed {_MOST_STALLS} times with no progress.")
    settings, folder, decision = study.settings_of(trial), study.folder_of(trial), None
    if not (resume := (folder / LAST).exists()):
        shutil.rmtree(folder, ignore_errors=True)
    try:
        with alone():
            training = workflow(**settings)
        if not isinstance(training, Training):
            raise VelesError(f"A search needs a workflow function that returns a Training, not {training!r}.")
        decision, training.settings = training.decision, settings | training.settings
        study.require_monitor(decision.monitor)
        Pruner(trial, decision)
        training.fit(device, seed, folder, resume)
    except optuna.TrialPruned:
        return study.end(trial, "pruned", best=decision and decision.best)
    except Exception as error:
        if getattr(error.__context__, "errno", None) == errno.ENOSPC:  # a full disk is no fault of the settings
            raise
        outcome: Outcome = "diverged" if isinstance(error, DivergenceError) else "failed"
        return study.end(trial, outcome, best=decision and decision.best, cause=_cause(error))
    assert decision.best is not None
    return study.end(trial, "finished", decision.cost_of(decision.best), best=decision.best)


def _cause(error: Exception) -> str:
    if isinstance(error, VelesError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.filename}, line {frame.lineno}: {error}"
