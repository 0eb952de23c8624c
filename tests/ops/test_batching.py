"""Each operation's batching rule, against a loop over the members."""

import itertools

import numpy as np
import pytest

from tests.backends import KERNEL_BACKENDS, open_backend
from veles_lite import grad, jit, ops
from veles_lite.ops.batching import batched
from veles_lite.ops.cells import GRUCell
from veles_lite.ops.normalization import batch_norm, local_response_norm
from veles_lite.ops.norms import sum_of_squares
from veles_lite.ops.random import move
from veles_lite.ops.recurrence import Recur, recur
from veles_lite.ops.resampling import upsample
from veles_lite.ops.subgraph import Subgraph, parameter
from veles_lite.testing import assert_close

MEMBERS = 3
IMAGES = (2, 6, 5, 4)
HEADS = (2, 2, 5, 4)


def indices(x, rows):
    """From -rows - 1 up to rows, so both ends are out of range."""
    return ops.astype(ops.floor(ops.abs(x) * 1000), ops.int32) % (2 * rows + 2) - rows - 1


def without_nan(x):
    return ops.where(ops.isnan(x), 7, x)


def depooled(x, y, kernel):
    values, offsets = ops.max_pool(x, kernel, 2)
    return ops.depool(values * y, offsets)


def pooled(x):
    values, offsets = ops.max_pool(ops.tanh(x))
    return values + ops.astype(offsets, ops.float32) / 99


def conv_net(x, weights, bias):
    """With mapped weights, all that follows the convolution has the members in its channels."""
    sums = batch_norm(ops.conv(x, weights, padding=1), bias, bias[::-1], 1e-5)[0]
    values, offsets = ops.max_pool(ops.tanh(sums * x[..., :1] + bias))
    back = ops.depool(values * ops.astype(offsets, ops.float32) / 99 - values.max((1, 2), keepdims=True), offsets)
    return ops.avg_pool(back, 2, 1) + ops.softmax(values.sum((0, 1, 2)))


def gated(xs, weights, first):
    return recur(Recur(GRUCell, True, True), xs, weights, weights[0], first, ops.asarray([2, 3]))[0]


def scanned(first, xs, weights):
    """What a mapped value reaches only in the second turn must be mapped from the first on."""
    (a, b), ys = ops.scan(lambda c, x: ((c[1], ops.tanh(c[1] @ weights + x)), c[0] * x), (first, ops.ones(3)), xs)
    return ys + a * b


CASES = {
    "elementwise": (lambda x, y: ops.where(x > y, ops.tanh(x), x * y), (3, 4), (4,)),
    "scalars": (lambda x, y: x * ops.exp(y), (), ()),
    "views": (lambda x: ops.broadcast_to(x.T[::-1, 1:].reshape(2, 1, 4), (3, 2, 5, 4)), (3, 4)),
    "assembly": (lambda x, y: ops.roll(ops.pad(ops.concatenate([x, y], 1), 1, "reflect"), 2, 1), (3, 4), (3, 2)),
    "reductions": (lambda x: x.max(0) * x.prod() + ops.logsumexp(x, 0) + x.argmin(0), (3, 4)),
    "stop_gradient": (lambda x, y: x * ops.stop_gradient(x * y), (3,), (3,)),
    "sum_of_squares": (lambda x, y: sum_of_squares([x, y]), (3,), (2, 2)),
    "matmul": (ops.matmul, (2, 3, 4), (4, 5)),
    "wide_matmul": (ops.matmul, (3, 4), (4, 33)),
    "matrix_vector": (ops.matmul, (3, 4), (4,)),
    "vector_matrix": (ops.matmul, (4,), (4, 5)),
    "outer": (ops.matmul, (3, 1), (1, 5)),
    "stacked_matmul": (ops.matmul, (2, 1, 3, 4), (3, 4, 5)),
    "larger_stacked_matmul": (ops.matmul, (2, 7, 6), (2, 6, 9)),
    "conv": (lambda x, w: ops.conv(x, w, padding=1, stride=(2, 1)), IMAGES, (3, 3, 4, 5)),
    "conv_in_groups": (lambda x, w: ops.conv(x, w, groups=2), IMAGES, (2, 3, 2, 6)),
    "conv_in_time": (lambda x, w: ops.conv(x, w, dilation=2), (1, 7, 3), (3, 3, 2)),
    "conv_transpose": (lambda x, w: ops.conv_transpose(x, w, stride=2), IMAGES, (3, 2, 3, 4)),
    "max_pool": (pooled, IMAGES),
    "avg_pool": (lambda x: ops.avg_pool(x, 3, 2, 1), IMAGES),
    "depool": (lambda x, y: depooled(x, y, 2), IMAGES, (4,)),
    "overlapping_depool": (lambda x, y: depooled(x, y, 3), IMAGES, (4,)),
    "depool_anywhere": (lambda x, i: ops.depool(x, indices(i, 6), (2, 3)), (8,), (8,)),
    "conv_net": (conv_net, IMAGES, (3, 3, 4, 2), (2,)),
    "upsample": (lambda x: upsample(x, (2, 1), "linear", False), IMAGES),
    "flip_shift": (lambda x, keys: move(x, indices(keys, 999), (True, True), (1, 2)), IMAGES, (2,)),
    "softmax": (lambda x: ops.softmax(x, 0) + ops.log_softmax(x), (3, 4)),
    "layer_norm": (ops.layer_norm, (3, 5), (5,), (5,)),
    "batch_norm": (lambda x, w, b: batch_norm(x, w, b, 1e-5)[0], (3, 4, 5), (5,), (5,)),
    "local_response": (lambda x: local_response_norm(x, 3, 0.5, 0.75, 1.0), IMAGES),
    "attention": (lambda q, k, mask: ops.attention(q, k, ops.sin(k), mask=mask, causal=True), HEADS, HEADS, (5, 5)),
    "recurrent": (gated, (2, 3, 6), (2, 6), (1, 2, 2)),
    "scan": (scanned, (3,), (4, 3), (3, 3)),
    "cond": (lambda p, x, y: ops.cond(p > 0, lambda: (x * y, x), lambda: (ops.sin(y), y))[0], (), (3,), (3,)),
    "take": (lambda x, i: without_nan(ops.take(x, indices(i, 4), 1)), (3, 4, 2), (2, 5)),
    "take_rows": (lambda x, i: without_nan(x[indices(i, 4)]), (4, 3), ()),
    "take_along_axis": (lambda x, i: without_nan(ops.take_along_axis(x, indices(i, 4), 1)), (3, 4, 2), (3, 5, 2)),
    "scatter_add": (lambda x, i: ops.scatter_add(ops.zeros((3, 4)), indices(i, 4), x), (3, 6), (3, 6)),
}


def at_once(function, arguments, is_mapped):
    inputs = [parameter(x.shape[mapped:], x.dtype) for x, mapped in zip(arguments, is_mapped, strict=True)]
    return batched(Subgraph((*inputs,), (*function(*inputs),)), arguments, is_mapped)


def in_turn(function, arguments, is_mapped):
    size = len(arguments[is_mapped.index(True)])
    each = [function(*(x[m] if own else x for x, own in zip(arguments, is_mapped, strict=True))) for m in range(size)]
    return [ops.stack(results) for results in zip(*each, strict=True)]


def with_gradients(function, count):
    def total(*arguments):
        y = function(*arguments)
        return ops.sum(ops.sin(y + ops.arange(y.size).reshape(y.shape))), y

    def results(*arguments):
        slopes, y = grad(total, range(count), has_aux=True)(*arguments)
        return [y, *slopes]

    return results


def compare(name, is_mapped, device, members=MEMBERS):
    """The values, each member's gradients, and the gradients through all members."""
    function, *shapes = CASES[name]
    rng = np.random.default_rng(0)
    arguments = [rng.standard_normal((members,) * own + shape) for shape, own in zip(shapes, is_mapped, strict=True)]

    def results(way, *arguments):
        outside = with_gradients(lambda *given: way(lambda *own: [function(*own)], given, is_mapped)[0], len(shapes))
        return [*way(with_gradients(function, len(shapes)), arguments, is_mapped), *outside(*arguments)]

    arguments = [np.float32(x) for x in arguments]
    exact = [np.float64(x) for x in arguments]
    on_numpy = device.backend == "numpy"
    found = jit(results, device=device)(at_once, *(exact if on_numpy else arguments))
    for ours, expected in zip(found, jit(results, device="numpy")(in_turn, *exact), strict=True):
        assert_close(np.asarray(ours), np.asarray(expected), **({"tolerance": 1e-10} if on_numpy else {}))


def ways_to_map(name):
    return [way for way in itertools.product([True, False], repeat=len(CASES[name]) - 1) if any(way)]


@pytest.mark.parametrize("name", CASES)
def test_members_give_what_they_give_alone(name):
    for is_mapped in ways_to_map(name):
        compare(name, is_mapped, open_backend("numpy"))
    compare(name, ways_to_map(name)[0], open_backend("numpy"), members=1)


@pytest.mark.parametrize("label", KERNEL_BACKENDS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_kernels_take_what_the_rules_make(name, label):
    for is_mapped in ways_to_map(name):
        compare(name, is_mapped, open_backend(label))
