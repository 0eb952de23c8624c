"""Cutting one of Dynamo's graphs, in its order, around the nodes that PyTorch runs."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.utils.checkpoint import checkpoint

from veles_lite.torch.compiling.settings import Report, example_of, operations

Compile = Callable[[fx.GraphModule], Callable[..., Any]]

_ARITHMETIC = {operator.add, operator.sub, operator.mul, operator.truediv}
_ARITHMETIC |= {operator.iadd, operator.isub, operator.imul, operator.itruediv}
_NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool, int, float
_SWITCHES = "torch.amp", "torch.autograd", "torch.nn.attention"
# Other functions may have effects or gradients of their own, which their ATen operators don't show.
_TRACEABLE = "torch", "_operator", "math", "builtins", "einops"
_UNTRACEABLE = "torch.autograd", "torch._dynamo", "torch._functorch", "torch.distributed", "torch.random"
_TRANSFORM_STARTS = "_increment_nesting", "_enter_dual_level"
_TRANSFORM_ENDS = "_decrement_nesting", "_exit_dual_level"


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def split(module: fx.GraphModule, outer: Collection[fx.Node], compile_: Compile) -> fx.GraphModule:
    """A module that runs the `outer` nodes itself, and what `compile_` makes of each stretch between them."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    outer = {*outer}
    for node in module.graph.nodes:
        if node.op in ("placeholder", "get_attr", "output") or (_takes_apart(node) and node.args[0] in outer):
            outer.add(node)
    for is_outer, group in itertools.groupby(_with_parts_first([*module.graph.nodes]), outer.__contains__):
        nodes = [*group]
        if is_outer:
            for node in nodes:
                copies[node] = graph.node_copy(node, copies.__getitem__)
            continue
        stretch, inputs, outputs = _extracted(nodes)
        call = graph.call_function(as_target(compile_(stretch)), tuple(copies[node] for node in inputs))
        copies |= {node: graph.call_function(operator.getitem, (call, place)) for place, node in enumerate(outputs)}
    return fx.GraphModule(module, graph)


def as_target(function: Callable[..., Any]) -> Callable[..., Any]:
    """fx calls only what has a function's names."""

    def compiled(*arguments: Any) -> Any:
        return function(*arguments)

    return compiled


def _takes_apart(node: fx.Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else None
    is_sequence = isinstance(source, fx.Node) and isinstance(example_of(source), tuple | list | None)
    return is_sequence and len(node.all_input_nodes) == 1


def _with_parts_first(nodes: Sequence[fx.Node]) -> Iterator[fx.Node]:
    """A tuple is taken apart where it is made, so that only tensors and numbers pass between stretches."""

    def with_parts(node: fx.Node) -> Iterator[fx.Node]:
        yield node
        for user in filter(_takes_apart, node.users):
            yield from with_parts(user)

    placeholders = [node for node in nodes if node.op == "placeholder"]
    return iter(dict.fromkeys([*placeholders, *(own for node in nodes for own in with_parts(node))]))


def _extracted(nodes: Sequence[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    graph, inside = fx.Graph(), {*nodes}
    inputs = [*dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)]
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    copies = {source: graph.placeholder(f"input_{place}") for place, source in enumerate(inputs)}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    for node, copy in copies.items():
        copy.meta = {"original": node, **node.meta}
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(torch.nn.Module(), graph), inputs, outputs


def outer_nodes(module: fx.GraphModule, report: Report, compile_body: Compile) -> set[fx.Node]:
    """The nodes that can't be traced, whatever the arguments. It prepares the graph for running them outside."""
    outer, depth = _numbers_first(module.graph), 0
    for node in [*module.graph.nodes]:
        if not node.op.startswith("call") or node in outer:
            continue
        name, origin = name_of(node), str(getattr(node.target, "__module__", None) or "torch")
        depth += name.endswith(_TRANSFORM_STARTS)
        if depth:
            report.leave(operations([node]), "a transform of torch.func")
        elif name in ("tag_activation_checkpoint", "wrap_activation_checkpoint"):
            _checkpoint_here(module, node, compile_body)
        elif name == "autograd_function_apply":
            for body in node.all_input_nodes[:2]:
                _compile_in_place(module, str(body.target), compile_body)
        elif origin.startswith(_SWITCHES) and not operations([node]):
            pass
        elif _is_traceable(node, origin):
            continue
        else:
            report.leave([node] if isinstance(node.target, HigherOrderOperator) else operations([node]), name)
        depth -= name.endswith(_TRANSFORM_ENDS)
        outer.add(node)
    return outer


def _is_traceable(node: fx.Node, origin: str) -> bool:
    if node.op == "call_method" or isinstance(node.target, OpOverload | OpOverloadPacket):
        return True
    if node.op == "call_module" or isinstance(node.target, HigherOrderOperator):
        return False
    return origin.partition(".")[0] in _TRACEABLE and not origin.startswith(_UNTRACEABLE)


def _compile_in_place(module: fx.GraphModule, name: str, compile_body: Compile) -> None:
    """The operator interprets its bodies, so each must stay a graph."""
    body, graph = getattr(module, name), fx.Graph()
    inputs = tuple(graph.placeholder(node.name) for node in body.graph.find_nodes(op="placeholder"))
    graph.output(graph.call_function(as_target(compile_body(body)), inputs))
    setattr(module, name, fx.GraphModule(torch.nn.Module(), graph))


def _checkpoint_here(module: fx.GraphModule, node: fx.Node, compile_body: Compile) -> None:
    """Dynamo's own operator only marks the body for Inductor, and wouldn't repeat its random draws."""
    source, *arguments = node.args
    assert isinstance(source, fx.Node)
    body = compile_body(getattr(module, str(source.target)))

    def checkpointed(*inputs: Any) -> Any:
        return checkpoint(body, *inputs, use_reentrant=False)

    node.target, node.args, node.kwargs = checkpointed, tuple(arguments), {}


def _numbers_first(graph: fx.Graph) -> set[fx.Node]:
    """Moves the arithmetic on a graph's floats to its start. Gives those nodes.

    Dynamo passes a float that has changed as a tensor. Where it only scales or shifts other tensors, it becomes one
    again, so that other values need no other program.
    """
    placeholders = [*graph.find_nodes(op="placeholder")]
    wrapped = {node for node in placeholders if getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)}
    known = {node for node in placeholders if isinstance(example_of(node), _NUMBERS)} | wrapped
    moved: list[fx.Node] = []
    for node in [*graph.nodes]:
        if node.op.startswith("call") and isinstance(example_of(node), _NUMBERS) and known >= {*node.all_input_nodes}:
            known.add(node)
            moved.append(node)
    start = next(node for node in graph.nodes if node.op != "placeholder" and node not in known)
    for number in [*moved]:
        start.prepend(number)
        for user in [*number.users] if isinstance(example_of(number), torch.SymFloat) else ():
            tensors = [x for x in map(example_of, user.all_input_nodes) if isinstance(x, torch.Tensor)]
            if user.target in _ARITHMETIC and tensors and tensors[0].dtype in (torch.float32, torch.float64):
                with graph.inserting_after(number):
                    moved.append(graph.call_function(torch.scalar_tensor, (number,), {"dtype": tensors[0].dtype}))
                user.replace_input_with(number, moved[-1])
    return {*moved}
