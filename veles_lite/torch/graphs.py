"""From PyTorch's fx graphs to the plain data of replay.py.

A graph holds ATen's operators, and each node has an example of its result in `meta["val"]`, as recorder.py
and `make_fx` leave them. It is best taken before autograd (`pre_dispatch=True`), where `linear`, `lstm` and the like
are still whole. It must be functional, and say by `detach` where no gradient flows. Sizes may be symbolic.

    refusal(node)        why the table can't take a node, or None
    translated(module)   the whole graph, as a `replay.Graph`

Both apply PyTorch's decompositions to what the table lacks, so callers need none.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, cast

import numpy as np
import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils import _pytree as pytree

from veles_lite.errors import VelesError
from veles_lite.torch.operators.requirements import requirements
from veles_lite.torch.operators.table import UnsupportedError, has_operator
from veles_lite.torch.replay import STATED_GRADIENT, Graph, Ref, Step, replay_step
from veles_lite.torch.trials import placeholder, trial

_TYPE_NAMES = "bool uint8 int8 int16 int32 int64 float32 float64 complex64 complex128"
NUMPY_TYPES = {getattr(torch, name): np.dtype(name) for name in _TYPE_NAMES.split()}
"""The types that the table computes in. A node with any other is refused."""

# These say where a result lies, or repeat its type, which each step holds anyway.
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "copy", "requires_grad"}
SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
_BODIES: dict[str, Graph] = {}
"""Decompositions that were traced before. A network's layers repeat, and each node is looked at more than once."""
_MOST_BODIES = 4096


def refusal(node: fx.Node) -> str | None:
    """Why the table can't take the node, as in "sort with float16". None if it can, and for nodes that call nothing."""
    try:
        if node.op not in ("placeholder", "get_attr", "output"):
            _step(node, ())
    except UnsupportedError as error:
        return str(error)
    return None


def translated(module: fx.GraphModule) -> Graph:
    """Its placeholders become the inputs, and its tensor attributes constants. Raises `UnsupportedError`."""
    return _graph(module, ())


def stated_gradient(results: list[Any], inputs: list[Any], kept: list[Any], is_once: bool) -> list[Any]:
    """The target of a node whose `meta["body"]` gives the inputs' gradients. See `replay.STATED_GRADIENT`."""
    return results


def _graph(module: fx.GraphModule, outer: Sequence[OpOverload]) -> Graph:
    """`outer` are the operators whose decomposition this is."""
    inputs, steps, constants = [], [], {}
    for node in module.graph.nodes:
        if node.op == "placeholder":
            inputs.append(node.name)
        elif node.op == "get_attr":
            constants[node.name] = _constant(operator.attrgetter(node.target)(module))
        elif node.op != "output":
            steps.append(_step(node, outer))
    return Graph(inputs, steps, _plain(module.graph.output_node().args[0]), constants)


def _constant(tensor: object) -> Any:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise UnsupportedError(f"a constant {type(tensor).__name__}")
    assert isinstance(tensor, torch.Tensor)
    _type_names(tensor)
    with unset_fake_temporarily():
        return tensor.numpy(force=True).copy()


def _step(node: fx.Node, outer: Sequence[OpOverload]) -> Step:
    if node.target is stated_gradient:
        return Step(node.name, STATED_GRADIENT, _plain(node.args), {}, None, _graph(node.meta["body"], outer))
    name = _operator_name(node.target)
    try:
        if node.op != "call_function":
            raise UnsupportedError("")
        examples = [_example(source) for source in node.all_input_nodes]
        _type_names(examples)
        if has_free_unbacked_symbols([x for x in pytree.tree_leaves([examples, _example(node)]) if x is not None]):
            raise UnsupportedError("with a size that depends on values")
        if _is_in_place(node):
            raise UnsupportedError("in place")
        if "as_strided" in name and not (examples[0].is_contiguous() and examples[0].storage_offset() == 0):
            raise UnsupportedError("on a view")
        if isinstance(result := _example(node), torch.Tensor) and _is_static([result]) and not result.numel():
            return Step(node.name, "empty.memory_format", [[*result.shape]], {}, _type_names(result))
        try:
            return _from_the_table(node, name)
        except UnsupportedError:
            if (decomposition := _decomposition(node)) is None or node.target in outer:
                raise
        return _decomposed(node, name, decomposition, outer)
    except UnsupportedError as error:
        raise UnsupportedError(f"{name.partition('.')[0]} {error}".strip()) from None


def _is_in_place(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _operator_name(target: Any) -> str:
    if isinstance(target, OpOverload):
        return f"{target.namespace}::{target.__name__}".removeprefix("aten::")
    if getattr(target, "__module__", None) in ("_operator", "math", "torch"):
        return f"python::{target.__name__}"
    return str(getattr(target, "__name__", target)) + ".python"


def _example(node: fx.Node) -> Any:
    if node.op == "get_attr" and "val" not in node.meta:
        return operator.attrgetter(str(node.target))(node.graph.owning_module)
    return node.meta.get("val")


def _type_names(example: Any) -> Any:
    if isinstance(example, list | tuple):
        return [*map(_type_names, example)]
    if not isinstance(example, torch.Tensor):
        return None
    if example.layout != torch.strided or example.is_nested:
        raise UnsupportedError("with a sparse or nested tensor")
    if example.dtype not in NUMPY_TYPES:
        raise UnsupportedError(f"with {str(example.dtype).removeprefix('torch.')}")
    return NUMPY_TYPES[example.dtype].name


def _plain(given: Any) -> Any:
    if isinstance(given, fx.Node):
        return Ref(given.name)
    if isinstance(given, list | tuple):
        return [*map(_plain, given)]
    if given is None or isinstance(given, int | float | complex | str):
        return given
    raise UnsupportedError(f"with a {type(given).__name__}")


def _arguments(node: fx.Node) -> tuple[list[Any], dict[str, Any]]:
    """All that may be positional are so. Keywords are left out where they have their default."""
    if not isinstance(node.target, OpOverload):
        return [*node.args], {**node.kwargs}
    args, kwargs = [], {}
    for place, argument in enumerate(node.target._schema.arguments):
        default = argument.default_value
        given = node.args[place] if place < len(node.args) else node.kwargs.get(argument.name, default)
        if argument.name in _PLACEMENT:
            continue
        if not argument.kwarg_only:
            args.append(given)
        elif given != default:
            kwargs[argument.name] = given
    return args, kwargs


def _from_the_table(node: fx.Node, name: str) -> Step:
    """A trial on the examples' shapes shows whether the table takes these arguments, and agrees on the result."""
    if not has_operator(name):
        raise UnsupportedError("")
    args, kwargs = _arguments(node)
    keywords = {key: _plain(given) for key, given in kwargs.items()}
    step = Step(node.name, name, _plain(args), keywords, _type_names(_example(node)))
    sources = {source.name: _example(source) for source in node.all_input_nodes}
    try:
        with trial(), requirements():
            result = replay_step(step, lambda ref: pytree.tree_map(_stand_in, sources[ref.name]))
    except UnsupportedError:
        raise
    except (VelesError, TypeError, ValueError, IndexError, ArithmeticError) as error:
        raise UnsupportedError(f"({error})") from None
    example = _example(node)
    if isinstance(result, list) and isinstance(example, list | tuple) and any(part is None for part in result):
        if any(user.users and result[cast(int, user.args[1])] is None for user in node.users):
            raise UnsupportedError("for what only PyTorch's backward pass needs")
        example = [None if part is None else own for part, own in zip(result, example, strict=True)]
    if step.dtypes is not None and _shapes(result) != _shapes(example):
        raise UnsupportedError("with these shapes")
    return step


def hint_of(size: Any) -> Any:
    return size.node.hint if isinstance(size, SYMBOLS) else size


def _stand_in(example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        return placeholder(_shapes(example), NUMPY_TYPES[example.dtype])
    return hint_of(example)


def _shapes(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return [*map(_shapes, result)]
    return tuple(map(hint_of, result.shape)) if hasattr(result, "shape") else None


def _decomposition(node: fx.Node) -> Callable[..., Any] | None:
    """An operator without a gradient of its own is by definition its parts. For others PyTorch keeps a table."""
    if not isinstance(node.target, OpOverload):
        return None
    # For a single sample, PyTorch's own shape for this loss isn't the one that its kernel gives.
    if "multilabel_margin_loss" in str(node.target) and _example(node.all_input_nodes[0]).ndim < 2:
        return None
    # Its kernel rounds the ends to integers first, and its decomposition doesn't.
    if node.target.overloadpacket.__name__ in ("linspace", "logspace") and _type_names(_example(node))[0] in "biu":
        return None
    target = node.target
    return target.decompose if target._can_decompose() else decomposition_table.get(target)


def _decomposed(node: fx.Node, name: str, decomposition: Callable[..., Any], outer: Sequence[OpOverload]) -> Step:
    assert isinstance(node.target, OpOverload)
    sources = node.all_input_nodes
    examples = [*map(_example, sources)]
    if not all(isinstance(y, torch.Tensor) for y in pytree.tree_leaves(_example(node))):
        raise UnsupportedError("")  # what it tells of a tensor may go by its strides

    def parts(*inputs: Any) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), dict(zip(sources, inputs, strict=True)).__getitem__)
        result = decomposition(*([*x] if isinstance(x, list) else x for x in args), **kwargs)
        return [*result] if isinstance(result, tuple) else result

    numbered = fx.node.map_arg((node.args, node.kwargs), lambda source: f"%{sources.index(source)}")
    key = repr((name, numbered, _shapes(examples), _type_names(examples), torch.get_default_dtype()))
    body = _BODIES.get(key) if _is_static(examples) else None
    if body is None:
        module = _traced(parts, examples)
        results = fx.node.map_arg(module.graph.output_node().args[0], _example)
        if any(kind(results) != kind(_example(node)) for kind in (_shapes, _type_names)):
            raise UnsupportedError("with these shapes")
        try:
            body = _graph(module, [*outer, node.target])
        except UnsupportedError as error:
            raise UnsupportedError(f"through {error}") from None
        if _is_static(examples) and not body.constants and len(_BODIES) < _MOST_BODIES:
            _BODIES[key] = body
    return Step(node.name, name, _plain(sources), {}, _type_names(_example(node)), body)


def _is_static(examples: Sequence[Any]) -> bool:
    return all(isinstance(x, torch.Tensor) and all(type(size) is int for size in x.shape) for x in examples)


def _traced(function: Callable[..., Any], examples: Sequence[Any]) -> fx.GraphModule:
    """A decomposition that asks about a symbolic size would hold only for some sizes, so it fails."""
    mode = detect_fake_mode(examples) or FakeTensorMode(allow_non_fake_inputs=True)
    for_all_sizes = nullcontext() if mode.shape_env is None else mode.shape_env.error_on_new_guards()
    try:
        with mode, for_all_sizes, enable_python_dispatcher(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            fresh = [torch.empty(x.shape, dtype=x.dtype) if isinstance(x, torch.Tensor) else x for x in examples]
            module: fx.GraphModule = make_fx(function)(*fresh)
            if any(_is_in_place(node) for node in module.graph.nodes):
                module = make_fx(torch.func.functionalize(module))(*fresh)
    except Exception as error:  # PyTorch has no one type for what it can't trace
        reason = str(error).strip().partition("\n")[0]
        raise UnsupportedError(f"({reason[:100]})") from None
    module.graph.eliminate_dead_code()
    return module
