"""One call of a compiled function: its arguments go in, its steps run, and its results come out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from veles_lite.array import Array
from veles_lite.kernels.direct import LEAST_UNCOPIED_BYTES, DirectRun, InPlaceRun, can_run_directly
from veles_lite.transforms.arguments import Input, Output
from veles_lite.transforms.cache import Compiled
from veles_lite.transforms.results import Result
from veles_lite.transforms.trees import builder_of, leaves_of

if TYPE_CHECKING:
    from veles_lite.compiler.executable import Executable

# Writing so much takes longer than waking a thread does.
_BYTES_OF_A_LONG_CALL = 2**21


class Caller:
    """Calls one program. `results` is the function's tree, with an `Output` for each array."""

    def __init__(self, inputs: list[Input], results: Any, *, gives_numpy: bool) -> None:
        self.inputs, self.outputs = inputs, [leaf for leaf in leaves_of(results) if isinstance(leaf, Output)]
        self._build = builder_of(results, {id(output): place for place, output in enumerate(self.outputs)})
        self._gives_numpy = gives_numpy
        self._direct: DirectRun | None = None

    @property
    def arrays(self) -> list[Array]:
        return [*(feed.array for feed in self.inputs), *(output.array for output in self.outputs)]

    def prepare(self, program: Compiled[Caller]) -> None:
        """Call it once the program is bound."""
        executable = program.executable
        self._steps, self._device = executable.steps(0), executable.options.device
        written = (array for step in executable.programs([0]) for array in step.outputs)
        self._is_long = sum(array.device_bytes for array in written) >= _BYTES_OF_A_LONG_CALL
        # A hook may check the arguments' values, which it finds in their arrays.
        self._writes_arrays = bool(program.hooks) or any(feed.needs_its_array for feed in self.inputs)
        self._direct = self._direct_run(executable)
        program.size += 2 * sum(array.device_bytes for array in self.arrays)  # each has a copy on the host, or a spare

    def run(self, program: Compiled[Caller], leaves: Sequence[Any]) -> Any:
        direct = self._direct
        if direct is None:
            return self._build(self._run_steps(program, leaves))
        if self._writes_arrays:
            self._begin(program, leaves)
            leaves = [feed.array.peek() for feed in self.inputs]
        elif program.entry_hooks:
            program.enter()
        values = direct.run(leaves)
        return self._build(values if self._gives_numpy else [*map(Result.holding, values)])

    def publish(self) -> None:
        """Before a later position continues the last call."""
        if self._direct is not None:
            self._direct.publish()

    def _begin(self, program: Compiled[Caller], leaves: Sequence[Any]) -> None:
        for feed, leaf in zip(self.inputs, leaves, strict=True):
            feed.write(leaf)
        program.enter()
        for region in program.hooks:
            program.before(region)

    def _run_steps(self, program: Compiled[Caller], leaves: Sequence[Any]) -> list[Any]:
        for output in self.outputs:
            output.reclaim()
        self._begin(program, leaves)
        for step in self._steps:
            step.run()
        if self._is_long:
            self._device.flush()  # so that it works while the caller prepares the next call
        return [*map(Output.values if self._gives_numpy else Output.result, self.outputs)]

    def _direct_run(self, executable: Executable) -> DirectRun | None:
        if not can_run_directly(self._steps) or any(output.is_ragged for output in self.outputs):
            return None
        (program,) = self._steps
        arguments, results = [feed.array for feed in self.inputs], [output.array for output in self.outputs]
        direct = DirectRun(program, arguments, results)
        if direct.state:
            return None if self._is_long else direct
        if all(array.device_bytes < LEAST_UNCOPIED_BYTES for array in self.arrays):
            return direct
        later = (value for group in executable.groups if group.scope.position for value in group.inputs)
        return InPlaceRun(program, arguments, results, kept={*map(executable.placement.array, later)})
