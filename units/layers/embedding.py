"""From tokens to learned vectors."""

from functools import partial
from typing import ClassVar

from veles_lite import ops, settings
from veles_lite.array import Values
from veles_lite.errors import BadFormatError, blame
from veles_lite.ops import Value
from veles_lite.ops.gathering import as_int32
from veles_lite.ops.views import named
from veles_lite.units.batches.tensor import Tensor, demanded_array, known_values, numbered_below
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.tracer import check_on_the_host, current_tracer


class Embedding(Layer):
    """Replaces each token, a number from 0 to `tokens` - 1, by its row of `weights`, which are (tokens, features).

    Examples:
        >>> Embedding(tokens=50, features=8)(np.array([[4, 0, 49]])).shape
        (1, 3, 8)
    """

    MAPPING = ("embedding",)
    STATE: ClassVar[tuple[str, ...]] = ("weights",)
    TRAINED: ClassVar[tuple[str, ...]] = STATE

    weights: Tensor

    def __init__(self, tokens: int, features: int, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            # Batches hold tokens as float32, which counts no further.
            self.tokens = settings.integer("tokens", tokens, most=2**24)
            self.features = settings.integer("features", features)

    def prepare(self) -> None:
        for split, values in known_values(demanded_array(self, "input")).items():
            self._check(f"the {split} set", values)
        super().prepare()

    def forward(self, x: Value) -> Value:
        shape = self.tokens, self.features
        weights = self.parameter("weights", shape, init=lambda random, size: random.standard_normal(size))
        # Tokens that a kernel wrote stay on the device. There, a bad one turns into NaN.
        self._check_before_each_run(x)
        tokens = x if x.dtype.kind == "f" else as_int32(x)
        valid = (tokens >= 0) & (tokens < self.tokens) & (tokens == ops.floor(tokens))
        if (conditions := current_tracer().trace.conditions) is not None:
            conditions.append(valid)
        rows = ops.astype(ops.where(valid, tokens, self.tokens), ops.int32)
        return named(ops.take(weights, rows, axis=0), "embedding", x, weights)

    def _check_before_each_run(self, x: Value) -> None:
        if (trace := current_tracer().trace).conditions is None:
            check_on_the_host(trace, x, partial(self._check, "its input"))

    def _check(self, where: str, values: Values) -> None:
        if (bad := values[~numbered_below(values, self.tokens)]).size:
            raise BadFormatError(
                f"{where} holds {bad[0]:g}, but its tokens are the whole numbers 0 to {self.tokens - 1}."
            )


class PairEmbedding(Embedding):
    """For pairs of texts. The second's tokens come with `tokens` added. Each text also gets its row of `segments`."""

    MAPPING = ("pair_embedding",)
    NAME = "embedding"
    STATE = TRAINED = ("weights", "segments")

    def forward(self, x: Value) -> Value:
        self._check_before_each_run(x)
        first, second = self.parameter("segments", (2, self.features), init=0)
        is_second = x >= self.tokens
        return super().forward(ops.where(is_second, x - self.tokens, x)) + ops.where(
            is_second[..., None], second, first
        )

    def _check(self, where: str, values: Values) -> None:
        super()._check(where, values - self.tokens * ((values >= self.tokens) & (values < 2 * self.tokens)))
