"""The unit that scores each pass and decides when a run ends."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from veles_lite import settings
from veles_lite.array import Array, Values
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, VelesError, blame, suggest
from veles_lite.flow.gates import Bool
from veles_lite.flow.unit import Unit
from veles_lite.units.data.loader import Loader
from veles_lite.units.losses.loss import Loss, Score

_MEASURES = ("validation_loss", "validation_accuracy")


class Epoch(TypedDict):
    epoch: int
    train_loss: float
    train_seconds: float
    validation_loss: float
    validation_accuracy: float | None


class DivergenceError(VelesError):
    """A loss that is no longer a finite number."""


class Decision(Unit):
    """Ends the run after `epochs`, or after `patience` epochs in a row that don't beat the best one.

    It then puts the best epoch's state back into `layers`, has the test set scored, and sets `complete`.
    `monitor` is "validation_accuracy" or "validation_loss": by default the first, where it has a meaning.
    """

    MAPPING = ("decision",)
    KEEPS_BOOKS = True
    UNIT_ARGUMENTS = ("loader", "loss", "layers")

    def __init__(
        self,
        loader: Loader,
        loss: Loss,
        layers: Sequence[Unit] = (),
        *,
        epochs: int,
        patience: int | None = None,
        monitor: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.loader, self.loss, self.layers = loader, loss, list(layers)
        with blame(self):
            self.epochs = settings.whole("epochs", epochs)
            self.patience = None if patience is None else settings.whole("patience", patience)
            self.monitor = _MEASURES[loss.HAS_ACCURACY] if monitor is None else monitor
            if self.monitor not in _MEASURES:
                choices = " or ".join(map(repr, _MEASURES))
                raise BadFormatError(
                    f"monitor is {choices}, not {monitor!r}.{suggest(f'validation_{monitor}', _MEASURES)}"
                )
            if self.monitor == "validation_accuracy" and not loss.HAS_ACCURACY:
                raise BadFormatError(f"{type(loss).__name__} has no accuracy to monitor. Use 'validation_loss'.")
        self.epoch_ended = Bool()
        """True for one round, after the last batch of validation."""
        self.complete = Bool()
        self.start_over()

    def initialize(self, device: Device) -> None:
        super().initialize(device)
        settings.whole("epochs", self.epochs)
        self.start_over()

    def start_over(self) -> None:
        self.history: list[Epoch] = []
        self.best: Epoch | None = None
        self.test: Score | None = None
        self.best_state: dict[Array, Values] = {}
        self.latest_state: dict[Array, Values] = {}
        """What the last step left, once the best state is back in place."""
        self._train_loss: float | None = None
        self.epoch_ended.set(False)
        self.complete.set(False)

    def saved_progress(self) -> dict[str, Any]:
        """Where it stands, for `resume_from`."""
        return {"history": self.history, "best": self.best, "train_loss": self._train_loss}

    def resume_from(
        self, best_state: dict[Array, Values], history: list[Epoch], best: Epoch | None, train_loss: float | None
    ) -> None:
        """The loader has resumed already."""
        self.history, self.best, self._train_loss = list(history), best, train_loss
        self.best_state, loader = best_state if best else {}, self.loader
        if history and loader.split == "validation" and loader.position == loader.samples and self.is_over():
            # Scoring the last epoch again leads to the end as it did before.
            loader.resume_from(loader.epoch, "validation", 0, self.history.pop()["train_seconds"])

    def run(self) -> None:
        loader = self.loader
        self.epoch_ended.set(loader.pass_ended and loader.split == "validation")
        if not loader.pass_ended:
            return
        score = self.loss.score_of(np.concatenate(loader.ranks.gathered(self.loss.take_totals())))
        if not math.isfinite(score.loss):
            self._give_up(score.loss)
        if loader.split == "train":
            self._train_loss = score.loss
        elif loader.split == "validation":
            self._end_epoch(score)
        else:
            self.test = score
            self.complete.set(True)

    def _end_epoch(self, score: Score) -> None:
        assert self._train_loss is not None
        epoch = Epoch(
            epoch=self.loader.epoch,
            train_loss=self._train_loss,
            train_seconds=self.loader.train_seconds,
            validation_loss=score.loss,
            validation_accuracy=score.accuracy,
        )
        self.history.append(epoch)
        if self.best is None or self._rank(epoch) < self._rank(self.best):
            self.best = epoch
            self.best_state = {array: array.read() for layer in self.layers for array in layer.state().values()}
        if self.is_over():
            self.latest_state = {array: array.read() for array in self.best_state}
            self._restore_best()
            if self.loader.data.test is None:
                self.complete.set(True)
            else:
                self.loader.next_split = "test"

    def is_over(self) -> bool:
        assert self.best is not None
        epoch = self.history[-1]["epoch"]
        return epoch >= self.epochs or (self.patience is not None and epoch - self.best["epoch"] >= self.patience)

    def cost_of(self, epoch: Epoch) -> float:
        """What is monitored, so that less is better: the share of wrong answers, or the loss."""
        accuracy = epoch["validation_accuracy"] if self.monitor == "validation_accuracy" else None
        return epoch["validation_loss"] if accuracy is None else 1 - accuracy

    def _rank(self, epoch: Epoch) -> tuple[float, float]:
        """Accuracy often ties on small sets, and then the loss decides."""
        return self.cost_of(epoch), epoch["validation_loss"]

    def _restore_best(self) -> None:
        for array, values in self.best_state.items():
            array.write(values)

    def _give_up(self, loss: float) -> None:
        self._restore_best()
        kept = f" The weights of epoch {self.best['epoch']} are back in place." if self.best else ""
        raise DivergenceError(
            f"the {self.loader.split} loss turned {'NaN' if np.isnan(loss) else 'infinite'} in epoch "
            f"{self.loader.epoch}. Lower the learning rate, or scale the data.{kept}"
        )
