"""`vmap`: a function of one member, for many at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from veles_lite.array import Array
from veles_lite.errors import BadFormatError, NoGradientError, shape_text
from veles_lite.ops.batching.axes import for_each, moved
from veles_lite.ops.batching.replay import replayed
from veles_lite.ops.creation import arange
from veles_lite.ops.graph import INT, Value, emit, values_in
from veles_lite.ops.leaves import as_value
from veles_lite.ops.masks import masked
from veles_lite.ops.recording import watched_as
from veles_lite.ops.reductions import mean
from veles_lite.ops.sizes import Marked, Samples, time_axes
from veles_lite.ops.steps import Combined, Computed, Steps
from veles_lite.ops.subgraph import Parameter, Subgraph, depending_on, parameter
from veles_lite.ops.symbolic import extents
from veles_lite.ops.views import named, with_shape
from veles_lite.transforms.arguments import is_run_time
from veles_lite.transforms.function import transformed
from veles_lite.transforms.tracing import TakeLoss, Trace, current_trace, untraced
from veles_lite.trees import leaves_of, map_leaves, with_leaves


@dataclass(frozen=True, eq=False, kw_only=True)
class OwnPart(Parameter):
    """A member's part of a mapped `Array`. What is stored in `array` goes to that part."""

    array: Array


class _Member(NamedTuple):
    """One member's call, traced. Its `graph` takes the mapped leaves and then the member's number."""

    graph: Subgraph
    result: Any
    written: dict[int, Value]
    """To mapped `Array`s, by their places among the leaves."""
    losses: list[tuple[Value, TakeLoss]]
    token: Value | None
    """That of its last print."""


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that calls this one for all entries along an axis of its arguments at once, and stacks the results.

    `in_axes` names that axis, or is None for an argument that all calls share. It is one for all arguments, or a tuple
    with one for each, or with trees of them. Arrays in keywords are mapped along axis 0. `out_axes` likewise says where
    the results get the axis. It compiles itself unless a trace calls it.

    Examples:
        >>> dots = vmap(lambda a, b: a @ b, in_axes=(0, None))
        >>> dots(np.float32([[1, 2], [3, 4]]), np.float32([1, 10])).read().tolist()
        [21.0, 43.0]
    """
    if not callable(function):
        raise BadFormatError(f"vmap takes a function, not {function!r}.")
    for name, axes in {"in_axes": in_axes, "out_axes": out_axes}.items():
        if not all(axis is None or type(axis) is int for axis in leaves_of(axes)):
            raise BadFormatError(f"vmap's {name} is made of ints and None, unlike {axes!r}.")

    @functools.wraps(function, updated=())
    @watched_as(vmap, function, in_axes=in_axes, out_axes=out_axes)
    def mapped(*arguments: Any, **keywords: Any) -> Any:
        axes = [*_axis_of_each(in_axes, arguments, "in_axes", "the arguments")]
        axes += [0 if _is_data(leaf) else None for leaf in leaves_of(keywords)]
        return _map(function, (arguments, keywords), axes, out_axes)

    return transformed(mapped)


def _map(function: Callable[..., Any], given: Any, axes: Sequence[int | None], out_axes: Any) -> Any:
    trace, leaves = current_trace(), leaves_of(given)
    assert trace is not None
    mapped = {place: (leaves[place], axis) for place, axis in enumerate(axes) if axis is not None}
    stacks = [_members_first(leaf, axis) for leaf, axis in mapped.values()]
    count = _count(stacks)
    own = {place: _part_of(leaves[place], stack) for place, stack in zip(mapped, stacks, strict=True)}
    member = _trace_a_member(trace, function, with_leaves(given, map(own.get, range(len(leaves)), leaves)), own)

    inputs = [*(with_shape(stack, (int(count), *stack.shape[1:])) for stack in stacks), arange(int(count))]
    of_all = dict(zip(member.graph.results, replayed(member.graph, inputs, int(count)), strict=True))
    for place, value in member.written.items():
        array, axis = mapped[place]
        trace.store(array, _placed(of_all[value], value, axis, count))
    if member.token is not None:
        trace.store(trace.token, of_all[member.token].reshape(-1)[0])
    pairs = zip(leaves_of(member.result), _axis_of_each(out_axes, member.result, "out_axes", "the result"), strict=True)
    results = [_placed(of_all[y], y, axis, count) if isinstance(y, Value) else y for y, axis in pairs]
    for loss, take in member.losses:
        trace.hand_over(mean(of_all[loss]), take, [y for y in results if isinstance(y, Value)])
    return with_leaves(member.result, results)


def _trace_a_member(trace: Trace, function: Callable[..., Any], given: Any, own: Mapping[int, Value]) -> _Member:
    """`own` are the mapped leaves of the given arguments and keywords, by their places."""
    places = {x.node.op.array: place for place, x in own.items() if isinstance(x.node.op, OwnPart)}
    state, number = {array: own[place] for array, place in places.items()}, parameter((), INT)
    with trace.nested(state, number) as stored, _collecting_losses(trace) as losses:
        result = function(*given[0], **given[1])
    token = stored.pop(trace.token, None)
    if not stored.keys() <= places.keys():
        raise BadFormatError(
            "a function under vmap writes to an array that all members share, as a BatchNorm in training does to its "
            "statistics. Return the values instead, or call the layer with training=False."
        )
    parameters, written = (*own.values(), number), {places[array]: value for array, value in stored.items()}
    result = map_leaves(lambda leaf: as_value(leaf) if _is_data(leaf) or isinstance(leaf, int) else leaf, result)
    if _maps_lengths(Subgraph(parameters, values_in((result, written, losses)))):
        result, written, losses = map_leaves(_padded, (result, written, losses))
    graph = Subgraph(parameters, values_in((result, written, losses, token)))
    return _Member(graph, result, written, losses, token)


@contextmanager
def _collecting_losses(trace: Trace) -> Iterator[list[tuple[Value, TakeLoss]]]:
    earlier, trace.member_losses = trace.member_losses, []
    try:
        yield trace.member_losses
    finally:
        trace.member_losses = earlier


def _is_data(leaf: object) -> bool:
    return isinstance(leaf, Value) or is_run_time(leaf)


def _axis_of_each(axes: Any, tree: Any, name: str, what: str) -> Iterator[int | None]:
    """For each leaf of the tree. The axes are a tree of the same form, in which one may stand for a whole branch."""
    if not isinstance(axes, dict | tuple | list):
        yield from (None if leaf is None else axes for leaf in leaves_of(tree))
    elif isinstance(axes, dict) and isinstance(tree, dict) and axes.keys() == tree.keys():
        for key, branch in tree.items():
            yield from _axis_of_each(axes[key], branch, name, what)
    elif not isinstance(axes, dict) and isinstance(tree, tuple | list) and len(axes) == len(tree):
        for own, branch in zip(axes, tree, strict=True):
            yield from _axis_of_each(own, branch, name, what)
    else:
        raise BadFormatError(f"vmap's {name} has {axes!r} for {tree!r} in {what}. Give one axis, or one for each part.")


def _members_first(leaf: Any, axis: int) -> Value:
    if not _is_data(leaf):
        raise BadFormatError(f"vmap maps arrays, not {leaf!r}. Give that argument None in in_axes.")
    x = as_value(leaf)
    if not -x.ndim <= axis < x.ndim:
        raise BadFormatError(
            f"vmap can't map axis {axis} of a value of {x.ndim} axes. If all members share it, give it None in in_axes."
        )
    if isinstance(x.shape[axis], Steps):
        raise BadFormatError("vmap can't map the steps of sequences of unequal length. Map those of ops.padded(x)[0].")
    if isinstance(x.shape[axis], Samples) and time_axes(x.shape):
        raise BadFormatError(
            "vmap can't map the samples of sequences of unequal length. Map ops.padded(x)[0] and ops.lengths(x), and "
            "in the function make a batch of one: ops.with_lengths(sample[None], length[None])."
        )
    return moved(x, axis % x.ndim, 0)


def _count(stacks: Sequence[Value]) -> int:
    """How many members there are, with its mark if those are the samples of sequences."""
    if not stacks:
        raise BadFormatError("vmap needs an argument to map, but in_axes names none.")
    sizes = [stack.shape[0] for stack in stacks]
    if len({*sizes}) > 1:
        raise BadFormatError(
            f"vmap's mapped axes must have one size, but they have {', '.join(map(str, sizes))}. Give an argument that "
            "all members share None in in_axes."
        )
    return max(sizes, key=lambda size: isinstance(size, Marked))


def _part_of(leaf: Any, stack: Value) -> Value:
    if not isinstance(leaf, Array):
        return parameter(stack.shape[1:], stack.dtype)
    with untraced():
        return emit(OwnPart(array=Array()), (), stack.shape[1:], stack.dtype)


def _maps_lengths(member: Subgraph) -> bool:
    """Whether each member has sequences with lengths of its own."""
    own = depending_on(member.inputs, member.nodes)

    def is_own(steps: Steps) -> bool:
        if isinstance(steps.lengths, Combined):
            return any(map(is_own, steps.lengths.parts))
        return isinstance(steps.lengths, Computed) and steps.lengths.value in own

    return any(is_own(size) for value in own for size in value.shape if isinstance(size, Steps))


def _padded(y: Any) -> Any:
    """A result as a plain array. Gradients mask by the marks on shapes, which know only one member's lengths."""

    def refuse(*values: Value) -> NoReturn:
        raise NoGradientError(
            "no gradient passes through a vmap whose members have sequences of their own lengths. Take the gradient "
            "inside vmap, or call the function on the whole batch."
        )

    if not isinstance(y, Value):
        return y
    plain = with_shape(masked(y, fill=False), extents(y.shape))
    return named(plain, "padded", plain, rule=refuse)


def _placed(y: Value, own: Value, axis: int | None, count: int) -> Value:
    """All members' result `y`, with the mapped axis where it is wanted. `own` is one member's."""
    is_mapped = y.ndim > own.ndim
    if axis is None:
        if is_mapped:
            raise BadFormatError(f"out_axes has None for a {shape_text(own.shape)} result that differs by member.")
        return y
    if not -own.ndim - 1 <= axis <= own.ndim:
        raise BadFormatError(f"out_axes has {axis} for a result that has {own.ndim + 1} axes with the mapped one.")
    y = y if is_mapped else for_each(y, int(count))
    if not any(isinstance(size, Marked) for size in y.shape):
        y = with_shape(y, (count, *y.shape[1:]))
    return moved(y, 0, axis % y.ndim)
