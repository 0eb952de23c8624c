"""A graph of PyTorch's operators as plain data, and its replay on `ops` values. Neither needs PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.errors import NoGradientError, distrusting
from veles_lite.ops.context import unchecked_indices
from veles_lite.ops.dtypes import traced_type
from veles_lite.ops.graph import Gradients, Operand, Value
from veles_lite.ops.joint_rules import with_joint_rule
from veles_lite.ops.leaves import as_value, constant
from veles_lite.ops.views import broadcast_to, named, with_shape
from veles_lite.torch.operators.fourier import at_the_boundary
from veles_lite.torch.operators.requirements import Requirement, requirements, spoilt
from veles_lite.torch.operators.table import computed
from veles_lite.trees import leaves_of, map_leaves, with_leaves

MISFIT = "its graph doesn't fit this input, or is damaged"
STATED_GRADIENT = "veles::stated_gradient"
"""An autograd `Function`. The step's arguments are its results, the inputs that need a gradient, what else its backward
reads, and whether that is `once_differentiable`. The body takes the results' gradients, the results and that rest."""


@dataclass(frozen=True)
class Ref:
    """Stands for the input, the constant or the step's result of this name."""

    name: str


@dataclass(frozen=True)
class Step:
    """One call of an operator. Its arguments are `Ref`s, numbers, text, None, and lists of those."""

    name: str
    operator: str
    """As in "add.Tensor". Other namespaces than ATen's come first, as in "prims::iota.default"."""
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    dtypes: Any
    """numpy's name for its result's type, a list for several results, or None for what is no tensor."""
    body: Graph | None = None
    """PyTorch's decomposition of an operator that the table lacks. The `args` are its inputs."""


@dataclass(frozen=True)
class Graph:
    """It holds no shapes but those in its steps' arguments. So one that was recorded for any batch size takes any."""

    inputs: Sequence[str]
    steps: Sequence[Step]
    outputs: Any
    """`Ref`s and numbers, nested as in the fx graph, with lists for its tuples."""
    constants: Mapping[str, Values] = field(default_factory=dict)


def replay(graph: Graph, inputs: Sequence[Operand], checks: list[Requirement] | None = None) -> Any:
    """The graph's outputs, traced on its inputs, which have PyTorch's shapes and types. A symbolic size is an int.

    It works inside any trace, and `grad` gives PyTorch's gradients. Random operators draw from the trace's keys.

    Where PyTorch raises for a value, as for an index out of range, floats turn into NaN and integers raise. To raise
    for both, pass a list as `checks`. It gets what must hold, for the caller to compute beside the outputs.
    """
    given = [x if x is None or isinstance(x, int | float) else at_the_boundary(as_value(x)) for x in inputs]
    with requirements() as required, unchecked_indices():
        outputs = _outputs(graph, given)
    if checks is None:
        outputs = map_leaves(lambda y: spoilt(y, required) if isinstance(y, Value) else y, outputs)
    else:
        checks += required
    return map_leaves(lambda y: at_the_boundary(y) if isinstance(y, Value) else y, outputs)


def _outputs(graph: Graph, inputs: Sequence[Any]) -> Any:
    known: dict[str, Any] = dict(zip(graph.inputs, inputs, strict=True))
    known |= {name: constant(values, traced_type(values.dtype)) for name, values in graph.constants.items()}
    for step in graph.steps:
        known[step.name] = replay_step(step, lambda ref: known[ref.name])
    return resolved(graph.outputs, lambda ref: known[ref.name])


def replay_step(step: Step, lookup: Callable[[Ref], Any]) -> Any:
    args = resolved(step.args, lookup)
    if step.body is not None and step.operator == STATED_GRADIENT:
        return _with_a_stated_gradient(step.body, *args)
    if step.body is not None:
        return _outputs(step.body, args)
    kwargs = {name: resolved(given, lookup) for name, given in step.kwargs.items()}
    return computed(step.operator, args, kwargs, _as_types(step.dtypes))


def _with_a_stated_gradient(
    backward: Graph, results: list[Value], inputs: list[Value], kept: list[Any], is_once: bool
) -> list[Value]:
    @distrusting(MISFIT)
    def rule(dys: Sequence[Value], *operands: Value) -> Gradients:
        own_inputs, own_results, own_kept = with_leaves([inputs, results, kept], operands, _is_a_value)
        # The backward may read the results, and then their gradients count in a second derivative.
        stated = _with_a_stated_gradient(backward, own_results, own_inputs, own_kept, is_once)
        gradients = replay(backward, [*dys, *stated, *own_kept])
        if is_once:
            gradients = [dx if dx is None else named(dx, "once", *dys, *own_inputs, rule=_refuse) for dx in gradients]
        return [dx if dx is None else _like(dx, x) for dx, x in zip(gradients, own_inputs, strict=True)]

    operands = [*filter(_is_a_value, leaves_of([inputs, results, kept]))]
    return with_joint_rule(results, "pytorch_gradient", operands, rule)


def _like(dx: Value, x: Value) -> Value:
    """The body may come from a file, so its shapes are checked."""
    return with_shape(broadcast_to(dx, x.shape), x.shape)


def _is_a_value(item: object) -> bool:
    return isinstance(item, Value)


def _refuse(*_: Value) -> Gradients:
    raise NoGradientError("the backward of an autograd Function is once_differentiable, so it has no gradient itself.")


def resolved(given: Any, lookup: Callable[[Ref], Any]) -> Any:
    if isinstance(given, Ref):
        return lookup(given)
    return [resolved(item, lookup) for item in given] if isinstance(given, list | tuple) else given


def _as_types(names: Any) -> Any:
    if isinstance(names, list | tuple):
        return [*map(_as_types, names)]
    return None if names is None else traced_type(np.dtype(names))
