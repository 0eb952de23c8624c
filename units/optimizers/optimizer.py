"""What all optimizers share: rates, decay, clipping and launches. Each supplies only its rule."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from veles_lite import settings
from veles_lite.array import Array, Values
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError, GraphError, blame
from veles_lite.flow.graph import listing
from veles_lite.flow.kernel_unit import KernelUnit
from veles_lite.flow.unit import Unit, root_of
from veles_lite.flow.workflow import Workflow
from veles_lite.kernels.launch import Launch, ceil_div, teams
from veles_lite.units.batches.gradients import writers_beside
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.backward import Backward
from veles_lite.units.layers.layer import Layer
from veles_lite.units.networks.composite import Composite
from veles_lite.units.optimizers.schedules import History, Schedule

# Rates are planned on the host, in double precision, and uploaded for this many steps at a time.
_PLANNED_STEPS = 512
# OpenCL promises 1024 bytes of arguments, and each parameter takes three pointers.
_PARAMETERS_PER_LAUNCH = 40
_CHUNK = {"cpu": 4096, "gpu": 1024}
# As in PyTorch: it keeps a norm of zero from dividing.
_NORM_EPSILON = 1e-6


class Optimizer(KernelUnit):
    """Trains `parameters`, after scaling their gradients down together to a norm of at most `clip_norm`.

    `parameters` lists tensors, or layers and networks, whose weights needn't exist before `initialize`.
    A schedule also needs `steps_per_epoch` and `epochs`, and OnPlateau a Decision's `history`, assigned or linked.
    """

    NAME = "optimizer"
    FILE: ClassVar[str]
    DECOUPLED_DECAY: ClassVar[bool] = False
    """Whether weight decay shrinks the weights, rather than adding to their gradient."""

    parameters: Sequence[Tensor | Layer | Composite]
    steps_per_epoch: int
    epochs: int
    history: History = ()

    def __init__(
        self, rate: float | Schedule, weight_decay: float, clip_norm: float | None, name: str | None, force_numpy: bool
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.step = 0
        """How many steps it has taken."""
        with blame(self):
            self.rate = rate
            self.weight_decay = settings.number("weight_decay", weight_decay)
            self.clip_norm = None if clip_norm is None else settings.number("clip_norm", clip_norm, least=1e-30)
        self.demand("parameters")
        self.moments: list[Array] = []
        """For each parameter, (moment_count, *shape)."""
        self._rates = Array.zeros([_PLANNED_STEPS, 3])
        self._clocks: list[Array] = []
        self._epochs_seen = 0

    @property
    def rate(self) -> float | Schedule:
        """A new one takes effect at the next step."""
        return self._rate

    @rate.setter
    def rate(self, rate: float | Schedule) -> None:
        if isinstance(rate, Schedule):
            self.demand("steps_per_epoch", "epochs")
        self._rate = rate if isinstance(rate, Schedule) else settings.number("rate", rate)
        self._planned = range(0)
        self.assigned_rate = self._rate if self.step and not isinstance(self._rate, Schedule) else None
        """One that was set during the run, which a snapshot keeps."""

    @property
    def moment_count(self) -> int:
        raise NotImplementedError

    def corrections(self, step: int) -> tuple[float, float]:
        """Two numbers for `direction` that change with the step."""
        return 0.0, 0.0

    def direction(self, gradient: Values, moments: Values, corrections: tuple[float, float]) -> Values:
        """What the weights move against, at a rate of 1. It changes the moments in place."""
        raise NotImplementedError

    def constants(self) -> dict[str, object]:
        raise NotImplementedError

    def rate_at(self, step: int) -> float:
        rate = self._rate
        if not isinstance(rate, Schedule):
            return rate
        return rate.at(step, self.steps_per_epoch, self.epochs) * rate.scale(self.history)

    def prepare(self) -> None:
        self._trained = []
        for tensor in self.listed_tensors():
            if not isinstance(tensor, Tensor):
                raise BadFormatError(f"its parameters must come from layer.parameters(), unlike {tensor!r}.")
            if _is_frozen(tensor.owner) and not writers_beside(self, tensor):
                continue
            if not tensor.gradient.allocated:
                raise GraphError(f"nothing computes the gradients of {tensor.owner}. Link in a Backward unit for it.")
            self._trained.append(tensor)
        self._require_no_unlisted_weights()
        if isinstance(self._rate, Schedule) and self._rate.needs_history and self.history == ():
            raise GraphError("its schedule follows the validation loss. Call link_attrs(decision, 'history').")
        self.moments = [Array.zeros([self.moment_count, *tensor.shape], tensor.dtype) for tensor in self._trained]
        self._tunings = [self._tuning(tensor) for tensor in self._trained]
        self.step, self._planned, self.assigned_rate = 0, range(0), None

    def listed_tensors(self) -> list[object]:
        """A layer or a network among `parameters` stands for what it trains by now."""
        listed = ((part.parameters() if isinstance(part, Layer | Composite) else [part]) for part in self.parameters)
        return [*dict.fromkeys(itertools.chain(*listed))]

    def _require_no_unlisted_weights(self) -> None:
        root = root_of(self)
        units = [*root.walk()] if isinstance(root, Workflow) else []
        layers = [unit.layer for unit in units if isinstance(unit, Backward) and unit.layer.unlisted_tensors()]
        optimizers = [unit for unit in units if isinstance(unit, Optimizer)] if layers else []
        listed = {tensor for unit in optimizers for tensor in unit.listed_tensors()}
        for layer in (layer for layer in layers if not listed.issuperset(layer.unlisted_tensors())):
            raise GraphError(
                f"{layer} made its weights only now, after its parameters() were listed, so nothing would train them. "
                "List the layer itself in the optimizer's parameters."
            )

    def start_over(self) -> None:
        """Go back to the first step, with no momentum."""
        self.step, self._planned, self.assigned_rate = 0, range(0), None
        for moments in self.moments:
            moments.write(np.zeros(moments.shape, moments.dtype))

    def run(self) -> None:
        if isinstance(self._rate, Schedule) and self._rate.needs_history and len(self.history) != self._epochs_seen:
            self._planned = range(0)
        if self.device.backend != "numpy" and self.step not in self._planned:
            self._plan()
        super().run()
        self.step += 1
        for tensor in self._trained:
            tensor.gradient_terms.clear()

    def numpy_run(self) -> None:
        rate, corrections, scale = self.rate_at(self.step), self.corrections(self.step), 1.0
        with np.errstate(all="ignore"):
            if self.clip_norm is not None:
                norm = math.sqrt(sum(np.square(t.gradient.read(), dtype=float).sum() for t in self._trained))
                scale = min(self.clip_norm / (norm + _NORM_EPSILON), 1.0)
            for tensor, array, (factor, decay) in zip(self._trained, self.moments, self._tunings, strict=True):
                weights, gradient, moments = tensor.read(), scale * tensor.gradient.read(), array.read().copy()
                if decay and self.DECOUPLED_DECAY:
                    weights = weights * (1 - factor * rate * decay)
                elif decay:
                    gradient = gradient + decay * weights
                tensor.write(weights - factor * rate * self.direction(gradient, moments, corrections))
                array.write(moments)

    def launches(self, target: Target) -> Iterator[Launch]:
        chunk, self._clocks = _CHUNK[target.shapes], []
        everyone = range(len(self._trained))
        batches = [everyone[start : start + _PARAMETERS_PER_LAUNCH] for start in everyone[::_PARAMETERS_PER_LAUNCH]]
        scale = None if self.clip_norm is None or not batches else Array.temporary([1])
        if scale is not None:
            yield from self._clipping_launches(target, batches, scale)
        for numbers in batches:
            table, groups = self._table(numbers, chunk)
            self._clocks.append(Array.zeros([groups], np.int32))
            yield Launch(
                "optimizers/optimize.cl",
                grid=teams(target, groups, chunk),
                reads=[self._rates, scale, *(self._trained[n].gradient for n in numbers)],
                updates=[*(array for n in numbers for array in (self._trained[n], self.moments[n])), self._clocks[-1]],
                includes=["vectors.cl", self.FILE],
                constants={
                    "PARAMETERS(X)": table,
                    "CHUNK": chunk,
                    "MOMENTS": self.moment_count,
                    "CLIPPED": scale is not None,
                    "DECOUPLED_DECAY": self.DECOUPLED_DECAY,
                    **self.constants(),
                },
            )

    def _clipping_launches(self, target: Target, batches: list[range], scale: Array) -> Iterator[Launch]:
        chunk, done = _CHUNK[target.shapes], 0
        squares = Array.zeros([sum(ceil_div(tensor.size, chunk) for tensor in self._trained)])
        for numbers in batches:
            table, groups = self._table(numbers, chunk)
            yield Launch(
                "optimizers/sum_squares.cl",
                grid=teams(target, groups, chunk),
                reads=[self._trained[n].gradient for n in numbers],
                updates=[squares],
                constants={"PARAMETERS(X)": table, "CHUNK": chunk, "FIRST_CHUNK": done},
            )
            done += groups
        constants = {"CHUNKS": done, "CLIP_NORM": self.clip_norm, "EPSILON": _NORM_EPSILON}
        yield Launch(
            "optimizers/clip.cl", grid=teams(target, 1, done), reads=[squares], writes=[scale], constants=constants
        )

    def _table(self, numbers: range, chunk: int) -> tuple[str, int]:
        """The PARAMETERS of ocl/optimizers/chunks.cl, and how many work-groups they take."""
        *firsts, groups = itertools.accumulate((ceil_div(self._trained[n].size, chunk) for n in numbers), initial=0)
        entries = (
            "X({}, {}, {}, {!r}f, {!r}f)".format(n - numbers[0], self._trained[n].size, first, *self._tunings[n])
            for n, first in zip(numbers, firsts, strict=True)
        )
        return " ".join(entries), groups

    def _tuning(self, tensor: Tensor) -> tuple[float, float]:
        """The rate's factor and the decay, from whichever of the layers that train the tensor is tuned."""
        writers = [unit.layer for unit in writers_beside(self, tensor) if isinstance(unit, Backward)]
        layers = writers or ([tensor.owner] if isinstance(tensor.owner, Layer) else [])
        tuned = {layer.tuning_of(tensor): layer for layer in layers}
        tuned.pop((1, None), None)
        if len(tuned) > 1:
            raise GraphError(f"{listing(tuned.values())} share weights, but are tuned differently.")
        factor, decay = next(iter(tuned), (1, None))
        decay = self.weight_decay if decay is None else decay
        return settings.number("rate_factor", factor), settings.number("weight_decay", decay)

    def _plan(self) -> None:
        self._planned, self._epochs_seen = range(self.step, self.step + _PLANNED_STEPS), len(self.history)
        self._rates.write([(self.rate_at(step), *self.corrections(step)) for step in self._planned])
        for clocks in self._clocks:
            clocks.write(np.zeros(clocks.shape, np.int32))


def _is_frozen(owner: Unit | None) -> bool:
    while isinstance(owner, Layer) and not owner.frozen:
        owner = owner.part_of[0] if owner.part_of else None
    return isinstance(owner, Layer)
