"""Applying a loss's `predict` to outputs on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.data.parts import as_parts, each_part, from_parts
from veles_lite.ops.graph import Value
from veles_lite.ops.interpreter import evaluate
from veles_lite.ops.leaves import as_value, constant, lengths_of
from veles_lite.ops.masks import masked
from veles_lite.ops.sequences import as_sequences
from veles_lite.ops.sizes import time_of
from veles_lite.ops.steps import Lengths
from veles_lite.sequences import Sequences, padded_sequences


def predicted(predict: Callable[[Any], Any], output: Any) -> Any:
    """Sequences stay so where they keep their steps."""
    traced = as_parts(each_part(as_value, predict(each_part(_traced, output))))
    dtype = np.result_type(np.float32, *(part.dtype for part in as_parts(output).values()))
    computed = evaluate([*map(masked, traced.values())], None, dtype)
    return from_parts({key: _result(y, values) for (key, y), values in zip(traced.items(), computed, strict=True)})


def _traced(part: Values | Sequences) -> Value:
    if not isinstance(part, Sequences):
        return constant(np.asarray(part))
    return as_sequences(constant(part.padded), Lengths.of(part.lengths))


def _result(y: Value, values: Values) -> Values | Sequences:
    if (steps := time_of(y.shape)) is not None and (lengths := lengths_of(steps)) is not None:
        return padded_sequences(values, np.asarray(lengths))
    return np.array(values)
