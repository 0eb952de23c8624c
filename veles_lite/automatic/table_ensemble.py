"""The model for a table: perceptrons and additive members for each fold, blended by the rows that they didn't see."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from veles_lite.array import Values
from veles_lite.automatic.additive import AdditiveMembers
from veles_lite.automatic.blending import shares_of
from veles_lite.automatic.folds import FoldedRows, folds_of, latest_fold
from veles_lite.data.dataset import Dataset
from veles_lite.data.known_samples import known_samples
from veles_lite.data.rows import chunks
from veles_lite.data.signature import Signature
from veles_lite.data.split import Split
from veles_lite.devices.device import Device
from veles_lite.models.model import Model
from veles_lite.selection import as_device
from veles_lite.transforms.function import jit
from veles_lite.units import AdamW, Cosine, MeanSquaredError, Merge, SoftmaxCrossEntropy, Training, Warmup
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.normalization import Affine
from veles_lite.units.layers.table_members import MemberEmbedding, MemberPerceptrons, MemberSum
from veles_lite.units.losses.loss import Loss
from veles_lite.units.losses.members import MemberLoss
from veles_lite.units.networks.building import build_network
from veles_lite.units.training.monitor import LAST_EPOCH

# These were chosen on the development tables of benchmarks/tables.py.
HIDDEN = 128, 64
_FREQUENCY_SCALES, _POWERS_OF_RELEVANCE = (0.1, 1.0, 6.0), (0.25, 0.75, 1.0)
_RATE, _RATE_OF_EMBEDDINGS, _WEIGHT_DECAY, _STEPS_OF_FULL_DECAY = 2e-2, 6e-3, 0.3, 1600
_MOST_EPOCHS, _FEWEST_EPOCHS, _ROWS_IN_ALL = 32, 12, 160_000
_MOST_PERIODIC, _COPIES_OF_A_SINGLE_FOLD = 200, 2

_MOST_HELD_ROWS, _MOST_HELD_VALUES, _PARTS = 20_000, 2**22, 5
_SECONDS_BETWEEN_SNAPSHOTS, _ROWS_AT_ONCE = 5, 2048


class Held(NamedTuple):
    """Rows, and the members' outputs for them from the folds that held them out, as (rows, outputs, members)."""

    rows: Values
    members: Values


class TableEnsemble:
    """Once `training` has run, `model` and `blended` give the result.

    No member picks its epoch. All run to their end, and the blend tempers those that have overfitted.

    Args:
        data: A table.
        folds: With 1, the members learn from train, and validation blends them.
        epochs: By default they follow from the number of rows.
        balance: Whether each class weighs alike.
        scores_the_latest: Whether a dated table gets one more fold, which holds out its latest rows. It is only scored.
    """

    def __init__(
        self, data: Dataset, folds: int, epochs: int | None, *, balance: bool, scores_the_latest: bool
    ) -> None:
        self.data, self.fold_count, self._epochs = data, folds, epochs
        rows, self._class_weights = data.merge_validation().train, data.class_weights() if balance else None
        weights = np.ones(rows.samples) if rows.weights is None else np.array(rows.weights, float)
        if self._class_weights:
            weights *= np.take(self._class_weights, np.asarray(rows.y).ravel())
        kept = folds_of(data, folds) * (_COPIES_OF_A_SINGLE_FOLD if folds == 1 else 1)
        latest = latest_fold(data, rows.x) if scores_the_latest else None
        self.dates, self._kept = latest[0].name if latest else None, len(kept)
        self._table = FoldedRows(data, rows, weights / weights.mean(), [*kept, latest[1]] if latest else kept)
        form = data.preprocessing.table
        assert form is not None
        placed = [*zip(form.columns, form.starts, strict=False)]
        numbers = [start + place for column, start in placed for place in range(column.numbers)]
        embedded = {start: 1 + len(column.categories or ()) for column, start in placed if column.kind == "embedded"}
        self._columns = numbers, [*embedded], [*embedded.values()]

    @cached_property
    def training(self) -> Training:
        """Of all the perceptrons. Each starts by heeding the features that its fold's curved member found relevant."""
        rows, relevance = len(self._table.folds[0].train), self._additive.relevance
        batch_size = 16 if rows < 200 else 64 if rows < 3000 else 128 if rows < 20_000 else 256
        epochs = self._epochs or int(np.clip(_ROWS_IN_ALL // rows, _FEWEST_EPOCHS, _MOST_EPOCHS))
        embedding, perceptrons = self._perceptrons(len(self._table.folds))
        embedding.scale_features(
            1.3 * np.stack([(relevance + 0.01) ** power for power in _POWERS_OF_RELEVANCE], axis=1)
        )
        decay = _WEIGHT_DECAY * min(1, _STEPS_OF_FULL_DECAY / (epochs * math.ceil(rows / batch_size)))
        training = Training(
            self._table.side_by_side(batch_size),
            [embedding.tune(rate_factor=_RATE_OF_EMBEDDINGS / _RATE, weight_decay=0), perceptrons],
            MemberLoss(),
            AdamW(Warmup(Cosine(_RATE)), weight_decay=decay, betas=(0.9, 0.95)),
            epochs=epochs,
            batch_size=batch_size,
            monitor=LAST_EPOCH,
        )
        # Its epochs may take less time than their snapshots would.
        training.recorder.reports, training.snapshotter.each_epoch = False, False
        training.snapshotter.seconds = _SECONDS_BETWEEN_SNAPSHOTS
        return training

    def blended(self) -> Training:
        """The model, to save. It is initialized on numpy, which compiles nothing."""
        blend = Training(self._as_learnt, self._network(slice(self._kept)), self._loss(), batch_size=256)
        blend.initialize("numpy", seed=self.training.seed)
        return blend

    def model(self, device: Device) -> Model:
        model = Model(
            build_network(self._network(slice(self._kept))), self._loss(), Signature.of(self.data), device, 256
        )
        model.known_samples = known_samples(self._as_learnt)
        return model

    def scorer(self, *, first_fold_only: bool = False) -> Model:
        """The model on numpy, where a few calls take less time than compiling would."""
        network = build_network(self._network(slice(1 if first_fold_only else self._kept)))
        model = Model(network, self._loss(), Signature.of(self.data), as_device("numpy"), _ROWS_AT_ONCE)
        model.pads_batches = model.picks_batch_size = False
        return model

    def held_out(self) -> tuple[Split, Values]:
        """Rows and their outputs. No weight or share that gave a row's outputs was fitted to that row."""
        (rows, members), parts = self._held, np.arange(len(self._held.rows)) % _PARTS
        for number, fold in enumerate(self._table.folds[: self.fold_count] if self.fold_count > 1 else ()):
            parts[np.isin(rows, fold.held)] = number
        outputs = np.zeros(members.shape[:2], np.float32)
        for own in (parts == part for part in np.unique(parts)):
            outputs[own] = members[own] @ self._shares_by(~own)
        return self._table.rows.subset(rows), outputs

    def latest(self) -> tuple[Split, Values]:
        """The same for the latest rows, from members that have learnt from the earlier ones."""
        rows, members = self._outputs_of(self._kept)
        outputs = members @ self._shares_by(np.isin(self._held.rows, self._table.folds[-1].train))
        return self._table.rows.subset(rows), outputs.astype(np.float32)

    @cached_property
    def _as_learnt(self) -> Dataset:
        """Folds have learnt from the validation set too."""
        return self.data.merge_validation() if self.fold_count > 1 else self.data

    @cached_property
    def _additive(self) -> AdditiveMembers:
        return AdditiveMembers(self._table, *self._columns)

    @cached_property
    def _held(self) -> Held:
        each = [self._outputs_of(fold) for fold in range(self._kept)]
        if self.fold_count == 1:
            return Held(each[0].rows, np.mean([held.members for held in each], axis=0))
        return Held(*map(np.concatenate, zip(*each, strict=True)))

    @cached_property
    def _shares(self) -> Values:
        return self._shares_by(slice(None))

    def _shares_by(self, chosen: Values | slice) -> Values:
        rows, members = self._held.rows[chosen], self._held.members[chosen]
        return shares_of(members, self._table.labels[rows], self._table.weights[rows])

    def _loss(self) -> Loss:
        return SoftmaxCrossEntropy(class_weights=self._class_weights) if self.data.classes else MeanSquaredError()

    def _network(self, folds: slice) -> Merge:
        additive = self._additive
        of_kinds, (linear, curved, *others) = np.split(self._shares, [len(_FREQUENCY_SCALES)])
        total: Any = MemberSum()
        total.shares = np.tile(of_kinds / folds.stop, (folds.stop, 1)).astype(np.float32)
        weights = (linear * additive.linear + curved * additive.curved)[:, folds].mean(axis=1)
        branches: list[list[Layer]] = [[*self._trained_perceptrons(folds), total], [additive.layer(weights)]]
        if additive.logarithmic is not None and others[0]:
            scaling = Affine(name="scaling")
            for array, value in zip((scaling.factors, scaling.offsets), additive.exponential_scaling, strict=True):
                array.write(np.full(1, others[0] * value, np.float32))
            branches.append([additive.layer(additive.logarithmic[:, folds].mean(axis=1), logarithmic=True), scaling])
        return Merge(*branches).freeze()

    def _outputs_of(self, fold: int) -> Held:
        table, (embedding, perceptrons) = self._table, self._trained_perceptrons(slice(fold, fold + 1))
        run, rows = jit(lambda x: perceptrons(embedding(x))[:, 0], device="numpy"), table.folds[fold].held
        most = min(_MOST_HELD_ROWS, _MOST_HELD_VALUES // table.outputs) // self.fold_count
        rows, pieces = rows[:: math.ceil(len(rows) / most)], []
        for x in (table.features(rows[some]) for some in chunks((len(rows), max(1000, table.rows.x.shape[1])))):
            pieces.append(np.concatenate([np.swapaxes(run(x), 1, 2), self._additive.outputs(x, fold)], axis=-1))
        return Held(rows, np.concatenate(pieces))

    def _perceptrons(self, folds: int) -> tuple[MemberEmbedding, MemberPerceptrons]:
        width = min(4, _MOST_PERIODIC // max(1, len(self._columns[0])))
        return MemberEmbedding(*self._columns, folds, _FREQUENCY_SCALES, width), MemberPerceptrons(
            self._table.outputs, HIDDEN
        )

    def _trained_perceptrons(self, folds: slice) -> tuple[MemberEmbedding, MemberPerceptrons]:
        layers = self._perceptrons(len(self._table.folds[folds]))
        for layer, trained in zip(layers, self.training.layers, strict=True):
            for name, array in trained.state().items():
                setattr(layer, name, array.peek()[folds])
        return layers
