"""The pass that splits complex values into their real and imaginary parts, so that no kernel knows of them.

A complex array is loaded and stored as real numbers with a last axis of two, which is numpy's layout.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from veles_lite.array import Values
from veles_lite.compiler.complex_arithmetic import FUNCTIONS, Parts, product
from veles_lite.compiler.fourier import FourierOfParts, pass_lengths
from veles_lite.compiler.graph import Graph, unmarked_copy
from veles_lite.devices.device import Target
from veles_lite.ops.assembly import stack
from veles_lite.ops.control.branches import Cond
from veles_lite.ops.control.nesting import Control
from veles_lite.ops.control.repeating import While
from veles_lite.ops.control.scanning import Scan
from veles_lite.ops.dtypes import real_type
from veles_lite.ops.elementwise import Elementwise, cast, from_parts
from veles_lite.ops.fourier import Fourier, RealFourier
from veles_lite.ops.graph import DType, Node, Operation, Type, Value, ancestors, emit, scoped
from veles_lite.ops.leaves import Constant, Load, Scalar, Store, constant
from veles_lite.ops.products import MatMul
from veles_lite.ops.reductions import Reduce, product_in_pairs
from veles_lite.ops.slicing import Assemble
from veles_lite.ops.subgraph import Subgraph, nodes_between, parameter
from veles_lite.ops.views import Named, Reshape, with_shape

Split = Value | Parts


def split_complex(graph: Graph, target: Target | None) -> Graph:
    if not _has_complex(graph.nodes):
        return graph
    splitter = _Splitter(target, {})
    splitter.run(graph.nodes)
    labels = {array: own for array, value in graph.labels.items() if isinstance(own := splitter.new.get(value), Value)}
    return Graph(splitter.stores, labels)


def in_real_numbers(node: Node) -> Sequence[Value]:
    """The real outputs of a node, computed anew from the real values that its complex inputs follow from."""
    nodes = ancestors([node], lambda value: value.dtype.kind != "c")
    splitter = _Splitter(None, {x: x for own in nodes for x in own.inputs if x.dtype.kind != "c"})
    splitter.run(nodes)
    return _flat(splitter.new[y] for y in node.outputs)


def viewed_as(values: Values, dtype: DType) -> Values:
    """For the host: a complex array as the pairs that its value has become, or the other way."""
    if (values.dtype.kind == "c") == (dtype.kind == "c"):
        return values
    return np.ascontiguousarray(values).view(dtype)


class _Splitter:
    def __init__(self, target: Target | None, given: dict[Value, Split]) -> None:
        self._target, self.new = target, given
        self.stores: list[Node] = []
        self._users: defaultdict[Value, list[Node]] = defaultdict(list)

    def run(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            for value in node.inputs:
                self._users[value].append(node)
        for node in nodes:
            with scoped(node.scope):
                outputs = self._outputs(node, [self.new[value] for value in node.inputs])
            for old, new in zip(node.outputs, outputs, strict=True):
                self.new.setdefault(old, new)

    def _outputs(self, node: Node, inputs: Sequence[Split]) -> Sequence[Split]:
        op = node.op
        if isinstance(op, Store):
            self.stores.append(Node(op, [x if isinstance(x, Value) else _pairs(x) for x in inputs], ()))
            return ()
        if not _has_complex([node]):
            return unmarked_copy(node, _flat(inputs))
        if isinstance(op, Control):
            return self._control(node, op, inputs)
        if isinstance(op, Fourier | RealFourier):
            return [self._fourier(node, op, inputs[0])]
        if isinstance(op, Reduce) and op.kind == "prod":
            return [self._instead(node, product_in_pairs(node.inputs[0], op.axes))]
        if isinstance(op, Elementwise):
            return [FUNCTIONS[op.name](*inputs) if op.name in FUNCTIONS else _cast(inputs[0], node.outputs[0])]
        if node.outputs[0].dtype.kind != "c":  # a print, which the host runs
            return unmarked_copy(node, [x if isinstance(x, Value) else from_parts(*x.both) for x in inputs])
        return [_parts(node, inputs)]

    def _instead(self, node: Node, composed: Value) -> Split:
        """For an output that other operations on the node's inputs give too."""
        self._users[composed] = self._users[node.outputs[0]]
        self.run(nodes_between(node.inputs, [composed]))
        return self.new[composed]

    def _control(self, node: Node, op: Control, inputs: Sequence[Split]) -> Sequence[Split]:
        """Each complex input and output becomes two."""

        def count(values: Sequence[Value]) -> int:
            return len(_split_types(values))

        match op:
            case Scan():
                carries, xs, _ = op.split(node.inputs)
                op = replace(op, body=self._subgraph(op.body), carries=count(carries), sequences=count(xs))
            case While():
                test, body = map(self._subgraph, op.subgraphs)
                op = replace(op, test=test, body=body, carries=count(node.outputs))
            case Cond():
                op = Cond(*map(self._subgraph, op.subgraphs))
        return _regrouped(Node(op, _flat(inputs), _split_types(node.outputs)).outputs, node.outputs)

    def _subgraph(self, old: Subgraph) -> Subgraph:
        inputs = [parameter(*own) for own in _split_types(old.inputs)]
        inner = _Splitter(self._target, dict(zip(old.inputs, _regrouped(inputs, old.inputs), strict=True)))
        inner.run(old.nodes)
        return Subgraph((*inputs,), (*_flat(inner.new[y] for y in old.results),))

    def _fourier(self, node: Node, op: Fourier | RealFourier, x: Split) -> Split:
        (old,), (y,) = node.inputs, node.outputs
        if isinstance(op, Fourier):
            axis, shape = y.ndim + op.axis, y.padded_shape
            space = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        else:
            space = math.prod(y.padded_shape[:-1]), op.length // 2, 1
            if self._target is None or len(pass_lengths(self._target, space[1], space[0])) > 1:
                return self._instead(node, *op.composed(node, old))
        if isinstance(x, Value) or x.pairs is not None:
            inputs, reads_pairs = [x if isinstance(x, Value) else _pairs(x)], True
        else:
            inputs, reads_pairs = [part for part in x[:2] if part is not None], False
        split, part = FourierOfParts(op, space, reads_pairs), (y.padded_shape, real_type(y.dtype))
        if y.dtype.kind == "f":
            return emit(split, inputs, *part)
        if self._is_stored(y):
            return _from_pairs(emit(split, inputs, (*y.padded_shape, 2), part[1]))
        real, imaginary = Node(split, inputs, [part, part]).outputs
        return Parts(real, imaginary)

    def _is_stored(self, y: Value) -> bool:
        views = (user.outputs[0] for user in self._users[y] if isinstance(user.op, Reshape | Named))
        return any(isinstance(user.op, Store) for user in self._users[y]) or any(map(self._is_stored, views))


def _parts(node: Node, inputs: Sequence[Split]) -> Parts:
    """Of a complex result that is no elementwise function."""
    op, shape, dtype = node.op, node.outputs[0].padded_shape, real_type(node.outputs[0].dtype)
    numbers, indices = [x for x in inputs if isinstance(x, Parts)], [x for x in inputs if isinstance(x, Value)]

    def applied(op: Operation, *parts: Value) -> Value:
        return emit(op, [*parts, *indices], shape, dtype)

    match op:
        case Load():
            return _from_pairs(emit(op, (), (*shape, 2), dtype))
        case Scalar():  # which is always real
            return Parts(applied(op), None)
        case Constant():
            return Parts(*(constant(np.array(part, dtype), dtype) for part in (op.values.real, op.values.imag)))
        case Named():
            return numbers[0]
        case Reshape() if numbers[0].pairs is not None:
            return _from_pairs(with_shape(numbers[0].pairs, (*shape, 2)))
        case MatMul():
            return product(numbers[0], numbers[1], lambda a, b: applied(op, a, b))
        case Assemble():
            reals, imaginaries = zip(*(x.both for x in numbers), strict=True)
            return Parts(applied(op, *reals), applied(replace(op, fill=0.0), *imaginaries))
    return numbers[0].mapped(lambda part: applied(op, part))


def _cast(x: Split, y: Value) -> Split:
    dtype = real_type(y.dtype)
    if isinstance(x, Value):
        return Parts(cast(x, dtype), None)
    return x.mapped(lambda part: cast(part, dtype))


def _has_complex(nodes: Iterable[Node]) -> bool:
    return any(
        any(value.dtype.kind == "c" for value in (*node.inputs, *node.outputs))
        or (isinstance(node.op, Control) and any(_has_complex(body.nodes) for body in node.op.subgraphs))
        for node in nodes
    )


def _from_pairs(pairs: Value) -> Parts:
    return Parts(pairs[..., 0], pairs[..., 1], pairs)


def _pairs(x: Parts) -> Value:
    return stack(x.both, -1) if x.pairs is None else x.pairs


def _flat(values: Iterable[Split]) -> list[Value]:
    return [part for x in values for part in ([x] if isinstance(x, Value) else x.both)]


def _split_types(values: Iterable[Value]) -> list[Type]:
    return [(x.padded_shape, real_type(x.dtype)) for x in values for _ in range(1 + (x.dtype.kind == "c"))]


def _regrouped(flat: Iterable[Value], like: Iterable[Value]) -> list[Split]:
    parts = iter(flat)
    return [Parts(next(parts), next(parts)) if x.dtype.kind == "c" else next(parts) for x in like]
