"""An ONNX file's graph as one compiled function, whose weights are constants."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from veles_lite import limits, ops
from veles_lite.array import Array, Shape, Values, as_numbers
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, shape_text, suggest
from veles_lite.kernels.free_sizes import NotFreeError
from veles_lite.locks import Lock
from veles_lite.onnx.file import File, Port
from veles_lite.onnx.named_program import Declared, NamedProgram
from veles_lite.onnx.refusals import NeedsValuesError
from veles_lite.onnx.running.batches import declared_batch
from veles_lite.onnx.running.decisions import HostStep, require_steady
from veles_lite.onnx.running.tensors import TYPES, Labels, Maps, Tensor, is_constant
from veles_lite.onnx.running.walk import Folded, GraphWalk, traced_in
from veles_lite.onnx.running.weights import as_in_the_file
from veles_lite.ops.graph import Value
from veles_lite.transforms.free_function import Form, FreeFunction, FreeFunctions, Results
from veles_lite.transforms.function import Function
from veles_lite.transforms.guards import Guards
from veles_lite.transforms.tracing import current_trace

_LENGTHS_TO_TRY = 2048, 1024, 512, 256, 128, 64, 32, 16


@dataclass(frozen=True)
class _Known:
    """An input whose values choose the program, as a shape does."""

    shape: Shape
    dtype: np.dtype[Any]
    content: bytes

    def values(self) -> Values:
        return np.frombuffer(self.content, self.dtype).reshape(self.shape).copy()


@dataclass(frozen=True, eq=False)
class _Answer:
    """How the outputs are made of the values that a program has `computed`."""

    outputs: Sequence[tuple[Tensor, Port | None]]
    checks: Sequence[tuple[Value, str]]
    """Each counts failures, and has a complaint about them."""
    computed: Sequence[Value]

    def read(self, arrays: Sequence[Array]) -> list[Any]:
        homes = dict(zip(self.computed, arrays, strict=True))
        for failures, complaint in self.checks:
            if homes[failures].peek():
                raise BadFormatError(complaint)
        return [_read(y, homes, port and port.dtype) for y, port in self.outputs]


class Session:
    """Any number of threads may use it."""

    def __init__(self, file: File, weights: Mapping[str, Array], device: Device) -> None:
        self.file, self.weights = file, weights
        self.function = Function(self._traced, device, name="The ONNX graph")
        self.free_functions = FreeFunctions(self.function)
        self._lock, self._folded = Lock(), Folded()
        self._shape_inputs: set[str] = set()
        self._last_run: tuple[NamedProgram, Guards] | None = None
        self._timed = {name for name, port in file.inputs.items() if port.shape and port.shape[1:2] == (None,)}

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles anew."""
        return vars(self) | {"_last_run": None, "_folded": Folded()}

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, Any]:
        names, checked = tuple(self.file.outputs if outputs is None else outputs), self.checked(inputs)
        results = dict(zip(names, self.results(checked, names), strict=True))
        if outputs is None:
            self._last_run = self._named(checked)
        return results

    def run_again(self, inputs: Any) -> dict[str, Any] | None:
        """As `run`, if the program of the last one serves, and nothing is amiss. Otherwise None."""
        last = self._last_run
        return last[0](inputs) if last is not None and last[1].hold() else None

    def named_program(self, inputs: Mapping[str, Any]) -> NamedProgram | None:
        """What gives all outputs for such inputs, if one program serves batches of any size."""
        found = self._named(self.checked(inputs))
        return None if found is None else found[0]

    def _named(self, inputs: Mapping[str, Values]) -> tuple[NamedProgram, Guards] | None:
        with self._lock:
            if (free := self.free(inputs, (*self.file.outputs,))) is None:
                return None
        ports = zip(self.file.outputs.items(), free.program.plan.outputs, strict=False)
        outputs = [(name, str(port.dtype or own.dtype)) for (name, port), own in ports]
        declared = Declared([(name, x.dtype.name) for name, x in inputs.items()], outputs, declared_batch(self.file))
        return NamedProgram(free.program, declared), free.guards

    def checked(self, inputs: Mapping[str, Any], *, any_batch: bool = False) -> dict[str, Values]:
        """In the types that the file declares."""
        ports = self.file.inputs
        if not isinstance(inputs, Mapping):
            raise BadFormatError(f"it takes a dict of {', '.join(map(repr, ports))}, not a {type(inputs).__name__}.")
        for name in inputs.keys() - ports.keys():
            raise BadFormatError(f"it has no input {name!r}.{suggest(str(name), ports)} It takes {_listed(ports)}.")
        if absent := ports.keys() - inputs.keys():
            raise BadFormatError(f"it also needs {_listed({name: ports[name] for name in sorted(absent)})}.")
        return {name: _checked(name, port, inputs[name], any_batch) for name, port in ports.items()}

    def results(self, inputs: Mapping[str, Values], outputs: tuple[str, ...]) -> list[Any]:
        """The inputs are checked already."""
        with self._lock:
            while True:
                try:
                    return self._results(inputs, outputs)
                except NeedsValuesError as error:
                    self._shape_inputs.update(error.names)

    def good_rows(self, inputs: Mapping[str, Values], outputs: tuple[str, ...]) -> int:
        """How many such samples to pass at once, if one program serves batches of any size, and otherwise 0."""
        with self._lock:
            free = self.free(inputs, outputs)
            return (
                0 if free is None or not free.program.plan.markers else free.program.good_rows(self._steps_of(inputs))
            )

    def free(self, inputs: Mapping[str, Values], outputs: tuple[str, ...]) -> FreeFunction | None:
        """The time is each second axis that the file leaves free. If it fixes all sizes, a program may too."""
        counts = {x.shape[:1] for x in inputs.values()}
        if len(counts) != 1 or () in counts or self._shape_inputs or not all(x.size for x in inputs.values()):
            return None
        if any(x.dtype not in TYPES for x in inputs.values()) or (steps := self._steps_of(inputs)) < 0:
            return None
        forms = [
            Form((None, *x.shape[2:]) if name in self._timed else x.shape[1:], x.dtype) for name, x in inputs.items()
        ]
        traced = partial(self._traced_freely, [*inputs], outputs)
        free = self.free_functions.get((outputs, *inputs), traced, forms, _LENGTHS_TO_TRY, self.file.elements)
        (rows,) = counts.pop()
        if free and free.program.serves(rows, steps):
            return free
        if any(x.shape != self.file.inputs[name].shape for name, x in inputs.items()):
            return None
        return self.free_functions.get((outputs, *inputs), traced, forms, (), self.file.elements, rows)

    def _steps_of(self, inputs: Mapping[str, Values]) -> int:
        """0 if it has no time, and -1 if it has several."""
        steps = {inputs[name].shape[1] for name in self._timed}
        return -1 if len(steps) > 1 else max(steps, default=0)

    def _results(self, inputs: Mapping[str, Values], outputs: tuple[str, ...]) -> list[Any]:
        arguments = {
            name: _Known(x.shape, x.dtype, x.tobytes()) if name in self._shape_inputs or not x.size else x
            for name, x in inputs.items()
        }
        if free := self.free(inputs, outputs):
            return self._freely(free, [*arguments.values()], outputs)
        with limits.bounded(self.file.elements + sum(x.size for x in inputs.values())):
            answer, arrays = self.function(arguments, outputs)
        results: list[Any] = answer.read(arrays)
        return results

    def _freely(self, free: FreeFunction, inputs: Sequence[Any], outputs: Sequence[str]) -> list[Any]:
        results = free.program(*inputs)
        for failures, complaint in zip(results[len(outputs) :], free.notes, strict=True):
            if failures:
                raise BadFormatError(complaint)
        ports = map(self.file.outputs.get, outputs)
        return [np.asarray(y, port.dtype if port else None) for y, port in zip(results, ports, strict=False)]

    def _traced_freely(self, names: Sequence[str], outputs: Sequence[str], inputs: list[Value]) -> Results:
        steps: list[HostStep] = []
        answer, _ = self._traced(dict(zip(names, inputs, strict=True)), outputs, steps)
        rows = [y for y, _ in answer.outputs]
        if not all(isinstance(y, Value) for y in rows):
            raise NotFreeError("an output is no traced tensor.")
        totals, complaints = [total for total, _ in answer.checks], [complaint for _, complaint in answer.checks]
        return Results(rows, totals, complaints, partial(require_steady, steps))

    def _traced(
        self, inputs: Mapping[str, Value | _Known], outputs: Sequence[str], host_steps: list[HostStep] | None = None
    ) -> tuple[_Answer, list[Value]]:
        trace = current_trace()
        assert trace is not None
        trace.frozen = {*self.weights.values()}
        weights = as_in_the_file(self.file, {name: trace.load(array) for name, array in self.weights.items()})
        given = {name: x.values() if isinstance(x, _Known) else x for name, x in inputs.items()}
        walk = GraphWalk(self.file, given, weights, self._folded)
        walk.host_steps = host_steps
        results, ports = walk.outputs(outputs), [self.file.outputs.get(name) for name in outputs]
        checks = [(ops.sum(~holds), complaint) for holds, complaint in walk.checks]
        computed = [*dict.fromkeys([*traced_in(results), *(failures for failures, _ in checks)])]
        return _Answer([*zip(results, ports, strict=True)], checks, computed), computed


def _read(y: Tensor, homes: Mapping[Value, Array], dtype: Any = None) -> Any:
    if isinstance(y, Labels):
        return np.asarray(y.names[_read(y.places, homes)], object)
    if isinstance(y, Maps):
        return [dict(zip(y.keys, row, strict=True)) for row in _read(y.rows, homes).tolist()]
    if isinstance(y, list):
        return [_read(item, homes) for item in y]
    return np.array(y, dtype) if is_constant(y) else np.asarray(homes[y].copy_out(), dtype)


def _checked(name: str, port: Port, given: Any, any_batch: bool) -> Values:
    x = as_numbers(given, f"The input {name!r}")
    if port.shape is not None:
        pairs = [*zip(port.shape, x.shape, strict=False)][any_batch:]
        if x.ndim != len(port.shape) or any(size not in (None, own) for size, own in pairs):
            hint = " For one sample, add an axis: x[None]." * (x.ndim + 1 == len(port.shape))
            raise BadFormatError(f"its input {name!r} is {port}, not {shape_text(x.shape)}.{hint}")
    with np.errstate(all="ignore"):
        typed = x.astype(port.dtype, copy=False)
    if typed is not x and (lost := np.isinf(typed) != np.isinf(x) if typed.dtype.kind == "f" else typed != x).any():
        raise BadFormatError(f"its input {name!r} is {typed.dtype.name}, which can't hold {x[lost].flat[0]}.")
    return typed


def _listed(ports: Mapping[str, Port]) -> str:
    return ", ".join(repr(name) + f" ({port})" * (port.shape is not None) for name, port in ports.items()) or "none"
