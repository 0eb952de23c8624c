"""A forward pass over any number of samples, apart from the graph that trains."""

from collections.abc import Sequence

import numpy as np

from veles_lite.array import Array, Shape, Values
from veles_lite.flow.readers import Readers
from veles_lite.flow.unit import Unit
from veles_lite.flow.workflow import Workflow
from veles_lite.units.data.dataset import as_floats
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.pooling import SelectingPooling
from veles_lite.units.tensor import Tensor


class Predictor(Workflow):
    """Runs twins of the layers, which share their weights and keep nothing for a backward pass."""

    def __init__(self, layers: Sequence[Layer], batch_shape: Shape, dtype: np.dtype[np.floating]) -> None:
        super().__init__()
        self.batch = Tensor()
        self.batch.allocate(batch_shape, dtype)
        self.batch.live = self._live = Array.zeros([2], np.int32)
        twins: dict[Unit, Unit] = {}
        last: Unit = self.start_point
        for layer in layers:
            twins[layer] = twin = layer.twin(twins)
            if isinstance(last, Layer):
                twin.link_attrs(last, ("input", "output"))
            else:
                twin.input = self.batch
            last = twin.link_from(last)
        self.end_point.link_from(last)
        self.output = twin.output

    def _optimize(self, readers: Readers) -> None:
        for unit in self.walk():
            if isinstance(unit, SelectingPooling) and unit.runs_plainly and readers.private(unit.input_offset, [unit]):
                unit.drop_offsets("prediction has no use for them")

    def outputs(self, x: Values) -> Values:
        """Partial batches are padded, so that one set of kernels serves any number of samples."""
        size = self.batch.shape[0]
        results = np.empty((len(x), *self.output.shape[1:]), self.output.dtype)
        for start in range(0, len(x), size):
            rows = as_floats(x[start : start + size])
            self.batch.write(np.pad(rows, [(0, size - len(rows))] + [(0, 0)] * (rows.ndim - 1)))
            self._live.write([len(rows), False])
            self.run()
            results[start : start + size] = self.output.read()[: len(rows)]
        return results
