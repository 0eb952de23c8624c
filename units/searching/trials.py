"""Training one trial after another."""

import shutil
from collections.abc import Callable
from typing import Any

import optuna

from veles_lite.devices.device import Device
from veles_lite.errors import VelesError
from veles_lite.flow.unit import Unit
from veles_lite.units.parallel.launcher import alone
from veles_lite.units.searching.space import Trial
from veles_lite.units.searching.study import Study
from veles_lite.units.training.decision import Decision, DivergenceError
from veles_lite.units.training.recorder import LAST
from veles_lite.units.training.training import Training


class Pruner(Unit):
    """Tells the study how each epoch went, and ends a trial that lags behind the others."""

    def __init__(self, trial: optuna.Trial, decision: Decision) -> None:
        super().__init__()
        self.trial, self.decision, self._reported = trial, decision, 0
        self.link_from(decision).gate_block = ~decision.epoch_ended

    def run(self) -> None:
        decision = self.decision
        for epoch in decision.history[self._reported :]:  # a resumed trial comes with several
            self.trial.report(decision._cost(epoch), epoch["epoch"])
        self._reported = len(decision.history)
        if not decision._is_over() and self.trial.should_prune():
            raise optuna.TrialPruned


def run_trial(study: Study, trial: optuna.Trial, workflow: Callable[..., Any], device: Device, seed: int) -> Trial:
    try:
        with alone():
            training = workflow(**study.settings_of(trial))
    except VelesError as error:
        return study.end(trial, "failed", cause=str(error))
    if not isinstance(training, Training):
        raise VelesError(f"A search needs a workflow function that returns a Training, not {training!r}.")
    decision, folder = training.decision, study.folder_of(trial)
    Pruner(trial, decision)
    training.settings = study.settings_of(trial) | training.settings
    if not (resume := (folder / LAST).exists()):
        shutil.rmtree(folder, ignore_errors=True)
    try:
        study.require_monitor(decision.monitor)
        training.fit(device, seed, folder, resume)
    except optuna.TrialPruned:
        return study.end(trial, "pruned", best=decision.best)
    except DivergenceError as error:
        return study.end(trial, "diverged", best=decision.best, cause=str(error))
    except VelesError as error:
        if isinstance(error.__context__, OSError):  # a full disk is no fault of the settings
            raise
        return study.end(trial, "failed", best=decision.best, cause=str(error))
    assert decision.best is not None
    return study.end(trial, "finished", decision._cost(decision.best), best=decision.best)
