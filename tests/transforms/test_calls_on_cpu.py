"""On cpu a call skips copies and checks. It must give what the plain way gives, whatever happens between calls."""

import weakref

import numpy as np
import pytest

from veles_lite import Array, BadFormatError, jit, ops
from veles_lite import units as u
from veles_lite.devices.cpu.routine import Routine
from veles_lite.testing import assert_close
from veles_lite.transforms.calls import LARGE_RESULT_BYTES

SMALL, LARGE = 3, LARGE_RESULT_BYTES // 16


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("rows", [SMALL, LARGE])
def test_results_outlive_later_calls_and_changed_arguments(rows, cpu):
    function, x = jit(lambda x: (2 * x, x, x.sum()), device=cpu), floats(rows, 8)
    first, kept = x.copy(), []
    for step in range(6):
        twice, same, _ = function(x)
        # Only a view of the one is left, and every other of the others is dropped.
        kept.append((np.asarray(twice)[1:].T, same if step % 2 else None))
        del twice, same
        x += 1
    for view, same in kept:
        assert np.array_equal(view.T, 2 * first[1:]) and (same is None or np.array_equal(same, first))
        first += 1


def test_a_large_result_is_not_copied_and_its_memory_serves_again(cpu):
    function, x = jit(lambda x: 2 * x + 1, device=cpu), floats(LARGE, 8)
    result = function(x)
    assert np.shares_memory(np.asarray(result), np.asarray(result)) and not np.asarray(result).flags.writeable
    assert not np.shares_memory(np.array(result), np.asarray(result))
    address = np.asarray(result).ctypes.data
    del result
    assert np.asarray(function(x)).ctypes.data == address


@pytest.mark.parametrize("rows", [SMALL, LARGE, 16 * LARGE])
@pytest.mark.parametrize("gives", [lambda y: y, lambda y: y[0]])
def test_state_may_be_read_written_and_passed_between_calls(rows, gives, cpu):
    total, x = Array.zeros([rows, 8]), np.ones((rows, 8), np.float32)

    @jit(device=cpu)
    def add(x):
        total.write(total + x)
        return gives(2 * x)

    results = [add(x), add(total)]
    assert (total.read() == 2).all()
    total.write(x + 4)
    results += [add(x), add(total)]
    x[:] = 0
    assert (total.read() == 12).all()
    assert [np.unique(result).tolist() for result in results] == [[2], [2], [2], [12]]


def test_a_large_argument_is_not_held_after_the_call(cpu):
    function, x = jit(lambda x: x.sum(), device=cpu), floats(LARGE, 8)
    function(x)
    assert x.flags.writeable
    argument = weakref.ref(x)
    del x
    assert argument() is None


@pytest.mark.parametrize("rows", [SMALL, LARGE])
def test_arguments_may_lie_in_any_way(rows, cpu):
    function, x = jit(lambda x: x + 1, device=cpu), floats(rows, 8)
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    unaligned[:] = x
    on_the_device = Array.zeros(x.shape)
    jit(lambda: on_the_device.write(ops.asarray(x)), device=cpu)()
    others = np.asfortranarray(x), x[::-1].copy()[::-1], x.astype(">f4"), unaligned, Array(x), on_the_device
    for given in (x, *others, jit(lambda x: x, device=cpu)(x)):
        assert np.array_equal(function(given), x + 1)


def test_each_call_checks_its_integers(cpu):
    function, embedding = jit(lambda x: x + 1, device=cpu), u.Embedding(5, 4)
    look_up = jit(lambda ids: embedding(ids), device=cpu)
    for _ in range(3):
        assert np.asarray(function(np.array([7]))).tolist() == [8]
        look_up(np.int32([[4]]))
    assert np.asarray(function(np.array([2**40]))).tolist() == [2**40 + 1]
    with pytest.raises(BadFormatError, match="5"):
        look_up(np.int32([[5]]))


@pytest.mark.parametrize("rows", [SMALL, LARGE])
def test_the_host_sees_each_calls_values_after_the_launches(rows, cpu, capsys):
    def look_up(table, places):
        found = table[places]
        ops.print("table", table)
        ops.print("most", found.max())
        return found

    function, table = jit(look_up, device=cpu), np.arange(4, dtype=np.uint8)
    for turn in range(3):
        places = np.full((rows, 8), turn, np.int32)
        assert np.array_equal(function(table + turn, places), places + turn)
        assert capsys.readouterr().out == f"table: {table + turn}\nmost: {2 * turn}\n"
    with pytest.raises(BadFormatError, match="out of range"):
        function(table, places + 2)


@pytest.mark.parametrize("rows", [1, 300])
def test_weights_are_packed_again_only_when_they_have_changed(rows, cpu):
    conv, optimizer, x = u.Conv(8, 3), u.SGD(0.1), floats(rows, 8, 8, 3)
    function, reference = (jit(lambda x: conv(x), device=device) for device in (cpu, "numpy"))
    learn = jit(lambda x: optimizer.minimize((conv(x) ** 2).mean(), conv), device=cpu)
    changes = [lambda: None, lambda: conv.weights.write(-conv.weights.read()), lambda: learn(x[:1]), lambda: None]
    for change in changes:
        change()
        for batch in (x, np.concatenate([x, x]), x):
            assert_close(np.asarray(function(batch)), np.asarray(reference(batch)))
    for compiled in function.programs:
        (program,) = compiled.executable.programs([0])
        assert program._packings and "pack" not in [launch.name for launch in program.launches]


def test_weights_that_are_arguments_are_packed_at_each_call(cpu):
    function, reference = (jit(lambda x, w: ops.conv(x, w), device=device) for device in (cpu, "numpy"))
    for seed in range(3):
        x, weights = floats(1, 8, 8, 3), floats(3, 3, 3, 8, seed=seed)
        assert_close(np.asarray(function(x, weights)), np.asarray(reference(x, weights)))


def test_a_call_after_an_interrupted_one_is_right(cpu, monkeypatch):
    function, x = jit(lambda x: 2 * x, device=cpu), floats(LARGE, 8)
    first, finish = function(x), Routine.finish

    def interrupt(routine):
        if routine._is_running:
            raise KeyboardInterrupt
        finish(routine)

    (program,) = function.programs
    for launch in program.recorded._direct.plan.routine._launches:
        launch.time.value = 0  # a run that is known to be short can't be interrupted
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Routine, "finish", interrupt)
        function(x + 1)
    assert np.array_equal(function(x + 2), 2 * (x + 2)) and np.array_equal(first, 2 * x)


class Block(u.Layer):
    def __init__(self, name):
        super().__init__(name=name)
        self.dense, self.gain = u.FullyConnected(8), 2.0

    def forward(self, x):
        return ops.tanh(self.gain * self.dense(x)) + self.training


def network(name):
    return u.Sequential(Block(None), u.FullyConnected(8), u.Tanh(), name=name)


@pytest.mark.parametrize("make", [Block, network])
@pytest.mark.parametrize("rows", [SMALL, LARGE])
def test_a_layers_backward_pass_ignores_what_the_caller_overwrites(make, rows, cpu):
    ours, reference = make("net"), make("net")
    for seed in range(4):
        x, dy = floats(rows, 8, seed=seed), floats(rows, 8, seed=9) / rows
        y, expected = ours(x, cpu), reference(x, "numpy")
        assert_close(y, expected)
        x[:] = y[:] = 0
        assert_close(ours.backward(dy), reference.backward(dy))
        for own, other in zip(ours.parameters(), reference.parameters(), strict=True):
            assert_close(own.gradient.read(), other.gradient.read())


@pytest.mark.parametrize("make", [Block, network])
def test_repeated_calls_of_a_layer_follow_each_change(make, cpu):
    def block(layer):
        return layer if isinstance(layer, Block) else layer[0]

    def join_a_workflow(layer):
        u.Training(u.Dataset((x, x)), layer, u.MeanSquaredError()).initialize("numpy")

    changes = [
        lambda layer: None,
        lambda layer: setattr(block(layer), "gain", 0.5),
        lambda layer: block(layer).dense.weights.write(floats(8, 8)),
        lambda layer: setattr(block(layer).dense, "bias", floats(8)),
        lambda layer: layer(x[:1], training=False),
        join_a_workflow,
    ]
    ours, reference, x = make("net"), make("net"), floats(SMALL, 8)
    for change in changes:
        change(ours), change(reference)
        for seed in range(4):
            x = floats(SMALL, 8, seed=seed)
            expected = reference(x, "numpy", training=change is not join_a_workflow)
            assert_close(ours(x, cpu), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_a_layers_own_arrays_hold_its_last_call(dtype, cpu):
    layer = u.Relu()
    for step in range(5):
        x = np.array([[step, -step]], dtype)
        assert layer(x, cpu).tolist() == layer.output.read().tolist() == [[step, 0]]
        assert np.array_equal(layer.input.read(), x)


def test_results_that_are_constant_empty_or_repeated_are_filled(cpu):
    state, x = Array(floats(4)), floats(SMALL, 8)

    def function(x):
        twice = 2 * x
        return twice, twice, twice.T, ops.arange(3) + 1, np.ones(2, np.float32), x[:0], state, ops.pad(x, 1)

    compiled, expected = jit(function, device=cpu), jit(function, device="numpy")(x)
    for _ in range(3):
        assert all(map(np.array_equal, compiled(x), expected))
