"""The workflow that trains a list of layers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Values
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, GraphError, shape_text
from veles_lite.flow.graph import give_names
from veles_lite.flow.registry import build_unit
from veles_lite.flow.unit import Repeater, Unit
from veles_lite.flow.workflow import Workflow
from veles_lite.units.data.dataset import Dataset, read_inputs
from veles_lite.units.data.loader import Loader
from veles_lite.units.layers.layer import Backward, Layer
from veles_lite.units.losses import Loss
from veles_lite.units.optimizers import Adam, Optimizer
from veles_lite.units.tensor import Tensor
from veles_lite.units.training.decision import Decision, Epoch
from veles_lite.units.training.predictor import Predictor
from veles_lite.units.training.recorder import Recorder


class Training(Workflow):
    """repeater → loader → layers → loss → decision → backward units → optimizer → repeater.

    Batches of validation and test go from the decision straight back to the repeater. A layer may also be given
    as a description, such as {"type": "depooling", "pool": "pool1"}. See `Decision` for `patience` and `monitor`.
    """

    batch_size: int
    epochs: int

    def __init__(
        self,
        data: Dataset,
        layers: Sequence[Layer | Mapping[str, Any]],
        loss: Loss,
        optimizer: Optimizer | None = None,
        *,
        epochs: int = 10,
        batch_size: int = 32,
        shuffle: bool = True,
        patience: int | None = None,
        monitor: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.loss, self.optimizer = loss, Adam() if optimizer is None else optimizer
        _require_unused(self.loss, Loss, "loss")
        _require_unused(self.optimizer, Optimizer, "optimizer")
        self.repeater = Repeater(name="repeater")
        self.loader = Loader(data, batch_size, shuffle=shuffle, name="loader")
        self.layers = _build_layers(layers)
        self.decision = Decision(
            self.loader, loss, self.layers, epochs=epochs, patience=patience, monitor=monitor, name="decision"
        )
        self.recorder = Recorder(self.decision, name="recorder")
        self.loss.name, self.optimizer.name = loss.name or "loss", self.optimizer.name or "optimizer"
        self.link_attrs(self.loader, "batch_size").link_attrs(self.decision, "epochs")
        self._predictor: Predictor | None = None
        self._parameters: list[Tensor] = []
        self._wire_forward()
        self._wire_backward()

    @property
    def data(self) -> Dataset:
        return self.loader.data

    def fit(
        self,
        device: Device | str = "auto",
        seed: int = 0,
        out: str | Path | None = None,
        *,
        fuse: bool = True,
    ) -> list[Epoch]:
        """Initialize, train, and return a record for each epoch. Layers that have weights start from them."""
        self.recorder.folder, self.seed, self.fuse = out, seed, fuse
        self.initialize(device)
        self.run()
        return self.decision.history

    def predict(self, x: ArrayLike) -> Values:
        """The network's output for any number of samples; for a classifier, the probability of each class."""
        if self._schedule is None:
            raise GraphError(f"{self}: call fit() or initialize() before predict().")
        samples, batch = read_inputs(x, "x"), self.loader.output
        if samples.shape[1:] != batch.shape[1:]:
            hint = " For one sample, pass x[None]." if np.shape(x) == batch.shape[1:] else ""
            raise BadFormatError(
                f"x is {shape_text(np.shape(x))}, but the network takes samples of {shape_text(batch.shape[1:])}.{hint}"
            )
        if self._predictor is None:
            sources: list[Loader | Layer] = [self.loader, *self.layers]
            for source, unit in zip(sources, [*self.layers, self.loss], strict=True):
                if unit.input is not source.output:
                    raise GraphError(
                        f"{self}: predict runs the layers alone, but another unit stands between {source} and {unit}. "
                        "Make it a Layer, and put it in the list."
                    )
            predictor = Predictor(self.layers, batch.shape, batch.dtype)
            predictor.initialize(self.device, seed=self.seed, fuse=self.fuse)
            self._predictor = predictor
        return self.loss.predictions(self._predictor.outputs(samples))

    def initialize(self, device: Device | str = "auto", *, seed: int | None = None, fuse: bool | None = None) -> None:
        self._predictor = None
        # Filled only now, since a layer may have been given other weights. The optimizer holds the same list.
        self._parameters[:] = [tensor for layer in self.layers for tensor in layer.parameters()]
        super().initialize(device, seed=seed, fuse=fuse)

    def run(self) -> None:
        """Train for the whole schedule, from the weights as they stand."""
        if self._schedule is not None and self.loader.epoch:
            for unit in (self.recorder, self.loader, self.loss, self.decision, self.optimizer):
                unit.restart()
        super().run()

    def _wire_forward(self) -> None:
        self.repeater.link_from(self.start_point)
        last: Unit = self.loader.link_from(self.repeater)
        for unit in [*self.layers, self.loss]:
            last = unit.link_from(last).link_attrs(last, ("input", "output"))
        for layer in self.layers:
            layer._loaded = [self.loader.output]
        self.layers[-1].output.keep()
        self.loss.link_attrs(self.loader, "target")
        self.loss.known_targets = {name: y for name, (_, y) in self.data.splits.items() if y is not None}
        self.recorder.link_from(self.decision.link_from(self.loss))
        self.end_point.link_from(self.recorder)
        self.repeater.gate_block, self.end_point.gate_block = self.decision.complete, ~self.decision.complete

    def _wire_backward(self) -> None:
        learn, evaluate = (
            Unit(name="learn").link_from(self.recorder),
            Unit(name="evaluate").link_from(self.recorder),
        )
        learn.gate_block, evaluate.gate_block = ~self.loader.training, self.loader.training
        # Layers before the first one with weights need no backward pass.
        first = next((index for index, layer in enumerate(self.layers) if layer.parameters()), len(self.layers))
        last = learn
        for layer in reversed(self.layers[first:]):
            last = backward = Backward(layer, name=f"{layer.name}_backward").link_from(last)
            backward.only_in_training = True
        self.optimizer.link_from(last).link_attrs(self.loader, "steps_per_epoch").link_attrs(self.decision, "epochs")
        self.optimizer.parameters = self._parameters
        self.repeater.link_from(self.optimizer, evaluate)


def _build_layers(given: Sequence[Layer | Mapping[str, Any]]) -> list[Layer]:
    if not isinstance(given, Sequence) or not given:
        raise GraphError(f"layers must be a list of at least one layer, not {given!r}.")
    chosen = [item.get("name") if isinstance(item, Mapping) else getattr(item, "name", None) for item in given]
    layers: list[Layer] = []
    for index, item in enumerate(given):
        layer = build_unit(item, {str(unit.name): unit for unit in layers}) if isinstance(item, Mapping) else item
        _require_unused(layer, Layer, f"layers[{index}]")
        assert isinstance(layer, Layer)
        if layer in layers:
            raise GraphError(f"layers[{index}] is {layer} again. Each place needs a layer of its own.")
        layers.append(layer)
        give_names(layers, reserved=chosen)
    return layers


def _require_unused(unit: object, kind: type[Unit], argument: str) -> None:
    if isinstance(unit, type) and issubclass(unit, kind):
        raise GraphError(f"{argument} is the class {unit.__name__}. Call it: {unit.__name__}().")
    if not isinstance(unit, kind):
        raise GraphError(f"{argument} must be a {kind.__name__}, not {unit!r}.")
    if unit._sources:
        raise GraphError(f"{argument} is {unit}, which belongs to another workflow. Make a new one.")
