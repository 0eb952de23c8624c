"""Where values come from: constants, counting, and arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from veles_lite.array import Array, Values, as_numbers
from veles_lite.errors import BadFormatError
from veles_lite.ops.context import CONTEXT, unchecked_indices
from veles_lite.ops.dtypes import DOUBLE, LONG, complex_type, fits, traced_type, value_type, weak_float
from veles_lite.ops.graph import BOOL, INT, DType, Node, Operand, Operation, Value, emit
from veles_lite.ops.numbers import Varying
from veles_lite.ops.sizes import Samples
from veles_lite.ops.steps import Combined, Computed, Steps
from veles_lite.ops.symbolic import Symbolic, refusal


@dataclass(frozen=True)
class Scalar(Operation):
    number: float | int | bool
    negative_zero: bool = False  # which compares equal to zero

    def compute(self, node: Node, *inputs: Values) -> Values:
        return np.asarray(self.number)


@dataclass(eq=False)
class Constant(Operation):
    source: Values | Callable[[], Values]
    """The values, or what makes them for each read: quantized weights from their bytes, or rounded ones from theirs."""

    @property
    def values(self) -> Values:
        return self.source if isinstance(self.source, np.ndarray) else self.source()

    def compute(self, node: Node, *inputs: Values) -> Values:
        return self.values


@dataclass(frozen=True)
class Iota(Operation):
    """0, 1, 2 and so on."""

    count: int

    def compute(self, node: Node, *inputs: Values) -> Values:
        return np.arange(self.count)


@dataclass(frozen=True)
class Load(Operation):
    """What an array holds when the node's region begins."""

    array: Array

    def compute(self, node: Node, *inputs: Values) -> Values:
        raise BadFormatError("a traced value has no contents yet, so numpy can't take it. Use the functions of ops.")


@dataclass(frozen=True, eq=False)
class OwnLength(Operation):
    """The time of sequences as a scalar. It never runs: once it meets their batch, `lengths` takes its place."""

    lengths: Value

    def compute(self, node: Node, *inputs: Values) -> Values:
        raise refusal("it gives numpy a value that goes by the time of sequences. Use the functions of ops.")


@dataclass(frozen=True)
class Store(Operation):
    """Puts its input into an array. It has no output."""

    array: Array

    TAKES_COMPLEX = True


def scalar(number: Any, dtype: DType) -> Value:
    context = CONTEXT.get()
    if type(number) is Varying:
        if context is not None and number.is_in_its_trace():
            return context.run_time_number(number.read, dtype)
        number = number.pinned()
    if dtype.kind == "c" and isinstance(number, complex):
        return emit(Constant(np.array(number)), (), (), dtype)
    if dtype.kind in "fc" and context is not None and context.is_volatile(float(number)):
        return emit(Constant(np.array(number, float)), (), (), dtype)
    if dtype.kind in "fc":
        return emit(Scalar(float(number), number == 0 and bool(np.signbit(number))), (), (), dtype)
    if dtype != BOOL and not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
        raise BadFormatError(f"{number} is out of the range of {dtype.name}.")
    return emit(Scalar(bool(number) if dtype == BOOL else int(number)), (), (), dtype)


def constant(values: Values, dtype: DType | None = None) -> Value:
    """Wraps a numpy array as a constant, without copying it. Unless a type is given, numpy's default ones are weak."""
    if dtype is None:
        value = _weakly(partial(constant, values), values)
        if values.dtype == LONG and values.size:
            value.span = int(values.min()), int(values.max())
        return value
    if not values.ndim:
        return scalar(values.item(), dtype)
    return emit(Constant(values), (), values.shape, dtype)


def _weakly(make: Callable[[DType], Value], values: Values) -> Value:
    if values.dtype == LONG:
        return make(INT if fits(values, INT) else LONG)
    if values.dtype == np.complex128:
        return make(complex_type(weak_float()))
    if values.dtype != DOUBLE:
        return make(traced_type(values.dtype))
    return as_weak(make(weak_float()))


def as_weak(new: Value) -> Value:
    """Marks a float that was just made in `weak_float()`."""
    new.weak = new.dtype == DOUBLE
    return new


def load(array: Array) -> Value:
    context = CONTEXT.get()
    return context.operand(array) if context else constant(array.peek(), value_type(array.dtype))


def as_value(x: Operand) -> Value:
    if isinstance(x, Value):
        return x
    if isinstance(x, Array):
        return load(x)
    if type(x) is Varying:
        return _weakly(partial(scalar, x), np.asarray(x.value))
    if isinstance(x, Symbolic):
        value: Value = x.evaluated(_own_length, Value.methods.namespace)
        return value
    return constant(as_numbers(x, "An operand", complex_too=True).copy())


def lengths_of(steps: int) -> Value | None:
    """(samples,), if the size is that of sequences of unequal length."""
    if not isinstance(steps, Steps) or steps.lengths is None:
        return None
    if isinstance(source := steps.lengths, Combined):
        lengths = getattr(Value.methods.namespace, source.function)(*map(lengths_of, source.parts))
    else:
        lengths = source.value if isinstance(source, Computed) else load(source)
    with unchecked_indices():
        return lengths if np.array_equal(steps.table, range(len(steps.table))) else constant(steps.table)[lengths]


def _own_length(steps: Steps) -> Value:
    if (lengths := lengths_of(steps)) is None:
        count: Value = Value.methods.namespace.ones((steps,), INT).sum(dtype=INT)
        return count  # which stays free in an exported graph
    value = emit(OwnLength(lengths), (), (), INT)
    value.awaits_batch = True
    return value


def number_of(value: Value) -> float | None:
    """If the value is the same known number everywhere."""
    while len(value.node.inputs) == 1 and getattr(value.node.op, "IS_VIEW", False):
        (value,) = value.node.inputs
    return value.node.op.number if isinstance(value.node.op, Scalar) else None


def is_weak(x: object) -> bool:
    """Whether it is a Python number, which takes the type of what it meets."""
    return x.__class__ in (bool, int, float, complex, Samples)
