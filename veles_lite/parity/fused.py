"""Several layers as one unit, so that their fused kernels can be checked like any other."""

from collections.abc import Sequence

import numpy as np

from veles_lite.array import Array
from veles_lite.devices.device import Device
from veles_lite.flow.unit import Unit
from veles_lite.flow.workflow import Workflow
from veles_lite.ops.steps import Lengths
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.backward import Backward
from veles_lite.units.layers.pooling import SelectingPooling
from veles_lite.units.losses.elementwise import MeanSquaredError
from veles_lite.units.networks.network import LayerLike, Network
from veles_lite.units.optimizers.optimizer import Optimizer


class FusedLayers(Workflow):
    """Runs `input` forward through the layers and a squared error, and backward again, and then an optimizer.

    The weights are small integers. With such an input every sum is exact, so all backends meet the same ties.
    """

    input: Array
    lengths: Array | None = None

    def __init__(
        self,
        layers: Sequence[LayerLike],
        fuse: bool = True,
        *,
        whole_weights: bool = True,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__()
        network, self.fuse, self._whole_weights = Network(), fuse, whole_weights
        network.add(layers, None)
        self.layers, self.batch, self._loss = network.layers, Tensor(), MeanSquaredError()
        self.network = network
        last: Unit = network.wire(self.start_point, self, "batch")
        last = self._loss.link_from(last).link_attrs(last, ("input", "output"))
        for layer in reversed(self.layers):
            last = Backward(layer).link_from(last)
        if optimizer is not None:
            optimizer.parameters, last = self.layers, optimizer.link_from(last)
        self.end_point.link_from(last)
        self.output = self.layers[-1].output
        self.parameters: list[Tensor] = []
        self.offsets = [layer.input_offset for layer in self.layers if isinstance(layer, SelectingPooling)]

    def initialize(self, device: Device | str = "auto", *, seed: int | None = None, fuse: bool | None = None) -> None:
        values = self.input.read()
        if self.lengths is not None:
            values = values * (np.arange(values.shape[1]) < self.lengths.read()[:, None])[..., None]
        self.batch.write(values)
        if self.lengths is not None:
            self.batch.end_at(Lengths.of(self.lengths.read()))
        self.batch.gradient.allocate(self.batch.shape, self.batch.dtype)
        # A first pass on the host finds the shapes.
        self._loss.target = self.output
        super().initialize("numpy")
        self.parameters = [tensor for layer in self.layers for tensor in layer.parameters()]
        rng = np.random.default_rng(0)
        self._loss.target = Array(rng.standard_normal(self.output.shape, np.float32))
        for tensor in self.parameters if self._whole_weights else ():
            tensor.write(rng.integers(-1, 2, tensor.shape))
        super().initialize(device, seed=seed, fuse=fuse)

    def _warn_of_the_precision(self) -> None:
        """A check isn't meant to be fast."""
