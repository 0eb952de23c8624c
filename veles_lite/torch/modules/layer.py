"""A captured PyTorch module as a layer. Importing this file needs no PyTorch, so that any snapshot can be opened."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite import ops
from veles_lite.array import Array, Values, as_numbers
from veles_lite.errors import BadFormatError, blame, distrusting, extra, shape_text
from veles_lite.ops.dtypes import DOUBLE, traced_type
from veles_lite.ops.graph import Value
from veles_lite.ops.leaves import as_value
from veles_lite.torch.modules.captures import Capture
from veles_lite.torch.modules.checks import checked
from veles_lite.torch.modules.inputs import in_its_type, variant_for
from veles_lite.torch.modules.storing import from_bytes, to_bytes
from veles_lite.torch.operators.requirements import Requirement
from veles_lite.torch.replay import MISFIT, replay
from veles_lite.transforms.tracing import untraced
from veles_lite.units.layers.holdings import holdings_of, own_state, state_array
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.tracer import current_tracer

if TYPE_CHECKING:
    import torch

_TAKEN = "input", "output", "graph", "draws", "name", "device", "workflow", "force_numpy"


def from_torch(module: torch.nn.Module, /, *example: Any, name: str | None = None, **keywords: Any) -> TorchModule:
    """A layer that computes what a PyTorch module does, from copies of its weights.

    `example` and `keywords` are arguments for the module. Their tensors become the layer's inputs, and all others
    stay as they are given here.

    Examples:
        >>> import torch
        >>> layer = from_torch(torch.nn.Linear(5, 2), torch.zeros(1, 5))
        >>> layer(np.ones((3, 5), np.float32)).shape
        (3, 2)
    """
    extra("torch", "torch")
    from veles_lite.torch.modules.capturing import captured

    with blame(f"from_torch({type(module).__name__})"):
        capture, weights = captured(module, example, keywords)
    layer = TorchModule(name=name)
    layer.graph.write(np.frombuffer(to_bytes(capture), np.uint8))
    for own, (values, trainable) in weights.items():
        array = state_array(layer, _attribute(own), trainable)
        array.allocate(values.shape, values.dtype)
        array.hold(values)
    return layer


class TorchModule(Layer):
    """What `from_torch` gives. Its weights and buffers have PyTorch's names and layouts."""

    MAPPING = ("torch_module",)
    STATE = ("graph",)
    _KEEPS_DOUBLES = _GIVES_TUPLES = True

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.graph = Array()
        self._parsed: Capture | None = None

    @property
    def RUNNING(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(map(_attribute, self._capture.running))

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Copies of its weights as they stand, for the module's `load_state_dict`."""
        torch = extra("torch", "torch")
        return {
            key: torch.from_numpy(np.array(self._array(own).peek())) for key, own in self._capture.state_dict.items()
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the weights of a module of the same form. Nothing is changed unless all fit."""
        names = self._capture.state_dict
        with blame(self):
            if odd := sorted(state_dict.keys() ^ names.keys()):
                raise BadFormatError(f"{'it has no' if odd[0] in state_dict else 'the state_dict lacks its'} {odd[0]}.")
            given = {self._array(own): _fitting(state_dict[key], self._array(own), key) for key, own in names.items()}
        for array, values in given.items():
            array.write(values)

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        capture, tracer, required = self._capture, current_tracer(), list[Requirement]()
        given = self._bound(inputs, named, required)
        learns = self.training and not holdings_of(self).tuning.frozen
        with distrusting(MISFIT), tracer.sharing_the_batch():
            variant = variant_for(capture.training if learns else capture.evaluation, given, capture.inputs)
            outputs = replay(variant.graph, [*given.values(), *map(self._operand, variant.reads)], required)
            outputs = checked([*map(as_value, outputs)], required)
            for own, value in zip(variant.writes, outputs, strict=False):
                array = self._array(own)
                tracer.trace.store(tracer.variable(array), ops.broadcast_to(ops.stop_gradient(value), array.shape))
            y = _arranged(variant.results, outputs[len(variant.writes) :])
        return next(iter(y.values())) if isinstance(y, dict) and len(y) == 1 else y

    @property
    def _BRANCHES_ON_THE_BATCH(self) -> bool:  # type: ignore[override]
        return self._capture.evaluation[0].branches_on_the_batch

    @property
    def _capture(self) -> Capture:
        with untraced():
            if self._parsed is None:
                arrays = {name for name, array in own_state(self).items() if array.allocated and name != "graph"}
                with blame(self):
                    self._parsed = from_bytes(self.graph.peek().tobytes(), lambda name: _attribute(name) in arrays)
            return self._parsed

    def _array(self, name: str) -> Array:
        array: Array = getattr(self, _attribute(name))
        return array

    def _operand(self, name: str) -> Value:
        array, attribute = self._array(name), _attribute(name)
        if array.dtype == DOUBLE and self._capture.has_doubles:
            traced_type(DOUBLE)  # so that they keep their type
        if array.dtype == np.float32 and name in self._capture.running:  # training in float64 widens these too
            return self.parameter(attribute, array.shape, init=0, trainable=False)
        if attribute in holdings_of(self).untrainable:
            return ops.stop_gradient(current_tracer().operand(array))
        return self.parameter(attribute, array.shape, init=0)

    def _bound(self, inputs: Sequence[Any], named: Mapping[str, Any], required: list[Requirement]) -> dict[str, Value]:
        examples = self._capture.inputs
        given = {**dict(zip(examples, inputs, strict=False)), **named}
        if given.keys() != examples.keys() or len(inputs) + len(named) != len(examples):
            others = [f"{len(inputs)} by position"] if inputs else []
            raise BadFormatError(
                f"it takes the tensors of its example ({', '.join(examples)}), not {', '.join([*others, *named])}."
            )
        return {name: in_its_type(as_value(given[name]), name, example, required) for name, example in examples.items()}


def _attribute(name: str) -> str:
    return f".{name}" if name in _TAKEN or hasattr(TorchModule, name) else name


def _fitting(tensor: Any, array: Array, key: str) -> Values:
    values = as_numbers(tensor.detach().cpu() if hasattr(tensor, "detach") else tensor, f"The state_dict's {key}")
    if values.shape != array.shape:
        raise BadFormatError(f"its {key} is {shape_text(array.shape)}, not {shape_text(values.shape)}.")
    return values


def _arranged(results: Any, outputs: Sequence[Value]) -> Any:
    if isinstance(results, dict):
        return {key: _arranged(part, outputs) for key, part in results.items()}
    if isinstance(results, list):
        return tuple(_arranged(part, outputs) for part in results)
    return None if results is None else outputs[results]
