"""All that a run consists of between two steps: taking it down, and putting it back."""

from __future__ import annotations

import zlib
from dataclasses import astuple
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.kernels.launch import ceil_div
from veles_lite.snapshot import Snapshot, understanding
from veles_lite.units.batches.parts import first_part
from veles_lite.units.data.dataset import Dataset
from veles_lite.units.data.rows import Rows
from veles_lite.units.data.signature import Signature
from veles_lite.units.networks.description import (
    changed_setting,
    describe_loss,
    describe_network,
    describe_unit,
    first_difference,
)

if TYPE_CHECKING:
    from veles_lite.units.training.training import Training

_SAMPLES_FROM_DISK = 256
_TOTALS = "/totals"
_FINGERPRINTS: WeakKeyDictionary[Dataset, dict[str, Any]] = WeakKeyDictionary()


def capture(training: Training, *, as_trained: bool, totals: Values | None = None) -> Snapshot:
    """`as_trained` takes the weights that the last step left, even if the best ones are back in place.

    `totals` are the loss's, of all ranks. Without them, the other ranks' rows count as zero.
    """
    decision, (layers, weights) = training.decision, training.saver.layers()
    latest = decision.latest_state if as_trained else {}
    tensors = {key: latest[a] if a in latest else a.read() for key, a in (weights | _other_arrays(training)).items()}
    for key, array in weights.items():
        if array in decision.best_state and not np.array_equal(decision.best_state[array], tensors[key]):
            tensors[f"/best/{key}"] = decision.best_state[array]
    own = training.loss.totals.read()
    tensors[_TOTALS] = np.pad(own, [(0, training.batch_size - len(own)), (0, 0)]) if totals is None else totals
    run = {
        "seed": training.seed,
        "epochs": int(training.epochs),
        "batch_size": int(training.batch_size),
        **_stepping(training),
        "data": fingerprints(training.data),
        "epoch_samples": training.loader.data.train.samples,
        "loader": training.loader.saved_progress(),
        "decision": decision.saved_progress(),
        "step": training.optimizer.step,
        "rate": training.optimizer.assigned_rate,
    }
    facts = {
        "layers": layers,
        "obstacle": training.why_not_alone(),
        "loss": training.saver.loss(),
        "optimizer": describe_unit(training.optimizer),
        "signature": Signature.of(training.data).to_json(),
        "run": run,
    }
    return Snapshot(facts, tensors | training.saver.constants)


def require_same_run(training: Training, snapshot: Snapshot, path: Path, weights_exist: bool) -> None:
    with understanding(path):
        difference = _difference(training, snapshot.facts, weights_exist)
    if difference:
        raise BadFormatError(
            f"{path} can't be resumed: {difference}. Change that back, or start anew in another folder."
        )


def synchronize_ranks(training: Training) -> None:
    """Make sure that all ranks have built the same run, and give them the weights of rank 0."""
    ranks, arrays = training.ranks, [array for layer in training.layers for array in layer.state().values()]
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


def restore(training: Training, snapshot: Snapshot, path: Path) -> None:
    """The training is initialized, and has passed `require_same_run`."""
    weights, tensors = describe_network(training.flat_network)[1], dict(snapshot.tensors)
    arrays = weights | _other_arrays(training)
    for key, array in arrays.items():
        if array in training.optimizer.moments and key in tensors:  # momentum may have been turned on or off
            tensors[key] = np.concatenate([tensors[key], np.zeros(array.shape, array.dtype)])[: array.shape[0]]
        if key not in tensors or (array.allocated and tensors[key].shape != array.shape):
            found = f"is {shape_text(tensors[key].shape)}" if key in tensors else "is missing"
            raise BadFormatError(f"{path} can't be resumed: its {key} {found}, and this run has {array}.")
    with understanding(path):
        for key, array in arrays.items():
            array.write(tensors[key])
        training.loss.totals.write(tensors[_TOTALS][training.ranks.rows(training.batch_size)])
        run = _in_our_epochs(snapshot.facts["run"], training)
        training.optimizer.step = run["step"]
        if run.get("rate") is not None:
            training.optimizer.rate = run["rate"]
        training.loader.resume_from(**run["loader"])
        best = {array: tensors.get(f"/best/{key}", tensors[key]) for key, array in weights.items()}
        training.decision.resume_from(best, **run["decision"])


def _in_our_epochs(run: dict[str, Any], training: Training) -> dict[str, Any]:
    """Cached features make an epoch of another length. A run that had none, or had them, is as far along as it was."""
    then, now = run.get("epoch_samples", run["data"]["train"]["shape"][0]), training.loader.data.train.samples
    if then == now:
        return run
    size, loader = training.batch_size, dict(run["loader"])
    ratio = Fraction(ceil_div(now, size), ceil_div(then, size))
    if loader["split"] == "train":
        loader["position"] = min(now, int(ceil_div(loader["position"], size) * ratio) * size)
    return run | {"loader": loader, "step": int(run["step"] * ratio)}


def _stepping(training: Training) -> dict[str, object]:
    ema = training.average and training.average.decay
    batches = {"shuffle": training.loader.shuffle, "accumulate": training.accumulator.batches}
    return {**batches, "ema": ema, "precision": training.precision}


def _other_arrays(training: Training) -> dict[str, Array]:
    """A layer's name can't start with a slash, so these keys are no layer's."""
    arrays = {f"/moments/{number}": array for number, array in enumerate(training.optimizer.moments)}
    for unit in set(training.walk()) - set(training.layers):
        arrays |= {f"/units/{unit.path}/{name}": array for name, array in unit.state().items()}
    return arrays


def _difference(training: Training, facts: dict[str, Any], weights_exist: bool) -> str | None:
    if "workflow" in facts:
        return "its workflow was wired by hand"
    run, loss, optimizer = facts["run"], describe_loss(training.loss), describe_unit(training.optimizer)
    if difference := first_difference(facts["layers"], describe_network(training.flat_network)[0], weights_exist):
        return difference
    for role, ours in (("loss", loss), ("optimizer", optimizer)):
        if facts[role]["type"] != ours["type"]:
            return f"its {role} is {facts[role]['type']}, but here it is {ours['type']}"
    if change := changed_setting(facts["loss"]["settings"], loss["settings"]):
        return f"its loss {change}"
    ours = {"batch_size": training.batch_size, **_stepping(training)}
    before_format_2 = {"accumulate": 1, "ema": None, "precision": "float32"}
    run = run | {"batch_size": training.loader.capped_batch_size(run["batch_size"])}
    if change := changed_setting({name: (before_format_2 | run)[name] for name in ours}, ours):
        return f"it {change}"
    for split, now in fingerprints(training.data).items():
        if (then := run["data"][split])["shape"] != now["shape"]:
            return f"its {split} set was {shape_text(then['shape'])}, but here it is {shape_text(now['shape'])}"
        if then != now:
            return f"its {split} set held other samples"
    saved, signature = Signature.from_json(facts["signature"]), Signature.of(training.data)
    if saved.classes != signature.classes:
        return f"its classes were {saved.classes}, but here they are {signature.classes}"
    for key, part in signature.parts.items():
        old, new = saved.parts[key].preprocessing.inputs, part.preprocessing.inputs
        if not np.allclose(astuple(old) if old else np.inf, astuple(new) if new else np.inf, rtol=1e-6, atol=1e-12):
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
