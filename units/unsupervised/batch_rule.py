"""What the learning rules share: a batch that may be partial."""

from veles_lite import ops
from veles_lite.array import Array
from veles_lite.flow.ops_unit import OpsUnit
from veles_lite.ops import Value
from veles_lite.units.batches.tensor import live_of


class BatchRule(OpsUnit):
    """Its `forward` takes `input` and `live`."""

    input: Array

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.live = Array()

    def prepare(self) -> None:
        self.live = live_of(self.input)
        super().prepare()


def live_rows(batch: Value, live: Value) -> Value:
    """As (batch, values), with zeros in the rows that hold no sample."""
    return ops.where(ops.arange(len(batch))[:, None] < live[0], batch.reshape(len(batch), -1), 0)
