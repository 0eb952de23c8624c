"""Several layers as one unit, so that their fused kernels can be checked like any other."""

from collections.abc import Sequence

import numpy as np

from veles_lite.array import Array
from veles_lite.devices.device import Device
from veles_lite.flow.unit import Unit
from veles_lite.flow.workflow import Workflow
from veles_lite.units.layers.layer import Backward, Layer
from veles_lite.units.layers.pooling import SelectingPooling
from veles_lite.units.losses import MeanSquaredError
from veles_lite.units.tensor import Tensor


class FusedLayers(Workflow):
    """Runs `input` forward through the layers and a squared error, and backward again.

    The weights are small integers. With such an input every sum is exact, so all backends meet the same ties.
    """

    input: Array

    def __init__(self, layers: Sequence[Layer], fuse: bool = True) -> None:
        super().__init__()
        self.layers, self.fuse, self._loss = list(layers), fuse, MeanSquaredError()
        self.batch = layers[0].input = Tensor()
        self.output = layers[-1].output
        self.parameters = [tensor for layer in layers for tensor in layer.parameters()]
        self.offsets = [layer.input_offset for layer in layers if isinstance(layer, SelectingPooling)]
        last: Unit = layers[0].link_from(self.start_point)
        for unit in [*layers[1:], self._loss]:
            last = unit.link_from(last).link_attrs(last, ("input", "output"))
        for layer in reversed(layers):
            last = Backward(layer).link_from(last)
        self.end_point.link_from(last)

    def initialize(self, device: Device | str = "auto", *, seed: int | None = None, fuse: bool | None = None) -> None:
        self.batch.write(self.input.read())
        self.batch.gradient.allocate(self.batch.shape, self.batch.dtype)
        # A first pass on the host finds the shapes.
        self._loss.target = self.output
        super().initialize("numpy")
        rng = np.random.default_rng(0)
        self._loss.target = Array(rng.standard_normal(self.output.shape, np.float32))
        for tensor in self.parameters:
            tensor.write(rng.integers(-1, 2, tensor.shape))
        super().initialize(device, seed=seed, fuse=fuse)
