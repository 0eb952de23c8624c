"""A layer as a unit of a workflow: its arrays, and tracing it on them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.array import Array
from veles_lite.compiler.options import Options
from veles_lite.data.parts import as_parts, from_parts, keys_text
from veles_lite.errors import BadFormatError, GraphError, shape_text
from veles_lite.flow.accelerated import watch_inputs
from veles_lite.flow.gates import Bool
from veles_lite.flow.refitting import Refit
from veles_lite.flow.stand_ins import is_plain
from veles_lite.flow.traced import Work
from veles_lite.flow.unit import Unit, wiring
from veles_lite.ops.creation import zeros
from veles_lite.ops.graph import Value
from veles_lite.ops.sizes import time_axes
from veles_lite.ops.views import broadcast_to
from veles_lite.transforms.tracing import Trace, untraced
from veles_lite.units.batches import tensor as batches
from veles_lite.units.batches.tensor import Live, Offsets, Targets, Tensor, gradient_of, parts_of, put_batch
from veles_lite.units.layers import holdings, opaque
from veles_lite.units.layers.applying import apply_as_a_unit
from veles_lite.units.layers.backward import Backward
from veles_lite.units.layers.holdings import Holdings, input_arrays, output_of, tensors, whole_state
from veles_lite.units.layers.tracer import Tracer

if TYPE_CHECKING:
    from veles_lite.units.layers.layer import Layer


class LayerWork(Work):
    live: Live
    dtype: np.dtype[Any]
    """What it computes in: float32, or float64 if its input or its precision is."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.holdings = layer, Holdings()
        self.backward: Backward | None = None
        self.calls: Any = None
        self.loaded_batches: list[Tensor] = []
        """A loader's, in case a user's unit doesn't pass on whether it is training."""
        self.added_losses: dict[str, Tensor] = {}
        self.own_input_gradient = Array()
        self.shaped_for: object = None
        """The input that `output_shape` was last told of."""
        self._read_arrays: list[Array] = []
        self._state: dict[str, Array] = {}
        self._counts_its_rows = False

    @property
    def unit(self) -> Layer:
        return self.layer

    @property
    def input(self) -> Array:
        return input_arrays(self.layer)[0]

    @property
    def input_gradient(self) -> Array | None:
        return gradient_of(self.input) or (self.own_input_gradient if self.own_input_gradient.allocated else None)

    def is_opaque(self) -> bool:
        return opaque.has_own_backends(self.layer)

    def prepare(self) -> None:
        layer, output = self.layer, output_of(self.layer)
        arrays = self._read_arrays = [batches.demanded_array(layer, name) for name in holdings.input_names(layer)]
        self.dtype, self.own_input_gradient = batches.float_type(arrays[0], layer), Array()
        if self.backward is not None and self.backward.on_standby and not self.backward.name:
            self.backward = None
        for array in [output, output.gradient, *self._offsets()]:
            array.elided = None
        loaded = (batch for batch in self.loaded_batches if batch.shape[0] == arrays[0].shape[0])
        given = batches.live_of(arrays[0], *loaded)
        self.live = output.live = given or Live(arrays[0].shape[0])
        self._counts_its_rows, self.shaped_for = given is None, None
        if self.is_opaque():
            opaque.shape_output(layer)
        else:
            self._allocate_by_tracing()
        inputs = [array for array in arrays if isinstance(array, Tensor)]
        output.added_losses = {loss: name for tensor in inputs for loss, name in tensor.added_losses.items()}
        output.added_losses |= {loss: name for name, loss in self.added_losses.items()}
        output.targets = next((tensor.targets for tensor in inputs if tensor.targets.versions), Targets())
        wanted = tensors(layer, trained=True) or any(map(gradient_of, self._read_arrays)) or output.gradient.kept
        if self.backward is not None and wanted and output.dtype.kind == "f":
            self.allocate_gradients()
        else:
            for tensor in self.results():
                tensor.gradient.release()
        self._state = whole_state(layer)

    def results(self) -> list[Tensor]:
        output = output_of(self.layer)
        return [output, *output.parts.values(), *self.added_losses.values()]

    def trace_firing(self, trace: Trace, training: bool) -> None:
        output = output_of(self.layer)
        with untraced():
            trace.on_entry(partial(setattr, self, "dtype", self.host_dtype()))
        tracer, parts = trace.notes[self.layer] = self._traced(trace, training)
        if parts.keys() != parts_of(output).keys():
            raise BadFormatError(
                f"its output is {keys_text(parts_of(output))} in training, but {keys_text(parts)} here."
            )
        if extra := tracer.losses.keys() - self.added_losses.keys():
            raise BadFormatError(
                f"it adds the loss {min(extra)!r} here, so it must do so from its first training batch on."
            )
        self._require_the_same_weights()
        self._put(trace, tracer, parts)

    def has_own_shapes(self) -> bool:
        return self.is_opaque()

    def follow_shapes(self) -> None:
        for name in holdings.input_names(self.layer):
            batches.demanded_array(self.layer, name)
        if self.is_opaque():
            opaque.shape_output(self.layer)

    def follow_replacement(self, replaced: dict[str, Array]) -> None:
        backward = self.backward
        if backward and not backward.on_standby and replaced.keys() & holdings.own_state(self.layer).keys():
            raise GraphError("an optimizer may hold its old weights. Use weights.write(), or initialize the workflow.")
        new = {old: getattr(self.layer, name) for name, old in replaced.items()}
        if all(map(is_plain, (*new, *new.values()))):
            self._read_arrays = [new.get(array, array) for array in self._read_arrays]
        elif self.is_opaque():
            Refit(self.layer, self.layer.prepare)
        else:
            self.layer.prepare()
        watch_inputs(self.layer)
        self.backward = backward

    def is_fusible(self) -> bool:
        """Kernels of its own may do anything with the arrays that they can see."""
        return super().is_fusible() and not self.is_opaque()

    def training_flag(self) -> Bool:
        return self.live.training

    def tuning(self) -> holdings.Tuning:
        return self.holdings.tuning

    def state_array(self, name: str) -> Array:
        return holdings.state_array(self.layer, name, trainable=name != "draws")

    def host_dtype(self) -> np.dtype[Any]:
        return batches.float_type(self.input, self.layer)

    def gradient_arrays(self, on_standby: bool = False) -> dict[Array, Array]:
        """Where the gradient of each array that it reads goes. On standby, those needn't be allocated yet."""
        found: dict[Array, Array] = {tensor: tensor.gradient for tensor in tensors(self.layer, trained=True)}
        state = {*whole_state(self.layer).values()}
        found |= {array: own for array in self._read_arrays if array not in state and (own := gradient_of(array))}
        first = self.input_gradient or (self.own_input_gradient if on_standby else None)
        if first is not None and "" in parts_of(self.input):
            found[self.input] = first
        return found

    def allocate_gradients(self, own_input: bool = False) -> None:
        output, *others = self.results()
        for tensor in (output, *(part for part in others if part.dtype.kind == "f"), *tensors(self.layer)):
            if tensor.allocated:
                tensor.gradient.allocate(tensor.shape, tensor.dtype)
        if own_input:
            self.own_input_gradient.allocate(self.input.shape, self.dtype)

    def touched_arrays(self) -> Iterable[Array]:
        return [*self._read_arrays, *output_of(self.layer).parts.values(), *self.added_losses.values()]

    def intermediate_arrays(self, holders: Callable[[Array], Collection[Unit]]) -> Iterable[Array]:
        """An output that no other unit takes is somebody's result."""
        output = output_of(self.layer)
        if len(holders(output)) > 1 and not output.parts:
            yield output
            if holders(output.gradient):
                yield output.gradient
        yield from filter(holders, self._offsets())

    def standby_followers(self) -> Sequence[Work]:
        if self.backward is None or self.backward.on_standby:
            Backward(self.layer).stand_by()
        return [self.backward] if self.backward and self.backward.on_standby else []

    def _traced(self, trace: Trace, training: bool) -> tuple[Tracer, dict[str, Value]]:
        tracer = Tracer(trace, training, self.layer, live=self.live)
        with trace.read_by(tracer):
            inputs = (parts_of(array).items() for array in input_arrays(self.layer))
            values = [from_parts({key: tracer.batch(part) for key, part in parts}) for parts in inputs]
            parts = as_parts(apply_as_a_unit(self.layer, *values))
        for y in parts.values():
            _require_a_batch(y, None if self.is_opaque() else tracer.rows)
        tracer.losses = {name: broadcast_to(loss, (tracer.rows,)) for name, loss in tracer.losses.items()}
        return tracer, parts

    def _allocate_by_tracing(self) -> None:
        trace, output = Trace(Options(self.layer.device, dtype=self.dtype)), output_of(self.layer)
        with trace.at(self.layer):
            tracer, parts = self._traced(trace, training=True)
        if any(y.dtype.kind == "c" for y in parts.values()):
            raise BadFormatError("layers pass on only real numbers. Stack its result's real and imaginary parts.")
        self._read_arrays = [*tracer.sources]
        for tensor, y in zip(output.arrange(parts, tracer.rows, self.dtype).values(), parts.values(), strict=True):
            tensor.allocate(y.padded_shape, self.dtype if y.dtype.kind == "f" else y.dtype)
            tensor.live = self.live
        self.added_losses = {name: self.added_losses.get(name) or Tensor(owner=self.layer) for name in tracer.losses}
        for loss in self.added_losses.values():
            loss.allocate([tracer.rows], self.dtype)
        with trace.at(self.layer):
            self._put(trace, tracer, parts)

    def _put(self, trace: Trace, tracer: Tracer, parts: dict[str, Value]) -> None:
        output, rows = output_of(self.layer), tracer.rows
        for key, y in parts.items():
            put_batch(trace, output.parts.get(key, output), y)
        if output.parts:
            trace.resize(output, (rows,))
        for array, value in tracer.published.items():
            if isinstance(array, Offsets) and array.owner is self.layer:
                array.put(trace, value)
        for name, loss in self.added_losses.items():
            put_batch(trace, loss, tracer.losses[name] if name in tracer.losses else zeros(rows))
        if self._counts_its_rows:
            trace.on_entry(partial(self.live.set, rows, True))

    def _require_the_same_weights(self) -> None:
        with untraced():
            now = whole_state(self.layer)
        learns = self.backward is not None and not self.backward.on_standby
        weights = {name: array for name, array in now.items() if isinstance(array, Tensor)}
        if learns and any(self._state.get(name) is not array for name, array in weights.items()):
            raise GraphError(
                "it has other weights than when it was initialized, which would never learn. Make sub-layers in "
                "__init__, or initialize the workflow again."
            )

    def _offsets(self) -> list[Offsets]:
        return [array for array in vars(self.layer).values() if isinstance(array, Offsets)]


def layer_work(layer: Unit) -> LayerWork:
    work: LayerWork = wiring(layer).work
    return work


def _require_a_batch(y: object, rows: int | None) -> None:
    if not isinstance(y, Value):
        raise BadFormatError(f"as a unit, its forward must return a traced value, or a dict of them, not {y!r}.")
    misplaced = any(axis != 1 for axis in time_axes(y.shape))
    if rows is not None and (y.padded_shape[:1] != (rows,) or misplaced):
        raise BadFormatError(
            f"its output is {shape_text(y.shape)}, but must have the {rows} samples of its input as its first axis, "
            "and the steps of sequences of unequal length as its second."
        )
