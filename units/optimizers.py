"""Optimizers: each firing moves all parameters one step against their gradients."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError, GraphError, blame
from veles_lite.kernels.kernel_unit import KernelUnit
from veles_lite.kernels.launch import Grid, Launch, ceil_div, group_size
from veles_lite.units import settings
from veles_lite.units.schedules import Schedule
from veles_lite.units.tensor import Tensor

# Rates are planned on the host, in double precision, and uploaded for this many steps at a time.
_PLANNED_STEPS = 512
# OpenCL promises 1024 bytes of arguments, and each parameter takes three pointers.
_PARAMETERS_PER_LAUNCH = 40
_CHUNK = {"cpu": 4096, "gpu": 1024}


class Optimizer(KernelUnit):
    """Trains `parameters`. A schedule also needs `steps_per_epoch` and `epochs`, assigned or linked."""

    NAME = "optimizer"
    FILE: ClassVar[str]

    parameters: Sequence[Tensor]
    steps_per_epoch: int
    epochs: int

    def __init__(self, rate: float | Schedule, weight_decay: float, name: str | None, force_numpy: bool) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.rate = rate
            self.weight_decay = settings.number("weight_decay", weight_decay)
        self.demand("parameters")
        self.step = 0
        """How many steps it has taken."""
        self.moments: list[Array] = []
        """For each parameter, (moment_count, *shape)."""
        self._rates = Array.zeros([_PLANNED_STEPS, 2])
        self._clocks: list[Array] = []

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

    @property
    def moment_count(self) -> int:
        raise NotImplementedError

    def rates(self, step: int) -> tuple[float, float]:
        """The two numbers that `update` gets at a step."""
        return self.rate_at(step), 0.0

    def update(self, weights: Values, gradient: Values, moments: Values, rates: tuple[float, float]) -> Values:
        """The new weights. It changes the moments in place."""
        raise NotImplementedError

    def constants(self) -> dict[str, object]:
        raise NotImplementedError

    def rate_at(self, step: int) -> float:
        rate = self._rate
        return rate.at(step, self.steps_per_epoch, self.epochs) if isinstance(rate, Schedule) else rate

    def prepare(self) -> None:
        self._trained = list(dict.fromkeys(self.parameters))
        for tensor in self._trained:
            if not isinstance(tensor, Tensor):
                raise BadFormatError(f"its parameters must come from layer.parameters(), unlike {tensor!r}.")
            if not tensor.gradient.allocated:
                raise GraphError(f"nothing computes the gradients of {tensor.owner}. Link in a Backward unit for it.")
        self.moments = [Array.zeros([self.moment_count, *tensor.shape], tensor.dtype) for tensor in self._trained]
        self.step, self._planned = 0, range(0)

    def restart(self) -> None:
        """Go back to the first step, with no momentum."""
        self.step, self._planned = 0, range(0)
        for moments in self.moments:
            moments.write(np.zeros(moments.shape, moments.dtype))

    def run(self) -> None:
        if self.program is not None and self.step not in self._planned:
            self._planned = range(self.step, self.step + _PLANNED_STEPS)
            self._rates.write([self.rates(step) for step in self._planned])
            for clocks in self._clocks:
                clocks.write(np.zeros(clocks.shape, np.int32))
        super().run()
        self.step += 1

    def numpy_run(self) -> None:
        rates = self.rates(self.step)
        with np.errstate(all="ignore"):
            for tensor, array in zip(self._trained, self.moments, strict=True):
                weights, gradient, moments = tensor.read(), tensor.gradient.read(), array.read().copy()
                if self.weight_decay:
                    gradient = gradient + self.weight_decay * weights
                tensor.write(self.update(weights, gradient, moments, rates))
                array.write(moments)

    def launches(self, target: Target) -> Iterator[Launch]:
        chunk, self._clocks = _CHUNK[target.shapes], []
        for start in range(0, len(self._trained), _PARAMETERS_PER_LAUNCH):
            share = slice(start, start + _PARAMETERS_PER_LAUNCH)
            tensors, moments = self._trained[share], self.moments[share]
            *firsts, groups = itertools.accumulate((ceil_div(tensor.size, chunk) for tensor in tensors), initial=0)
            table = " ".join(f"X({n}, {tensors[n].size}, {first})" for n, first in enumerate(firsts))
            self._clocks.append(Array.zeros([groups], np.int32))
            yield Launch(
                "training/optimize.cl",
                grid=Grid(groups, group_size(target, chunk) if target.shapes == "gpu" else 1),
                reads=[self._rates, *(tensor.gradient for tensor in tensors)],
                updates=[*itertools.chain(*zip(tensors, moments, strict=True)), self._clocks[-1]],
                includes=["vectors.cl", self.FILE],
                constants={
                    "PARAMETERS(X)": table,
                    "CHUNK": chunk,
                    "MOMENTS": self.moment_count,
                    "WEIGHT_DECAY": self.weight_decay,
                    **self.constants(),
                },
            )


class SGD(Optimizer):
    """Gradient descent. `weight_decay` adds that share of each parameter to its gradient."""

    MAPPING = ("sgd",)
    FILE = "training/sgd.cl"

    def __init__(
        self,
        rate: float | Schedule = 0.01,
        momentum: float = 0.0,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(rate, weight_decay, name, force_numpy)
        with blame(self):
            self.momentum, self.nesterov = settings.number("momentum", momentum, below=1), bool(nesterov)
            if nesterov and not momentum:
                raise BadFormatError("nesterov=True needs a momentum above 0.")

    @property
    def moment_count(self) -> int:
        return 1 if self.momentum else 0

    def update(self, weights: Values, gradient: Values, moments: Values, rates: tuple[float, float]) -> Values:
        if self.momentum:
            moments[0] = self.momentum * moments[0] + gradient
            gradient = gradient + self.momentum * moments[0] if self.nesterov else moments[0]
        return weights - rates[0] * gradient

    def constants(self) -> dict[str, object]:
        return {"MOMENTUM": self.momentum, "NESTEROV": self.nesterov}


class Adam(Optimizer):
    """Adam. `weight_decay` adds that share of each parameter to its gradient."""

    MAPPING = ("adam",)
    FILE = "training/adam.cl"

    def __init__(
        self,
        rate: float | Schedule = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(rate, weight_decay, name, force_numpy)
        with blame(self):
            if not isinstance(betas, tuple | list) or len(betas) != 2:
                raise BadFormatError(f"betas must be two numbers, not {betas!r}.")
            self.betas = [settings.number("each of betas", beta, below=1) for beta in betas]
            # Any smaller, and float32 would round it to zero.
            self.epsilon = settings.number("epsilon", epsilon, least=1e-30)

    @property
    def moment_count(self) -> int:
        return 2

    def rates(self, step: int) -> tuple[float, float]:
        mean_bias, root_bias = 1 - self.betas[0] ** (step + 1), math.sqrt(1 - self.betas[1] ** (step + 1))
        return self.rate_at(step) * root_bias / mean_bias, self.epsilon * root_bias

    def update(self, weights: Values, gradient: Values, moments: Values, rates: tuple[float, float]) -> Values:
        moments[0] += (1 - self.betas[0]) * (gradient - moments[0])
        moments[1] += (1 - self.betas[1]) * (gradient * gradient - moments[1])
        updated: Values = weights - rates[0] * moments[0] / (np.sqrt(moments[1]) + rates[1])
        return updated

    def constants(self) -> dict[str, object]:
        return {"MEAN_SHARE": 1 - self.betas[0], "SQUARE_SHARE": 1 - self.betas[1]}
