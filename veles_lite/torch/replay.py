"""A graph of PyTorch's operators as plain data, and its replay on `ops` values. Neither needs PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.ops.context import unchecked_indices
from veles_lite.ops.dtypes import traced_type
from veles_lite.ops.graph import Operand, Value
from veles_lite.ops.leaves import as_value, constant
from veles_lite.torch.operators.fourier import at_the_boundary
from veles_lite.torch.operators.requirements import Requirement, requirements, spoilt
from veles_lite.torch.operators.table import computed
from veles_lite.trees import map_leaves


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
    """It holds no shapes but those in its steps' arguments. So one that was exported for any batch size takes any."""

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
    if step.body is not None:
        return _outputs(step.body, args)
    kwargs = {name: resolved(given, lookup) for name, given in step.kwargs.items()}
    return computed(step.operator, args, kwargs, _as_types(step.dtypes))


def resolved(given: Any, lookup: Callable[[Ref], Any]) -> Any:
    if isinstance(given, Ref):
        return lookup(given)
    return [resolved(item, lookup) for item in given] if isinstance(given, list | tuple) else given


def _as_types(names: Any) -> Any:
    if isinstance(names, list | tuple):
        return [*map(_as_types, names)]
    return None if names is None else traced_type(np.dtype(names))
