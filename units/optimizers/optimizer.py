"""What all optimizers share: rates, decay, clipping and moments. Each supplies only its rule."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

from veles_lite import ops, settings
from veles_lite.array import Array, Values
from veles_lite.compiler.planned import PlannedArray
from veles_lite.compiler.product_updates import LEAST_MATRIX
from veles_lite.compiler.row_updates import LEAST_TABLE
from veles_lite.compiler.sealing import LEAST_MOMENT, sealed
from veles_lite.errors import BadFormatError, GraphError, blame, shape_text
from veles_lite.flow.kernel_unit import overrides
from veles_lite.flow.precision import floats_of
from veles_lite.flow.steady import Steady
from veles_lite.flow.traced import TracedUnit
from veles_lite.flow.unit import Unit, wiring
from veles_lite.ops import Value
from veles_lite.ops.norms import sum_of_squares
from veles_lite.transforms.places import is_ours
from veles_lite.transforms.tracing import Trace, current_trace, untraced
from veles_lite.units.batches.gradient_parts import PassesRows, load_gradient
from veles_lite.units.batches.gradients import writers_beside
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.backward import Backward
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.tracer import Tracer
from veles_lite.units.networks.composite import Composite
from veles_lite.units.optimizers.minimizing import gradients_of, trained_arrays, with_added_losses
from veles_lite.units.optimizers.parameters import (
    Tunings,
    is_frozen,
    listed_arrays,
    listed_layers,
    owner_of,
    tunings_of,
)
from veles_lite.units.optimizers.schedules import History, Schedule, Warmup

# As in PyTorch: it keeps a norm of zero from dividing.
_NORM_EPSILON = 1e-6


class Optimizer(TracedUnit):
    """The base of all optimizers. A subclass gives `moment_count`, and `direction` in `ops`.

    An optimizer trains `parameters`, which lists tensors, or layers and networks, whose weights needn't exist before
    `initialize`. A schedule also needs `steps_per_epoch` and `epochs`, and OnPlateau a Decision's `history`, assigned
    or linked. In a `jit` function, `minimize` takes a step.

    Args:
        rate: A number or a `Schedule`. It may be assigned during a run.
        weight_decay: That fraction of each parameter is added to its gradient.
        clip_norm: All gradients are scaled down together to at most this norm.

    Examples:
        >>> from veles_lite import ops
        >>> class Adagrad(Optimizer):
        ...     moment_count = 1
        ...
        ...     def direction(self, gradient, moments, corrections):
        ...         moments[0] += gradient * gradient
        ...         return gradient / (ops.sqrt(moments[0]) + 1e-10)
        >>> optimizer = Adagrad(0.01, clip_norm=1)
    """

    NAME = "optimizer"
    DECOUPLED_DECAY: ClassVar[bool] = False
    """Whether weight decay shrinks the weights, rather than adding to their gradient."""

    parameters: Sequence[Tensor | Layer | Composite]
    steps_per_epoch: int
    epochs: int
    history: History = ()

    def __init__(
        self,
        rate: float | Schedule,
        *,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.step = 0
        """How many steps it has taken."""
        with blame(self):
            self.rate = rate
            self.weight_decay = settings.number("weight_decay", weight_decay)
            self.clip_norm = None if clip_norm is None else settings.number("clip_norm", clip_norm, least=1e-30)
        self.demand("parameters")
        self._moments: dict[Array, list[Array]] = {}
        self._scale = 1.0

    @property
    def rate(self) -> float | Schedule:
        """A new one takes effect at the next step."""
        return self._rate

    @rate.setter
    def rate(self, rate: float | Schedule) -> None:
        if current_trace() is not None:
            raise GraphError("make an optimizer, and assign its rate, outside the function that is compiled.")
        if isinstance(rate, Schedule):
            self.demand("steps_per_epoch", "epochs")
        self._rate = rate if isinstance(rate, Schedule) else settings.number("rate", rate)
        self._scaled_for: object = None
        self.assigned_rate = self._rate if self.step and not isinstance(self._rate, Schedule) else None
        """One that was set during the run, which a snapshot keeps."""

    @property
    def moment_count(self) -> int:
        """How many arrays of each parameter's shape the rule keeps. They start at zero."""
        return 0

    def corrections(self, step: int) -> tuple[float, ...]:
        """Numbers for `direction` that change with the step, which counts from 0. They are asked for ahead of time."""
        return ()

    def direction(self, gradient: Value, moments: list[Value], corrections: Sequence[Value]) -> Value:
        """What the weights move against, at a rate of 1. Assign the new moments to the items of `moments`."""
        raise BadFormatError("it has no rule. Define direction(self, gradient, moments, corrections).")

    def update(
        self,
        weights: Value,
        gradient: Value,
        moments: list[Value],
        corrections: Sequence[Value],
        rate: Value,
        weight_decay: float,
    ) -> Value:
        """One parameter's new weights. The gradient is clipped already, and the rate and decay are its layer's own."""
        if weight_decay > 0 and self.DECOUPLED_DECAY:
            weights = weights - rate * weight_decay * weights
        elif weight_decay > 0:
            gradient = gradient + weights * weight_decay
        return weights - rate * self.direction(gradient, moments, corrections)

    def minimize(self, loss: Value, parameters: object) -> Value:
        """In a `jit` function: take one step against the gradient of `loss`, which is one number.

        `parameters` is a layer, a network or an `Array`, or a list or dict of them. Frozen layers stay as they are.
        What layers add with `add_loss`, in the calls that the loss comes from, counts too. The sum is returned.

        Examples:
            >>> from veles_lite import Array, jit
            >>> position, optimizer = Array(np.float32([4])), SGD(0.25)
            >>> step = jit(lambda: optimizer.minimize((position**2).sum(), position))
            >>> float(step()), position.read().tolist()
            (16.0, [2.0])
        """
        with blame(self):
            trace = current_trace()
            if trace is None or isinstance(trace.reader, Tracer):
                raise GraphError("minimize works only in a jit function, and outside of any layer's forward.")
            if trace.is_nested:
                raise GraphError(
                    "minimize counts its steps on the host, so it can't stand in a loop's body, a branch or vmap. "
                    "Call the jit function once for each step, or carry the weights and use grad."
                )
            self._require_what_the_schedule_needs()
            total, trainers = with_added_losses(trace, loss), trained_arrays(parameters)
            gradients = gradients_of(total, trainers)
            dtype = np.result_type(trace.options.dtype, *(array.dtype for array in gradients))
            self._trace_step(trace, gradients, tunings_of(trainers, self.weight_decay), dtype)
        return total

    def rate_at(self, step: int) -> float:
        rate = self._rate
        if not isinstance(rate, Schedule):
            return rate
        # A schedule goes through the whole history for its scale, which is too slow for every step.
        history = self.history
        known = len(history), history[-1] if history else None
        if known != self._scaled_for:
            self._scaled_for, self._scale = known, rate.scale(history)
        return rate.at(step, self.steps_per_epoch, self.epochs) * self._scale

    def prepare(self) -> None:
        self._trained = []
        for tensor in self.listed_tensors():
            if not isinstance(tensor, Tensor):
                raise BadFormatError(f"its parameters must come from layer.parameters(), unlike {tensor!r}.")
            if is_frozen(owner_of(tensor)) and not writers_beside(self, tensor):
                continue
            if not tensor.gradient.allocated:
                raise GraphError(f"nothing computes the gradients of {tensor.owner}. Link in a Backward unit for it.")
            self._trained.append(tensor)
        owners = [tensor.owner for tensor in self.listed_tensors() if isinstance(tensor, Tensor)]
        layers = [*listed_layers(self.parameters), *(owner for owner in owners if owner is not None)]
        self._were_frozen = {layer: is_frozen(layer) for layer in layers}
        self._require_what_the_schedule_needs()
        settings.number("weight_decay", self.weight_decay)
        self._moments = {tensor: [] for tensor in self._trained}
        self._ask_for_parts()
        self.start_over()

    def _ask_for_parts(self) -> None:
        """Of large gradients that come straight from the backward pass. A unit in between may want them whole."""
        unbroken: list[Unit] = [self]
        while len(sources := [*wiring(unbroken[-1]).sources]) == 1:
            if not isinstance(sources[0], Backward | Optimizer | PassesRows):
                break
            unbroken += sources
        self._in_parts: list[Tensor] = []
        for tensor in self._trained:
            writers = writers_beside(self, tensor)
            if tensor.size < min(LEAST_TABLE, LEAST_MATRIX) or tensor.gradient.kept or not writers:
                continue
            if any(isinstance(unit, PassesRows) and tensor not in unit.tables for unit in unbroken):
                continue
            if isinstance(last := writers[-1], Backward) and last in unbroken:
                last.in_parts.append(tensor)
                self._in_parts.append(tensor)

    def listed_tensors(self) -> list[object]:
        """A layer or a network among `parameters` stands for what it trains by now."""
        return listed_arrays(self.parameters)

    def _require_what_the_schedule_needs(self) -> None:
        with untraced():
            if not isinstance(self._rate, Schedule):
                return
            if not (hasattr(self, "steps_per_epoch") and hasattr(self, "epochs")):
                raise GraphError("its schedule spans a run. Assign the optimizer's steps_per_epoch and epochs.")
            if self._rate.needs_history and self.history == ():
                raise GraphError(
                    "its schedule follows the validation loss. Call link_attrs(decision, 'history'), or assign a "
                    "list as its history, and append {'validation_loss': ...} to that after each epoch."
                )

    def read_moments(self) -> list[Values]:
        """For each parameter that it trains, (moment_count, *shape)."""
        stacks = []
        for tensor in self._moments:
            values = [array.read() for array in self._moments_of(tensor)]
            stacks.append(np.array(values, tensor.dtype).reshape(len(values), *tensor.shape))
        return stacks

    def write_moments(self, moments: Sequence[Values]) -> None:
        """Momentum may have been turned on or off since they were read: missing moments are zero."""
        if len(moments) != len(self._moments):
            raise BadFormatError(f"{self} trains {len(self._moments)} parameters, but got moments for {len(moments)}.")
        for number, (tensor, stack) in enumerate(zip(self._moments, moments, strict=True)):
            if not np.ndim(stack) or np.shape(stack)[1:] != tensor.shape:
                raise BadFormatError(
                    f"{self}: the moments of parameter {number} must be "
                    f"{shape_text((self.moment_count, *tensor.shape))}, not {shape_text(np.shape(stack))}."
                )
        self._clear_moments()
        for tensor, stack in zip(self._moments, moments, strict=True):
            for array, values in zip(self._moments_of(tensor), stack, strict=False):
                array.write(values)

    def arrays_with_moments(self) -> list[Array]:
        """In the order of `read_moments`."""
        return [*self._moments]

    def keep_moments_for(self, arrays: Sequence[Array]) -> None:
        """Lets `write_moments` come before the first `minimize`."""
        self._moments = {array: self._moments.get(array, []) for array in arrays}

    def saved_progress(self) -> dict[str, object]:
        """Where it stands, for `resume_from`."""
        return {"step": self.step, "rate": self.assigned_rate, "moments": self.read_moments()}

    def resume_from(self, step: int, rate: float | None, moments: Sequence[Values]) -> None:
        self.step = step
        if rate is not None:
            self.rate = rate
        if moments:
            self.write_moments(moments)

    def start_over(self) -> None:
        """Go back to the first step, with no momentum."""
        self.step, self.assigned_rate = 0, None
        self._clear_moments()

    def _clear_moments(self) -> None:
        for array in itertools.chain(*self._moments.values()):
            devices = array.fresh_on
            array.write(np.zeros(array.shape, array.dtype))
            for device in devices:  # or the first step would stop for them
                array.send(device)

    def _moments_of(self, tensor: Array) -> list[Array]:
        """Missing ones are made. Surplus ones are kept, since a program that was traced earlier may hold them."""
        count = settings.integer("moment_count", self.moment_count, 0)
        with untraced():
            arrays = self._moments.setdefault(tensor, [])
            while len(arrays) < count:
                arrays.append(Array.zeros(tensor.shape, tensor.dtype))
        return arrays[:count]

    def host_dtype(self) -> DTypeLike:
        return np.result_type(floats_of(self), *{tensor.dtype for tensor in self._trained})

    def touched_arrays(self) -> Iterable[Array]:
        return [array for tensor in self._trained for array in (tensor, tensor.gradient)]

    def trace_firing(self, trace: Trace, training: bool) -> None:
        for layer, was_frozen in self._were_frozen.items():
            if is_frozen(layer) != was_frozen:
                raise GraphError(
                    f"{layer} was frozen or unfrozen after its workflow was initialized. Call fit or initialize again. "
                    "To hold a layer still for a part of a run, use tune(rate_factor=0)."
                )
        in_parts = {*self._in_parts}
        gradients: dict[Array, Value] = {
            tensor: load_gradient(trace, tensor.gradient) if tensor in in_parts else trace.load(tensor.gradient)
            for tensor in self._trained
        }
        trainers: dict[Array, list[Layer]] = {
            tensor: [unit.layer for unit in writers_beside(self, tensor) if isinstance(unit, Backward)]
            for tensor in self._trained
        }
        self._trace_step(trace, gradients, tunings_of(trainers, self.weight_decay), self.host_dtype())
        for tensor in self._trained:
            if len(tensor.gradient_writers) > 1:
                trace.before_region(tensor.gradient_terms.clear)

    def _trace_step(self, trace: Trace, gradients: Mapping[Array, Value], tunings: Tunings, dtype: DTypeLike) -> None:
        numbers = PlannedArray(self._numbers_at, 1 + len(self.corrections(0)), dtype)
        trace.before_region(_StepCounter(self, numbers))
        with sealed():
            rate, *corrections = trace.load(numbers)
            for tensor, gradient in self._clipped(gradients).items():
                arrays, (factor, decay) = self._moments_of(tensor), tunings[tensor]
                moments = [trace.load(array) for array in arrays]
                weights = self.update(trace.load(tensor), gradient, moments, tuple(corrections), rate * factor, decay)
                _check_results(tensor, weights, moments, len(arrays))
                trace.store(tensor, weights)
                for array, moment in zip(arrays, moments, strict=True):
                    trace.store(array, ops.where(abs(moment) < LEAST_MOMENT, 0, moment))

    def _numbers_at(self, step: int) -> tuple[float, ...]:
        return self.rate_at(step), *self.corrections(step)

    def _clipped(self, gradients: Mapping[Array, Value]) -> Mapping[Array, Value]:
        if self.clip_norm is None:
            return gradients
        norm = ops.sqrt(sum_of_squares(gradients.values()))
        scale = ops.minimum(ops.divide(self.clip_norm, norm + _NORM_EPSILON), 1.0)
        return {tensor: gradient * scale for tensor, gradient in gradients.items()}


class _StepCounter(Steady):
    """Comes before each step: it puts that step's rate and corrections in place."""

    def __init__(self, optimizer: Optimizer, numbers: PlannedArray) -> None:
        self._optimizer, self._numbers = optimizer, numbers

    def __call__(self) -> None:
        self._numbers.move_to(self._optimizer.step)
        self._optimizer.step += 1

    def steady_firings(self) -> int:
        """A user's schedule may look at anything, such as the clock, so it is asked at each step."""
        rate = self._optimizer.rate
        while type(rate) is Warmup:
            rate = rate.schedule
        has_own_schedule = isinstance(rate, Schedule) and not is_ours(type(rate).__module__)
        if has_own_schedule or overrides(self._optimizer, Optimizer, "rate_at"):
            return 0
        return self._numbers.longest_stretch

    def skip_firings(self, count: int) -> None:
        optimizer, steps = self._optimizer, range(self._optimizer.step, self._optimizer.step + count)
        rates = map(optimizer.rate_at, steps) if isinstance(optimizer.rate, Schedule) else [optimizer.rate] * count
        rows = [(rate, *others) for rate, others in zip(rates, map(optimizer.corrections, steps), strict=True)]
        self._numbers.move_through(steps.start, rows)
        optimizer.step += count

    def counters(self) -> list[tuple[object, str]]:
        return [(self._optimizer, "step"), (self._numbers, "version")]


def _check_results(tensor: Array, weights: object, moments: Sequence[object], count: int) -> None:
    if len(moments) != count:
        raise BadFormatError(f"its rule leaves {len(moments)} moments, but its moment_count is {count}.")
    for name, value in [("new weights", weights), *((f"moments[{n}]", moment) for n, moment in enumerate(moments))]:
        if not isinstance(value, Value) or value.shape != tensor.shape:
            raise BadFormatError(
                f"its rule gives {value!r} as the {name} of a {shape_text(tensor.shape)} parameter. "
                "Compute a value of that shape, with ops."
            )
