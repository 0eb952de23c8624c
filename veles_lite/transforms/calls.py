"""One call of a compiled function: its arguments go in, its steps run, and its results come out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.array import Array
from veles_lite.devices.cpu.calls import NativeCalls, Shortcut
from veles_lite.kernels.direct import DirectRun, can_run_directly, state_of
from veles_lite.transforms.arguments import Input, Output
from veles_lite.transforms.cache import INSPECTOR, Compiled
from veles_lite.transforms.results import Result
from veles_lite.transforms.shortcuts import forms_of, guard_for
from veles_lite.trees import builder_of, leaves_of, map_leaves

if TYPE_CHECKING:
    from veles_lite.compiler.executable import Executable

# Writing so much takes longer than waking a thread does.
_BYTES_OF_A_LONG_CALL = 2**21
# Copying so much takes longer than waiting for a call does.
LARGE_RESULT_BYTES = 2**17


class Caller:
    """Calls one program. `results` is the function's tree, with an `Output` for each array."""

    def __init__(self, inputs: list[Input], results: Any, *, gives_numpy: bool) -> None:
        leaves = leaves_of(results)
        self.inputs, self.outputs = inputs, [leaf for leaf in leaves if isinstance(leaf, Output)]
        others = [leaf for leaf in leaves if not isinstance(leaf, Output)]
        places = {id(leaf): place for place, leaf in enumerate([*self.outputs, *others])}
        build = builder_of(map_leaves(lambda leaf: places[id(leaf)], results))
        self._build: Callable[[Sequence[Any]], Any] = (lambda own: build([*own, *others])) if others else build
        self._gives_numpy = gives_numpy
        self._direct: DirectRun | None = None
        self._shortcut: Shortcut | None = None

    @property
    def arrays(self) -> list[Array]:
        return [*(feed.array for feed in self.inputs), *(output.array for output in self.outputs)]

    def prepare(self, program: Compiled[Caller]) -> None:
        """Call it once the program is bound."""
        executable = program.executable
        self._steps, self._device = executable.steps(0), executable.options.device
        written = (array for step in executable.programs([0]) for array in step.outputs)
        self._is_long = sum(array.device_bytes for array in written) >= _BYTES_OF_A_LONG_CALL
        self._direct = self._direct_run(executable)
        self._written_inputs = [
            (place, feed)
            for place, feed in enumerate(self.inputs)
            if self._direct is None or feed.needs_its_array or feed.array in program.checked_on_the_host
        ]
        self._begins = bool(self._written_inputs or program.entry_hooks or program.hooks)
        program.size += 2 * sum(array.device_bytes for array in self.arrays)  # each has a copy on the host, or a spare

    def run(self, program: Compiled[Caller], leaves: list[Any]) -> Any:
        if self._begins:
            for place, feed in self._written_inputs:
                feed.write(leaves[place])
            program.enter()
            for region in program.hooks:
                program.before(region)
        results: Sequence[Any]
        if self._direct is None:
            results = self._run_steps()
        else:
            for place, feed in self._written_inputs:
                leaves[place] = feed.array.peek()
            for leaf in leaves:
                if isinstance(leaf, Array):  # it may have to come from another device
                    leaves = [own.peek() if isinstance(own, Array) else own for own in leaves]
                    break
            results = self._direct.run(leaves)
            if len(self._steps) > 1:
                self._direct.publish()
                for step in self._steps[1:]:
                    step.run()
            if not self._gives_numpy:
                results = [Result.holding(values) for values in results]
        return self._build(results)

    def open_shortcut(self, arguments: Sequence[Any]) -> NativeCalls | None:
        """Let shortcuts.c serve later calls with positional arguments like these, if no Python has to run for them."""
        needs_python = self._begins or self._gives_numpy or len(self._steps) > 1
        if self._direct is None or needs_python or (forms := forms_of(arguments)) is None:
            return None
        lasting_plan = self._direct.plan if self._direct.plan.is_self_contained else None
        self._shortcut = Shortcut(forms, (), self._direct, lasting_plan, Result, self._build, np.zeros(1, bool))
        return self._direct.native

    def shortcut(self, program: Compiled[Caller]) -> Shortcut | None:
        """With the guards as they are now."""
        checks = program.guards.checks() if self._shortcut else ()
        return self._shortcut and self._shortcut._replace(guards=tuple(map(guard_for, checks)))

    def was_used_natively(self) -> bool:
        """Since this was last asked."""
        if self._shortcut is None or not self._shortcut.was_used[0]:
            return False
        self._shortcut.was_used[0] = False
        return True

    def publish(self) -> None:
        """Before a later position continues the last call."""
        if self._direct is not None:
            self._direct.publish()

    def _run_steps(self) -> list[Any]:
        for output in self.outputs:
            output.reclaim()
        for step in self._steps:
            step.run()
        if self._is_long:
            self._device.flush()  # so that it works while the caller prepares the next call
        return [*map(Output.values if self._gives_numpy else Output.result, self.outputs)]

    def _direct_run(self, executable: Executable) -> DirectRun | None:
        """The host may have work after the launches, such as a check of indices, unless that gives a result."""
        from veles_lite.compiler.executable import HostStep  # a warm start may compile nothing

        first, rest = self._steps[:1], self._steps[1:]
        if not can_run_directly(first) or any(output.is_ragged for output in self.outputs):
            return None
        (program,), on_host = first, [step for step in rest if isinstance(step, HostStep)]
        arguments, results = [feed.array for feed in self.inputs], [output.array for output in self.outputs]
        seen_by_the_host = {array for step in on_host for array in step.arrays}
        if on_host != rest or not seen_by_the_host.isdisjoint(results):
            return None
        has_large_results = any(array.device_bytes >= LARGE_RESULT_BYTES for array in results)
        if self._is_long and not (has_large_results or on_host or self._gives_numpy) and state_of(program, results):
            return None  # nobody need wait for a long step of training
        later = (value for group in executable.groups if group.scope.position for value in group.inputs)
        kept = map(executable.placement.array, later) if INSPECTOR.get() is None else self.arrays
        return DirectRun(program, arguments, results, {*kept, *seen_by_the_host})
