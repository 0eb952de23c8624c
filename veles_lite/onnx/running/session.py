"""A file's compiled programs, one for each set of input shapes, over one copy of its weights."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from veles_lite import limits, ops
from veles_lite.array import Array, Values, as_numbers
from veles_lite.compiler.cache import ShapeCache
from veles_lite.compiler.executable import Executable, Options
from veles_lite.compiler.memory import Arena
from veles_lite.compiler.precision import Precision
from veles_lite.compiler.tracing import Trace
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, shape_text, suggest
from veles_lite.locks import Lock
from veles_lite.onnx.file import File, Port
from veles_lite.onnx.refusals import RefusalError
from veles_lite.onnx.running.tensors import Labels, Maps, Tensor, is_constant, narrowed
from veles_lite.onnx.running.walk import Folded, GraphWalk, NeedsValuesError, traced_in
from veles_lite.onnx.running.weights import as_in_the_file
from veles_lite.ops.graph import FLOAT, Scope, Value
from veles_lite.selection import with_fallback


class Session:
    """Any number of threads may use it."""

    def __init__(self, file: File, weights: Mapping[str, Array], device: Device) -> None:
        self.file, self.weights, self._device = file, weights, device
        self.precision: Precision = "float32"
        self.programs = ShapeCache[Program]()
        self._lock, self._folded = Lock(), Folded()
        self._shape_inputs: set[str] = set()

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, Any]:
        names = tuple(self.file.outputs if outputs is None else outputs)
        return dict(zip(names, self.results(self.checked(inputs), names), strict=True))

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
            self.programs.follow(self.weights.values())
            while True:
                try:
                    program = self._program(inputs, outputs)
                    break
                except NeedsValuesError as error:
                    self._shape_inputs.update(error.names)
        return program(inputs)

    def _program(self, inputs: Mapping[str, Values], outputs: tuple[str, ...]) -> Program:
        known = {name: x.copy() for name, x in inputs.items() if name in self._shape_inputs or not x.size}
        key = outputs, *((x.shape, name in known and x.tobytes()) for name, x in inputs.items())
        compile_on = partial(self._compile, key, inputs, known, outputs)

        def compile_within_limits() -> None:
            with limits.bounded(self.file.elements + sum(x.size for x in inputs.values())):
                with_fallback(self._device, compile_on)

        return self.programs.fetch(key, compile_within_limits)

    def _compile(
        self,
        key: Hashable,
        inputs: Mapping[str, Values],
        known: Mapping[str, Values],
        outputs: Sequence[str],
        device: Device,
    ) -> None:
        constants = self.programs.constants
        trace, options = Trace(), Options(device, True, device.dtype, constants, self.precision)
        feeds = {name: _array_for(x, device) for name, x in inputs.items() if name not in known}
        with trace.at(Scope(on_host=device.backend == "numpy")):
            weights = as_in_the_file(self.file, {name: constants.frozen(w) for name, w in self.weights.items()})
            given = {name: trace.load(array) for name, array in feeds.items()}
            walk = GraphWalk(self.file, {**given, **known}, weights, self._folded)
            results = walk.outputs(outputs)
            checks = [(ops.sum(~holds), complaint) for holds, complaint in walk.checks]
            stored = {y: _array_for(y, device) for y in [*traced_in(results), *(count for count, _ in checks)]}
            for y, array in stored.items():
                trace.store(array, y)
        executable = Executable(trace.finish(), options)
        executable.bind([[0]], Arena())
        ports = [self.file.outputs.get(name) for name in outputs]
        self.programs[key] = Program(executable, feeds, stored, [*zip(results, ports, strict=True)], checks)
        self._device = device


class Program:
    """Threads take turns at it."""

    def __init__(
        self,
        executable: Executable,
        feeds: Mapping[str, Array],
        stored: Mapping[Value, Array],
        outputs: Sequence[tuple[Tensor, Port | None]],
        checks: Sequence[tuple[Value, str]],
    ) -> None:
        self.executable, self._lock = executable, Lock()
        self._feeds, self._stored, self._outputs, self._checks = feeds, stored, outputs, checks

    def __call__(self, inputs: Mapping[str, Values]) -> list[Any]:
        with self._lock:
            for name, array in self._feeds.items():
                _require_narrow(name, inputs[name])
                array.write(inputs[name])
            for step in self.executable.steps(0):
                step.run()
            for failures, complaint in self._checks:
                if self._stored[failures].read():
                    raise BadFormatError(complaint)
            return [self._read(y, port and port.dtype) for y, port in self._outputs]

    def _read(self, y: Tensor, dtype: Any = None) -> Any:
        if isinstance(y, Labels):
            return np.asarray(y.names[self._read(y.places)], object)
        if isinstance(y, Maps):
            return [dict(zip(y.keys, row, strict=True)) for row in self._read(y.rows).tolist()]
        if isinstance(y, list):
            return [*map(self._read, y)]
        return np.array(y if is_constant(y) else self._stored[y].read(), dtype)


def _array_for(x: Tensor, device: Device) -> Array:
    dtype = x.dtype if isinstance(x, Value) else narrowed(np.zeros(0, x.dtype)).dtype
    return Array.zeros(x.shape, device.dtype if dtype == FLOAT else dtype)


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


def _require_narrow(name: str, x: Values) -> None:
    try:
        narrowed(x)
    except RefusalError as refusal:
        raise BadFormatError(f"its input {name!r} comes {refusal}, in which veles-lite computes.") from None


def _listed(ports: Mapping[str, Port]) -> str:
    return ", ".join(repr(name) + f" ({port})" * (port.shape is not None) for name, port in ports.items()) or "none"
