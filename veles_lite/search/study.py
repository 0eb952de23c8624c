"""A search's trials on disk, which several processes can share and any of them can leave at any moment.

A process holds a trial's lock while it trains. The system lifts the lock of a killed process, and that is how the
others know to take the trial over.
"""

import itertools
import logging
import random
import shutil
import sqlite3
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import optuna
from filelock import FileLock, Timeout
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import DBAPIError

from veles_lite.errors import VelesError
from veles_lite.search.space import Outcome, Range, Space, Trial
from veles_lite.units.training.run_folder import BEST, LAST

DATABASE, FORMAT = "study.db", 1
_LOG = logging.getLogger("veles_lite.run")
# Before so many have finished, TPE draws at random, and nothing is pruned.
_FIRST_TRIALS = 5
_POPULATION, _GRID = 8, 10_000


class Study:
    """Optuna minimizes a cost: the validation loss, or the share of wrong answers."""

    def __init__(self, folder: Path, space: Space, *, genetic: bool, prune: bool, seed: int) -> None:
        self.folder, self._space, self._genetic, self._seed = folder, space, genetic, seed
        self._pruner = optuna.pruners.MedianPruner(_FIRST_TRIALS) if prune else optuna.pruners.NopPruner()
        self._choices = {n: {repr(v): v for v in ways} for n, ways in space.items() if not isinstance(ways, Range)}
        self._distributions = {name: _distribution(ways) for name, ways in space.items()}

    def open(self, workflow: str, defaults: Mapping[str, str], source: str, keep: int) -> None:
        """`defaults` are those of the function's other parameters, and `source` is a digest of its file."""
        subject = {name: ",".join(self._choices.get(name, [str(ways)])) for name, ways in self._space.items()}
        subject = {**defaults, **subject, "the workflow": workflow, "the seed": str(self._seed)}
        if not (self.folder / "locks").is_dir() and any((self.folder / name).exists() for name in ("trials", DATABASE)):
            raise VelesError(f"{self.folder} holds trials or a {DATABASE} of another program. Choose another folder.")
        with self._locked():
            # A path can't be put in a URL in the same way for all versions of SQLAlchemy.
            connect = partial(sqlite3.connect, self.folder / DATABASE, timeout=60, check_same_thread=False)
            self._storage = optuna.storages.RDBStorage(f"sqlite:///{DATABASE}", engine_kwargs={"creator": connect})
            self._study = self._load()
            if self._study.user_attrs.get("format", FORMAT) > FORMAT:
                raise VelesError(f"{self.folder} holds a study of a later veles-lite. Upgrade it.")
            earlier = self._study.user_attrs.get("subject", subject)
            # A first try with a mistake in it has left nothing to lose.
            if earlier != subject and not any(t.intermediate_values or self._is_held(t) for t in self._study.trials):
                self._study, earlier = self._emptied(), subject
            for name in sorted(earlier.keys() | self._space.keys()):  # a workflow may gain parameters
                if earlier.get(name) != subject.get(name):
                    raise VelesError(
                        f"{self.folder} holds a search in which {name} is {earlier.get(name, 'not given')}, but here "
                        f"it is {subject.get(name, 'not given')}. Change that back, or choose another folder."
                    )
            noted = self._study.user_attrs
            if noted.get("source", source) != source:
                _LOG.warning("%s has changed since this search began. Its earlier trials still count.", workflow)
            facts = {"format": FORMAT, "subject": subject, "source": source, "keep": max(keep, noted.get("keep", 0))}
            for name, value in facts.items():
                self._study.set_user_attr(name, value)

    @contextmanager
    def next_trial(self, budget: int) -> Iterator[optuna.Trial | None]:
        """One that was cut short, or a new one, or None if there are enough."""
        with self._locked():
            for past in self._study.get_trials(states=[TrialState.RUNNING]):
                if not self._is_held(past):
                    if "number" in past.user_attrs:
                        self._study.enqueue_trial(past.params, self._handed_on(past))
                    self._study.tell(past.number, state=TrialState.FAIL)
            known = self._study.trials
            begun, trial = [past for past in known if "number" in past.user_attrs], None
            if any(past.state == TrialState.WAITING for past in begun):
                trial = self._ask(self._seed)
            elif len({*map(_number, begun)}) < budget:
                trial = self._new_trial(begun)
            lock = self._lock_of(trial.number).acquire() if trial else nullcontext()
        with lock:
            yield trial

    def settings_of(self, trial: optuna.Trial | FrozenTrial) -> dict[str, object]:
        drawn = trial.params
        return {n: self._choices[n][drawn[n]] if n in self._choices else drawn[n] for n in self._space}

    def folder_of(self, trial: optuna.Trial | FrozenTrial) -> Path:
        return self.folder / "trials" / str(_number(trial))

    def require_monitor(self, monitor: str) -> None:
        with self._locked():
            if (earlier := self._study.user_attrs.get("monitor", monitor)) != monitor:
                raise VelesError(f"it monitors {monitor}, so it can't be compared with trials that monitor {earlier}.")
            self._study.set_user_attr("monitor", monitor)

    def end(self, trial: optuna.Trial, outcome: Outcome, cost: float | None = None, **facts: object) -> Trial:
        with self._locked():
            trial.set_user_attr("result", {"outcome": outcome, "best": None} | facts)
            return self._as_trial(self._study.tell(trial, cost, _state(outcome)))

    def standings(self) -> list[Trial]:
        """The finished trials from best to worst, and then the others. Only the leading ones keep their folders."""
        with self._locked():
            finished = self._ended("finished")
            finished.sort(key=lambda past: (past.value, past.user_attrs["result"]["best"]["validation_loss"]))
            others = self._ended("pruned", "diverged", "failed")
            for past in finished[self._study.user_attrs.get("keep") :] + others:
                shutil.rmtree(self.folder_of(past), ignore_errors=True)
            return [self._as_trial(past) for past in finished + others]

    def forget(self) -> None:
        """Drop the trials, which have all failed, so that the same search can start anew once that is fixed."""
        with self._locked():
            if not any(map(self._is_held, self._study.trials)):
                self._study = self._emptied()

    def _handed_on(self, past: FrozenTrial) -> dict[str, object]:
        """`stalls` counts how often in a row its process has died with no new snapshot."""
        snapshot, noted = self.folder_of(past) / LAST, past.user_attrs
        saved = snapshot.stat().st_mtime_ns if snapshot.exists() else None
        stalls = noted.get("stalls", 0) + 1 if saved == noted.get("saved") else 0
        return {"number": _number(past), "saved": saved, "stalls": stalls}

    def _emptied(self) -> optuna.Study:
        optuna.delete_study(study_name="search", storage=self._storage)
        shutil.rmtree(self.folder / "trials", ignore_errors=True)
        return self._load()

    def _new_trial(self, begun: list[FrozenTrial]) -> optuna.Trial | None:
        """The same settings would only give the same result, so a repeat gives way to untried ones."""
        number, tried = len({*map(_number, begun)}), {self._key(past) for past in begun if past.params}
        seed = hash((self._seed, number)) % 2**32  # this makes the search the same, however often it is stopped
        trial = self._ask(seed)
        if self._key(trial) in tried:
            self._study.tell(trial, state=TrialState.FAIL)
            untried = [key for key in self._grid(len(tried) + _GRID) if key not in tried]
            if not untried:
                return None
            self._study.enqueue_trial(dict(zip(self._space, random.Random(seed).choice(untried), strict=True)))
            trial = self._ask(seed)
        trial.set_user_attr("number", number)
        return trial

    def _ask(self, seed: int) -> optuna.Trial:
        with warnings.catch_warnings(action="ignore"):  # Optuna calls the constant liar experimental
            self._study.sampler = (
                optuna.samplers.NSGAIISampler(population_size=_POPULATION, seed=seed)
                if self._genetic
                else optuna.samplers.TPESampler(n_startup_trials=_FIRST_TRIALS, constant_liar=True, seed=seed)
            )
        return self._study.ask(self._distributions)

    def _key(self, trial: optuna.Trial | FrozenTrial) -> tuple[object, ...]:
        return tuple(map(trial.params.get, self._space))

    def _grid(self, most: int) -> Iterator[tuple[object, ...]]:
        def points(ways: BaseDistribution) -> Sequence[object]:
            if isinstance(ways, CategoricalDistribution):
                return ways.choices
            assert isinstance(ways, IntDistribution | FloatDistribution)
            spaced = (np.geomspace if ways.log else np.linspace)(ways.low, ways.high, _GRID)
            return [*np.unique(spaced.round().astype(int) if isinstance(ways, IntDistribution) else spaced).tolist()]

        return itertools.islice(itertools.product(*map(points, self._distributions.values())), most)

    def _ended(self, *outcomes: Outcome) -> list[FrozenTrial]:
        ended = (past for past in self._study.trials if past.state.is_finished())
        by_number = {_number(past): past for past in ended if "result" in past.user_attrs and _agrees(past)}
        return [past for past in by_number.values() if past.user_attrs["result"]["outcome"] in outcomes]

    def _as_trial(self, past: FrozenTrial) -> Trial:
        snapshot, result = self.folder_of(past) / BEST, past.user_attrs["result"]
        kept = result["outcome"] == "finished" and snapshot.exists()
        return Trial(_number(past), self.settings_of(past), snapshot=snapshot if kept else None, **result)

    def _load(self) -> optuna.Study:
        return optuna.create_study(storage=self._storage, study_name="search", pruner=self._pruner, load_if_exists=True)

    def _is_held(self, past: FrozenTrial) -> bool:
        try:
            with self._lock_of(past.number):
                return False
        except Timeout:
            return True

    def _lock_of(self, number: int) -> FileLock:
        return FileLock(self.folder / "locks" / str(number), timeout=0)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            (self.folder / "locks").mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / "locks" / "study"):
                yield
        except (OSError, DBAPIError, optuna.exceptions.StorageInternalError) as error:
            cause = getattr(error, "strerror", None) or getattr(error.__cause__ or error, "orig", error.__cause__)
            raise VelesError(f"The study in {self.folder} can't be used: {cause}.") from error


def _number(trial: optuna.Trial | FrozenTrial) -> int:
    """Optuna counts a trial that was taken over as another one, and we don't."""
    return int(trial.user_attrs["number"])


def _distribution(ways: Range | Sequence[object]) -> BaseDistribution:
    if not isinstance(ways, Range):
        return CategoricalDistribution([*dict.fromkeys(map(repr, ways))])
    if isinstance(ways.low, int) and isinstance(ways.high, int):
        return IntDistribution(ways.low, ways.high, ways.log)
    return FloatDistribution(ways.low, ways.high, ways.log)


def _state(outcome: Outcome) -> TrialState:
    """A trial that diverged or failed counts as pruned, so that the sampler learns to avoid its settings."""
    return TrialState.COMPLETE if outcome == "finished" else TrialState.PRUNED


def _agrees(past: FrozenTrial) -> bool:
    """False if its process was killed between noting the result and ending the trial."""
    return past.state == _state(past.user_attrs["result"]["outcome"])
