"""The built-in activations."""

import math
from collections.abc import Callable

from veles_lite import ops, settings
from veles_lite.errors import blame
from veles_lite.ops import Value
from veles_lite.ops.views import named
from veles_lite.units.layers.activation import Activation
from veles_lite.units.layers.layer import Layer


def _with_slope(y: Value, name: str, x: Value, chain_rule: Callable[[Value, Value], Value], **given: float) -> Value:
    """A slope that follows from the output spares keeping the input."""
    return named(y, name, x, rule=lambda dy, y, x: [chain_rule(dy, y)], **given)


class Relu(Activation):
    """max(x, 0). NaN stays NaN.

    Examples:
        >>> Relu()(np.array([[-2.0, 3]])).tolist()
        [[0.0, 3.0]]
    """

    MAPPING = ("relu",)

    def forward(self, x: Value) -> Value:
        return ops.maximum(x, 0.0)


class LeakyRelu(Activation):
    """x above zero, and leak × x below.

    Examples:
        >>> LeakyRelu(leak=0.25)(np.array([[-2.0, 3]])).tolist()
        [[-0.5, 3.0]]
    """

    MAPPING = ("leaky_relu",)

    def __init__(self, leak: float = 0.01, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.leak = settings.number("leak", leak)

    def forward(self, x: Value) -> Value:
        y = ops.where(x < 0, self.leak * x, x)
        return _with_slope(y, "leaky_relu", x, lambda dy, y: dy * ops.where(y <= 0, self.leak, 1.0), alpha=self.leak)


class Elu(Activation):
    """x above zero, and alpha × (exp(x) - 1) below.

    Examples:
        >>> Elu(alpha=1)(np.array([[-2.0, 3]])).round(2).tolist()
        [[-0.86, 3.0]]
    """

    MAPPING = ("elu",)

    def __init__(self, alpha: float = 1.0, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.alpha = settings.number("alpha", alpha)

    def forward(self, x: Value) -> Value:
        y = ops.where(x <= 0, self.alpha * ops.expm1(x), x)
        return _with_slope(y, "elu", x, lambda dy, y: dy * ops.where(y <= 0, y + self.alpha, 1.0), alpha=self.alpha)


class Clip(Activation):
    """x held between `low` and `high`. ReLU6 is Clip(0, 6).

    Examples:
        >>> Clip(0, 6)(np.array([[-2.0, 3, 9]])).tolist()
        [[0.0, 3.0, 6.0]]
    """

    MAPPING = ("clip",)

    def __init__(
        self, low: float = -math.inf, high: float = math.inf, *, name: str | None = None, force_numpy: bool = False
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.low = settings.number("low", low, least=-math.inf)
            self.high = high if high == math.inf else settings.number("high", high, least=self.low)

    def forward(self, x: Value) -> Value:
        low, high = float(self.low), float(self.high)
        y = ops.clip(x, low, high)
        return _with_slope(y, "clip", x, lambda dy, y: ops.where((y <= low) | (y >= high), 0, dy), low=low, high=high)


class Sigmoid(Activation):
    """1 / (1 + exp(-x))

    Examples:
        >>> Sigmoid()(np.array([[-2.0, 0]])).round(2).tolist()
        [[0.12, 0.5]]
    """

    MAPPING = ("sigmoid",)

    def forward(self, x: Value) -> Value:
        return ops.sigmoid(x)


class Tanh(Activation):
    """The hyperbolic tangent.

    Examples:
        >>> Tanh()(np.array([[-2.0, 0]])).round(2).tolist()
        [[-0.96, 0.0]]
    """

    MAPPING = ("tanh",)

    def forward(self, x: Value) -> Value:
        return ops.tanh(x)


class Softplus(Activation):
    """log(1 + exp(x))

    Examples:
        >>> Softplus()(np.array([[-2.0, 3]])).round(2).tolist()
        [[0.13, 3.05]]
    """

    MAPPING = ("softplus",)

    def forward(self, x: Value) -> Value:
        return ops.softplus(x)


class Gelu(Activation):
    """x times the normal distribution's probability of a value below x: the exact form, not the one with tanh.

    Examples:
        >>> Gelu()(np.array([[-2.0, 3]])).round(2).tolist()
        [[-0.05, 3.0]]
    """

    MAPPING = ("gelu",)

    def forward(self, x: Value) -> Value:
        return gelu(x)


class Silu(Activation):
    """x × sigmoid(x), also called swish.

    Examples:
        >>> Silu()(np.array([[-2.0, 3]])).round(2).tolist()
        [[-0.24, 2.86]]
    """

    MAPPING = ("silu",)

    def forward(self, x: Value) -> Value:
        return x * ops.sigmoid(x)


class Mish(Activation):
    """x × tanh(softplus(x))

    Examples:
        >>> Mish()(np.array([[-2.0, 3]])).round(2).tolist()
        [[-0.25, 2.99]]
    """

    MAPPING = ("mish",)

    def forward(self, x: Value) -> Value:
        return x * ops.tanh(ops.softplus(x))


class PRelu(Layer):
    """x above zero, and below it x times a trained slope for each channel, its `weights`. At first they are `slope`.

    Examples:
        >>> PRelu(slope=0.25)(np.array([[-2.0, 3]])).tolist()
        [[-0.5, 3.0]]
    """

    MAPPING = ("prelu",)
    NAME = "prelu"
    STATE = TRAINED = ("weights",)

    def __init__(self, slope: float = 0.25, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.slope = settings.number("slope", slope, least=-math.inf)

    def forward(self, x: Value) -> Value:
        return ops.where(x > 0, x, x * self.parameter("weights", x.shape[-1], init=self.slope))


class Erf(Activation):
    """The error function, of which older ONNX files build Gelu."""

    MAPPING = ("erf",)

    def forward(self, x: Value) -> Value:
        return ops.erf(x)


class Sinusoid(Activation):
    """The sine.

    Examples:
        >>> Sinusoid()(np.array([[0, np.pi / 2]])).round(2).tolist()
        [[0.0, 1.0]]
    """

    MAPPING = ("sinusoid",)

    def forward(self, x: Value) -> Value:
        return ops.sin(x)


class Softmax(Layer):
    """Probabilities along the last axis, or with `log` their logarithms. SoftmaxCrossEntropy has its own.

    Examples:
        >>> Softmax()(np.log([[1.0, 3]])).round(2).tolist()
        [[0.25, 0.75]]
    """

    MAPPING = ("softmax",)

    def __init__(self, *, log: bool = False, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.log = bool(log)

    def forward(self, x: Value) -> Value:
        return ops.log_softmax(x) if self.log else ops.softmax(x)


def gelu(x: Value) -> Value:
    argument = named(x * math.sqrt(0.5), "gelu_argument")  # by which the compiler finds it, also in a gradient
    return named(x * (0.5 * (1 + ops.erf(argument))), "gelu", x)


def gelu_tanh(x: Value) -> Value:
    """GPT-2's approximation. (1 + tanh(u)) / 2 is sigmoid(2u)."""
    slope = 2 * math.sqrt(2 / math.pi)
    return named(x * ops.sigmoid(x * (slope + slope * 0.044715 * (x * x))), "gelu", x, approximate="tanh")
