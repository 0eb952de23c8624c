"""Gradients against finite differences."""

from collections.abc import Callable

import numpy as np

from veles_lite.array import Values
from veles_lite.data.parts import as_parts
from veles_lite.devices.device import NumpyDevice
from veles_lite.errors import BadFormatError
from veles_lite.flow.unit import Unit
from veles_lite.testing.closeness import assert_close
from veles_lite.testing.inputs import Input, draw, ready
from veles_lite.testing.units import Differentiable, Scoring, public_arrays, random_gradient
from veles_lite.units.batches.tensor import parts_of

_DIRECTIONS = 24


def check_gradients(make: Callable[[], Unit], *, seed: int = 0, **inputs: Input) -> float:
    """Compare a layer's or a loss's gradients with finite differences in float64, and return the worst error.

    Examples:
        >>> check_gradients(Tanh, input=(2, 5)) < 1e-6
        True
    """
    rng = np.random.default_rng(seed)
    unit = ready(make, NumpyDevice(np.float64), draw(inputs, rng))
    fire, name, arrays = unit.run, str(unit), public_arrays(unit).values()
    if not isinstance(unit, Differentiable | Scoring):
        raise BadFormatError(f"{name} is neither a layer nor a loss, so it has no gradients to check.")
    parameters = unit.parameters() if isinstance(unit, Differentiable) else []
    start = {array: array.read() for array in arrays if array not in [*parts_of(unit.input).values(), *parameters]}
    dy = random_gradient(unit.output, rng) if isinstance(unit, Differentiable) else 0

    def objective() -> float:
        """Each firing must start from the same memory, and draw the same random bits."""
        for array, values in start.items():
            array.write(values)
        fire()
        if isinstance(unit, Scoring):
            return float(unit.take_score().loss)
        added = getattr(unit.output, "added_losses", ())
        products = (np.vdot(parts_of(unit.output)[key].read(), part) for key, part in as_parts(dy).items())
        return float(sum(products) + sum(loss.read().mean() for loss in added))

    objective()
    dx = as_parts(unit.backward() if isinstance(unit, Scoring) else unit.backward(dy))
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
