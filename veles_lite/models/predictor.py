"""A forward pass over one batch, apart from the graph that trains."""

import numpy as np

from veles_lite.array import Array, Shape, Values
from veles_lite.flow.readers import Readers
from veles_lite.flow.workflow import Workflow
from veles_lite.units.batches.lengths import Lengths
from veles_lite.units.batches.sequences import Sequences
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.pooling import SelectingPooling
from veles_lite.units.networks.network import Network


class Predictor(Workflow):
    """Runs twins of the layers, which share their weights and keep nothing for a backward pass."""

    def __init__(self, network: Network, batch_shape: Shape, dtype: np.dtype[np.floating], ragged: bool) -> None:
        super().__init__()
        self.batch = Tensor()
        self.batch.allocate(batch_shape, dtype)
        self.batch.live = self._live = Array.zeros([3], np.int32)
        self.batch.lengths = Lengths(*batch_shape[:2]) if ragged else None
        self.network = network.copy()
        self.end_point.link_from(last := self.network.wire(self.start_point, self, "batch"))
        self.output = last.output.keep()

    def _optimize(self, readers: Readers) -> None:
        for unit in self.walk():
            if isinstance(unit, SelectingPooling) and unit._runs_plainly and readers.private(unit.input_offset, [unit]):
                unit._drop_offsets("prediction has no use for them")

    def outputs(self, x: Values, lengths: Values | None) -> Values | Sequences:
        """A partial batch is padded, so that one set of kernels serves any number of samples."""
        missing = [(0, room - used) for room, used in zip(self.batch.shape, x.shape, strict=True)]
        self.batch.write(x if x.shape == self.batch.shape else np.pad(x, missing))
        if self.batch.lengths is not None:
            lengths = np.full(len(x), x.shape[1]) if lengths is None else lengths
            self.batch.lengths.expect(lengths)
            self.batch.lengths.write(np.pad(lengths, missing[0]))
        if self._live.read()[0] != len(x):
            self._live.write([len(x), False, 0])
        self.run()
        results, ends = self.output.read()[: len(x)], self.output.lengths
        if ends is None or lengths is None:
            return results
        return Sequences(results[:, : ends.by_origin[x.shape[1]]], ends.by_origin[lengths])
