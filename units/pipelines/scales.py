"""What traced operations do to the scale of pixels, by dimensional analysis of their graph."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.ops.convolution import Conv
from veles_lite.ops.elementwise import Elementwise, Foreign
from veles_lite.ops.graph import DType, Node, Value, ancestors
from veles_lite.ops.interpreter import evaluate
from veles_lite.ops.leaves import Load, number_of
from veles_lite.ops.pooling import Average, Pick, SelectPool
from veles_lite.ops.products import MatMul
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.resampling import Resample
from veles_lite.ops.slicing import Assemble
from veles_lite.ops.sorting import Sort
from veles_lite.ops.views import View
from veles_lite.transforms.guards import Guards

_LARGEST_SCALED = 17
"""12 bits out of 16, divided by 4,095, could reach 16."""
_LEAST_GAIN, _MOST_GAIN = 2 / 3, 3 / 2
"""A filter's weights needn't add up to exactly 1, and the nearest other scales differ by a bit."""
_KEEPING = ("abs", "floor", "ceil", "round", "trunc")


class Scale(NamedTuple):
    """Of a value that changes from item to item. NaN stands for unknown."""

    white: int = 0
    """That of the integer pixels that it comes from, if any."""
    gain: float = math.nan
    """How far it rises if all those pixels rise by 1, with no threshold in the way."""
    reach: float = math.nan
    """About its size for pixels that are white, if no terms cancel."""

    @classmethod
    def of_pixels(cls, dtype: DType) -> Scale | None:
        if dtype not in (np.uint8, np.uint16, np.int16):
            return None
        white = np.iinfo(dtype).max
        return cls(white, 1.0 if dtype.kind == "u" else math.nan, white)

    @property
    def is_in_counts(self) -> bool:
        return _LEAST_GAIN < abs(self.gain) < _MOST_GAIN

    @property
    def is_scaled(self) -> bool:
        return self.reach <= _LARGEST_SCALED

    def times(self, factors: Values | float, terms: int = 1) -> Scale:
        gain, reach = (terms * float(np.mean(own)) for own in (factors, np.abs(factors)))
        return Scale(self.white, self.gain * gain, self.reach * reach)


class Scales:
    """Those of one graph's values. An array that isn't `given`, nor `written`, is a constant while the guards hold."""

    def __init__(self, given: Mapping[Array, Scale], written: Collection[Array], guards: Guards) -> None:
        self._given, self._written, self._guards = given, written, guards
        self._scales: dict[Value, Scale] = {}
        self._constants: dict[Value, Values] = {}

    def of(self, value: Value) -> Scale | None:
        """None for a constant."""
        for node in ancestors([value.node]):
            if isinstance(node.op, Load):
                self._load(node.op.array, node.outputs[0])
            elif any(x in self._scales for x in node.inputs):
                whites = {self._scales[x].white for x in node.inputs if x in self._scales} - {0}
                with np.errstate(all="ignore"):
                    _, gain, reach = self._after(node)
                unknown = Scale(max(whites, default=0))
                self._scales |= dict.fromkeys(node.outputs, unknown)
                self._scales[node.outputs[0]] = Scale(unknown.white, gain if len(whites) == 1 else math.nan, reach)
        return self._scales.get(value)

    def _load(self, array: Array, value: Value) -> None:
        if array in self._given or array in self._written:
            self._scales[value] = self._given.get(array, Scale())
        else:
            self._guards.expect(array, "version")
            self._constants[value] = array.peek()

    def _after(self, node: Node) -> Scale:
        op, first = node.op, self._scales.get(node.inputs[0])
        match op:
            case _ if node.outputs[0].dtype.kind == "b":
                return Scale(reach=1)
            case Elementwise() if not isinstance(op, Foreign):
                return self._after_each(op, node.inputs)
            case Assemble():
                return self._any_of(node.inputs)
            case MatMul():
                return self._product(node.inputs, terms=node.inputs[0].padded_shape[-1])
            case Conv(transposed=False):
                return self._product(node.inputs, terms=math.prod(node.inputs[1].padded_shape[:-1]))
            case _ if first is None:
                return Scale()
            case Reduce(kind="sum"):
                return first.times(node.inputs[0].padded_size / node.outputs[0].padded_size)
            case View() | Resample() | SelectPool() | Pick() | Average(transposed=False) | Sort(gives_places=False):
                return first
        return first if op.selects() else Scale()

    def _after_each(self, op: Elementwise, inputs: Sequence[Value]) -> Scale:
        first, last = self._scale(inputs[0]), self._scale(inputs[-1])
        match op.name:
            case name if name in _KEEPING or name.startswith("to_"):
                return first
            case "negative":
                return first.times(-1)
            case "add" | "subtract":
                sign = 1 if op.name == "add" else -1
                return Scale(gain=first.gain + sign * last.gain, reach=first.reach + last.reach)
            case "multiply":
                return self._product(inputs, terms=1)
            case "divide" | "floor_divide" if inputs[1] not in self._scales:
                return first.times(1 / self._constant(inputs[1]))
            case "maximum" | "minimum" | "where":
                return self._any_of(inputs[-2:])
            case name if len(inputs) == 1 or name in ("divide", "power", "hypot", "atan2"):
                if inputs[0].dtype.kind == "f":
                    return Scale(reach=abs(float(op.function(*(np.float64(self._scale(x).reach) for x in inputs)))))
        return Scale()

    def _product(self, factors: Sequence[Value], terms: int) -> Scale:
        a, b = factors[:2]
        if a not in self._scales:
            a, b = b, a
        if b in self._scales:
            return Scale(reach=terms * self._scales[a].reach * self._scales[b].reach)
        return self._scales[a].times(self._constant(b), terms)

    def _any_of(self, choices: Sequence[Value]) -> Scale:
        """Constants among them are bounds or borders."""
        gains = [self._scales[x].gain for x in choices if x in self._scales]
        are_alike = bool(gains) and np.allclose(gains, gains[0], rtol=0.1)
        reach = float(np.max([self._scale(x).reach for x in choices]))
        return Scale(gain=gains[0] if are_alike else math.nan, reach=reach)

    def _scale(self, value: Value) -> Scale:
        if value in self._scales:
            return self._scales[value]
        return Scale(gain=0, reach=float(np.abs(self._constant(value)).max()))

    def _constant(self, value: Value) -> Values:
        number = number_of(value)
        values = np.asarray(evaluate([value], self._constants)[0] if number is None else number)
        return np.array(math.nan) if values.dtype.kind == "c" else values.astype(float)
