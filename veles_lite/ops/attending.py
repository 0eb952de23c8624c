"""Scaled dot-product attention, in memory that grows linearly with the length."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from veles_lite import bits, settings
from veles_lite.array import Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.assembly import concatenate
from veles_lite.ops.creation import arange, zeros_like
from veles_lite.ops.differentiation import pulled_back
from veles_lite.ops.elementwise import cast, exp, minimum, mix_bits, promote, top_bits, where
from veles_lite.ops.graph import BOOL, FLOAT, Gradients, Node, Operand, Operation, Value
from veles_lite.ops.leaves import as_value, lengths_of
from veles_lite.ops.masks import masked, refuse_across_sequences, refuse_padded
from veles_lite.ops.random import row_keys
from veles_lite.ops.sizes import Samples, broadcast_shapes
from veles_lite.ops.views import Broadcast, as_plain, broadcast_to, named, stop_gradient, with_shape

# A work-item keeps whole rows in its private memory.
LARGEST_HEAD = 1024
_QUERIES_AT_ONCE = 256


@dataclass(frozen=True)
class Attention(Operation):
    """Its inputs are q, k and v, and then those that `options` names: a float `mask` in the shape of the scores, and
    for each sample its `query_lengths`, `key_lengths` and dropout's `seeds`.

    Its outputs are the result as (batch, queries, heads, head_dim), and (batch, heads, 2, queries): each row's largest
    score, and 1 / the sum of its exponentials.
    """

    causal: bool
    scale: float
    dropout: float
    options: tuple[str, ...]

    @property
    def threshold(self) -> int:
        """A weight stays if its 24 random bits reach this."""
        return round(self.dropout * 2**24)

    def compute(self, node: Node, *inputs: Values) -> tuple[Values, Values]:
        problem = _Problem(self, inputs)
        result, statistics = (np.zeros(value.shape, problem.q.dtype) for value in node.outputs)
        for rows, scores, kept in problem.blocks():
            top = scores.max(axis=-1, keepdims=True)
            top = np.where(top == -np.inf, 0, top)
            total = (weights := np.exp(scores - top)).sum(axis=-1, keepdims=True)
            inverse = np.where(total == 0, 0, 1 / total)
            result[:, rows] = (weights * inverse * kept @ problem.v).swapaxes(1, 2)
            statistics[..., rows] = np.concatenate([top, inverse], axis=-1).swapaxes(2, 3)
        return result, statistics

    def composed(self, node: Node, *inputs: Value) -> Sequence[Value]:
        q, k, v = map(as_plain, inputs[:3])
        given = dict(zip(self.options, map(as_plain, inputs[3:]), strict=True))
        queries, keys = arange(q.shape[2])[:, None], arange(k.shape[2])
        seen = keys <= queries if self.causal else as_value(True)
        if "query_lengths" in given:
            inside = queries < given["query_lengths"][:, None, None, None]
            q, seen = where(inside, q, 0), seen & inside
        if "key_lengths" in given:
            inside = keys < given["key_lengths"][:, None, None, None]
            k, v, seen = where(inside.mT, k, 0), where(inside.mT, v, 0), seen & inside
        scores = where(seen, q @ k.mT * self.scale + given.get("mask", 0.0), -math.inf)
        top = stop_gradient(scores.max(-1, keepdims=True))
        top = where(top == -math.inf, 0, top)
        total = (weights := exp(scores - top)).sum(-1, keepdims=True)
        inverse = where(total == 0, 0, 1 / where(total == 0, 1, total))
        weights = weights * inverse
        if self.dropout:
            of_heads = mix_bits(given["seeds"][:, None, None, None], arange(q.shape[1])[:, None, None])
            stays = top_bits(mix_bits(mix_bits(of_heads, queries), keys)) >= self.threshold
            weights = where(stays, weights / (1 - self.dropout), 0)
        outputs = (weights @ v).swapaxes(1, 2), concatenate([top, inverse], axis=-1).swapaxes(2, 3)
        return [with_shape(y, own.shape) for y, own in zip(outputs, node.outputs, strict=True)]

    def gradient(self, node: Node, dy: Value) -> Gradients:
        (q, k, v, *_), (result, statistics) = node.inputs, node.outputs
        (batch, heads, queries, _), keys = q.shape, k.shape[2]

        def part(of: Part, last: Value, *shapes: Sequence[int]) -> Sequence[Value]:
            inputs = [*node.inputs, dy.swapaxes(1, 2), statistics, last]
            return Node(
                AttentionGradient(self, of), inputs, [(tuple(shape), inputs[0].dtype) for shape in shapes]
            ).outputs

        dq, deltas = part("queries", result.swapaxes(1, 2), q.swapaxes(1, 2).shape, (batch, heads, queries))
        dk, dv = part("keys", deltas, k.swapaxes(1, 2).shape, v.swapaxes(1, 2).shape)
        of_mask = part("scores", result.swapaxes(1, 2), (batch, heads, queries, keys)) if "mask" in self.options else []
        return [*(term.swapaxes(1, 2) for term in (dq, dk, dv)), *of_mask]


Part = Literal["queries", "keys", "scores"]


@dataclass(frozen=True)
class AttentionGradient(Operation):
    """After the forward pass's inputs come the result's gradient, the statistics, and the result.

    For the queries it also gives the deltas, each row's gradient times its result. For the keys it takes those in
    place of the result, and also gives the values' gradient.
    """

    forward: Attention
    of: Part

    def compute(self, node: Node, *inputs: Values) -> tuple[Values, ...]:
        *given, dy, statistics, last = inputs
        problem, scale = _Problem(self.forward, given), self.forward.scale
        dy = problem.without_padding(dy, "query_lengths")
        deltas = last if self.of == "keys" else (dy * last).sum(axis=-1)
        first, *rest = (np.zeros(value.shape, dy.dtype) for value in node.outputs)
        for rows, scores, kept in problem.blocks():
            weights = np.exp(scores - statistics[:, :, 0, rows, None]) * statistics[:, :, 1, rows, None]
            of_scores = weights * (dy[:, :, rows] @ problem.v.mT * kept - deltas[:, :, rows, None])
            if self.of == "queries":
                first[:, rows], rest = (of_scores @ problem.k * scale).swapaxes(1, 2), [deltas]
            elif self.of == "keys":
                first += (of_scores.mT @ problem.q[:, :, rows] * scale).swapaxes(1, 2)
                rest[0] += ((weights * kept).mT @ dy[:, :, rows]).swapaxes(1, 2)
            else:
                first[:, :, rows] = of_scores
        return first, *rest

    def composed(self, node: Node, *inputs: Value) -> Sequence[Value]:
        """From the forward pass's inputs alone, so that no gradient has to pass through its statistics."""
        *given, dy, _, last = inputs
        forward = Node(self.forward, given, [dy.swapaxes(1, 2).type, inputs[-2].type])
        terms = pulled_back(partial(self.forward.composed, forward), given, [masked(dy).swapaxes(1, 2)])
        dq, dk, dv, *others = (zeros_like(x) if term is None else term for x, term in zip(given, terms, strict=True))
        if self.of == "queries":
            return dq.swapaxes(1, 2), (dy * last).sum(-1)
        return (dk.swapaxes(1, 2), dv.swapaxes(1, 2)) if self.of == "keys" else others[:1]


class _Problem:
    """The reference's operands, and its scores for some queries at a time."""

    def __init__(self, op: Attention, inputs: Sequence[Values]) -> None:
        self._op, self._given = op, dict(zip(op.options, inputs[3:], strict=True))
        self.q = self.without_padding(inputs[0], "query_lengths")
        self.k, self.v = (self.without_padding(x, "key_lengths") for x in inputs[1:3])

    def without_padding(self, x: Values, lengths: str) -> Values:
        return np.where(self._inside(np.arange(x.shape[2])[:, None], lengths), x, 0) if lengths in self._given else x

    def blocks(self) -> Iterator[tuple[slice, Values, Values | float]]:
        """The rows, their scores, and what dropout multiplies their weights by."""
        op, keys = self._op, np.arange(self.k.shape[2])
        for start in range(0, self.q.shape[2], _QUERIES_AT_ONCE):
            queries = np.arange(self.q.shape[2])[rows := slice(start, start + _QUERIES_AT_ONCE), None]
            mask = self._given["mask"][:, :, rows] if "mask" in self._given else 0.0
            seen = self._inside(queries, "query_lengths") & self._inside(keys, "key_lengths") & (mask != -np.inf)
            scores = self.q[:, :, rows] @ self.k.mT * op.scale + mask
            scores = np.where(seen & (keys <= queries) if op.causal else seen, scores, -np.inf)
            yield rows, scores, self._kept(queries, keys) if op.dropout else 1.0

    def _inside(self, steps: Values, lengths: str) -> Values:
        return steps < self._given[lengths][:, None, None, None] if lengths in self._given else np.array(True)

    def _kept(self, queries: Values, keys: Values) -> Values:
        of_heads = bits.mix(self._given["seeds"][:, None, None, None], np.arange(self.q.shape[1])[:, None, None])
        stays = bits.mix(bits.mix(of_heads, queries), keys) >> 8 >= self._op.threshold
        return stays.astype(self.q.dtype) / (1 - self._op.dropout)


def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    causal: bool = False,
    mask: Operand | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Value:
    """softmax(q @ k.mT × scale + mask) @ v, on (batch, heads, time, head_dim). `scale` is 1 / √head_dim by default.

    `mask` broadcasts to (batch, heads, queries, keys). If it is bool, it says where a query may attend. With `causal`,
    query i sees the keys up to i. The padding of sequences of unequal length is never seen, and a query with nothing
    to attend to gives zeros. `dropout` zeroes that fraction of the weights, so pass it only in training.
    """
    q, k, v = _fitted(*promote(q, k, v, least=FLOAT))
    (batch, heads, queries, head_dim), keys = q.shape, k.shape[2]
    scale = 1 / math.sqrt(head_dim) if scale is None else settings.number("scale", scale, least=-math.inf)
    dropout = settings.number("dropout", dropout, below=1)
    added = None if mask is None else cast(_additive(as_value(mask)), q.dtype)
    optional = {
        "mask": None if added is None else broadcast_to(added, (batch, heads, queries, keys)),
        "query_lengths": lengths_of(queries),
        "key_lengths": lengths_of(keys),
        "seeds": row_keys(batch) if dropout else None,
    }
    given = {name: value for name, value in optional.items() if value is not None}
    if any(name.endswith("lengths") for name in given) and not (isinstance(batch, Samples) and batch == batch.count):
        raise BadFormatError("attention needs the batch of sequences of unequal length as its first axis, by itself.")
    op = Attention(bool(causal), scale, dropout, (*given,))
    result = _attended(op, q, k, v, *given.values())
    return named(result, "attention", q, k, v, *([] if added is None else [added]), op=op)


def attention_after(
    position: Value, q: Value, k: Value, v: Value, count: Value, scale: float, mask: Value | None
) -> Value:
    """Causal attention for `count` queries that follow `position` earlier steps. Any further queries are padding, and
    the keys past the last are never read."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    given = {"key_lengths": broadcast_to(minimum(position + count, keys), (batch,))}
    if queries > 1:
        seen = arange(keys) <= (arange(queries) + position)[:, None]
        mask = cast(_additive(seen), q.dtype) if mask is None else where(seen, mask, -math.inf)
        given = {"query_lengths": broadcast_to(count, (batch,)), **given}
    if mask is not None:
        given = {"mask": broadcast_to(mask, (batch, heads, queries, keys)), **given}
    return _attended(Attention(False, scale, 0.0, (*given,)), q, k, v, *given.values())


def _attended(op: Attention, q: Value, k: Value, v: Value, *options: Value) -> Value:
    batch, heads, queries, _ = q.shape
    types = [((batch, queries, heads, v.shape[3]), q.dtype), ((batch, heads, 2, queries), q.dtype)]
    return Node(op, [q, k, v, *options], types).outputs[0].swapaxes(1, 2)


def _fitted(q: Value, k: Value, v: Value) -> list[Value]:
    shapes = ", ".join(f"{name} is {shape_text(x.shape)}" for name, x in zip("qkv", (q, k, v), strict=True))
    if {q.ndim, k.ndim, v.ndim} != {4}:
        raise BadFormatError(f"attention takes (batch, heads, time, head_dim), but {shapes}.")
    if q.padded_shape[3] != k.padded_shape[3] or k.padded_shape[2] != v.padded_shape[2]:
        raise BadFormatError(f"attention needs one head_dim in q and k, and one length in k and v, but {shapes}.")
    if max(q.padded_shape[3], v.padded_shape[3]) > LARGEST_HEAD:
        raise BadFormatError(f"attention takes a head_dim of at most {LARGEST_HEAD:,}, but {shapes}. Use more heads.")
    for x in (q, k, v):
        refuse_padded(x.shape[3], "take attention's head_dim")
        refuse_across_sequences(x.shape, 2, "attend")
    stack, keys = broadcast_shapes(*(x.shape[:2] for x in (q, k, v))), broadcast_shapes(k.shape[2:3], v.shape[2:3])
    return [broadcast_to(q, stack + q.shape[2:]), *(broadcast_to(x, stack + keys + x.shape[3:]) for x in (k, v))]


def _additive(mask: Value) -> Value:
    """It is converted under its broadcast, so that it stays small."""
    while isinstance(mask.node.op, Broadcast):
        (mask,) = mask.node.inputs
    if mask.dtype.kind not in "bf":
        raise BadFormatError(f"a mask is bool, or floats to add to the scores, not {mask.dtype.name}. Use mask != 0.")
    return where(mask, 0.0, -math.inf) if mask.dtype == BOOL else mask
