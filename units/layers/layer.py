"""The base of all layers: settings, parameters and `forward`."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from veles_lite import settings
from veles_lite.array import TRACE, Array, Shape, Values
from veles_lite.devices.device import Device, Target
from veles_lite.errors import BadFormatError, GraphError, NoGradientError, VelesError, blame, shape_text
from veles_lite.flow.kernel_unit import KernelUnit
from veles_lite.flow.links import Default, data_links
from veles_lite.flow.registry import is_built_in
from veles_lite.flow.traced import CompiledUnit
from veles_lite.flow.unit import engine_name, wiring
from veles_lite.kernels.launch import Launch
from veles_lite.ops import recording
from veles_lite.ops.control.nesting import IN_A_BODY
from veles_lite.ops.elementwise import as_float
from veles_lite.ops.graph import Operand, Value
from veles_lite.ops.reductions import mean
from veles_lite.ops.sizes import as_shape
from veles_lite.ops.views import stop_gradient
from veles_lite.transforms.tracing import current_trace, untraced
from veles_lite.units.batches.calls import read_batch, write_gradient
from veles_lite.units.batches.copying import portable_state, restore_state
from veles_lite.units.batches.feed import Batch
from veles_lite.units.batches.tensor import Tensor, parts_of
from veles_lite.units.layers import holdings
from veles_lite.units.layers.applying import apply_layer, call_in_a_trace, weights_for
from veles_lite.units.layers.calls import FunctionCalls, on_one_sample, split_off_the_device
from veles_lite.units.layers.firing import FiringCalls
from veles_lite.units.layers.holdings import Init, LaterWeights, holdings_of, output_of, sub_layers
from veles_lite.units.layers.names import attribute_for
from veles_lite.units.layers.opaque import BACKEND_METHODS
from veles_lite.units.layers.tracer import Tracer, current_tracer
from veles_lite.units.layers.twins import twin_of
from veles_lite.units.layers.work import LayerWork, layer_work


class Layer(CompiledUnit):
    """Turns a batch `input` into a batch `output`. A `Backward` unit runs its backward pass.

    A subclass defines `forward` in `veles_lite.ops`, and gets its gradient, every backend and export from that:

        class Gain(Layer):
            def forward(self, x):
                return x * self.parameter("gains", x.shape[-1:], init=1.0)

    Or it brings its own backends: `output_shape`, `numpy_forward` and `numpy_backward`, and for devices
    `forward_launches` and `backward_launches`. Layers can be copied and pickled.
    """

    RUNNING: ClassVar[tuple[str, ...]] = ()
    """The part of `STATE` that follows the training batches, unless the layer is frozen. Ranks average it."""
    TRAINED: ClassVar[tuple[str, ...]] = ()
    """The part of `STATE` that is a Tensor from the layer's construction on, so it can be written or shared at once."""
    _HAS_OWN_BACKENDS: ClassVar[bool] = False
    _KEEPS_DOUBLES: ClassVar[bool] = False
    """Whether its float64 arrays stay so when a snapshot is loaded in another precision."""
    _GIVES_TUPLES: ClassVar[bool] = False
    """Whether its forward may, so that a network takes their entries as a dict's."""
    _BRANCHES_ON_THE_BATCH: ClassVar[bool] = False
    """Whether it may treat some size of a batch apart, as users' code may."""
    _MAKES_WEIGHTS_LATE: ClassVar[bool] = False
    _FINAL_ACTIVATION: ClassVar[type[Layer] | None] = None
    """What an imported graph ends in, if a loss may have that built in."""

    input: Array
    output: Tensor

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        own = [name for name in BACKEND_METHODS if getattr(cls, name) is not getattr(Layer, name)]
        cls._HAS_OWN_BACKENDS = bool(own)
        if own and cls.forward is not Layer.forward:
            raise GraphError(
                f"{cls.__name__} has a forward, from which all its backends come, so its {own[0]} would go unused. "
                "Override forward, or derive the class from Layer and give it all its backends."
            )

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        layer = super().__new__(cls, *arguments, **keywords)
        work = wiring(layer).work = LayerWork(layer)
        work.calls = FiringCalls(layer), FunctionCalls(layer, partial(apply_layer, layer))
        return layer

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.demand(engine_name(self, "input"))
        self.output = Tensor(owner=self)
        vars(self).update({name: Tensor(owner=self) for name in self.TRAINED})

    def forward(self, *inputs: Any, **parts: Any) -> Any:
        """The output, or a dict of them, from the input. A dict's entries come by name.

        It is traced: it runs for each new shape and when something that it read has changed, but not for each batch.
        """
        raise GraphError("it must define forward(x), or else numpy_forward(x) and its kernels.")

    def parameter(self, name: str, shape: int | Sequence[int], *, init: Init, trainable: bool = True) -> Value:
        """In `forward`: the weights of this name, which are also a `Tensor` attribute from then on.

        At first they are `init`: a number, an array, or a function of a numpy generator and the shape. Values that the
        attribute was given beforehand stay.
        """
        tracer, sizes = current_tracer("parameter()"), as_shape(shape, least=1)
        with untraced():
            weights_for(self, name, sizes, init, trainable, tracer.trace)
        with recording.step("parameter", self, name) as made:
            value = tracer.operand(getattr(self, name))
            return made(stop_gradient(value) if name in holdings_of(self).untrainable else value)

    def add_loss(self, name: str, values: Operand) -> None:
        """In `forward`: a loss of the layer's own, for each sample or for all. Its mean is added to the workflow's."""
        tracer = current_tracer("add_loss()")
        if not isinstance(name, str) or not name:
            raise BadFormatError(f"add_loss takes a name first, not {name!r}.")
        if IN_A_BODY.get():
            raise BadFormatError(
                f"its loss {name!r} can't leave a loop's body or a branch. Return the values, and add them outside."
            )
        with recording.step("add_loss", name, values):
            loss = as_float(values)
            if loss.ndim and tracer.rows and len(loss) != tracer.rows:
                raise BadFormatError(
                    f"its loss {name!r} is {shape_text(loss.shape)}. Give one number, or one a sample."
                )
            tracer.trace.hand_over(mean(loss, range(1, loss.ndim)), partial(tracer.add_loss, name))

    @Default
    def training(self) -> bool:
        """In `forward`: whether the batch is one to learn from."""
        trace = current_trace()
        if trace is None or not isinstance(trace.reader, Tracer):
            raise AttributeError(f"{self} knows `training` only in its forward")
        return trace.reader.training

    def __call__(self, *arguments: Any, training: bool | None = None, **keywords: Any) -> Any:
        """The output for a numpy batch. Further arguments and keywords go to `forward`.

        The `device`, a second argument or a keyword, is the last one used, or at first "auto". Dropout, batch norm and
        augmentation act as in `training`: by default, unless the layer is part of a workflow. In a `forward` or a `jit`
        function it takes and gives traced values, and by default acts as the layer that calls it does.
        """
        return call_layer(self, arguments, keywords, training)

    def one(self, x: Batch, device: Device | str | None = None, **modes: Any) -> Any:
        """The output for a single sample, by default in evaluation."""
        return on_one_sample(self, x, device, modes)

    def backward(self, dy: Batch) -> Any:
        """The input's gradient for the last call, given the output's. It also sets the parameters' gradients."""
        work = layer_work(self)
        firings, functions = work.calls
        with firings.lock, blame(self):
            if is_wired(self) or functions.was_last:
                return functions.backward(dy)
            if not wiring(self).ready or work.backward is None:
                raise GraphError("call the layer on a batch before backward.")
            if work.backward.refusal:
                raise NoGradientError(work.backward.refusal)
            work.allocate_gradients(own_input=True)
            write_gradient(output_of(self), dy)
            work.backward.run()
            return (
                np.array(work.input_gradient) if "" in parts_of(work.input) else read_batch(work.input, gradient=True)
            )

    def state(self) -> dict[str, Array]:
        """The arrays that `STATE` names, those that `parameter` has made, and those of sub-layers."""
        return holdings.whole_state(self)

    def parameters(self) -> list[Tensor]:
        """What an optimizer trains: its tensors and those of its sub-layers, unless they are frozen.

        Until the layer is first traced, an empty tensor stands for those that it will make then.
        """
        trained = holdings.tensors(self, trained=True)
        makes_more = (self._MAKES_WEIGHTS_LATE or not is_built_in(type(self))) and not self._HAS_OWN_BACKENDS
        if makes_more and not holdings_of(self).was_traced:
            trained.append(LaterWeights(np.zeros(0, np.float32), owner=self))
        return trained

    @Default
    def frozen(self) -> bool:
        return holdings_of(self).tuning.frozen

    def freeze(self, frozen: bool = True) -> Self:
        """From the next `initialize` on, it and its sub-layers don't train. Gradients still pass through."""
        layers: list[Layer] = [self, *sub_layers(self).values()]
        for layer in layers:
            holdings_of(layer).tuning.frozen = bool(frozen)
        return self

    def tune(self, *, rate_factor: float | None = None, weight_decay: float | None = None) -> Self:
        """Train this layer at a multiple of the optimizer's rate, or with its own weight decay."""
        with blame(self):
            if rate_factor is not None:
                holdings_of(self).tuning.rate_factor = settings.number("rate_factor", rate_factor)
            if weight_decay is not None:
                holdings_of(self).tuning.weight_decay = settings.number("weight_decay", weight_decay)
        return self

    def twin(self) -> Self:
        """A new layer with the same settings, which shares this one's weights. Their gradients add up."""
        twin = twin_of(self, {})
        twin.name = None
        return twin

    # For layers with backends of their own.

    def output_shape(self, shape: Shape) -> Shape:
        """Check the input's shape, set up what depends on it, and give the output's. It is asked for each new shape."""
        return shape

    def output_lengths(self, lengths: Values) -> Values | None:
        """For sequences of these lengths, those of the output, or None if the layer sums each one up."""
        if output_of(self).shape[:2] != layer_work(self).input.shape[:2]:
            raise BadFormatError(
                'it would take the padding of shorter sequences for data. Use steps="last" or a global pool.'
            )
        return lengths

    def numpy_forward(self, x: Values) -> Values:
        raise NotImplementedError(f"{self} must define forward(x), or else numpy_forward(x)")

    def numpy_backward(self, dy: Values) -> Values | None:
        """Write the parameters' gradients, and return the input's. That may be None if `input_gradient` is."""
        raise NotImplementedError(f"{self} must define forward(x), or else numpy_backward(dy)")

    def forward_launches(self, target: Target) -> Iterable[Launch]:
        return KernelUnit.launches(self, target)

    def backward_launches(self, target: Target) -> Iterable[Launch]:
        """From `output.gradient`, write the parameters' gradients, and `input_gradient` unless that is None."""
        return KernelUnit.launches(self, target)

    input_gradient = Default(lambda layer: layer_work(layer).input_gradient)
    """Where the input's gradient goes, or None if nothing needs it."""
    live = Default(lambda layer: layer_work(layer).live)
    dtype = Default(lambda layer: layer_work(layer).dtype)
    """What it computes in: float32, or float64 if its input or its precision is."""

    # As a unit.

    def launches(self, target: Target) -> Iterable[Launch]:
        return self.forward_launches(target)

    def initialize(self, device: Device | str) -> None:
        for tensor in layer_work(self).results():
            tensor.gradient_writers.clear()
            tensor.gradient_reader = None
        layer_work(self).calls[1].was_last = False
        super().initialize(device)

    def prepare(self) -> None:
        layer_work(self).prepare()

    @property
    def path(self) -> str:
        part_of = holdings_of(self).part_of
        return super().path if part_of is None else f"{part_of[0].path}/{part_of[1]}"

    def __str__(self) -> str:
        return f"{self.path} ({type(self).__name__})" if holdings_of(self).part_of else super().__str__()

    def __setattr__(self, name: str, value: object) -> None:
        if name == "frozen" and isinstance(value, bool):
            Layer.freeze(self, value)
        else:
            super().__setattr__(attribute_for(self, Layer, name, value), value)

    def __getstate__(self) -> dict[str, Any]:
        own, ports = holdings_of(self), [*holdings.input_names(self), engine_name(self, "output")]
        return portable_state(self, ports, Layer) | {
            "holdings": replace(own, tuning=copy.copy(own.tuning), part_of=None)
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore_state(self, state)
        layer_work(self).holdings, self.output = state["holdings"], Tensor(owner=self)

    def _run_seed(self) -> int:
        flow = holdings.outermost(self).workflow
        return flow.seed if flow else 0


def call_layer(
    layer: Layer, arguments: Any, keywords: dict[str, Any], training: bool | None, carry: bool | None = None
) -> Any:
    if TRACE.get() is not None:
        return call_in_a_trace(layer, partial(apply_layer, layer), arguments, keywords, training=training, carry=carry)
    (arguments, device), (firings, functions) = split_off_the_device(arguments, keywords), layer_work(layer).calls
    with firings.lock:
        try:  # which costs less than a `with`
            is_plain = len(arguments) == 1 and not keywords
            if is_plain and (repetition := firings.repeats(arguments[0], device, training)):
                functions.was_last = False
                return repetition.run(arguments[0])
            functions.was_last = not is_plain or is_wired(layer) or layer._GIVES_TUPLES  # noqa: SLF001
            if functions.was_last:
                device = device or functions.device or getattr(layer, "device", "auto")
                return functions.forward(arguments, keywords, device, training, carry, "float32")
            return firings.forward(arguments[0], device, training)
        except VelesError:
            with blame(layer):
                raise


def is_wired(layer: Layer) -> bool:
    """Its own arrays are then not free for calls."""
    return layer.workflow is not None or engine_name(layer, "input") in dict(data_links(layer))
