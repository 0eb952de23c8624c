"""A trained network with all that it takes to use it."""

import math
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from veles_lite import settings
from veles_lite.array import Shape, Values, as_numbers
from veles_lite.compiler.precision import Precision, default_float
from veles_lite.data.dataset import check_same_lengths
from veles_lite.data.files.loaded import WHOLE
from veles_lite.data.files.masks import WholeImages
from veles_lite.data.files.pixels import is_picture
from veles_lite.data.files.texts import as_texts
from veles_lite.data.known_samples import Known, origins
from veles_lite.data.lazy import reading, source_of
from veles_lite.data.parts import as_parts, each_part, first_part, from_parts, keys_text
from veles_lite.data.preprocessing import ImageFormat, Preprocessing, Writing
from veles_lite.data.samples import Inputs, Stored, as_floats, is_pixels, read_targets, read_weights
from veles_lite.data.signature import Signature
from veles_lite.data.sources import PathLike
from veles_lite.data.split import Split
from veles_lite.data.tables.dialect import Dialect
from veles_lite.data.tables.sheet import has_named_columns
from veles_lite.data.tables.table import Table, features_of
from veles_lite.data.transcripts import as_rows, is_labels
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, GraphError, extra, shape_text, suggest
from veles_lite.files import replace_file
from veles_lite.kernels.free_program import FreeProgram
from veles_lite.limits import LimitError
from veles_lite.models.any_size import AnySize
from veles_lite.models.batches import as_type, concatenated, converted, form_of, forms_of, joined, room_for, with_steps
from veles_lite.models.evaluation import Evaluation, Scorer, scored_apart
from veles_lite.models.generation import TextGenerator
from veles_lite.models.inputs import (
    checked_samples,
    read_labelled,
    read_unlabelled,
    table_rows,
    takes_tables,
    whole_images,
)
from veles_lite.models.predictor import Predictor
from veles_lite.models.queries import CHOSEN, OUTPUT, OUTPUTS_ONLY, Predictions, Query
from veles_lite.models.spans import Span, classifies_tokens, spans_of
from veles_lite.models.table_task import TableTask
from veles_lite.ops.graph import INT
from veles_lite.sequences import Sequences, padded_sequences
from veles_lite.transforms.free_function import Form, FreeFunction
from veles_lite.units.layers.layer import Layer
from veles_lite.units.losses.cross_entropy import log_of
from veles_lite.units.losses.elementwise import BinaryCrossEntropy
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.composite import Composite
from veles_lite.units.networks.network import Network
from veles_lite.units.networks.recorded import RecordedLayer
from veles_lite.units.training.metrics import Metrics

_SORTED_AT_ONCE = 4096
_NO_OPTIONS = (None,) * 5
_LARGEST_SQUARE = float(np.finfo(np.float32).max) ** 2
_GROWTH = 8
"""Where each batch size needs a program, those above `batch_size` lie this far apart."""


class Model:
    """What `load_model` gives. Any number of threads may use it, and it can be copied and pickled."""

    def __init__(
        self, network: Network, loss: Loss, signature: Signature, device: Device, batch_size: int, fuse: bool = True
    ) -> None:
        self.loss, self.device, self.batch_size = loss, device, batch_size
        self._network, self.predictor = network, Predictor(network, signature, device, fuse)
        self._generator = TextGenerator(network, signature, self.predictor, device.dtype)
        self.known_samples: Known = {}
        self.one_bucket = False
        """Whether several samples always run as a whole batch, so that fewer programs serve."""
        self.pads_batches = True
        """Whether fewer samples than `batch_size` are padded to a power of two, so that fewer programs serve."""
        self.picks_batch_size = True
        """Whether it may take more than `batch_size` samples at once, where they don't affect each other."""
        self._direct: dict[tuple[Shape, np.dtype[Any], Loss], tuple[FreeFunction, int]] = {}
        """By their samples' shape and type, what predicts for arrays that need no reading or fitting, and with
        users' code the number of samples that it was checked for."""
        self._any_size: dict[tuple[Query, np.dtype[Any]], AnySize] = {}

    @property
    def signature(self) -> Signature:
        return self.predictor.signature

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

    @property
    def table_task(self) -> TableTask | None:
        """If it gives one class or some numbers for each row of a table."""
        gives_tags = isinstance(self.loss, BinaryCrossEntropy) and len(self.classes or ()) != 2
        return (
            TableTask(self.signature, self.loss.HAS_ACCURACY) if self.preprocessing.table and not gives_tags else None
        )

    @property
    def precision(self) -> Precision:
        """What its products multiply in. See `load_model`."""
        return self.predictor.function.precision

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of its floats."""
        return default_float(self.precision, self.device)

    def in_precision(self, precision: Precision) -> Self:
        """Sets the precision. It must come before the first prediction."""
        self.predictor.function.precision = precision
        return self

    def network(self, until: str | int = -1) -> Composite:
        """Twins of its layers, to train further, up to the one of this name or place. They share its weights.

        They take inputs as the first layer does, without the preprocessing. For embeddings, use `predict(x, layer=)`.
        """
        self._require_its_weights("be trained further")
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
        x: Any,
        *,
        missing: Literal["error", "fill"] | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
        layer: str | None = None,
        day_first: bool | None = None,
    ) -> Any:
        """For a classifier the probability of each class, and otherwise values in the targets' own units.

        `x` is any number of samples, or one or more PIL images, images' bytes, or paths of images, folders, tables or
        arrays. A frame or a list of dicts serves as a table. A forecaster gives the steps after a table's last row.
        A fully convolutional model takes images of any size. Files that give results of several sizes give a list.
        Several inputs or outputs are dicts. With `layer`, it gives the output of the layer of that name.
        To a model of texts, a str is a text, and a tuple of two in a list is a pair. Give it a file as a Path.
        """
        if (missing, decimal, encoding, layer, day_first) == _NO_OPTIONS and (y := self.directly(x)) is not None:
            return y
        dialect, form = Dialect(missing, decimal, encoding, day_first), self.preprocessing.table
        if form and (features := features_of(x, form, dialect, self.dtype)) is not None:
            return Model.predict(self, features, layer=layer)
        parts = self._read(x, dialect)
        if len({first_part(part).shape[1:] for part in parts}) > 1 and self.keeps_sizes:
            batches = (joined(self.in_order(part, layer)) for part in parts)
            return [sample for batch in batches for sample in _samples_of(batch if layer else require_no_nan(batch))]
        results = joined(batch for part in parts for batch in self.in_order(part, layer))
        if layer:
            return results
        if (
            type(x) is np.ndarray
            and x.shape == parts[0].shape
            and isinstance(results, np.ndarray)
            and not self._has_another_size(x)
        ):
            self.note_direct(parts[0])
        return require_no_nan(results)

    def directly(self, x: Any) -> Values | None:
        """None unless an array of this kind has passed all checks before, and nothing is amiss with this one."""
        if type(x) is not np.ndarray:
            return None
        # Several rows may differ by less than float32 keeps, which is worth a warning.
        if x.dtype.char == "d" != self.dtype.char and x.shape[:-1] == (1,) and np.vdot(x, x) < _LARGEST_SQUARE:
            x = x.astype(np.float32)
        free, rows = self._direct.get((x.shape[1:], x.dtype, self.loss), (None, 0))
        if free is None or (rows and x.shape[:1] != (rows,)):
            return None
        if not (x.ndim and len(x) and free.guards.hold()) or (x.dtype.kind == "f" and not math.isfinite(np.vdot(x, x))):
            return None
        y, *failures = free.program(x)
        return None if any(failures) or math.isnan(np.vdot(y, y)) else y

    def whole_program(self, x: Any, layer: str | None) -> tuple[FreeProgram, list[str]] | None:
        """The program whose first output is all that `predict` gives for such samples, and its inputs' keys."""
        query = Query(layer) if layer else Predictions(loss=self.loss)
        x = self.checked_inputs(x)
        free = None if self._has_another_size(x) else self.predictor.free(self._forms(x), query)
        return (free.program, [*self.signature.parts]) if free else None

    def note_direct(self, x: Values) -> None:
        """Lets `directly` take arrays like this one, which needs no fitting and gives one array."""
        forms, query = self._forms(x), Predictions(loss=self.loss)
        free, rows = self.predictor.free(forms, query), len(x) if self.predictor.runs_users_code(query) else 0
        if free is None or self.signature.ragged or rows > self.batch_size:
            return
        if not self.predictor.treats_alike(forms, query, [rows]):
            return
        if free.program.serves(1) and x.dtype == free.program.plan.inputs[0].dtype:
            self._direct[x.shape[1:], x.dtype, self.loss] = free, rows

    def generate(
        self,
        prompt: str,
        *,
        tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        seed: int = 0,
        top_p: float | None = None,
    ) -> Iterator[str]:
        """What a language model writes after the prompt, piece by piece, for at most so many `tokens`.

        At `temperature` 0 it takes the likeliest token. Above that it draws one, from the `top_k` likeliest, and of
        those from the fewest that make up `top_p`. By default it writes as its generation config says, and else 100
        tokens at the temperature 0.
        """
        if not isinstance(prompt, str):
            raise BadFormatError(f"The prompt must be a str, not {prompt!r:.60}.")
        given: dict[str, Any] = {"tokens": tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        usual = text.writing if (text := self.preprocessing.text) else Writing()
        writing = replace(usual, **{name: value for name, value in given.items() if value is not None})
        if not writing.temperature and (top_k not in (None, 1) or top_p is not None):
            name = "top_k" if top_p is None else "top_p"
            raise BadFormatError(
                f"{name} limits what is drawn, and at the temperature 0 nothing is. Set a temperature."
            )
        return self._generator.stream(prompt, writing, settings.integer("seed", seed, least=0))

    def spans(self, texts: str | Sequence[str]) -> list[list[Span]]:
        """For a classifier of tokens: each text's, with `start`, `end`, `token`, `prediction` and `probability`."""
        listed = as_texts(texts)
        single = [text for text in listed or () if isinstance(text, str)]
        if not single or single != listed:
            raise BadFormatError(f"spans takes a text or a list of texts, not {texts!r:.60}.")
        chances = np.asarray(self.predict(single)) if self.preprocessing.text else None
        if chances is None or not classifies_tokens(self.signature, self.loss, chances[0]):
            raise BadFormatError("This model doesn't classify the tokens of a text. For its outputs, use predict.")
        return [*spans_of(single, chances, self.signature)]

    def gradient(self, x: Any, classes: ArrayLike, *, layer: str | None = None, output: str | None = None) -> Any:
        """The gradient of a class's score before the softmax, for each sample of x: at its preprocessed input, or at
        the output of `layer`. `classes` is one number, or one for each sample. Of several outputs, name the `output`.
        """
        parts, chosen, results = self._read(x, Dialect()), as_numbers(classes, "classes"), []
        counts = [len(first_part(part)) for part in parts]
        if chosen.dtype.kind == "f" or chosen.shape not in [(), (sum(counts),)] or chosen.min() < 0:
            raise BadFormatError(
                f"classes must be one number from 0 up, or one for each of the {sum(counts):,} samples."
            )
        for part, own in zip(
            parts, np.split(np.broadcast_to(chosen, sum(counts)), np.cumsum(counts)[:-1]), strict=True
        ):
            results += [batch for _, batch in self.outputs(part, Query(layer, gradient_of=output or ""), own)]
        if np.isnan(np.asarray(first_part(gradients := joined(results)))).any():
            raise BadFormatError(f"The gradient is NaN. Does the model have a class {chosen.max()}?")
        return gradients

    def evaluate(
        self,
        data: Any,
        *,
        split: str | None = None,
        label: str | None = None,
        missing: Literal["error", "fill"] | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
        metrics: Metrics | None = None,
        day_first: bool | None = None,
    ) -> Evaluation:
        """Score a split as `Dataset` takes it, or what `load_dataset` reads: by default its test set.

        Of the files that it was trained on, it scores the held-out samples, and the others `apart`.
        """
        name, samples = self.labelled(data, split, label, Dialect(missing, decimal, encoding, day_first))

        def score(name: str, rows: Values | None) -> Evaluation:
            parts = ((own, self.outputs(own.x, Query(with_losses=True))) for own in self.parts_of(name, samples, rows))
            return self.score_outputs(name, parts, metrics)

        with reading():
            return scored_apart(name, None if split else self.origins_of(data, name, samples), score)

    def export(self, path: PathLike) -> None:
        """Write it as an ONNX file that gives what `predict` does."""
        replace_file(Path(path).expanduser(), self.as_onnx().SerializeToString())

    def as_onnx(self) -> Any:
        self._require_its_weights("be exported")
        extra("onnx", "onnx")
        from veles_lite.onnx.writing.image_sizes import FreeAxis, with_free_sizes
        from veles_lite.onnx.writing.model import to_onnx

        def written(sample: Shape) -> Any:
            return to_onnx(self._network, self.loss, replace(self.signature, sample=sample), self.dtype)

        with self.predictor.lock:
            proto, sizes = written(self.signature.sample), self._sizes(Predictions(loss=self.loss), self.dtype)
            if not (self.keeps_sizes and sizes.is_dense and len(sizes.growth) <= 3):
                return proto
            axes = {
                axis: FreeAxis(period, [(own.axis, own.ratio) for own in sizes.growth[axis]])
                for axis, period in sizes.periods.items()
            }
            return with_free_sizes(proto, self.signature.sample, axes, written)

    def named_predictions(self, paths: Sequence[PathLike], dialect: Dialect) -> tuple[list[str], Iterator[Any]]:
        """The name of each sample in these files, and its prediction."""
        parts = read_unlabelled(paths, self._reading, dialect)
        names = [name for part in parts for name in part.names]
        batches = (batch for part in parts for batch in self.in_order(self.checked_inputs(part.read())))
        samples = (sample for batch in batches for sample in _samples_of(batch))
        if self.preprocessing.series:  # a line for each time to come
            samples = (step for sample in samples for step in sample[:, None])
        return names, (require_no_nan(sample, name) for name, sample in zip(names, samples, strict=True))

    def postprocess(self, outputs: Any) -> Any:
        """Turns raw outputs into predictions: it applies the loss's `predict`, and undoes the targets' scaling."""
        results = each_part(np.asarray, self.loss.predictions(outputs))
        if self.signature.reconstructs and isinstance(results, np.ndarray):
            fits = results[0].size == np.prod(self.signature.sample) and not self.keeps_sizes
            results = results.reshape(len(results), *self.signature.sample) if fits else results
        return self.signature.unscaled(results)

    def labelled(
        self, data: Any, split: str | None, label: str | None, dialect: Dialect
    ) -> tuple[str, Split | WholeImages]:
        """The split's name, and its samples."""
        name = "all"
        if isinstance(data, str | os.PathLike) and not label and (found := whole_images(data, self._reading, split)):
            return found
        if isinstance(data, WholeImages):
            return name, data
        if isinstance(data, str | os.PathLike) or self.is_a_table(data):
            name, part = read_labelled(data, self._reading, dialect, split, label)
            data = part.x, part.y
        elif split or label:
            raise BadFormatError("split and label are for files. A pair (x, y) is scored whole.")
        elif source := source_of(data, "the data", None):
            data = Split(*source.sides())
        return name, self._checked_split(name, data)

    def origins_of(self, data: Any, split: str, samples: Split | WholeImages) -> Values | None:
        """As `origins`, if `data` is a table or files without splits."""
        is_unsplit = split == WHOLE and (isinstance(data, str | os.PathLike) or self.is_a_table(data))
        return origins(self.known_samples, samples) if is_unsplit else None

    def parts_of(self, split: str, samples: Split | WholeImages, rows: Values | None) -> Iterable[Split]:
        """These rows, or all. Images that keep their sizes come one by one."""
        chosen = samples if rows is None else samples.subset(rows)
        return (self._checked_split(split, pair) for pair in chosen) if isinstance(chosen, WholeImages) else [chosen]

    def _checked_split(self, name: str, data: Any) -> Split:
        if not isinstance(data, tuple) or len(data) not in (2, 3):
            raise BadFormatError(f"evaluate takes a path or a pair (x, y), such as data.test, not {data!r}.")
        given, y, weights, *_ = *data, getattr(data, "weights", None)
        x = self.checked_inputs(given)
        if y is None and not self.signature.reconstructs:
            raise BadFormatError("The data has no labels to score against. For predictions, use predict.")
        y = self._with_transcripts(y)
        if self.signature.reconstructs:
            y = x
        else:
            inputs = partial(self.signature.input_of, x=as_parts(x))
            y = from_parts(
                {key: _read_target(name, inputs(key), part, self.dtype) for key, part in as_parts(y).items()}
            )
        samples = Split(x, y, None if weights is None else read_weights(weights, "weights"))
        for (side, key), values in samples.columns.items():
            if len(values) != samples.samples:
                raise BadFormatError(
                    f"There are {samples.samples:,} samples in x, but {len(values):,} in {key or side}."
                )
        return samples

    def _with_transcripts(self, y: Any) -> Any:
        heads, parts = self.loss.heads(), dict(as_parts(y))
        for key in parts.keys() & heads.keys():
            if is_labels(parts[key]) and heads[key][0].ALIGNS_ITS_TARGET:
                parts[key] = as_rows(parts[key], parts[key].shape[1])
        return from_parts(parts)

    def score_outputs(
        self, split: str, parts: Iterable[tuple[Split, Iterable[tuple[slice, Any]]]], metrics: Metrics | None
    ) -> Evaluation:
        """Each part has samples, and the outputs for them."""
        scorer = None
        for samples, batches in parts:
            loss, lengths = self.loss_for(first_part(samples.y)), self._target_lengths(samples.x)
            scorer = scorer or Scorer(loss, self.signature, metrics)
            for rows, outputs in batches:
                outputs = outputs if loss is self.loss else as_logits(outputs)
                targets: dict[str, Inputs] = {key: self._target(key, y[rows]) for key, y in as_parts(samples.y).items()}
                for key in lengths.keys() & targets.keys():
                    targets[key] = padded_sequences(np.asarray(targets[key]), lengths[key][rows])
                scorer.add(outputs, from_parts(targets), None if samples.weights is None else samples.weights[rows])
        assert scorer is not None
        return scorer.result(split)

    def _target_lengths(self, x: Any) -> dict[str, Values]:
        """By key, of the targets that had lengths in training."""
        lengths = {key: part.lengths for key, part in as_parts(x).items() if isinstance(part, Sequences)}
        if self.signature.reconstructs or not lengths:
            return lengths
        inputs = {key: self.signature.input_of(key, as_parts(x)) for key in self.signature.sequence_targets}
        return {key: part.lengths for key, part in inputs.items() if isinstance(part, Sequences)}

    def _target(self, key: str, values: Inputs) -> Values:
        """As the loader would give it."""
        scaling = self.signature.scaling_of(key)
        targets = as_floats(values, self.dtype) if scaling or is_pixels(values) else np.asarray(values)
        return scaling.apply(targets) if scaling else targets

    def _read(self, x: object, dialect: Dialect) -> list[Any]:
        if paths := self.paths_in(x):
            return [self.checked_inputs(part.read()) for part in read_unlabelled(paths, self._reading, dialect)]
        if self.is_a_table(x):
            return [self.checked_inputs(table_rows(x, self.signature, dialect).x)]
        source = None if is_picture(x) else source_of(x, "x", None)
        return [self.checked_inputs(source.sides()[0] if source else x)]

    def is_a_table(self, x: Any) -> bool:
        """Whether x is one in memory, and the model reads such."""
        reads = takes_tables(self.signature) or self.preprocessing.text is not None
        return reads and (isinstance(x, Table) or has_named_columns(x))

    def paths_in(self, x: object) -> list[PathLike] | None:
        paths = [x] if isinstance(x, str | os.PathLike) else x
        kinds = os.PathLike if self.preprocessing.text else str | os.PathLike
        if isinstance(paths, list | tuple) and paths and all(isinstance(path, kinds) for path in paths):
            return list(paths)
        return None

    def loss_for(self, y: Stored) -> Loss:
        return self.loss

    def outputs(self, x: Any, query: Query = OUTPUTS_ONLY, chosen: Values | None = None) -> Iterator[tuple[slice, Any]]:
        """Batch by batch, with their rows. `x` is checked already."""
        if not self._has_another_size(x) or chosen is not None:
            return self._as_they_are(x, query, chosen)
        (form,) = self._forms(x).values()
        if (route := self._sizes(query, form.dtype).route(x.shape[1:])) is None:
            return self._as_they_are(x, query, None)
        usual = {"": form._replace(shape=self.signature.sample)}
        apart = len(x) == 1 or self.predictor.rows_are_independent(usual, query)
        return route.run(x, partial(self._as_they_are, query=query, chosen=None), apart=apart)

    @cached_property
    def keeps_sizes(self) -> bool:
        """Whether images go in at their own sizes, and each gets a result for its own pixels."""
        return self._may_take_other_sizes and self._sizes(OUTPUTS_ONLY, self.dtype).is_dense

    @property
    def _may_take_other_sizes(self) -> bool:
        """A model whose images were resized knows only their new scale."""
        own, form = self.signature, self.signature.preprocessing.images
        is_unscaled = form is None or form.own_scale or form.resize == "none"
        return len(own.sample) > 2 and not own.ragged and is_unscaled

    @property
    def image_format(self) -> ImageFormat | None:
        """How it reads images, if it takes any."""
        return self._reading.preprocessing.images

    @property
    def _reading(self) -> Signature:
        """The signature that files and pixels are read by."""
        own, form = self.signature, self.signature.preprocessing.images
        if form is None or not form.own_scale or not self.keeps_sizes:
            return own
        return replace(own, preprocessing=replace(own.preprocessing, images=replace(form, resize="none")))

    def _has_another_size(self, x: Any) -> bool:
        return self._may_take_other_sizes and not isinstance(x, Sequences) and x.shape[1:] != self.signature.sample

    def _takes(self, sample: Shape) -> bool:
        if not self._may_take_other_sizes:
            return False
        if self._sizes(OUTPUTS_ONLY, self.dtype).takes(sample):
            return True
        if len(sample) == len(self.signature.sample) and any(isinstance(own, RecordedLayer) for own in self.layers):
            self.predictor.traced_image(OUTPUTS_ONLY, self.dtype, sample)  # it may only lack its class, and says so
        return False

    def _sizes(self, query: Query, dtype: np.dtype[Any]) -> AnySize:
        if (query, dtype) not in self._any_size:
            sample, trace = self.signature.sample, partial(self.predictor.traced_image, query, dtype)
            self._any_size[query, dtype] = AnySize(trace, [sample], range(len(sample) - 1), keeps_proportion=True)
        return self._any_size[query, dtype]

    def _as_they_are(self, x: Any, query: Query, chosen: Values | None) -> Iterator[tuple[slice, Any]]:
        forms, count = self._forms(x), len(first_part(x))
        free = self.predictor.free(forms, query)
        size = self._rows_at_once(forms, query, free, count)
        true_sizes = {min(count, self.batch_size), count % self.batch_size} - {0}
        if not (is_alike := self.predictor.treats_alike(forms, query, true_sizes if free else {size, *true_sizes})):
            size = self.batch_size
        for rows in (slice(start, start + size) for start in range(0, count, size)):
            batch, steps = self._batch_of(x, rows)
            if is_alike and (results := self.predictor.run_free(free, batch, query, steps)) is not None:
                yield rows, results
                continue
            if chosen is not None:
                batch = {key or OUTPUT: part for key, part in batch.items()}
                steps = {key or OUTPUT: room for key, room in steps.items()}
                batch[CHOSEN] = as_type(chosen[rows], INT)
            room = len(range(count)[rows]) if not is_alike else self._bucket(count) if free else size
            yield rows, self._run_in_pieces(batch, query, room, steps)

    def _forms(self, x: Any) -> dict[str, Form]:
        signatures = self.signature.parts
        return {key: form_of(values, signatures[key], self.dtype) for key, values in as_parts(x).items()}

    def _rows_at_once(self, forms: Mapping[str, Form], query: Query, free: FreeFunction | None, count: int) -> int:
        """Sequences stay in small batches, since each is padded to its longest."""
        size = self.batch_size if free else self._bucket(count)
        if count <= size or not self.picks_batch_size or any(form.has_lengths for form in forms.values()):
            return size
        if free:
            return free.program.good_rows()
        if count >= _GROWTH * size and query.gradient_of is None:
            most = min(count, self.predictor.good_rows(forms, query))
            while _GROWTH * size <= most:
                size *= _GROWTH
        return size

    def rows_are_independent(self, x: Any) -> bool:
        """Whether the graph shows that the prediction for such a sample doesn't depend on the rest of its batch."""
        batch, steps = self._batch_of(x, slice(1))
        return self.predictor.rows_are_independent(forms_of(with_steps(batch, steps)), Predictions(loss=self.loss))

    def _batch_of(self, x: Any, rows: slice) -> tuple[dict[str, Inputs], dict[str, int]]:
        """These rows as the network takes them, and the steps that its sequences are padded to."""
        signatures, dtype = self.signature.parts, self.dtype
        with reading():
            batch = {key: converted(values[rows], signatures[key], dtype) for key, values in as_parts(x).items()}
        ragged = (key for key, part in batch.items() if isinstance(part, Sequences))
        return batch, {key: room_for(batch[key].shape[1], signatures[key]) for key in ragged}

    def _run_in_pieces(self, batch: Mapping[str, Inputs], query: Query, size: int, steps: dict[str, int]) -> Any:
        """A batch that exceeds the limits on files is halved until its pieces fit."""
        try:
            return self.predictor.run(batch, query, rows=size, steps=steps)
        except LimitError:
            if not (half := size // 2):
                raise
        starts = range(0, len(next(iter(batch.values()))), half)
        pieces = ({key: values[start : start + half] for key, values in batch.items()} for start in starts)
        results = [as_parts(self._run_in_pieces(piece, query, half, steps)) for piece in pieces]
        return from_parts({key: concatenated([result[key] for result in results]) for key in results[0]})

    def _require_its_weights(self, purpose: str) -> None:
        if self.precision == "int8":
            raise BadFormatError(
                f"A model in int8 keeps only rounded weights, so it can't {purpose}. Load it again in float32."
            )

    def predictions(self, x: Any) -> Iterator[Any]:
        """Batch by batch. `x` is checked already."""
        return (each_part(np.asarray, batch) for _, batch in self.outputs(x, Predictions(loss=self.loss)))

    def in_order(self, x: Any, layer: str | None = None) -> Iterator[Any]:
        """The predictions, or a layer's outputs, some at a time."""

        def batches(samples: Any) -> Iterator[Any]:
            return (batch for _, batch in self.outputs(samples, Query(layer))) if layer else self.predictions(samples)

        if not (self.preprocessing.text and isinstance(x, Sequences)):
            yield from batches(x)
            return
        # Texts of like lengths share a batch, since each is padded to its longest.
        for some in (x[start : start + _SORTED_AT_ONCE] for start in range(0, len(x), _SORTED_AT_ONCE)):
            order = np.argsort(-some.lengths, kind="stable")
            results = joined(batches(some[order]))
            yield each_part(operator.itemgetter(np.argsort(order)), results)

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles anew."""
        return vars(self) | {"_direct": {}, "_any_size": {}}

    def __repr__(self) -> str:
        parts = self.signature.parts.items()
        takes = " and ".join(shape_text(part.sample) + f" ({key})" * bool(key) for key, part in parts)
        takes = "text" if self.preprocessing.text else takes
        classes = f", {len(self.classes)} classes" if self.classes else ""
        return f"<Model of {self._network.summary()}, for samples of {takes}{classes}, on {self.device.backend}>"

    def checked_inputs(self, x: object) -> Any:
        """The samples, checked, and as `outputs` takes them."""
        parts, signatures = as_parts(x), self.signature.parts
        if parts.keys() != signatures.keys():
            raise BadFormatError(f"x is {keys_text(parts)}, but the network takes {keys_text(signatures)}.")
        if not self.signature.inputs:
            sample, given = self.signature.sample, parts[""]
            shape: tuple[int, ...] = given.shape if isinstance(given, np.ndarray) else ()
            lacks_its_channel = len(shape) == len(sample) and sample[-1:] == (1,) and shape[-1] != 1
            given = given[..., None] if lacks_its_channel and self.keeps_sizes else given
            signature = self.signature if shape[1:] == sample else self._reading
            return checked_samples(given, signature, "", self.dtype, self._takes)
        checked = {
            key: checked_samples(parts[key], signature, key, self.dtype) for key, signature in signatures.items()
        }
        if len({*map(len, checked.values())}) > 1:
            counts = " and ".join(f"{len(values):,} in {key}" for key, values in checked.items())
            raise BadFormatError(f"The parts of x must hold equally many samples, not {counts}.")
        return from_parts(checked)

    def _bucket(self, samples: int) -> int:
        """The batch size that serves so many samples: the next power of two, or at most `batch_size`."""
        if not self.pads_batches:
            return min(self.batch_size, samples)
        whole = self.one_bucket and samples > 1
        return self.batch_size if whole else min(self.batch_size, 1 << int(samples - 1).bit_length())


def as_logits(outputs: Values) -> Values:
    """An imported model's softmax may hide behind a reshape or a cast, and mustn't be applied twice."""
    are_probabilities = outputs.min() >= 0 and np.allclose(outputs.sum(axis=-1), 1, atol=1e-3)
    return log_of(outputs) if are_probabilities else outputs


def require_no_nan(results: Any, name: str = "") -> Any:
    """Raises if a prediction is NaN. `name` is the sample's, if there is only one."""
    for values in as_parts(results).values():
        if np.size(values) and np.isnan(np.min(values)):
            row = np.argwhere(np.isnan(np.atleast_1d(values)))[0, 0]
            where = name or f"Sample {row}"
            raise BadFormatError(f"{where}: its prediction is NaN. Is one of its values far beyond those of training?")
    return results


def _read_target(split: str, x: Any, y: Any, floats: np.dtype[Any]) -> Stored:
    """x is the input whose lengths it has."""
    if isinstance(y, Sequences) and len(y) == len(x):
        check_same_lengths(split, x, y)
        # Either may be padded further than its longest sequence.
        steps = (x if isinstance(x, Sequences) else y).shape[1]
        y = np.pad(y.padded[:, :steps], [(0, 0), (0, max(0, steps - y.shape[1])), *[(0, 0)] * (len(y.shape) - 2)])
    return read_targets(y, "y", floats)


def _samples_of(batch: Any) -> Iterable[Any]:
    return (
        batch
        if isinstance(batch, np.ndarray)
        else (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
    )
