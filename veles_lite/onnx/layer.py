"""A whole ONNX graph as one layer. Importing this file needs no onnx package, so that any snapshot can be opened."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from veles_lite.array import Array
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, GraphError, extra, suggest
from veles_lite.ops.dtypes import DOUBLE, traced_type
from veles_lite.ops.graph import Value
from veles_lite.ops.views import named
from veles_lite.state_names import state_names
from veles_lite.transforms.tracing import untraced
from veles_lite.units.layers.activations import Sigmoid, Softmax
from veles_lite.units.layers.holdings import holdings_of, own_state, share_state, state_array
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.tracer import current_tracer

if TYPE_CHECKING:
    from onnx import ModelProto

    from veles_lite.onnx.file import File
    from veles_lite.onnx.running.batches import Applied
    from veles_lite.onnx.running.calls import Learning
    from veles_lite.onnx.running.session import Session
    from veles_lite.onnx.stages import Stage

_LOG = logging.getLogger("veles_lite.run")


class OnnxGraph(Layer):
    """Gives the graph's tensor named `result`. Several inputs come as a dict. Each has the samples on its first axis.

    With `channels_last`, the tensor's second axis is moved to the end. `graph` holds the file's bytes without the
    weights and the running statistics, which are state under their names in the file.
    """

    MAPPING = ("onnx_graph",)
    STATE = ("graph",)
    _KEEPS_DOUBLES = True

    def __init__(
        self, result: str, channels_last: bool = False, *, name: str | None = None, force_numpy: bool = False
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.result, self.channels_last, self.graph = result, channels_last, Array()
        self._file: File | None = None
        self._warnings: dict[str, bool] = {}
        """For when it learns, each with whether it has been given."""

    @classmethod
    def of(cls, model: ModelProto, file: File | None = None) -> OnnxGraph:
        """With all the model's weights, and its first output as the result."""
        from veles_lite.onnx.file import read_file
        from veles_lite.onnx.running.support import require_support
        from veles_lite.onnx.running.weights import split_weights, statistics_of

        require_support(file := file or read_file(model))
        (bare, weights), layer = split_weights(model, file), cls(file.graph.outputs[0])
        layer.graph.write(np.frombuffer(bare, np.uint8))
        statistics = {*statistics_of(file.graph)}
        for name, attribute in state_names(layer.file.held).items():
            array = state_array(layer, attribute, trainable=name not in statistics)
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

    @property
    def RUNNING(self) -> tuple[str, ...]:  # type: ignore[override]
        from veles_lite.onnx.running.weights import statistics_of

        attributes = self._attributes()
        return tuple(attributes[name] for name in statistics_of(self.file.graph) if name in attributes)

    def weights(self) -> dict[str, Array]:
        """Those that it has, and its running statistics, by their names in the file."""
        state = own_state(self)
        return {name: state[attribute] for name, attribute in self._attributes().items()}

    def stages(self) -> list[Stage]:
        from veles_lite.onnx.stages import stages_of

        return stages_of(self.file, self.result, self.channels_last)

    def stage(self, wanted: str | int) -> Stage:
        """A tensor by its name in the file, or else a stage by its name or place."""
        from veles_lite.onnx.stages import Stage

        graph = self.file.graph
        if isinstance(wanted, str) and self._has(wanted):
            return Stage(wanted, wanted)
        stages = self.stages()
        known: dict[str | int, Stage] = {stage.name: stage for stage in stages}
        known |= {place: stages[place] for place in range(-len(stages), len(stages))}
        if wanted not in known:
            names = [stage.name for stage in stages]
            shown = ", ".join(names if len(names) <= 40 else [*names[:10], "...", *names[-30:]])
            hint = suggest(str(wanted), [*graph.producers, *names])
            raise GraphError(f"The graph has no tensor {wanted!r}.{hint} Its layers are {shown}.")
        return known[wanted]

    def until(self, stage: Stage) -> OnnxGraph:
        """A layer that ends there instead, and shares the weights that lead to it."""
        layer = OnnxGraph(stage.tensor, stage.moves_channels, name=self.name)
        (nodes, used), layer.graph, layer._file = self.file.graph.needed([stage.tensor]), self.graph, self.file
        for attribute in (attribute for name, attribute in self._attributes().items() if name in used):
            share_state(layer, attribute, getattr(self, attribute))
        holdings_of(layer).untrainable.update(self.RUNNING)
        graphs = (own for node in nodes for inner in node.subgraphs for own in inner.with_bodies)
        if any(node.kind == "Dropout" for own in (nodes, *(graph.nodes for graph in graphs)) for node in own):
            state_array(layer, "draws", trainable=False).allocate([1], np.int32)
        return layer

    def freeze_until(self, last: str | int) -> Self:
        """The weights that lead to this tensor or layer don't train, and the batch norms among them don't learn."""
        used = self.file.graph.needed([self.stage(last).tensor])[1]
        holdings_of(self).untrainable.update(own for name, own in self._attributes().items() if name in used)
        return self

    def warn_when_learning(self, warning: str) -> None:
        self._warnings.setdefault(warning, False)

    def session(self, device: Device) -> Session:
        from veles_lite.onnx.running.session import Session

        return Session(self.file, self.weights(), device)

    def as_proto(self) -> ModelProto:
        """With the weights as they stand."""
        from veles_lite.onnx.running.weights import joined

        return joined(self.graph.peek().tobytes(), self.file, {n: w.peek() for n, w in self.weights().items()})

    def forward(self, /, *inputs: Value, **parts: Value) -> Any:
        names = [*self.file.inputs]
        given = {names[0]: inputs[0]} if inputs and len(names) == 1 else parts
        y, at_once, _ = self.applied(given)
        return named(y, "onnx_graph", *given.values(), layer=self, names=[*given], at_once=at_once)

    def applied(self, inputs: Mapping[str, Value], probed: str | None = None) -> Applied:
        """In a trace. See `on_a_batch`."""
        file, attributes, tracer = self.file, self._attributes(), current_tracer()
        from veles_lite.onnx.running.batches import on_a_batch
        from veles_lite.onnx.stages import Stage, laid_out

        if not self._has(self.result):
            raise GraphError(f"The graph has no tensor {self.result!r}.")
        if any(w.dtype == DOUBLE for w in self.weights().values()):
            traced_type(DOUBLE)  # so that they keep the file's type
        weights = {name: self.parameter(attributes[name], w.shape, init=0) for name, w in self.weights().items()}
        learning = self._learning() if self.training and not holdings_of(self).tuning.frozen else None
        has_norms = bool(learning and learning.norms)
        with tracer.sharing_the_batch():
            y, at_once, _ = applied = on_a_batch(file, inputs, weights, self.result, learning, probed)
        if learning:
            for name, value in learning.moved.items():
                tracer.trace.store(tracer.variable(getattr(self, attributes[name])), value)
            if has_norms and at_once:
                self.warn_when_learning(
                    f"{self}: its graph takes only batches of {at_once}, so its batch norms learn from no others. "
                    "Export it with a free batch size."
                )
            self._warn()
        return applied._replace(y=laid_out(y, file, Stage("", self.result, self.channels_last)))

    @property
    def _FINAL_ACTIVATION(self) -> type[Layer] | None:  # type: ignore[override]
        from veles_lite.onnx.stages import VIEWS

        node = self.file.graph.producers.get(self.result)
        while node and node.kind in (*VIEWS, "Dropout"):
            node = self.file.graph.producers.get(node.inputs[0])
        return {"Softmax": Softmax, "Sigmoid": Sigmoid}.get(node.kind) if node else None

    def _has(self, tensor: str) -> bool:
        return tensor in self.file.graph.producers or tensor in self.file.inputs or tensor in self.file.outputs

    def _attributes(self) -> dict[str, str]:
        """By their names in the file, those of its state."""
        made = holdings_of(self).made
        return {name: attribute for name, attribute in state_names(self.file.held).items() if attribute in made}

    def _learning(self) -> Learning:
        """It goes by its state, which in a release's snapshot has no statistics and no draws."""
        from veles_lite.onnx.running.calls import Learning
        from veles_lite.onnx.running.weights import norms_that_learn

        attributes, holdings = self._attributes(), holdings_of(self)
        norms = {
            node
            for node in norms_that_learn(self.file.graph)
            if attributes.keys() >= {*node.inputs[3:]} and attributes.get(node.inputs[1]) not in holdings.untrainable
        }
        return Learning(norms, drops="draws" in holdings.made)

    def _warn(self) -> None:
        with untraced():
            for warning in (warning for warning, was_given in self._warnings.items() if not was_given):
                self._warnings[warning] = True
                _LOG.warning("%s", warning)
