"""From a stretch of Dynamo's graph to a functional graph of ATen's operators, for one form of the arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

from veles_lite.torch.aliases import FunctionalGraph, Held, aten
from veles_lite.torch.compiling.settings import example_of
from veles_lite.torch.compiling.splitting import name_of
from veles_lite.torch.graphs import refusal, translated
from veles_lite.torch.operators.table import UnsupportedError
from veles_lite.torch.recorder import Recorder, tensors_in, without_autograd
from veles_lite.torch.replay import Graph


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
        with autocast() if is_widened else nullcontext(), without_autograd():
            recorder.run(module, may_train=may_train)
        recorder.recording.leaves_grad_enabled = torch.is_grad_enabled()
        with autocast():
            return recorder.finish()


class _Recorder(Recorder):  # type: ignore[no-untyped-call]
    def __init__(self, recording: Recording) -> None:
        super().__init__(FunctionalGraph())
        self.recording = recording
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
            self.just_made.clear()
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
        recording, graph = self.recording, self.functional.graph
        if not recording.refusals:
            graph.output([self.functional.read(result) for result in recording.results])
            for place, node in self._placeholders.items():
                if node.users:
                    recording.used.append(place)
                else:
                    graph.erase_node(node)
            try:
                recording.graph = translated(fx.GraphModule(self.constants, graph))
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
            node = self._placeholders[place] = self.functional.graph.placeholder(f"input_{place}")
            node.meta["val"] = example
        else:
            node = self.functional.emit(aten.empty.memory_format, [[*given.shape]], {}, example)
        held = self.recording.inputs[place] = self.hold(Held(example, node))
        if may_train and given.requires_grad:
            held.is_differentiable = True
            self.recording.differentiated.add(place)
        return example

    def _note_outputs(self, sources: Any, outputs: Any) -> None:
        """Outputs that share memory with an input or with each other are left to be views."""
        recording = self.recording
        recording.outputs = pytree.tree_map_only(torch.Tensor, self.find, outputs)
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
        for node in reversed(self.functional.graph.nodes):
            if node in self._origins:
                break
            self._origins[node] = self._current

    def _checked(self, result: Any, args: Sequence[Any]) -> Any:
        """What a node of Dynamo's graph gave."""
        for leaf in pytree.tree_leaves([result]):
            if isinstance(leaf, torch.Tensor) and (leaf.requires_grad or not leaf.is_cpu or id(leaf) not in self.held):
                raise UnsupportedError(name_of(self._current))
        if self.recording.is_widened and isinstance(result, torch.Tensor) and args and result is args[0]:
            before, after = example_of(self._current.all_input_nodes[0]), example_of(self._current)
            if getattr(before, "dtype", None) != getattr(after, "dtype", None):  # a true cast would copy
                return result.clone()
        return result

    def _widened(self, given: Any) -> Any:
        return torch.float32 if given is torch.bfloat16 and self.recording.is_widened else given

    def find(self, tensor: torch.Tensor) -> Held:
        if id(tensor) not in self.held:
            raise UnsupportedError(name_of(self._current))
        return super().find(tensor)

    def _refuse(self, reason: str) -> None:
        """Recording goes on, to find the other refusals too."""
        self.recording.refusals.setdefault(self._current, reason)

    def refuse_a_hidden_write(self, name: str) -> None:
        self._refuse(f"{name} behind autograd's back")

    def _recorded(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.recording.is_widened:
            if func is aten.view.dtype:
                raise UnsupportedError("a view as another type under autocast")
            args, kwargs = pytree.tree_map(self._widened, (args, kwargs))
        if func.overloadpacket is aten.as_strided:
            raise UnsupportedError("as_strided")
        return super()._recorded(func, args, kwargs)

    def _example_of_a_constant(self, values: torch.Tensor) -> torch.Tensor:
        return torch.empty(values.shape, dtype=self._widened(values.dtype), device=values.device)

    def _computed(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
        if torch.is_grad_enabled() and self._has_a_gradient(func, (args, kwargs)):
            if not all(part.numel() for part in tensors_in(result)):
                self._refuse("an empty tensor with a gradient")
            if (func is aten.embedding.default and args[4:] == (True,)) or kwargs.get("sparse_grad"):
                self._refuse("a sparse gradient")
        return super()._computed(func, args, kwargs, result)

    def _write(self, tensor: Held, new: Held, name: str) -> None:
        if tensor.root.view is not None and new.has_gradient:  # as an output, PyTorch would take that view anew
            self.refuse_a_hidden_write(name)
        super()._write(tensor, new, name)
