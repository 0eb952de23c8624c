"""On cpu, one program predicts for batches of any size, and for sequences of any length."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from tests.models.test_batch_sizes import Applied
from veles_lite import ops
from veles_lite import units as u
from veles_lite.data.preprocessing import Preprocessing, Scaling
from veles_lite.data.signature import Signature
from veles_lite.devices.device import Kernel, NumpyDevice
from veles_lite.errors import BadFormatError
from veles_lite.kernels import free_program
from veles_lite.models.queries import Query
from veles_lite.testing import assert_close
from veles_lite.transforms import free_trials
from veles_lite.units.networks.building import build_network


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def sequences(rows, steps, features=None):
    lengths = np.random.default_rng(rows).integers(1, steps + 1, rows)
    lengths[0] = steps
    values = random(rows, steps, features) if features else np.abs(3 * random(rows, steps)).astype(int) % 9
    return u.Sequences(values, lengths)


def models(device, layers, x, loss=u.MeanSquaredError, precision="float32", **signature):
    """With the same weights, on the device and on numpy."""
    ragged = isinstance(x, u.Sequences)
    u.Sequential(*layers)(x, "numpy")
    network, signature = build_network(layers), Signature(x.shape[1:], ragged, **signature)
    return [u.Model(network, loss(), signature, own, 8).in_precision(precision) for own in (device, NumpyDevice())]


def plan_of(model):
    (free,) = model.predictor.free_functions
    return free.program.plan


def split_heads(x):
    q, k, v = ops.transpose(x.reshape(len(x), 5, 3, 2, 4), (2, 0, 3, 1, 4))
    return ops.softmax(q @ k.mT) @ v


def scattered(x):
    return ops.scatter_max(x, ops.argmax(x, 1, keepdims=True), 3.0, 1) + ops.scatter_add(x, [0, 3, 0, 1], x, 1)


def systems(x):
    definite = x @ x.mT / x.shape[1] + np.eye(x.shape[1])
    return (
        ops.linalg.solve(definite, x) + ops.linalg.cholesky(definite) * ops.linalg.slogdet(definite)[1][:, None, None]
    )


def excited(x):
    return x * ops.sigmoid(x.mean((1, 2), keepdims=True))


def autoencoder(kernel, stride):
    pool = u.MaxPooling(kernel, stride=stride)
    return [u.Conv(18, 3, padding=1), pool, u.Tanh(), u.Depooling(pool), u.Deconv(5, 3, padding=1)]


NETS = {
    "dense": ((23,), lambda: [u.FullyConnected(70), u.BatchNorm(), u.Relu(), u.FullyConnected(3)]),
    "convolutions": (
        (12, 12, 3),
        lambda: [u.Conv(24, 3, padding=1), u.Relu(), u.MaxPooling(2), u.Conv(40, 3, padding=1), u.Conv(2, 3, stride=2)],
    ),
    "mobile": (
        (9, 9, 20),
        lambda: [u.Residual(u.Conv(20, 3, padding=1, groups=20), u.Conv(20, 1)), u.AvgPooling(3), u.GlobalMaxPooling()],
    ),
    "inverted": (
        (16, 9, 3),
        lambda: [u.Conv(20, 1), u.Relu(), u.Conv(20, 3, padding=1, groups=20), Applied(excited), u.Conv(6, 1)],
    ),
    "decoder": ((3, 3, 8), lambda: [u.Deconv(6, 2, stride=2), u.GroupNorm(2), u.Upsample(2), u.LocalResponseNorm()]),
    "depooling": ((8, 8, 5), lambda: autoencoder(2, 2)),
    "overlapping depooling": ((7, 7, 5), lambda: autoencoder(3, 2)),
    "recurrent": ((6, 5), lambda: [u.LSTM(20), u.GRU(9, steps="last")]),
    "branches": ((5, 6), lambda: [u.Concat(u.FullyConnected(4), u.Tanh()), u.LayerNorm(), u.Softmax()]),
    "transformer": ((5, 16), lambda: [u.ClassToken(), u.TransformerBlock(heads=2), u.FirstStep()]),
    "views": ((5, 24), lambda: [Applied(split_heads)]),
    "channels first": ((5, 7, 19), lambda: [Applied(lambda x: ops.tanh(ops.transpose(x, (0, 3, 1, 2))))]),
    "a border": ((6, 6, 3), lambda: [Applied(lambda x: ops.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)])), u.Conv(5, 3, 2)]),
    "time first": ((4, 3), lambda: [Applied(lambda x: ops.swapaxes(ops.tanh(ops.swapaxes(x, 0, 1))[1:], 0, 1))]),
    "long sums": ((3000,), lambda: [Applied(lambda x: ops.stack([x.mean(1), ops.argmax(x, 1) * 1.0], 1))]),
    "sorts": (
        (2, 150),
        lambda: [Applied(lambda x: ops.sort(x)[..., 9:12] + ops.top_k(x, 3)[1] + ops.argsort(x, 1)[..., :3])],
    ),
    "searches": ((9,), lambda: [Applied(lambda x: ops.searchsorted(np.float32([-1, 0, 0.5]), x) * x)]),
    "running totals": ((3, 300), lambda: [Applied(lambda x: ops.cumulative_sum(x, 2) + ops.cumulative_prod(x, 1))]),
    "scatters": ((4, 5), lambda: [Applied(scattered)]),
    "small systems": ((3, 3), lambda: [Applied(systems)]),
    "large systems": ((34, 34), lambda: [Applied(systems)]),
    "spectra": ((6, 20), lambda: [Applied(lambda x: ops.fft.irfft2(ops.fft.rfft2(x) ** 2) + abs(ops.fft.fft(x)))]),
}
SEQUENCE_NETS = {
    "running sums": (3, lambda: [Applied(lambda x: ops.cumulative_sum(ops.sort(x), 1))]),
    "encoder": (
        None,
        lambda: [u.Embedding(9, 16), u.LearnedPositions(90), u.TransformerBlock(heads=2), u.GlobalAvgPooling()],
    ),
    "both ways": (4, lambda: [u.Concat(u.LSTM(7), u.LSTM(7, reverse=True)), u.GlobalAvgPooling()]),
    "steps": (6, lambda: [u.SinusoidalPositions(), u.TransformerBlock(heads=1, causal=True), u.FullyConnected(3)]),
}


@pytest.mark.parametrize("name", NETS)
def test_one_program_serves_all_batch_sizes(name, cpu, monkeypatch):
    monkeypatch.setattr(free_program, "_LEAST_PIECE_BYTES", 2**17)
    monkeypatch.setattr(free_program, "_CORES_OWN_BYTES", 2**13)
    monkeypatch.setattr(free_program, "_MOST_TURNS", 4)
    sample, layers = NETS[name]
    model, reference = models(cpu, layers(), x := random(700, *sample)[: 20_000 // np.prod(sample) + 45])
    whole = model.predict(x)
    assert_close(whole, reference.predict(x))
    monkeypatch.setattr(cpu, "kernel", None)
    for count in (1, 2, 3, 7, 9, 16, 23, 45, 1):
        assert np.array_equal(model.predict(x[-count:]), whole[-count:])
    assert not model.predictor.function.programs


@pytest.mark.parametrize("name", SEQUENCE_NETS)
def test_one_program_serves_all_lengths(name, cpu, monkeypatch):
    features, layers = SEQUENCE_NETS[name]
    model, reference = models(cpu, layers(), x := sequences(2, 90, features))
    model.predict(x)
    monkeypatch.setattr(cpu, "kernel", None)
    for rows, steps in ((1, 1), (1, 2), (3, 3), (1, 17), (11, 33), (2, 61), (5, 90)):
        assert_close(model.predict(x := sequences(rows, steps, features)), reference.predict(x))
    assert not model.predictor.function.programs


def test_windows_along_the_time_get_a_program_for_each_padded_length(cpu):
    model, reference = models(cpu, [u.Conv(5, 3, padding=1), u.GlobalMaxPooling()], sequences(2, 9, 4))
    for rows, steps in ((1, 1), (3, 9), (11, 5), (2, 20), (5, 31)):
        assert_close(model.predict(x := sequences(rows, steps, 4)), reference.predict(x))
    assert len([*model.predictor.free_functions]) == 2 and not model.predictor.function.programs


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("name", [*NETS, *SEQUENCE_NETS])
def test_no_kernel_holds_a_marker(name, precision, cpu, monkeypatch):
    """Other markers give the same text, and the same sizes for a batch."""
    monkeypatch.setattr(cpu, "precompile", lambda kernels: None)
    monkeypatch.setattr(cpu, "kernel", lambda source, name: Kernel(None, 1, None))
    monkeypatch.setattr(cpu, "bind", lambda *arguments: None)
    monkeypatch.setattr(cpu, "submit", lambda launches: None)
    monkeypatch.setattr(free_trials, "FreeProgram", lambda device, plan, kernels: SimpleNamespace(plan=plan))
    form, layers = (NETS | SEQUENCE_NETS)[name]
    x, plans = random(2, *form) if name in NETS else sequences(2, 90, form), []
    for batch, time in ((29, 61), (31, 59)):
        monkeypatch.setattr(free_trials, "_BATCH_MARKERS", [batch])
        monkeypatch.setattr(free_trials, "_TIME_MARKERS", [time])
        model, _ = models(cpu, layers(), x, precision=precision)
        model.predictor.free(model._forms(x), Query())
        plan = plan_of(model)
        sizes = [*(own.sizes for own in plan.launches), *plan.temporaries]
        other = (1000, 77)[: len(plan.markers)]
        actual = [{free_program.size_at(size, plan.markers, other) for size in own} for own in sizes]
        plans.append((plan.sources, actual[: len(plan.launches)], set.union(*actual), plan.counters))
    assert plans[0] == plans[1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x / len(x),
        lambda x: x + ops.arange(len(x))[:, None],
        lambda x: x + np.arange(len(x))[:, None],
        lambda x: x[::-1],
        lambda x: x * min(len(x), 30),
        lambda x: x * (2 if len(x) < 4 else 3),
        lambda x: (x[:, None] * ops.ones((len(x), 1))).sum(1),
    ],
)
def test_what_depends_on_the_batch_gets_a_program_for_each_size(function, cpu):
    model, reference = models(cpu, [Applied(function)], x := random(11, 3))
    assert_close(model.predict(x), reference.predict(x))
    assert not [*model.predictor.free_functions]


@pytest.mark.parametrize("special", [3, 4, 8])
def test_a_layer_that_branches_on_one_batch_size_gets_its_true_size(special, device):
    model, _ = models(device, [Applied(lambda x: x * (2 if len(x) == special else 3))], x := random(19, 3))
    for count in (2, 2, 3, 4, 3, 8, 19):
        sizes = [min(8, count - row // 8 * 8) for row in range(count)]
        assert_close(model.predict(x[:count]), np.where(np.c_[sizes] == special, 2, 3) * x[:count])


def test_a_single_sample_that_is_treated_otherwise_gets_its_own_program(cpu):
    model, _ = models(cpu, [Applied(lambda x: x * (2 if len(x) > 1 else 3))], x := random(5, 3))
    for count, factor in ((5, 2), (1, 3), (2, 2), (1, 3)):
        assert_close(model.predict(x[:count]), factor * x[:count])


def checked_kernels(widths, device):
    """The names of the kernels of a net with layers of these widths."""
    x = random(9, 32)
    ours, reference = models(device, [layer for width in widths for layer in (u.FullyConnected(width), u.Tanh())], x)
    assert_close(ours.predict(x), reference.predict(x))
    return [name for _, name in plan_of(ours).sources]


def test_more_layers_of_other_widths_take_no_more_kernels(cpu):
    assert checked_kernels([192, 576, 960, 192, 384], cpu) == checked_kernels([192, 384], cpu)


def test_widths_that_fill_no_vector_get_their_own_kernels(cpu):
    assert checked_kernels([21, 7, 1473, 22], cpu).count("matmul") == 4


def test_weights_are_packed_once_and_deeper_nets_take_no_more_memory(cpu):
    def plan(depth):
        model, _ = models(cpu, [layer for _ in range(depth) for layer in (u.Conv(40, 1), u.Tanh())], x)
        model.predict(x)
        return plan_of(model)

    x = random(2, 8, 8, 40)
    shallow, deep = plan(4), plan(9)
    assert [name for _, name in deep.sources if "pack" in name] == []
    assert deep.temporaries == shallow.temporaries


def test_changed_weights_and_settings_take_effect(cpu):
    dense, last = u.FullyConnected(3), Applied(ops.tanh)
    model, reference = models(cpu, [dense, last], x := random(5, 4))
    changes = [partial(setattr, last, "function", partial(ops.add, n)) for n in range(4)]
    changes.insert(0, lambda: dense.bias.write(random(3)))
    for change in changes:
        before = model.predict(x), model.predict(x)
        change()
        assert_close(model.predict(x), reference.predict(x))
        assert not np.allclose(model.predict(x), before[1])


def test_another_loss_takes_effect(cpu):
    model, _ = models(cpu, [u.Identity()], x := random(2, 3))
    assert np.array_equal(model.predict(x), model.predict(x))
    model.loss = u.BinaryCrossEntropy()
    assert_close(model.predict(x), 1 / (1 + np.exp(-x)))


def test_scalings_and_the_loss_are_part_of_the_program(cpu):
    scalings = Preprocessing(inputs=Scaling([1, 2, 3], [2, 4, 8]), targets=Scaling([100], [10]))
    pixels = np.random.default_rng(0).integers(256, size=(5, 2, 2, 3), dtype=np.uint8)
    model, _ = models(cpu, [u.Flatten()], pixels / np.float32(255), u.BinaryCrossEntropy, preprocessing=scalings)
    scores = ((pixels / 255 - [1, 2, 3]) / [2, 4, 8]).reshape(5, -1)
    for _ in range(2):
        assert_close(model.predict(pixels), 100 + 10 / (1 + np.exp(-scores)))


def test_bad_samples_are_refused_after_good_ones(cpu):
    model, _ = models(cpu, [u.Embedding(9, 4), Applied(lambda x: ops.log(x * 0 + 1))], x := np.ones((3, 2), np.float32))
    for bad, message in ((np.nan, "holds nan in sample 2"), (np.inf, "holds inf"), (9, "holds 9"), (0.5, "holds 0.5")):
        model.predict(x)
        with pytest.raises(BadFormatError, match=message):
            model.predict(np.where(np.arange(3)[:, None] == 2, np.float32(bad), x))
    with pytest.raises(BadFormatError, match="no samples"):
        model.predict(x[:0])
    model, _ = models(cpu, [Applied(ops.log)], x)
    assert np.array_equal(model.predict(x)[:1], model.predict(np.ones((1, 2))))
    with pytest.raises(BadFormatError, match="must be finite in float32"):
        model.predict(np.array([[1, 1e39]]))
    with pytest.raises(BadFormatError, match="Sample 0: its prediction is NaN"):
        model.predict(-x)


@pytest.mark.parametrize("rows", [3, 30_000])
def test_arrays_stay_the_callers_own(rows, cpu):
    model, _ = models(cpu, [Applied(lambda x: x + 1)], x := random(rows, 8))
    model.predict(x)
    first, expected = model.predict(x), x + 1
    assert np.array_equal(model.predict(x[::-1, ::-1]), expected[::-1, ::-1])
    assert np.array_equal(first, expected) and first.flags.writeable
    references = [weakref.ref(given := x.copy()), weakref.ref(model.predict(given))]
    del given
    gc.collect()
    assert all(reference() is None for reference in references)


def test_threads_and_copies_get_their_own_answers(cpu):
    model, _ = models(cpu, [u.FullyConnected(40), u.Tanh()], x := random(3000, 20))
    whole = model.predict(x)
    with ThreadPoolExecutor(6) as threads:
        counts = [1, 2, 3000, 5, 1500, 1] * 20
        for count, result in zip(counts, threads.map(lambda count: model.predict(x[:count]), counts), strict=True):
            assert np.array_equal(result, whole[:count])
    assert np.array_equal(copy.copy(model).predict(x), whole)


@pytest.mark.parametrize("outputs", [1, 5])
def test_a_very_long_product_is_cut_into_parts(outputs, cpu):
    x = np.abs(random(3, 40_000))
    ours, reference = models(cpu, [u.FullyConnected(outputs)], x)
    for rows in (1, 3):
        assert_close(ours.predict(x[:rows]), reference.predict(x[:rows]))
    assert "reduce_lines" in {name for _, name in plan_of(ours).sources}
