"""The key-value cache, with which attention takes a sequence a few steps at a time."""

from __future__ import annotations

from collections.abc import MutableMapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from veles_lite import ops
from veles_lite.array import Array
from veles_lite.ops import Value
from veles_lite.ops.attending import attention_after
from veles_lite.transforms.tracing import Trace


@dataclass(frozen=True)
class Decoding:
    """`position` steps came before those that are being traced. Programs that share `caches` continue one sequence."""

    position: Value
    capacity: int
    caches: MutableMapping[tuple[object, str], Array]
    trace: Trace
    dtype: DTypeLike

    def attend(self, layer: object, q: Value, k: Value, v: Value) -> Value:
        """Causal attention, to the new steps and the cached ones."""
        keys, values = self._extended((layer, "keys"), k), self._extended((layer, "values"), v)
        return attention_after(self.position, q, keys, values)

    def _extended(self, key: tuple[object, str], new: Value) -> Value:
        _, heads, steps, head_dim = new.shape
        if key not in self.caches:
            self.caches[key] = Array.zeros([1, heads, self.capacity, head_dim], np.dtype(self.dtype))
        places = ops.arange(self.capacity) - self.position
        new = ops.take(new, ops.clip(places, 0, steps - 1), axis=2) if steps > 1 else new
        whole = ops.where(((places >= 0) & (places < steps))[:, None], new, self.trace.load(self.caches[key]))
        self.trace.store(self.caches[key], whole)
        return whole
