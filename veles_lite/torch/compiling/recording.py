"""From a stretch of Dynamo's graph to a functional graph of ATen's operators, for one form of the arguments.

The stretch runs on fake tensors with autograd switched off, so `linear`, `lstm` and the like arrive whole. PyTorch's
own functionalization would take those apart, and would lose where `no_grad` held.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from veles_lite.torch.compiling.aliases import FunctionalGraph, Held, View, aten, functional_form, memory_of
from veles_lite.torch.compiling.settings import example_of
from veles_lite.torch.compiling.splitting import name_of
from veles_lite.torch.graphs import refusal, translated
from veles_lite.torch.operators.table import UnsupportedError
from veles_lite.torch.replay import Graph

_BATCH_NORMS = aten.batch_norm.default, aten.native_batch_norm.default


@dataclass
class Recording:
    """If it has `refusals`, nothing else of it counts."""

    is_widened: bool
    """Under autocast to bfloat16, it holds that type as float32, and only products round."""
    refusals: dict[fx.Node, str] = field(default_factory=dict)
    arguments: Sequence[Any] = ()
    inputs: dict[int, Held] = field(default_factory=dict)
    """The tensors among the arguments, by their places."""
    used: list[int] = field(default_factory=list)
    """The places of the graph's inputs."""
    differentiated: set[int] = field(default_factory=set)
    results: list[Held] = field(default_factory=list)
    """The graph's outputs."""
    empty: list[Held] = field(default_factory=list)
    """What would be among them, but has no entries."""
    outputs: Any = ()
    """What the stretch gives, with a `Held` for each tensor. Those that are no `results` are views."""
    expected: dict[Held, torch.Tensor] = field(default_factory=dict)
    """Dynamo's examples of the outputs."""
    graph: Graph | None = None
    leaves_grad_enabled: bool = True


def recorded(module: fx.GraphModule, arguments: Sequence[Any]) -> Recording:
    is_widened = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    recorder = _Recorder(Recording(is_widened, arguments=arguments))
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    may_train = torch.is_grad_enabled() or any(node.args[0] for node in switches)
    autocast = torch._C._DisableAutocast
    with torch.set_grad_enabled(torch.is_grad_enabled()), FakeTensorMode(allow_non_fake_inputs=True):
        with autocast() if is_widened else nullcontext(), torch._C._AutoDispatchBelowADInplaceOrView():
            recorder.run(module, may_train=may_train)
        recorder.recording.leaves_grad_enabled = torch.is_grad_enabled()
        with autocast():
            return recorder.finish()


class _Recorder(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self, recording: Recording) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recording, self._functional, self._constants = recording, FunctionalGraph(), torch.nn.Module()
        self._held: dict[int, tuple[torch.Tensor, Held]] = {}
        self._origins: dict[fx.Node, fx.Node] = {}
        """For each node of the functional graph, the one of Dynamo's that it came from."""
        self._placeholders: dict[int, fx.Node] = {}
        self._current: fx.Node

    def run(self, module: fx.GraphModule, *, may_train: bool) -> None:
        """Up to the end, or to the first node that can't run on fake tensors."""
        recording, values = self.recording, dict[fx.Node, Any]()
        interpreter = fx.Interpreter(module)
        for place, node in enumerate(module.graph.nodes):
            self._current = node
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = self._argument(place, may_train=may_train)
            elif node.op == "output":
                self._note_outputs(node.args[0], args[0])
            else:
                try:
                    with self:
                        values[node] = self._checked(getattr(interpreter, node.op)(node.target, args, kwargs), args)
                except UnsupportedError as error:
                    recording.refusals[node] = str(error)
                    return
                except Exception:  # PyTorch has no one type for what needs real values, and raises true errors again
                    recording.refusals[node] = name_of(node)
                    return
            self._note_origins()

    def finish(self) -> Recording:
        recording, graph = self.recording, self._functional.graph
        if not recording.refusals:
            graph.output([self._functional.read(result) for result in recording.results])
            for place, node in self._placeholders.items():
                if node.users:
                    recording.used.append(place)
                else:
                    graph.erase_node(node)
            try:
                recording.graph = translated(fx.GraphModule(self._constants, graph))
                return recording
            except UnsupportedError as error:
                whole = str(error)
        for node, origin in self._origins.items():
            if origin not in recording.refusals and (reason := refusal(node)):
                recording.refusals[origin] = reason
        if not recording.refusals:
            calls = (node for node in self._current.graph.nodes if node.op.startswith("call"))
            recording.refusals = dict.fromkeys(calls, whole)
        return recording

    def _argument(self, place: int, *, may_train: bool) -> Any:
        given = self.recording.arguments[place]
        if not isinstance(given, torch.Tensor):
            return given
        example = torch.empty_strided(given.shape, given.stride(), dtype=self._widened(given.dtype), device="cpu")
        if given.numel():
            node = self._placeholders[place] = self._functional.graph.placeholder(f"input_{place}")
            node.meta["val"] = example
        else:
            node = self._functional.emit(aten.empty.memory_format, [[*given.shape]], {}, example)
        held = self.recording.inputs[place] = self._hold(Held(example, node))
        if may_train and given.requires_grad:
            held.is_differentiable = True
            self.recording.differentiated.add(place)
        return example

    def _note_outputs(self, sources: Any, outputs: Any) -> None:
        """Outputs that share memory with an input or with each other are left to be views."""
        recording = self.recording
        recording.outputs = pytree.tree_map_only(torch.Tensor, self._find, outputs)
        for source, output in zip(sources, recording.outputs, strict=True):
            if isinstance(output, Held) and isinstance(example := example_of(source), torch.Tensor):
                recording.expected[output] = example
        sharing: dict[Held, dict[Held, None]] = {}
        for leaf in pytree.tree_leaves(recording.outputs):
            if isinstance(leaf, Held):
                sharing.setdefault(leaf.base, {})[leaf] = None
        inputs = {*recording.inputs.values()}
        made = {base: [*own] for base, own in sharing.items() if base not in inputs}
        recording.results = [base if len(own) > 1 else own[0] for base, own in made.items()]
        recording.results += [tensor for tensor in recording.inputs.values() if tensor.writes]
        recording.empty = [tensor for tensor in recording.results if not tensor.example.numel()]
        recording.results = [tensor for tensor in recording.results if tensor.example.numel()]
        for source, output in zip(sources, recording.outputs, strict=True):
            if isinstance(output, Held) and output in recording.empty and output.has_gradient:
                recording.refusals.setdefault(source, "an empty tensor with a gradient")

    def _note_origins(self) -> None:
        for node in reversed(self._functional.graph.nodes):
            if node in self._origins:
                break
            self._origins[node] = self._current

    def _checked(self, result: Any, args: Sequence[Any]) -> Any:
        """What a node of Dynamo's graph gave."""
        for leaf in pytree.tree_leaves([result]):
            if isinstance(leaf, torch.Tensor) and (leaf.requires_grad or not leaf.is_cpu or id(leaf) not in self._held):
                raise UnsupportedError(name_of(self._current))
        if self.recording.is_widened and isinstance(result, torch.Tensor) and args and result is args[0]:
            before, after = example_of(self._current.all_input_nodes[0]), example_of(self._current)
            if getattr(before, "dtype", None) != getattr(after, "dtype", None):  # a true cast would copy
                return result.clone()
        return result

    def _widened(self, given: Any) -> Any:
        return torch.float32 if given is torch.bfloat16 and self.recording.is_widened else given

    def _hold(self, tensor: Held) -> Held:
        self._held[id(tensor.example)] = tensor.example, tensor
        return tensor

    def _find(self, tensor: torch.Tensor) -> Held:
        if id(tensor) not in self._held:
            raise UnsupportedError(name_of(self._current))
        return self._held[id(tensor)][1]

    def _refuse(self, reason: str) -> None:
        """Recording goes on, to find the other refusals too."""
        self.recording.refusals.setdefault(self._current, reason)

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func.namespace == "prim":
            return func(*args, **kwargs or {})
        if self.recording.is_widened:
            if func is aten.view.dtype:
                raise UnsupportedError("a view as another type under autocast")
            args, kwargs = pytree.tree_map(self._widened, (args, kwargs))
        kwargs = kwargs or {}
        if func is aten.lift_fresh.default:
            return self._constant(args[0])
        if func in _BATCH_NORMS and args[5] and args[3] is not None:
            return self._batch_norm(func, args)
        if func is aten.instance_norm.default and args[5] and args[3] is not None:
            return self._in_parts(func, args, kwargs)
        if func._schema.is_mutable:
            return self._mutation(func, args, kwargs)
        result = func(*args, **kwargs)
        sources, parts = _tensors((args, kwargs)), _tensors(result)
        if any(result is source for source in sources):
            return result
        if {*map(memory_of, sources)}.isdisjoint(map(memory_of, parts)):
            return self._computed(func, args, kwargs, result)
        if func._can_decompose():
            return self._in_parts(func, args, kwargs)
        return self._viewed(func, args, kwargs, result)

    def _in_parts(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self:
            return func.decompose(*args, **kwargs)

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor:
        values = tensor.constant if isinstance(tensor, FakeTensor) else tensor
        example = torch.empty(tensor.shape, dtype=self._widened(tensor.dtype), device=tensor.device)
        name = f"constant_{len(self._held)}"
        self._constants.register_buffer(name, values)
        node = self._functional.graph.get_attr(name)
        node.meta["val"] = example
        return self._hold(Held(example, node)).example

    def _computed(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
        functional = self._functional
        has_gradient = any(self._find(source).has_gradient for source in _tensors((args, kwargs)))
        if has_gradient and torch.is_grad_enabled():
            if not all(part.numel() for part in _tensors(result)):
                self._refuse("an empty tensor with a gradient")
            if (func is aten.embedding.default and args[4:] == (True,)) or kwargs.get("sparse_grad"):
                self._refuse("a sparse gradient")
        nodes, keywords = pytree.tree_map_only(torch.Tensor, lambda x: functional.read(self._find(x)), (args, kwargs))
        whole = functional.emit(func, nodes, keywords, result)
        for place, part in enumerate(result if isinstance(result, tuple | list) else [result]):
            if isinstance(part, torch.Tensor):
                tensor = self._hold(Held(part, whole if part is result else functional.part(whole, place)))
                if has_gradient and part.is_floating_point():
                    tensor.is_differentiable = torch.is_grad_enabled()
                    if not tensor.is_differentiable:
                        tensor.node = functional.emit(aten.detach.default, [tensor.node], {}, part)
        return result

    def _viewed(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
        functional, parent = self._functional, self._find(args[0])
        if len(_tensors((args, kwargs))) > 1 or func.overloadpacket is aten.as_strided:
            raise UnsupportedError(func.overloadpacket.__name__)
        if func is aten.detach.default and parent.view is None and self._is_new(parent):
            self._held[id(result)] = result, parent  # PyTorch's factories detach what a dispatch mode still holds
            return result
        if parent.has_gradient and not torch.is_grad_enabled():
            node = functional.emit(aten.detach.default, [functional.read(parent)], {}, parent.example)
            parent = Held(parent.example, node, View(parent, aten.detach.default, (), {}), writes=parent.base.writes)
        whole = functional.emit(func, (functional.read(parent), *args[1:]), kwargs, result)
        for place, part in [(None, result)] if isinstance(result, torch.Tensor) else enumerate(result):
            node = whole if place is None else functional.part(whole, place)
            self._hold(Held(part, node, View(parent, func, args[1:], kwargs, place), writes=parent.base.writes))
        return result

    def _is_new(self, tensor: Held) -> bool:
        return tensor.node not in self._origins and not tensor.writes and not tensor.is_differentiable

    def _mutation(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name, pure = func.overloadpacket.__name__, functional_form(func)
        target = kwargs.get("out", args[0] if args else None)
        if func is aten.detach_.default and self._is_new(self._find(args[0])):
            return target
        if pure is None or not isinstance(target, torch.Tensor) or len(pure._schema.returns) != 1:
            raise UnsupportedError(name)
        with self:
            result = pure(*args, **{key: value for key, value in kwargs.items() if key != "out"})
            if result.shape != target.shape:
                raise UnsupportedError(name)
            self._write(target, result.to(target.dtype), name)
        return target

    def _write(self, target: torch.Tensor, values: torch.Tensor, name: str) -> None:
        tensor, new = self._find(target), self._find(values)
        base = tensor.base
        if tensor.is_detached or not torch.is_grad_enabled():
            if base.is_differentiable or new.has_gradient:
                self._refuse(f"{name} behind autograd's back")
        elif new.has_gradient:
            base.is_differentiable = True
        self._functional.write(tensor, self._functional.read(new))

    def _batch_norm(self, func: OpOverload, args: Sequence[Any]) -> Any:
        """Its schema doesn't say that it writes the running statistics."""
        pure = aten._native_batch_norm_legit_functional.default
        with self:
            *results, mean, variance = pure(*args[:8])
            for running, new in zip(args[3:5], (mean, variance), strict=True):
                self._write(running, new.detach(), "batch_norm")
        return results[0] if func is aten.batch_norm.default else tuple(results)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
