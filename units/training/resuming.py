"""A Training's snapshot: a description of the model and the run beside a checkpoint, and which run may resume it."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Callable
from copy import deepcopy
from dataclasses import astuple, replace
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.data.dataset import Dataset
from veles_lite.data.known_samples import TENSORS, known_samples
from veles_lite.data.parts import first_part
from veles_lite.data.rows import Rows
from veles_lite.data.signature import Signature
from veles_lite.errors import BadFormatError, blame, shape_text
from veles_lite.flow.checkpoint import Checkpointer, state_of
from veles_lite.flow.unit import Unit
from veles_lite.flow.variables import Variables
from veles_lite.kernels.launch import ceil_div
from veles_lite.snapshot import Snapshot, understanding
from veles_lite.units.batches.tensor import parts_of
from veles_lite.units.layers.holdings import input_names, output_of
from veles_lite.units.layers.layer import Layer
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.description import (
    changed_setting,
    describe_loss,
    describe_network,
    describe_unit,
    first_difference,
    setting_difference,
)
from veles_lite.units.networks.saving import recording_difference

if TYPE_CHECKING:
    from veles_lite.units.training.training import Training

_LOG = logging.getLogger("veles_lite.run")
_SAMPLES_FROM_DISK = 256
_FINGERPRINTS: WeakKeyDictionary[Dataset, dict[str, Any]] = WeakKeyDictionary()


class RunSnapshots:
    """Captures and restores the snapshots of one run of an initialized Training. Make it as the run begins."""

    def __init__(self, training: Training) -> None:
        self._training, self._first_model = training, _model_of(training)
        # A unit's name can't start with a slash, so the roles are no other unit's.
        names: dict[Unit, str] = {layer: str(layer.name) for layer in training.layers}
        names |= {getattr(training, role): f"/{role}" for role in ("loader", "loss", "decision", "optimizer")}
        training.saver.record()  # so that it notices what the run changes
        variables = Variables([training, *names, *training.walk()])
        self._checkpointer = Checkpointer(training, names, batch_test(training), variables)
        self._changing: set[str] = set()
        """The layers, and "/loss", whose recordings the run itself had changed before it was resumed."""

    def capture(self, totals: Values) -> Snapshot | None:
        """None if the run has diverged. `totals` are the loss's, of all ranks. Rows that they lack count as zero."""
        training, checkpoint = self._training, self._checkpointer.capture()
        if checkpoint is None or not np.isfinite(totals).all():
            return None
        training.saver.record()
        changed = {str(unit.name) if isinstance(unit, Layer) else "/loss" for unit in training.saver.changed}
        run = {
            "seed": training.seed,
            "epochs": int(training.epochs),
            "batch_size": int(training.batch_size),
            **_stepping(training),
            "data": fingerprints(training.data),
            "epoch_samples": training.loader.data.train.samples,
            "first_model": None if self._first_model == _model_of(training) else self._first_model,
            "changing": sorted(self._changing | changed),
            "has_stored_layers": training.has_stored_layers,
        }
        facts = {
            "layers": training.saver.layers()[0],
            "obstacle": training.why_not_alone(),
            "loss": training.saver.loss(),
            "optimizer": describe_unit(training.optimizer),
            "signature": Signature.of(training.data).to_json(),
            "run": run,
        }
        whole = {_totals_key(checkpoint): np.pad(totals, [(0, training.batch_size - len(totals)), (0, 0)])}
        known = {TENSORS + name: sums for name, sums in known_samples(training.data).items()}
        return Snapshot(facts | checkpoint.facts, checkpoint.tensors | whole | known | training.saver.constants)

    def restore(self, snapshot: Snapshot, path: Path) -> None:
        """The snapshot has passed `require_same_run`."""
        training = self._training
        with understanding(path), blame(f"{path} can't be resumed"):
            totals = _totals_key(snapshot)
            snapshot.tensors[totals] = snapshot.tensors[totals][training.ranks.rows(training.batch_size)]
            _convert_to_our_epochs(snapshot.facts, training)
            self._checkpointer.restore(snapshot)
            self._first_model = snapshot.facts["run"]["first_model"] or self._first_model
            self._changing = {*snapshot.facts["run"]["changing"]}
            self._require_same_code(snapshot, path)

    def _require_same_code(self, snapshot: Snapshot, path: Path) -> None:
        """Attributes and variables are back. What else the run has changed, only the program can put back."""
        training, facts = self._training, snapshot.facts
        units: list[tuple[str, Any, Layer | Loss]] = [("/loss", facts["loss"], training.loss)]
        units += [(entry["name"], entry, layer) for entry, layer in zip(facts["layers"], training.layers, strict=True)]
        for name, entry, unit in units:
            difference = recording_difference(entry, snapshot.tensors, unit)
            if difference and name not in self._changing:
                raise BadFormatError(
                    f"{unit} has changed: {difference}. Change that back, or start anew in another folder."
                )
            if difference and training.ranks.leads:
                _LOG.warning("%s isn't as it was when %s was written: %s.", unit, path, difference)


def batch_test(training: Training) -> Callable[[object, Array | Values, bool], bool]:
    """For a `Checkpointer`: what flows between the layers, and what a layer or a loss keeps for its backward pass."""
    loader, rows = training.loader, len(training.ranks.rows(training.batch_size))
    batches = [loader.output, loader.target, loader.weights, loader.indices, loader.live]
    for layer in training.layers:
        batches += [*(getattr(layer, name, None) for name in input_names(layer)), output_of(layer)]
    arrays = {array for batch in batches if batch is not None for array in (batch, *parts_of(batch).values())}

    def is_batch(holder: object, array: Array | Values, is_new: bool) -> bool:
        if isinstance(array, Array) and array in arrays:
            return True
        if not isinstance(holder, Layer | Loss):
            return False
        if isinstance(array, Array) and not array.allocated:
            return True
        return bool(array.shape) and (is_new or (len(array.shape) > 1 and array.shape[0] == rows))

    return is_batch


def require_same_run(training: Training, snapshot: Snapshot, path: Path, weights_exist: bool) -> None:
    with understanding(path):
        difference = _difference(training, snapshot.facts, weights_exist)
    if difference:
        raise BadFormatError(
            f"{path} can't be resumed: {difference}. Change that back, or start anew in another folder."
        )


def start_over(training: Training) -> None:
    """Go back to before the first step, with the weights as they stand."""
    for unit in (training.loader, training.loss, training.decision, training.optimizer, training.average):
        if unit is not None:
            unit.start_over()


def synchronize_ranks(training: Training) -> None:
    """Make sure that all ranks have built the same run, and give them the weights of rank 0."""
    ranks, arrays = training.ranks, [array for layer in training.layers for array in state_of(layer).values()]
    own = {
        "data": fingerprints(training.data),
        "layers": describe_network(training.flat_network)[0],
        "settings": (training.seed, training.epochs, training.batch_size, _stepping(training)),
        "loss, optimizer or decision": [
            describe_loss(training.loss),
            *map(describe_unit, (training.optimizer, training.decision)),
        ],
    }
    first, *others = ranks.gathered(own)
    for rank, theirs in enumerate(others, start=1):
        if differing := [name for name in own if theirs[name] != first[name]]:
            raise BadFormatError(
                f"Rank {rank} differs from rank 0 in its {' and '.join(differing)}. Each rank must build the same "
                "workflow, from the whole data set. Seed whatever it draws at random."
            )
    weights = ranks.from_leader(lambda: [array.read() for array in arrays])
    for array, values in zip(arrays, weights, strict=True):
        array.write(values)


def _model_of(training: Training) -> dict[str, Any]:
    return deepcopy({"layers": describe_network(training.flat_network)[0], "loss": describe_loss(training.loss)})


def _totals_key(snapshot: Snapshot) -> str:
    return str(snapshot.facts["checkpoint"]["progress"]["/loss"]["totals"]["tensor"])


def _convert_to_our_epochs(facts: dict[str, Any], training: Training) -> None:
    """Cached features make an epoch of another length. A run that had none, or had them, is as far along as it was."""
    then, now, size = facts["run"]["epoch_samples"], training.loader.data.train.samples, training.batch_size
    if then == now:
        return
    loader, optimizer = (facts["checkpoint"]["progress"][role] for role in ("/loader", "/optimizer"))
    ratio = Fraction(ceil_div(now, size), ceil_div(then, size))
    if loader["split"] == "train":
        loader["position"] = min(now, int(ceil_div(loader["position"], size) * ratio) * size)
    optimizer["step"] = int(optimizer["step"] * ratio)


def _stepping(training: Training) -> dict[str, object]:
    ema = training.average and training.average.decay
    batches = {"shuffle": training.loader.shuffle, "accumulate": training.accumulator.batches}
    return {**batches, "ema": ema, "precision": training.precision}


def _model_difference(saved: dict[str, Any], training: Training, weights_exist: bool) -> str | None:
    if difference := first_difference(saved["layers"], training.flat_network, weights_exist):
        return difference
    theirs, ours, heads = saved["loss"], describe_loss(training.loss), training.loss.heads()
    if theirs["type"] != ours["type"]:
        return f"its loss is {theirs['type']}, but here it is {ours['type']}"
    if "" in heads:
        change = setting_difference(theirs, ours, training.loss)
        return change and f"its loss {change}"
    kinds = [
        {**own, "losses": {key: head["type"] for key, head in own["losses"].items()}}
        for own in (theirs["settings"], ours["settings"])
    ]
    if change := changed_setting(*kinds):
        return f"its loss {change}"
    for key, (head, _) in heads.items():
        if change := setting_difference(theirs["settings"]["losses"][key], ours["settings"]["losses"][key], head):
            return f"its loss for {key!r} {change}"
    return None


def _difference(training: Training, facts: dict[str, Any], weights_exist: bool) -> str | None:
    if "workflow" in facts:
        return "its workflow was wired by hand"
    run, optimizer = facts["run"], describe_unit(training.optimizer)
    # If the run itself has changed settings, a new process has the first ones, and the same process has the latest.
    if difference := _model_difference(facts, training, weights_exist):
        if run["first_model"]:
            difference = _model_difference(run["first_model"], training, weights_exist)
        if difference:
            return difference
    if facts["optimizer"]["type"] != optimizer["type"]:
        return f"its optimizer is {facts['optimizer']['type']}, but here it is {optimizer['type']}"
    ours = {"batch_size": training.batch_size, **_stepping(training)}
    run = run | {"batch_size": training.loader.capped_batch_size(run["batch_size"])}
    if change := changed_setting({name: run[name] for name in ours}, ours):
        return f"it {change}"
    saved, signature = Signature.from_json(facts["signature"]), Signature.of(training.data)
    # A run that began without `quick_resize` saw slightly other pixels. Their means must then vouch for the files.
    form = signature.preprocessing.images
    is_resized_anew = form and form.quick_resize and saved.preprocessing.images == replace(form, quick_resize=False)
    for split, now in fingerprints(training.data).items():
        if (then := run["data"][split])["shape"] != now["shape"]:
            return f"its {split} set was {shape_text(then['shape'])}, but here it is {shape_text(now['shape'])}"
        if then != now and not is_resized_anew:
            return f"its {split} set held other samples"
    if saved.classes != signature.classes:
        return f"its classes were {saved.classes}, but here they are {signature.classes}"
    for key, part in signature.parts.items():
        old, new = saved.parts[key].preprocessing.inputs, part.preprocessing.inputs
        tolerance = 0.02 if is_resized_anew else 1e-6
        if not np.allclose(astuple(old) if old else np.inf, astuple(new) if new else np.inf, tolerance, atol=1e-12):
            return "its data was normalized otherwise"
    return None


def fingerprints(data: Dataset) -> dict[str, Any]:
    """Checksums of all that is in memory, and of a few samples on disk. What users' code makes may vary."""
    if data not in _FINGERPRINTS:
        _FINGERPRINTS[data] = {}
        for name, split in ("train", data.train), ("validation", data.validation):
            some, checksum = np.unique(np.linspace(0, split.samples - 1, _SAMPLES_FROM_DISK).astype(int)), 0
            for values in () if split.source else split.columns.values():
                checked = np.ascontiguousarray(values[some] if isinstance(values, Rows) else values)
                checksum = zlib.crc32(checked.data, checksum)
            _FINGERPRINTS[data][name] = {"shape": list(first_part(split.x).shape), "crc32": checksum}
    return _FINGERPRINTS[data]
