"""A forward pass over any number of samples, apart from the graph that trains."""

import numpy as np

from veles_lite.array import Array, Shape, Values
from veles_lite.flow.readers import Readers
from veles_lite.flow.workflow import Workflow
from veles_lite.units.data.dataset import Inputs, as_floats
from veles_lite.units.data.sequences import Sequences
from veles_lite.units.layers.pooling import SelectingPooling
from veles_lite.units.lengths import Lengths
from veles_lite.units.networks.network import Network
from veles_lite.units.tensor import Tensor


class Predictor(Workflow):
    """Runs twins of the layers, which share their weights and keep nothing for a backward pass."""

    def __init__(self, network: Network, batch_shape: Shape, dtype: np.dtype[np.floating], ragged: bool) -> None:
        super().__init__()
        self.batch = Tensor()
        self.batch.allocate(batch_shape, dtype)
        self.batch.live = self._live = Array.zeros([2], np.int32)
        self.batch.lengths = Lengths(*batch_shape[:2]) if ragged else None
        twins = network.copy()
        self.end_point.link_from(last := twins.wire(self.start_point, self, "batch"))
        self.output = last.output

    def _optimize(self, readers: Readers) -> None:
        for unit in self.walk():
            if isinstance(unit, SelectingPooling) and unit.runs_plainly and readers.private(unit.input_offset, [unit]):
                unit.drop_offsets("prediction has no use for them")

    def outputs(self, x: Inputs) -> Values:
        """Partial batches are padded, so that one set of kernels serves any number of samples."""
        size = self.batch.shape[0]
        results = np.empty((len(x), *self.output.shape[1:]), self.output.dtype)
        for start in range(0, len(x), size):
            rows = x[start : start + size]
            missing = [(0, room - used) for room, used in zip(self.batch.shape, rows.shape, strict=True)]
            self.batch.write(np.pad(as_floats(rows), missing))
            if self.batch.lengths is not None:
                lengths = rows.lengths if isinstance(rows, Sequences) else np.full(len(rows), rows.shape[1])
                self.batch.lengths.expect(lengths)
                self.batch.lengths.write(np.pad(lengths, missing[0]))
            self._live.write([len(rows), False])
            self.run()
            results[start : start + size] = self.output.read()[: len(rows)]
        if self.output.lengths is not None:
            return results[:, : self.output.lengths.by_origin[x.shape[1]]]
        return results
