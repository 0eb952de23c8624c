"""Continuing a text, token by token."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.data.files.texts import tokenizer_of
from veles_lite.data.parts import as_parts
from veles_lite.data.signature import Signature
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.flow.registry import is_built_in
from veles_lite.locks import Lock
from veles_lite.models.predictor import Predictor
from veles_lite.models.queries import Query
from veles_lite.ops.views import with_shape
from veles_lite.units.layers.activation import Activation
from veles_lite.units.layers.attention import AttentionBase
from veles_lite.units.layers.decoding import Decoding
from veles_lite.units.layers.embedding import Embedding
from veles_lite.units.layers.fully_connected import FullyConnected
from veles_lite.units.layers.joins import Join
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.normalization import LayerNorm, RMSNorm
from veles_lite.units.layers.positions import LearnedPositions, SinusoidalPositions
from veles_lite.units.layers.randomness import Dropout
from veles_lite.units.layers.tokens import Unembedding
from veles_lite.units.layers.tracer import Traced, current_tracer
from veles_lite.units.networks.network import Network

_LOG = logging.getLogger("veles_lite.data")
_STEP_BY_STEP = (
    Activation, Dropout, Embedding, FullyConnected, Join, LayerNorm, LearnedPositions, RMSNorm, SinusoidalPositions,
    Unembedding,
)  # fmt: skip
_PROMPT_STEPS, _SMALLEST_CACHE = 32, 128
_COLDEST = float(np.finfo(np.float32).tiny)
NextLogits = Callable[[list[int]], Values]
"""From all tokens so far to the scores of the next."""


@dataclass(frozen=True)
class _Cached(Query):
    """Some more steps of a sequence. Each generation that is under way has a `slot` of its own."""

    capacity: int = 0
    slot: int = 0
    caches: dict[tuple[object, str], Array] = field(default_factory=dict, compare=False)

    def apply(self, network: Network, x: Traced) -> Traced:
        inputs, tracer = as_parts(x), current_tracer()
        position = with_shape(inputs["position"], ())
        tracer.decoding = Decoding(position, self.capacity, self.caches, tracer.trace, tracer.trace.options.dtype)
        scores: Traced = network.apply(inputs["tokens"])
        return scores


class TextGenerator:
    def __init__(
        self, network: Network, signature: Signature, predictor: Predictor, dtype: np.dtype[np.floating]
    ) -> None:
        self._network, self._signature, self._predictor, self._dtype = network, signature, predictor, dtype
        self._lock, self._busy, self._queries = Lock(), set[int](), dict[tuple[int, int], _Cached]()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_busy": set(), "_queries": {}}

    def stream(self, prompt: str, count: int, choose: Callable[[Values], int]) -> Iterator[str]:
        """Mistakes are raised at once, not when the first piece is asked for."""
        vocabulary, window = _Vocabulary(self._signature), self._window()
        tokens = vocabulary.encode(prompt)
        if len(tokens) > window:
            _LOG.warning("The prompt has %d tokens, and the model sees only the last %d.", len(tokens), window)
        return vocabulary.pieces(self._continued(tokens[-window:], count, choose, vocabulary))

    def _continued(
        self, tokens: list[int], count: int, choose: Callable[[Values], int], vocabulary: _Vocabulary
    ) -> Iterator[int]:
        with self._scorer(len(tokens) + count) as scores_after:
            for _ in range(count):
                scores = vocabulary.checked(scores_after(tokens))
                if (token := choose(scores)) == vocabulary.end:
                    return
                tokens.append(token)
                yield token

    def _window(self) -> int:
        tables = [layer.max_length for layer in self._network.layers if isinstance(layer, LearnedPositions)]
        return min(tables, default=self._signature.sample[0]) if self._takes_a_cache() else self._signature.sample[0]

    def _takes_a_cache(self) -> bool:
        return all(map(_can_be_cached, self._network.layers))

    @contextmanager
    def _scorer(self, length: int) -> Iterator[NextLogits]:
        if not self._takes_a_cache():
            yield self._scores_anew
            return
        capacity = max(_SMALLEST_CACHE, 1 << (min(length, self._window()) - 1).bit_length())
        with self._lock:
            self._busy.add(slot := next(slot for slot in itertools.count() if slot not in self._busy))
            query = self._queries.setdefault((capacity, slot), _Cached(capacity=capacity, slot=slot))
        try:
            yield self._caching(query, self._window())
        finally:
            self._busy.discard(slot)

    def _scores_anew(self, tokens: list[int]) -> Values:
        seen, window = tokens[-self._signature.sample[0] :], self._signature.sample[0]
        return _of_step(self._predictor.run({"": self._row_of(seen, window)}, Query()), len(seen) - 1)

    def _row_of(self, tokens: list[int], steps: int) -> Values:
        """The scores of a language model's step don't depend on the zeros that follow it."""
        return np.array([tokens + [0] * (steps - len(tokens))], self._dtype)

    def _caching(self, query: _Cached, window: int) -> NextLogits:
        first = cached = 0

        def scores_after(tokens: list[int]) -> Values:
            nonlocal first, cached
            if len(tokens) - first > window:  # every position would shift, so it starts again from the last half
                first, cached = len(tokens) - (window + 1) // 2, 0
            while new := tokens[first + cached :][: min(_PROMPT_STEPS, window)]:
                steps = min(_PROMPT_STEPS, window) if new[1:] else 1
                given = {"tokens": self._row_of(new, steps), "position": np.array([cached], np.int32)}
                scores = _of_step(self._predictor.run(given, query), len(new) - 1)
                cached += len(new)
            return scores

        return scores_after


class _Vocabulary:
    """A model's tokenizer, or else its classes, if those are characters."""

    def __init__(self, signature: Signature) -> None:
        self._text, self._alphabet = signature.preprocessing.text, signature.classes or ()
        self.end = self._text and self._text.end
        characters = self._alphabet and all(len(name) == 1 for name in self._alphabet) and not self._text
        if len(signature.sample) != 1 or not (characters or self.end is not None):
            raise BadFormatError(
                "This model can't write. That takes a language model: a pretrained one, or one that was trained to "
                "give the next of its tokens, with their characters as the classes."
            )

    def encode(self, prompt: str) -> list[int]:
        if self._text:
            return tokenizer_of(self._text.tokenizer).encode(prompt).ids or [self._text.start or 0]
        for unknown in sorted(set(prompt) - set(self._alphabet)):
            raise BadFormatError(f"The prompt has {unknown!r}, which the model's text didn't have.")
        if not prompt:
            raise BadFormatError("The prompt needs at least one character.")
        return [*map(self._alphabet.index, prompt)]

    def checked(self, scores: Values) -> Values:
        if not self._text and len(scores) != len(self._alphabet):
            raise BadFormatError(f"The model gives {len(scores)} scores a step, for {len(self._alphabet)} characters.")
        if np.isnan(scores).any():
            raise BadFormatError("The model's scores are NaN.")
        return scores

    def pieces(self, tokens: Iterator[int]) -> Iterator[str]:
        """A token may end inside a character, which then waits for the next."""
        waiting: list[int] = []
        for token in tokens:
            if not (piece := self._decode(waiting := [*waiting, token])).endswith("\N{REPLACEMENT CHARACTER}"):
                waiting = []
                yield piece
        yield from [self._decode(waiting)] if waiting else []

    def _decode(self, tokens: Sequence[int]) -> str:
        if self._text:
            return str(tokenizer_of(self._text.tokenizer).decode(tokens))
        return "".join(self._alphabet[token] for token in tokens)


def sampler(temperature: float, top_k: int | None, seed: int) -> Callable[[Values], int]:
    random = np.random.default_rng(seed)

    def draw(scores: Values) -> int:
        with np.errstate(over="ignore"):
            totals = np.exp((scores - scores.max()) / max(temperature, _COLDEST)).cumsum(dtype=np.float64)
        return int(totals.searchsorted(random.random() * totals[-1], "right"))

    def choose(scores: Values) -> int:
        likeliest = int(scores.argmax())
        if not temperature or np.isinf(scores[likeliest]):
            return likeliest
        if top_k is None or top_k >= len(scores):
            return draw(scores)
        best = np.sort(np.argpartition(-scores, top_k - 1)[:top_k])
        return int(best[draw(scores[best])])

    return choose


def _can_be_cached(layer: Layer) -> bool:
    """Whether it is known to look at no other steps than those in a key-value cache."""
    causal = isinstance(layer, AttentionBase) and layer.causal
    return is_built_in(type(layer)) and (causal or isinstance(layer, _STEP_BY_STEP))


def _of_step(scores: Values, step: int) -> Values:
    if np.ndim(scores) != 3:
        raise BadFormatError(
            f"The model can't write: it must give scores for each step, not {shape_text(np.shape(scores))}."
        )
    row: Values = scores[0, step]
    return row
