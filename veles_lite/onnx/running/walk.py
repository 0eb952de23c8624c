"""Going through a graph node by node. What follows from constants and shapes is computed, and the rest is traced."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper

from veles_lite.array import Values
from veles_lite.errors import VelesError, shape_text
from veles_lite.limits import allowance_for, bounded
from veles_lite.onnx.file import MOST_NODES, File, Graph, Node, read_function
from veles_lite.onnx.refusals import MisfitError, NeedsValuesError, RefusalError, UnsupportedError, require_room
from veles_lite.onnx.running.calls import OPERATORS, Call, Learning
from veles_lite.onnx.running.decisions import HostStep
from veles_lite.onnx.running.operators.quantization import quantized_weights
from veles_lite.onnx.running.reference import by_the_reference
from veles_lite.onnx.running.support import is_foldable, unsupported_features
from veles_lite.onnx.running.tensors import Labels, Maps, Tensor, as_traced, is_constant
from veles_lite.ops.context import unchecked_indices
from veles_lite.ops.cost import require_affordable
from veles_lite.ops.dtypes import traced_type
from veles_lite.ops.graph import Value, ancestors, emit
from veles_lite.ops.interpreter import evaluate
from veles_lite.ops.leaves import Constant
from veles_lite.ops.views import named

_MOST_DECIDING = 64
MISFITS = (VelesError, ValueError, RuntimeError, LookupError, TypeError, AttributeError, ArithmeticError)


@dataclass
class Folded:
    """What follows from a file's constants alone. All its traces share one copy."""

    results: dict[Node, tuple[Values, ...]] = field(default_factory=dict)
    arrays: dict[int, Constant | None] = field(default_factory=dict)
    """By the id of each such array, the operation that stands for it once one does."""


class GraphWalk:
    """One trace of a file. `inputs` and `weights` are by name."""

    def __init__(
        self,
        file: File,
        inputs: Mapping[str, Tensor],
        weights: Mapping[str, Value],
        folded: Folded,
        differentiated: bool = False,
        learning: Learning | None = None,
    ) -> None:
        self._given_count = file.elements + sum(x.size for x in inputs.values())
        self.room = allowance_for(self._given_count).values
        self.differentiated, self.learning = differentiated, learning
        self.checks: list[tuple[Value, str]] = []
        self.counts: dict[Value, int] = {}
        self.has_compiled_bodies = self.prefers_unrolling = False
        self.host_steps: list[HostStep] | None = None
        """If it is a list, it gets the nodes that give constants."""
        self.probes: dict[str, Value | None] = {}
        """It gets the tensors of these names, each as a value that no pattern and no transpose passes by."""
        self._file, self._inputs, self._weights, self._folded = file, inputs, weights, folded
        self._steps = self._host_elements = 0
        self._lifted: dict[int, tuple[Values, Value]] = {}
        self._quantized_weights = quantized_weights(file.graph)
        self._bodies: dict[object, Graph] = {}
        for values in file.graph.constants.values():
            folded.arrays.setdefault(id(values), None)

    def outputs(self, names: Sequence[str]) -> list[Tensor]:
        try:
            return self._outputs(names)
        except UnsupportedError as error:
            if isinstance(error, NeedsValuesError) or not self.has_compiled_bodies:
                raise
            # A shape may follow from what a loop has counted, which is known only if the loop is unrolled.
            self.checks, self.prefers_unrolling = [], True
            if self.learning:
                self.learning.moved.clear()
            try:
                return self._outputs(names)
            except MisfitError:
                raise error from None

    def _outputs(self, names: Sequence[str]) -> list[Tensor]:
        scope = {**self._file.graph.constants, **self._weights, **self._inputs}
        results = self._through(self._file.graph, scope, names)
        if any(y is None for y in results):
            raise UnsupportedError(["an output without a value"])
        try:
            self._require_room(traced_in(results))
        except RefusalError as refusal:
            raise UnsupportedError([f"a step {refusal}"]) from None
        if self.has_compiled_bodies:  # which bounds their turns, in training too
            given = {*traced_in([*self._inputs.values(), *self._weights.values()])}
            nodes = ancestors((y.node for y in traced_in(results) if y not in given), given.__contains__)
            with bounded(self._given_count):
                require_affordable(nodes)
        return results

    def subgraph(self, graph: Graph, inputs: Sequence[Tensor], outer: Mapping[str, Tensor]) -> list[Tensor]:
        self._count_a_step()
        own = graph.constants | dict(zip(graph.inputs, inputs, strict=True))
        return self._through(graph, ChainMap(own, outer), graph.outputs)  # type: ignore[arg-type]

    def as_traced(self, tensor: Tensor) -> Value:
        if not is_constant(tensor):
            return as_traced(tensor)
        if (key := id(tensor)) not in self._lifted:
            shared = self._folded.arrays.get(key)
            value = as_traced(tensor) if shared is None else emit(shared, (), tensor.shape, traced_type(tensor.dtype))
            if key in self._folded.arrays and isinstance(value.node.op, Constant):
                self._folded.arrays[key] = value.node.op
            self._lifted[key] = tensor, value
        return self._lifted[key][1]

    def known(self, tensor: Tensor, what: str) -> Any:
        if is_constant(tensor):
            return tensor
        nodes = {*ancestors([as_traced(tensor).node])}
        sources = {name: x for name, x in self._inputs.items() if not is_constant(x) and x.node in nodes}
        if sources and all(x.ndim < 2 and x.size <= _MOST_DECIDING for x in sources.values()):
            raise NeedsValuesError([*sources])
        raise RefusalError(f"whose {what} the data decides")

    def require(self, holds: Value, complaint: str) -> None:
        self.checks.append((holds, complaint))

    @contextmanager
    def own_checks(self) -> Iterator[list[tuple[Value, str]]]:
        around, self.checks = self.checks, []
        try:
            yield self.checks
        finally:
            self.checks = around

    def _through(self, graph: Graph, scope: MutableMapping[str, Tensor], outputs: Sequence[str]) -> list[Tensor]:
        """A node whose inputs are lacking is passed over, so that one refusal causes no others."""
        (nodes, used), refusals = graph.needed(outputs), list[str]()
        for node in nodes:
            if refusals and not all(name in scope for name in node.reads):
                continue
            inputs = [scope[name] if name else None for name in node.inputs]
            call = Call(node, inputs, [name in used for name in node.outputs], self, scope)
            try:
                results = self._results(call, shared=graph is self._file.graph)
                if len(results) < len(node.outputs) and any(call.wanted[len(results) :]):
                    raise RefusalError(f"with {len(node.outputs)} outputs")
                scope.update((name, y) for name, y in zip(node.outputs, results, strict=False) if name)
                for name in self.probes.keys() & node.outputs if graph is self._file.graph else ():
                    scope[name] = self.probes[name] = named(as_traced(scope[name]), "probe")
            except (NeedsValuesError, MisfitError):
                raise
            except UnsupportedError as error:
                refusals += error.reasons
            except RefusalError as refusal:
                refusals.append(f"{node.kind} {refusal}")
            except MISFITS as error:
                shapes = " and ".join(shape_text(x.shape) for x in call.inputs if hasattr(x, "shape"))
                why = str(error.args[0] if error.args else type(error).__name__).splitlines()[0].rstrip(". ")
                raise MisfitError(f"its {node} can't take inputs of {shapes or 'nothing'}: {why}.") from None
        if refusals:
            raise UnsupportedError(refusals)
        return [scope[name] for name in outputs]

    def _results(self, call: Call, shared: bool) -> tuple[Tensor, ...]:
        self._count_a_step()
        if call.node in self._folded.results:
            return self._folded.results[call.node]
        given = [call.scope[name] for name in call.node.reads]
        constant = all(x is None or is_constant(x) for x in given)
        constant &= not (shared and self._quantized_weights.intersection(call.node.outputs))
        constant &= not (self.learning and call.node.kind == "Dropout")
        with np.errstate(all="ignore"):
            made = self._computed(call, constant)
        results = tuple(self._settled(y, constant) for y in (made if isinstance(made, tuple) else [made]))
        if self.host_steps is not None and all(map(is_constant, results)):
            self.host_steps.append(HostStep(call.node.kind, [*filter(is_constant, call.inputs)], results))
        if shared and all(id(x) in self._folded.arrays for x in given) and all(map(is_constant, results)):
            self._folded.results[call.node] = results
            for values in results:
                self._folded.arrays.setdefault(id(values), None)
        return results

    def _computed(self, call: Call, constant: bool) -> Any:
        node = call.node
        if reasons := unsupported_features(node):
            if constant and is_foldable(node):
                return by_the_reference(node, call.inputs, self.room)
            raise UnsupportedError(reasons)
        if node.body is None and node.kind in OPERATORS:
            with unchecked_indices():  # `Call.indices` checks them
                return OPERATORS[node.kind].compute(call)
        body = node.body or self._standard_body(call)
        scope = {name: call[place] for place, name in enumerate(body.inputs)}
        wanted = [name for name, wanted in zip(body.outputs, call.wanted, strict=False) if wanted]
        try:
            found = dict(zip(wanted, self._through(body, scope, wanted), strict=True))
        except NeedsValuesError:
            raise
        except UnsupportedError as error:
            raise UnsupportedError(f"{reason}, in {node.kind}" for reason in error.reasons) from None
        return tuple(map(found.get, body.outputs))

    def _standard_body(self, call: Call) -> Graph:
        schema: Any = call.node.schema
        types = [_type_proto(x).SerializeToString() for x in call.inputs]
        if (key := (call.node, *types)) not in self._bodies:
            fixed = schema.has_function
            versions = schema.function_opset_versions if fixed else schema.context_dependent_function_opset_versions
            version = max((own for own in versions if own <= call.node.opset), default=min(versions))
            if fixed:
                text = schema.get_function_with_opset_version(version)
            else:
                node = call.node.proto.SerializeToString()
                text = schema.get_context_dependent_function_with_opset_version(version, node, types)
            if not text:
                raise RefusalError("with these attributes and types")
            self._bodies[key] = read_function(onnx.FunctionProto.FromString(text), call.node)
        return self._bodies[key]

    def _settled(self, y: Tensor, constant: bool) -> Tensor:
        y = np.asarray(y) if isinstance(y, np.generic) else y
        if isinstance(y, Value) and constant:
            self._require_room([y])
            y = np.array(evaluate([y])[0])
        if isinstance(y, Value | np.ndarray):
            require_room(y.shape, self.room)
        if is_constant(y) and y.flags.owndata and id(y) not in self._folded.arrays:
            self._host_elements += y.size
            require_room([self._host_elements], self.room)
        return y

    def _require_room(self, values: Iterable[Value]) -> None:
        for node in ancestors(value.node for value in values):
            require_room(node.outputs[0].shape, self.room)

    def _count_a_step(self) -> None:
        self._steps += 1
        if self._steps > MOST_NODES:
            raise MisfitError(f"with its loops unrolled, it has over {MOST_NODES:,} nodes.")


def traced_in(tensors: Iterable[Tensor]) -> list[Value]:
    """The traced values that these outputs are made of."""
    found: list[Value] = []
    for y in tensors:
        inner = [y.places] if isinstance(y, Labels) else [y.rows] if isinstance(y, Maps) else y
        found += traced_in(inner) if isinstance(inner, list) else [y] * isinstance(y, Value)
    return found


def _type_proto(x: Tensor) -> onnx.TypeProto:
    if not isinstance(x, Value | np.ndarray):
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), [*map(int, x.shape)])
