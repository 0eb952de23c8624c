"""The built-in activations. Their kernel files are in ocl/activations/."""

import math

import numpy as np

from veles_lite import settings
from veles_lite.array import Values
from veles_lite.errors import blame
from veles_lite.units.layers.elementwise import Activation


class Relu(Activation):
    """max(x, 0). NaN stays NaN."""

    MAPPING = ("relu",)
    FILE = "activations/relu.cl"
    SLOPE_NEEDS_INPUT = False

    def function(self, x: Values) -> Values:
        return np.where(x < 0, 0, x)

    def derivative(self, x: Values, y: Values) -> Values:
        return (~(y <= 0)).astype(y.dtype)


class LeakyRelu(Activation):
    """x above zero, and leak × x below."""

    MAPPING = ("leaky_relu",)
    FILE = "activations/leaky_relu.cl"
    SLOPE_NEEDS_INPUT = False

    def __init__(self, leak: float = 0.01, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.leak = settings.number("leak", leak)

    def function(self, x: Values) -> Values:
        return np.where(x < 0, self.leak * x, x)

    def derivative(self, x: Values, y: Values) -> Values:
        return np.where(y <= 0, self.leak, 1).astype(y.dtype)

    def constants(self) -> dict[str, object]:
        return {"LEAK": float(self.leak)}


class Elu(Activation):
    """x above zero, and alpha × (exp(x) - 1) below."""

    MAPPING = ("elu",)
    FILE = "activations/elu.cl"
    SLOPE_NEEDS_INPUT = False

    def __init__(self, alpha: float = 1.0, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.alpha = settings.number("alpha", alpha)

    def function(self, x: Values) -> Values:
        return np.where(x <= 0, self.alpha * np.expm1(x), x)

    def derivative(self, x: Values, y: Values) -> Values:
        return np.where(y <= 0, y + self.alpha, 1)

    def constants(self) -> dict[str, object]:
        return {"ALPHA": float(self.alpha)}


class Clip(Activation):
    """x held between `low` and `high`. ReLU6 is Clip(0, 6)."""

    MAPPING = ("clip",)
    FILE = "activations/clip.cl"
    SLOPE_NEEDS_INPUT = False

    def __init__(
        self, low: float = -math.inf, high: float = math.inf, *, name: str | None = None, force_numpy: bool = False
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.low = settings.number("low", low, least=-math.inf)
            self.high = high if high == math.inf else settings.number("high", high, least=self.low)

    def function(self, x: Values) -> Values:
        y: Values = np.clip(x, self.low, self.high)
        return y

    def derivative(self, x: Values, y: Values) -> Values:
        return (~((y <= self.low) | (y >= self.high))).astype(y.dtype)

    def constants(self) -> dict[str, object]:
        return {"LOW": float(self.low), "HIGH": float(self.high)}


class Sigmoid(Activation):
    """1 / (1 + exp(-x))"""

    MAPPING = ("sigmoid",)
    FILE = "activations/sigmoid.cl"
    SLOPE_NEEDS_INPUT = False

    def function(self, x: Values) -> Values:
        return sigmoid(x)

    def derivative(self, x: Values, y: Values) -> Values:
        slope: Values = y * (1 - y)
        return slope


class Tanh(Activation):
    """The hyperbolic tangent."""

    MAPPING = ("tanh",)
    FILE = "activations/tanh.cl"
    SLOPE_NEEDS_INPUT = False

    def function(self, x: Values) -> Values:
        return np.tanh(x)

    def derivative(self, x: Values, y: Values) -> Values:
        return 1 - y * y


class Softplus(Activation):
    """log(1 + exp(x))"""

    MAPPING = ("softplus",)
    FILE = "activations/softplus.cl"
    SLOPE_NEEDS_INPUT = False

    def function(self, x: Values) -> Values:
        return np.logaddexp(x, 0)

    def derivative(self, x: Values, y: Values) -> Values:
        return -np.expm1(-y)


class Gelu(Activation):
    """x times the normal distribution's probability of a value below x: the exact form, not the one with tanh."""

    MAPPING = ("gelu",)
    FILE = "activations/gelu.cl"

    def function(self, x: Values) -> Values:
        return x * _probability_below(x)

    def derivative(self, x: Values, y: Values) -> Values:
        return _probability_below(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


class Erf(Activation):
    """The error function, of which older ONNX files build Gelu."""

    MAPPING = ("erf",)
    FILE = "activations/erf.cl"

    def function(self, x: Values) -> Values:
        y: Values = np.vectorize(math.erf, otypes=[x.dtype])(x)
        return y

    def derivative(self, x: Values, y: Values) -> Values:
        slope: Values = 2 / math.sqrt(math.pi) * np.exp(-x * x)
        return slope


class Sinusoid(Activation):
    """The sine."""

    MAPPING = ("sinusoid",)
    FILE = "activations/sinusoid.cl"

    def function(self, x: Values) -> Values:
        return np.sin(x)

    def derivative(self, x: Values, y: Values) -> Values:
        return np.cos(x)


def sigmoid(x: Values) -> Values:
    with np.errstate(over="ignore"):  # where exp overflows, the quotient is the right limit
        y: Values = 1 / (1 + np.exp(-x))
    return y


def _probability_below(x: Values) -> Values:
    erfc = np.vectorize(math.erfc, otypes=[x.dtype])  # numpy has none
    probability: Values = erfc(-x / math.sqrt(2)) / 2
    return probability
