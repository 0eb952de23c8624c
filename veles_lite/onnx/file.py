"""An ONNX model as plain data. Whatever is damaged shows here, as one clear line."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from veles_lite.array import Shape, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.graph import DType

MOST_NODES, _DEEPEST = 200_000, 24


@dataclass(frozen=True, eq=False)
class Node:
    kind: str
    """With its domain before it, unless that is ONNX's own."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    """With the defaults of its operator set."""
    opset: int
    opsets: Mapping[str, int]
    """Those of the graph around it, by domain."""
    proto: NodeProto
    schema: onnx.defs.OpSchema | None
    body: Graph | None
    """If it calls one of the file's functions."""

    @cached_property
    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    @cached_property
    def reads(self) -> list[str]:
        """Its inputs, and what its subgraphs take from around it."""
        return [*filter(None, self.inputs), *(name for graph in self.subgraphs for name in graph.captured)]

    def __getstate__(self) -> dict[str, Any]:
        """A schema can't be pickled, so it goes by its name."""
        schema = self.schema
        return vars(self) | {"schema": schema and (schema.name, schema.since_version, schema.domain)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, schema=state["schema"] and _schema(*state["schema"])[0])

    def __str__(self) -> str:
        return f"{self.kind} node {self.proto.name or next(filter(None, self.outputs), '')!r}"


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: list[Node]
    inputs: list[str]
    outputs: list[str]
    constants: dict[str, Values] = field(default_factory=dict)
    captured: list[str] = field(default_factory=list)
    """The names that it takes from the graphs around it."""

    def needed(self, outputs: Iterable[str]) -> tuple[list[Node], set[str]]:
        """The nodes that lead to these values, and all the names that are used on the way."""
        names, nodes = {*outputs}, []
        for node in reversed(self.nodes):
            if names.intersection(node.outputs):
                nodes.append(node)
                names.update(node.reads)
        return nodes[::-1], names

    @cached_property
    def with_bodies(self) -> list[Graph]:
        """Itself, and then those of its loops and branches, at any depth."""
        return [self, *(own for node in self.nodes for inner in node.subgraphs for own in inner.with_bodies)]

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}


@dataclass(frozen=True)
class Port:
    """An input or an output, as the file declares it."""

    dtype: DType | None
    """None if it is no tensor, or the file doesn't say."""
    shape: tuple[int | None, ...] | None
    """With None for a free size."""

    def __str__(self) -> str:
        return "×".join("?" if size is None else str(size) for size in self.shape or ()) or "a scalar"


@dataclass(frozen=True, eq=False)
class File:
    graph: Graph
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    held: dict[str, Shape]
    """The initializers whose values are kept apart from it."""
    producer: str

    @cached_property
    def elements(self) -> int:
        literals = (value for node in self.graph.nodes for value in node.attributes.values())
        arrays = [*self.graph.constants.values(), *(value for value in literals if isinstance(value, np.ndarray))]
        return sum(array.size for array in arrays) + sum(map(math.prod, self.held.values()))


def read_file(model: ModelProto, *, apart: bool = False) -> File:
    """With `apart`, an initializer may have its values elsewhere."""
    if not model.graph.output or not model.opset_import:
        raise BadFormatError("it is empty or truncated: it has no graph, or no operator set.")
    external = (tensor for tensor in model.graph.initializer if tensor.data_location == TensorProto.EXTERNAL)
    held = {tensor.name: tuple(tensor.dims) for tensor in external if apart}
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    graph = _Parser(functions).graph(model.graph, _opsets(model.opset_import), {}, (), held)
    inputs = {given.name: _port(given) for given in model.graph.input if given.name in graph.inputs}
    return File(graph, inputs, {given.name: _port(given) for given in model.graph.output}, held, model.producer_name)


def read_function(function: onnx.FunctionProto, call: Node) -> Graph:
    """One of ONNX's own, with the attributes of this call."""
    assert call.schema is not None
    defaults = {name: own.default_value for name, own in call.schema.attributes.items() if own.default_value.type}
    given = defaults | {attribute.name: attribute for attribute in call.proto.attribute}
    return _Parser({}).function(function, call.opsets, given)


def dtype_of(code: int) -> DType:
    try:
        return helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise BadFormatError(f"it is damaged: {code} is no type of ONNX's.") from None


class _Parser:
    def __init__(self, functions: Mapping[tuple[str, str, str], onnx.FunctionProto]) -> None:
        self._functions, self._nodes, self._depth = functions, 0, 0

    def graph(
        self,
        proto: GraphProto,
        opsets: Mapping[str, int],
        bound: Mapping[str, AttributeProto],
        outer: Collection[str],
        held: Collection[str] = (),
    ) -> Graph:
        if proto.sparse_initializer:
            raise BadFormatError("it has sparse initializers, which veles-lite doesn't read.")
        _require_text(part.name for parts in (proto.input, proto.output, proto.initializer) for part in parts)
        constants = {tensor.name: values_of(tensor) for tensor in proto.initializer if tensor.name not in held}
        inputs = [given.name for given in proto.input if given.name not in constants and given.name not in held]
        outputs, own = [given.name for given in proto.output], {*inputs, *constants, *held}
        nodes = self._sorted(proto.node, opsets, bound, {*outer, *own}, outputs)
        own.update(name for node in nodes for name in node.outputs)
        used = dict.fromkeys([*(name for node in nodes for name in node.reads), *outputs])
        return Graph(nodes, inputs, outputs, constants, [name for name in used if name not in own])

    def function(
        self, proto: onnx.FunctionProto, opsets: Mapping[str, int], given: Mapping[str, AttributeProto]
    ) -> Graph:
        bound = {attribute.name: attribute for attribute in proto.attribute_proto} | dict(given)
        nodes = self._sorted(proto.node, {**opsets, **_opsets(proto.opset_import)}, bound, {*proto.input}, [])
        return Graph(nodes, [*proto.input], [*proto.output])

    def _sorted(
        self,
        protos: Iterable[NodeProto],
        opsets: Mapping[str, int],
        bound: Mapping[str, AttributeProto],
        names: set[str],
        outputs: list[str],
    ) -> list[Node]:
        self._depth += 1
        nodes = []
        for proto in protos:
            self._nodes += 1
            if self._nodes > MOST_NODES or self._depth > _DEEPEST:
                raise BadFormatError(f"it has over {MOST_NODES:,} nodes, or nests over {_DEEPEST} graphs or functions.")
            nodes.append(node := self._node(proto, opsets, bound, names))
            for name in (name for name in node.inputs if name and name not in names):
                raise BadFormatError(
                    f"it is damaged or unsorted: its {node} takes {name!r}, which nothing before it gives."
                )
            if node.schema and not node.body and not node.schema.min_input <= len(node.inputs) <= node.schema.max_input:
                raise BadFormatError(f"it is damaged: its {node} has {len(node.inputs)} inputs.")
            names.update(node.outputs)
        for name in (name for name in outputs if not name or name not in names):
            raise BadFormatError(f"it is damaged: nothing gives its output {name!r}.")
        self._depth -= 1
        return nodes

    def _node(
        self, proto: NodeProto, opsets: Mapping[str, int], bound: Mapping[str, AttributeProto], names: set[str]
    ) -> Node:
        _require_text([proto.domain, proto.op_type, *proto.input, *proto.output, *(a.name for a in proto.attribute)])
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        given = {own.name: bound.get(own.ref_attr_name) if own.ref_attr_name else own for own in proto.attribute}
        present = {name: attribute for name, attribute in given.items() if attribute is not None}
        if any(own.ref_attr_name for own in proto.attribute):
            proto = helper.make_node(proto.op_type, proto.input, proto.output, proto.name, domain=domain)
            for name, attribute in present.items():
                proto.attribute.append(attribute)
                proto.attribute[-1].name = name
        function = self._functions.get((proto.domain, proto.op_type, proto.overload))
        schema, defaults = _schema(proto.op_type, min(max(0, opset := opsets.get(domain, 1)), 2**20), domain)
        attributes = dict(defaults)
        for name, own in present.items():
            attributes[name] = self.graph(own.g, opsets, bound, names) if own.type == own.GRAPH else _value(own)
        kind = f"{domain}.{proto.op_type}" if domain else proto.op_type
        body = None if function is None else self.function(function, opsets, present)
        return Node(kind, tuple(proto.input), tuple(proto.output), attributes, opset, opsets, proto, schema, body)


@cache
def _schema(name: str, opset: int, domain: str) -> tuple[onnx.defs.OpSchema | None, dict[str, Any]]:
    try:
        schema = onnx.defs.get_schema(name, opset, domain)
    except onnx.defs.SchemaError:
        return None, {}
    return schema, {key: _value(own.default_value) for key, own in schema.attributes.items() if own.default_value.type}


def _require_text(names: Iterable[object]) -> None:
    """protobuf gives bytes for what is no UTF-8."""
    for name in (name for name in names if not isinstance(name, str)):
        raise BadFormatError(f"it is damaged: the name {name!r:.60} is no text.")


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if own.domain == "ai.onnx" else own.domain: own.version for own in imports}


def _value(attribute: AttributeProto) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(plain, value)]
        if isinstance(value, TensorProto):
            return values_of(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    try:
        return plain(helper.get_attribute_value(attribute))
    except ValueError:
        raise BadFormatError(f"it is damaged: its attribute {attribute.name!r} has no value.") from None


def values_of(tensor: TensorProto) -> Values:
    # Reading it would open whichever file it names.
    if tensor.data_location == TensorProto.EXTERNAL:
        raise BadFormatError(f"its tensor {tensor.name!r} is in a data file that wasn't loaded.")
    try:
        # ByteSize copies the data. For floats, nothing is allocated by the shape, so numpy's own check will do.
        is_too_short = tensor.data_type != TensorProto.FLOAT and math.prod(tensor.dims) > 8 * tensor.ByteSize()
        if min(tensor.dims, default=0) < 0 or is_too_short:
            raise ValueError
        return numpy_helper.to_array(tensor)
    except (ValueError, LookupError, TypeError):
        raise BadFormatError(
            f"it is damaged: the data of its tensor {tensor.name!r} doesn't fit its type and its shape, "
            f"{shape_text(tensor.dims)}."
        ) from None


def _port(given: onnx.ValueInfoProto) -> Port:
    tensor = given.type.tensor_type
    return Port(
        dtype_of(tensor.elem_type) if tensor.elem_type else None,
        tuple(_sizes(tensor.shape)) if tensor.HasField("shape") else None,
    )


def _sizes(shape: onnx.TensorShapeProto) -> Iterator[int | None]:
    """Some exporters write 0 or -1 for a free size."""
    return (axis.dim_value if axis.dim_value > 0 else None for axis in shape.dim)
