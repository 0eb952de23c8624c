"""A recorded stretch as one node of autograd's graph, with the writes and the views that PyTorch makes around it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from veles_lite.devices.device import Device
from veles_lite.errors import NoGradientError
from veles_lite.selection import with_fallback
from veles_lite.torch.aliases import Held
from veles_lite.torch.compiling.in_place import InPlace, can_run_in_place
from veles_lite.torch.compiling.layouts import ONE_INT, Layout
from veles_lite.torch.compiling.mirrored import Mirrored
from veles_lite.torch.compiling.passes import Passes
from veles_lite.torch.compiling.recording import Recording
from veles_lite.torch.compiling.settings import Settings
from veles_lite.torch.compiling.spares import Spares
from veles_lite.torch.compiling.splitting import as_target

_MOST_COPIED_BYTES = 2**22


def compiled_call(recording: Recording, settings: Settings, spares: dict[object, Spares]) -> Callable[..., Any]:
    """A function of the stretch's arguments, as generated code, so that a call does only what this stretch needs."""
    graph = fx.Graph()
    arguments = [graph.placeholder(f"input_{place}") for place in range(len(recording.arguments))]
    nodes = {tensor: arguments[place] for place, tensor in recording.inputs.items()}
    for tensor in {*recording.empty} - nodes.keys():
        nodes[tensor] = graph.call_function(torch.empty, ([*tensor.example.shape],), {"dtype": tensor.example.dtype})
    if recording.differentiated and not torch.is_grad_enabled():
        graph.call_function(torch._C._set_grad_enabled, (True,))
    assert recording.graph is not None
    if recording.results or any(step.operator.startswith("_assert_async") for step in recording.graph.steps):
        call, given = _Call(recording, settings, spares), []
        for place, layout in zip(recording.used, call.passes.input_layouts, strict=True):
            given.append(_in_layout(arguments[place], recording.arguments[place], layout))
        results = graph.call_function(as_target(call), tuple(given))
        _take_results(recording, results, nodes)

    def node_of(tensor: Held) -> fx.Node:
        if tensor not in nodes:
            view = tensor.view
            assert view is not None
            node = graph.call_function(view.operator, (node_of(view.parent), *view.args), {**view.kwargs})
            nodes[tensor] = node if view.part is None else graph.call_function(operator.getitem, (node, view.part))
        return nodes[tensor]

    outputs = pytree.tree_map_only(Held, node_of, recording.outputs)
    if recording.differentiated or recording.leaves_grad_enabled != torch.is_grad_enabled():
        graph.call_function(torch._C._set_grad_enabled, (recording.leaves_grad_enabled,))
    graph.output(outputs)
    return fx.GraphModule(torch.nn.Module(), graph).forward


def _in_layout(node: fx.Node, tensor: Tensor, layout: Layout) -> fx.Node:
    for method, is_needed in ("resolve_neg", tensor.is_neg()), ("float", tensor.dtype != layout.dtype):
        if is_needed:
            node = node.graph.call_method(method, (node,))
    return node if tensor.stride() == layout.strides else node.graph.call_method("contiguous", (node,))


def _take_results(recording: Recording, results: fx.Node, nodes: dict[Held, fx.Node]) -> None:
    """Those that are new values for arguments are written there. The others join `nodes`."""
    graph, plain_writes = results.graph, list[tuple[fx.Node, fx.Node]]()
    expected = {tensor.base: example.dtype for tensor, example in recording.expected.items()}
    for place, tensor in enumerate(recording.results):
        result = graph.call_function(operator.getitem, (results, place))
        if tensor not in nodes:
            is_narrow = recording.is_widened and expected.get(tensor.base) is torch.bfloat16
            nodes[tensor] = graph.call_method("bfloat16", (result,)) if is_narrow else result
        elif tensor.has_gradient:
            graph.call_method("copy_", (nodes[tensor], result))
        else:
            plain_writes.append((nodes[tensor], result))
    if plain_writes:
        graph.call_function(torch._foreach_copy_, tuple(map(list, zip(*plain_writes, strict=True))))


class _Call:
    """From the tensors that the graph reads to its results."""

    def __init__(self, recording: Recording, settings: Settings, spares: dict[object, Spares]) -> None:
        assert recording.graph is not None
        inputs = [recording.inputs[place] for place in recording.used]
        differentiated = [number for number, place in enumerate(recording.used) if place in recording.differentiated]
        differentiable = [place for place, tensor in enumerate(recording.results) if _needs_grad(tensor, recording)]
        takes, gives = ([Layout.nearest(tensor.example) for tensor in own] for own in (inputs, recording.results))
        passes = self.passes = Passes(recording.graph, takes, gives, differentiated, differentiable)
        precision = "bfloat16" if recording.is_widened and settings.precision == "float32" else settings.precision

        def compile_on(device: Device) -> None:
            passes.compile(device, precision)

        with_fallback(settings.device, compile_on)
        written = {*recording.inputs.values()}
        fleeting = [place for place, own in enumerate(recording.results) if own in written and not own.has_gradient]
        self._runner = InPlace(passes, spares, fleeting) if can_run_in_place(passes) else Mirrored(passes)
        self._seed_layouts = [passes.output_layouts[place] for place in differentiable]
        self._saved_layouts = [[*passes.input_layouts, ONE_INT][place] for place in passes.saved]
        given = [recording.arguments[place] for place in recording.used]
        copied = {place for place, own in enumerate(inputs) if own.writes or _is_worth_copying(given[place])}
        self._saved = [(place, place in copied) for place in passes.saved]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if not self.passes.differentiable:
            return self._checked(self._runner.forward(self._with_a_key(inputs))[0])
        results: list[Tensor] = []
        # Autograd takes some microseconds for each tensor that it sees, so it gets only those with a gradient.
        for place, result in zip(self.passes.differentiable, _apply(self, results, *inputs), strict=True):
            results[place] = result
        return results

    def forward(self, context: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
        inputs = self._with_a_key(inputs)
        results, frame = self._runner.forward(inputs)
        self._checked(results)
        context.save_for_backward(frame, *[inputs[own].clone() if copy else inputs[own] for own, copy in self._saved])
        context.set_materialize_grads(False)
        return results

    def backward(self, context: Any, given: Sequence[Tensor | None]) -> list[Tensor | None]:
        if torch.is_grad_enabled():
            raise NoGradientError(
                "the veles backend gives no gradient of a gradient, as create_graph=True asks for. "
                "Call the uncompiled model for that term."
            )
        frame, *saved = context.saved_tensors
        tensors = [*map(Layout.fitted, self._saved_layouts, saved)]
        used = []
        for number, (seed, layout) in enumerate(zip(given, self._seed_layouts, strict=True)):
            if seed is None:
                tensors.append(layout.zeros())
            else:
                tensors.append(layout.fitted(seed))
                used.append(number)
        if len(self._seed_layouts) > 1:
            tensors.append(torch.tensor([seed is not None for seed in given], device="cpu"))
        gradients: list[Tensor | None] = [None] * len(self.passes.input_layouts)
        found = self._runner.backward(frame, tensors)
        for (place, seeds), gradient in zip(self.passes.reached_from.items(), found, strict=True):
            if not seeds.isdisjoint(used):
                gradients[place] = gradient
        return gradients

    def _checked(self, results: list[Tensor]) -> list[Tensor]:
        """Takes the number of the complaint off their end, and raises as PyTorch would."""
        if self.passes.complaints and (number := int(results.pop())):
            complaint = self.passes.complaints[number - 1]
            raise (IndexError if "out of range" in complaint else RuntimeError)(f"{complaint}.")
        return results

    def _with_a_key(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """It comes from PyTorch's generator, so `manual_seed` and checkpoints repeat the draws."""
        if not self.passes.draws:
            return inputs
        return *inputs, torch.randint(-(2**31), 2**31, (1,), dtype=torch.int32, device="cpu")


def _needs_grad(tensor: Held, recording: Recording) -> bool:
    """`zeros_like(weights)` is made of a tensor with a gradient, and has none."""
    expected = recording.expected.get(tensor)
    return tensor.has_gradient and (expected is None or expected.requires_grad)


def _is_worth_copying(tensor: Tensor) -> bool:
    """Our backward pass may read an input that PyTorch's wouldn't, and that the caller therefore may overwrite."""
    is_a_weight = isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
    return not is_a_weight and tensor.nbytes <= _MOST_COPIED_BYTES


class Veles(torch.autograd.Function):
    """Its name shows in each result's `grad_fn`."""

    @staticmethod
    def forward(context: Any, call: _Call, results: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        context.call = call
        results += call.forward(context, inputs)
        return tuple(results[place] for place in call.passes.differentiable)

    @staticmethod
    def backward(context: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *context.call.backward(context, given)


# The public method first looks for transforms of torch.func, which never get here.
_apply: Callable[..., Any] = super(torch.autograd.Function, Veles).apply
