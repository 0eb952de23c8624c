"""Layers that rescale their values."""

from veles_lite import ops, settings
from veles_lite.array import Array
from veles_lite.errors import BadFormatError, blame
from veles_lite.ops import Value
from veles_lite.ops.elementwise import as_float
from veles_lite.ops.graph import input_text
from veles_lite.ops.normalization import group_norm, local_response_norm, running_batch_norm
from veles_lite.ops.views import named
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.holdings import holdings_of
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.tracer import current_tracer
from veles_lite.units.layers.work import layer_work


class Normalization(Layer):
    """To mean 0 and variance 1, and then times `weights`, plus `bias`."""

    NAME = "norm"
    TRAINED = ("weights", "bias")

    weights: Tensor
    bias: Tensor

    def __init__(self, epsilon: float, name: str | None, force_numpy: bool) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.epsilon = settings.number("epsilon", epsilon, least=1e-30)

    def _scale_and_shift(self, x: Value) -> tuple[Value, Value]:
        if x.ndim < 2:
            raise BadFormatError(f"it needs (batch, features), not a {input_text(x)}.")
        return self.parameter("weights", x.shape[-1], init=1), self.parameter("bias", x.shape[-1], init=0)


class BatchNorm(Normalization):
    """Standardizes each channel: in training by the batch's statistics, and otherwise or if frozen by running ones.

    Each training batch moves those by the fraction `momentum`. It then scales by `weights` and shifts by `bias`.
    `epsilon` is added to the variance.

    Examples:
        >>> BatchNorm()(np.array([[1.0], [5]]), training=True).round(2).tolist()
        [[-1.0], [1.0]]
    """

    MAPPING = ("batch_norm",)
    RUNNING = ("running_mean", "running_variance")
    STATE = ("weights", "bias", *RUNNING)

    def __init__(
        self, momentum: float = 0.1, epsilon: float = 1e-5, *, name: str | None = None, force_numpy: bool = False
    ) -> None:
        super().__init__(epsilon, name, force_numpy)
        with blame(self):
            self.momentum = settings.fraction("momentum", momentum)
        self.running_mean, self.running_variance = Array(), Array()

    def prepare(self) -> None:
        super().prepare()
        backward = layer_work(self).backward
        learns = backward and not backward.on_standby and self.workflow and not holdings_of(self).tuning.frozen
        if learns and self.input.size == self.input.shape[-1]:
            raise BadFormatError("it can't learn from one value a channel. Use a larger batch, or a LayerNorm.")

    def forward(self, x: Value) -> Value:
        (weights, bias), tracer = self._scale_and_shift(x), current_tracer()
        old_mean = self.parameter("running_mean", x.shape[-1], init=0, trainable=False)
        old_variance = self.parameter("running_variance", x.shape[-1], init=1, trainable=False)
        if not self.training or holdings_of(self).tuning.frozen:
            y = (x - old_mean) * (weights / ops.sqrt(old_variance + self.epsilon)) + bias
            state = weights, bias, old_mean, old_variance
            return named(y, "batch_norm", x, *state, epsilon=self.epsilon, momentum=self.momentum)
        arrays = [tracer.variable(array) for array in (self.running_mean, self.running_variance)]
        running = [*map(tracer.trace.load, arrays)]
        with tracer.sharing_the_batch():
            y, _, _, moved = running_batch_norm(as_float(x), weights, bias, self.epsilon, running, self.momentum)
        for array, value in zip(arrays, moved, strict=True):
            tracer.trace.store(array, value)
        return y


class LayerNorm(Normalization):
    """Standardizes the last axis of each sample, step or pixel by itself.

    It then scales by `weights` and shifts by `bias`. `epsilon` is added to the variance.

    Examples:
        >>> LayerNorm()(np.array([[1.0, 5]])).round(2).tolist()
        [[-1.0, 1.0]]
    """

    MAPPING = ("layer_norm",)
    STATE = ("weights", "bias")

    def __init__(self, *, epsilon: float = 1e-5, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(epsilon, name, force_numpy)

    def forward(self, x: Value) -> Value:
        return ops.layer_norm(x, *self._scale_and_shift(x), epsilon=self.epsilon)


class GroupNorm(Normalization):
    """Standardizes each sample by itself, in so many `groups` of neighbouring channels.

    It then scales by `weights` and shifts by `bias`. `epsilon` is added to the variance.

    Examples:
        >>> GroupNorm(groups=2)(np.ones((2, 6, 6, 8))).shape
        (2, 6, 6, 8)
    """

    MAPPING = ("group_norm",)
    STATE = ("weights", "bias")

    def __init__(
        self, groups: int, *, epsilon: float = 1e-5, name: str | None = None, force_numpy: bool = False
    ) -> None:
        super().__init__(epsilon, name, force_numpy)
        with blame(self):
            self.groups = settings.integer("groups", groups)

    def forward(self, x: Value) -> Value:
        weights, bias = self._scale_and_shift(x)
        if x.shape[-1] % self.groups:
            raise BadFormatError(f"the {x.shape[-1]} channels of its {input_text(x)} don't make {self.groups} groups.")
        return group_norm(x, self.groups, weights, bias, self.epsilon)


class RMSNorm(Layer):
    """Divides the last axis by the root of its mean square, and scales it by `weights`.

    `epsilon` is added to the mean square.

    Examples:
        >>> RMSNorm()(np.array([[-3.0, 3]])).round(2).tolist()
        [[-1.0, 1.0]]
    """

    MAPPING = ("rms_norm",)
    NAME = "norm"
    STATE = TRAINED = ("weights",)

    def __init__(self, *, epsilon: float = 1e-6, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.epsilon = settings.number("epsilon", epsilon, least=1e-30)

    def forward(self, x: Value) -> Value:
        scale = 1 / ops.sqrt(ops.mean(x * x, axis=-1, keepdims=True) + self.epsilon)
        return x * scale * self.parameter("weights", x.shape[-1], init=1)


class L2Norm(Layer):
    """Scales the last axis to the length 1."""

    MAPPING = ("l2_norm",)
    NAME = "norm"

    def forward(self, x: Value) -> Value:
        return x / ops.sqrt(ops.maximum(ops.sum(x * x, axis=-1, keepdims=True), 1e-24))


class LocalResponseNorm(Layer):
    """x / (k + alpha × the mean square of `size` neighbouring channels) ** beta

    Examples:
        >>> LocalResponseNorm(size=5, alpha=1e-4, beta=0.75, k=1)(np.ones((2, 6, 6, 8))).shape
        (2, 6, 6, 8)
    """

    MAPPING = ("local_response_norm",)
    NAME = "norm"

    def __init__(
        self,
        size: int = 5,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        *,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.size = settings.integer("size", size)
            self.alpha, self.beta = settings.number("alpha", alpha), settings.number("beta", beta)
            self.k = settings.number("k", k, least=1e-30)

    def forward(self, x: Value) -> Value:
        return local_response_norm(as_float(x), self.size, self.alpha, self.beta, self.k)


class Affine(Layer):
    """x × factors + offsets. Neither is trained, and both are shaped like one or more of the input's last axes."""

    MAPPING = ("affine",)
    STATE = ("factors", "offsets")

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.factors, self.offsets = Array(), Array()

    def forward(self, x: Value) -> Value:
        shape = x.shape[1:][-len(self.factors.shape) if self.factors.allocated else -1 :]
        factors = self.parameter("factors", shape, init=1, trainable=False)
        return x * factors + self.parameter("offsets", shape, init=0, trainable=False)
