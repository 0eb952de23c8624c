"""A model as a server offers it: what it takes, and the jobs for its batcher.

Nothing from a request reaches `Model.predict`, to which a string may be a path.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files import images, texts
from veles_lite.data.parts import as_parts, from_parts
from veles_lite.data.preprocessing import Column
from veles_lite.data.tables.dialect import Dialect
from veles_lite.errors import shape_text
from veles_lite.models.batches import FEWEST_TOKENS, joined, padded_length
from veles_lite.models.inputs import table_rows, takes_tables
from veles_lite.models.model import Model
from veles_lite.sequences import Sequences
from veles_lite.serving import limits
from veles_lite.serving.batching import Job, Parts
from veles_lite.serving.limits import RequestError, require_at_most
from veles_lite.serving.messages import Offer, Port, Takes
from veles_lite.serving.protocol import DATATYPES, datatype_of, is_finite, require_finite

_LOG = logging.getLogger("veles_lite.run")
_MOST_TEXTS_A_BATCH = 8
# Fewer long or large samples run at once, so that other requests get their turns.
_STEPS_AT_ONCE, _VALUES_AT_ONCE = 2**13, 2**23


class Served:
    def __init__(self, name: str, model: Model, most_steps: int = limits.STEPS) -> None:
        self.name, self.model, own = name, model, model.preprocessing
        self._most_rows, self._most_steps = model.batch_size, most_steps
        tabular = takes_tables(model.signature)
        self.takes: Takes = "texts" if own.text else "rows" if tabular else "images" if own.images else "inputs"
        if own.text:  # each length has programs of its own
            model.batch_size, model.one_bucket = min(model.batch_size, _MOST_TEXTS_A_BATCH), True
        self.ready, self.outputs = False, list[Port]()
        self._independent, self._width, signature = False, 0, model.signature
        plain = self.takes in ("images", "inputs") and not (signature.inputs or signature.integer or signature.ragged)
        self._exact = signature.sample if plain else None
        """Finite float32 samples of this shape need no fitting."""

    @property
    def columns(self) -> list[Column]:
        own = self.model.preprocessing
        return own.table.columns if own.table else [own.series.time, own.series.value] if own.series else []

    @property
    def offer(self) -> Offer:
        return Offer(
            name=self.name,
            ready=self.ready,
            takes=self.takes,
            forecasts=self.model.preprocessing.series is not None,
            inputs=self.inputs,
            outputs=self.outputs,
            classes=self.model.classes,
            columns=[column.name for column in self.columns],
            names_its_inputs=bool(self.model.signature.inputs),
        )

    @cached_property
    def inputs(self) -> list[Port]:
        if self.takes == "texts":
            return [Port("text", "BYTES", [-1])]
        if self.takes == "rows":
            numeric = {column.name for column in self.columns if column.is_a_number and not column.words}
            return [Port(c.name, "FP64" if c.name in numeric else "BYTES", [-1]) for c in self.columns]
        if self.model.keeps_sizes:
            sample = self.model.signature.sample
            return [Port("input", "FP32", [*[-1] * len(sample), sample[-1]])]
        return [
            Port(
                key or "input",
                "INT32" if part.integer else "FP32",
                [-1, *[-1] * part.ragged, *part.sample[part.ragged :]],
            )
            for key, part in self.model.signature.parts.items()
        ]

    def warm_up(self) -> None:
        """Compile for each size of batch, and see whether a sample's result depends on the others."""
        independent = []
        for x in self._probes():
            independent.append(self.model.rows_are_independent(from_parts(x)))
            alone = self._predict({name: part[:1] for name, part in x.items()})
            for size in self.batch_sizes():
                self._predict({name: part[:size] for name, part in x.items()})
            if self._exact is not None and alone.keys() == {""}:
                self.model.note_direct(x[""][:1])
            shapes = {key: self._shape_of(y) for key, y in alone.items()}
            self._width = sum(abs(int(np.prod(shape))) for shape in shapes.values())
            if self.model.keeps_sizes:
                shapes = {key: [*[-1] * (y.ndim - 1), y.shape[-1]] for key, y in alone.items()}
            self.outputs = self.outputs or [
                Port(key or "output", datatype_of(y.dtype), shapes[key]) for key, y in alone.items()
            ]
        self._independent = all(independent)
        if not self._independent:
            _LOG.warning("%s: a sample's result may depend on the rest of its batch, so requests run alone.", self.name)
        self.ready = True

    def batch_sizes(self) -> list[int]:
        most = self.model.batch_size
        return sorted({1, most} | (set() if self.model.one_bucket else {2**n for n in range(most.bit_length())}))

    def from_tensors(self, tensors: Mapping[str, Values]) -> Job:
        """The one input of a model of images may also be their files, as BYTES."""
        names = [port.name for port in self.inputs]
        if tensors.keys() != {*names}:
            raise RequestError(f"The model's inputs are {', '.join(names)}, not {', '.join(tensors) or 'none':.200}.")
        first = tensors[names[0]]
        if first.shape[:1] == (0,):
            return self._empty_job(tensors)
        if first.shape[1:] == self._exact and first.dtype == np.float32 and is_finite(first):
            plain = self._plain_job
            require_at_most(len(first) * self._width, limits.ANSWER_VALUES, "values in its answer")
            return Job(self._predict_directly, {"": first}, len(first), plain.kind, plain.most_rows, is_as_sent=True)
        if self.takes == "rows":
            return self.from_table({name: _cells(name, values) for name, values in tensors.items()})
        if self.takes == "texts":
            paired = first.shape[1:] == (2,)
            cells = _cells("text", first.ravel() if paired else first)
            return self.from_texts([*zip(cells[::2], cells[1::2], strict=True)] if paired else cells)
        if self.takes == "images" and first.dtype == object:
            return self.from_images(first.ravel().tolist())
        return self.from_arrays(tensors if self.model.signature.inputs else first)

    @cached_property
    def _plain_job(self) -> Job:
        """What all jobs of `_exact` samples have in common."""
        return self.job_of(np.zeros((1, *self.model.signature.sample), np.float32))

    def _empty_job(self, tensors: Mapping[str, Values]) -> Job:
        for port in self.inputs:
            shape = tensors[port.name].shape
            fits = len(shape) == len(port.shape) and all(n in (-1, m) for n, m in zip(port.shape, shape, strict=True))
            if not fits or shape[0]:
                raise RequestError(f"With no samples, the input {port.name!r} needs the shape {[0, *port.shape[1:]]}.")
        empty = {own.name: np.zeros(np.maximum(own.shape, 0), DATATYPES[own.datatype]) for own in self.outputs}
        return Job(lambda _: empty, {}, 0, None, 1)

    def from_arrays(self, x: Values | Mapping[str, Values]) -> Job:
        if any(part.dtype == object or not part.ndim for part in as_parts(x).values()):
            raise RequestError("The model takes numbers, with its samples along the first axis.")
        return self.job_of(self.model.checked_inputs(x))

    def from_images(self, files: Sequence[object]) -> Job:
        self._require("images", len(files))
        contents = [file for file in files if isinstance(file, bytes)]
        if len(contents) < len(files):
            raise RequestError("Images go in as the bytes of their files. In JSON, /predict takes them in Base64.")
        pixels = sum(images.pixels_in(content, f"Image {place}") for place, content in enumerate(contents))
        sample = self.model.signature.sample
        require_at_most(max(pixels, len(files) * int(np.prod(sample)) // 3), limits.PIXELS, "pixels")
        self._require_room_for(pixels)
        return self.job_of(self.model.checked_inputs(contents))

    def from_texts(self, given: Sequence[object]) -> Job:
        self._require("texts", len(given))
        if not (checked := texts.as_texts([*given])):
            raise RequestError("Each text must be a string, or a pair of them.")
        lengths = [len(text) if isinstance(text, str) else sum(map(len, text)) for text in checked]
        require_at_most(max(lengths), limits.TEXT_CHARACTERS, "characters in a text")
        require_at_most(sum(lengths), limits.CHARACTERS, "characters")
        return self.job_of(self.model.checked_inputs(checked))

    def from_table(self, columns: dict[str, list[Any]]) -> Job:
        self._require("rows", max(map(len, columns.values()), default=0))
        return self.job_of(
            self.model.checked_inputs(np.asarray(table_rows(columns, self.model.signature, Dialect()).x))
        )

    def future_of(self, columns: dict[str, list[Any]]) -> list[str]:
        """The times that a forecast is for."""
        return [*map(str, np.asarray(table_rows(columns, self.model.signature, Dialect()).names))]

    def job_of(self, x: Any) -> Job:
        parts = as_parts(x)
        rows, steps = len(first := next(iter(parts.values()))), 1
        require_at_most(rows, limits.ROWS, "rows")
        if self.takes == "texts":
            steps = padded_length(first.shape[1])
        for key, own in self.model.signature.parts.items():
            if own.ragged and self.takes != "texts":
                steps = max(steps, self._checked_steps(parts[key].shape[1], own.sample[0]))
        per_step = self.takes == "texts" and len(self.outputs[0].shape) > 2
        if self.model.keeps_sizes:
            self._require_room_for(math.prod(first.shape[:-1]))
        elif self._exact and all(self._exact) and len(self._exact) > 2 and first.shape[1:] != self._exact:
            raise RequestError(f"The model is served for samples of {shape_text(self._exact)}.")
        else:
            require_at_most(rows * self._width * steps**per_step, limits.ANSWER_VALUES, "values in its answer")
        kind = steps if self.takes == "texts" else tuple((part.shape[1:], part.dtype) for part in parts.values())
        # Results for each step would be padded to the longest text of the batch.
        # Inputs of unequal counts could add up to equal ones in a batch, and shift other requests' rows.
        shares = self._shares_batches(parts) and not per_step and {*map(len, parts.values())} == {rows}
        return Job(self._predict, parts, rows, kind if shares else None, self._rows_at_once(parts, steps))

    def _checked_steps(self, steps: int, in_training: int = 0) -> int:
        """Attention's work grows with their square, so the body's size is no limit on it."""
        if steps > (most := max(self._most_steps, in_training)):
            raise RequestError(f"A sequence has {steps:,} steps, and the limit is {most:,}. See --max-steps.", 413)
        return steps

    def _rows_at_once(self, parts: Parts, steps: int) -> int:
        values: int = sum(math.prod(part.shape[1:]) for part in parts.values())
        return max(1, min(self._most_rows, _STEPS_AT_ONCE // max(1, steps), _VALUES_AT_ONCE // max(1, values)))

    def tensors_of(self, outputs: dict[str, Values]) -> dict[str, Values]:
        """A job's results, by the names of `outputs`."""
        for values in outputs.values():
            require_finite(values, "The prediction")
        return {key or "output": values for key, values in outputs.items()}

    def _require_room_for(self, pixels: int) -> None:
        """If images keep their sizes, so do their answers."""
        if self.model.keeps_sizes and (usual := math.prod(self.model.signature.sample[:-1])):
            require_at_most(pixels * self._width // usual, limits.ANSWER_VALUES, "values in its answer")

    def _shares_batches(self, parts: Parts) -> bool:
        return self._independent

    def _predict_directly(self, x: Parts) -> dict[str, Values]:
        y = self.model.directly(x[""])
        return self._predict(x) if y is None else {"": y}

    def _predict(self, x: Parts) -> dict[str, Values]:
        with np.errstate(all="ignore"):
            return {**as_parts(joined(self.model.in_order(from_parts(x))))}

    def _shape_of(self, y: Values) -> list[int]:
        """An output's, with -1 for its free sizes."""
        ragged = self.takes == "texts" or any(part.ragged for part in self.model.signature.parts.values())
        return [-1, -1, *y.shape[2:]] if ragged and y.ndim > 2 else [-1, *y.shape[1:]]

    def _probes(self) -> Iterator[Parts]:
        """Whole batches of made-up samples. Zeros and ones are valid as tokens, categories and pixels alike."""
        count, random, signature = self.model.batch_size, np.random.default_rng(0), self.model.signature
        if (form := signature.preprocessing.text) is None:
            shapes = {key: (count, *part.sample) for key, part in signature.parts.items()}
            yield {
                **as_parts(
                    self.model.checked_inputs(from_parts({k: random.integers(2, size=s) for k, s in shapes.items()}))
                )
            }
            return
        lengths = {min(form.max_length, FEWEST_TOKENS << n) for n in range(form.max_length.bit_length())}
        for length in sorted(lengths):
            yield {"": Sequences(random.integers(2, size=(count, length)).astype(np.float32))}

    def _require(self, kind: Takes, count: int) -> None:
        if kind != self.takes:
            raise RequestError(f"The model {self.name} takes {self.takes}, not {kind}.")
        if not count:
            raise RequestError(f"The request has no {kind}.")
        series = self.model.preprocessing.series
        require_at_most(count, max(limits.ROWS, 4 * series.context if series else 0), kind)


def _cells(name: str, values: Values) -> list[Any]:
    if values.shape[1:] not in ((), (1,)):
        raise RequestError(f"The input {name!r} takes one value for each row, not {[*values.shape]}.")
    try:
        return [cell.decode() if isinstance(cell, bytes) else cell for cell in values.ravel().tolist()]
    except UnicodeError:
        raise RequestError(f"The input {name!r} is not text in UTF-8.") from None
