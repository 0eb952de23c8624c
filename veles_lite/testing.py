"""Checks for any unit, yours too: a backend against float64 numpy, and gradients against finite differences."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Array, Values
from veles_lite.data.parts import as_parts, each_part, first_part, from_parts
from veles_lite.devices.device import Device, NumpyDevice
from veles_lite.errors import BadFormatError, VelesError, shape_text
from veles_lite.flow.kernel_unit import programs_of
from veles_lite.flow.links import attributes
from veles_lite.flow.unit import Unit, wiring
from veles_lite.flow.workflow import Workflow
from veles_lite.selection import as_device
from veles_lite.sequences import Sequences, padded_sequences
from veles_lite.trees import leaves_of
from veles_lite.units.batches.feed import Feed, InputSpec
from veles_lite.units.batches.tensor import Live, Tensor, parts_of
from veles_lite.units.layers.holdings import is_a_layer
from veles_lite.units.optimizers.optimizer import Optimizer

__all__ = ["MismatchError", "assert_close", "check_gradients", "check_parity"]

TOLERANCE = 1e-4
_DIRECTIONS = 24
Input: TypeAlias = "tuple[int, ...] | Values | Sequences | Mapping[str, Input]"
"""Values, the shape of random ones, or a dict of those."""


class MismatchError(VelesError, AssertionError):
    """Two results differ by more than rounding."""

    def __init__(self, message: str, error: float = np.inf) -> None:
        super().__init__(message)
        self.error = error


@runtime_checkable
class _Scoring(Protocol):
    input: Array
    target: Array

    def take_score(self) -> Any: ...

    def backward(self) -> Any: ...


@runtime_checkable
class _Differentiable(Protocol):
    input: Array
    output: Array

    def backward(self, dy: Any) -> Any: ...

    def parameters(self) -> list[Any]: ...


def assert_close(
    actual: ArrayLike, expected: ArrayLike, what: str = "the result", tolerance: float = TOLERANCE
) -> float:
    """Return the largest error as a share of the largest expected magnitude, or raise if it is too large.

    Integers, NaN and infinities must be equal.

    Examples:
        >>> assert_close([1.00001, 2], [1, 2]) < 1e-5
        True
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        raise MismatchError(f"{what} is {shape_text(actual.shape)}, but should be {shape_text(expected.shape)}.")
    finite = np.isfinite(expected)
    scale = np.abs(expected[finite].astype(float)).max(initial=0.0)
    with np.errstate(all="ignore"):
        equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        errors = np.where(
            equal,
            0.0,
            np.nan_to_num(np.abs(actual - expected.astype(float)) / scale, nan=np.inf, posinf=np.inf),
        )
    worst = float(errors.max(initial=0.0))
    limit = tolerance if "f" in (actual.dtype.kind, expected.dtype.kind) else 0.0
    if worst > limit:
        index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
        raise MismatchError(
            f"{what} is {actual[index]} at {index}, but should be {expected[index]}. {(errors > limit).sum()} of "
            f"{errors.size} values are off by more than {limit:g} of the largest, {scale:g}.",
            worst,
        )
    return worst


def check_parity(
    make: Callable[[], Unit], device: Device | str, *, firings: int = 1, seed: int = 0, **inputs: Input
) -> float:
    """Fire a unit on the device and on float64 numpy, compare all its public arrays, and return the worst error.

    `make` gives a fresh unit, and each of `inputs` becomes an Array attribute of it. A layer also runs backward,
    from a random gradient. Whatever kernels should write is filled with NaN first.

    Examples:
        >>> check_parity(lambda: Conv(4), "auto", input=(2, 5, 5, 3)) < 1e-4
        True
    """
    rng = np.random.default_rng(seed)
    values = _draw(inputs, rng)
    tested, reference = _ready(make, as_device(device), values), _ready(make, NumpyDevice(np.float64), values)
    worst = 0.0
    for _ in range(firings):
        _poison(tested)
        tested.run()
        reference.run()
        gradients: dict[str, tuple[Values, Values]] = {}
        if isinstance(tested, _Differentiable) and isinstance(reference, _Differentiable):
            dy = each_part(lambda part: part.astype(np.float32), _random_gradient(reference.output, rng))
            tested.backward(each_part(np.negative, dy))  # sets up the backward pass, so that it can be poisoned
            _poison(_backward_unit(tested))
            gradients = _paired(tested.backward(dy), reference.backward(dy))
        elif isinstance(tested, _Scoring) and isinstance(reference, _Scoring):
            gradients = _paired(tested.backward(), reference.backward())
        actual = _results(tested)
        pairs = {name: (actual[name].read(), array.read()) for name, array in _results(reference).items()} | gradients
        if pairs.keys() <= inputs.keys():
            raise MismatchError(f"{tested} has no public Array besides its inputs, so there is nothing to compare.")
        for name, pair in pairs.items():
            worst = max(worst, assert_close(*pair, f"{tested} on {tested.device.backend}: {name}"))
    return worst


def check_gradients(make: Callable[[], Unit], *, seed: int = 0, **inputs: Input) -> float:
    """Compare a layer's or a loss's gradients with finite differences in float64, and return the worst error.

    Examples:
        >>> check_gradients(Tanh, input=(2, 5)) < 1e-6
        True
    """
    rng = np.random.default_rng(seed)
    unit = _ready(make, NumpyDevice(np.float64), _draw(inputs, rng))
    fire, name, arrays = unit.run, str(unit), _results(unit).values()
    if not isinstance(unit, _Differentiable | _Scoring):
        raise BadFormatError(f"{name} is neither a layer nor a loss, so it has no gradients to check.")
    parameters = unit.parameters() if isinstance(unit, _Differentiable) else []
    start = {array: array.read() for array in arrays if array not in [*parts_of(unit.input).values(), *parameters]}
    dy = _random_gradient(unit.output, rng) if isinstance(unit, _Differentiable) else 0

    def objective() -> float:
        """Each firing must start from the same memory, and draw the same random bits."""
        for array, values in start.items():
            array.write(values)
        fire()
        if isinstance(unit, _Scoring):
            return float(unit.take_score().loss)
        added = getattr(unit.output, "added_losses", ())
        products = (np.vdot(parts_of(unit.output)[key].read(), part) for key, part in as_parts(dy).items())
        return float(sum(products) + sum(loss.read().mean() for loss in added))

    objective()
    dx = as_parts(unit.backward() if isinstance(unit, _Scoring) else unit.backward(dy))
    claimed = {key or "input": (part, dx[key]) for key, part in parts_of(unit.input).items() if part.dtype.kind == "f"}
    claimed |= {f"parameter {i}": (tensor, tensor.gradient.read()) for i, tensor in enumerate(parameters)}
    worst, step = 0.0, 1e-6
    for what, (array, gradient) in claimed.items():
        centre, directions, measured = array.read(), _directions(array.size, rng), []
        for direction in directions:
            ends = []
            for sign in (1, -1):
                array.write(centre + sign * step * direction.reshape(array.shape))
                ends.append(objective())
            measured.append((ends[0] - ends[1]) / (2 * step))
        array.write(centre)
        slopes = directions @ np.ravel(gradient)
        worst = max(worst, assert_close(slopes, measured, f"{name}: the gradient of its {what}", 1e-6))
    return worst


def _directions(size: int, rng: np.random.Generator) -> Values:
    """Each axis, or for many a few random unit vectors. Any wrong element of a gradient shows along those."""
    if size <= _DIRECTIONS:
        return np.eye(size)
    drawn = rng.standard_normal((_DIRECTIONS, size))
    drawn /= np.linalg.norm(drawn, axis=1, keepdims=True)
    return drawn


def _draw(inputs: Mapping[str, Input], rng: np.random.Generator) -> dict[str, Any]:
    """Floats are rounded to float32, so that both sides get equal inputs."""

    def drawn(given: Any) -> Values | Sequences:
        if isinstance(given, Sequences):
            return padded_sequences(np.asarray(drawn(given.padded)), given.lengths)
        values = rng.standard_normal(given) if isinstance(given, tuple) else np.asarray(given)
        narrow = {"f": np.float32, "i": np.int32}.get(values.dtype.kind, values.dtype)
        return values.astype(narrow) if values.itemsize > 1 else values

    return {name: each_part(drawn, given) for name, given in inputs.items()}


def _random_gradient(output: Array, rng: np.random.Generator) -> Any:
    parts = parts_of(output).items()
    return from_parts(
        {key: rng.standard_normal(part.shape) for key, part in parts if part.dtype.kind == "f" or not key}
    )


def _paired(actual: Any, expected: Any) -> dict[str, tuple[Values, Values]]:
    return {
        f"the {key or 'input'}'s gradient": (as_parts(actual)[key], part) for key, part in as_parts(expected).items()
    }


def _ready(make: Callable[[], Unit], device: Device, inputs: Mapping[str, Any]) -> Unit:
    unit = make()
    for name, given in inputs.items():
        kinds = {
            key: InputSpec(part.shape, device.dtype if part.dtype.kind == "f" else part.dtype, type(part) is Sequences)
            for key, part in as_parts(given).items()
        }
        if isinstance(given, dict | Sequences):
            feed = Feed(Live(len(first_part(given))))
            feed.arrange(kinds)
            feed.write(given)
            setattr(unit, name, feed.batch)
        else:
            setattr(unit, name, Array(given.astype(kinds[""].dtype)))
    if isinstance(unit, Optimizer):  # its parameters are its inputs
        for tensor in filter(lambda item: isinstance(item, Tensor), leaves_of(unit.parameters)):
            for array in (array for array in (tensor, tensor.gradient) if array.allocated):
                values = array.peek()
                array.allocate(values.shape, device.dtype)
                array.write(values)
    unit.initialize(device)
    return unit


def _results(unit: Unit) -> dict[str, Array]:
    found: dict[str, object] = {}
    for name, value in (attributes(unit) | unit.state()).items():
        items = {f"{name}[{i}]": v for i, v in enumerate(value)} if isinstance(value, list | tuple) else {name: value}
        if isinstance(value, Array) and "" not in parts_of(value):
            items = {f"{name}[{key!r}]": part for key, part in parts_of(value).items()}
        for label, item in items.items() if not name.startswith("_") else ():
            found |= {label: item, f"{label}.gradient": getattr(item, "gradient", None)}
    return {label: item for label, item in found.items() if isinstance(item, Array) and item.allocated}


def _backward_unit(called: Any) -> Unit:
    """What runs the backward pass of a layer or a network."""
    unit: Unit = wiring(called).work.backward if is_a_layer(called) else called.backward_unit
    return unit


def _poison(unit: Unit) -> None:
    for member in unit.walk() if isinstance(unit, Workflow) else [unit]:
        for program in programs_of(member):
            program.poison()
