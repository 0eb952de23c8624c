"""An ONNX file as a model."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from veles_lite.array import Values, as_numbers
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.models.model import Model
from veles_lite.onnx.reading.graph import Imported, read_graph
from veles_lite.onnx.writing.model import CLASSES_KEY, SIGNATURE_KEY
from veles_lite.units.batches.sequences import Sequences
from veles_lite.units.data.preprocessing import ImageFormat, Preprocessing
from veles_lite.units.data.rows import Rows
from veles_lite.units.data.samples import Stored
from veles_lite.units.data.signature import Signature
from veles_lite.units.data.split import Split
from veles_lite.units.layers.activations import Sigmoid, Softmax
from veles_lite.units.losses.cross_entropy import SoftmaxCrossEntropy
from veles_lite.units.losses.elementwise import BinaryCrossEntropy, MeanSquaredError
from veles_lite.units.losses.loss import Loss

_LOG = logging.getLogger("veles_lite.data")
_LOSSES: dict[type, type[Loss]] = {Sigmoid: BinaryCrossEntropy, Softmax: SoftmaxCrossEntropy}


class ImportedModel(Model):
    """Takes and gives arrays with the file's own axes.

    A file names no loss. If it ends in a softmax or a sigmoid, that goes to the loss that has it built in.
    """

    def __init__(self, imported: Imported, signature: Signature, device: Device, batch_size: int) -> None:
        network, self._imported = imported.network, imported
        last, loss = network.layers[-1], _LOSSES.get(type(network.layers[-1]), MeanSquaredError)
        if loss is not MeanSquaredError and (source := network.sources[last][0]) and not getattr(last, "log", False):
            super().__init__(network.leading_to(source), loss(), signature, device, batch_size)
        else:
            super().__init__(network, MeanSquaredError(), signature, device, batch_size)

    def predict(self, x: Any, **options: Any) -> Any:
        imported = self._imported
        if options.get("layer"):
            self._require_batch_first(1)
            return super().predict(x, **options)
        if self.paths_in(x) or imported.batch_axes == (0, 0):
            return self._in_its_shape(super().predict(x, **options))
        x, axes = as_numbers(x, "x"), imported.batch_axes
        if x.ndim != len(imported.sample) + (axes is not None):
            raise BadFormatError(f"x is {shape_text(x.shape)}, but the samples are {shape_text(imported.sample)}.")
        if axes is not None:
            return np.moveaxis(self._in_its_shape(super().predict(np.moveaxis(x, axes[0], 0))), 0, axes[1])
        # A graph may squeeze its batch of one away.
        several = imported.sample[:1] == (1,) and len(x) > 1
        y = self._in_its_shape(super().predict(x[:, None] if several else x[None]))
        return y if several else y[0, ...]

    def _in_its_shape(self, y: Values) -> Values:
        return y if self.signature.reconstructs else y.reshape(len(y), *self._imported.result)

    def named_predictions(self, *arguments: Any) -> tuple[list[str], Iterator[Values]]:
        self._require_batch_first(1)
        return super().named_predictions(*arguments)

    def labelled(self, *arguments: Any) -> tuple[str, Split]:
        self._require_batch_first(2)
        return super().labelled(*arguments)

    def as_onnx(self) -> Any:
        self._require_batch_first(2)
        return super().as_onnx()

    def _require_batch_first(self, ends: int) -> None:
        if (self._imported.batch_axes or (None,))[:ends] != (0,) * ends:
            raise BadFormatError("This model's batch isn't its first axis, so it can only predict on arrays in Python.")

    def _fitting(self, x: object) -> Any:
        if isinstance(x, Sequences):
            raise BadFormatError(f"An ONNX file's samples are all {shape_text(self._imported.sample)}. Pass an array.")
        # The graph scales its bytes itself.
        if self._imported.whole and isinstance(x, np.ndarray | Rows):
            x = x.astype(np.float32)
        return super()._fitting(x)

    def loss_for(self, y: Stored) -> Loss:
        scores = isinstance(self.loss, MeanSquaredError) and self._imported.result[-1:] > (1,)
        return SoftmaxCrossEntropy() if scores and y.dtype.kind == "i" and len(y.shape) == 1 else self.loss


def load_onnx(path: Path, device: Device, batch_size: int, sample: Sequence[int] | None) -> Model:
    try:
        model = onnx.load(path, format="protobuf")
    except OSError as error:
        raise BadFormatError(f"it can't be read: {error.strerror}: {error.filename}.") from None
    except Exception as error:  # protobuf's and onnx's own
        raise BadFormatError(f"it is truncated, lacks its data file, or is no ONNX model ({error}).") from None
    if not model.graph.output or not model.opset_import:
        raise BadFormatError("it is empty or truncated: it has no graph, or no operator set.")
    if len(model.graph.output) > 1:
        _LOG.warning("%s has %d outputs. The model gives the first.", path, len(model.graph.output))
    return model_of(model, device, batch_size, sample)


def model_of(model: onnx.ModelProto, device: Device, batch_size: int, sample: Sequence[int] | None = None) -> Model:
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    try:
        ours = Signature.from_json(json.loads(metadata[SIGNATURE_KEY])) if SIGNATURE_KEY in metadata else None
    except (LookupError, TypeError, ValueError) as error:
        raise BadFormatError(f"its metadata {SIGNATURE_KEY} is damaged ({error!r}).") from None
    imported = read_graph(model, ours.sample if ours and not sample else sample)
    shape = imported.sample or (1,)
    guessed = Signature(shape, classes=_classes(metadata), preprocessing=Preprocessing(images=_image_format(imported)))
    return ImportedModel(imported, replace(ours, sample=shape, ragged=False) if ours else guessed, device, batch_size)


def _classes(metadata: dict[str, str]) -> tuple[str, ...] | None:
    try:
        names = json.loads(metadata.get(CLASSES_KEY, "null"))
    except ValueError:  # other programs use the key in their own ways
        return None
    return tuple(map(str, names)) if isinstance(names, list) else None


def _image_format(imported: Imported) -> ImageFormat | None:
    match imported.sample if imported.batch_axes and not imported.whole else ():
        case (1 | 3 as channels, rows, columns):
            return ImageFormat(rows, columns, channels, channels_first=True)
        case (rows, columns, 1 | 3 as channels):
            return ImageFormat(rows, columns, channels)
    return None
