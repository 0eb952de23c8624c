"""Computing a graph on numpy, node by node. This is the reference for every other backend."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Values
from veles_lite.ops.cost import require_affordable
from veles_lite.ops.graph import FLOAT, Node, Value, ancestors
from veles_lite.ops.leaves import Scalar
from veles_lite.ops.views import Broadcast


class Interpreter:
    """Computes `results` from the values for which `is_given` holds. float32 values are computed in `dtype`."""

    def __init__(self, results: Sequence[Value], is_given: Callable[[Value], bool], dtype: DTypeLike = FLOAT) -> None:
        self._results, self._dtype = results, np.dtype(dtype)
        self._nodes = ancestors([value.node for value in results if not is_given(value)], is_given)
        require_affordable(self._nodes, interpreted=True)
        self._unmarked = {node: node.unmarked() for node in self._nodes}
        needed = [*results, *(value for node in self._nodes for value in node.inputs)]
        self.given = [*dict.fromkeys(filter(is_given, needed))]
        self._uses = Counter(needed)
        # Numbers and their broadcasts take no memory, and are a third of most graphs.
        self._numbers: dict[Value, Values] = {}
        for node in self._nodes:
            if isinstance(node.op, Scalar) or (isinstance(node.op, Broadcast) and node.inputs[0] in self._numbers):
                with np.errstate(all="ignore"):
                    self._numbers |= self._computed(node, self._numbers)
        self._nodes = [node for node in self._nodes if node.outputs[0] not in self._numbers]

    def __call__(self, given: Mapping[Value, Values]) -> list[Values]:
        uses = dict(self._uses)
        with np.errstate(all="ignore"):  # NaN and infinity pass through, as they do on devices
            known = self._numbers | {value: self._typed(value, given[value]) for value in self.given}
            for node in self._nodes:
                known |= self._computed(node, known)
                for value in node.inputs:
                    uses[value] -= 1
                    if not uses[value]:
                        del known[value]
        return [known[value] for value in self._results]

    def _computed(self, node: Node, known: Mapping[Value, Values]) -> dict[Value, Values]:
        results = node.op.compute(self._unmarked[node], *(known[value] for value in node.inputs))
        pairs = zip(node.outputs, results if isinstance(results, tuple) else [results], strict=True)
        return {value: self._typed(value, values) for value, values in pairs if value in self._uses}

    def _typed(self, value: Value, values: Values) -> Values:
        dtype = self._dtype if value.dtype == FLOAT else value.dtype
        if type(values) is np.ndarray and values.dtype == dtype and values.shape == value.padded_shape:
            return values
        return np.asarray(values).astype(dtype, copy=False).reshape(value.padded_shape)


def evaluate(
    results: Sequence[Value], given: Mapping[Value, Values] | None = None, dtype: DTypeLike = FLOAT
) -> list[Values]:
    return Interpreter(results, (given or {}).__contains__, dtype)(given or {})
