"""Gradients that several units write: that of an array which feeds branches, and those of shared weights.

Every backward pass is written as if it were the only one. Where it isn't, its results go to spare arrays, and are
added from there.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np

from veles_lite.array import Array
from veles_lite.devices.device import Target
from veles_lite.errors import GraphError
from veles_lite.flow.unit import Unit
from veles_lite.kernels.launch import Launch, ceil_div, spread
from veles_lite.units.batches.tensor import Tensor, gradient_of


class GradientShares:
    """A unit's shares in the gradients of `arrays`. What it writes into those of `frozen` is dropped."""

    def __init__(self, unit: Unit, arrays: Iterable[Array], frozen: Iterable[Tensor] = ()) -> None:
        self._unit, self._frozen = unit, list(frozen)
        self._tensors = [array for array in arrays if isinstance(array, Tensor) and gradient_of(array)]
        for tensor in self._tensors:
            reader = tensor._gradient_reader
            if reader is not None and unit not in tensor._gradient_writers and _root(reader) is _root(unit):
                raise GraphError(
                    f"it adds to the gradient of {tensor.owner}'s output, so it must come before {reader}."
                )
            tensor._gradient_writers.pop(unit, None)
            tensor._gradient_writers[unit] = None

    @cached_property
    def _shared(self) -> dict[Tensor, Array | None]:
        """Each tensor with several writers. Unless this unit is the first, it has a flag: whether to add."""
        shared = {}
        for tensor in self._tensors:
            first, *others = writers_beside(self._unit, tensor)
            if others:
                shared[tensor] = None if first is self._unit else Array(np.ones(1, np.int32))
        return shared

    def begin(self) -> None:
        """Call it at each firing. A gate may have kept the earlier writers from running, and then this one starts."""
        for tensor, adding in self._shared.items():
            if adding is None or self._unit in tensor._gradient_terms:
                tensor._gradient_terms.clear()
            if adding is not None and adding.read()[0] != bool(tensor._gradient_terms):
                adding.write([bool(tensor._gradient_terms)])
            tensor._gradient_terms.add(self._unit)

    @contextmanager
    def on_numpy(self) -> Iterator[None]:
        """Goes around the code that writes the gradients."""
        added = {tensor: tensor.gradient.read() for tensor, flag in self._shared.items() if flag and flag.read()[0]}
        kept = {tensor: tensor.gradient.read() for tensor in self._frozen}
        with np.errstate(all="ignore"):  # NaN and infinity pass through, as they do on devices
            yield
            for tensor, earlier in added.items():
                tensor.gradient.write(earlier + tensor.gradient.read())
        for tensor, earlier in kept.items():
            tensor.gradient.write(earlier)

    def on_device(self, target: Target, launches: Iterable[Launch]) -> Iterator[Launch]:
        """The launches that write the gradients, redirected, and then those that add."""
        added = {tensor.gradient: flag for tensor, flag in self._shared.items() if flag}
        spares = {array: Array.temporary(array.shape) for array in [*added, *(t.gradient for t in self._frozen)]}

        def redirect(arrays: Sequence[Array | None]) -> list[Array | None]:
            return [array and spares.get(array, array) for array in arrays]

        for launch in launches:
            yield replace(
                launch, reads=redirect(launch.reads), updates=redirect(launch.updates), writes=redirect(launch.writes)
            )
        for gradient, adding in added.items():
            yield Launch(
                "training/accumulate.cl",
                grid=spread(target, ceil_div(gradient.size, target.width)),
                reads=[spares[gradient], adding],
                updates=[gradient],
                constants={"COUNT": gradient.size},
            )


def writers_beside(unit: Unit, tensor: Tensor) -> list[Unit]:
    """The units of the same workflow that write the tensor's gradient, in firing order."""
    return [writer for writer in tensor._gradient_writers if _root(writer) is _root(unit)]


def _root(unit: Unit) -> Unit:
    while unit.workflow is not None:
        unit = unit.workflow
    return unit
