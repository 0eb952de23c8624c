"""The layers in which branches meet. Concat, Merge and Residual put them at the end of theirs."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from veles_lite import settings
from veles_lite.array import Array, Shape, Values
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError, GraphError, blame
from veles_lite.kernels.launch import Launch, ceil_div, spread
from veles_lite.units.batches.tensor import gradient_of, input_text
from veles_lite.units.layers.fusion import Fusing
from veles_lite.units.layers.layer import Layer


class Join(Layer):
    """Takes `input`, `input2` and so on, up to `count`."""

    def __init__(self, count: int = 2, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self._input_names += [f"input{number + 1}" for number in range(1, settings.whole("count", count, 2))]
        self.demand(*self._input_names)

    def require_alike(self, compared: slice, advice: str) -> None:
        arrays = [self._array(name) for name in self._input_names]
        if len(set(arrays)) < len(arrays):
            raise GraphError("two of its inputs are the same array. Pass one of them through an Identity.")
        for other in arrays[1:]:
            if other.shape[compared] != self.input.shape[compared]:
                raise BadFormatError(f"its {input_text(self.input)} doesn't fit its {input_text(other)}. {advice}")

    def wanted_gradients(self) -> dict[int, Array]:
        gradients = [self.input_gradient, *map(gradient_of, self._input_arrays[1:])]
        return {number: gradient for number, gradient in enumerate(gradients) if gradient is not None}

    def write_gradients(self, shares: Sequence[Values]) -> None:
        for number, gradient in self.wanted_gradients().items():
            gradient.write(shares[number])


class ConcatJoin(Join):
    """Its inputs side by side, along the last axis."""

    MAPPING = ("concat_join",)
    NAME = "concat"

    def output_shape(self, shape: Shape) -> Shape:
        self.require_alike(slice(-1), "Only the last axis may differ.")
        if len(shape) < 2:
            raise BadFormatError(f"it needs (batch, features), not a {input_text(self.input)}.")
        *self._starts, total = itertools.accumulate((array.shape[-1] for array in self._input_arrays), initial=0)
        return (*shape[:-1], total)

    def numpy_forward(self, x: Values) -> Values:
        return np.concatenate([self._values(array) for array in self._input_arrays], axis=-1)

    def numpy_backward(self, dy: Values) -> None:
        self.write_gradients(np.split(dy, self._starts[1:], axis=-1))

    def forward_launches(self, target: Target) -> Iterator[Launch]:
        yield self._launch(target, dict(enumerate(self._input_arrays)), backward=False)

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        if gradients := self.wanted_gradients():
            yield self._launch(target, gradients, backward=True)

    def _launch(self, target: Target, parts: dict[int, Array], *, backward: bool) -> Launch:
        columns = self.output.shape[-1]
        rows = self.output.size // columns
        table = " ".join(f"X({n}, {self._starts[n]}, {part.shape[-1]})" for n, part in parts.items())
        return Launch(
            "joins/concat.cl",
            grid=spread(target, rows * ceil_div(columns, target.width)),
            reads=[self.output.gradient] if backward else [*parts.values()],
            writes=[*parts.values()] if backward else [self.output],
            constants={"PARTS(X)": table, "ROWS": rows, "COLUMNS": columns, "BACKWARD": backward},
        )


class MergeJoin(Join, Fusing):
    """The sum or the product of its inputs."""

    MAPPING = ("merge_join",)
    NAME = "merge"
    VALUE_BY_VALUE = True

    def __init__(
        self,
        count: int = 2,
        mode: Literal["sum", "product"] = "sum",
        *,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(count, name=name, force_numpy=force_numpy)
        with blame(self):
            self.mode = settings.choice("mode", mode, ("sum", "product"))

    def output_shape(self, shape: Shape) -> Shape:
        self.require_alike(slice(None), "Branches must end in the same shape; a Residual takes a shortcut= for that.")
        return shape

    def numpy_forward(self, x: Values) -> Values:
        merged: Values = functools.reduce(
            np.add if self.mode == "sum" else np.multiply, map(self._values, self._input_arrays)
        )
        return merged

    def numpy_backward(self, dy: Values) -> None:
        factors = self._input_arrays if self.mode == "product" else []
        others = ([self._values(array) for array in factors if array is not own] for own in self._input_arrays)
        self.write_gradients([functools.reduce(np.multiply, values, dy) for values in others])

    def forward_launches(self, target: Target) -> Iterator[Launch]:
        writes = [self._last.output, self._unactivated]
        yield self._launch(target, self._input_arrays, writes, BACKWARD=False, STORE_UNACTIVATED=writes[1] is not None)

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        if gradients := self.wanted_gradients():
            factors = [array if self.mode == "product" else None for array in self._input_arrays]
            output = self._last.output
            reads = [*factors, self._unactivated, output if self._fusion.activation else None, output.gradient]
            wanted = {"WANTED(X)": " ".join(f"X({number})" for number in gradients)}
            yield self._launch(target, reads, [*gradients.values()], BACKWARD=True, **wanted)

    def _launch(
        self, target: Target, reads: Sequence[Array | None], writes: Sequence[Array | None], **constants: object
    ) -> Launch:
        constants["INPUTS(X)"] = " ".join(f"X({number})" for number in range(len(self._input_arrays)))
        return Launch(
            "joins/merge.cl",
            grid=spread(target, ceil_div(self.output.size, target.width)),
            reads=reads,
            writes=writes,
            constants={"COUNT": self.output.size, "PRODUCT": self.mode == "product"}
            | constants
            | self._activation.constants,
            includes=self._activation.includes,
        )
