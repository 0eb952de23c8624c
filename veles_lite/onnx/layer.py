"""A whole ONNX graph as one layer. Importing this file needs no onnx package, so that any snapshot can be opened."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.array import Array
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, GraphError, extra, suggest
from veles_lite.ops.dtypes import DOUBLE, traced_type
from veles_lite.ops.graph import Value
from veles_lite.ops.views import named
from veles_lite.units.layers.holdings import own_state, share_state, state_array
from veles_lite.units.layers.layer import Layer

if TYPE_CHECKING:
    from onnx import ModelProto

    from veles_lite.onnx.file import File
    from veles_lite.onnx.running.session import Session


class OnnxGraph(Layer):
    """Gives the graph's tensor named `result`. Several inputs come as a dict. Each has the samples on its first axis.

    `graph` holds the file's bytes without the weights, which are parameters: `weights0`, `weights1` and so on.
    """

    MAPPING = ("onnx_graph",)
    STATE = ("graph",)
    _KEEPS_DOUBLES = True

    def __init__(self, result: str, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.result, self.graph = result, Array()
        self._file: File | None = None

    @classmethod
    def of(cls, model: ModelProto, file: File | None = None) -> OnnxGraph:
        """With all the model's weights, and its first output as the result."""
        from veles_lite.onnx.file import read_file
        from veles_lite.onnx.running.support import require_support
        from veles_lite.onnx.running.weights import split_weights

        require_support(file := file or read_file(model))
        (bare, weights), layer = split_weights(model, file), cls(file.graph.outputs[0])
        layer.graph.write(np.frombuffer(bare, np.uint8))
        for name, attribute in layer._attributes().items():
            array = state_array(layer, attribute, trainable=True)
            array.allocate(weights[name].shape, weights[name].dtype)
            array.hold(np.require(weights[name], None, ["C", "ALIGNED"]))  # nothing writes a file's constants
        return layer

    @property
    def file(self) -> File:
        if self._file is None:
            onnx = extra("onnx", "onnx")
            from veles_lite.onnx.file import read_file

            try:
                model = onnx.ModelProto.FromString(self.graph.peek().tobytes())
            except Exception as error:  # protobuf's own
                raise BadFormatError(f"its graph is damaged ({error}).") from None
            self._file = read_file(model, apart=True)
        return self._file

    def weights(self) -> dict[str, Array]:
        """Those that it has, by their names in the file."""
        state = own_state(self)
        return {name: state[attribute] for name, attribute in self._attributes().items() if attribute in state}

    def until(self, result: str) -> OnnxGraph:
        """A layer that gives this tensor instead, and shares the weights that lead to it."""
        self.require_tensor(result)
        layer, used = OnnxGraph(result, name=self.name), self.file.graph.needed([result])[1]
        layer.graph, layer._file, attributes = self.graph, self.file, self._attributes()
        for name in (name for name in self.weights() if name in used):
            share_state(layer, attributes[name], getattr(self, attributes[name]))
        return layer

    def require_tensor(self, name: str) -> None:
        if name not in (names := [*self.file.graph.producers, *self.file.graph.outputs]):
            raise GraphError(f"The graph has no tensor {name!r}.{suggest(name, names)}")

    def session(self, device: Device) -> Session:
        from veles_lite.onnx.running.session import Session

        return Session(self.file, self.weights(), device)

    def as_proto(self) -> ModelProto:
        """With the weights as they stand."""
        from veles_lite.onnx.running.weights import joined

        return joined(self.graph.peek().tobytes(), self.file, {n: w.peek() for n, w in self.weights().items()})

    def forward(self, /, *inputs: Value, **parts: Value) -> Any:
        file, attributes = self.file, self._attributes()
        from veles_lite.onnx.running.batches import on_a_batch

        self.require_tensor(self.result)
        if any(w.dtype == DOUBLE for w in self.weights().values()):
            traced_type(DOUBLE)  # so that they keep the file's type
        weights = {name: self.parameter(attributes[name], w.shape, init=0) for name, w in self.weights().items()}
        given: Mapping[str, Value] = parts or dict(zip(file.inputs, inputs[: len(file.inputs) == 1], strict=False))
        y, at_once = on_a_batch(file, given, weights, self.result)
        return named(y, "onnx_graph", *given.values(), layer=self, names=[*given], at_once=at_once)

    def _attributes(self) -> dict[str, str]:
        return {name: f"weights{number}" for number, name in enumerate(self.file.held)}
