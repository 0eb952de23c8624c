"""Sequences through an ONNX graph, which knows no padding, and may have its time before its batch."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from veles_lite.errors import BadFormatError
from veles_lite.onnx.file import File
from veles_lite.onnx.gates import CELLS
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


def has_more_sequences(file: File, inputs: Mapping[str, Any]) -> bool:
    """Whether a recurrent graph takes (time, 1, features), as PyTorch's do by default, and gets a larger batch."""
    if len(inputs) != 1 or inputs.keys() != file.inputs.keys():
        return False
    (x,), (port,) = inputs.values(), file.inputs.values()
    if len(port.shape or ()) != 3 or len(x.shape) != 3 or (port.shape or ())[1] != 1 or x.shape[1] <= 1:
        return False
    return any(node.kind in CELLS and not node.attributes.get("layout") for node in file.graph.nodes)


def one_by_one(inputs: Mapping[str, Any], run: Run) -> Any:
    """For such a graph. Its result has the batch second too, or else first."""
    ((name, x),) = inputs.items()
    x = np.asarray(x)
    results = [np.concatenate([y for _, y in run({name: x[:, [place]]})]) for place in range(x.shape[1])]
    shape = results[0].shape
    if 1 not in shape[:2]:
        return np.stack(results)
    return np.concatenate(results, int(shape[1:2] == (1,) and (len(shape) > 2 or shape[0] > 1)))
