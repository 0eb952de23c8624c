"""A function of a batch as one `FreeProgram`, where its traces show that one graph serves all sizes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from veles_lite.array import Array
from veles_lite.compiler.options import Options
from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.errors import VelesError
from veles_lite.kernels.free_program import FreeProgram
from veles_lite.ops.graph import Value
from veles_lite.transforms.function import Function
from veles_lite.transforms.guards import Guards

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
    ) -> FreeFunction | None:
        """None if the function needs a program for each size. `key` tells it from the other functions.

        The time is free up to the first of `longest` that holds. With a `weight_count`, the limits on files apply.
        """
        key, device = (key, *forms), self._beside.device
        if not isinstance(device, CPUDevice) or device.target.shapes != "cpu":
            return None
        if key in self._known:
            if (known := self._known[key]) is None or known.guards.hold():
                return known
            self._changes += known.guards.fit_the_arrays()
            self._known = {own: free for own, free in self._known.items() if free is None or free.guards.hold()}
        # A `Function` takes a number that keeps changing at run time.
        free = None if self._changes > _MOST_CHANGES else self._compiled(device, function, forms, longest, weight_count)
        self._known = dict([*self._known.items()][1 - _MOST_FORMS :]) | {key: free}
        return free

    def _compiled(
        self,
        device: CPUDevice,
        function: Callable[[list[Value]], Results],
        forms: Sequence[Form],
        longest: Sequence[int],
        weight_count: int | None,
    ) -> FreeFunction | None:
        from veles_lite.transforms.free_trials import Trials  # a warm start may compile nothing

        beside = self._beside
        if beside.programs.constants.is_stale():
            beside.programs.clear()
        options = Options(device, beside.fuse, device.dtype, beside.programs.constants, beside.precision)
        try:
            return Trials(function, forms, options, weight_count).compiled(device, longest)
        except VelesError as error:  # the function's own come again when it is traced for the true sizes
            _LOG.debug("%s needs a program for each size: %s", beside.name, error)
            return None
