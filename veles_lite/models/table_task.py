"""What it takes to ask a model about a table's rows, and to write its answers down."""

from typing import NamedTuple

from veles_lite.data.preprocessing import TableFormat
from veles_lite.data.signature import Signature


class TableTask(NamedTuple):
    """A stored model knows it without being built."""

    signature: Signature
    picks_a_class: bool
    """Whether the model gives the probabilities of classes. Otherwise it gives numbers."""

    @property
    def form(self) -> TableFormat:
        assert self.signature.preprocessing.table is not None
        return self.signature.preprocessing.table
