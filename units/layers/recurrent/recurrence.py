"""What all recurrent layers share: the way through time, forward and back. Each supplies only its cell."""

import math
from collections.abc import Iterator
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike

from veles_lite import settings
from veles_lite.array import Array, Shape, Values
from veles_lite.devices.device import Device, Target
from veles_lite.errors import BadFormatError, blame
from veles_lite.flow.readers import Readers
from veles_lite.kernels.launch import Launch, round_up
from veles_lite.units import products
from veles_lite.units.batches.tensor import Tensor, input_text, lengths_of
from veles_lite.units.layers.ends import steps_inside
from veles_lite.units.layers.learning import Learning, uniform
from veles_lite.units.layers.recurrent.band import plan_bands
from veles_lite.units.products.delta import delta_launches
from veles_lite.units.products.operands import Images, Matrix, Result

Gates = list[Values]


class Recurrence(Learning):
    """`weights` are (features, gates × outputs), and `recurrent_weights` (outputs, gates × outputs).

    `steps` is "all" for an output (batch, time, outputs), or "last" for (batch, outputs). With `reverse` it reads each
    sequence from its end. With `carry` each batch goes on from the `memory` that the last one left.
    """

    STATE = ("weights", "recurrent_weights", "bias", "recurrent_bias")
    FILE: ClassVar[str]
    GATES: ClassVar[int]
    KEPT: ClassVar[int]
    MEMORIES: ClassVar[int] = 1
    TWO_BIASES: ClassVar[bool] = False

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
            self.outputs, self.steps = (
                settings.whole("outputs", outputs),
                settings.choice("steps", steps, ("all", "last")),
            )
        self.reverse, self.carry = bool(reverse), bool(carry)
        self.weights, self.recurrent_weights, self.bias = Tensor(owner=self), Tensor(owner=self), Tensor(owner=self)
        self.recurrent_bias = Tensor(owner=self) if self.TWO_BIASES else None
        self.memory = Array()
        """(memories, batch, outputs), after the last step: the output, and for an LSTM the cell."""
        self._carry, self._previous, self._kept = Array.zeros([1], np.int32), Array(), Array()
        self._keeping = True

    def advance(self, from_input: Gates, from_output: Gates, memory: Gates) -> tuple[Gates, Gates]:
        """One step: the new memory, and what `retreat` needs."""
        raise NotImplementedError

    def retreat(self, kept: Gates, previous: Values, gradient: Gates) -> tuple[Gates, Gates, Gates]:
        """From the new memory's gradient: the old one's (apart from the recurrent weights), and both sums'."""
        raise NotImplementedError

    def output_shape(self, shape: Shape) -> Shape:
        if len(shape) != 3:
            hint = " For tokens, put an Embedding before it." if len(shape) == 2 else ""
            raise BadFormatError(f"it needs (batch, time, features), not a {input_text(self.input)}.{hint}")
        start, columns = uniform(1 / math.sqrt(self.outputs)), self.GATES * self.outputs
        for name, rows in zip(self.STATE, ([shape[2]], [self.outputs], [], []), strict=True):
            self._set_up(name, (*rows, columns), start)
        carried = self.memory.read() if self.carry and self.memory.allocated else None
        if carried is not None and carried.shape[1] != shape[0]:
            raise BadFormatError(f"it can't carry the memory of {carried.shape[1]} sequences on to {shape[0]}.")
        self.memory.allocate([self.MEMORIES, shape[0], self.outputs], self.dtype)
        if carried is not None:
            self.memory.write(carried)
        return (*shape[: 2 if self.steps == "all" else 1], self.outputs)

    def output_lengths(self, lengths: Values) -> Values | None:
        return lengths if self.steps == "all" else None

    def run(self) -> None:
        if self._carry.read()[0] != self.carry:
            self._carry.write([self.carry])
        super().run()

    def __call__(
        self,
        x: ArrayLike,
        device: Device | str | None = None,
        *,
        training: bool | None = None,
        carry: bool | None = None,
    ) -> Values:
        """As for any layer. With `carry=True` it goes on from where the last call ended."""
        with self._calls.lock:
            layer, setting = self._alone(), self.carry
            layer.carry = setting if carry is None else bool(carry)
            try:
                return super().__call__(x, device, training=training)
            finally:
                layer.carry = setting

    def numpy_forward(self, x: Values) -> Values:
        projected, weights = (
            x @ self._values(self.weights) + self._values(self.bias),
            self._values(self.recurrent_weights),
        )
        bias = 0 if self.recurrent_bias is None else self._values(self.recurrent_bias)
        memory = self._values(self.memory) if self.carry else np.zeros(self.memory.shape, self.dtype)
        outputs, self._history = np.zeros((*x.shape[:2], self.outputs), self.dtype), []
        for time, inside in self._times():
            sums = projected[:, time], memory[0] @ weights + bias
            from_input, from_output = (np.split(values, self.GATES, axis=1) for values in sums)
            advanced, kept = self.advance(from_input, from_output, list(memory))
            self._history.append((memory[0], kept))
            memory = np.where(inside, advanced, memory)
            outputs[:, time] = memory[0]
        self.memory.write(memory)
        return outputs if self.steps == "all" else memory[0]

    def numpy_backward(self, dy: Values) -> Values:
        x, weights = self._values(self.input), self._values(self.recurrent_weights)
        gradient, previous = np.zeros(self.memory.shape, self.dtype), np.zeros((*x.shape[:2], self.outputs), self.dtype)
        deltas = np.zeros((2, *x.shape[:2], weights.shape[1]), self.dtype)
        if self.steps == "last":
            gradient[0] = dy
        for (time, inside), (previous[:, time], kept) in zip(self._times()[::-1], self._history[::-1], strict=True):
            if self.steps == "all":
                gradient[0] += dy[:, time]
            direct, *of_sums = self.retreat(kept, previous[:, time], list(gradient))
            deltas[:, :, time] = np.where(inside, [np.concatenate(gates, axis=1) for gates in of_sums], 0)
            gradient = np.where(inside, direct, gradient)
            gradient[0] += deltas[1, :, time] @ weights.T
        live = slice(self.live.read()[0])
        for (matrix, bias), source, delta in zip(self._pairs, (x, previous), deltas, strict=True):
            matrix.gradient.write(np.tensordot(source[live], delta[live], ((0, 1), (0, 1))))
            if bias is not None:
                bias.gradient.write(delta[live].sum(axis=(0, 1), dtype=float))
        dx: Values = deltas[0] @ self._values(self.weights).T
        return dx

    def forward_launches(self, target: Target) -> Iterator[Launch]:
        (batch, steps, features), columns = self.input.shape, self.GATES * self.outputs
        projected = Array.temporary([batch, steps, columns])
        projection = Result(Images(projected), self.live, self.bias)
        yield from products.matmul(
            target, Matrix.of(self.input, features), Matrix.of(self.weights, columns), projection
        )
        if self._keeping:
            self._previous.allocate([batch, steps, self.outputs])
            self._kept.allocate([batch, steps, self.KEPT, round_up(self.outputs, target.width)])
        bands = plan_bands(target, batch, Matrix.of(self.recurrent_weights, columns), self._memory_floats(target))
        yield bands.pack
        yield Launch(
            "recurrent/forward.cl",
            grid=bands.grid,
            reads=[projected, bands.packed, self.recurrent_bias, lengths_of(self.input), self._carry],
            updates=[self.memory],
            writes=[self.output, *([self._previous, self._kept] if self._keeping else [None, None])],
            scratch=bands.scratch,
            constants=bands.constants | self._constants() | {"KEEPING": self._keeping},
            includes=["vectors.cl", self.FILE],
        )

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        (batch, steps, _), columns = self.input.shape, self.GATES * self.outputs
        deltas = Array.temporary([batch, steps, columns])
        recurrent_deltas = Array.temporary(deltas.shape) if self.TWO_BIASES else None
        room = self._memory_floats(target) + columns + target.width
        bands = plan_bands(target, batch, Matrix.of(self.recurrent_weights, columns).T, room)
        yield bands.pack
        yield Launch(
            "recurrent/backward.cl",
            grid=bands.grid,
            reads=[self.output.gradient, bands.packed, self._previous, self._kept, lengths_of(self.input)],
            writes=[deltas, recurrent_deltas],
            scratch=bands.scratch,
            constants=bands.constants | self._constants(),
            includes=["vectors.cl", self.FILE],
        )
        sides = zip(self._pairs, (self.input, self._previous), (deltas, recurrent_deltas or deltas), strict=True)
        for (matrix, bias), source, delta in () if self.frozen else sides:
            left, right = Matrix.of(source, source.shape[2]).T, Matrix.of(delta, columns)
            yield from products.matmul(target, left, right, Result(Images(matrix.gradient), self.live), steps)
            yield from delta_launches(target, Result(Images(delta), self.live), delta, bias and bias.gradient)[1]
        if self.input_gradient is not None:
            result = Result(Images(self.input_gradient), self.live)
            yield from products.matmul(target, Matrix.of(deltas, columns), Matrix.of(self.weights, columns).T, result)

    @property
    def _pairs(self) -> list[tuple[Tensor, Tensor | None]]:
        return [(self.weights, self.bias), (self.recurrent_weights, self.recurrent_bias)]

    def _times(self) -> list[tuple[int, Values]]:
        """Each time in reading order, with a column that says which sequences reach it."""
        lengths, (batch, steps, _) = lengths_of(self.input), self.input.shape
        inside = np.ones((batch, steps), bool) if lengths is None else steps_inside(lengths, steps)
        return [(time, inside[:, time, None]) for time in range(steps)][:: -1 if self.reverse else 1]

    def _memory_floats(self, target: Target) -> int:
        return self.MEMORIES * round_up(self.outputs, target.width)

    def _constants(self) -> dict[str, object]:
        constants = {name: getattr(self, name) for name in ("GATES", "KEPT", "MEMORIES", "TWO_BIASES")}
        constants |= {"BATCH": self.input.shape[0], "STEPS": self.input.shape[1], "OUTPUTS": self.outputs}
        ragged = lengths_of(self.input) is not None
        return constants | {"ALL_STEPS": self.steps == "all", "REVERSE": self.reverse, "RAGGED": ragged}

    def _reset_optimizations(self) -> None:
        super()._reset_optimizations()
        self._keeping = True

    def _optimize(self, readers: Readers) -> None:
        super()._optimize(readers)
        self._keeping = self._differentiated
