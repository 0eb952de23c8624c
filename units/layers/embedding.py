"""From tokens to learned vectors."""

from collections.abc import Iterator

import numpy as np

from veles_lite import settings
from veles_lite.array import Shape, Values
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError, blame
from veles_lite.kernels.launch import Launch, ceil_div, resident_groups, spread, teams
from veles_lite.units.batches.tensor import Tensor, kernel_type, known_values, numbered_below
from veles_lite.units.layers.learning import Learning

_FILE = "sequences/embedding.cl"


class Embedding(Learning):
    """Replaces each token, a number from 0 to `tokens` - 1, by its row of `weights`, which are (tokens, features)."""

    MAPPING = ("embedding",)
    STATE = ("weights",)
    TAKES_INTEGERS = VALUE_BY_VALUE = True

    def __init__(self, tokens: int, features: int, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            # Batches hold tokens as float32, which counts no further.
            self.tokens = settings.whole("tokens", tokens, most=2**24)
            self.features = settings.whole("features", features)
        self.weights = Tensor(owner=self)

    def output_shape(self, shape: Shape) -> Shape:
        for split, values in known_values(self.input).items():
            self._check(values, f"the {split} set")
        self._set_up("weights", (self.tokens, self.features), lambda random, size: random.standard_normal(size))
        return (*shape, self.features)

    def run(self) -> None:
        # Tokens that a kernel wrote stay on the device. There, a bad one turns into NaN.
        if self.input._host is not None:
            with blame(self):
                self._check(self.input.read()[: self.live.read()[0]], "its input")
        super().run()

    def numpy_forward(self, x: Values) -> Values:
        valid = numbered_below(x, self.tokens)
        return np.where(valid[..., None], self._values(self.weights)[np.where(valid, x, 0).astype(int)], np.nan)

    def numpy_backward(self, dy: Values) -> Values:
        live, gradient = slice(self.live.read()[0]), np.zeros(self.weights.shape, self.dtype)
        np.add.at(gradient, self.input.read()[live].astype(int), dy[live])
        self.weights.gradient.write(gradient)
        return np.zeros(self.input.shape)

    def forward_launches(self, target: Target) -> Iterator[Launch]:
        grid = spread(target, self.input.size * ceil_div(self.features, target.width))
        reads = [self.input, self.weights]
        yield Launch(_FILE, "look_up", grid=grid, reads=reads, writes=[self.output], constants=self._constants())

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        if not self.frozen:
            yield Launch(
                _FILE,
                "collect",
                grid=teams(target, min(self.tokens, resident_groups(target)), self.features),
                reads=[self.input, self.output.gradient, self.live],
                writes=[self.weights.gradient],
                constants=self._constants(),
            )
        if self.input_gradient is not None:
            count = self.input.size
            yield Launch(
                "shape/clear.cl", grid=spread(target, count), writes=[self.input_gradient], constants={"COUNT": count}
            )

    def _check(self, values: Values, where: str) -> None:
        if (bad := values[~numbered_below(values, self.tokens)]).size:
            raise BadFormatError(
                f"{where} holds {bad[0]:g}, but its tokens are the whole numbers 0 to {self.tokens - 1}."
            )

    def _constants(self) -> dict[str, object]:
        sizes = {"COUNT": self.input.size, "PER_SAMPLE": self.input.size // self.input.shape[0]}
        return {**sizes, "TOKENS": self.tokens, "FEATURES": self.features, "TOKEN_TYPE": kernel_type(self.input)}
