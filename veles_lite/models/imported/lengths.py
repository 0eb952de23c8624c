"""Sequences of unequal length through an ONNX graph, which knows no padding."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from veles_lite.errors import BadFormatError
from veles_lite.onnx.file import File
from veles_lite.sequences import Sequences

Run = Callable[[Mapping[str, Any]], Iterable[tuple[slice, Any]]]


def by_length(file: File, inputs: Mapping[str, Any], result: str, run: Run) -> Any:
    """Runs those of each length together. A result that has a free time too is `Sequences`."""
    lengths = {name: x.lengths for name, x in inputs.items() if isinstance(x, Sequences)}
    kinds, kind_of = np.unique(np.stack([*lengths.values()], 1), axis=0, return_inverse=True)
    samples: dict[int, Any] = {}
    for number, kind in enumerate(kinds):
        rows, steps = np.flatnonzero(kind_of.ravel() == number), dict(zip(lengths, kind, strict=True))
        group = {name: x.padded[rows, : steps[name]] if name in steps else x[rows] for name, x in inputs.items()}
        results = [sample for _, y in run(group) for sample in y]
        if len(results) != len(rows):
            raise BadFormatError("This model gives no row for each sample, so it takes only arrays of one length.")
        samples.update(zip(rows.tolist(), results, strict=True))
    ordered, port = [samples[row] for row in sorted(samples)], file.outputs.get(result)
    has_a_time = port is not None and (port.shape or ())[1:2] == (None,)
    return Sequences(ordered) if has_a_time or len({*map(np.shape, ordered)}) > 1 else np.array(ordered)
