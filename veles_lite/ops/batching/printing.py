"""The batching rule of `print` and `complain`."""

from __future__ import annotations

from collections.abc import Sequence

from veles_lite.ops.batching.axes import for_each
from veles_lite.ops.batching.replay import Batch, batches
from veles_lite.ops.complaints import Complain
from veles_lite.ops.graph import Value, emit
from veles_lite.ops.printing import Print


@batches(Print, Complain)
def _print(batch: Batch, op: Print | Complain) -> Sequence[Value]:
    """One serves all members."""
    token, *shown = batch.inputs
    return [for_each(emit(op, [token[0] if token.ndim else token, *shown], (), token.dtype), batch.size)]
