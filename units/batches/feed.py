"""Putting users' arrays into a batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite.array import Shape, Values
from veles_lite.errors import BadFormatError
from veles_lite.ops.sizes import Lengths, Steps
from veles_lite.units.batches.parts import as_parts
from veles_lite.units.batches.sequences import Sequences
from veles_lite.units.batches.tensor import Live, Tensor

Batch: TypeAlias = ArrayLike | Mapping[str, ArrayLike]


class InputSpec(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    ragged: bool = False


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
            part.live, part.steps = self.batch.live, Steps(shape[1], Lengths(shape[0])) if ragged else None
            if self.batch.parts and dtype.kind == "f":
                part.gradient.allocate(shape, dtype)

    def write(self, given: Batch) -> None:
        """What is missing is padding."""
        for key, values in as_parts(given).items():
            part, x = self._parts[key], np.asarray(values)
            part.write(_padded(x, part.shape))
            if part.steps is not None and part.steps.lengths is not None:
                lengths = values.lengths if isinstance(values, Sequences) else np.full(len(x), x.shape[1])
                part.steps.lengths.write(_padded(lengths, part.shape[:1]))

    def check_lengths(self) -> None:
        for lengths in self._lengths():
            lengths.expect(lengths.read())
        for lengths in self._lengths():
            lengths.check_partners()

    def forget_refusals(self) -> None:
        """For tracing anew, with other settings."""
        for lengths in self._lengths():
            lengths.forget_refusals()

    def _lengths(self) -> list[Lengths]:
        return [part.steps.lengths for part in self._parts.values() if part.steps and part.steps.lengths]


def _padded(x: Values, shape: tuple[int, ...]) -> Values:
    """Pads with zeros. np.pad alone would take as long as a small network's prediction."""
    if x.shape == shape:
        return x
    padded = np.zeros(shape, x.dtype)
    padded[tuple(map(slice, x.shape))] = x
    return padded
