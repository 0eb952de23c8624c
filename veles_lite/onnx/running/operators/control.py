"""Branches and loops. A body is traced once, unless its shapes or its sequences change from turn to turn."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from veles_lite import ops
from veles_lite.onnx.file import MOST_NODES
from veles_lite.onnx.refusals import MisfitError, NeedsValuesError, RefusalError, UnsupportedError
from veles_lite.onnx.running.bodies import Body, branches, collects
from veles_lite.onnx.running.calls import Call, computes
from veles_lite.onnx.running.operators.shapes import stacked
from veles_lite.onnx.running.tensors import Tensor, is_constant, reshaped
from veles_lite.ops.dtypes import LONG
from veles_lite.ops.sizes import axis_of
from veles_lite.ops.subgraph import parameter

Way = Callable[[Call], Sequence[Tensor]]
_ENDLESS = np.iinfo(np.int32).max


def _either(call: Call, compiled: Way, unrolled: Way) -> tuple[Tensor, ...]:
    """A node of constants alone is unrolled, so that its results are known and exact."""
    if all(call.scope[name] is None or is_constant(call.scope[name]) for name in call.node.reads):
        return (*unrolled(call),)
    first, second = (unrolled, compiled) if call.walk.prefers_unrolling else (compiled, unrolled)
    try:
        with call.walk.own_checks() as checks:
            results = first(call)
    except NeedsValuesError:
        raise
    except (RefusalError, UnsupportedError, MisfitError) as error:
        try:
            return (*second(call),)
        except RefusalError:
            raise error from None
    for check in checks:
        call.walk.require(*check)
    return (*results,)


@computes("If")
def _if(call: Call) -> tuple[Tensor, ...]:
    return (*_chosen_branch(call),) if is_constant(call[0]) else _either(call, branches, _chosen_branch)


def _chosen_branch(call: Call) -> Sequence[Tensor]:
    branch = "then_branch" if call.known(0, "condition").item() else "else_branch"
    return call.walk.subgraph(call[branch], [], call.scope)


@computes("Loop")
def _loop(call: Call) -> tuple[Tensor, ...]:
    return _either(call, _compiled_loop, _unrolled_loop)


def _compiled_loop(call: Call) -> Sequence[Tensor]:
    limit, begins, firsts = call[0], np.array(True) if call[1] is None else call[1], call.inputs[2:]
    if has_stacks := collects(call, firsts, leading=2):  # their shapes go by the number of turns
        limit, begins = call.known(0, "trip count"), call.walk.known(begins, "condition")
    most = int(limit.item()) if is_constant(limit) else _ENDLESS
    if most < 1 or (is_constant(begins) and not begins.item()):
        raise RefusalError("that collects outputs from no steps")
    call.walk.counts[counter := parameter((), LONG)] = most
    body = Body(call, firsts, counter=counter)
    if is_constant(begins) and (limit is None or is_constant(limit)):
        if body.always_goes_on:
            call.fits([most])
            return body.scanned([], most)
        if (has_stacks or call.walk.differentiated) and (turns := body.turns_by_constants(most)):
            return body.scanned([], turns)
    if has_stacks:
        raise RefusalError("that collects outputs for as many steps as the data decides")
    bound = min(most, _ENDLESS) if limit is None or is_constant(limit) else reshaped(limit, ())
    return body.repeated(reshaped(call.walk.as_traced(begins), ()), bound)


def _unrolled_loop(call: Call) -> Sequence[Tensor]:
    (limit,), going, carried, collected = call.ints(0, "trip count", [_ENDLESS]), call[1], [*call.inputs[2:]], []
    if going is None and limit > MOST_NODES:
        raise RefusalError(f"of over {MOST_NODES:,} steps that would have to be unrolled")
    for step in range(limit):
        if call[1] is not None and not call.walk.known(going, "condition").item():
            break
        counters = [np.array(step, np.int64), np.array(True) if going is None else going]
        going, *results = call.walk.subgraph(call["body"], [*counters, *carried], call.scope)
        carried, scanned = results[: len(carried)], results[len(carried) :]
        collected.append(scanned)
    if not collected and any(call.wanted[len(carried) :]):
        raise RefusalError("that collects outputs from no steps")
    return *carried, *(stacked(call, steps, 0) for steps in zip(*collected, strict=True))


@computes("Scan")
def _scan(call: Call) -> tuple[Tensor, ...]:
    if call.node.opset > 8:
        return _scanned(call, call.inputs, call["scan_input_directions"])
    if call[0] is not None:
        raise RefusalError("with sequence lengths")
    samples = [
        _scanned(call, [x[row, ...] for x in call.inputs[1:]], call["directions"]) for row in range(len(call[1]))
    ]
    return tuple(
        stacked(call, rows, 0) if wanted else None
        for rows, wanted in zip(zip(*samples, strict=True), call.wanted, strict=False)
    )


def _scanned(call: Call, inputs: Sequence[Tensor], backwards: Sequence[int] | None) -> tuple[Tensor, ...]:
    count, zeros = len(inputs) - call["num_scan_inputs"], [0] * (len(inputs) + len(call.wanted))
    ways = zip(inputs[count:], call["scan_input_axes"] or zeros, backwards or zeros, strict=False)
    xs = [_moved(x, axis, 0)[:: -1 if back else 1] for x, axis, back in ways]
    (length,) = {len(x) for x in xs}
    if not length:
        raise RefusalError("over no steps")
    outputs = _either(call, *(partial(way, inputs[:count], xs) for way in (_compiled_scan, _unrolled_scan)))
    settings = call["scan_output_axes"] or zeros, call["scan_output_directions"] or zeros
    ways = zip(outputs[count:], *settings, strict=False)
    return *outputs[:count], *(y if y is None else _moved(y[:: -1 if back else 1], 0, axis) for y, axis, back in ways)


def _compiled_scan(firsts: Sequence[Tensor], xs: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    sequences = [*map(call.walk.as_traced, xs)]
    body = Body(call, firsts, entries=[parameter(x.shape[1:], x.dtype) for x in sequences])
    return body.scanned(sequences, len(xs[0]))


def _unrolled_scan(carried: Sequence[Tensor], xs: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    count, collected = len(carried), []
    for step in range(len(xs[0])):
        results = call.walk.subgraph(call["body"], [*carried, *(x[step, ...] for x in xs)], call.scope)
        carried = results[:count]
        collected.append(results[count:])
    return *carried, *(stacked(call, steps, 0) for steps in zip(*collected, strict=True))


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    return (np if is_constant(x) else ops).moveaxis(x, axis_of(source, x.ndim), axis_of(destination, x.ndim))
