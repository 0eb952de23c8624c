"""Operations at sizes that fill a GPU, in the forms whose memory accesses differ."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from veles_lite import grad, ops
from veles_lite import units as u
from veles_lite.array import Shape, Values


@dataclass(frozen=True)
class Indices:
    shape: Shape
    below: int


@dataclass(frozen=True)
class Operation:
    function: Callable[..., Any]
    inputs: list[Shape | Indices]

    def arguments(self) -> list[Values]:
        rng = np.random.default_rng(0)
        return [
            rng.integers(given.below, size=given.shape, dtype=np.int32)
            if isinstance(given, Indices)
            else rng.random(given, np.float32)
            for given in self.inputs
        ]


def _both_ways(function: Callable[..., Any], *inputs: Shape | Indices) -> Operation:
    """Its result, and the gradient of its first input."""
    slope = grad(lambda *given: ops.sum(function(*given) ** 2))
    return Operation(lambda *given: (function(*given), slope(*given)), [*inputs])


_MATRICES = {"square": (2000, 2100), "tall": (600_000, 7), "narrow": (100_000, 40), "wide": (6, 700_000)}
_IMAGES = {"": (32, 56, 56, 64), ", 3 channels": (32, 200, 200, 3)}
_ALONG_AN_AXIS = {
    "sum": ops.sum,
    "argmax": ops.argmax,
    "cumulative_sum": ops.cumulative_sum,
    "cumulative_prod": ops.cumulative_prod,
    "sort": ops.sort,
    "flip": ops.flip,
}
_OF_A_MATRIX: dict[str, Callable[..., Any]] = {
    "erf": ops.erf,
    "tanh": ops.tanh,
    "sin": ops.sin,
    "log": ops.log,
    "power": lambda x: x**1.7,
    "clip": lambda x: ops.clip(x, 0.2, 0.7),
    "scaled rows": lambda x: x / x[:, :1] + x[0],
    "shifted": lambda x: x[:, 1:-3] - x[:, 4:],
    "every other column": lambda x: x[:, ::2],
    "roll": lambda x: ops.roll(x, 1, 1) + ops.roll(x, 1, 0),
    "concatenate": lambda x: ops.concatenate([x, 2 * x], 1),
    "bytes": lambda x: ops.astype(255 * x, ops.uint8),
    "small systems": lambda x: ops.linalg.inv(x.reshape(-1, 4, 4)),
    "fft": lambda x: abs(ops.fft.rfft(x[:, :2048])),
}
_LAYERS: dict[str, Callable[[int], u.Layer]] = {
    "gelu": lambda _: u.Gelu(),
    "dropout": lambda _: u.Dropout(0.1),
    "max pool": lambda _: u.MaxPooling(2),
    "overlapping pool": lambda _: u.MaxPooling(3, 2, 1),
    "average pool": lambda _: u.AvgPooling(3, 1, 1),
    "global pool": lambda _: u.GlobalAvgPooling(),
    "upsample": lambda _: u.Upsample(2),
    "depthwise": lambda channels: u.Conv(channels, 3, padding=1, groups=channels),
    "batch norm": lambda _: u.BatchNorm(),
    "group norm": lambda channels: u.GroupNorm(max(1, channels // 8)),
    "layer norm": lambda _: u.LayerNorm(),
    "local response norm": lambda _: u.LocalResponseNorm(),
}


def operations() -> dict[str, Operation]:
    found = {name: Operation(function, [_MATRICES["square"]]) for name, function in _OF_A_MATRIX.items()}
    for form, shape in _MATRICES.items():
        found[f"transpose, {form}"] = Operation(lambda x: x.T, [shape])
        for axis, length in enumerate(shape):
            where = f"{form}, axis {axis}"
            for name, function in _ALONG_AN_AXIS.items():
                found[f"{name}, {where}"] = Operation(partial(function, axis=axis), [shape])
            found[f"softmax, {where}"] = _both_ways(partial(ops.softmax, axis=axis), shape)
            found[f"take, {where}"] = _both_ways(partial(ops.take, axis=axis), shape, Indices((length,), length))
            along = partial(ops.take_along_axis, axis=axis)
            found[f"take_along_axis, {where}"] = _both_ways(along, shape, Indices(shape, length))
    for form, shape in _IMAGES.items():
        found[f"channels first{form}"] = Operation(lambda x: ops.transpose(x, (0, 3, 1, 2)), [shape])
        for name, make in _LAYERS.items():
            found[name + form] = _both_ways(partial(make(shape[-1]), training=True), shape)
    return found
