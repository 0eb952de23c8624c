"""The workflow that trains a list of layers."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Shape, Values
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, GraphError, shape_text
from veles_lite.flow.graph import give_names
from veles_lite.flow.registry import build_unit
from veles_lite.flow.unit import Repeater, Unit
from veles_lite.flow.workflow import Workflow
from veles_lite.units.data.dataset import Dataset, read_inputs
from veles_lite.units.data.loader import Loader
from veles_lite.units.data.sequences import Sequences
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.randomness import Augmentation
from veles_lite.units.layers.recurrent.recurrence import Recurrence
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.composite import Composite
from veles_lite.units.networks.network import Network, Part
from veles_lite.units.optimizers.optimizer import Optimizer
from veles_lite.units.optimizers.rules import Adam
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
        layers: "Part | Sequence[Part | Mapping[str, Any]]",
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
        self._network = _build_network(layers)
        self.layers = self._network.layers
        """The plain layers, those of all branches, in firing order."""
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

    def __getitem__(self, path: str) -> Unit:
        """The unit or the block of this name."""
        return self._network.blocks.get(path) or super().__getitem__(path)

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
        ragged, shape = batch.lengths is not None or isinstance(samples, Sequences), batch.shape
        if ragged and len(samples.shape) == len(shape):
            shape = (shape[0], max(shape[1], samples.shape[1]), *shape[2:])
        if samples.shape[1 + ragged :] != shape[1 + ragged :] or len(samples.shape) != len(shape):
            hint = " For one sample, pass x[None]." if np.shape(x) == shape[1:] else ""
            raise BadFormatError(
                f"x is {shape_text(np.shape(x))}, but the network takes samples of {shape_text(shape[1:])}.{hint}"
            )
        known = self._predictor
        if known is None or (known.batch.shape, known.batch.lengths is not None) != (shape, ragged):
            known = self._predictor = self._new_predictor(shape, ragged)
        return self.loss.predictions(known.outputs(samples))

    def initialize(self, device: Device | str = "auto", *, seed: int | None = None, fuse: bool | None = None) -> None:
        self._predictor = None
        # Filled only now, since a layer may have been given other weights. The optimizer holds the same list.
        self._parameters[:] = [tensor for layer in self.layers for tensor in layer.parameters()]
        super().initialize(device, seed=seed, fuse=fuse)
        self._check_layers()

    def run(self) -> None:
        """Train for the whole schedule, from the weights as they stand."""
        if self._schedule is not None and self.loader.epoch:
            for unit in (self.recorder, self.loader, self.loss, self.decision, self.optimizer):
                unit.restart()
        super().run()

    def _new_predictor(self, shape: Shape, ragged: bool) -> Predictor:
        last = self.layers[-1]
        for unit, sources in [*self._network.sources.items(), (self.loss, [last])]:
            for array, source in zip(unit.inputs if isinstance(unit, Layer) else [unit.input], sources, strict=True):
                if array is not (source or self.loader).output:
                    raise GraphError(
                        f"{self}: predict runs the layers alone, but another unit stands between "
                        f"{source or self.loader} and {unit}. Make it a Layer, and put it in the list."
                    )
        predictor = Predictor(self._network, shape, self.loader.output.dtype, ragged)
        predictor.initialize(self.device, seed=self.seed, fuse=self.fuse)
        return predictor

    def _check_layers(self) -> None:
        scores = self.loss.input.shape
        by_pixel = self.data.train.y is None or (len(scores) == 4 and math.prod(scores[1:3]) > 1)
        for layer in self.layers:
            problem = None
            if isinstance(layer, Augmentation) and by_pixel:
                problem = "it moves each image, but not its target, which goes pixel by pixel."
            elif isinstance(layer, Recurrence) and layer.carry:
                problem = "a Training's batches don't continue each other. Pass carry=True to calls instead."
            if problem:
                self._schedule = None
                raise GraphError(f"{layer}: {problem}")

    def _wire_forward(self) -> None:
        self.repeater.link_from(self.start_point)
        last: Unit = self.loader.link_from(self.repeater)
        last = self._network.wire(last, self.loader, "output")
        self.loss.link_from(last).link_attrs(last, ("input", "output"))
        for layer in self.layers:
            layer._loaded = [self.loader.output]
        self.layers[-1].output.keep()
        self.loss.link_attrs(self.loader, "target")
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
        first = next((index for index, layer in enumerate(self.layers) if layer.tensors()), len(self.layers))
        last = learn
        for backward in self._network.backward_units(first):
            last = backward.link_from(last)
            backward.only_in_training = True
        self.optimizer.link_from(last).link_attrs(self.loader, "steps_per_epoch")
        self.optimizer.link_attrs(self.decision, "epochs", "history")
        self.optimizer.parameters = self._parameters
        self.repeater.link_from(self.optimizer, evaluate)


def _build_network(given: "Part | Sequence[Part | Mapping[str, Any]]") -> Network:
    items = given if isinstance(given, list | tuple) else [given]
    network = Network()
    chosen = [name for item in items for name in _given_names(item)]
    for index, item in enumerate(items):
        part: Any = item
        if isinstance(item, Mapping):
            part = build_unit(item, {str(layer.name): layer for layer in network.layers})
        network.add(part, next(reversed(network.sources), None), f"layers[{index}]")
        give_names(network.layers, reserved=chosen)
    if not network.layers:
        raise GraphError(f"layers must be a list of at least one layer, not {given!r}.")
    return network


def _given_names(item: object) -> list[str]:
    """The names in a layer, a block, a description or a list, which default names must leave free."""
    if isinstance(item, Mapping):
        return [*filter(None, [item.get("name")]), *_given_names(list(item.values()))]
    if isinstance(item, list | tuple | Composite):
        return [name for part in (item.layers if isinstance(item, Composite) else item) for name in _given_names(part)]
    return [item.name] if isinstance(item, Unit) and item.name else []


def _require_unused(unit: object, kind: type[Unit], argument: str) -> None:
    if isinstance(unit, type) and issubclass(unit, kind):
        raise GraphError(f"{argument} is the class {unit.__name__}. Call it: {unit.__name__}().")
    if not isinstance(unit, kind):
        raise GraphError(f"{argument} must be {'an' if kind is Optimizer else 'a'} {kind.__name__}, not {unit!r}.")
    if unit._sources:
        raise GraphError(f"{argument} is {unit}, which belongs to another workflow. Make a new one.")
