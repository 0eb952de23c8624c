"""Putting users' arrays into a batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite.array import Shape, Values
from veles_lite.compiler.precision import Precision, default_float
from veles_lite.data.parts import as_parts
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError
from veles_lite.ops.steps import Lengths
from veles_lite.sequences import Sequences
from veles_lite.units.batches.tensor import Live, Tensor

Batch: TypeAlias = ArrayLike | Mapping[str, ArrayLike]


class InputSpec(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    ragged: bool = False


def call_type(values: Mapping[str, Values], device: Device, precision: Precision) -> np.dtype[Any]:
    """What a call on numpy arrays computes in. Their float64 counts only on the numpy device."""
    is_wide = device.backend == "numpy" and any(part.dtype == np.float64 for part in values.values())
    return np.dtype(np.float64) if is_wide else default_float(precision, device)


def input_specs(
    given: Batch, values: Mapping[str, Values], precision: DTypeLike, *, floats: bool
) -> dict[str, InputSpec]:
    """Integers stay integers. With `floats` that holds only in a dict."""
    kinds = {}
    for key, part in values.items():
        integer = part.dtype.kind != "f" and (key or not floats)
        ragged = isinstance(as_parts(given)[key], Sequences)
        kinds[key] = InputSpec(part.shape, np.dtype(np.int32 if integer else precision), ragged)
    if len(counts := {kind.shape[:1] for kind in kinds.values()}) > 1:
        raise BadFormatError(f"the parts of a batch must hold equally many samples, not {sorted(counts)}.")
    return kinds


class Feed:
    def __init__(self, live: Live) -> None:
        self.batch, self.kinds = Tensor(), dict[str, InputSpec]()
        self.batch.live = live
        self._parts: Mapping[str, Tensor] = {}

    def arrange(self, kinds: Mapping[str, InputSpec]) -> None:
        if kinds == self.kinds:
            return
        self.kinds, self.batch.elided = dict(kinds), None
        precision = np.result_type(np.float32, *(kind.dtype for kind in kinds.values() if kind.dtype.kind == "f"))
        self._parts = self.batch.arrange(kinds, (*next(iter(kinds.values())).shape, 0)[0], precision)
        for part, (shape, dtype, ragged) in zip(self._parts.values(), kinds.values(), strict=True):
            part.allocate(shape, dtype)
            part.live, earlier, part.steps = self.batch.live, part.steps, None
            if ragged:
                lengths = Lengths(shape[0]) if earlier is None else earlier.inputs[0]
                lengths.allocate(shape[:1], np.int32)
                part.end_at(lengths)
            if self.batch.parts and dtype.kind == "f":
                part.gradient.allocate(shape, dtype)

    def write(self, given: Batch) -> None:
        for key, values in as_parts(given).items():
            part = self._parts[key]
            part.write(values)
            if part.steps is not None:
                part.steps.inputs[0].feed(values.lengths)
