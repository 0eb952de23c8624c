"""An ONNX file as a server offers it. The inference protocol has the file's own inputs and outputs."""

import logging
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.data.parts import as_parts
from veles_lite.errors import VelesError
from veles_lite.models.imported.graph import GraphModel
from veles_lite.onnx import file as files
from veles_lite.onnx.running.batches import Batching, batching_of
from veles_lite.serving import limits
from veles_lite.serving.batching import Job, Parts
from veles_lite.serving.limits import RequestError, require_at_most
from veles_lite.serving.messages import Port
from veles_lite.serving.protocol import datatype_of
from veles_lite.serving.served import Served

_LOG = logging.getLogger("veles_lite.run")


class ServedOnnx(Served):
    def __init__(self, name: str, model: GraphModel, most_steps: int = limits.STEPS) -> None:
        super().__init__(name, model, most_steps)
        self._session, self._file = model.session, model.session.file
        self._session.function.precision, self._halves = model.precision, model.float16_ports
        self.outputs = self._ports(self._file.outputs)
        self._keeps_apart = lru_cache(256)(self._keeps_samples_apart)

    @cached_property
    def inputs(self) -> list[Port]:
        return self._ports(self._file.inputs)

    def _ports(self, declared: Mapping[str, files.Port]) -> list[Port]:
        return [
            Port(
                name,
                "FP16" if name in self._halves else datatype_of(port.dtype),
                [-1, -1] if port.shape is None else [size or -1 for size in port.shape],
            )
            for name, port in declared.items()
        ]

    def warm_up(self) -> None:
        known = self.model.signature.parts.values()
        samples = {name: part.sample for name, part in zip(self._file.inputs, known, strict=False)}
        try:
            if not all(size for sample in samples.values() for size in sample):
                raise VelesError("some of its sizes are free. For one input, --shape gives them")
            for size in self.batch_sizes() if self._keeps_apart(tuple(samples.items())) else [None]:
                self._run(self._session.checked(self._zeros(samples, size)))
            super().warm_up()
        except VelesError as error:
            _LOG.warning("%s compiles when requests come: %s.", self.name, str(error).rstrip("."))
        self.ready = True

    def from_tensors(self, tensors: Mapping[str, Values]) -> Job:
        if any(values.dtype == object for values in tensors.values()):
            raise RequestError("An ONNX file takes numbers here. Send images, rows and texts to /predict.")
        inputs = self._session.checked(tensors)
        counts = {values.shape[:1] for values in inputs.values()}
        kind = tuple((name, values.shape[1:]) for name, values in inputs.items())
        steps = self._steps_in(inputs)
        if len(counts) == 1 and all(x.ndim and x.size for x in inputs.values()) and self._keeps_apart(kind):
            is_as_sent = all(x.dtype == tensors[name].dtype for name, x in inputs.items())
            most_rows = self._rows_at_once(inputs, steps)
            return Job(self._run_in_buckets, inputs, counts.pop()[0], kind, most_rows, is_as_sent)
        return Job(self._run, inputs, 1, None, 1)

    def job_of(self, x: Any) -> Job:
        inputs = {key or next(iter(self._file.inputs)): part for key, part in as_parts(x).items()}
        self._steps_in({name: part for name, part in inputs.items() if name in self._file.inputs})
        return super().job_of(x)

    def _steps_in(self, inputs: Parts) -> int:
        """Along a free second axis of tokens, or of vectors. A row of floats, such as a sound, may be any length."""
        lengths = []
        for name, x in inputs.items():
            port = self._file.inputs[name]
            is_tokens = port.dtype is not None and port.dtype.kind in "iub" and len(x.shape) == 2
            if (is_tokens or len(x.shape) == 3) and (port.shape is None or port.shape[1:2] == (None,)):
                lengths.append(x.shape[1])
        return self._checked_steps(max(lengths, default=1))

    def tensors_of(self, outputs: dict[str, Values]) -> dict[str, Values]:
        return outputs

    def _shares_batches(self, parts: Parts) -> bool:
        names = (key or next(iter(self._file.inputs)) for key in parts)
        return self._keeps_apart(tuple(zip(names, (part.shape[1:] for part in parts.values()), strict=True)))

    def _keeps_samples_apart(self, samples: tuple[tuple[str, tuple[int, ...]], ...]) -> bool:
        file, free = self._file, all(port.shape and port.shape[0] is None for port in self._file.inputs.values())
        whole = dict(samples).keys() == file.inputs.keys()
        return free and whole and all(batching_of(file, dict(samples), y) is Batching.FREE for y in file.outputs)

    def _zeros(self, samples: Mapping[str, tuple[int, ...]], batch: int | None) -> dict[str, Values]:
        shapes = {name: port.shape or () for name, port in self._file.inputs.items()}
        return {n: np.zeros([*(batch or own or 1 for own in s[:1]), *samples[n]][: len(s)]) for n, s in shapes.items()}

    def _run_in_buckets(self, inputs: Parts) -> dict[str, Values]:
        """Unless one program serves all sizes, only those that were compiled are used, and the last sample fills up."""
        if self._session.good_rows(inputs, (*self._file.outputs,)):
            return self._run(inputs)
        count, sizes, pieces = len(next(iter(inputs.values()))), self.batch_sizes(), []
        for start in range(0, count, sizes[-1]):
            size = next((size for size in sizes if size >= count - start), sizes[-1])
            rows = np.minimum(start + np.arange(size), count - 1)
            pieces.append(self._run({name: values[rows] for name, values in inputs.items()}))
        return {name: np.concatenate([piece[name] for piece in pieces])[:count] for name in pieces[0]}

    def _run(self, inputs: Parts) -> dict[str, Values]:
        names = (*self._file.outputs,)
        outputs = dict(zip(names, map(_as_tensor, self._session.results(inputs, names)), strict=True))
        require_at_most(sum(values.size for values in outputs.values()), limits.ANSWER_VALUES, "values in its answer")
        with np.errstate(over="ignore"):
            return {name: y.astype(np.float16) if name in self._halves else y for name, y in outputs.items()}


def _as_tensor(result: Any) -> Values:
    """The protocol has no sequences or maps, so their items become rows."""
    if isinstance(result, list):
        try:
            return np.array([[*row.values()] if isinstance(row, dict) else row for row in result], np.float32)
        except ValueError:
            raise RequestError(
                "The model gives a sequence of unequal tensors, which the protocol can't hold."
            ) from None
    return np.asarray(result)
