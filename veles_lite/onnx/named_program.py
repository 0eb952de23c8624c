"""A file's graph as a `FreeProgram` that goes by the names and the types of its inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from veles_lite.array import Values
from veles_lite.kernels.free_program import FreeProgram


class Declared(NamedTuple):
    """Plain data: each input's and output's name and type, and the size of the batch if the file fixes it."""

    inputs: Sequence[Sequence[str]]
    outputs: Sequence[Sequence[str]]
    batch: int | None


class NamedProgram:
    """It gives None for whatever is amiss or unusual, and leaves that to a `Session`."""

    def __init__(self, program: FreeProgram, notes: Declared) -> None:
        self.program, self.notes = program, notes
        self._names, self._types = [name for name, _ in notes.inputs], [np.dtype(kind) for _, kind in notes.inputs]
        self._outputs = [(name, np.dtype(kind)) for name, kind in notes.outputs]
        self._fitting: list[object] = []
        """The last shapes and types that fitted."""

    def __call__(self, given: Any) -> dict[str, Values] | None:
        if type(given) is not dict or len(given) != len(self._names):
            return None
        inputs, layouts = [], list[object]()
        for name in self._names:
            if type(x := given.get(name)) is not np.ndarray:
                return None
            inputs.append(x)
            layouts += x.shape, x.dtype
        if layouts != self._fitting:
            if not self._takes(inputs):
                return None
            self._fitting = layouts
        computed, results = self.program(*inputs), {}
        for name, declared in self._outputs:
            results[name] = np.asarray(computed.pop(0), declared)
        return None if any(computed) else results  # the rest count the checks that failed

    def _takes(self, inputs: Sequence[Values]) -> bool:
        fits = [x.dtype for x in inputs] == self._types and self.program.takes([x.shape for x in inputs])
        return fits and self.notes.batch in (None, len(inputs[0]))
