"""A model as a server offers it: what it takes, and the jobs for its batcher.

Nothing from a request reaches `Model.predict`, to which a string may be a path.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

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
from veles_lite.serving.protocol import Port, datatype_of, is_finite, require_finite

Takes = Literal["images", "rows", "texts", "inputs"]
_LOG = logging.getLogger("veles_lite.run")
_MOST_TEXTS_A_BATCH, _LONGEST_TEXT = 8, 100_000


class Served:
    def __init__(self, name: str, model: Model) -> None:
        self.name, self.model, own = name, model, model.preprocessing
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

    @cached_property
    def inputs(self) -> list[Port]:
        if self.takes == "texts":
            return [Port("text", "BYTES", [-1])]
        if self.takes == "rows":
            numeric = {column.name for column in self.columns if column.kind == "plain" and column.categories is None}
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
        if first.shape[1:] == self._exact and first.dtype == np.float32 and is_finite(first):
            return self.job_of(first)
        if self.takes == "rows":
            return self.from_table({name: _cells(name, values) for name, values in tensors.items()})
        if self.takes == "texts":
            paired = first.shape[1:] == (2,)
            cells = _cells("text", first.ravel() if paired else first)
            return self.from_texts([*zip(cells[::2], cells[1::2], strict=True)] if paired else cells)
        if self.takes == "images" and first.dtype == object:
            return self.from_images(first.ravel().tolist())
        return self.from_arrays(tensors if self.model.signature.inputs else first)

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
        require_at_most(max(len("".join(text)) for text in checked), _LONGEST_TEXT, "characters in a text")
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
        per_step = self.takes == "texts" and len(self.outputs[0].shape) > 2
        if self.model.keeps_sizes:
            self._require_room_for(math.prod(first.shape[:-1]))
        elif self._exact and all(self._exact) and len(self._exact) > 2 and first.shape[1:] != self._exact:
            raise RequestError(f"The model is served for samples of {shape_text(self._exact)}.")
        else:
            require_at_most(rows * self._width * steps**per_step, limits.ANSWER_VALUES, "values in its answer")
        kind = steps if self.takes == "texts" else tuple((part.shape[1:], part.dtype) for part in parts.values())
        # Results for each step would be padded to the longest text of the batch.
        return Job(self._predict, parts, rows, kind if self._shares_batches(parts) and not per_step else None)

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
