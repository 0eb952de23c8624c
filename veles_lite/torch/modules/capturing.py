"""Capturing a PyTorch module: in both modes, and for as many shapes as its code allows."""

from __future__ import annotations

import itertools
import logging
import traceback
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import fx
from torch._dynamo import OptimizedModule
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from veles_lite.array import Values
from veles_lite.errors import BadFormatError
from veles_lite.torch.graphs import NUMPY_TYPES, translated
from veles_lite.torch.modules.calls import Call, numbered, require_its_type
from veles_lite.torch.modules.captures import Capture, Example, Variant
from veles_lite.torch.modules.free_sizes import conditions_on
from veles_lite.torch.modules.functions import following_functions
from veles_lite.torch.modules.inspection import refuse_backward_hooks, require_a_graph_to_suffice
from veles_lite.torch.modules.recording import ModuleRecorder, as_in_an_export, is_trained, with_free_sizes
from veles_lite.torch.modules.stand_ins import StandIns, mark_cumulative_norms
from veles_lite.torch.modules.state import assigning_in_place, attributes, keeping_attributes, require_the_same_form
from veles_lite.torch.operators.table import UnsupportedError
from veles_lite.torch.recorder import without_autograd

_SEVERAL = 3
_OTHER_DOOR = 'torch.compile(module, backend="veles") leaves that part to PyTorch.'
_LOGS = "torch.fx.experimental.symbolic_shapes", "torch.fx.experimental.recording", "torch._subclasses.fake_tensor"


class Weights(NamedTuple):
    values: Values
    trainable: bool


def captured(module: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Capture, dict[str, Weights]]:
    """With copies of its parameters, buffers and constants, by name."""
    if not isinstance(module, torch.nn.Module):
        raise BadFormatError(f"it takes a torch.nn.Module, not a {type(module).__name__}.")
    if any(isinstance(part, torch.jit.ScriptModule | OptimizedModule) for part in module.modules()):
        raise BadFormatError("it takes a module as it was before torch.compile or torch.jit.")
    refuse_backward_hooks(module)
    call = Call(module, arguments, keywords)
    with _quietly():
        with _in_mode(module, training=True):
            inputs = _inspected_inputs(call)
            capturer = _Capturer(call)
            training = capturer.variants(inputs)
        with _in_mode(module, training=False):
            require_a_graph_to_suffice(call, inputs)
            evaluation = capturer.variants(inputs)
    written = dict.fromkeys(name for variant in training for name in variant.writes)
    capture = Capture(
        inputs={name: Example([*x.shape], NUMPY_TYPES[x.dtype].name) for name, x in call.inputs.items()},
        training=training,
        evaluation=evaluation,
        state_dict={key: capturer.name_of(tensor, key) for key, tensor in module.state_dict(keep_vars=True).items()},
        running=[name for name in written if capturer.values[name].dtype.kind == "f"],
        has_doubles=any(tensor.dtype == torch.float64 for tensor in module.parameters()),
    )
    return capture, {name: Weights(values, name in capturer.trained) for name, values in capturer.values.items()}


@contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch's warnings and logs would be about a trace that the user never asked for."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        for name in _LOGS:
            stack.enter_context(mock.patch.object(logging.getLogger(name), "disabled", new=True))
        yield


@contextmanager
def _in_mode(module: torch.nn.Module, training: bool) -> Iterator[None]:
    """Parts that are in evaluation while the module is in training stay so."""
    modes = {part: part.training for part in module.modules()}
    if not (training and module.training):
        module.train(training)
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _inspected_inputs(call: Call) -> list[torch.Tensor]:
    """A batch of one is a special case to PyTorch, so the module gets several samples if it takes them."""
    for name, tensor in (*call.module.named_parameters(), *call.module.named_buffers()):
        require_its_type(tensor, f"its {name}")
    if call.batch == 1:
        with suppress(RuntimeError, ValueError, AssertionError):
            require_a_graph_to_suffice(call, several := call.with_batch(_SEVERAL))
            return several
    require_a_graph_to_suffice(call, inputs := [*call.inputs.values()])
    return inputs


def _cause(error: Exception) -> str:
    if not isinstance(error, GuardOnDataDependentSymNode):
        return str(error).partition("\n")[0]
    lines = [frame.line for frame in traceback.extract_tb(error.__traceback__) if frame.name == "forward"]
    return "Python needs a tensor's values" + (f" in `{lines[-1]}`" if lines else "")


def _reached_by_gradients(graph: fx.Graph, writes: int) -> set[fx.Node]:
    outputs: Any = graph.output_node().args[0]
    reached = {*outputs[writes:]}
    for node in reversed(graph.nodes):
        if node in reached and node.target is not torch.ops.aten.detach.default:
            reached.update(node.all_input_nodes)
    return reached


class _Capturer:
    def __init__(self, call: Call) -> None:
        self._call = call
        self.values: dict[str, Values] = {}
        self.trained: set[str] = set()
        """The parameters that a gradient can reach. PyTorch's optimizers don't even decay the others."""
        self._names: dict[torch.Tensor, str] = {}
        self._own = dict(itertools.chain(call.module.named_parameters(), call.module.named_buffers()))
        for name, tensor in self._own.items():
            self.name_of(tensor, name)

    def name_of(self, tensor: torch.Tensor, name: str) -> str:
        """A tensor goes by its first name."""
        if tensor not in self._names:
            require_its_type(tensor, f"its {name}")
            name = f"{name}.{len(self.values)}" if name in self.values else name
            self._names[tensor], self.values[name] = name, tensor.numpy(force=True).copy()
        return self._names[tensor]

    def variants(self, inputs: Sequence[torch.Tensor]) -> list[Variant]:
        """The usual one, and those for a single sample or step, where the module or PyTorch treats that apart."""
        variants = [self._most_general(inputs)]
        for smaller in self._call.singles(inputs, variants[0].is_free):
            shapes = {name: tuple(x.shape) for name, x in zip(self._call.inputs, smaller, strict=True)}
            if all(variant.unmet(shapes) for variant in variants):
                with suppress(Exception):  # a batch norm may need several, and a convolution more steps
                    variants.append(self._variant(smaller, max(x.ndim for x in inputs)))
        return variants

    def _most_general(self, inputs: Sequence[torch.Tensor]) -> Variant:
        """With all sizes free, or else the batch's, or else none."""
        for axes in (max(x.ndim for x in inputs), 1):
            with suppress(Exception):  # PyTorch has no one type for what it can't trace
                return self._variant(inputs, axes)
        try:
            return self._variant(inputs, axes=0)
        except UnsupportedError as error:
            raise BadFormatError(f"it uses {error}, which can't run here. {_OTHER_DOOR}") from None
        except BadFormatError:
            raise
        except Exception as error:
            raise BadFormatError(f"it can't be traced as one graph ({_cause(error)}). {_OTHER_DOOR}") from error

    def _variant(self, inputs: Sequence[torch.Tensor], axes: int) -> Variant:
        with keeping_attributes(self._call.module), with_free_sizes() as mode:
            recorder, fakes = ModuleRecorder(mode), {}
            for name, x in zip(self._call.inputs, inputs, strict=True):
                fakes[name] = recorder.input(name, x, [axis for axis, size in enumerate(x.shape[:axes]) if size > 1])
            results, writes = self._record(recorder, [*fakes.values()])
            reads = [real for real, node in recorder.placeholders.items() if node.users]
            for node in recorder.placeholders.values():
                if not node.users:
                    recorder.functional.graph.erase_node(node)
            graph = translated(fx.GraphModule(recorder.constants, recorder.functional.graph))
            conditions = conditions_on(fakes)
        variant = Variant(graph, self._names_of(reads), self._names_of(writes), results, conditions)
        self._refuse_shared_memory([*filter(is_trained, reads), *writes], reads)
        reached = _reached_by_gradients(recorder.functional.graph, len(writes))
        self.trained |= {self._names[x] for x in reads if is_trained(x) and recorder.placeholders[x] in reached}
        return variant

    def _refuse_shared_memory(self, changing: Sequence[torch.Tensor], reads: Sequence[torch.Tensor]) -> None:
        starts = {tensor.data_ptr(): tensor for tensor in changing if tensor.numel()}
        for tensor in reads:
            if (other := starts.get(tensor.data_ptr(), tensor)) is not tensor:
                raise BadFormatError(
                    f"its {self._names[tensor]} and {self._names[other]} share memory, but their copies wouldn't. "
                    "Tie them as one tensor, as in b.weight = a.weight."
                )

    def _record(self, recorder: ModuleRecorder, inputs: Sequence[torch.Tensor]) -> tuple[Any, list[torch.Tensor]]:
        """Gives the form of the results, and the tensors that are written."""
        module, functional, stand_ins = self._call.module, recorder.functional, StandIns(recorder)

        def node_of(tensor: torch.Tensor) -> fx.Node:
            with recorder.paused():
                return functional.read(recorder.find(stand_ins.of(tensor)))

        mark_cumulative_norms(module)
        with torch.enable_grad(), without_autograd(), recorder, stand_ins, assigning_in_place(module):
            (arguments, keywords), flat = self._call.arguments(inputs), list[torch.Tensor]()
            with as_in_an_export(), following_functions(recorder, stand_ins):
                results = numbered(module(*arguments, **keywords), flat)
            outputs = [*map(node_of, flat)]
        if not outputs:
            raise BadFormatError("its forward returns no tensor.")
        writes = [real for real, own in recorder.state.items() if own.writes or stand_ins.of(real) is not own.example]
        for real in writes:
            require_the_same_form(real, stand_ins.of(real), self._names.get(real, "a tensor"))
        end = functional.graph.output([*(stored := [*map(node_of, writes)]), *outputs])
        functional.graph.eliminate_dead_code()
        for node in stored:
            if node.op == "call_function" and len(node.users) == 1:  # side by side, counters share a launch
                end.prepend(node)
        return results, writes

    def _names_of(self, tensors: Collection[torch.Tensor]) -> list[str]:
        """One that is no parameter and no buffer is copied too, so it wouldn't follow those that share its memory."""
        if others := [tensor for tensor in tensors if tensor not in self._names]:
            owners = {own.untyped_storage(): name for name, own in self._own.items()}
            paths = {id(item): path for path, held in attributes(self._call.module).items() for item in held}
            for tensor in others:
                if name := owners.get(tensor.untyped_storage()):
                    raise BadFormatError(
                        f"its forward reaches {name} through a view that was made earlier, which wouldn't follow its "
                        "changes. Read it from its module at each call."
                    )
                self.name_of(tensor, paths.get(id(tensor), "constant"))
        return [self._names[tensor] for tensor in tensors]
