"""`scan`: from a user's step and trees to `Scan` nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from veles_lite import settings
from veles_lite.errors import BadFormatError
from veles_lite.ops.assembly import concatenate
from veles_lite.ops.context import is_for_any_size
from veles_lite.ops.control import ragged
from veles_lite.ops.control.nesting import closed, filled, trace_a_turn, values_of
from veles_lite.ops.control.scanning import Scan, entry_of, scanned
from veles_lite.ops.creation import arange
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import INT, Value
from veles_lite.ops.leaves import scalar
from veles_lite.ops.masks import refuse_across_sequences
from veles_lite.ops.sizes import as_shape, axis_of, broadcast_shapes, is_ragged
from veles_lite.ops.slicing import Assemble, sliced
from veles_lite.ops.symbolic import Symbolic, extent
from veles_lite.ops.views import View, moveaxis, with_shape

MOST_KEPT_BYTES = 2**28
"""A scan whose gradient might keep more recomputes by default."""


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    axis: int = 0,
    reverse: bool = False,
    recompute: bool | None = None,
) -> tuple[Any, Any]:
    """`carry, y = step(carry, x)` for each x along an axis of `xs`. It gives the last carry, and the ys on that axis.

    All three are arrays, trees of them, or None. Without `xs`, it takes `length` turns. The carry keeps its shapes and
    types. Each of sequences of unequal length goes by its own end. With `recompute`, the gradient keeps about twice
    the root of the length in turns, and takes the others twice. By default it does so from 256 MB on.

    Examples:
        >>> from veles_lite import jit, ops
        >>> sums = jit(lambda x: ops.scan(lambda total, x: (total + x, total + x), 0.0, x)[1])
        >>> sums(np.float32([1, 2, 3])).read().tolist()
        [1.0, 3.0, 6.0]
    """
    sequences = [moveaxis(x, axis_of(axis, x.ndim), 0) for x in values_of(xs, "a scan's xs")]
    for x in sequences:
        refuse_across_sequences(x.shape, 0, "scan")
    steps = _length(sequences, length)
    if not (turns := extent(steps)):
        return _no_turns(step, carry)
    sequences = [*map(ragged.with_plain_time, (*sequences, arange(steps)))]
    *entries, time = parameters = [*map(entry_of, sequences)]

    def checked_step(before: Any) -> tuple[Any, Any]:
        pair = step(before, filled(xs, entries))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise BadFormatError(f"a scan's step must give a pair (carry, y), not {pair!r}. The y may be None.")
        return pair[0], pair[1]

    turn = trace_a_turn(checked_step, carry, time)
    ys = values_of(turn.given, "a scan's y")
    results = [*turn.afters, *ys]
    if is_ragged(steps):
        results = ragged.results_of(turn, ys, entries, time, steps, reverse=reverse)
    (body,), captured = closed([*turn.befores, *parameters], results)
    op = Scan(body, len(turn.firsts), len(sequences), turns if is_ragged(steps) else steps, bool(reverse))
    inputs = [*turn.firsts, *sequences, *captured]
    in_chunks = _bytes_of_a_turn(op) * turns > MOST_KEPT_BYTES if recompute is None else recompute
    outputs = _in_chunks(op, inputs) if in_chunks and turns > 3 and not is_for_any_size() else op(inputs)
    lasts, stacks = outputs[: op.carries], outputs[op.carries :]
    if is_ragged(steps):
        lasts = [*map(ragged.last_of_each, lasts[: turn.carries]), *lasts[turn.carries :]]
    ys = [moveaxis(ragged.with_time(y, steps), 0, max(-y.ndim, min(axis, y.ndim - 1))) for y in stacks]
    return turn.finished(carry, lasts), filled(turn.given, ys)


def _no_turns(step: Callable[[Any, Any], tuple[Any, Any]], carry: Any) -> tuple[Any, Any]:
    turn = trace_a_turn(lambda before: step(before, None), carry, scalar(0, INT))
    if values_of(turn.given, "a scan's y"):
        raise BadFormatError("a scan of length 0 can give no ys, since a value can't be empty.")
    return filled(carry, turn.firsts), turn.given


def _length(sequences: Sequence[Value], given: int | None) -> int:
    lengths = [x.shape[0] for x in sequences]
    if isinstance(given, Value):
        raise BadFormatError("a scan's length is a Python int. For one that the values decide, use ops.while_loop.")
    if given is not None:
        lengths += as_shape(given) if isinstance(given, Symbolic) else [settings.integer("length", given, 0)]
    if not lengths:
        raise BadFormatError("a scan without xs needs a length.")
    if len(counts := {*map(extent, lengths)}) > 1:
        raise BadFormatError(f"a scan's xs and its length must agree, but they have {sorted(counts)} steps.")
    return broadcast_shapes(*((length,) for length in lengths))[0]


def _bytes_of_a_turn(op: Scan) -> int:
    """About what its gradient would keep."""
    nodes = (node for node in op.body.nodes if not isinstance(node.op, View | Assemble | Elementwise))
    return 4 * sum(
        value.padded_size for value in (*op.body.inputs[: op.carries], *(y for n in nodes for y in n.outputs))
    )


def _in_chunks(op: Scan, inputs: Sequence[Value]) -> Sequence[Value]:
    """As a scan of scans, of which the outer recomputes. The turns that fill no chunk are a scan of their own."""
    (firsts, xs, captured), size = op.split(inputs), _chunk_size(op.length)
    chunks, rest = divmod(op.length, size)

    def some_turns(carries: Sequence[Value], parts: Sequence[Value]) -> Sequence[Value]:
        own = Scan(op.body, op.carries, op.sequences, parts[0].shape[0], op.reverse)
        return own([*carries, *parts, *captured])

    # The rest comes last in the order of the turns.
    main, end = (slice(rest, None), slice(rest)) if op.reverse else (slice(chunks * size), slice(chunks * size, None))
    parts = [with_shape(sliced(x, {0: main}), (chunks, size, *x.shape[1:])) for x in xs]
    outputs = scanned(some_turns, firsts, parts, chunks, reverse=op.reverse, recomputes=True)
    lasts, ys = outputs[: op.carries], [with_shape(y, (chunks * size, *y.shape[2:])) for y in outputs[op.carries :]]
    if not rest:
        return [*lasts, *ys]
    outputs = some_turns(lasts, [sliced(x, {0: end}) for x in xs])
    pairs = zip(ys, outputs[op.carries :], strict=True)
    return [*outputs[: op.carries], *(concatenate(pair[::-1] if op.reverse else pair) for pair in pairs)]


def _chunk_size(length: int) -> int:
    """Near the root, and if possible one that leaves no rest."""
    root = math.isqrt(length)
    return next((size for size in range(root, 2 * root // 3, -1) if length % size == 0), root)
