"""A layer's `forward` as hand-written backends, so that a subclass that overrides some can call on the rest."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from veles_lite.array import Array, Values
from veles_lite.compiler.executable import Executable, Options
from veles_lite.compiler.lowering import lower
from veles_lite.compiler.tracing import Trace
from veles_lite.devices.device import NumpyDevice, Target
from veles_lite.errors import BadFormatError, DeviceError
from veles_lite.kernels.launch import Launch
from veles_lite.ops.graph import Scope
from veles_lite.units.batches.tensor import Offsets, Tensor, steps_of
from veles_lite.units.layers.backward import backward_terms, seed_of

if TYPE_CHECKING:
    from veles_lite.units.layers.layer import Layer


class Inherited:
    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._compiled: dict[tuple[bool, bool], Executable] = {}
        self._x, self._y, self._dx = Tensor(), Tensor(), Array()
        self._has_fired = False
        self.training = True
        """The mode that its backends are being asked for."""

    def output_lengths(self, lengths: Values) -> Values | None:
        layer, before, after = self._layer, steps_of(self._layer.input), self._layer.output.steps
        if layer.defines_forward() and before is not None:
            table = {} if after is None else dict(zip(before.table.tolist(), after.table.tolist(), strict=True))
            return None if after is None else lengths * 0 + [table.get(length, 0) for length in lengths.tolist()]
        if layer.output.shape[:2] != layer.input.shape[:2]:
            raise BadFormatError(
                'it would take the padding of shorter sequences for data. Use steps="last" or a global pool.'
            )
        return lengths

    def numpy_forward(self, x: Values) -> Values:
        self._require_forward("numpy_forward(x)")
        executable = self._executable(on_host=True)
        self._x.write(x)
        self._run(executable, 0)
        self._has_fired = True
        return self._y.read()

    def numpy_backward(self, dy: Values) -> Values:
        self._require_forward("numpy_backward(dy)")
        if not self._has_fired:
            self.numpy_forward(self._layer.input.read())
            self._has_fired = False
        self._y.gradient.write(dy)
        self._run(self._executable(on_host=True), 1)
        return self._dx.read()

    def launches(self, target: Target, position: int) -> Iterator[Launch]:
        executable = self._executable(on_host=False)
        groups = [group for group in executable.groups if group.scope.position == position]
        made = {value for group in groups for value in group.results}
        saved = (executable.placement.array(value) for group in groups for value in group.inputs if value not in made)
        if position and not self._has_fired and any(array.is_temporary for array in saved):
            raise DeviceError(
                "its inherited backward_launches need what the inherited forward_launches keep. Define both."
            )
        self._has_fired |= not position
        for group in groups:
            yield from lower(group, executable.placement, target, fused=True)

    def _executable(self, *, on_host: bool) -> Executable:
        layer, training = self._layer, self.training
        if (on_host, training) not in self._compiled:
            x, y, inputs = layer.input, layer.output, layer.input_arrays()
            wanted = layer.gradient_arrays(
                on_standby=layer.backward_unit is not None and layer.backward_unit.on_standby
            )
            if on_host:  # it gets x and dy as values, which needn't be those of the layer's arrays
                x, y = self._x, self._y
                for array, like in [(x, layer.input), (y, layer.output), (y.gradient, y), (self._dx, x)]:
                    array.allocate(like.shape, layer.dtype)
                x.steps, wanted = steps_of(layer.input), {a: g for a, g in wanted.items() if a is not layer.input}
                wanted[x] = self._dx
            trace = Trace()
            with trace.at(Scope(layer, on_host=on_host)):
                tracer, parts = layer.traced(trace, training, [x, *inputs[1:]], by_forward=True)
                trace.store(y, parts[""])
                for array in (
                    array for array in tracer.published if isinstance(array, Offsets) and array.owner is layer
                ):
                    trace.store(array, tracer.published[array])
            with trace.at(Scope(layer, 1, 1, on_host)):
                for array, term in backward_terms(tracer, [seed_of(trace, parts[""], y.gradient)], wanted).items():
                    trace.store(wanted[array], term)
            options = Options(NumpyDevice() if on_host else layer.device, dtype=layer.dtype)
            self._compiled[on_host, training] = Executable(trace.finish(), options)
        return self._compiled[on_host, training]

    def _require_forward(self, method: str) -> None:
        if not self._layer.defines_forward():
            raise NotImplementedError(f"{self._layer} must define forward(x), or else {method}")

    @staticmethod
    def _run(executable: Executable, position: int) -> None:
        for step in executable.steps(position):
            step.run()
