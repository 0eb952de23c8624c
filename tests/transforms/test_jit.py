"""`jit`: arguments, results, state and random draws."""

import re
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import veles_lite
from tests.backends import EVERY_BACKEND, open_backend
from veles_lite import Array, BadFormatError, jit, ops
from veles_lite import units as u
from veles_lite.testing import assert_close
from veles_lite.transforms import cache

X = np.random.default_rng(0).standard_normal((4, 3), np.float32)
Pair = namedtuple("Pair", "first second")


@pytest.fixture(params=EVERY_BACKEND)
def device(request):
    return open_backend(request.param)


def test_trees_go_in_and_come_out(device):
    @jit(device=device)
    def mix(pair, *, extra):
        return {"sum": pair.first + pair.second[0], "rest": Pair([extra["x"] * 2], (None, "text", 3))}

    result = mix(Pair(X, [Array(X)]), extra={"x": X[0]})
    assert_close(np.asarray(result["sum"]), 2 * X)
    assert_close(np.asarray(result["rest"].first[0]), 2 * X[0])
    assert result["rest"].second == (None, "text", 3)


def test_floats_are_data_and_other_scalars_choose_a_program(device):
    scaled = jit(lambda x, factor, flip: (-x if flip else x) * factor, device=device)
    for factor in (0.5, 2.0, -1.25):
        assert_close(np.asarray(scaled(X, factor, False)), X * factor)
    assert len(scaled.programs) == 1
    assert_close(np.asarray(scaled(X, 2.0, True)), -2 * X)
    assert_close(np.asarray(scaled(X[:2], 3, False)), 3 * X[:2])
    assert len(scaled.programs) == 3


@pytest.mark.parametrize("as_a_layer", [False, True])
def test_many_small_shapes_are_each_traced_once(as_a_layer):
    traces = []

    class Doubling(u.Layer):
        def forward(self, x):
            traces.append(len(x))
            return 2 * x

    doubled = partial(Doubling(), device="numpy") if as_a_layer else jit(Doubling(), device="numpy")
    batches = [np.ones((rows, 2), np.float32) for rows in range(1, 60)]
    for x in batches:
        doubled(x)
    count = len(traces)
    for x in batches:
        assert np.array_equal(doubled(x), 2 * x)
    assert len(traces) == count


def test_the_memory_of_older_programs_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "SPARE_BYTES", 2**23)
    doubled = jit(lambda x: 2 * x, device="numpy")
    for extra in range(30):
        doubled(np.ones(2**18 + extra, np.float32))
    assert cache.MOST_PROGRAMS < len(doubled.programs) <= cache.MOST_PROGRAMS + 2


def test_keywords_may_come_in_any_order():
    difference = jit(lambda a, b: a - b, device="numpy")
    assert [float(difference(a=3.0, b=1.0)), float(difference(b=3.0, a=1.0))] == [2, -2]


def test_later_calls_leave_results_as_they_are(device):
    doubled = jit(lambda x: (2 * x, x), device=device)
    results = [doubled(X + step) for step in range(3)]
    for step, (twice, same) in enumerate(results):
        assert_close(np.asarray(twice), 2 * (X + step))
        assert_close(np.asarray(same), X + step)


def test_an_argument_may_change_once_the_call_has_returned(device):
    x = X.copy()
    result = jit(lambda x: x, device=device)(x)
    x[:] = 0
    assert_close(np.asarray(result), X)


@pytest.mark.parametrize("label", ["cpu", "opencl", "cuda"])
def test_results_that_are_passed_on_stay_on_the_device(label, monkeypatch):
    device = open_backend(label)
    swap = jit(lambda a, b: (b + 1, a), device=device)
    first = pair = swap(X, -X)
    with monkeypatch.context() as patch:
        patch.setattr(device, "download", lambda *_: pytest.fail("a result has come to the host"))
        for _ in range(3):
            pair = swap(*pair)
    assert_close(np.array(pair), np.array([X + 2, 2 - X]))
    assert_close(np.array(first), np.array([1 - X, X]))


def test_a_result_reads_as_a_number_does():
    total, place = jit(lambda x: (x.sum(), ops.argmax(x)), device="numpy")(np.float32([1, 4, 2]))
    assert (float(total), f"{total:.1f}", "abc"[place], bool(total == 7), bool(total > 9)) == (
        7,
        "7.0",
        "b",
        True,
        False,
    )


def test_dlpack_goes_both_ways():
    import torch

    result = jit(lambda x: x + 1, device="numpy")(torch.tensor(X, requires_grad=True))
    assert_close(torch.from_dlpack(result).numpy(), X + 1)


def test_arrays_that_it_reaches_are_state(device):
    total = Array(np.zeros(3, np.float32))

    @jit(device=device)
    def add(x):
        before = total * 1
        total.write(total + x)
        return before, total

    add(X[0])
    before, after = add(X[1])
    total.write(np.ones(3))
    add(X[2])
    assert_close(np.array([before, after, total.read()]), np.array([X[0], X[0] + X[1], 1 + X[2]]))
    assert len(add.programs) == 1


def test_a_layer_keeps_its_weights_and_statistics_as_when_it_is_called(device):
    compiled, called = (u.Sequential(u.FullyConnected(2), u.BatchNorm(), name="net") for _ in range(2))
    function = jit(lambda x, training: compiled(x, training=training), device=device)
    for step, training in enumerate([True, True, False]):
        assert_close(np.asarray(function(X + step, training)), called(X + step, "numpy", training=training))
    for ours, theirs in zip(compiled.state().values(), called.state().values(), strict=True):
        assert_close(ours.read(), theirs.read())


def test_a_result_may_become_state_while_its_function_runs_on(device):
    doubled = jit(lambda x: 2 * x, device=device)
    total = doubled(X)
    add = jit(lambda: total.write(total + 1), device=device)
    add()
    other = doubled(-X)
    add()
    assert_close(np.array([total, other]), np.array([2 * X + 2, -2 * X]))


def test_sequences_keep_their_own_lengths(device):
    function = jit(lambda x: (ops.mean(x, axis=1), x + 1), device=device)
    for parts in ([X, X[:2]], [X[:1], X]):
        means, shifted = function(u.Sequences(parts))
        assert_close(np.asarray(means), np.array([part.mean(axis=0) for part in parts]))
        for ours, part in zip(shifted, parts, strict=True):
            assert_close(ours, part + 1)


def test_a_layer_may_be_the_function_or_an_argument():
    first, second = u.FullyConnected(2), u.Sequential(u.FullyConnected(5), u.Tanh())
    apply = jit(lambda layer, x: layer(x), device="numpy")
    for layer in (first, second):
        assert_close(np.asarray(jit(layer, device="numpy")(X)), layer(X, "numpy"))
        assert_close(np.asarray(apply(layer, X)), layer(X, "numpy"))


def test_a_trace_that_fails_leaves_the_state_as_it_was():
    count, fails = Array(np.zeros(1, np.float32)), True

    @jit(device="numpy")
    def add():
        count.write(count + 1)
        if fails:
            raise KeyError

    with pytest.raises(KeyError):
        add()
    fails = False
    add()
    assert count.read().tolist() == [1]


def test_two_unnamed_layers_start_with_different_weights():
    first, second = u.FullyConnected(2), u.FullyConnected(2)
    assert np.abs(jit(lambda x: first(x) - second(x), device="numpy")(X)).min() > 0


def test_draws_differ_between_calls_and_agree_between_backends(device):
    def draws(on, seed=0):
        dropout = u.Dropout(0.5)
        noise = jit(lambda x: (ops.uniform(x.shape), ops.uniform(x.shape), dropout(x)), device=on, seed=seed)
        return np.array([noise(np.ones((2, 32), np.float32)) for _ in range(2)])

    found = draws(device)
    assert len({values.tobytes() for call in found for values in call}) == 6
    assert np.array_equal(found, draws("numpy"))
    assert not np.array_equal(found[:, 0], draws("numpy", seed=1)[:, 0])


def test_a_jit_function_is_inlined_in_another_and_may_be_a_method():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @jit(device="numpy")
        def scaled(self, x):
            return x * self.factor

    two, three = Scaler(2), Scaler(3)
    both = jit(lambda x: two.scaled(three.scaled(x)), device="numpy")
    assert_close(np.array([two.scaled(X), three.scaled(X), both(X)]), np.array([2 * X, 3 * X, 6 * X]))
    three.factor = 5
    assert_close(np.asarray(both(X)), 10 * X)


def test_threads_get_their_own_results(device):
    doubled = jit(lambda x: 2 * x, device=device)
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(lambda number: float(doubled(float(number))), range(300))]
    assert found == [*range(0, 600, 2)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jit("cpu"), "jit takes a function"),
        (lambda: jit(lambda x: x, device="numpy")({1, 2}), "neither an array nor hashable"),
        (lambda: jit(lambda x: x, device="numpy")(np.array(["a"])), "must hold numbers"),
    ],
)
def test_what_it_cannot_take_is_refused(call, message):
    with pytest.raises(BadFormatError, match=message):
        call()


def test_only_the_transforms_build_executables():
    files = {
        file
        for folder in ("veles_lite", "units")
        for file in (Path(veles_lite.__file__).parents[1] / folder).rglob("*.py")
    }
    builders = {file.name for file in files if re.search(r"\bExecutable\(", file.read_text("utf-8"))}
    assert builders == {"cache.py", "free_planning.py", "executable.py"}


def test_a_result_may_be_read_while_another_thread_calls_again(opencl):
    function = jit(lambda x: 2 * x, device=opencl)
    result = function(np.float32([1, 2]))
    caller = threading.Thread(target=function, args=[np.float32([3, 4])])
    with opencl.lock:  # the call has to wait here for its buffer
        caller.start()
        caller.join(0.1)
        assert result.read().tolist() == [2, 4]
    caller.join()
