"""Calling a layer outside any workflow: it fires as a unit, so its `input` and `output` hold the call's values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.devices.device import Device
from veles_lite.flow.unit import engine_name, wiring
from veles_lite.kernels.direct import DirectRun, can_run_directly
from veles_lite.transforms.guards import Guards
from veles_lite.units.batches.calls import Calls, read_batch
from veles_lite.units.layers.applying import serves_a_workflow, watch_the_owners
from veles_lite.units.layers.holdings import output_of
from veles_lite.units.layers.work import layer_work

if TYPE_CHECKING:
    from veles_lite.units.layers.layer import Layer


class FiringCalls(Calls):
    """A call that is like the last two skips the checks and the set-up, as long as nothing has changed."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self._layer = layer
        self._form: object = None
        self._repetition: _Repetition | None = None

    def repeats(self, x: Any, device: Device | str | None, training: bool | None) -> _Repetition | None:
        if (repetition := self._repetition) is None or type(x) is not np.ndarray:
            return None
        if (x.shape, x.dtype, device, training) == self._form and repetition.holds():
            return repetition
        return None

    def forward(self, x: Any, device: Device | str | None, training: bool | None) -> Any:
        layer, form = self._layer, (x.shape, x.dtype, device, training) if type(x) is np.ndarray else None
        recurs = form is not None and form == self._form and self._repetition is None
        self._form = self._repetition = None
        self.fire(device, not serves_a_workflow(layer) if training is None else training, input=x)
        if recurs and wiring(layer).program is not None and not output_of(layer).parts:
            self._repetition = _Repetition(layer)
        self._form = form
        return read_batch(output_of(layer))


class _Repetition:
    """Fires a layer again as it has just fired, on other values."""

    def __init__(self, layer: Layer) -> None:
        work, firing = layer_work(layer), wiring(layer).program
        self._layer, self._input, self._output = layer, work.input, output_of(layer)
        self._compiled, self._guards = firing.plan.current, Guards()
        for name in ("device", "run", engine_name(layer, "input"), engine_name(layer, "output")):
            self._guards.watch(layer, name)
        self._guards.watch(wiring(layer), "program")
        self._guards.watch(firing.plan, "current")
        self._guards.watch(work.live.training, "value")
        watch_the_owners(layer, self._guards)
        self._direct, self._reshapings = None, Array.reshapings[0]
        executable = self._compiled.executable
        steps, on_host = executable.steps(firing.position), any(group.scope.on_host for group in executable.groups)
        if work.is_fusible() and not on_host and 0 not in self._compiled.hooks and can_run_directly(steps):
            self._direct = DirectRun(steps[0], [self._input], [self._output], published=True)

    def holds(self) -> bool:
        return self._guards.hold() and self._compiled.guards.hold()

    def run(self, x: Values) -> Values:
        if self._direct is not None and self._reshapings == Array.reshapings[0]:
            return self._direct.run((x,))[0]
        self._input.write(x)
        self._layer.run()
        self._reshapings = Array.reshapings[0]
        return self._output.copy_out()
