"""The unit that scores each pass and decides when a run ends."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from veles_lite import settings
from veles_lite.array import Array, Values
from veles_lite.data.parts import each_part, from_parts
from veles_lite.data.signature import Signature
from veles_lite.devices.device import Device
from veles_lite.errors import DivergenceError, blame
from veles_lite.flow.checkpoint import state_of
from veles_lite.flow.gates import Bool
from veles_lite.flow.steady import UNLIMITED, Steady
from veles_lite.flow.unit import Unit
from veles_lite.sequences import Sequences, padded_sequences
from veles_lite.transforms.places import is_users
from veles_lite.units.batches.tensor import parts_of, steps_of
from veles_lite.units.loading.loader import Loader
from veles_lite.units.losses.loss import Loss
from veles_lite.units.losses.tallies import Score
from veles_lite.units.training.history import Epoch, History
from veles_lite.units.training.metrics import Collector, Metrics
from veles_lite.units.training.monitor import Monitor, metric_names

_MOST_PENDING_VALUES = 2**16


class _Complete(Bool):
    """In a Training, a user's unit that sets it asks for the end, which takes a validation first."""

    asks: Callable[[], None] | None = None

    def set(self, value: object) -> None:
        if value and self.asks is not None:
            self.asks()
        else:
            self.decide(value)

    def decide(self, value: object) -> None:
        super().set(value)


class Decision(Unit, Steady):
    """Ends the run after `epochs`, or after `patience` epochs in a row that don't beat the best one.

    It then puts the best epoch's state back into `layers`, has the test set scored, and sets `complete`. `monitor` is a
    key of the history: by default "validation_accuracy" where that has a meaning, or else "validation_loss". `callback`
    gets each epoch's record. It scores the passes of the `loader` by the `loss`. `metrics` and `monitor_mode` are as
    for `Training`.

    Examples:
        >>> loader, loss = Loader(load_dataset("digits")), SoftmaxCrossEntropy()
        >>> Workflow().end_point.gate_block = ~Decision(loader, loss, epochs=5).complete
    """

    MAPPING = ("decision",)
    IS_BOOKKEEPING = True
    UNIT_ARGUMENTS = ("loader", "loss", "layers")
    TRANSIENT = ("history", "best", "test", "best_state", "state_arrays", "complete", "stop_asked", "finished")

    _train: dict[str, float | None]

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
        metrics: Metrics | None = None,
        monitor_mode: Literal["max", "min"] | None = None,
        callback: Callable[[Epoch], object] | None = None,
    ) -> None:
        super().__init__(name=name)
        self.loader, self.loss, self.layers = loader, loss, list(layers)
        with blame(self):
            self.epochs = settings.integer("epochs", epochs)
            self.patience = None if patience is None else settings.integer("patience", patience)
            self.metrics, self.callback, self._collector = metrics, callback, Collector(metrics)
            self._named_metrics = {name: m for own in self._collector.metrics.values() for name, m in own.items()}
            self.criterion = Monitor.chosen(monitor, monitor_mode, loss, self._named_metrics)
        self.epoch_ended = Bool()
        """True for one round, after the last batch of validation."""
        self.complete = _Complete()
        self.start_over()

    def initialize(self, device: Device) -> None:
        super().initialize(device)
        settings.integer("epochs", self.epochs)
        if self.metrics:
            self.loss.input.keep()
        self.start_over()

    @property
    def monitor(self) -> str:
        return self.criterion.key

    @monitor.setter
    def monitor(self, key: str) -> None:
        self.criterion = Monitor.chosen(key, None, self.loss, self._named_metrics)

    def check_monitor(self) -> None:
        """Once the loss is initialized."""
        with blame(self):
            self.criterion.require_among(metric_names(self.loss, self._named_metrics, self.loss.layout.names))

    def stop(self) -> None:
        """End the run as its last epoch would. An epoch that has begun is cut short, and validated."""
        self.stop_asked = True

    def wind_down(self) -> None:
        """Between two steps, once all ranks know of the stop."""
        loader, self._stopping = self.loader, True
        if loader.training and not loader.pass_ended:
            self._train = self._pass_score().figures()
            loader.end_the_pass()
        elif self.epoch_ended and not self.finished:
            self._finish_between_steps()

    def start_over(self) -> None:
        self.history = History()
        self.best: Epoch | None = None
        self.test: Score | None = None
        self.best_state: dict[Array, Values] = {}
        self.state_arrays: Collection[Array] = ()
        """The layers', while epochs are replayed, in which none can come or go."""
        self._latest_state: dict[Array, Values] = {}
        """What the last step left, once the best state is back in place."""
        self._train = {}
        self.stop_asked = self._stopping = False
        self.finished = False
        """Whether the last epoch is over."""
        self._collector.batches.clear()
        self._pending: list[tuple[Any, Any, Values | None]] = []
        """The outputs, targets and weights of batches that the collector hasn't got yet."""
        self.epoch_ended.set(False)
        self.complete.decide(False)

    @contextmanager
    def as_trained(self) -> Iterator[None]:
        """Inside, the layers have the state that the last step left, even if the best one is back in place."""
        for array, values in self._latest_state.items():
            array.write(values)
        try:
            yield
        finally:
            if self._latest_state:
                self.restore_best()

    def saved_progress(self) -> dict[str, Any]:
        """Where it stands, for `resume_from`. Of the best state, None stands for what the layers hold anyway."""
        return {
            "history": self.history,
            "best": self.best,
            "best_state": [None if np.array_equal(best, a.peek()) else best for a, best in self.best_state.items()],
            "train": self._train,
            "stopping": self._stopping and not self.epoch_ended,  # after its end, a stopped run can go on
        }

    def resume_from(
        self,
        history: list[Epoch],
        best: Epoch | None,
        best_state: list[Values | None],
        train: dict[str, float | None],
        stopping: bool,
    ) -> None:
        """The layers, the loader and the loss have resumed already."""
        self.history, self.best, self._train, loader = History(history), best, train, self.loader
        if best is not None:
            pairs = zip(self._layers_state().items(), best_state, strict=True)
            self.best_state = {array: now if saved is None else saved for (array, now), saved in pairs}
        self.stop_asked = self._stopping = stopping
        self.complete.decide(False)
        if loader.split == "validation" and loader.position == loader.samples and history and self.is_over():
            self._finish_between_steps()
        elif loader.split == "validation" and loader.position < loader.samples and self.metrics:
            loader.resume_from(loader.epoch, "validation", 0, loader.train_seconds)  # metrics need the whole pass
            self.loss.start_over()

    def run(self) -> None:
        loader = self.loader
        self.epoch_ended.set(loader.pass_ended and loader.split == "validation")
        if self.metrics and not loader.training and loader.samples:
            self._collect()
        if not loader.pass_ended:
            return
        if loader.split == "train":
            self._train = self._pass_score().figures()
        elif loader.split == "validation":
            self._end_epoch(self._pass_score())
        else:
            self.test = self._pass_score() if loader.samples else None
            self.complete.decide(True)

    def steady_firings(self) -> int:
        collects = self.metrics and not self.loader.training
        return 0 if collects or self.loader.pass_ended or self.epoch_ended else UNLIMITED

    def _pass_score(self) -> Score:
        ranks = self.loader.ranks
        score = self.loss.score_of(np.concatenate(ranks.gathered(self.loss.take_totals())))
        if not math.isfinite(score.loss):
            self._give_up(score.loss)
        if self.loader.training or not self.metrics:
            return score
        if self._pending:
            self._predict_the_pending()
        self._collector.batches = [batch for own in ranks.gathered(self._collector.batches) for batch in own]
        with blame(self):
            return score.with_metrics(self._collector.take())

    def _collect(self) -> None:
        loss = self.loss
        if not loss.live.peek()[0]:
            return
        count = loss.input.shape[0]

        def on_the_host(array: Array) -> Values | Sequences:
            values, steps = array.copy_out()[:count], steps_of(array)
            if steps is None or steps.lengths is None:
                return values
            return padded_sequences(values, steps.on_the_host()[:count])

        outputs, targets = (each_part(on_the_host, from_parts(parts_of(array))) for array in (loss.input, loss.target))
        weights = None if loss.weights is None else loss.weights.read()[:count]
        if not self._pending:
            self._first_pending = self.loader.indices.read()[0]
        self._pending.append((outputs, targets, weights))
        # A user's `predict` may mix a batch's samples, and among ranks the batches take turns.
        is_plain = isinstance(outputs, np.ndarray) and isinstance(targets, np.ndarray) and not is_users(loss.predict)
        if not is_plain or self.loader.ranks.size > 1 or len(self._pending) * outputs.size >= _MOST_PENDING_VALUES:
            self._predict_the_pending()

    def _predict_the_pending(self) -> None:
        """Small batches go together, since the host's work for one hardly depends on its size."""
        loss, signature, batches, self._pending = self.loss, Signature.of(self.loader.data), self._pending, []
        outputs, targets, weights = (
            own[0] if len(own) == 1 or own[0] is None else np.concatenate(own) for own in zip(*batches, strict=True)
        )
        with blame(self):
            predictions, targets = signature.unscaled(loss.predictions(outputs)), signature.unscaled(targets)
            self._collector.add(self._first_pending, predictions, targets, weights, loss.ignored_labels())

    def _end_epoch(self, score: Score) -> None:
        train = {f"train_{name}": value for name, value in self._train.items() if name.endswith("loss")}
        epoch: Epoch = {"epoch": self.loader.epoch, **train, "train_seconds": self.loader.train_seconds}
        epoch |= {f"validation_{name}": value for name, value in score.figures().items()}
        self.history.append(epoch)
        if self.best is None or self._rank(epoch) < self._rank(self.best):
            self.best = epoch
            self.best_state = self._layers_state()
        if self.callback is not None:
            self.callback(dict(epoch))
        if self.is_over():
            self._finish()

    def _layers_state(self) -> dict[Array, Values]:
        arrays = self.state_arrays or (array for layer in self.layers for array in state_of(layer).values())
        return {array: array.peek() for array in arrays}

    def _finish_between_steps(self) -> None:
        self._finish()
        if self.complete:  # only a firing of its own leads to the end point
            self.complete.decide(False)
            self.loader.rest()

    def _finish(self) -> None:
        self._latest_state = {array: array.peek() for array in self.best_state}
        self.finished = True
        self.restore_best()
        if self.loader.data.test is None:
            self.complete.decide(True)
        else:
            self.loader.next_split = "test"

    def is_over(self) -> bool:
        assert self.best is not None
        epoch = self.history[-1]["epoch"]
        stale = self.patience is not None and epoch - self.best["epoch"] >= self.patience
        return bool(self._stopping or stale or epoch >= self.epochs)

    def cost_of(self, epoch: Epoch) -> float:
        return self.criterion.cost_of(epoch)

    def _rank(self, epoch: Epoch) -> tuple[float, float]:
        """Accuracy often ties on small sets, and then the loss decides."""
        return self.cost_of(epoch), epoch["validation_loss"]

    def restore_best(self) -> None:
        for array, values in self.best_state.items():
            if not (array.on_host and array.peek() is values):  # or the device would have to get the same again
                array.write(values)

    def _give_up(self, loss: float) -> None:
        self.restore_best()
        kept = f" The weights of epoch {self.best['epoch']} are back in place." if self.best else ""
        raise DivergenceError(
            f"the {self.loader.split} loss turned {'NaN' if np.isnan(loss) else 'infinite'} in epoch "
            f"{self.loader.epoch}.{kept}"
        )
