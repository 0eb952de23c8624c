"""A trained network with all that it takes to use it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Values
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, GraphError, extra, shape_text, suggest
from veles_lite.files import replace_file
from veles_lite.models.evaluation import Evaluation, Scorer
from veles_lite.models.inputs import fitted, read_labelled, read_unlabelled
from veles_lite.models.predictor import Predictor
from veles_lite.units.batches.sequences import Sequences
from veles_lite.units.data.files.loaded import Part
from veles_lite.units.data.files.tables import Dialect
from veles_lite.units.data.preprocessing import Preprocessing
from veles_lite.units.data.samples import Inputs, Stored, as_floats, is_pixels, read_inputs, read_targets
from veles_lite.units.data.signature import Signature
from veles_lite.units.data.sources import Source
from veles_lite.units.layers.layer import Layer
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.composite import Composite
from veles_lite.units.networks.network import Network


class Model:
    """What `load_model` gives. Any number of threads may use it."""

    def __init__(
        self, network: Network, loss: Loss, signature: Signature, device: Device, batch_size: int, fuse: bool = True
    ) -> None:
        self.loss, self.signature, self.device, self.batch_size = loss, signature, device, batch_size
        self._network, self.predictor = network, Predictor(network, device, fuse)

    @property
    def layers(self) -> list[Layer]:
        return self._network.layers

    @property
    def classes(self) -> tuple[str, ...] | None:
        return self.signature.classes

    @property
    def preprocessing(self) -> Preprocessing:
        """For `load_dataset`, to read other images as this model takes them."""
        return self.signature.preprocessing

    def network(self, until: str | int = -1) -> Composite:
        """Twins of its layers, to train further, up to the one of this name or place. They share its weights."""
        with self.predictor.lock:
            twins = self._network.copy()
        layers = twins.layers
        named: dict[str | int, Layer] = {str(layer.name): layer for layer in layers}
        named |= {place: layers[place] for place in range(-len(layers), len(layers))}
        if until not in named:
            raise GraphError(f"The model has no layer {until!r}.{suggest(str(until), map(str, named))}")
        return Composite(twins.leading_to(named[until]))

    def predict(
        self,
        x: ArrayLike | Source | Sequence[Source],
        *,
        missing: Literal["error", "fill"] | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
    ) -> Values:
        """For a classifier the probability of each class, and otherwise values in the targets' own units.

        `x` is any number of samples, or one or more paths of images, folders, tables or arrays.
        """
        if paths := self.paths_in(x):
            return np.stack([*self.named_predictions(paths, Dialect(missing, decimal, encoding))[1]])
        return np.concatenate([*self._batches(x)])

    def _batches(self, x: object) -> Iterator[Values]:
        """What `predict` gives for these samples, a batch at a time."""
        return (self.meaning(outputs) for _, outputs in self.outputs(self._fitting(x)))

    def evaluate(
        self,
        data: Source | tuple[ArrayLike, ArrayLike | None],
        *,
        split: str | None = None,
        label: str | None = None,
        missing: Literal["error", "fill"] | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
    ) -> Evaluation:
        """Score a pair (x, y), or what `load_dataset` reads. Of data with splits, the default is the test set."""
        name, x, y = self.labelled(data, split, label, Dialect(missing, decimal, encoding))
        return self.scored(name, y, self.outputs(x))

    def export(self, path: Source) -> None:
        """Write it as an ONNX file that gives what `predict` does."""
        replace_file(Path(path).expanduser(), self.as_onnx().SerializeToString())

    def as_onnx(self) -> Any:
        extra("onnx", "onnx")
        from veles_lite.onnx.writing.model import to_onnx

        with self.predictor.lock:
            return to_onnx(self._network, self.loss, self.signature)

    def named_predictions(self, paths: Sequence[Source], dialect: Dialect) -> tuple[list[str], Iterator[Values]]:
        """The name of each sample in these files, and its prediction."""
        parts = read_unlabelled(paths, self.signature, dialect)
        names = [str(name) for part in parts for name in ([] if part.names is None else part.names)]
        return names, (sample for part in parts for batch in self._batches(part.x) for sample in batch)

    def meaning(self, outputs: Values | Sequences) -> Values:
        results, scaling = self.loss.predictions(np.asarray(outputs)), self.signature.output_scaling
        if self.signature.reconstructs and results[0].size == np.prod(self.signature.sample):
            results = results.reshape(len(results), *self.signature.sample)
        return scaling.undo(results).astype(results.dtype) if scaling else results

    def labelled(self, data: Any, split: str | None, label: str | None, dialect: Dialect) -> tuple[str, Inputs, Any]:
        """The split's name, its inputs and its targets."""
        name = "all"
        if isinstance(data, str | os.PathLike):
            name, part = read_labelled(data, self.signature, dialect, split, label)
            data = part.x, part.y
        elif split or label:
            raise BadFormatError("split and label are for files. A pair (x, y) is scored whole.")
        if not isinstance(data, tuple) or len(data) != 2:
            raise BadFormatError(f"evaluate takes a path or a pair (x, y), such as data.test, not {data!r}.")
        x = self._fitting(data[0])
        if data[1] is None and not self.signature.reconstructs:
            raise BadFormatError("The data has no labels to score against. For predictions, use predict.")
        y = x if self.signature.reconstructs else read_targets(data[1], "y")
        if len(x) != len(y):
            raise BadFormatError(f"There are {len(x):,} samples in x, but {len(y):,} in y.")
        return name, x, y

    def scored(self, split: str, y: Any, batches: Iterable[tuple[slice, Values | Sequences]]) -> Evaluation:
        scaling = self.signature.output_scaling
        scorer = Scorer(self.loss_for(y), np.array(scaling.deviation) if scaling else 1.0)
        for rows, outputs in batches:
            targets = as_floats(y[rows]) if scaling or is_pixels(y) else np.asarray(y[rows])
            scorer.add(outputs, scaling.apply(targets) if scaling else targets)
        return scorer.result(split)

    def paths_in(self, x: object) -> list[Source] | None:
        paths = [x] if isinstance(x, str | os.PathLike) else x
        if isinstance(paths, list | tuple) and paths and all(isinstance(path, str | os.PathLike) for path in paths):
            return list(paths)
        return None

    def loss_for(self, y: Stored) -> Loss:
        return self.loss

    def _fitting(self, x: object) -> Inputs:
        if isinstance(x, np.ndarray):
            x = fitted(Part(x), self.signature).x
        samples, sample = read_inputs(x, "x"), self.signature.sample  # type: ignore[arg-type]
        fixed = 1 if self.signature.ragged or isinstance(samples, Sequences) else 0
        if samples.shape[1 + fixed :] != sample[fixed:] or len(samples.shape) != 1 + len(sample):
            given = np.shape(samples if len(samples.shape) > 2 else np.asarray(x))
            hint = " For one sample, pass x[None]." if given == sample else ""
            raise BadFormatError(
                f"x is {shape_text(given)}, but the network takes samples of {shape_text(sample)}.{hint}"
            )
        return samples

    def outputs(self, x: Inputs) -> Iterator[tuple[slice, Values | Sequences]]:
        ragged, sample = self.signature.ragged or isinstance(x, Sequences), self.signature.sample
        if ragged and x.shape[1] > sample[0]:  # powers of two keep the programs few
            sample = (1 << (x.shape[1] - 1).bit_length(), *sample[1:])
        size, scaling = self._bucket(len(x)), self.signature.preprocessing.inputs
        function = self.predictor.function((size, *sample), ragged)
        for start in range(0, len(x), size):
            batch = x[rows := slice(start, start + size)]
            values = scaling.apply(as_floats(batch)) if scaling else as_floats(batch)
            yield rows, function(values, batch.lengths if isinstance(batch, Sequences) else None)

    def _bucket(self, samples: int) -> int:
        """The batch size that serves so many samples: the next power of two, or at most `batch_size`."""
        return min(self.batch_size, 1 << (samples - 1).bit_length())
