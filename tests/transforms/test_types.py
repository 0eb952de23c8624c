"""Types are honoured on every backend, and Python's numbers lose no digits on the way."""

import numpy as np
import pytest

from veles_lite import Array, BadFormatError, OpsUnit, grad, jit, ops, value_and_grad, vmap
from veles_lite import units as u

X64, X32 = np.linspace(1, 2, 5), np.linspace(1, 2, 5, dtype=np.float32)
TABLE = np.arange(5) / 7


def assert_doubles(actual, expected):
    assert actual.dtype == np.float64
    np.testing.assert_allclose(actual.read(), expected, rtol=1e-13)


def test_weak_floats_keep_their_digits_beside_float64(device):
    def formula(m, x, rate):
        return x * (1 - rate) + m.exp(m.asarray(TABLE)) + m.arange(5) / 3 + m.sqrt(2.0) + m.where(x > 1.5, 0.1, 0.3)

    assert_doubles(jit(lambda *given: formula(ops, *given), device=device)(X64, 0.1), formula(np, X64, 0.1))


def test_a_float64_that_turns_up_late_widens_the_earlier_numbers(device):
    state = Array(X64)
    assert_doubles(jit(lambda rate: (rate / 3) * state, device=device)(0.1), 0.1 / 3 * X64)
    assert_doubles(jit(lambda x, rate: (rate / 3) * x.astype(np.float64), device=device)(X32, 0.1), 0.1 / 3 * X64)


def test_weak_floats_leave_float32_as_it_is():
    function = jit(lambda x, y, rate: (x * rate + TABLE, y * rate, ops.asarray(rate, np.float64) * x), device="numpy")
    assert [y.dtype for y in function(X32, X64, np.float64(0.1))] == [np.float32, np.float64, np.float64]
    alone = jit(lambda i, rate: (i / 3, i * rate, i + X32, ops.zeros(2), ops.mean(i)), device="numpy")
    assert {y.dtype for y in alone(np.arange(5), 0.1)} == {np.dtype(np.float32)}


def test_loops_branches_gradients_and_batching_keep_float64(device):
    def simulate(u, rate):
        def step(carry, _):
            u, total = carry
            return (u * (1 + rate), total + ops.cond(u[0] > 0, lambda: u.sum(), lambda: 0.1)), None

        return ops.scan(step, (u, 0.0), length=3)[0][1]

    value, slope = jit(value_and_grad(simulate, argnums=1), device=device)(X64, 0.1)
    assert_doubles(value, X64.sum() * (1 + 1.1 + 1.1**2))
    assert_doubles(slope, X64.sum() * (1 + 2 * 1.1))
    assert_doubles(jit(vmap(grad(lambda x: x**3 / 7)), device=device)(X64), 3 * X64**2 / 7)


def test_a_gradient_has_the_type_of_its_variable():
    slopes = jit(grad(lambda x, y: ops.sum(x * y), argnums=(0, 1)), device="numpy")(X32, X64)
    assert [slope.dtype for slope in slopes] == [np.float32, np.float64]


def test_an_array_of_float64_keeps_small_steps(device):
    class Tick(OpsUnit):
        def forward(self, time):
            return {"time": time + 0.001}

    unit = Tick()
    unit.time = Array(np.array([1e5]))
    unit.initialize(device)
    unit.run()
    assert unit.time.read().tolist() == [1e5 + 0.001]


def test_sums_and_counts_do_not_wrap(device):
    large, count = np.full(5, 2**31 - 1, np.int32), np.array([2**24, 0], np.int32)
    function = jit(lambda x, count: (x.sum(), ops.scatter_add(count, ops.zeros(3, np.int32), 1)), device=device)
    total, counts = function(large, count)
    assert (int(total), counts.tolist()) == (5 * (2**31 - 1), [2**24 + 3, 0])


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32, np.int64, np.uint64])
def test_indices_may_have_any_integer_type(dtype):
    assert jit(lambda x, i: x[i], device="numpy")(X32, np.array([4, 0], dtype)).tolist() == [2, 1]


def test_a_wide_index_does_not_wrap_into_range():
    assert np.isnan(jit(lambda x, i: x[i], device="numpy")(X32, np.array([2**32 + 1])).read()).all()


def test_uint64_with_a_signed_integer_is_refused():
    unsigned = np.array([2**63 + 1], np.uint64)
    assert jit(lambda x: x + np.array([1]) + 1, device="numpy")(unsigned).tolist() == [2**63 + 3]
    with pytest.raises(BadFormatError, match="uint64 and int8"):
        jit(ops.add, device="numpy")(unsigned, np.int8([1]))


def test_an_optimizer_steps_in_float64():
    position, optimizer = Array(X64), u.SGD(0.1, momentum=0)
    jit(lambda: optimizer.minimize(ops.sum(ops.square(position)), [position]), device="numpy")()
    assert_doubles(position, 0.8 * X64)


def test_a_carried_memory_stays_float64():
    layer, x = u.GRU(3), np.random.default_rng(0).random((2, 4, 2))
    whole = jit(lambda x: layer(x), device="numpy")(x).read()
    going_on = jit(lambda x: layer(x, carry=True), device="numpy")
    layer.memory.write(np.zeros(layer.memory.shape))
    going_on(x[:, :2])
    assert_doubles(going_on(x[:, 2:]), whole[:, 2:])


def test_a_pad_keeps_all_digits_of_an_integer(device):
    padded = jit(lambda x: ops.pad(x, 1, constant_values=2**60 + 1), device=device)(np.array([7]))
    assert padded.tolist() == [2**60 + 1, 7, 2**60 + 1]
