"""Predictions that are one program's result, and so need nothing else of the model."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from veles_lite.array import Shape, Values
from veles_lite.data.samples import lost_differences
from veles_lite.kernels.free_program import FreeProgram
from veles_lite.sequences import Sequences

# The model converts larger arrays piece by piece, and sorts more texts in several runs.
_MOST_CONVERTED, _MOST_TEXTS = 2**24, 4096


class Notes(NamedTuple):
    keys: Sequence[str]
    """Those of the program's inputs, if a dict is given."""
    dtype: str
    sample: Shape | None
    """The shape of one prediction, unless it is the program's."""


def form_of(x: object) -> Hashable:
    """What one program serves, or None if no shortcut takes such an input. The second axis may be a time."""
    if type(x) is np.ndarray:
        kind = x.dtype.kind
        return (kind if kind == "f" else x.dtype.str, x.ndim, x.shape[2:]) if x.ndim and kind in "biuf" else None
    if type(x) is dict and x and all(type(key) is str and type(part) is np.ndarray for key, part in x.items()):
        forms = [(key, form_of(x[key])) for key in sorted(x)]
        return tuple(forms) if all(form for _, form in forms) else None
    return None


class Shortcut:
    """It gives None for whatever is amiss or unusual, and leaves that to the model."""

    def __init__(self, program: FreeProgram, notes: Notes) -> None:
        self.program, self.notes, plan = program, notes, program.plan
        self._types, self._result_type = [np.dtype(port.dtype) for port in plan.inputs], np.dtype(notes.dtype)
        self._fitting: list[Shape] = []
        """The last shapes that fitted."""

    def of_arrays(self, x: Values | Mapping[str, Values]) -> Values | None:
        inputs = [x] if isinstance(x, np.ndarray) else [x[key] for key in self.notes.keys]
        if (shapes := [part.shape for part in inputs]) != self._fitting:
            if not self.program.takes(shapes):
                return None
            self._fitting = shapes
        return self._result(inputs)

    def of_texts(self, tokens: Sequences, batch_size: int) -> Values | None:
        """Texts of like lengths share a batch, since each is padded to its longest."""
        if len(tokens) > _MOST_TEXTS:
            return None
        order, results = np.argsort(-tokens.lengths, kind="stable"), []
        for batch in (tokens[order[start : start + batch_size]] for start in range(0, len(order), batch_size)):
            steps = int(batch.lengths[0])
            if not self.program.serves(len(batch), steps):
                return None
            if (y := self._result([batch.padded[:, :steps], batch.lengths])) is None:
                return None
            results.append(y)
        return np.concatenate(results)[np.argsort(order)]

    def _result(self, inputs: list[Values]) -> Values | None:
        for place, dtype in enumerate(self._types):
            x = inputs[place]
            if x.dtype != dtype:
                if (converted := _converted(x, dtype)) is None:
                    return None
                x = inputs[place] = converted
            if dtype.kind == "f" and not math.isfinite(np.vdot(x, x)):
                return None
        y, *failures = self.program(*inputs)
        if any(failures) or math.isnan(np.vdot(y, y)):
            return None
        y = y.astype(self._result_type, copy=False)
        return y if self.notes.sample is None else y.reshape(len(y), *self.notes.sample)


def _converted(x: Values, dtype: np.dtype[np.generic]) -> Values | None:
    """Only floats may be rounded, and the model warns if that loses much."""
    if x.size > _MOST_CONVERTED or (dtype.kind == "f" and lost_differences(x)):
        return None
    with np.errstate(all="ignore"):
        converted = x.astype(dtype)
    return converted if x.dtype.kind == dtype.kind == "f" or np.array_equal(converted, x) else None
