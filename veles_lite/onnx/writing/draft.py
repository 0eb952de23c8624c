"""An ONNX graph in the making, and the table of what writes each operation."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from veles_lite.array import Values
from veles_lite.compiler.graph import unshaped
from veles_lite.errors import VelesError
from veles_lite.ops.graph import BOOL, FLOAT, DType, Node, Value
from veles_lite.ops.interpreter import evaluate
from veles_lite.ops.steps import Steps
from veles_lite.ops.subgraph import Subgraph
from veles_lite.ops.symbolic import Formula, Symbolic
from veles_lite.ops.views import Named
from veles_lite.transforms.batch_size import Linear
from veles_lite.transforms.free_batch import FreeGraph

OPSET = 20
_SIZE_OPERATORS = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "remainder": "Mod", "power": "Pow", "minimum": "Min",
    "maximum": "Max",
}  # fmt: skip
Input = str | ArrayLike
"""A name, or else a constant. Arrays of integers are int64 unless they are int32, and other numbers are floats of
the type of the node that is being written."""


@dataclass(frozen=True)
class Term:
    """A value in the ONNX graph. Its image operators want the channels first, so they stay there while they can."""

    name: str
    rank: int
    channels_first: bool = False

    def axis(self, ours: int) -> int:
        return ours if not self.channels_first or not ours else 1 if ours == self.rank - 1 else ours + 1


class UnwritableError(VelesError):
    def __init__(self, node: Node, what: str = "") -> None:
        super().__init__(f"ONNX has no operator for {what}{' in ' * bool(what)}{node.scope.owner or 'the loss'}.")


class Draft:
    def __init__(self, graph: FreeGraph, first_input: str) -> None:
        self.graph, self._first_input = graph, first_input
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.opsets: dict[str, int] = {}
        """Those of other domains than ONNX's own."""
        self.prefix = "input"
        """What names begin with."""
        self.terms: dict[Value, Term] = {}
        self.fixed: set[Value] = set()
        """The values that don't depend on the input, or on its free sizes."""
        self.depooled: set[Value] = set()
        """The offsets that are used."""
        self.choices: dict[Value, tuple[str, str]] = {}
        """For each pool's offsets, ONNX's indices and the pool's input."""
        self._transposed: dict[str, str] = {}
        self._names = itertools.count()
        self.floats = FLOAT
        """The float type of the node that is being written."""
        self._listed = {*graph.nodes}

    def write(self, nodes: Iterable[Node]) -> None:
        """Those of one graph or body, in order. The parts of an operation that is written whole are left out."""
        for node in filter(self._listed.__contains__, nodes):
            operands = self.graph.operands(node)
            free = any(map(is_free, self.graph.shapes[node.outputs[0]])) or self.graph.has_free_settings(node)
            if node.op.PURE and self.fixed.issuperset(operands) and not free:
                self.fixed.update(node.outputs)
            elif kind_of(node) not in WRITERS:
                raise UnwritableError(node, type(node.op).__name__)
            elif unshaped(node.outputs[0]) not in self.depooled:
                self.prefix = getattr(node.scope.owner, "path", "output" if self.nodes else "input")
                self.floats = next((x.dtype for x in (*node.outputs, *operands) if x.dtype.kind == "f"), FLOAT)
                terms = WRITERS[kind_of(node)](self, node, *operands)
                self.terms.update(zip(node.outputs, [terms] if isinstance(terms, Term) else terms, strict=False))

    def subgraph(self, body: Subgraph, inputs: Sequence[Value | DType]) -> GraphProto:
        """A type among the inputs stands for a scalar that ONNX passes, and that the body doesn't read."""
        around = self.nodes, self.terms, self._transposed, self.prefix
        self.nodes, self.terms, self._transposed = [], {**self.terms}, {**self._transposed}
        takes = []
        for given in inputs:
            name = self.new_name("parameter")
            if isinstance(given, Value):
                self.terms[given] = Term(name, given.ndim)
                takes.append(self._described(name, given))
            else:
                takes.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(given), []))
        self.write(body.nodes)
        gives = [self._described(self.node("Identity", self.last(y)), y) for y in body.results]
        graph = helper.make_graph(self.nodes, self.new_name("body"), takes, gives)
        self.nodes, self.terms, self._transposed, self.prefix = around
        return graph

    def new_name(self, kind: str) -> str:
        return f"{self.prefix}/{kind}_{next(self._names)}"

    def node(self, kind: str, *inputs: Input, **attributes: Any) -> str:
        return self.node_with(1, kind, *inputs, **attributes)[0]

    def node_with(self, outputs: int, kind: str, *inputs: Input, **attributes: Any) -> list[str]:
        name = self.new_name(kind)
        names = [given if isinstance(given, str) else self._constant(given) for given in inputs]
        results = [name, *(f"{name}:{place}" for place in range(1, outputs))]
        self.nodes.append(helper.make_node(kind, names, results, name, **attributes))
        return results

    def then(self, x: Value, kind: str, *inputs: Input, **attributes: Any) -> Term:
        """For an operator that keeps the layout."""
        return replace(self.term(x), name=self.node(kind, self.term(x).name, *inputs, **attributes))

    def known(self, value: Value) -> Values:
        if value not in self.fixed:
            raise UnwritableError(value.node, "weights that go by the size of the batch")
        return evaluate([value])[0].astype(stored_type(value.dtype), copy=False)

    def term(self, value: Value) -> Term:
        if value not in self.terms:
            if value not in self.fixed:
                raise UnwritableError(value.node, "a pool's offsets, other than to depool with,")
            self.terms[value] = Term(self._constant(self.known(value), stored_type(value.dtype)), value.ndim)
        return self.terms[value]

    def first(self, value: Value) -> str:
        return self.laid_out(value, channels_first=True)

    def last(self, value: Value) -> str:
        return self.laid_out(value, channels_first=False)

    def laid_out(self, value: Value, *, channels_first: bool) -> str:
        rank = value.ndim
        order = [0, rank - 1, *range(1, rank - 1)] if channels_first else [0, *range(2, rank), 1]
        if value in self.fixed and channels_first and rank > 2:
            return self._constant(self.known(value).transpose(order))
        if (term := self.term(value)).channels_first == channels_first or rank < 3:
            return term.name
        if term.name not in self._transposed:
            self._transposed[term.name] = self.node("Transpose", term.name, perm=order)
        return self._transposed[term.name]

    def permuted(self, value: Value, order: list[int]) -> Input:
        if value in self.fixed:
            return self.known(value).transpose(order)
        return self.node("Transpose", self.last(value), perm=order)

    def sizes(self, shape: Sequence[int | Linear]) -> Input:
        """As a tensor, in which the batch and the time of sequences are those that the graph is given."""
        if not any(map(is_free, shape)):
            return np.array(shape, np.int64)
        return self.node("Concat", *map(self._size, shape), axis=0)

    def shape_of(self, value: Value) -> Input:
        return self.sizes(self.graph.shapes[value])

    def number(self, line: Linear) -> str:
        """A tensor of one entry, computed from the size of the batch that the graph is given."""
        name, dtype = self.node("Shape", self._first_input, end=1), np.result_type(line.slope)
        if dtype.kind == "f":
            name = self.node("Cast", name, to=helper.np_dtype_to_tensor_dtype(self.floats))
        if line.slope != 1:
            name = self.node("Mul", name, np.array([line.slope], dtype))
        return self.node("Add", name, np.array([line.offset], dtype)) if line.offset else name

    def _described(self, name: str, value: Value) -> ValueInfoProto:
        sizes = [None if isinstance(size, Linear | Symbolic) else size for size in self.graph.shapes[value]]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(stored_type(value.dtype)), sizes)

    def _size(self, size: int | Linear) -> Input:
        if isinstance(size, Linear):
            return self.number(size)
        if not isinstance(size, Symbolic):
            return np.array([size])
        if isinstance(size, Formula):
            return self._formula(size)
        for value, term in self.terms.items():
            for axis in (term.axis(axis) for axis, own in enumerate(value.shape) if own is size):
                return self.node("Shape", term.name, start=axis, end=axis + 1)
        if not isinstance(size, Steps) or size.formula is None:
            raise VelesError("The network can't be exported, since it takes the time of a value that it doesn't use.")
        return self._formula(size.formula)

    def _formula(self, size: Formula) -> str:
        first, second = map(self._size, size.operands)
        if size.function != "floor_divide":
            return self.node(_SIZE_OPERATORS[size.function], first, second)
        return self.node("Div", self.node("Sub", first, self.node("Mod", first, second)), second)

    def _constant(self, given: ArrayLike, dtype: DType | None = None) -> str:
        kept = isinstance(given, np.ndarray | np.generic) and given.dtype.kind in "iub"
        values = np.asarray(given, dtype or (None if kept else self.floats))
        self.constants.append(numpy_helper.from_array(values, f"{self.prefix}/constant_{len(self.constants)}"))
        return self.constants[-1].name


def is_free(size: int | Linear) -> bool:
    """Whether a size goes by the batch or by the time of sequences."""
    return isinstance(size, Linear | Symbolic)


def stored_type(dtype: DType) -> DType:
    """Runtimes have few operators for narrow integers, so those are int32."""
    return dtype if dtype == BOOL or dtype.itemsize >= 4 else np.dtype(np.int32)


Writer = Callable[..., Term | Sequence[Term]]
"""It gets the draft, the node, and the node's operands. It gives the term of the first output, or those of all."""
WRITERS: dict[object, Writer] = {}
"""By the class of an operation, or the name of a composed one."""


def kind_of(node: Node) -> object:
    return node.op.name if isinstance(node.op, Named) and node.op.name in WRITERS else type(node.op)


def writes(*kinds: Hashable) -> Callable[[Writer], Writer]:
    def register(write: Writer) -> Writer:
        WRITERS.update(dict.fromkeys(kinds, write))
        return write

    return register
