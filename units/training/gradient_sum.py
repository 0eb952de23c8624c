"""The unit that turns the gradients of each rank's slice into those of the whole batch."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from veles_lite import ops
from veles_lite.array import Array, Values
from veles_lite.compiler.tracing import Trace
from veles_lite.devices.device import Device
from veles_lite.flow.gates import Bool
from veles_lite.flow.traced import TracedUnit
from veles_lite.flow.unit import Unit
from veles_lite.units.layers.layer import Layer
from veles_lite.units.losses.loss import Loss
from veles_lite.units.losses.tallies import TALLIES
from veles_lite.units.parallel.ranks import Ranks

# One bucket is on its way while the next is fetched from the device.
_BUCKET_VALUES, _MOST_BUCKETS = 2**20, 4


class Denominators(TracedUnit):
    """Fires before a loss that is the sum of several means. It tells it what each is divided by in the whole batch."""

    def __init__(self, ranks: Ranks, loss: Loss, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.ranks, self.loss, self._own = ranks, loss, Array()

    def training_flag(self) -> Bool:
        return self.loss.training_flag()

    def host_dtype(self) -> DTypeLike:
        return self.loss.host_dtype()

    def trace_firing(self, trace: Trace, training: bool) -> None:
        if training and (count := len(self.loss.layout.names)) > 1:
            self.loss.denominators = self.loss.denominators or Array()
            for array in (self._own, self.loss.denominators):
                array.allocate([count], self.loss.dtype)
            trace.store(self._own, ops.stack([terms.denominator() for terms in self.loss.traced_terms(trace, {})]))

    def run(self) -> None:
        super().run()
        if self.loss.denominators is not None and self.loss.training_flag():
            self.ranks.start_sum(sums := self._own.read().copy())()
            self.loss.denominators.write(sums)


class GradientSum(Unit):
    """Fires between the backward units and the optimizer. It also averages the layers' running statistics.

    A rank's gradients are of the mean over its own slice, so they count by what that mean was divided by. With
    `Denominators` they are terms of the whole batch's means already, and are only added.
    """

    def __init__(self, ranks: Ranks, loss: Loss, layers: Sequence[Layer], *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.ranks, self.loss, self.layers = ranks, loss, layers

    def initialize(self, device: Device) -> None:
        super().initialize(device)
        tensors = dict.fromkeys(tensor for layer in self.layers for tensor in layer.parameters())
        gradients = [tensor.gradient for tensor in tensors if tensor.gradient.allocated]
        running = [array for layer in self.layers for array in layer.running_arrays()]
        self._gradients = [_Bucket(arrays) for arrays in _in_buckets(gradients)]
        self._running = [_Bucket([*dict.fromkeys(running)])] if running else []

    @property
    def bytes_per_step(self) -> int:
        """What each rank puts into the sums."""
        return sum(bucket.values.nbytes for bucket in self._gradients + self._running)

    def run(self) -> None:
        weight = float(self.loss.tallies.read()[:, TALLIES.index("weight")].sum())
        samples = int(self.loss.live.read()[0])
        whole = self.loss.denominators is not None
        endings = [bucket.send(self.ranks, min(1, samples) if whole else weight, whole) for bucket in self._gradients]
        endings += [bucket.send(self.ranks, samples) for bucket in self._running]
        for receive in endings:
            receive()


class _Bucket:
    """Some arrays times a weight, side by side, and last that weight."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        *starts, size = itertools.accumulate((array.size for array in arrays), initial=0)
        self.values: Values = np.zeros(size + 1, arrays[0].dtype)
        self._places = {a: self.values[at : at + a.size].reshape(a.shape) for a, at in zip(arrays, starts, strict=True)}

    def send(self, ranks: Ranks, weight: float, summed: bool = False) -> Callable[[], None]:
        """Calling the result puts the weighted means over all ranks into the arrays, or if `summed` the sums."""
        with np.errstate(all="ignore"):  # the decision finds what isn't finite
            for array, place in self._places.items():
                np.multiply(array.read() if weight else 0, weight, out=place)
        self.values[-1] = weight
        wait = ranks.start_sum(self.values)

        def receive() -> None:
            wait()
            with np.errstate(all="ignore"):
                self.values /= 1 if summed else self.values[-1].item() or 1
            for array, place in self._places.items():
                array.write(place)

        return receive


def _in_buckets(arrays: Sequence[Array]) -> list[list[Array]]:
    room = max(_BUCKET_VALUES, sum(array.size for array in arrays) / _MOST_BUCKETS)
    starts = itertools.accumulate((array.size for array in arrays), initial=0)
    groups = itertools.groupby(zip(arrays, starts, strict=False), lambda pair: pair[1] // room)
    return [[array for array, _ in group] for _, group in groups]
