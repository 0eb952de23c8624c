"""A function of a batch as one `FreeProgram`, where its traces show that one graph serves all sizes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from veles_lite.array import Array
from veles_lite.compiler.options import Options
from veles_lite.compiler.precision import default_float
from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.errors import VelesError
from veles_lite.kernels.free_program import FreeProgram
from veles_lite.ops.graph import Value
from veles_lite.transforms.function import Function
from veles_lite.transforms.guards import Guards

if TYPE_CHECKING:
    from veles_lite.transforms.free_trials import Trials

_LOG = logging.getLogger("veles_lite.run")
_MOST_FORMS, _MOST_CHANGES = 16, 2


class Form(NamedTuple):
    """That of an input's samples."""

    shape: tuple[int | None, ...]
    """None is the time, which can only come first."""
    dtype: np.dtype[Any]
    has_lengths: bool = False
    """Whether they are `Sequences`. The program then takes their lengths after all inputs."""


class Results(NamedTuple):
    rows: Sequence[Value]
    """Each has a row for each sample."""
    totals: Sequence[Value] = ()
    """Sums over the whole batch."""
    notes: Any = None
    """Plain data for the caller, the same for all sizes."""
    check: Callable[[tuple[int, ...], tuple[int, ...]], None] | None = None
    """Given this trace's markers and the most of each size, it raises if the function knows that they aren't free."""


@dataclass(frozen=True)
class FreeFunction:
    program: FreeProgram
    notes: Any
    guards: Guards
    constants: Sequence[Array] = ()


class FreeFunctions:
    """Those beside a `Function`, whose device, precision and constants they share. Callers take turns."""

    def __init__(self, beside: Function) -> None:
        self._beside = beside
        self._known: dict[Hashable, FreeFunction | None] = {}
        self._changes = 0

    def __iter__(self) -> Iterator[FreeFunction]:
        return filter(None, self._known.values())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles anew."""
        return FreeFunctions, (self._beside,)

    def get(
        self,
        key: Hashable,
        function: Callable[[list[Value]], Results],
        forms: Sequence[Form],
        longest: Sequence[int] = (),
        weight_count: int | None = None,
        rows: int | None = None,
    ) -> FreeFunction | None:
        """None if the function needs a program for each size. `key` tells it from the other functions.

        The time is free up to the first of `longest` that holds. With `rows`, the batch isn't free, but has so many.
        With a `weight_count`, the limits on files apply.
        """
        key, beside = (key, rows, *forms), self._beside
        if not isinstance(device := beside.device, CPUDevice) or device.target.shapes != "cpu":
            return None
        if key in self._known:
            if (known := self._known[key]) is None or known.guards.hold():
                return known
            self._changes += known.guards.fit_the_arrays()
            self._known = {own: free for own, free in self._known.items() if free is None or free.guards.hold()}
        free = None
        if self._changes <= _MOST_CHANGES:  # a `Function` takes a number that keeps changing at run time
            trials = self._trials(device, function, forms, weight_count)
            try:
                free = trials.compiled(device, longest) if rows is None else trials.compiled_for(device, rows)
            except VelesError as error:  # the function's own come again when it is traced for the true sizes
                _LOG.debug("%s needs a program for each size: %s", beside.name, error)
        self._known = dict([*self._known.items()][1 - _MOST_FORMS :]) | {key: free}
        return free

    def _trials(
        self, device: CPUDevice, function: Callable[[list[Value]], Results], forms: Sequence[Form], weights: int | None
    ) -> Trials:
        from veles_lite.transforms.free_trials import Trials  # which imports this module

        beside = self._beside
        if beside.programs.constants.is_stale():
            beside.programs.clear()
        dtype = default_float(beside.precision, device)
        options = Options(device, beside.fuse, dtype, beside.programs.constants, beside.precision)
        return Trials(function, forms, options, weights)
