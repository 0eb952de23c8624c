"""Dropout and augmentation: layers that disturb a batch in training, and otherwise pass it on."""

from collections.abc import Iterator

import numpy as np

from veles_lite import bits, settings
from veles_lite.array import Array, Shape, Values
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError, blame
from veles_lite.kernels.launch import Grid, Launch, ceil_div, spread, teams
from veles_lite.settings import Pair, Size
from veles_lite.units.batches.tensor import input_text
from veles_lite.units.layers.layer import Layer


class Disturbing(Layer):
    """Its bits follow from the seed, its name, the step and the place in the whole batch. Its change is linear."""

    STATE = ("draws",)

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.draws = Array.zeros([1], np.int32)
        """How many training batches it has seen."""
        self._seed, self._key = Array.zeros([1], np.int32), Array.zeros([1], np.int32)

    def numpy_disturb(self, values: Values, keys: Values, *, backward: bool) -> Values:
        """`keys` is (batch, 1)."""
        raise NotImplementedError

    def disturb_launch(self, target: Target, reads: list[Array], result: Array, *, backward: bool) -> Launch:
        raise NotImplementedError

    def prepare(self) -> None:
        super().prepare()
        self._seed.write(self.random().integers(2**31, size=1))

    def numpy_forward(self, x: Values) -> Values:
        self._key.write(bits.mix(self._seed.read(), self.draws.read()).view(np.int32))
        self.draws.write(self.draws.read() + self.live.read()[1])
        return self._numpy_pass(x, backward=False)

    def numpy_backward(self, dy: Values) -> Values:
        return self._numpy_pass(dy, backward=True)

    def forward_launches(self, target: Target) -> Iterator[Launch]:
        reads = [self._seed, self.live]
        yield Launch("random/next_key.cl", grid=Grid(1), reads=reads, updates=[self.draws], writes=[self._key])
        yield self.disturb_launch(target, [self.input, self._key, self.live], self.output, backward=False)

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        if self.input_gradient is not None:
            reads = [self.output.gradient, self._key, self.live]
            yield self.disturb_launch(target, reads, self.input_gradient, backward=True)

    def _numpy_pass(self, values: Values, *, backward: bool) -> Values:
        _, training, first_row = self.live.read()
        keys = bits.mix(self._key.read(), first_row + np.arange(len(values)))
        return self.numpy_disturb(values, keys[:, None], backward=backward) if training else values


class Dropout(Disturbing):
    """Zeroes each value with this `probability`, and scales the others up to keep the mean."""

    MAPPING = ("dropout",)
    VALUE_BY_VALUE = True

    def __init__(self, probability: float = 0.5, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.probability = settings.number("probability", probability, below=1)

    def numpy_disturb(self, values: Values, keys: Values, *, backward: bool) -> Values:
        stays = bits.mix(keys, np.arange(values[0].size)) >> 8 >= self._threshold
        return np.where(stays.reshape(values.shape), values * (1 / (1 - self.probability)), 0)

    def disturb_launch(self, target: Target, reads: list[Array], result: Array, *, backward: bool) -> Launch:
        batch, features = result.shape[0], result.size // result.shape[0]
        gain = 1 / (1 - self.probability)
        return Launch(
            "random/dropout.cl",
            grid=spread(target, batch * ceil_div(features, target.width)),
            reads=reads,
            writes=[result],
            constants={"BATCH": batch, "FEATURES": features, "THRESHOLD": self._threshold, "GAIN": gain},
        )

    @property
    def _threshold(self) -> int:
        return round(self.probability * 2**24)


class Augmentation(Disturbing):
    """Mirrors or shifts each image by its own draw."""

    flips: tuple[bool, bool] = False, False
    shifts: Pair = 0, 0

    def output_shape(self, shape: Shape) -> Shape:
        if len(shape) != 4:
            raise BadFormatError(f"it needs (batch, rows, columns, channels), not a {input_text(self.input)}.")
        return shape

    def numpy_disturb(self, values: Values, keys: Values, *, backward: bool) -> Values:
        for axis, (flips, most) in enumerate(zip(self.flips, self.shifts, strict=True), start=1):
            drawn, cells = bits.mix(keys, axis - 1).astype(int), np.arange(values.shape[axis])
            shift = (drawn >> 1) % (2 * most + 1) - most
            sources = np.where(drawn & flips, cells[::-1], cells - shift if backward else cells + shift)
            sources = np.expand_dims(sources, (3 - axis, 3))
            moved = np.take_along_axis(values, sources % len(cells), axis)
            values = np.where((sources >= 0) & (sources < len(cells)), moved, 0)
        return values

    def disturb_launch(self, target: Target, reads: list[Array], result: Array, *, backward: bool) -> Launch:
        batch, rows, columns, channels = result.shape
        constants = {"ROWS": rows, "COLUMNS": columns, "CHANNELS": channels, "BACKWARD": backward}
        constants |= dict(zip(("FLIP_Y", "FLIP_X", "SHIFT_Y", "SHIFT_X"), self.flips + self.shifts, strict=True))
        grid = teams(target, batch, rows * columns)
        return Launch("random/move.cl", grid=grid, reads=reads, writes=[result], constants=constants)


class RandomFlip(Augmentation):
    """Mirrors half of the images left to right, and with `vertical` half of them top to bottom."""

    MAPPING = ("random_flip",)
    NAME = "flip"

    def __init__(
        self, *, horizontal: bool = True, vertical: bool = False, name: str | None = None, force_numpy: bool = False
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.flips = bool(vertical), bool(horizontal)


class RandomShift(Augmentation):
    """Moves each image by up to so many `pixels` either way, an int or (rows, columns). Zeros come in."""

    MAPPING = ("random_shift",)
    NAME = "shift"

    def __init__(self, pixels: Size = 2, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.shifts = settings.pair("pixels", pixels, least=0)
