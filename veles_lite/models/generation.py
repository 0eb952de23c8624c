"""Continuing a text, token by token."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files.texts import MOST_CHARACTERS, tokenizer_of
from veles_lite.data.parts import as_parts
from veles_lite.data.preprocessing import Writing
from veles_lite.data.signature import Signature
from veles_lite.errors import BadFormatError, shape_text, spelt
from veles_lite.locks import Lock
from veles_lite.models.predictor import Predictor
from veles_lite.models.queries import Query
from veles_lite.ops import Value
from veles_lite.transforms.stepping import Cache, last_step
from veles_lite.units.layers.positions import LearnedPositions
from veles_lite.units.layers.tracer import Traced, current_tracer
from veles_lite.units.networks.network import Network

_LOG = logging.getLogger("veles_lite.data")
_PROMPT_STEPS, _SMALLEST_CACHE, _USUAL_TOKENS = 256, 128, 100
_COLDEST = float(np.finfo(np.float32).tiny)
NextLogits = Callable[[list[int]], Values]
"""From all tokens so far to the scores of the next."""


@dataclass(frozen=True, kw_only=True)
class _NextScores(Query):
    """After up to `room` more steps. Each generation that is under way has a `slot`, with a cache of its own."""

    cache: Cache
    slot: int
    room: int = 1

    def apply(self, network: Network, x: Traced) -> Traced:
        inputs = as_parts(x)
        tokens, (start, count) = inputs["tokens"], inputs["new"][0]
        scores = network.apply(tokens)
        if not isinstance(scores, Value) or scores.ndim != 3 or scores.shape[:2] != tokens.shape:
            given = shape_text(scores.shape) if isinstance(scores, Value) else "several outputs"
            raise BadFormatError(f"The model can't write: it must give scores for each step, not {given}.")
        return last_step(current_tracer().trace, tokens, scores, start, count, self.room, self.cache)


class TextGenerator:
    def __init__(
        self, network: Network, signature: Signature, predictor: Predictor, dtype: np.dtype[np.floating]
    ) -> None:
        self._network, self._signature, self._predictor, self._dtype = network, signature, predictor, dtype
        self._lock, self._busy, self._queries = Lock(), set[int](), dict[tuple[int, int], _NextScores]()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_busy": set(), "_queries": {}}

    def stream(self, prompt: str, writing: Writing, seed: int) -> Iterator[str]:
        """Mistakes are raised at once, not when the first piece is asked for."""
        vocabulary, window = _Vocabulary(self._signature), self._window
        tokens = vocabulary.encode(prompt[-max(MOST_CHARACTERS, 64 * window) :])
        if len(tokens) > window:
            _LOG.warning("The prompt has at least %d tokens, and the model sees only the last %d.", len(tokens), window)
        count = writing.tokens or (writing.tokens_with_the_prompt or len(tokens) + _USUAL_TOKENS) - len(tokens)
        if count < 1:
            raise BadFormatError(
                f"The prompt has {len(tokens):,} tokens, and the model's own limit is {writing.tokens_with_the_prompt} "
                f"in all. Say how many to write, with {spelt('tokens=', '--tokens')}."
            )
        written = self._continued(tokens[-window:], count, writing, seed, vocabulary)
        return vocabulary.pieces(tokens[-window:], written)

    def _continued(
        self, tokens: list[int], count: int, writing: Writing, seed: int, vocabulary: _Vocabulary
    ) -> Iterator[int]:
        choose = sampler(writing.temperature, writing.top_k, seed, writing.top_p)
        with self._scorer(len(tokens) + count) as scores_after:
            for _ in range(count):
                scores = _penalized(vocabulary.checked(scores_after(tokens)), tokens, writing.repetition_penalty)
                if (token := choose(scores)) == vocabulary.end or token in writing.more_ends:
                    return
                tokens.append(token)
                yield token

    @cached_property
    def _window(self) -> int:
        """A pretrained model knows all its positions, even if it was then tuned on fewer."""
        tables = [layer.max_length for layer in self._network.layers if isinstance(layer, LearnedPositions)]
        return min(tables) if tables and self._signature.preprocessing.text else self._signature.sample[0]

    @contextmanager
    def _scorer(self, length: int) -> Iterator[NextLogits]:
        capacity = min(self._window, max(_SMALLEST_CACHE, 1 << (length - 1).bit_length()))
        with self._lock:
            self._busy.add(slot := next(slot for slot in itertools.count() if slot not in self._busy))
            query = self._queries.setdefault((capacity, slot), _NextScores(cache=Cache(capacity), slot=slot))
        try:
            if not query.cache.arrays:
                self._scores(query, [0], 0, 1)  # its trace shows whether it caches
            yield self._caching(query) if query.cache.arrays else partial(self._scores_anew, query)
        finally:
            self._busy.discard(slot)

    def _scores(self, query: _NextScores, tokens: list[int], start: int, count: int) -> Values:
        """The scores of a language model's step don't depend on the zeros that follow it."""
        row = np.zeros((1, self._window), self._dtype)
        row[0, : len(tokens)] = tokens
        scores: Values = self._predictor.run({"tokens": row, "new": np.array([[start, count]], np.int32)}, query)[0, 0]
        return scores

    def _scores_anew(self, query: _NextScores, tokens: list[int]) -> Values:
        return self._scores(query, seen := tokens[-self._window :], len(seen) - 1, 1)

    def _caching(self, query: _NextScores) -> NextLogits:
        window, several = self._window, replace(query, room=min(_PROMPT_STEPS, query.cache.capacity))
        first = cached = 0

        def scores_after(tokens: list[int]) -> Values:
            nonlocal first, cached
            if len(tokens) - first > window:  # every position would shift, so it starts again from the last half
                first, cached = len(tokens) - (window + 1) // 2, 0
            while count := min(len(tokens) - first - cached, several.room):
                scores = self._scores(several if count > 1 else query, tokens[first:], cached, count)
                cached += count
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

    def pieces(self, before: list[int], tokens: Iterator[int]) -> Iterator[str]:
        """What each token adds to the text of those before it, since a first token may lose its space.

        A token may end inside a character, which then waits for the next.
        """
        waiting: list[int] = []
        known = len(self._decode(before))
        for token in tokens:
            waiting.append(token)
            if (piece := self._decode(before + waiting)[known:]).endswith("\N{REPLACEMENT CHARACTER}"):
                continue
            if piece:
                before, known = waiting, len(self._decode(waiting))
                waiting = []
            yield piece
        if rest := self._decode(before + waiting)[known:]:
            yield rest

    def _decode(self, tokens: Sequence[int]) -> str:
        if self._text:
            return str(tokenizer_of(self._text.tokenizer).decode(tokens))
        return "".join(self._alphabet[token] for token in tokens)


def _penalized(scores: Values, tokens: list[int], penalty: float) -> Values:
    """Makes the tokens that the text has already less likely."""
    if penalty == 1:
        return scores
    changed, seen = scores.copy(), scores[tokens]
    changed[tokens] = np.where(seen < 0, seen * penalty, seen / penalty)
    return changed


def sampler(temperature: float, top_k: int | None, seed: int, top_p: float = 1.0) -> Callable[[Values], int]:
    random = np.random.default_rng(seed)

    def draw(scores: Values) -> int:
        order = np.argsort(-scores, kind="stable") if top_p < 1 else None
        shifted = (scores if order is None else scores[order]) - scores.max()
        with np.errstate(over="ignore"):
            totals = np.exp(shifted / max(temperature, _COLDEST)).cumsum(dtype=np.float64)
        # The fewest of the likeliest that make up `top_p`.
        total = totals[-1] if order is None else totals[totals.searchsorted(top_p * totals[-1])]
        place = int(totals.searchsorted(random.random() * total, "right"))
        return place if order is None else int(order[place])

    def choose(scores: Values) -> int:
        likeliest = int(scores.argmax())
        if not temperature or np.isinf(scores[likeliest]):
            return likeliest
        if top_k is None or top_k >= len(scores):
            return draw(scores)
        best = np.sort(np.argpartition(-scores, top_k - 1)[:top_k])
        return int(best[draw(scores[best])])

    return choose
