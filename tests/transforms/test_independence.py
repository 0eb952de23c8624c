"""Whether a graph shows that the samples of a batch don't affect each other."""

import numpy as np
import pytest

from veles_lite import ops
from veles_lite import units as u
from veles_lite.data.parts import as_parts, from_parts
from veles_lite.limits import LimitError
from veles_lite.parity.cases import CASES
from veles_lite.parity.fused import FusedLayers
from veles_lite.parity.operations import Operations
from veles_lite.transforms.independence import rows_are_independent
from veles_lite.units.layers.attention import TransformerBlock
from veles_lite.units.networks.building import build_network
from veles_lite.units.networks.recordings import Tracing


def tracer_of(function, samples, ragged=False):
    specs = [{key: [[*sample], "float32", ragged] for key, sample in as_parts(samples).items()}]

    def trace_at(size):
        with Tracing(specs, size)(training=False) as (x,):
            return [*as_parts(x).values()], [*as_parts(function(x)).values()]

    return trace_at


def is_independent(function, sample=(6,), ragged=False):
    return rows_are_independent(tracer_of(function, sample, ragged))


def is_of_built_in_layers(case):
    unit = case.make()
    layers = unit.layers if isinstance(unit, FusedLayers) else [unit]
    own = isinstance(unit, u.Depooling) or any(isinstance(layer, Operations) for layer in layers)
    return isinstance(unit, u.Layer | u.Sequential | u.Merge | FusedLayers) and not own


@pytest.mark.parametrize("case", list(filter(is_of_built_in_layers, CASES)), ids=str)
def test_a_built_in_layer(case):
    layer, given = case.make(), as_parts(case.inputs["input"])
    shapes = {key: x if isinstance(x, tuple) else x.shape for key, x in given.items()}
    network = layer.network if isinstance(layer, FusedLayers) else build_network([layer])
    samples = from_parts({key: shape[1:] for key, shape in shapes.items()})
    assert is_independent(network.apply, samples, ragged="lengths" in case.inputs)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [u.Conv(3, 3, 2, 1), u.BatchNorm(), u.Upsample(2), u.Pad((1, 2)), u.LayerNorm(), u.GlobalAvgPooling()],
        lambda: [TransformerBlock(2, 5), u.MultiHeadAttention(2, causal=True, rotary=True), u.GlobalMinPooling()],
        lambda: [pool := u.MaxPooling(2), u.FullyConnected(4), u.Depooling(pool), u.AvgPooling(2), u.Softmax()],
        lambda: [u.LSTM(3), u.GRU(2, "last", reverse=True)],
    ],
)
def test_built_in_layers_on_sequences(make):
    assert is_independent(build_network(make()).apply, (8, 4), ragged=True)


@pytest.mark.parametrize("stride", [1, 2])
def test_depooling(stride):
    pool = u.MaxPooling(2, stride)
    assert is_independent(build_network([pool, u.Tanh(), u.Depooling(pool)]).apply, (4, 6, 2))


APART = {
    "merged with another axis": lambda x: (x.reshape(len(x) * 3, 2) @ np.eye(2) + np.ones(2)).reshape(len(x), -1),
    "transposed": lambda x: (np.eye(6) @ x.T).T,
    "a state of zeros": lambda x: ops.tanh(ops.zeros((len(x), 6)) @ np.eye(6)) + x + np.ones((len(x), 1)),
    "two views in one batch": lambda x: sum(ops.split(ops.exp(ops.concatenate([x, -x])), 2)),
    "a lookup": lambda x: ops.take_along_axis(x, ops.argmax(x, 1, keepdims=True), 1) + ops.take(x, [1, 2], 1),
    "no use of the input": lambda x: ops.ones((len(x), 2)),
}
TOGETHER = {
    "flip": lambda x: x[::-1],
    "roll": lambda x: ops.roll(x, -1, 0),
    "roll by indices": lambda x: x[(ops.arange(len(x)) + 1) % len(x)],
    "centring": lambda x: x - x.mean(0),
    "the first sample": lambda x: x - x[0],
    "times the size": lambda x: x * len(x),
    "by the size": lambda x: x * (1 / len(x)),
    "an array of the size": lambda x: x * np.full((len(x), 1), len(x)),
    "a count of the samples": lambda x: x * ops.ones((len(x), len(x))).sum(1, keepdims=True),
    "the row's number": lambda x: x + ops.arange(len(x))[:, None],
    "the row's number, by numpy": lambda x: x + np.arange(len(x))[:, None],
    "a table by row": lambda x: x + ops.asarray(np.arange(5000.0))[: len(x), None],
    "a column by the size": lambda x: x[:, len(x) % 6],
    "softmax": lambda x: ops.softmax(x, axis=0),
    "a reshape for a transpose": lambda x: x.reshape(6, len(x)).T,
    "a reshape that deals the values out": lambda x: x.T.reshape(len(x), 6),
    "similarities": lambda x: x @ x.T @ x,
    "the batch as time": lambda x: ops.conv(x[None], np.ones((1, 6, 6)))[0] + ops.avg_pool(x[None], 3, 1, 1)[0],
    "the batch last": lambda x: x.T,
    "a cap on the size": lambda x: x / min(len(x), 512),
    "a case for one sample": lambda x: x if len(x) == 1 else 2 * x,
    "a failure on one sample": lambda x: x * (len(x) - 1) ** -1 if len(x) < 2 else x,
    "an assertion": lambda x: {8: x}[len(x)],
    "a pool's offsets": lambda x: ops.max_pool(x[..., None])[1],
    "made-up offsets": lambda x: ops.depool(x, x.astype(np.int32), x.shape),
}


@pytest.mark.parametrize("name", APART)
def test_what_keeps_samples_apart(name):
    assert is_independent(APART[name])


@pytest.mark.parametrize("name", TOGETHER)
def test_what_does_not(name):
    assert not is_independent(TOGETHER[name])


def test_random_values_and_backends_of_a_layers_own_are_not_vouched_for():
    class Double(u.Layer):
        def numpy_forward(self, x):
            return 2 * x

    assert not is_independent(Double())
    assert not is_independent(Operations(lambda x: x + ops.uniform(x.shape)))


def test_a_loop_over_the_batch_is_found_before_a_large_one_is_traced():
    sizes = []

    def loop(x):
        sizes.append(len(x))
        return ops.stack([2 * row for row in x])

    assert not is_independent(loop)
    assert max(sizes) < 32


def test_a_smaller_batch_serves_where_the_limits_allow_no_large_one():
    def limited(x):
        if len(x) > 100:
            raise LimitError("the file asks for too much.")
        return x + 1

    assert is_independent(limited)
