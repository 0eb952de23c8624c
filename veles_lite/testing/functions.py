"""Calling a function of `ops`, and taking its gradients."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from veles_lite import ops
from veles_lite.array import Array, Values
from veles_lite.devices.device import NumpyDevice
from veles_lite.errors import BadFormatError, NoGradientError, blame
from veles_lite.ops.graph import Value
from veles_lite.ops.leaves import Store
from veles_lite.sequences import Sequences
from veles_lite.testing.inputs import Inputs, in_precision_of
from veles_lite.testing.subject import Label, Run, Subject
from veles_lite.transforms.function import Function
from veles_lite.transforms.grad import grad
from veles_lite.transforms.tracing import Trace, untraced
from veles_lite.trees import leaves_of


class _Undoable(Function):
    """Remembers the state that its calls change, such as a layer's weights, as it was before them."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.before: dict[Array, Values] = {}

    def _record(self, leaves: list[Any], given: Any, trace: Trace) -> Any:
        recorded = super()._record(leaves, given, trace)
        stored = [node.op.array for node in trace.finish().nodes if isinstance(node.op, Store)]
        with untraced():
            self.before = {array: array.peek() for array in stored if array not in recorded.arrays} | self.before
        return recorded

    def undo(self) -> None:
        for array, values in self.before.items():
            array.hold(values)


class OpsFunction(Subject):
    """The inputs are its keyword arguments."""

    def __init__(self, function: Callable[..., Any], firings: int, seed: int, *, with_gradients: bool = True) -> None:
        self._function, self._firings, self._seed = function, firings, seed
        self.name = str(getattr(getattr(function, "func", function), "__name__", "the function"))
        self._precision = function.precision if isinstance(function, Function) else "float32"
        self._has_gradients, self._was_called = with_gradients, False

    def observe(self, run: Run) -> None:
        if not self._was_called:
            # Layers make their weights at the first call, and the reference would leave the user with doubles.
            self._was_called, first = True, replace(run, device=NumpyDevice(), results={})
            self._call(self._function, first, run.inputs, "", 1)
        inputs = in_precision_of(run.device, run.inputs)
        with blame(f"{self.name} on {run.device.backend}"):
            self._call(self._function, run, inputs, "the result", self._firings)
            if not run.results:
                raise BadFormatError("it gives no array, so there is nothing to compare.")
            variables = [name for name, given in inputs.items() if all(map(_is_float, leaves_of(given)))]
            if variables and self._has_gradients:
                try:
                    self._call(functools.partial(self._gradients, variables), run, inputs, "the gradient by", 1)
                except NoGradientError:
                    self._has_gradients = False

    def _call(self, function: Callable[..., Any], run: Run, inputs: Inputs, title: str, times: int) -> None:
        compiled = _Undoable(function, run.device, self._precision, self._seed, name=self.name)
        try:
            for firing in range(times):
                results = dict(_named(title, compiled(**inputs)))
                if function is self._function:
                    changed = [array for array in compiled.before if array is not compiled.draws]
                    results |= {f"its updated array {i + 1}": array.peek() for i, array in enumerate(changed)}
                run.results |= {Label(self.name, firing, name): values for name, values in results.items()}
        finally:
            compiled.undo()

    def _gradients(self, variables: list[str], /, **inputs: Any) -> Any:
        """Of a random weighted sum of the results."""

        def weighted_sum(chosen: dict[str, Any]) -> Value:
            rng, terms = np.random.default_rng([self._seed, 1]), []
            for result in leaves_of(self._function(**inputs | chosen)):
                if isinstance(result, Value) and result.dtype.kind in "fc":
                    for part in (ops.real(result), ops.imag(result)) if result.dtype.kind == "c" else (result,):
                        plain = ops.padded(part)[0] if part.shape is not part.padded_shape else part
                        terms.append(ops.sum(plain * rng.standard_normal(plain.shape).astype(np.float32)))
            if not terms:
                raise NoGradientError("it gives no floats.")
            return functools.reduce(ops.add, terms)

        return grad(weighted_sum)({name: inputs[name] for name in variables})


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float) or (hasattr(leaf, "dtype") and leaf.dtype.kind == "f")


def _named(name: str, tree: Any) -> Iterator[tuple[str, Values]]:
    if isinstance(tree, dict | tuple | list):
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _named(f"{name} {key}" if name.endswith(" by") else f"{name}[{key!r}]", item)
    elif isinstance(tree, Sequences):
        yield name, tree.padded
    elif isinstance(tree, Array | np.ndarray):
        yield name, np.array(tree)
