"""The workflow that trains a list of layers."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.compiler.precision import TrainingPrecision
from veles_lite.data.dataset import Dataset
from veles_lite.data.known_samples import known_samples
from veles_lite.data.signature import Signature
from veles_lite.devices.device import Device
from veles_lite.errors import DivergenceError, GraphError, blame
from veles_lite.files import replace_file
from veles_lite.flow.checkpoint import state_of
from veles_lite.flow.schedule import Actions
from veles_lite.flow.unit import Repeater, Unit, wiring
from veles_lite.flow.workflow import Workflow
from veles_lite.notebooks import in_a_notebook
from veles_lite.snapshot import Snapshot, read_snapshot, understanding
from veles_lite.transforms.guards import Guards
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.holdings import input_arrays, output_of
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.work import layer_work
from veles_lite.units.loading.loader import Loader
from veles_lite.units.losses.elementwise import MeanSquaredError
from veles_lite.units.losses.loss import Loss
from veles_lite.units.losses.several import Losses
from veles_lite.units.networks.building import build_network
from veles_lite.units.networks.network import LayerLike
from veles_lite.units.networks.saving import Saver
from veles_lite.units.optimizers.optimizer import Optimizer
from veles_lite.units.optimizers.rules import Adam
from veles_lite.units.parallel.launcher import world
from veles_lite.units.training import resuming, stored_layers
from veles_lite.units.training.averaging import AverageSwap, GradientAccumulator, WeightAverage
from veles_lite.units.training.decision import Decision
from veles_lite.units.training.features import FeatureCache
from veles_lite.units.training.gradient_sum import Denominators, GradientSum
from veles_lite.units.training.history import Epoch, History
from veles_lite.units.training.look_ahead import LookAhead
from veles_lite.units.training.marks import Marks, are_finite, learned_arrays
from veles_lite.units.training.metrics import Metrics
from veles_lite.units.training.monitor import LAST_EPOCH
from veles_lite.units.training.recorder import Recorder
from veles_lite.units.training.run_folder import LAST, REPORT
from veles_lite.units.training.short_epochs import ShortEpochs
from veles_lite.units.training.snapshotter import Snapshotter
from veles_lite.units.training.status import reporting_status
from veles_lite.units.training.suitability import require_aligned_targets, require_suitable

if TYPE_CHECKING:
    from veles_lite.models.evaluation import Evaluation
    from veles_lite.models.model import Model

_LOG = logging.getLogger("veles_lite.run")


class Training(Workflow):
    """Trains layers on a data set. It is a workflow, so units of your own can be linked in.

    repeater → loader → layers → loss → decision → backward units → optimizer → snapshotter → repeater. Batches of
    validation and test go from the decision straight to the snapshotter. Under mpiexec, the processes share each batch.

    Args:
        data: A `Dataset`.
        layers: Layers, networks, or descriptions such as {"type": "depooling", "pool": "pool1"}.
        loss: A loss, or a dict of them that matches outputs and targets by key.
        optimizer: By default, `Adam()`.
        epochs: The most passes over the train set.
        batch_size: The last batch of a pass may be smaller.
        shuffle: Whether each epoch has an order of its own, the same on every backend.
        patience: Stop after so many epochs in a row that don't beat the best.
        monitor: The key of the history that picks the best epoch. By default the accuracy, or else the loss.
        loss_weights: A factor for each of a dict of losses.
        metrics: Names such as "f1", or functions of targets and predictions.
        monitor_mode: "max" or "min", to monitor such a function.
        callback: It gets each epoch's record.
        accumulate: The optimizer steps once in so many batches.
        ema: A decay such as 0.99. A moving average of the weights is then validated and kept.
        cache_features: The frozen layers at the start run once for each sample, and not in every epoch.
        sync_batch_norm: Among ranks, batch norms standardize by the whole batch.

    Examples:
        >>> training = Training(load_dataset("digits"), [FullyConnected(10)], SoftmaxCrossEntropy(), Adam(1e-2))
        >>> training.fit()[-1]["validation_accuracy"] > 0.9
        True
    """

    batch_size: int
    epochs: int

    def __init__(
        self,
        data: Dataset,
        layers: LayerLike | Sequence[LayerLike | Mapping[str, Any]],
        loss: Loss | Mapping[str, Loss],
        optimizer: Optimizer | None = None,
        *,
        epochs: int = 10,
        batch_size: int = 32,
        shuffle: bool = True,
        patience: int | None = None,
        monitor: str | None = None,
        name: str | None = None,
        loss_weights: Mapping[str, float] | None = None,
        metrics: Metrics | None = None,
        monitor_mode: Literal["max", "min"] | None = None,
        callback: Callable[[Epoch], object] | None = None,
        accumulate: int = 1,
        ema: float | None = None,
        cache_features: bool = False,
        sync_batch_norm: bool = False,
    ) -> None:
        super().__init__(name=name)
        if loss_weights is not None and not isinstance(loss, Mapping):
            raise GraphError("loss_weights go with a dict of losses.")
        loss = Losses(loss, loss_weights) if isinstance(loss, Mapping) else loss
        self.loss, self.optimizer = loss, Adam() if optimizer is None else optimizer
        _require_unused(self.loss, Loss, "loss")
        _require_unused(self.optimizer, Optimizer, "optimizer")
        self.repeater = Repeater(name="repeater")
        self.loader = Loader(data, batch_size, shuffle=shuffle, name="loader")
        require_aligned_targets(data, loss)
        self.ranks = self.loader.ranks = world()
        self.sync_batch_norm = sync_batch_norm
        self.flat_network = build_network(layers)
        self.layers = self.flat_network.layers
        """The plain layers, those of all branches, in firing order."""
        self.has_stored_layers = False
        """Whether some came from a release's snapshot, in the place of newer ones."""
        self._cache = FeatureCache(self.flat_network) if cache_features else None
        self._wired = self._cache.head if self._cache else self.flat_network
        self._cached: tuple[Dataset, Dataset] | None = None
        self.decision = Decision(
            self.loader, loss, self.layers, epochs=epochs, patience=patience, monitor=monitor, name="decision",
            metrics=metrics, monitor_mode=monitor_mode, callback=callback,
        )  # fmt: skip
        self.decision.complete.asks = self.stop
        self.accumulator = GradientAccumulator(self.loader, self.layers, loss, accumulate, name="accumulator")
        self.average = None if ema is None else WeightAverage(self.layers, ema, name="average")
        self._first_state: dict[Array, Values] = {}
        self._first_rate = self.optimizer.rate
        self.recorder = Recorder(self.decision, name="recorder")
        self.loss.name, self.optimizer.name = loss.name or "loss", self.optimizer.name or "optimizer"
        self.link_attrs(self.loader, "batch_size").link_attrs(self.decision, "epochs")
        self.snapshotter = Snapshotter(self.recorder, self._capture, name="snapshotter")
        self.between_steps = lambda signals: self._after_round()
        self.settings: dict[str, object] = {}
        """Whatever else the report is to list."""
        self._parameters: list[Tensor | Layer] = []
        self._model: Model | None = None
        self._links_of_the_model = Guards()
        self._short_epochs: ShortEpochs | None = None
        self._wire_forward()
        self._wire_backward()

    @property
    def data(self) -> Dataset:
        given, features = self._cached or (None, None)
        return given if given is not None and self.loader.data is features else self.loader.data

    def __getitem__(self, path: str) -> Unit:
        """The unit or the block of this name."""
        cached = {layer.name: layer for layer in self._cache.backbone.layers} if self._cache else {}
        return self.flat_network.blocks.get(path) or cached.get(path) or super().__getitem__(path)

    def fit(
        self,
        device: Device | str = "auto",
        seed: int = 0,
        out: str | Path | None = None,
        resume: bool = False,
        *,
        fuse: bool = True,
        snapshot_seconds: float = 300,
        tensorboard: bool = False,
        progress: bool | None = None,
        callback: Callable[[Epoch], object] | None = None,
        precision: TrainingPrecision | None = None,
    ) -> History:
        """Initialize, train, and return a record for each epoch. Layers that have weights start from them.

        `out` gets figures, snapshots and a report. With `resume`, the run in it goes on, with its own seed.
        `progress` shows the layers and each epoch: by default on a terminal or in a notebook.
        `callback` gets each epoch's record. `precision` is "float32", "float64", "tf32" or "bfloat16". It is kept.
        """
        self.recorder.out, self.recorder.resume, self.recorder.tensorboard = out, resume, tensorboard
        self.seed, self.fuse, self.snapshotter.seconds = seed, fuse, snapshot_seconds
        self.precision = self.precision if precision is None else precision
        self.decision.callback = callback or self.decision.callback
        if self.ranks.leads and (sys.stdout.isatty() or in_a_notebook() if progress is None else progress):
            self._fit_with_progress(device)
        else:
            self.initialize(device)
            self.run()
        return self.decision.history

    def refit(self, out: str | Path | None = None, resume: bool = False, **options: Any) -> History:
        """After `fit`, train anew from the same first weights and rate, on train and validation together.

        It runs as many epochs as the best one took, and keeps the last. The `options` are those of `fit`.
        """
        if (best := self.decision.best) is None:
            raise GraphError(f"{self}: call fit() before refit(), which takes the number of epochs from it.")
        decision, data, first = self.decision, self.data, self._first_state
        merged, usual = data.merge_validation(), (decision.epochs, decision.patience, decision.criterion)
        for array, values in first.items():
            array.write(values)
        self.loader.data, self.optimizer.rate = merged, self._first_rate
        decision.epochs, decision.patience, decision.monitor = best["epoch"], None, LAST_EPOCH
        try:
            return self.fit(
                **{"device": self.device, "seed": self.seed, "fuse": self.fuse, **options}, out=out, resume=resume
            )
        finally:
            self.loader.data, (decision.epochs, decision.patience, decision.criterion) = data, usual

    def stop(self) -> None:
        """End the run, from a unit or a callback. The best epoch's weights are put back, and the test set scored."""
        self.decision.stop()

    def __repr__(self) -> str:
        history, best = self.decision.history, self.decision.best
        state = (
            f"best epoch {best['epoch']} of {len(history)}, validation loss {best['validation_loss']:#.4g}"
            if best
            else "not trained"
        )
        return f"<Training of {self.flat_network.summary()} on {self.data.train.samples:,} samples: {state}>"

    def predict(self, x: Any, **options: Any) -> Any:
        """As `Model.predict`, with the weights as they stand."""
        return self._as_model("predict").predict(x, **options)

    def evaluate(self, data: Any, **options: Any) -> Evaluation:
        """As `Model.evaluate`, with the weights as they stand."""
        model = self._knowing_its_samples(self._as_model("evaluate"))
        return model.evaluate(data, **{"metrics": self.decision.metrics} | options)

    def save(self, path: str | Path) -> None:
        """Write a snapshot with the weights as they stand: after `fit`, the best epoch's. Only rank 0 writes."""
        self._require_initialized("save")
        if self.ranks.leads:
            snapshot = resuming.RunSnapshots(self).capture(self.loss.totals.read())
            if snapshot is None:
                raise DivergenceError(f"{self}: some of its state is NaN or infinite, so {path} isn't written.")
            snapshot.write(Path(path).expanduser())

    def initialize(self, device: Device | str = "auto", *, seed: int | None = None, fuse: bool | None = None) -> None:
        if self.recorder.resume and any(map(stored_layers.may_differ, self.layers)):
            self._take_stored_layers()
        # The optimizer holds the same list. Which weights the layers have shows only as they are initialized.
        self._parameters[:], self._short_epochs = self.layers, None
        if snapshot := self.ranks.from_leader(partial(self._to_resume, weights_exist=False)):
            seed = snapshot.facts["run"]["seed"]
        device = self.ranks.as_device(device)
        self.loader.live.all_reduce = self.ranks.all_reduce if self.sync_batch_norm and self.ranks.size > 1 else None
        if self._cache:
            self._compute_features(self._cache, device)
        super().initialize(device, seed=seed, fuse=fuse)
        self._parameters[:] = [tensor for layer in self.layers for tensor in Layer.parameters(layer)]
        self._check_layers()
        self._model, self.saver = None, Saver(self.flat_network, self.loss)

    def run(self) -> None:
        """Train for the whole schedule, from the weights as they stand, or else from where the run to resume stood."""
        self._require_initialized("run")
        recorder = self.recorder
        with recorder.claimed():
            if self.loader.epoch:
                resuming.start_over(self)
            if self.ranks.size > 1:
                resuming.synchronize_ranks(self)
            self._first_state = {array: array.peek() for layer in self.layers for array in state_of(layer).values()}
            self._first_rate = self.optimizer.rate
            if recorder.out is not None:
                self._snapshots = resuming.RunSnapshots(self)
                self._resume()
            status = reporting_status(self, recorder.path_of(""), self.settings) if recorder.is_writing else None
            with recorder.recording(), status or nullcontext():
                self._run_and_explain()
            if recorder.is_writing and recorder.reports:
                from veles_lite.report import page

                replace_file(recorder.path_of(REPORT), page.render(self))

    def _run_and_explain(self) -> None:
        self._marks = Marks(self)
        try:
            with self.snapshotter.watching():  # it holds signals back, which a replay mustn't
                super().run()
                self.snapshotter.after_round()
            self._require_finite_weights()
        except DivergenceError as error:
            if error.where == str(self.decision):
                from veles_lite.units.training.divergence import Replay  # a healthy run needs none of it

                error.args = (f"{error.args[0]} {Replay(self, self._marks, self._first_state).explanation()}",)
            raise
        finally:
            del self._marks

    def _require_finite_weights(self) -> None:
        """A `where` can hide NaN weights from the loss."""
        first = self._first_state
        spoilt = [array for array in learned_arrays(self) if array in first and not are_finite([array])]
        if any(np.isfinite(first[array]).all() for array in spoilt):
            with blame(self.decision):
                raise DivergenceError("some weights have turned NaN or infinite, though the loss hasn't.")

    def _actions(self, order: list[Unit]) -> Actions:
        actions_of = super()._actions(order)
        if self._schedule is None or self.ranks.size > 1 or self.loader.streamed or self._wiring.around_firings:
            return actions_of
        if self._short_epochs is None or self._short_epochs.schedule is not self._schedule:
            self._short_epochs = ShortEpochs(self._schedule, self.snapshotter)
        return self._short_epochs.in_place_of(actions_of)

    def _after_round(self) -> None:
        self.snapshotter.after_round()
        self._marks.after_round()

    def _compute_features(self, cache: FeatureCache, device: Device) -> None:
        """The loader then serves those."""
        from veles_lite.models.model import Model

        data = self.data
        signature = replace(Signature.of(data), preprocessing=replace(data.preprocessing, targets=None))
        backbone = Model(cache.backbone, MeanSquaredError(), signature, device, self.batch_size)
        self._cached = data, cache.dataset(data, backbone.predict, self.batch_size)
        self.loader.data = self._cached[1]

    def _fit_with_progress(self, device: Device | str) -> None:
        from veles_lite.units.training import display, reporter  # rich is slow to import

        with reporter.reporters(console := display.make_console(), self) as bar:
            self.initialize(device)
            console.print(f"Device {display.describe_device(self.device)}\n")
            display.print_units(console, self)
            console.print()
            with bar:
                self.run()

    def _last_snapshot(self) -> Snapshot | None:
        path = self.recorder.path_of(LAST)
        return read_snapshot(path) if self.recorder.resume and self.recorder.out is not None and path.exists() else None

    def _to_resume(self, weights_exist: bool = True) -> Snapshot | None:
        if snapshot := self._last_snapshot():
            resuming.require_same_run(self, snapshot, self.recorder.path_of(LAST), weights_exist)
        return snapshot

    def _take_stored_layers(self) -> None:
        snapshot = self.ranks.from_leader(self._last_snapshot)
        with understanding(self.recorder.path_of(LAST)):
            network = snapshot and stored_layers.with_stored_layers(self, snapshot)
        if network:
            self.flat_network, self.has_stored_layers = network, True
            self.layers[:] = self.decision.layers[:] = network.layers
            self._cache = self._cache and FeatureCache(network)
            self._wired = self._cache.head if self._cache else network

    def _capture(self) -> Snapshot | None:
        self.wait_for_workers()
        totals = np.concatenate(self.ranks.gathered(self.loss.totals.read()))
        if not self.recorder.is_writing:
            return None
        with self.decision.as_trained():
            return self._snapshots.capture(totals)

    def _resume(self) -> None:
        loader = self.loader
        if snapshot := self.ranks.from_leader(self._to_resume):
            self._snapshots.restore(snapshot, self.recorder.path_of(LAST))
            if self.ranks.leads and self.decision.finished:
                _LOG.warning("The run had ended in epoch %d. More `epochs` or `patience` let it go on.", loader.epoch)
            if not loader.training and loader.position == loader.samples:
                self.snapshotter.write(best_too=True)
        elif self.recorder.resume and self.ranks.leads:
            _LOG.warning("%s holds no snapshot yet, so the run starts from the beginning.", self.recorder.out)

    def _require_initialized(self, method: str) -> None:
        if not wiring(self).ready:
            raise GraphError(f"{self}: call fit() or initialize() before {method}().")

    def as_model(self) -> Model:
        """Its layers alone, with their weights as they stand whenever the model is used."""
        return self._knowing_its_samples(self._as_model("as_model"))

    def _knowing_its_samples(self, model: Model) -> Model:
        model.known_samples = known_samples(self.data)
        return model

    def _as_model(self, method: str) -> Model:
        self._require_initialized(method)
        if self._model is not None and self._links_of_the_model.hold():
            return self._model
        from veles_lite.models.model import Model

        with (links := Guards()).recording():
            obstacle = self.why_not_alone()
        if obstacle:
            raise GraphError(f"{self}: {method} runs the layers alone, but {obstacle}")
        signature, self._links_of_the_model = Signature.of(self.data), links
        self._model = self._model or Model(
            self.flat_network, self.loss, signature, self.device, self.batch_size, self.fuse
        ).in_precision(self.precision)
        return self._model

    def why_not_alone(self) -> str | None:
        """Why the layers alone don't do what the graph does."""
        for unit, sources in [*self._wired.sources.items(), (self.loss, self.layers[-1:])]:
            for array, source in zip(
                input_arrays(unit) if isinstance(unit, Layer) else [self.loss.input], sources, strict=True
            ):
                if array is not output_of(source or self.loader):
                    return (
                        f"another unit stands between {source or self.loader} and {unit}. "
                        "Make it a Layer, and put it in the list."
                    )
        return None

    def _check_layers(self) -> None:
        self._wiring.ready = False
        require_suitable(self._wired.layers, self.loss)
        self.decision.check_monitor()
        self._wiring.ready = True

    def _wire_forward(self) -> None:
        self.repeater.link_from(self.start_point)
        last: Unit = self.loader.link_from(self.repeater)
        if self.accumulator.batches > 1:
            last = LookAhead(self.loader, self.loss, self.accumulator.batches, name="look_ahead").link_from(last)
        if self.average is not None:
            last = AverageSwap(self.loader, self.average, name="average_swap").link_from(last)
        last = self._wired.wire(last, self.loader, "output")
        self.loss.link_attrs(last, ("input", "output"))
        if self.ranks.size > 1:
            last = Denominators(self.ranks, self.loss, name="denominators").link_from(last)
        self.loss.link_from(last)
        for layer in self.layers:
            layer_work(layer).loaded_batches = [self.loader.output]
        output_of(self.layers[-1]).keep()
        self.loss.link_attrs(self.loader, "target", "weights")
        self.recorder.link_from(self.decision.link_from(self.loss))
        self.end_point.link_from(self.recorder)
        self.repeater.gate_block, self.end_point.gate_block = self.decision.complete, ~self.decision.complete

    def _wire_backward(self) -> None:
        learn, evaluate = (
            Unit(name="learn").link_from(self.recorder),
            Unit(name="evaluate").link_from(self.recorder),
        )
        learn.gate_block, evaluate.gate_block = ~self.loader.training, self.loader.training
        last = learn
        for backward in self._wired.backward_units():
            last = backward.link_from(last)
            backward.only_in_training = True
        if self.ranks.size > 1:
            last = GradientSum(self.ranks, self.loss, self.layers, name="gradient_sum").link_from(last)
        if self.accumulator.batches > 1:
            last = self.accumulator.link_from(last)
        last = self.optimizer.link_from(last).link_attrs(
            self.accumulator if last is self.accumulator else self.loader, "steps_per_epoch"
        )
        last = last if self.average is None else self.average.link_from(last)
        for unit in filter(None, (self.optimizer, self.average)) if self.accumulator.batches > 1 else ():
            unit.gate_skip = self.accumulator.waiting
        self.optimizer.link_attrs(self.decision, "epochs", "history")
        self.optimizer.parameters = self._parameters
        self.snapshotter.link_from(Repeater(name="step_ended").link_from(last, evaluate))
        self.repeater.link_from(self.snapshotter)


def _require_unused(unit: object, kind: type[Unit], argument: str) -> None:
    if isinstance(unit, type) and issubclass(unit, kind):
        raise GraphError(f"{argument} is the class {unit.__name__}. Call it: {unit.__name__}().")
    if not isinstance(unit, kind):
        raise GraphError(f"{argument} must be {'an' if kind is Optimizer else 'a'} {kind.__name__}, not {unit!r}.")
    if wiring(unit).sources:
        raise GraphError(f"{argument} is {unit}, which belongs to another workflow. Make a new one.")
