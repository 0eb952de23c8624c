"""Recording autograd's `Function`s. The forward joins the graph, and the backward becomes the body of one step."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.autograd.function import FunctionCtx, _SingleLevelFunction, once_differentiable
from torch.utils.checkpoint import CheckpointFunction

from veles_lite.errors import BadFormatError
from veles_lite.torch.aliases import Held
from veles_lite.torch.graphs import stated_gradient
from veles_lite.torch.modules.recording import PLAINLY, ModuleRecorder
from veles_lite.torch.modules.stand_ins import StandIns
from veles_lite.torch.modules.state import attributes


class _Context(FunctionCtx):
    to_save: tuple[Any, ...] = ()
    non_differentiable: tuple[torch.Tensor, ...] = ()

    def __init__(self, needs_input_grad: Sequence[bool]) -> None:
        self.needs_input_grad = tuple(needs_input_grad)

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.to_save


@contextmanager
def following_functions(recorder: ModuleRecorder, stand_ins: StandIns) -> Iterator[None]:
    """It steps in beneath `Function.apply`, which a module may have bound long before."""
    thread = threading.current_thread()

    def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not thread:
            return super(_SingleLevelFunction, kind).apply(*args, **kwargs)
        if kind is CheckpointFunction:  # which only saves memory
            function, _, *arguments = args
            return function(*arguments)
        return _Call(recorder, stand_ins, kind, args).results(kwargs)

    with mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply), create=True):
        yield


class _Call:
    def __init__(self, recorder: ModuleRecorder, stand_ins: StandIns, kind: Any, args: Sequence[Any]) -> None:
        self._recorder, self._stand_ins, self._kind, self._args = recorder, stand_ins, kind, args
        self._context = _Context([isinstance(x, torch.Tensor) and x.requires_grad for x in args])
        self._varied = [place for place, is_needed in enumerate(self._context.needs_input_grad) if is_needed]
        self._is_once = getattr(kind.backward, "__code__", None) is once_differentiable(print).__code__

    def results(self, keywords: dict[str, Any]) -> Any:
        inputs = [self._node(self._args[place]) for place in self._varied]
        given = self._forward(keywords)
        outputs = [*given] if isinstance(given, tuple) else [given]
        places = [place for place, y in enumerate(outputs) if self._is_differentiable(y)]
        if not places or not inputs or not torch.is_grad_enabled():
            return given
        with torch.no_grad():
            for place in places:
                if any(outputs[place] is x for x in self._args):  # a saved input stays an input
                    outputs[place] = outputs[place].clone()
        results = [self._node(outputs[place]) for place in places]
        for place, node in zip(places, self._stated(outputs, places, results, inputs), strict=True):
            outputs[place] = self._as_a_tensor(node)
        return tuple(outputs) if isinstance(given, tuple) else outputs[0]

    def _forward(self, keywords: dict[str, Any]) -> Any:
        kind = self._kind
        with torch.no_grad():
            if kind.setup_context is _SingleLevelFunction.setup_context:
                return kind.forward(self._context, *self._args, **keywords)
            given = kind.forward(*self._args, **keywords)
            kind.setup_context(self._context, self._args, given)
            return given

    def _is_differentiable(self, y: Any) -> bool:
        if not isinstance(y, torch.Tensor) or any(y is other for other in self._context.non_differentiable):
            return False
        return (y.is_floating_point() or y.is_complex()) and bool(y.numel() > 0)

    def _node(self, tensor: torch.Tensor) -> fx.Node:
        with self._recorder.paused():
            return self._recorder.functional.read(self._recorder.find(self._stand_ins.of(tensor)))

    def _as_a_tensor(self, node: fx.Node) -> torch.Tensor:
        with self._recorder.paused():
            return self._recorder.hold(Held(torch.empty_like(node.meta["val"]), node, is_differentiable=True)).example

    def _stated(
        self, outputs: Sequence[Any], places: Sequence[int], results: list[fx.Node], inputs: list[fx.Node]
    ) -> list[fx.Node]:
        functional, before = self._recorder.functional, self._python_state()
        (body, kept), (again, _) = (self._backward_graph(outputs, places, results) for _ in range(2))
        if self._python_state() != before or self._calls_in(body) != self._calls_in(again):
            raise BadFormatError(
                f"the backward of {self._kind.__name__} changes some Python object, but Python's part of it would run "
                "only once. Keep that state in a buffer, and change it in the forward."
            )
        examples = [node.meta["val"] for node in results]
        whole = functional.emit(stated_gradient, [results, inputs, kept, self._is_once], {}, examples)
        whole.meta["body"] = fx.GraphModule(self._recorder.constants, body)
        return [functional.part(whole, place) for place in range(len(results))]

    def _python_state(self) -> list[object]:
        owners = [item for item in (*self._args, *vars(self._context).values()) if isinstance(item, torch.nn.Module)]
        return [[*map(id, held)] for owner in owners for held in attributes(owner).values()]

    def _calls_in(self, body: fx.Graph) -> list[str]:
        with self._recorder.paused(), unset_fake_temporarily():
            names = [str(node.target) for node in body.find_nodes(op="get_attr")]
            texts = [str(self._recorder.constants.get_buffer(name).tolist()) for name in names]
        calls = (node for node in body.nodes if node.op == "call_function")
        return texts + [
            str((node.target, fx.node.map_arg((node.args, node.kwargs), lambda _: "node"))) for node in calls
        ]

    def _backward_graph(
        self, outputs: Sequence[Any], places: Sequence[int], results: list[fx.Node]
    ) -> tuple[fx.Graph, list[fx.Node]]:
        with self._aside() as nodes:
            dys = [self._gradient_of(y, is_zero=place not in places) for place, y in enumerate(outputs)]
            seeds = [self._node(dys[place]) for place in places]
            gradients = self._backward(dys)
        body, kept = _as_a_graph(nodes, [*seeds, *results], gradients)
        for node in reversed(nodes):
            self._recorder.functional.graph.erase_node(node)
        return body, kept

    def _gradient_of(self, y: Any, is_zero: bool) -> Any:
        """None for what is no tensor."""
        if not isinstance(y, torch.Tensor):
            return None
        dy = torch.zeros_like(y)
        self._recorder.find(dy).is_differentiable = not is_zero
        return dy

    def _backward(self, dys: Sequence[torch.Tensor | None]) -> list[fx.Node | None]:
        kind = self._kind
        backward = kind.vjp if kind.backward is _SingleLevelFunction.backward else kind.backward
        found = (backward.__wrapped__ if self._is_once else backward)(self._context, *dys)
        found = found if isinstance(found, tuple | list) else [found]
        if len(found) < len(self._args):
            raise BadFormatError(f"the backward of {kind.__name__} gives too few gradients.")
        pairs = [(found[place], self._args[place]) for place in self._varied]
        return [None if dx is None else self._node(dx.sum_to_size(x.shape).to(x.dtype)) for dx, x in pairs]

    @contextmanager
    def _aside(self) -> Iterator[list[fx.Node]]:
        """Gives the nodes that are made meanwhile, to which no earlier tensor refers afterwards."""
        nodes, recorder, name = list[fx.Node](), self._recorder, self._kind.__name__
        last = next(iter(reversed(recorder.functional.graph.nodes)))
        earlier = {tensor: (tensor.node, tensor.writes) for tensor in recorder.held.values()}
        yield nodes
        earlier |= {own: (recorder.placeholders[real], 0) for real, own in recorder.state.items() if own not in earlier}
        for tensor, (node, writes) in earlier.items():
            if tensor.view is None and tensor.writes != writes:
                raise BadFormatError(f"the backward of {name} changes a tensor of the forward pass. {PLAINLY}")
            tensor.node, tensor.writes = node, writes
        while (last := last.next).op != "root":
            nodes.append(last)
        if any(map(_draws, nodes)):
            raise BadFormatError(f"the backward of {name} draws random values. Draw them in its forward.")


def _draws(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _as_a_graph(
    nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node | None]
) -> tuple[fx.Graph, list[fx.Node]]:
    """It takes the `inputs`, and then the other nodes from outside that it needs, which are also given."""
    inside = {*nodes, *inputs}
    sources = [*(source for node in nodes if node not in inputs for source in node.all_input_nodes), *outputs]
    kept = [source for source in dict.fromkeys(sources) if source is not None and source not in inside]
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in (*inputs, *kept):
        placeholder = graph.placeholder(f"kept_{len(graph.nodes)}")
        placeholder.meta["val"] = node.meta["val"]
        copies.setdefault(node, placeholder)
    for node in nodes:
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([node and copies[node] for node in outputs])
    graph.eliminate_dead_code()
    return graph, kept
