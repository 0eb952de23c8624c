"""Layers that carry a memory through time, with PyTorch's formulas and order of gates."""

import math
from typing import Any, ClassVar, Literal

import numpy as np

from veles_lite import ops, settings
from veles_lite.array import Array
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, blame
from veles_lite.ops import Value
from veles_lite.ops.cells import Cell, GRUCell, LSTMCell, PlainCell
from veles_lite.ops.recurrence import Recur, recur
from veles_lite.ops.views import named
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.positions import require_sequences
from veles_lite.units.layers.stateful import uniform
from veles_lite.units.layers.tracer import current_tracer


class Recurrence(Layer):
    """`weights` are (features, gates × outputs), and `recurrent_weights` (outputs, gates × outputs).

    `steps` is "all" for an output (batch, time, outputs), or "last" for (batch, outputs). With `reverse` it reads each
    sequence from its end. With `carry` each batch goes on from the `memory` that the last one left.
    """

    STATE = TRAINED = ("weights", "recurrent_weights", "bias", "recurrent_bias")
    CELL: ClassVar[type[Cell]]

    weights: Tensor
    recurrent_weights: Tensor
    bias: Tensor
    recurrent_bias: Tensor | None

    def __init__(
        self,
        outputs: int,
        steps: Literal["all", "last"] = "all",
        *,
        reverse: bool = False,
        carry: bool = False,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.outputs = settings.integer("outputs", outputs)
            self.steps = settings.choice("steps", steps, ("all", "last"))
        self.reverse, self.carry = bool(reverse), bool(carry)
        self.recurrent_bias = self.recurrent_bias if self.CELL.TWO_BIASES else None
        self.memory = Array()
        """(memories, batch, outputs), after the last step: the output, and for an LSTM the cell."""

    def forward(self, x: Value) -> Value:
        require_sequences(x)
        init, columns = uniform(1 / math.sqrt(self.outputs)), self.CELL.GATES * self.outputs
        shapes = [(x.shape[2], columns), (self.outputs, columns), (columns,), (columns,)]
        names = Recurrence.STATE[: 3 + self.CELL.TWO_BIASES]
        state = [self.parameter(name, shape, init=init) for name, shape in zip(names, shapes, strict=False)]
        weights, recurrent_weights, bias, recurrent_bias = [*state, ops.zeros(columns)][:4]
        op, (array, memory) = Recur(self.CELL, self.steps == "all", self.reverse), self._first_memory(int(x.shape[0]))
        y, last = recur(op, x @ weights + bias, recurrent_weights, recurrent_bias, memory)
        if array is not None:
            current_tracer().trace.store(array, last)
        return named(y, "recurrent", x, *state, op=op)

    def __call__(
        self, x: Any, device: Device | str | None = None, *, training: bool | None = None, carry: bool | None = None
    ) -> Any:
        """As for any layer. With `carry=True` it goes on from where the last call ended."""
        with self._calls.lock:
            setting = self.carry
            # In a workflow, its own setting must stay as it is.
            wanted = setting if carry is None else bool(carry)
            self.carry = setting if self._is_wired() else wanted
            try:
                return self._called(x, device, training, wanted)
            finally:
                self.carry = setting

    def _first_memory(self, batch: int) -> tuple[Array | None, Value]:
        """The array that keeps the memory between firings, if any, and what this one starts from."""
        tracer, shape = current_tracer(), (self.CELL.MEMORIES, batch, self.outputs)
        carry = self.carry if tracer.carry is None else tracer.carry
        if not carry and (tracer.weights or len(tracer.callers) > 1):
            return None, ops.zeros(shape)
        array = tracer.variable(self.memory)
        carried = array.read() if carry and array.allocated else None
        if carried is not None and carried.shape[1] != batch:
            raise BadFormatError(f"it can't carry the memory of {carried.shape[1]} sequences on to {batch}.")
        array.allocate(shape, tracer.dtype)
        if carried is not None:
            array.write(carried)
        if tracer.unit is not self:
            return array, tracer.trace.load(array) if carry else ops.zeros(shape)
        flag = Array(np.array([carry], np.int32))
        tracer.trace.before_region(lambda: None if flag.read()[0] == self.carry else flag.write([self.carry]))
        return array, ops.where(ops.asarray(flag)[0], array, 0)


class Recurrent(Recurrence):
    """A plain RNN: tanh(x @ weights + previous @ recurrent_weights + bias).

    Args:
        outputs: The size of its memory, and of each step's output.
        steps: "all" gives (batch, time, outputs), and "last" gives (batch, outputs).
        reverse: Whether it reads each sequence from its end.
        carry: Whether a batch starts from the `memory` that the last one left.

    Examples:
        >>> Recurrent(8)(np.ones((2, 5, 3))).shape
        (2, 5, 8)
    """

    MAPPING = ("recurrent",)
    CELL = PlainCell


class LSTM(Recurrence):
    """Long short-term memory. The gates are input, forget, candidate and output.

    Its arguments are those of `Recurrent`.

    Examples:
        >>> LSTM(8, steps="last")(np.ones((2, 5, 3))).shape
        (2, 8)
    """

    MAPPING = ("lstm",)
    CELL = LSTMCell


class GRU(Recurrence):
    """The gated recurrent unit. The gates are reset, update and candidate.

    The reset acts after the recurrent weights, so those have a `recurrent_bias` of their own. Its arguments are those
    of `Recurrent`.

    Examples:
        >>> GRU(8, reverse=True)(np.ones((2, 5, 3))).shape
        (2, 5, 8)
    """

    MAPPING = ("gru",)
    CELL = GRUCell
