"""A capture's form in a snapshot: JSON, in which each object has one key that says what it stands for."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np

from veles_lite import limits
from veles_lite.errors import BadFormatError, distrusting
from veles_lite.torch.modules.captures import Capture, Example, Variant, size_name
from veles_lite.torch.modules.sizes import FUNCTIONS, Expression
from veles_lite.torch.operators.table import has_operator
from veles_lite.torch.replay import Graph, Ref, Step
from veles_lite.trees import leaves_of

_LATER = "perhaps of a later version of veles-lite"
_NONE = type(None)
_FIELDS: dict[type, tuple[Any, ...]] = {
    Capture: (dict, list, list, dict, list, bool),
    Example: (list, str),
    Variant: (Graph, list, list, (int, list, dict), list),
    Graph: (list, list, object, dict),
    Step: (str, str, list, dict, (str, list, _NONE), (Graph, _NONE)),
    Ref: (str,),
}
_KINDS = {kind.__name__: kind for kind in _FIELDS}


def to_bytes(capture: Capture) -> bytes:
    return json.dumps(_tagged(capture), separators=(",", ":")).encode()


def from_bytes(text: bytes, has_array: Callable[[str], bool]) -> Capture:
    with distrusting("its graph is damaged"):
        capture = json.loads(text, object_hook=_untagged)
        _require(isinstance(capture, Capture), "it is no captured module")
        _check_capture(capture, has_array)
    assert isinstance(capture, Capture)
    return capture


def _tagged(item: Any) -> Any:
    if is_dataclass(item):
        return {type(item).__name__: [_tagged(field) for field in vars(item).values()]}
    if isinstance(item, Mapping):
        return {"dict": [[key, _tagged(part)] for key, part in item.items()]}
    if isinstance(item, np.ndarray):
        return {"array": [item.dtype.name, item.shape, _tagged(item.ravel().tolist())]}
    if isinstance(item, complex):
        return {"complex": [item.real, item.imag]}
    return [*map(_tagged, item)] if isinstance(item, list | tuple) else item


def _untagged(tagged: dict[str, Any]) -> Any:
    ((kind, content),) = tagged.items()
    if kind == "dict":
        _require(all(isinstance(key, str) for key, _ in content), "a key is no text")
        return dict(content)
    if kind == "array":
        dtype, shape, numbers = content
        _require(all(isinstance(number, int | float | complex) for number in numbers), "a constant holds no numbers")
        return np.array(numbers, _number_type(dtype)).reshape(shape)
    if kind == "complex":
        return complex(*content)
    _require(kind in _KINDS, f"it holds a {kind!r}, {_LATER}")
    types = _FIELDS[_KINDS[kind]]
    _require(len(content) == len(types) and all(map(isinstance, content, types)), f"a {kind} has other fields")
    return _KINDS[kind](*content)


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise BadFormatError(f"its graph is damaged: {fault}.")


def _number_type(name: str) -> np.dtype[Any]:
    _require(isinstance(name, str) and np.dtype(name).kind in "biufc", f"{name!r} is no type of numbers")
    return np.dtype(name)


def _check_capture(capture: Capture, has_array: Callable[[str], bool]) -> None:
    _require(capture.inputs and capture.training and capture.evaluation, "it lacks its inputs or a mode")
    sizes = {size_name(name, axis) for name, example in capture.inputs.items() for axis in range(len(example.shape))}
    for example in capture.inputs.values():
        _number_type(example.dtype)
    named = [*capture.state_dict.values(), *capture.running]
    for variant in (*capture.training, *capture.evaluation):
        named += (*variant.reads, *variant.writes)
        _check_variant(variant, len(capture.inputs))
        for condition in variant.conditions:
            _check_expression(condition, sizes)
    for name in named:
        _require(has_array(name), f"it needs the array {name!r}, which is missing")


def _check_variant(variant: Variant, inputs: int) -> None:
    graph = variant.graph
    _require(len(graph.inputs) == inputs + len(variant.reads), "it has another number of inputs")
    _require(all(isinstance(output, Ref) for output in graph.outputs), "an output is no tensor")
    places = sorted(place for place in leaves_of(variant.results) if place is not None)
    _require(places == [*range(len(graph.outputs) - len(variant.writes))], "it has another number of results")
    _check_graph(graph, depth=0)


def _check_graph(graph: Graph, depth: int) -> None:
    limits.require_depth(depth)
    _require(all(isinstance(values, np.ndarray) for values in graph.constants.values()), "a constant is no array")
    known = {*graph.inputs, *graph.constants}
    for step in graph.steps:
        _check_operands([step.args, step.kwargs], known)
        _require(step.name not in known, f"it makes {step.name} twice")
        known.add(step.name)
        for name in leaves_of(step.dtypes):
            if name is not None:
                _number_type(name)
        if step.body is not None:
            _check_graph(step.body, depth + 1)
        else:
            _require(has_operator(step.operator), f"it has the operator {step.operator!r}, {_LATER}")
    _check_operands(graph.outputs, known)


def _check_operands(operands: Any, known: Collection[str]) -> None:
    for operand in leaves_of(operands):
        if isinstance(operand, Ref):
            _require(operand.name in known, f"it uses {operand.name!r} before anything has made that")
        else:
            _require(isinstance(operand, int | float | complex | str | _NONE), "an argument is no number or text")


def _check_expression(expression: Expression, sizes: Collection[str]) -> None:
    if isinstance(expression, list):
        function, *operands = expression
        _require(function in FUNCTIONS, f"a condition has the function {function!r}")
        for operand in operands:
            _check_expression(operand, sizes)
    else:
        _require(isinstance(expression, int | float) or expression in sizes, f"a condition has the size {expression!r}")
