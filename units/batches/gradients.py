"""Gradients that several units write: that of an array which feeds branches, and those of shared weights.

Within a region their terms are one sum in the graph. Across regions a gate may skip a writer, so there the host says at
each firing whether to add to the array or to start it anew.
"""

from collections.abc import Iterable

import numpy as np

from veles_lite.array import Array
from veles_lite.errors import GraphError
from veles_lite.flow.unit import Unit, root_of
from veles_lite.ops.elementwise import where
from veles_lite.ops.graph import Value
from veles_lite.transforms.tracing import Trace
from veles_lite.units.batches.tensor import Tensor, gradient_of


def register_writer(unit: Unit, arrays: Iterable[Array]) -> None:
    """Units must register in firing order."""
    for tensor in (array for array in arrays if isinstance(array, Tensor) and gradient_of(array)):
        reader = tensor.gradient_reader
        if reader is not None and unit not in tensor.gradient_writers and root_of(reader) is root_of(unit):
            raise GraphError(f"it adds to the gradient of {tensor.owner}'s output, so it must come before {reader}.")
        tensor.gradient_writers.pop(unit, None)
        tensor.gradient_writers[unit] = None


def writers_beside(unit: Unit, tensor: Tensor) -> list[Unit]:
    """The units of the same workflow that write the tensor's gradient, in firing order."""
    return [writer for writer in tensor.gradient_writers if root_of(writer) is root_of(unit)]


def add_term(trace: Trace, unit: Unit, array: Array, gradient: Array, term: Value) -> None:
    """Store the unit's term of the array's gradient."""
    trace.resize(gradient, term.shape)
    earlier = trace.stored(gradient)
    if isinstance(array, Tensor) and len(writers := writers_beside(unit, array)) > 1:
        first, adding = writers[0] is unit, Array(np.ones(1, np.int32))

        def begin() -> None:
            if first or unit in array.gradient_terms:
                array.gradient_terms.clear()
            if adding.peek()[0] != bool(array.gradient_terms):
                adding.write([bool(array.gradient_terms)])
            array.gradient_terms.add(unit)

        trace.before_region(begin)
        if earlier is None and not first:
            earlier = where(trace.load(adding)[0], trace.load_like(gradient, term), 0)
    trace.store(gradient, term if earlier is None else earlier + term)
