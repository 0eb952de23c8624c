"""The base class of activations, which also takes those that come as numpy code and a kernel file."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from veles_lite import ops
from veles_lite.array import Values
from veles_lite.errors import BadFormatError, DeviceError
from veles_lite.kernels.launch import Include
from veles_lite.kernels.source import literal
from veles_lite.ops import Value
from veles_lite.ops.differentiation import gradients, pulled_back
from veles_lite.ops.elementwise import Foreign, as_float
from veles_lite.ops.graph import Gradients, current_scope
from veles_lite.ops.interpreter import evaluate
from veles_lite.ops.leaves import constant
from veles_lite.units.layers.layer import Layer


class Activation(Layer):
    """A subclass defines `forward`, as any layer can. Or it gives `function` and `derivative` for numpy, and the same
    two in a kernel `FILE`. Either way it fuses with its neighbours."""

    FILE: ClassVar[str | Path | None] = None
    """Defines `vec activate(vec x)` and `vec slope(vec x, vec y)`."""
    SLOPE_NEEDS_INPUT: ClassVar[bool] = True
    """False if the derivative follows from the output alone, which spares keeping the input."""

    _formula: ClassVar[Callable[[Any, Value], Value] | None] = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        own = {name for base in cls.__mro__[: cls.__mro__.index(_last_formula(cls))] for name in vars(base)}
        if "forward" in vars(cls) and not own & {"function", "derivative"}:
            cls._formula = cls.forward
        elif own & {"function", "derivative", "FILE"}:
            cls.forward = Activation.forward  # type: ignore[method-assign]

    def function(self, x: Values) -> Values:
        return self._on_numpy("function(x)", x, lambda _, y: y)

    def derivative(self, x: Values, y: Values) -> Values:
        return self._on_numpy("derivative(x, y)", x, lambda x, y: gradients([(y, ops.ones_like(y))], [x])[0])

    def constants(self) -> dict[str, object]:
        """The settings that the kernel file uses."""
        return {}

    def forward(self, x: Value) -> Value:
        on_host = current_scope().on_host
        source = None if on_host else self._kernel_file()

        def chain_rule(dy: Values, x: Values, y: Values) -> Values:
            slope = self.derivative(x, y)
            return np.where(slope == 0, 0, dy * slope)

        def second_rule(ddx: Value, dx: Value, *inputs: Value) -> Gradients:
            return pulled_back(lambda dy, x, y: [dy * self._traced_derivative(x, y)], inputs, [ddx])

        def rule(dy: Value, y: Value, x: Value) -> list[Value]:
            inputs = [dy, x if self.SLOPE_NEEDS_INPUT or on_host else y, y]
            return [Foreign("chain_rule", chain_rule, second_rule, source, self)(inputs)]

        return Foreign("activate", self.function, rule, source, self)([as_float(x)])

    def _traced_derivative(self, x: Any, y: Any) -> Value:
        """Values take numpy's operators and its functions of single elements, which is all that most formulas use."""
        try:
            return ops.asarray(self.derivative(x, y))
        except (BadFormatError, TypeError, AttributeError) as error:
            raise BadFormatError(
                f"{self} can't be differentiated twice, since its derivative(x, y) takes only numpy's arrays. Keep "
                "that to operators and functions such as np.exp, or write the activation as forward(x) in ops."
            ) from error

    def _kernel_file(self) -> Include:
        for kind in type(self).__mro__:
            if file := vars(kind).get("FILE"):
                return Include(file, tuple((name, literal(value)) for name, value in self.constants().items()))
            if {"function", "derivative"} & vars(kind).keys():
                break
        raise DeviceError(
            f"{kind.__name__} defines its function for numpy alone. Write it as forward(x) in veles_lite.ops, "
            "give it a kernel FILE of its own, or make it with force_numpy=True."
        )

    def _on_numpy(self, method: str, values: Values, pick: Callable[[Value, Value], Value | None]) -> Values:
        if self._formula is None:
            raise NotImplementedError(f"{self} must define forward(x), or else {method}")
        x = constant(np.atleast_1d(values) + 0.0)
        result = pick(x, self._formula(x))
        precision = np.result_type(values, np.float32)
        return evaluate([ops.zeros_like(x) if result is None else result], None, precision)[0].reshape(np.shape(values))


def _last_formula(kind: type) -> type:
    """The nearest base class that defines `forward`."""
    return next(base for base in kind.__mro__[1:] if "forward" in vars(base))
