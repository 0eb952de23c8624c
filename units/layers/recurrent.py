"""Layers that carry a memory through time, with PyTorch's formulas and order of gates."""

import math
from typing import Any, ClassVar, Literal

from veles_lite import ops, settings
from veles_lite.array import Array
from veles_lite.errors import BadFormatError, blame
from veles_lite.ops import Value
from veles_lite.ops.cells import Cell, GRUCell, LSTMCell, PlainCell
from veles_lite.ops.dtypes import common_type
from veles_lite.ops.graph import FLOAT, DType
from veles_lite.ops.recurrence import Recur, recur
from veles_lite.ops.views import named, with_shape
from veles_lite.transforms.tracing import current_trace, untraced
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.holdings import outermost, uniform
from veles_lite.units.layers.layer import Layer, call_layer, is_wired
from veles_lite.units.layers.positions import require_sequences
from veles_lite.units.layers.tracer import current_tracer
from veles_lite.units.layers.work import layer_work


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
        self.memory = Tensor(owner=self)
        """(memories, batch, outputs), after the last step: the output, and for an LSTM the cell."""

    def forward(self, x: Value) -> Value:
        require_sequences(x)
        init, columns = uniform(1 / math.sqrt(self.outputs)), self.CELL.GATES * self.outputs
        shapes = [(x.shape[2], columns), (self.outputs, columns), (columns,), (columns,)]
        names = Recurrence.STATE[: 3 + self.CELL.TWO_BIASES]
        state = [self.parameter(name, shape, init=init) for name, shape in zip(names, shapes, strict=False)]
        weights, recurrent_weights, bias, recurrent_bias = [*state, ops.zeros(columns)][:4]
        op, batch, trace = Recur(self.CELL, self.steps == "all", self.reverse), int(x.shape[0]), current_tracer().trace
        array, memory = self._first_memory(batch, common_type(FLOAT, x.dtype, weights.dtype))
        is_whole = memory.shape[1] == batch
        first = memory if is_whole else memory[:, :batch]
        y, last = recur(op, x @ weights + bias, recurrent_weights, recurrent_bias, first)
        if array is not None:
            last = with_shape(ops.stop_gradient(last), (self.CELL.MEMORIES, batch, self.outputs))
            trace.store(array, last if is_whole else ops.concatenate([last, memory[:, batch:]], axis=1))
        return named(y, "recurrent", x, *state, op=op)

    def __call__(
        self, *arguments: Any, training: bool | None = None, carry: bool | None = None, **keywords: Any
    ) -> Any:
        """As for any layer. With `carry=True` it goes on from where the last call ended."""
        if current_trace() is not None:
            return call_layer(self, arguments, keywords, training, carry)
        with layer_work(self).calls[0].lock:
            if carry is None or is_wired(self):
                return call_layer(self, arguments, keywords, training, carry)
            # It fires as a unit, which goes by the setting.
            setting, self.carry = self.carry, bool(carry)
            try:
                return call_layer(self, arguments, keywords, training, carry)
            finally:
                self.carry = setting

    def _first_memory(self, batch: int, dtype: DType) -> tuple[Array | None, Value]:
        """The array that keeps the memory between firings, if any, and what this one starts from.

        In a workflow that may have more rows than a short last batch, which leaves the others as they are.
        """
        tracer, shape = current_tracer(), (self.CELL.MEMORIES, batch, self.outputs)
        carry, trace = self.carry if tracer.carry is None else tracer.carry, tracer.trace
        if not carry and (trace.frozen or trace.is_nested or len(tracer.callers) > 1):
            return None, ops.zeros(shape)
        array = tracer.variable(self.memory)
        with untraced():
            if not array.allocated:
                array.allocate(shape, dtype)
            elif array.dtype != dtype:
                values = array.peek()
                array.allocate(values.shape, dtype)
                array.write(values)
            in_a_workflow = tracer.unit is not None and outermost(self).workflow is not None
        if not carry:
            trace.resize(array, shape)
            return array, ops.zeros(shape)
        if (rows := array.shape[1]) < batch or (rows > batch and not in_a_workflow):
            raise BadFormatError(f"it can't carry the memory of {rows} sequences on to {batch}.")
        return array, trace.load(array)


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
