"""Means over steps: of the gradients of several batches, and of the weights."""

from collections.abc import Sequence

import numpy as np

from veles_lite import ops, settings
from veles_lite.array import Array
from veles_lite.flow.gates import Bool
from veles_lite.flow.precision import floats_of
from veles_lite.flow.steady import Steady
from veles_lite.flow.traced import TracedUnit
from veles_lite.flow.unit import Unit
from veles_lite.kernels.launch import ceil_div
from veles_lite.transforms.tracing import Trace
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.holdings import running_arrays
from veles_lite.units.layers.layer import Layer
from veles_lite.units.loading.loader import Loader
from veles_lite.units.losses.loss import Loss
from veles_lite.units.losses.tallies import WEIGHT


class GradientAccumulator(TracedUnit):
    """Turns the gradients into those of one batch made of so many `batches`.

    Each counts by what its loss was divided by. A pass ends its last group early.
    The optimizer is to skip while it is `waiting`.
    """

    def __init__(
        self, loader: Loader, layers: Sequence[Layer], loss: Loss, batches: int, *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.loader, self.layers, self.loss = loader, layers, loss
        self.batches = settings.integer("accumulate", batches)
        self.waiting, self._factors, self._total_weight = Bool(), Array.zeros([2]), Array()
        self._means: dict[Array, Array] = {}

    @property
    def steps_per_epoch(self) -> int:
        return ceil_div(self.loader.steps_per_epoch, self.batches)

    def state(self) -> dict[str, Array]:
        return {str(number): array for number, array in enumerate([*self._means.values(), self._total_weight])}

    def prepare(self) -> None:
        gradients = (tensor.gradient for tensor in _trained(self.layers))
        self._means = {gradient: Array.zeros(gradient.shape, gradient.dtype) for gradient in gradients}
        self._factors.allocate([2], floats_of(self))
        self._total_weight.allocate([1], floats_of(self))

    def trace_firing(self, trace: Trace, training: bool) -> None:
        goes_on, weight = trace.load(self._factors)
        if self.loader.ranks.size == 1:
            weight = ops.sum(trace.load(self.loss.tallies)[:, WEIGHT])
        trace.store(self._total_weight, total := ops.where(goes_on, trace.load(self._total_weight), 0) + weight)
        fraction = ops.where(total > 0, weight / total, 0)[0]
        earlier, own = (1 - fraction, fraction) if self.loss.layout.are_in_proportion else (1, 1)  # see LookAhead
        for gradient, means in self._means.items():
            mean = ops.where(goes_on, trace.load(means), 0) * earlier + own * trace.load(gradient)
            trace.store(means, mean)
            trace.store(gradient, mean)

    def run(self) -> None:
        size, end = self.loader.batch_size, self.loader.position
        start, group_start = (end - 1) // size * size, (end - 1) // (size * self.batches) * size * self.batches
        factors = np.array([start > group_start, end - start], self._factors.dtype)
        if self.loader.ranks.size > 1:
            factors[1:] = self.loader.ranks.all_reduce(self.loss.tallies.read()[:, WEIGHT].sum(keepdims=True))
        if not np.array_equal(factors, self._factors.read()):
            self._factors.write(factors)
        self.waiting.set(end < min(self.loader.samples, group_start + size * self.batches))
        super().run()


class WeightAverage(TracedUnit):
    """An exponential moving average of the weights and the running statistics, corrected for its start as Adam's is."""

    def __init__(self, layers: Sequence[Layer], decay: float, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.layers, self.decay = layers, settings.number("ema", decay, below=1)
        self._mass, self._swapped = Array(), Array.zeros([1], np.int32)
        self._averages: dict[Array, Array] = {}

    def state(self) -> dict[str, Array]:
        averages = {str(number): array for number, array in enumerate(self._averages.values())}
        return averages | {"mass": self._mass, "swapped": self._swapped}

    def prepare(self) -> None:
        arrays = [*_trained(self.layers), *(array for layer in self.layers for array in running_arrays(layer))]
        self._averages = {array: Array.zeros(array.shape, array.dtype) for array in arrays}
        self._mass.allocate([1], floats_of(self))
        self.start_over()

    def start_over(self) -> None:
        self._mass.write([0])
        self._swapped.write([0])

    def trace_firing(self, trace: Trace, training: bool) -> None:
        trace.store(self._mass, mass := self.decay * trace.load(self._mass) + (1 - self.decay))
        for array, average in self._averages.items():
            trace.store(
                average, trace.load(average) + (1 - self.decay) / mass[0] * (trace.load(array) - trace.load(average))
            )

    def swap_in(self, wanted: bool) -> None:
        """Put the averages into the layers, and keep the weights here. Or back again."""
        if self._swapped.read()[0] != wanted and self._mass.read()[0]:
            for array, other in self._averages.items():
                values = array.read()
                array.write(other.read())
                other.write(values)
            self._swapped.write([wanted])


class AverageSwap(Unit, Steady):
    """Fires before the layers, so that validation and test see the averages."""

    IS_BOOKKEEPING = True

    def __init__(self, loader: Loader, average: WeightAverage, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.loader, self.average = loader, average

    def run(self) -> None:
        self.average.swap_in(not self.loader.training)


def _trained(layers: Sequence[Layer]) -> list[Tensor]:
    tensors = dict.fromkeys(tensor for layer in layers for tensor in Layer.parameters(layer))
    return [tensor for tensor in tensors if tensor.gradient.allocated]
