"""A warm call on cpu runs no Python. It must notice all that Python would have noticed, and leak nothing."""

import copy
import gc
import pickle
import sys
import tracemalloc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from veles_lite import Array, jit, ops
from veles_lite.errors import DivergenceError
from veles_lite.transforms import cache

X = np.arange(600, dtype=np.float32).reshape(20, 30)
GAIN = 2


def python_frames_in(work):
    names = []
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name) if event == "call" else None)
    try:
        work()
    finally:
        sys.setprofile(None)
    return names[1:]


def test_a_warm_call_runs_no_python(cpu):
    weights = Array(X)
    pure = jit(lambda x, rate, count, name: (x * rate + count, x.sum()), device=cpu)
    weighted = jit(lambda x: x * weights, device=cpu)
    pure(X, 0.5, np.int32(1), "a"), weighted(X)
    assert python_frames_in(lambda: np.asarray(weighted(pure(X, 2.0, np.int32(3), "a")[0]))) == []
    assert np.array_equal(weighted(pure(X, 2.0, np.int32(3), "a")[0]), (2 * X + 3) * X)
    assert "flatten" in python_frames_in(lambda: pure(X, 2.0, np.int32(3), name="a"))


def test_other_forms_get_their_own_programs(cpu):
    def function(x, n=1):
        return x[:2] * n

    compiled, ints = jit(function, device=cpu), X.astype(np.int32)
    calls = [(X,), (X.reshape(30, 20),), (X[0],), (ints,), (ints, 2), (ints, 3), (ints, 2.0), (ints, np.int32(5))]
    calls += [(X > 3, True), (X > 3, 1), (X.T.copy().T,), (X.astype(">f4"),), (X.astype(np.float16),)]
    for arguments in calls * 3:
        result, expected = np.asarray(compiled(*arguments)), np.asarray(jit(function, device="numpy")(*arguments))
        assert result.dtype == expected.dtype and np.array_equal(result, expected)


def test_each_kind_of_guard_is_honoured(cpu, monkeypatch):
    class Slotted:
        __slots__ = ("value",)

    factor, items, table, slotted, plain = 1, [1], np.ones(1, np.float32), Slotted(), types.SimpleNamespace(value=1)
    slotted.value, weights = 1, Array(np.ones(1, np.float32))

    def function(x, first=1, *, second=1):
        return x * (GAIN * factor * first * second * abs(sum(items)) * slotted.value * plain.value) * table * weights

    def set_factor():
        nonlocal factor
        factor = 2

    def other(x, first=1, *, second=1):
        return x + 0 * (factor + len(items) + slotted.value + plain.value) * table * weights

    changes = [
        set_factor,
        lambda: monkeypatch.setitem(globals(), "GAIN", 4),
        lambda: monkeypatch.setitem(globals(), "abs", lambda number: 2 * number),
        lambda: items.append(1),
        lambda: items.__setitem__(0, 3),
        lambda: table.fill(2),
        lambda: setattr(slotted, "value", 2),
        lambda: setattr(plain, "value", 2),
        lambda: weights.write([2]),
        lambda: setattr(function, "__defaults__", (2,)),
        lambda: setattr(function, "__kwdefaults__", {"second": 2}),
    ]
    for change in changes:
        compiled = jit(function, device=cpu)  # a number that has changed before is no longer guarded
        compiled(X)
        assert python_frames_in(lambda compiled=compiled: compiled(X)) == []
        before = np.asarray(compiled(X))
        change()
        assert np.array_equal(compiled(X), 2 * before)
    compiled = jit(function, device=cpu)
    compiled(X)
    function.__code__ = other.__code__
    assert np.array_equal(compiled(X), X)


def test_a_traced_caller_inlines_a_function_that_has_a_shortcut(cpu):
    inner = jit(lambda x: 2 * x, device=cpu)
    result, seen = inner(X), []
    jit(lambda: seen.append(type(inner(X))) or result + 1, device=cpu)()
    assert seen == [np.ndarray]


def test_a_program_that_only_its_shortcut_used_is_kept(cpu, monkeypatch):
    monkeypatch.setattr(cache, "MOST_PROGRAMS", 3)
    monkeypatch.setattr(cache, "SPARE_BYTES", 0)
    traced = []
    function = jit(lambda x: traced.append(len(x)) or x + 1, device=cpu)
    for length in range(20, 26):
        function(X[0])
        function(X[0, :length])
    assert traced == [30, *range(20, 26)] and len(function.programs) == 3


def test_results_behave_as_arrays_in_all_ways(cpu):
    function = jit(lambda x: x + 1, device=cpu)
    function(X)
    for clone in (copy.copy, copy.deepcopy, lambda result: pickle.loads(pickle.dumps(result))):
        assert clone(function(X)).shape == X.shape and np.array_equal(clone(function(X)), X + 1)
    written, lent, resized = function(X), function(X), function(X)
    earlier = np.asarray(written)
    written.write(X)
    lent.lend()[...] = X
    resized.allocate([2])
    for result in (written, lent):
        assert np.array_equal(result, X) and np.array_equal(function(result), X + 1)
    assert np.array_equal(earlier, X + 1) and np.asarray(function(resized)).tolist() == [1, 1]
    assert np.asarray(function(X), np.float64).dtype == np.float64 and np.array(function(X)).flags.writeable


@pytest.mark.parametrize("rows", [1, 20, 3000])
def test_calls_leak_nothing(rows, cpu):
    total, x = Array.zeros([]), np.ones((rows, 30), np.float32)
    pure = jit(lambda x, rate, name: (x * rate, {"name": name}), device=cpu)
    stateful = jit(lambda x, rate, name: total.write(x.sum() * rate), device=cpu)
    counted = x, x.dtype, np.dtype(np.uint8), GAIN, sys.intern("a name"), type(pure(x, 2.0, "a name")[0]), pure

    def calls():
        for _ in range(200):
            for function in (pure, stateful):
                function(x, 2.0, "a name"), function(x[::-1], 2.0, "a name"), function(x, 2.0, name="a name")
                np.asarray(pure(pure(x, 2.0, "a name")[0], 2.0, "a name")[0])
                with np.errstate(over="raise"), pytest.raises(FloatingPointError):
                    function(x, 1e300, "a name")
        gc.collect()
        return [*map(sys.getrefcount, counted)], tracemalloc.get_traced_memory()[0]

    calls()
    tracemalloc.start()
    try:
        (counts, size), (later_counts, later_size) = calls(), calls()
    finally:
        tracemalloc.stop()
    assert np.abs(np.subtract(later_counts, counts)).max() < 20 and later_size - size < 3000


def test_a_dropped_function_is_freed(cpu):
    function = jit(lambda x: x + 1, device=cpu)
    result, reference = [function(X), function(X)][1], weakref.ref(function)
    del function
    gc.collect()
    assert reference() is None and np.array_equal(result, X + 1)


@pytest.mark.parametrize("rows", [20, 3000])
def test_threads_get_their_own_results(rows, cpu):
    count, x = Array.zeros([]), np.ones((rows, 30), np.float32)
    pure = jit(lambda x, rate: (x * rate) @ X.T[:, :4], device=cpu)
    counting = jit(lambda x: count.write(count + x[0, 0]), device=cpu)

    def work(rate):
        for turn in range(200):
            counting(x)
            assert (np.asarray(pure(x[::-1] if turn % 2 else x, rate)) == rate * X[:4].sum(axis=1)).all()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, [1.0, 2.0, 3.0, 4.0]))
    finally:
        sys.setswitchinterval(interval)
    assert float(count) == 800


@pytest.mark.parametrize("size", [3, 2**16])
def test_a_search_for_nans_sees_results_of_any_size(size, cpu):
    function = jit(ops.log, device=cpu, debug_nans=True)
    for _ in range(2):
        function(np.ones(size, np.float32))
    with pytest.raises(DivergenceError, match="log"):
        function(np.full(size, -1, np.float32))
