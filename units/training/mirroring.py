"""Mirroring images at random, but only where that helps: a mirrored b is a d."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.devices.device import Device
from veles_lite.snapshot import read_snapshot, understanding
from veles_lite.units.layers.augmentation import RandomFlip
from veles_lite.units.losses.elementwise import BinaryCrossEntropy
from veles_lite.units.training.monitor import LAST_EPOCH
from veles_lite.units.training.run_folder import LAST
from veles_lite.units.training.training import Training

_MOST_VALUES = 2**24
"""Of the validation images that judge a trial."""


class MirroredTraining(Training):
    """A `Training` whose first layer is a RandomFlip. If `flip` is None, a trial sets it as the run is initialized.

    `trial` makes a shorter training of the same network, without mirroring.
    """

    def __init__(self, *arguments: Any, flip: bool | None, trial: Callable[[], Training], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._trial = trial if flip is None else None
        self._mirror(bool(flip), "as asked")
        if flip is None:
            self.data.notes["(mirrored)"] = "at random, if a short trial shows that this helps"

    def initialize(self, device: Device | str = "auto", *, seed: int | None = None, fuse: bool | None = None) -> None:
        if self._trial is not None:
            if (earlier := self.ranks.from_leader(self._choice_to_resume)) is not None:
                self._mirror(earlier, "as in the run that is resumed")
            else:
                trial = self._trial()
                trial.decision.monitor = LAST_EPOCH  # the best would be the one that suits the plain images
                trial.fit(device, self.seed if seed is None else seed, progress=False)
                if self._cache:  # the trial's loader serves the same backbone's features
                    self._cache.unflipped = {name: own.x for name, own in trial.loader.data.splits.items()}
                helps = self.ranks.from_leader(partial(mirroring_helps, trial))
                self._mirror(helps, f"since a trial showed {'a' if helps else 'no'} gain on the validation set")
            self._trial = None
        super().initialize(device, seed=seed, fuse=fuse)

    def _mirror(self, horizontal: bool, why: str) -> None:
        flip = self.layers[0]
        assert isinstance(flip, RandomFlip)
        flip.horizontal = horizontal
        self.data.notes["(mirrored)"] = f"{'at random' if horizontal else 'never'}, {why}"

    def _choice_to_resume(self) -> bool | None:
        if not (self.recorder.resume and self.recorder.out is not None and self.recorder.path_of(LAST).exists()):
            return None
        snapshot = read_snapshot(path := self.recorder.path_of(LAST))
        with understanding(path):
            layers = snapshot.facts.get("layers") or [{}]
            return bool(layers[0].get("settings", {}).get("horizontal"))


def mirroring_helps(trial: Training) -> bool:
    """Whether a network that never saw mirrored images gains from a second look at each validation image, mirrored.

    If it is no better than a constant guess, its errors say nothing.
    """
    validation = trial.data.validation
    count = min(validation.samples, max(1, _MOST_VALUES // int(np.prod(validation.x.shape[1:]))))
    x, y = map(np.asarray, validation.take(np.linspace(0, validation.samples - 1, count).astype(int))[:2])
    plain, mirrored = trial.predict(x), trial.predict(np.flip(x, 2))
    mirrored = np.flip(mirrored, 2) if mirrored.ndim == 4 else mirrored
    truth = y if isinstance(trial.loss, BinaryCrossEntropy) else y[..., None] == np.arange(plain.shape[-1])

    def error(chances: Values) -> float:
        """The Brier score, which no single sample can dominate."""
        return float(np.mean((chances - truth) ** 2))

    return error((plain + mirrored) / 2) < error(plain) < error(truth.reshape(-1, truth.shape[-1]).mean(axis=0))
