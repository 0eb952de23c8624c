"""A unit with no batch and no gradient, written in operations."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping

import numpy as np

from veles_lite.array import Array, Shape
from veles_lite.compiler.options import Options
from veles_lite.devices.device import NumpyDevice
from veles_lite.errors import BadFormatError, GraphError
from veles_lite.flow.accelerated import reshaped_inputs
from veles_lite.flow.kernel_unit import overrides
from veles_lite.flow.precision import floats_of
from veles_lite.flow.refitting import Refit, note_preparation
from veles_lite.flow.traced import TracedUnit
from veles_lite.flow.unit import wiring
from veles_lite.ops.graph import DType, Operand, Value
from veles_lite.ops.leaves import as_value
from veles_lite.transforms.tracing import Reader, Trace, key_drawer

_MOST_LAYOUTS = 4096


class OpsUnit(TracedUnit):
    """A subclass defines `forward`, and gets every backend from it.

    Each parameter of `forward` names an `Array` attribute that it reads. It returns the new values of `output`, or a
    dict of values by attribute. It may read and write the same array.

    Examples:
        >>> class Doubler(OpsUnit):
        ...     def forward(self, input):
        ...         return 2 * input
        >>> unit = Doubler()
        >>> unit.input = Array(np.ones(2, np.float32))
        >>> unit.initialize("auto")
        >>> unit.run()
        >>> unit.output.read().tolist()
        [2.0, 2.0]
    """

    forward: Callable[..., Operand | Mapping[str, Operand]]

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        if not hasattr(self, "forward"):
            raise GraphError(f"{type(self).__name__} must define forward.")
        self.output, self._draws = Array(), Array()
        self._names = forward_inputs(self)
        self._layouts: dict[object, dict[str, tuple[Shape, DType]]] = {}
        self.demand(*self._names)

    def state(self) -> dict[str, Array]:
        return super().state() | ({"draws": self._draws} if self._draws.allocated else {})

    def prepare(self) -> None:
        for name, layout in self._result_layouts().items():
            if getattr(self, name, None) is None:
                setattr(self, name, Array())
            if not isinstance(array := getattr(self, name), Array):
                raise BadFormatError(f"its forward gives {name!r}, which is no Array.")
            if name not in self._names:
                array.allocate(*layout)

    def _note_preparation(self) -> None:
        note_preparation(self)

    def has_own_shapes(self) -> bool:
        return overrides(self, OpsUnit, "prepare")

    def follow_shapes(self) -> None:
        if self.has_own_shapes() and reshaped_inputs(self):
            results = next(iter(self._layouts.values()), {}).keys()
            Refit(self, self.prepare, results & self._names, {getattr(self, name) for name in results - {*self._names}})
            own = wiring(self)
            own.inputs = [(name, array, getattr(self, name).layout) for name, array, _ in own.inputs]

    def trace_firing(self, trace: Trace, training: bool) -> None:
        for name, value in self._results(trace).items():
            if not isinstance(array := getattr(self, name, None), Array) or not array.allocated:
                raise GraphError(f"its forward gives {name!r} now, but didn't at first. Initialize it again.")
            if name not in self._names:
                trace.resize(array, value.shape, value.dtype)
            trace.store(array, value)

    def _result_layouts(self) -> dict[str, tuple[Shape, DType]]:
        """A `prepare` of the user's is called for each change of shape, so these are remembered."""
        if not wiring(self).ready or len(self._layouts) > _MOST_LAYOUTS:
            self._layouts.clear()
        key = tuple(getattr(getattr(self, name), "layout", None) for name in self._names)
        if key not in self._layouts:
            trace = Trace(Options(NumpyDevice(), dtype=floats_of(self)))
            with trace.at(self):
                self._layouts[key] = {name: (y.padded_shape, y.dtype) for name, y in self._results(trace).items()}
        return self._layouts[key]

    def _results(self, trace: Trace) -> dict[str, Value]:
        arrays = {name: getattr(self, name) for name in self._names}
        for name, array in arrays.items():
            if not isinstance(array, Array) or not array.allocated:
                raise BadFormatError(f"{name!r} must be an Array with a shape, not {array!r}.")
        with trace.read_by(Reader(trace, key_drawer(trace, self.random, self._counter))):
            given = self.forward(**{name: trace.load(array) for name, array in arrays.items()})
            results = {
                name: as_value(v) for name, v in (given if isinstance(given, Mapping) else {"output": given}).items()
            }
        for name in results.keys() & arrays.keys():
            array, value = arrays[name], results[name]
            if array.shape != value.shape or (array.dtype.kind != "f" and not _holds(array.dtype, value.dtype)):
                raise BadFormatError(f"its forward reads {name!r} as {array}, but gives {value} for it.")
        return results

    def _counter(self) -> Array:
        self._draws.allocate([1], np.int32)
        return self._draws


def forward_inputs(unit: OpsUnit) -> list[str]:
    """The names of the arrays that its `forward` takes."""
    return [*inspect.signature(unit.forward).parameters]


def _holds(own: DType, given: DType) -> bool:
    """As for numpy's `+=`, an array of 32 bits takes a sum, which has 64."""
    return np.can_cast(given, own) or (own.kind == given.kind and own.itemsize >= 4)
