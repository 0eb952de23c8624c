"""A model that runs an ONNX file's whole graph, for whichever shapes it is given."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from veles_lite.array import Values, as_numbers
from veles_lite.compiler.precision import Precision
from veles_lite.data.files import arrays
from veles_lite.data.files.masks import WholeImages
from veles_lite.data.files.pixels import is_picture
from veles_lite.data.lazy import reading
from veles_lite.data.parts import as_parts, first_part, from_parts
from veles_lite.data.preprocessing import Preprocessing
from veles_lite.data.rows import Rows
from veles_lite.data.samples import SHADES, Stored, is_pixels
from veles_lite.data.signature import Signature
from veles_lite.data.sources import PathLike
from veles_lite.data.split import Split
from veles_lite.data.tables.dialect import Dialect
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, blame, spelt
from veles_lite.kernels.free_program import FreeProgram
from veles_lite.models.any_size import AnySize, Route
from veles_lite.models.batches import joined
from veles_lite.models.imported.endings import ending_of
from veles_lite.models.imported.gradients import GradientAt
from veles_lite.models.imported.lengths import by_length, has_more_sequences, one_by_one
from veles_lite.models.imported.pixels import PixelRange, image_format
from veles_lite.models.inputs import checked_samples
from veles_lite.models.model import Model
from veles_lite.models.queries import OUTPUTS_ONLY, Query
from veles_lite.onnx.file import Node, Port
from veles_lite.onnx.layer import OnnxGraph
from veles_lite.onnx.named_program import NamedProgram
from veles_lite.onnx.running.batches import Batching, batching_of, declared_batch, traced_image, with_its_batch
from veles_lite.onnx.running.session import Session
from veles_lite.onnx.running.support import takes_doubles
from veles_lite.onnx.running.walk import Folded
from veles_lite.onnx.stages import Stage, laid_out
from veles_lite.onnx.training_mode import what_training_lacks
from veles_lite.ops.dtypes import DOUBLE
from veles_lite.sequences import Sequences
from veles_lite.transforms.free_function import FreeFunction
from veles_lite.units.losses.cross_entropy import SoftmaxCrossEntropy
from veles_lite.units.losses.elementwise import BinaryCrossEntropy, MeanSquaredError
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.building import build_network
from veles_lite.units.networks.composite import Composite

_LIKELY_SIDES = (384, 256, 224, 572)
"""One of them suits nearly any network of images."""
_LOSSES: dict[str | None, type[Loss]] = {
    "Sigmoid": BinaryCrossEntropy,
    "Softmax": SoftmaxCrossEntropy,
    None: MeanSquaredError,
}
"""A file names no loss. If it ends in a softmax or a sigmoid, that goes to the loss that has it built in."""


class Origin(NamedTuple):
    """What is known of a file beside the graph that its layer holds."""

    source: str
    is_ours: bool
    may_classify: bool
    training_nodes: list[Node] | None
    """The nodes as they were written, if it was exported in training mode."""


class GraphModel(Model):
    """Takes and gives arrays with the file's own axes. Its one layer gives a classifier's scores, or the output."""

    float16_ports: frozenset[str] = frozenset()
    """The inputs and outputs that the file declares so. They are float32 here."""

    def __init__(
        self,
        graph_layer: OnnxGraph,
        signature: Signature,
        device: Device,
        batch_size: int,
        pixels: PixelRange,
        origin: Origin,
    ) -> None:
        self._graph_layer, self._file, self.session = graph_layer, graph_layer.file, graph_layer.session(device)
        self._pixels, self._origin, self._as_written = pixels, origin, self.session
        if origin.training_nodes:
            written = replace(self._file, graph=replace(self._file.graph, nodes=origin.training_nodes))
            self._as_written = Session(written, graph_layer.weights(), device)
        self._ending = ending = ending_of(graph_layer.file, origin.may_classify)
        self._layer = graph_layer.until(Stage("", ending.logits or ending.scores, ending.logits is not None))
        super().__init__(build_network([self._layer]), _LOSSES[ending.activation](), signature, device, batch_size)

    @cached_property
    def _batching(self) -> Callable[..., Batching]:
        return lru_cache(256)(lambda samples, result: batching_of(self._file, dict(samples), result))

    @cached_property
    def _sizes_for(self) -> Callable[[str], AnySize]:
        return lru_cache(16)(self._new_sizes)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in super().__getstate__().items() if name not in ("_batching", "_sizes_for")
        }

    @property
    def dtype(self) -> np.dtype[Any]:
        return DOUBLE if takes_doubles(self._file) else super().dtype

    @property
    def preprocessing(self) -> Preprocessing:
        """For `load_dataset`, to read other images as this model takes them."""
        own = self.signature.preprocessing
        if not (own.images and self._pixels.stated):
            return own
        return replace(own, inputs=self._pixels.scaling(own.images.shape[-1]))

    def in_precision(self, precision: Precision) -> Self:
        self.session.function.precision = self._as_written.function.precision = precision
        return super().in_precision(precision)

    def network(self, until: str | int = -1) -> Composite:
        """Its graph as a layer that shares its weights, up to the tensor of this name, or the node of this place."""
        self._require_its_weights("be trained further")
        if self.signature.preprocessing.images:
            self._pixels.warn()
        layer = self._graph_layer.until(self._stage(until))
        was_in_training = self._origin.training_nodes is not None
        for text in what_training_lacks(self._file, layer.result, layer.weights(), was_in_training):
            layer.warn_when_learning(f"{self._origin.source} {text}")
        return Composite(build_network([layer]))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Every output by name, for these inputs by name. They go in whole and as they are, with no preprocessing."""
        if (results := self._as_written.run_again(inputs)) is not None:
            return results
        with blame(self._origin.source):
            return self._as_written.run(inputs)

    def named_program(self, inputs: Mapping[str, Any]) -> NamedProgram | None:
        """See `Session.named_program`."""
        return self._as_written.named_program(inputs)

    def predict(self, x: Any, *, layer: str | None = None, **dialect: Any) -> Any:
        """The first output, or with `layer` the tensor of that name. Several inputs are a dict."""
        if layer is None and not dialect and (y := self.directly(x)) is not None:
            return y
        stage = self._stage(layer) if layer else Stage("", self._file.graph.outputs[0])
        self._require_a_size(x)
        parts = self._read(x, Dialect(**dialect))
        batches = [y for part in parts for y in self._predicted(part, stage)]
        if isinstance(batches[0], list) or (len({first_part(x).shape[1:] for x in parts}) > 1 and self.keeps_sizes):
            return [sample for batch in batches for sample in batch]
        if isinstance(batches[0], Sequences):
            return joined(batches)
        if layer is None and type(x) is np.ndarray and x.shape == parts[0].shape:
            self.note_direct(x)
        return np.concatenate(batches) if batches[1:] else batches[0]

    def _predicted(self, x: Any, stage: Stage) -> Iterator[Any]:
        for rows, y in self._batches(x, stage.tensor):
            if isinstance(y, np.ndarray) and y.dtype.kind == "f" and np.isnan(y).any():
                _require_finite(self._prepared(self._by_name(x), rows), rows)
            yield np.ascontiguousarray(laid_out(y, self._file, stage)) if stage.moves_channels else y

    def note_direct(self, x: Values) -> None:
        free, output = self._whole_function(x, self._file.graph.outputs[0]), self._file.graph.outputs[0]
        if free is None or not free.program.plan.markers or not free.program.takes([(1, *x.shape[1:])]):
            return
        plan = free.program.plan
        if plan.inputs[0].dtype == x.dtype and plan.outputs[0].dtype == self._file.outputs[output].dtype:
            self._direct[x.shape[1:], x.dtype, self.loss] = free, 0

    def whole_program(self, x: Any, layer: str | None) -> tuple[FreeProgram, list[str]] | None:
        stage = self._stage(layer) if layer else Stage("", self._file.graph.outputs[0])
        free = None if stage.moves_channels else self._whole_function(self.checked_inputs(x), stage.tensor)
        return (free.program, [*self._file.inputs]) if free else None

    def _whole_function(self, x: Any, result: str) -> FreeFunction | None:
        parts = self._by_name(x)
        if any(is_pixels(part) or isinstance(part, Sequences) for part in parts.values()):  # the host prepares those
            return None
        if has_more_sequences(self._file, parts) or ((route := self._route(parts, result)) and not route.is_plain):
            return None
        return self.session.free(self.session.checked(self._prepared(parts, slice(2)), any_batch=True), (result,))

    @property
    def pixel_range(self) -> tuple[float, float] | None:
        kinds = [port.dtype.kind for port in self._file.inputs.values() if port.dtype]
        return self._pixels.ends if kinds == ["f"] and all(self.signature.sample) else None

    def outputs(self, x: Any, query: Query = OUTPUTS_ONLY, chosen: Values | None = None) -> Iterator[tuple[slice, Any]]:
        if chosen is not None:
            yield from self._gradients(x, query, chosen)
            return
        stage = self._stage(query.layer) if query.layer else Stage("", self._ending.scores)
        for rows, y in self._batches(x, stage.tensor):
            count = len(range(len(first_part(x)))[rows])
            if isinstance(y, Sequences):
                yield rows, y
                continue
            if not isinstance(y, np.ndarray) or y.dtype.kind == "O" or y.shape[:1] != (count,):
                raise BadFormatError(
                    "This model gives no row of numbers for each sample. Use run or predict, in Python."
                )
            if self._ending.is_activated and not query.layer:
                y = self.loss.output_for(y)
            y = laid_out(y, self._file, stage)
            yield rows, y.reshape(count, *(y.shape[1:] or [1])).astype(self.dtype)

    def predictions(self, x: Any) -> Iterator[Any]:
        return (self.postprocess(batch) for _, batch in self.outputs(x))

    def named_predictions(self, paths: Sequence[PathLike], dialect: Dialect) -> tuple[list[str], Iterator[Any]]:
        self._require_a_size(paths)
        return super().named_predictions(paths, dialect)

    def labelled(self, data: Any, *arguments: Any) -> tuple[str, Split | WholeImages]:
        self._require_a_size(data)
        return super().labelled(data, *arguments)

    def rows_are_independent(self, x: Any) -> bool:
        samples = tuple((name, part.shape[1:]) for name, part in self._by_name(x).items())
        return self._batching(samples, self._ending.scores) is Batching.FREE

    def as_onnx(self) -> Any:
        self._require_its_weights("be exported")
        return self._graph_layer.as_proto()

    def __repr__(self) -> str:
        takes = " and ".join(f"{name} ({port})" for name, port in self._file.inputs.items()) or "nothing"
        gives = " and ".join(self._file.outputs)
        return f"<Model of an ONNX graph from {takes} to {gives}, on {self.device.backend}>"

    def loss_for(self, y: Stored) -> Loss:
        labels = y.dtype.kind == "i" and len(y.shape) == 1
        scores = labels and isinstance(self.loss, MeanSquaredError) and self._last_size() > 1
        return SoftmaxCrossEntropy() if scores else self.loss

    @property
    def _may_take_other_sizes(self) -> bool:
        ports, form = [*self._file.inputs.values()], self.signature.preprocessing.images
        is_unscaled = form is None or form.own_scale or form.resize == "none"
        return len(ports) == 1 and bool(free_axes(ports[0])) and is_unscaled

    @property
    def _reading(self) -> Signature:
        own = self.signature
        if own.preprocessing.images or len(own.sample) != 3 or all(own.sample) or not self.keeps_sizes:
            return super()._reading
        (port,) = self._file.inputs.values()
        form = image_format(self._sizes_for(self._ending.scores).usual)
        if form is None or port.dtype is None or not (port.dtype.kind == "f" or port.dtype == np.uint8):
            return own
        deep = port.dtype.kind == "f" and self._pixels.ends == (0, 1)
        form = replace(form, resize="none", high_bit_depth=deep, deep_colours=deep)
        return replace(own, preprocessing=replace(own.preprocessing, images=form))

    def _has_another_size(self, x: Any) -> bool:
        return False  # `_batches` sees to that

    def _sizes(self, query: Query, dtype: np.dtype[Any]) -> AnySize:
        return self._sizes_for(self._ending.scores)

    def _new_sizes(self, result: str) -> AnySize:
        (port,) = self._file.inputs.values()
        samples = [tuple(size or side for size in self.signature.sample) for side in _LIKELY_SIDES]
        trace = partial(traced_image, self._file, self.session.weights, result, Folded())
        return AnySize(trace, [*dict.fromkeys(samples)], free_axes(port), keeps_proportion=False)

    def _route(self, parts: Mapping[str, Any], result: str) -> Route | None:
        """For a graph whose one input is images of any size."""
        if len(parts) != 1 or len(self._file.inputs) != 1:
            return None
        (x,), (port,) = parts.values(), self._file.inputs.values()
        if not free_axes(port) or len(x.shape) != len(port.shape or ()) or not all(x.shape):
            return None
        return self._sizes_for(result).route(x.shape[1:])

    def _last_size(self) -> int:
        shape = self._file.outputs[self._ending.output].shape
        return 1 if shape is not None and len(shape) < 2 else (shape and shape[-1]) or 2

    def _require_a_size(self, x: Any) -> None:
        """For images, which are stretched to it."""
        items, sample = x if isinstance(x, list | tuple) else [x], self.signature.sample
        files = any(Path(path).suffix.lower() not in arrays.SUFFIXES for path in self.paths_in(x) or ())
        if len(sample) == 3 and not all(sample) and (files or any(map(_is_picture, items[:1]))):
            if self._reading.preprocessing.images:
                return
            shown, setting = "×".join(str(size or "?") for size in sample), spelt("shape=(...)", "--shape")
            raise BadFormatError(
                f"{self._origin.source}: its samples are {shown}. For images, give their sizes: {setting}."
            )

    def _stage(self, wanted: str | int) -> Stage:
        return self._layer.stage(-1 if wanted == self._layer.name else wanted)

    def checked_inputs(self, x: object) -> Any:
        """The session checks shapes and types, so for others' files this only reads images."""
        names, parts = [*self._file.inputs], as_parts(x)
        if "" in parts and len(names) != 1:
            raise BadFormatError(f"The model has {len(names)} inputs, so x must be a dict of {names}.")
        parts = {"": parts[names[0]]} if len(names) == 1 and [*parts] == names else parts
        if self._origin.is_ours and not (len(names) == 1 and free_axes(self._file.inputs[names[0]])):
            return super().checked_inputs(from_parts(parts))
        return from_parts({key: self._fitting_part(key, part) for key, part in parts.items()})

    def _fitting_part(self, key: str, x: Any) -> Any:
        if isinstance(x, Sequences):
            return x
        signatures = self.signature.parts
        signature = signatures.get(key) or (next(iter(signatures.values())) if len(signatures) == 1 else Signature(()))

        def as_images(images: Any) -> Any:
            return checked_samples(images, self._reading if self.keeps_sizes else signature, key, takes=self._takes)

        if _is_picture(x[0] if isinstance(x, list | tuple) and x else x):
            return as_images(x)
        x, form = x if isinstance(x, Rows) else as_numbers(x, key or "x"), signature.preprocessing.images
        # Grey frames may come without an axis for their channel.
        if len(x.shape) == 3 and 1 not in x.shape[1:] and self.keeps_sizes:
            form = self._reading.preprocessing.images
            if form and form.channels == 1 and x.dtype not in SHADES:
                return np.expand_dims(x, 1 if form.channels_first else 3)
        if form and (x.dtype == np.uint8 or (form.high_bit_depth and x.dtype in SHADES)):
            return as_images(x)
        return np.asarray(x)[:, None] if len(x.shape) == 1 and signature.sample == (1,) else x

    def _by_name(self, x: Any) -> dict[str, Any]:
        return {key or next(iter(self._file.inputs)): part for key, part in as_parts(x).items()}

    def _batches(self, x: Any, result: str) -> Iterator[tuple[slice, Any]]:
        """Large images go in tiles, and those of a size that the graph refuses are padded."""
        parts = self._by_name(x)
        run = partial(self._in_pieces, result=result)
        if any(isinstance(part, Sequences) for part in parts.values()):
            return iter([(slice(None), by_length(self._file, parts, result, run))])
        if has_more_sequences(self._file, parts):
            return iter([(slice(None), one_by_one(parts, run))])
        if (route := self._route(parts, result)) is None or route.is_plain:
            return self._in_pieces(parts, result)
        ((name, images),) = parts.items()
        usual = self._sizes_for(result).usual or route.padded
        apart = len(images) == 1 or self._batching(((name, usual),), result) in (Batching.FREE, Batching.DECLARED)
        return route.run(images, lambda batch: self._in_pieces({name: batch}, result), apart=apart)

    def _in_pieces(self, parts: Mapping[str, Any], result: str) -> Iterator[tuple[slice, Any]]:
        """In pieces where samples don't affect each other, and otherwise whole."""
        counts = {part.shape[:1] for part in parts.values()}
        count = counts.pop()[0] if len(counts) == 1 and () not in counts else 0
        with blame(self._origin.source):
            if count and (size := self._free_piece_size(parts, result)):
                for rows in (slice(start, start + size) for start in range(0, count, size)):
                    given = self.session.checked(self._prepared(parts, rows), any_batch=True)
                    yield rows, with_its_batch(self.session.results(given, (result,))[0], len(range(count)[rows]))
                return
            size = count and self._piece_size(parts, count, result)
            if not size:
                yield slice(None), self.session.run(self._prepared(parts, slice(None)), [result])[result]
            for rows in (slice(start, start + size) for start in range(0, count * bool(size), size or 1)):
                given, real = self.session.checked(self._prepared(parts, rows), any_batch=True), len(range(count)[rows])
                full = {name: v[np.minimum(np.arange(size), real - 1)] for name, v in given.items()}
                (y,) = self.session.results(given if real == size else full, (result,))
                yield rows, (y if isinstance(y, list) else with_its_batch(y, size))[:real]

    def _free_piece_size(self, parts: Mapping[str, Any], result: str) -> int:
        """How many samples to read at once, if one program serves any number, and otherwise 0."""
        samples = self.session.checked(self._prepared(parts, slice(2)), any_batch=True)
        rows = self.session.good_rows(samples, (result,))
        return min(rows, self.batch_size) if rows and not self.picks_batch_size else rows

    def _piece_size(self, parts: Mapping[str, Any], count: int, result: str) -> int:
        """The batch size to run at, or 0 to pass the input unsplit."""
        declared = declared_batch(self._file)
        if count == declared or (declared is None and count == self._bucket(count)):
            return 0
        self.session.checked(self._prepared(parts, slice(1)), any_batch=True)
        batching = self._batching(tuple((name, part.shape[1:]) for name, part in parts.items()), result)
        return self._bucket(count) if batching is Batching.FREE else (declared or 0) * (batching is Batching.DECLARED)

    def _prepared(self, parts: Mapping[str, Any], rows: slice) -> dict[str, Values]:
        with reading():
            batch = {name: np.asarray(part[rows] if part.shape else part) for name, part in parts.items()}
        floats = {name for name, port in self._file.inputs.items() if port.dtype and port.dtype.kind == "f"}
        return {name: self._pixels.apply(v) if name in floats and is_pixels(v) else v for name, v in batch.items()}

    def _gradients(self, x: Any, query: Query, chosen: Values) -> Iterator[tuple[slice, Any]]:
        """They come from the layer, for the sizes that these samples have."""
        parts = self._by_name(x)
        given = self.session.checked(self._prepared(parts, slice(None)), any_batch=True)
        inputs = {name: Signature(values.shape[1:], integer=values.dtype.kind != "f") for name, values in given.items()}
        signature = Signature((), inputs=inputs) if len(given) > 1 else next(iter(inputs.values()))
        plain = Model(self._network, self.loss, signature, self.device, self.batch_size)
        plain.predictor = self.predictor
        if query.layer:
            query = GradientAt(query.layer, gradient_of=query.gradient_of, stage=self._stage(query.layer))
        return plain.outputs(given if len(given) > 1 else next(iter(given.values())), query, chosen)


def free_axes(port: Port) -> list[int]:
    """Those of a sample, if it is an image or a volume of any size."""
    sample = (port.shape or ())[1:]
    axes = [axis for axis, size in enumerate(sample) if not size]
    return axes if 1 < len(axes) == len(sample) - 1 else []


def _require_finite(batch: Mapping[str, Values], rows: slice) -> None:
    """For a batch that gave NaN. Other graphs take NaN for a missing value."""
    for name, values in batch.items():
        if values.ndim and not (finite := np.isfinite(values)).all():
            row = (rows.start or 0) + np.argwhere(~finite)[0, 0]
            raise BadFormatError(f"Sample {row} of {name} holds NaN or infinity, and its prediction is NaN.")


def _is_picture(item: object) -> bool:
    return is_picture(item) or isinstance(item, bytes | bytearray)
