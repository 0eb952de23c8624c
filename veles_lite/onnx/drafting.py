"""An ONNX graph in the making."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto, helper, numpy_helper


@dataclass(frozen=True)
class Term:
    """A layer's output in the graph."""

    name: str
    rank: int
    channels_first: bool = False


class Draft:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.prefix = "input"
        """What names begin with."""
        self.choices: dict[object, tuple[str, str]] = {}
        """For each pool, its indices and its input."""
        self._transposed: dict[str, str] = {}

    def node(self, kind: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        return self.node_with(1, kind, *inputs, **attributes)[0]

    def node_with(self, outputs: int, kind: str, *inputs: str | ArrayLike, **attributes: Any) -> list[str]:
        """An input is a name, or else a constant. Arrays of integers stay so, and all other numbers become floats."""
        name = f"{self.prefix}/{kind}_{len(self.nodes)}"
        names = [given if isinstance(given, str) else self._constant(given) for given in inputs]
        results = [name, *(f"{name}:{place}" for place in range(1, outputs))]
        self.nodes.append(helper.make_node(kind, names, results, name, **attributes))
        return results

    def then(self, term: Term, kind: str, *inputs: str | ArrayLike, **attributes: Any) -> Term:
        """For an operator that keeps the layout."""
        return replace(term, name=self.node(kind, term.name, *inputs, **attributes))

    def first(self, term: Term) -> str:
        return self._in_layout(term, True, [0, term.rank - 1, *range(1, term.rank - 1)])

    def last(self, term: Term) -> str:
        return self._in_layout(term, False, [0, *range(2, term.rank), 1])

    def _in_layout(self, term: Term, channels_first: bool, order: list[int]) -> str:
        if term.channels_first == channels_first or term.rank < 3:
            return term.name
        if term.name not in self._transposed:
            self._transposed[term.name] = self.node("Transpose", term.name, perm=order)
        return self._transposed[term.name]

    def _constant(self, given: ArrayLike) -> str:
        whole = isinstance(given, np.ndarray) and given.dtype.kind == "i"
        values = np.asarray(given, np.int64 if whole else np.float32)
        self.constants.append(numpy_helper.from_array(values, f"{self.prefix}/constant_{len(self.constants)}"))
        return self.constants[-1].name
