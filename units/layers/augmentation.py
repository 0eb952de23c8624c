"""Layers that change each image of a training batch at random. In prediction and export they are gone."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from veles_lite import ops, settings
from veles_lite.array import Array, Values
from veles_lite.data.parts import first_part, from_parts
from veles_lite.errors import BadFormatError, blame
from veles_lite.ops import Value
from veles_lite.ops.elementwise import as_float
from veles_lite.ops.graph import input_text
from veles_lite.ops.random import move, row_keys
from veles_lite.ops.warping import warp
from veles_lite.settings import Pair, Size
from veles_lite.transforms.tracing import Trace, untraced
from veles_lite.units.batches.tensor import Targets, Tensor, load_batch, put_batch
from veles_lite.units.layers.randomness import RandomLayer
from veles_lite.units.layers.tracer import Traced, current_tracer

Change = Callable[[Value], Value]
_GREY = 0.299, 0.587, 0.114


class Augmentation(RandomLayer):
    """Of a dict, it changes all images by the same draw, and passes the rest on."""

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self._new_targets: dict[object, Tensor] = {}
        """Where the results of `changed_targets` go, while it is a unit."""

    def draw(self, like: Value) -> Change:
        """Draws this batch's random parameters, and returns the function that applies them."""
        raise NotImplementedError

    def takes(self, x: Value) -> bool:
        return x.ndim == 4 and x.dtype.kind == "f"

    def changed_targets(self, like: Value, change: Change, targets: dict[Array, list[Value]]) -> dict[object, Value]:
        """The new values of those that change, by (target, version), and Mixup's "fractions"."""
        return {}

    def forward(self, x: Value | None = None, /, **parts: Value) -> Traced:
        parts = parts if x is None else {"": as_float(x)}
        if (like := next(filter(self.takes, parts.values()), None)) is None:
            raise BadFormatError(
                f"it needs (batch, rows, columns, channels), not a {input_text(first_part(from_parts(parts)))}."
            )
        change, tracer = self.draw(like) if self.training else None, current_tracer()
        if tracer.unit is self:
            self._put_targets(tracer.trace, like, change)
        changed: Traced = from_parts({key: change(v) if change and self.takes(v) else v for key, v in parts.items()})
        return changed

    def prepare(self) -> None:
        self._new_targets = {}
        super().prepare()  # which traces a training batch, and so makes them
        old = self.output.targets
        mixes = "fractions" in self._new_targets
        versions = {
            target: [
                self._new_targets.get((target, place), array) for place, array in enumerate([*arrays] * (1 + mixes))
            ]
            for target, arrays in old.versions.items()
        }
        self.output.targets = Targets(versions, self._new_targets.get("fractions", old.fractions))

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["attributes"]["_new_targets"] = {}  # they belong to a workflow
        return state

    def _put_targets(self, trace: Trace, like: Value, change: Change | None) -> None:
        versions = self.input.targets.versions if isinstance(self.input, Tensor) else {}
        targets = {target: [load_batch(trace, array) for array in arrays] for target, arrays in versions.items()}
        if change is not None:
            values = self.changed_targets(like, change, targets)
        else:
            values = {key: _unchanged(key, targets, len(like)) for key in self._new_targets}
        for key, value in values.items():
            with untraced():
                if key not in self._new_targets:
                    self._new_targets[key] = Tensor(owner=self)
                    self._new_targets[key].allocate(value.padded_shape, value.dtype)
            put_batch(trace, self._new_targets[key], value)


class Geometric(Augmentation):
    """It moves targets that have the images' rows and columns too. Where a mask has no source, it gets `fill_label`."""

    fill_label = 0

    def changed_targets(self, like: Value, change: Change, targets: dict[Array, list[Value]]) -> dict[object, Value]:
        def moved(target: Value) -> Value:
            images = target.reshape(*like.shape[:3], -1)
            result = change(images) if target.dtype.kind == "f" else change(images - self.fill_label) + self.fill_label
            return result.reshape(target.shape)

        return {
            (target, place): moved(value)
            for target, values in targets.items()
            for place, value in enumerate(values)
            if value.ndim in (3, 4) and value.padded_shape[1:3] == like.padded_shape[1:3]
        }

    def takes(self, x: Value) -> bool:
        return x.ndim == 4

    def _take_fill_label(self, label: int) -> None:
        self.fill_label = settings.integer("fill_label", label, -(2**22), 2**22)


class FlipOrShift(Geometric):
    @property
    def flips(self) -> tuple[bool, bool]:
        """Along the rows, and along the columns."""
        return False, False

    @property
    def shifts(self) -> Pair:
        return 0, 0

    def draw(self, like: Value) -> Change:
        keys = row_keys(like.shape[0])
        return lambda x: move(as_float(x), keys, self.flips, self.shifts).astype(x.dtype)


class RandomFlip(FlipOrShift):
    """Mirrors half of the images left to right, and with `vertical` half of them top to bottom.

    Examples:
        >>> RandomFlip(horizontal=False, vertical=True)(np.ones((2, 6, 6, 3))).shape
        (2, 6, 6, 3)
    """

    MAPPING = ("random_flip",)
    NAME = "flip"

    def __init__(
        self, *, horizontal: bool = True, vertical: bool = False, name: str | None = None, force_numpy: bool = False
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.horizontal, self.vertical = bool(horizontal), bool(vertical)

    @property
    def flips(self) -> tuple[bool, bool]:
        return bool(self.vertical), bool(self.horizontal)


class RandomShift(FlipOrShift):
    """Moves each image by up to so many `pixels` either way, an int or (rows, columns). Zeros come in.

    In a mask, `fill_label` does.

    Examples:
        >>> RandomShift(pixels=2)(np.ones((2, 6, 6, 3))).shape
        (2, 6, 6, 3)
    """

    MAPPING = ("random_shift",)
    NAME = "shift"

    def __init__(
        self, pixels: Size = 2, *, name: str | None = None, force_numpy: bool = False, fill_label: int = 0
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.pixels = settings.pair("pixels", pixels, least=0)
            self._take_fill_label(fill_label)

    @property
    def shifts(self) -> Pair:
        return settings.pair("pixels", self.pixels, least=0)


class RandomRotation(Geometric):
    """Turns each image about its centre, by up to so many `degrees` either way. Zeros come in.

    In a mask, `fill_label` does.

    Examples:
        >>> RandomRotation(degrees=15)(np.ones((2, 6, 6, 3))).shape
        (2, 6, 6, 3)
    """

    MAPPING = ("random_rotation",)
    NAME = "rotation"

    def __init__(
        self, degrees: float = 15, *, fill_label: int = 0, name: str | None = None, force_numpy: bool = False
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.degrees = settings.number("degrees", degrees)
            self._take_fill_label(fill_label)

    def draw(self, like: Value) -> Change:
        angle = ops.uniform(like.shape[0], -1, 1) * math.radians(self.degrees)
        cos, sin, zero = ops.cos(angle), ops.sin(angle), ops.zeros_like(angle)
        maps = ops.stack([cos, -sin, zero, sin, cos, zero], 1).reshape(-1, 2, 3)
        return lambda images: warp(images, maps, outside="zero")


class RandomResizedCrop(Geometric):
    """Stretches a part of each image to the whole. The part's fraction of the area is drawn from `scale`.

    Its aspect ratio, as a multiple of the image's, is drawn from `ratio`. A side that would be too long is cut.

    Examples:
        >>> RandomResizedCrop(scale=(0.5, 1))(np.ones((2, 6, 6, 3))).shape
        (2, 6, 6, 3)
    """

    MAPPING = ("random_resized_crop",)
    NAME = "crop"

    def __init__(
        self,
        scale: tuple[float, float] = (0.5, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        *,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.scale, self.ratio = _interval("scale", scale, most=1), _interval("ratio", ratio, most=100)

    def draw(self, like: Value) -> Change:
        shape = like.shape[0]
        area, ratio = ops.uniform(shape, *self.scale), ops.exp(ops.uniform(shape, *map(math.log, self.ratio)))
        height, width = (ops.minimum(ops.sqrt(fraction), 1) for fraction in (area / ratio, area * ratio))
        down, across = (ops.uniform(shape, -0.5, 0.5) * (1 - fraction) for fraction in (height, width))

        def change(images: Value) -> Value:
            (rows, columns), zero = images.shape[1:3], ops.zeros_like(height)
            maps = ops.stack([height, zero, down * rows, zero, width, across * columns], 1).reshape(-1, 2, 3)
            return warp(images, maps, outside="edge")

        return change


class ColorJitter(Augmentation):
    """Scales each image's brightness, contrast and saturation by factors of 1 ± so much, and turns its hue by up to so
    many turns. It takes pixels as they come, and doesn't clip them.

    Examples:
        >>> ColorJitter(brightness=0.2, contrast=0.2, saturation=0, hue=0.1)(np.ones((2, 6, 6, 3))).shape
        (2, 6, 6, 3)
    """

    MAPPING = ("color_jitter",)
    NAME = "jitter"

    def __init__(
        self,
        brightness: float = 0.2,
        contrast: float = 0.2,
        saturation: float = 0.2,
        hue: float = 0.0,
        *,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.brightness, self.contrast = (
                settings.fraction("brightness", brightness),
                settings.fraction("contrast", contrast),
            )
            self.saturation, self.hue = settings.fraction("saturation", saturation), settings.fraction("hue", hue)

    def draw(self, like: Value) -> Change:
        shape = like.shape[0], 1, 1, 1
        spans = self.brightness, self.contrast, self.saturation
        brightness, contrast, saturation = (ops.uniform(shape, 1 - span, 1 + span) for span in spans)
        angle = ops.uniform(shape, -self.hue, self.hue) * (2 * math.pi)

        def change(x: Value) -> Value:
            if x.shape[-1] not in (1, 3):
                raise BadFormatError(f"it needs grey or RGB images, not a {input_text(x)}.")
            # It is all linear, so each image gets a matrix: what becomes of each pure colour.
            channels = int(x.shape[-1])
            pure, grey = np.eye(channels), np.array(_GREY if channels == 3 else [1.0])[:, None]
            colour = pure - grey
            if self.hue and channels == 3:  # a turn about the axis of greys, which then keeps the luminance
                turned = (pure[:, [2, 0, 1]] - pure[:, [1, 2, 0]]) / 3**0.5
                colour = colour * ops.cos(angle) + (turned - turned @ grey) * ops.sin(angle)
            matrix = (grey + colour * saturation) * (contrast * brightness)
            mean = ops.sum(ops.mean(x, (1, 2), keepdims=True) * grey[:, 0], -1, keepdims=True)
            terms = (x[..., place, None] * matrix[:, :, place, None] for place in range(channels))
            return sum(terms, mean * (1 - contrast) * brightness)

        return change


class Mixup(Augmentation):
    """Blends each sample with another of its batch, by a fraction drawn from Beta(alpha, alpha). So does the loss.

    Examples:
        >>> Mixup(alpha=0.2)(np.ones((2, 6, 6, 3))).shape
        (2, 6, 6, 3)
    """

    MAPPING = ("mixup",)

    def __init__(self, alpha: float = 0.2, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.alpha = settings.number("alpha", alpha, least=0.01, below=100)

    def takes(self, x: Value) -> bool:
        if x.dtype.kind != "f":
            raise BadFormatError("it can't blend integers. Put it after the Embedding.")
        return True

    def draw(self, like: Value) -> Change:
        table = _beta_quantiles(self.alpha)
        return _Blend(ops.take(table, ops.astype(ops.uniform(like.shape[0]) * len(table), ops.int32), 0))

    def changed_targets(self, like: Value, change: Change, targets: dict[Array, list[Value]]) -> dict[object, Value]:
        if any(len(values) > 1 for values in targets.values()):
            raise BadFormatError("its input is mixed already. Use one Mixup.")
        partners: dict[object, Value] = {(target, 1): _partners(values[0]) for target, values in targets.items()}
        assert isinstance(change, _Blend)
        return partners | {"fractions": change.fractions}


@dataclass(frozen=True, eq=False)
class _Blend:
    fractions: Value
    """How much of each sample is its own."""

    def __call__(self, x: Value) -> Value:
        return x + ops.expand_dims(1 - self.fractions, range(1, x.ndim)) * (_partners(x) - x)


def _unchanged(key: object, targets: dict[Array, list[Value]], batch: int) -> Value:
    """In evaluation, each sample is wholly its own, and its own partner."""
    if not isinstance(key, tuple):
        return ops.ones(batch)
    versions = targets[key[0]]
    return versions[min(int(key[1]), len(versions) - 1)]


def _partners(x: Value) -> Value:
    """The batch backwards."""
    return ops.flip(x, 0)


def _beta_quantiles(alpha: float, count: int = 1024) -> Values:
    """Of the larger of the two fractions. With the smaller one as u ** (1 / alpha) / 2, the density has no pole."""
    smaller = ((np.arange(16 * count) + 0.5) / (16 * count)) ** (1 / alpha) / 2
    mass = np.cumsum((1 - smaller) ** (alpha - 1))
    return (1 - np.interp((np.arange(count) + 0.5) / count, mass / mass[-1], smaller)).astype(np.float32)


def _interval(name: str, given: Any, most: float) -> tuple[float, float]:
    bounds = settings.numbers(name, given)
    if len(bounds) != 2 or not 0 < bounds[0] <= bounds[1] <= most:
        raise BadFormatError(f"{name} must be (low, high), above 0 and at most {most}, not {given!r}.")
    return bounds[0], bounds[1]
