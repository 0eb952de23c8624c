"""Capturing a PyTorch module with `torch.export`: in both modes, and for as many shapes as its code allows."""

from __future__ import annotations

import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo import OptimizedModule
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx.experimental import _config as shape_settings
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from veles_lite.array import Values
from veles_lite.errors import BadFormatError
from veles_lite.torch.graphs import NUMPY_TYPES, translated
from veles_lite.torch.modules.calls import Call, numbered, require_its_type
from veles_lite.torch.modules.captures import Capture, Example, Variant
from veles_lite.torch.modules.conditions import conditions_on
from veles_lite.torch.modules.detaching import Detaching
from veles_lite.torch.modules.inspection import require_a_graph_to_suffice
from veles_lite.torch.modules.recurrences import shapes_without_loops
from veles_lite.torch.modules.state import assigning_in_place, keeping_attributes
from veles_lite.torch.operators.table import UnsupportedError

_SEVERAL = 3
_OTHER_DOOR = 'torch.compile(module, backend="veles") leaves that part to PyTorch.'


class Weights(NamedTuple):
    values: Values
    trainable: bool


def captured(module: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Capture, dict[str, Weights]]:
    """With copies of its parameters, buffers and constants, by name."""
    if not isinstance(module, torch.nn.Module):
        raise BadFormatError(f"it takes a torch.nn.Module, not a {type(module).__name__}.")
    if any(isinstance(part, torch.jit.ScriptModule | OptimizedModule) for part in module.modules()):
        raise BadFormatError("it takes a module as it was before torch.compile or torch.jit.")
    call = Call(module, arguments, keywords)
    with _quietly():
        with _in_mode(module, training=True):
            inputs = _inspected_inputs(call)
            exporter = _Exporter(call)
            training = exporter.variants(inputs)
        with _in_mode(module, training=False):
            require_a_graph_to_suffice(call, inputs)
            evaluation = exporter.variants(inputs)
    written = dict.fromkeys(name for variant in training for name in variant.writes)
    capture = Capture(
        inputs={name: Example([*x.shape], NUMPY_TYPES[x.dtype].name) for name, x in call.inputs.items()},
        training=training,
        evaluation=evaluation,
        state_dict={key: exporter.name_of(tensor, key) for key, tensor in module.state_dict(keep_vars=True).items()},
        running=[name for name in written if exporter.weights[name].values.dtype.kind == "f"],
        has_doubles=any(tensor.dtype == torch.float64 for tensor in module.parameters()),
    )
    return capture, exporter.weights


@contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch's warnings and listings would be about an export that the user never asked for."""
    log = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    with (
        warnings.catch_warnings(action="ignore"),
        redirect_stderr(io.StringIO()),
        mock.patch.object(log, "disabled", new=True),
    ):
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


class _Flat(torch.nn.Module):
    """The call as a module that takes and gives a flat tuple."""

    def __init__(self, call: Call, results: list[Any]) -> None:
        super().__init__()
        self.module, self._arguments, self._note = call.module, call.arguments, results.append

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        (arguments, keywords), flat = self._arguments(inputs), list[torch.Tensor]()
        detaching = Detaching()
        with detaching, assigning_in_place(self.module), mock.patch("builtins.len", _length):
            self._note(numbered(self.module(*arguments, **keywords), flat))
            results = tuple(y.clone() for y in flat)  # one may be a buffer's old value
        detaching.write_assignments()
        return results


def _noting_ones() -> Any:
    """Otherwise PyTorch assumes that no free size is 1, and notes no such condition."""
    return shape_settings.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def _length(item: Any, plain: Callable[[Any], int] = len) -> int:
    """Python's own would turn a free size into an int, as in `x.view(len(x), -1)`."""
    return item.shape[0] if isinstance(item, torch.Tensor) and item.ndim else plain(item)


def _cause(error: Exception) -> str:
    if not isinstance(error, GuardOnDataDependentSymNode):
        return str(error).partition("\n")[0]
    lines = [frame.line for frame in traceback.extract_tb(error.__traceback__) if frame.name == "forward"]
    return "Python needs a tensor's values" + (f" in `{lines[-1]}`" if lines else "")


def _refuse_aliases(module: torch.nn.Module, constants: Iterable[Any]) -> None:
    """A constant is a copy, so it wouldn't follow the weights whose memory it shares."""
    memories = {x.untyped_storage() for x in constants if isinstance(x, torch.Tensor)}
    for name, weights in (*module.named_parameters(), *module.named_buffers()):
        if weights.untyped_storage() in memories:
            raise BadFormatError(
                f"its forward reaches {name} through a list, a closure or a view that was made earlier, which "
                "wouldn't follow its changes. Read it from its module at each call."
            )


class _Exporter:
    def __init__(self, call: Call) -> None:
        self._call = call
        self.weights: dict[str, Weights] = {}
        self._names: dict[torch.Tensor, str] = {}
        for name, tensor in (*call.module.named_parameters(), *call.module.named_buffers()):
            self.name_of(tensor, name)

    def name_of(self, tensor: torch.Tensor, name: str) -> str:
        """A tensor goes by its first name."""
        if tensor not in self._names:
            require_its_type(tensor, f"its {name}")
            name = f"{name}.{len(self.weights)}" if name in self.weights else name
            is_trained = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
            self._names[tensor], self.weights[name] = name, Weights(tensor.numpy(force=True).copy(), is_trained)
        return self._names[tensor]

    def variants(self, inputs: Sequence[torch.Tensor]) -> list[Variant]:
        """The usual one, and one for a single sample if the module or PyTorch treats that in another way."""
        usual, single = self._most_general(inputs), self._call.with_batch(1)
        if not usual.unmet({name: tuple(x.shape) for name, x in zip(self._call.inputs, single, strict=True)}):
            return [usual]
        with suppress(BadFormatError):  # a batch norm may need several
            return [usual, self._most_general(single)]
        return [usual]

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
            raise BadFormatError(
                f"torch.export can't trace it as one graph ({_cause(error)}). {_OTHER_DOOR}"
            ) from error

    def _variant(self, inputs: Sequence[torch.Tensor], axes: int) -> Variant:
        free = tuple({axis: Dim.AUTO for axis, size in enumerate(x.shape[:axes]) if size > 1} for x in inputs)
        results: list[Any] = []
        with _noting_ones(), shapes_without_loops(), torch.enable_grad(), keeping_attributes(self._call.module):
            program = torch.export.export(_Flat(self._call, results), (*inputs,), dynamic_shapes=(free,))
            program.example_inputs = None  # or its checks of them are traced too, which adds conditions
            program = program.run_decompositions({})  # which only makes it functional
            graph = translated(program.graph_module)
        if not results or program.graph_signature.user_outputs == ():
            raise BadFormatError("its forward returns no tensor.")
        examples = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")][-len(inputs) :]
        conditions = conditions_on(dict(zip(self._call.inputs, examples, strict=True)))
        return Variant(graph, *self._reads_and_writes(program), results[-1], conditions)

    def _reads_and_writes(self, program: ExportedProgram) -> tuple[list[str], list[str]]:
        module = self._call.module
        tensors = {**program.constants}
        tensors |= module.named_parameters("module", remove_duplicate=False)
        tensors |= module.named_buffers("module", remove_duplicate=False)

        def name(target: str) -> str:
            return self.name_of(tensors[target], target.removeprefix("module."))

        signature = program.graph_signature
        _refuse_aliases(module, [tensors[target] for target in signature.lifted_tensor_constants])
        reads = [name(spec.target) for spec in signature.input_specs if spec.target]
        writes = [name(str(spec.target)) for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT]
        if trained := [own for own in writes if self.weights[own].trainable]:
            raise BadFormatError(
                f"its forward changes the parameter {trained[0]}, which only an optimizer may do here."
            )
        return reads, writes
