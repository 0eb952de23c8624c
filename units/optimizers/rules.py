"""The optimizers, with PyTorch's formulas."""

from collections.abc import Sequence

from veles_lite import ops, settings
from veles_lite.errors import BadFormatError, blame
from veles_lite.ops import Value
from veles_lite.units.optimizers.optimizer import Optimizer
from veles_lite.units.optimizers.schedules import Schedule

# Any smaller, and float32 would round it to zero.
_LEAST_EPSILON = 1e-30


class SGD(Optimizer):
    """Gradient descent. `weight_decay` adds that fraction of each parameter to its gradient.

    Args:
        rate: A number or a `Schedule`. It may be assigned during a run.
        momentum: How much of the last step carries over.
        nesterov: Whether the momentum looks a step ahead.
        clip_norm: All gradients are scaled down together to at most this norm.

    Examples:
        >>> optimizer = SGD(Cosine(0.1), momentum=0.9, weight_decay=5e-4)
    """

    MAPPING = ("sgd",)

    def __init__(
        self,
        rate: float | Schedule = 0.01,
        momentum: float = 0.0,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(rate, weight_decay=weight_decay, clip_norm=clip_norm, name=name, force_numpy=force_numpy)
        with blame(self):
            self.momentum, self.nesterov = settings.number("momentum", momentum, below=1), bool(nesterov)
            if nesterov and not momentum:
                raise BadFormatError("nesterov=True needs a momentum above 0.")

    @property
    def moment_count(self) -> int:
        return 1 if self.momentum > 0 else 0

    def direction(self, gradient: Value, moments: list[Value], corrections: Sequence[Value]) -> Value:
        if self.momentum > 0:
            moments[0] = self.momentum * moments[0] + gradient
            gradient = gradient + self.momentum * moments[0] if self.nesterov else moments[0]
        return gradient


class Adam(Optimizer):
    """Adam. `weight_decay` adds that fraction of each parameter to its gradient.

    `betas` are the decays of the two moments, and `epsilon` is added to the second's root. `rate` and `clip_norm` are
    as for `SGD`.

    Examples:
        >>> optimizer = Adam(1e-3, clip_norm=1)
    """

    MAPPING = ("adam",)

    def __init__(
        self,
        rate: float | Schedule = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(rate, weight_decay=weight_decay, clip_norm=clip_norm, name=name, force_numpy=force_numpy)
        with blame(self):
            if not isinstance(betas, tuple | list) or len(betas) != 2:
                raise BadFormatError(f"betas must be two numbers, not {betas!r}.")
            self.betas = [settings.number("each of betas", beta, below=1) for beta in betas]
            self.epsilon = settings.number("epsilon", epsilon, least=_LEAST_EPSILON)

    @property
    def moment_count(self) -> int:
        return 2

    def corrections(self, step: int) -> tuple[float, ...]:
        """Both bias corrections, folded into a factor and into what is added to the root."""
        mean_bias, root_bias = 1 - self.betas[0] ** (step + 1), (1 - self.betas[1] ** (step + 1)) ** 0.5
        return root_bias / mean_bias, self.epsilon * root_bias

    def direction(self, gradient: Value, moments: list[Value], corrections: Sequence[Value]) -> Value:
        moments[0] += (1 - self.betas[0]) * (gradient - moments[0])
        moments[1] += (1 - self.betas[1]) * (gradient * gradient - moments[1])
        return corrections[0] * moments[0] / (ops.sqrt(moments[1]) + corrections[1])


class AdamW(Adam):
    """Adam whose `weight_decay` shrinks each parameter by that fraction times the rate, whatever its gradient.

    Its other arguments are those of `Adam`.

    Examples:
        >>> optimizer = AdamW(Warmup(Cosine(3e-4)), weight_decay=0.1)
    """

    MAPPING = ("adamw",)
    DECOUPLED_DECAY = True

    def __init__(
        self,
        rate: float | Schedule = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
        clip_norm: float | None = None,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(
            rate, betas=betas, epsilon=epsilon, weight_decay=weight_decay, clip_norm=clip_norm,
            name=name, force_numpy=force_numpy,
        )  # fmt: skip


class RMSprop(Optimizer):
    """Divides the gradient by the root of its running mean square, of which the fraction `alpha` stays at each step.

    `epsilon` is added to that root. `rate`, `momentum`, `weight_decay` and `clip_norm` are as for `SGD`.

    Examples:
        >>> optimizer = RMSprop(1e-3, momentum=0.9)
    """

    MAPPING = ("rmsprop",)

    def __init__(
        self,
        rate: float | Schedule = 0.01,
        momentum: float = 0.0,
        *,
        alpha: float = 0.99,
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(rate, weight_decay=weight_decay, clip_norm=clip_norm, name=name, force_numpy=force_numpy)
        with blame(self):
            self.momentum = settings.number("momentum", momentum, below=1)
            self.alpha = settings.number("alpha", alpha, below=1)
            self.epsilon = settings.number("epsilon", epsilon, least=_LEAST_EPSILON)

    @property
    def moment_count(self) -> int:
        return 2 if self.momentum > 0 else 1

    def direction(self, gradient: Value, moments: list[Value], corrections: Sequence[Value]) -> Value:
        moments[0] += (1 - self.alpha) * (gradient * gradient - moments[0])
        direction = gradient / (ops.sqrt(moments[0]) + self.epsilon)
        if self.momentum > 0:
            direction = moments[1] = self.momentum * moments[1] + direction
        return direction
