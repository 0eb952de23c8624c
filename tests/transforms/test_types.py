"""Types are honoured on every backend, and Python's numbers lose no digits on the way."""

import itertools
import operator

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
    assert {y.dtype for y in alone(np.arange(5, dtype=np.int32), 0.1)} == {np.dtype(np.float32)}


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


def test_a_float64_scalar_is_not_narrowed(device):
    scaled, pixels = jit(lambda x, gain: x * gain, device=device), np.uint16([60001, 7])
    for _ in range(3):  # warm calls take another way
        assert {scaled(pixels, 1.1).dtype for _ in range(3)} == {np.dtype(np.float32)}
        for _ in range(3):
            assert_doubles(scaled(pixels, np.float64(1.1)), pixels * 1.1)
    assert scaled(X32, np.float64(1.1)).dtype == np.float32


def test_long_integers_become_float64(device):
    times = 2**40 + np.arange(5)
    seconds, mean, is_late, scaled = jit(lambda t, limit, x: (t / 1000, t.mean(), t > limit, t * x), device=device)(
        times, 2.0**40 + 2.5, X32
    )
    assert_doubles(seconds, times / 1000)
    assert_doubles(mean, times.mean())
    assert is_late.read().tolist() == [False, False, False, True, True]
    assert scaled.dtype == np.float32


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.uint64])
def test_integers_are_compared_exactly_with_python_numbers(dtype):
    x = np.array([0, 2, 3, 2**24, 2**24 + 1, -1]).astype(dtype)
    numbers = -1, -0.5, 2.99999999, 3.0, 300, 2.0**24 + 1, 2**40, 1e30, -np.inf, np.nan
    comparisons = operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne
    pairs = [*itertools.product(comparisons, numbers)]
    results = jit(lambda x: [(compare(x, n), compare(n, x)) for compare, n in pairs], device="numpy")(x)
    for (compare, number), (ours, mirrored) in zip(pairs, results, strict=True):
        assert ours.read().tolist() == [compare(entry, number) for entry in x.tolist()]
        assert mirrored.read().tolist() == [compare(number, entry) for entry in x.tolist()]
    assert np.array_equal(ops.less(2.5, ops.asarray(x, dtype)), x > 2.5)
    assert np.array_equal(ops.clip(ops.asarray(x, dtype), -(2**40), 2**70), x)


@pytest.mark.parametrize(
    "formula",
    [
        lambda m: m.arange(3000) ** 3,
        lambda m: 2 ** m.arange(40) + (1 << m.arange(40)) + m.arange(40) ** (m.arange(40) // 4),
        lambda m: m.arange(5000) @ m.arange(5000),
        lambda m: m.arange(6) * 10**10 + 1,
        lambda m: abs(m.arange(0, 200_000, 1000) - 100_000) ** 2,
        lambda m: -m.arange(9)[:, None] * 10**5 * (m.arange(10**5)[::9999] // 2),
    ],
)
def test_counting_does_not_wrap(device, formula):
    assert np.array_equal(jit(lambda: formula(ops), device=device)(), formula(np))


def test_counting_keeps_a_type_that_suffices_or_was_asked_for():
    assert (ops.arange(1000) ** 3).dtype == (ops.arange(3000, dtype=np.int32)[1:] ** 3).dtype == np.int32


def test_a_write_does_not_wrap():
    total = Array.zeros([2], np.uint8)
    with pytest.raises(BadFormatError, match="int64 values may not fit an array of uint8"):
        jit(lambda x: total.write(total + x), device="numpy")(np.array([300, 2]))
    jit(lambda x: total.write(ops.clip(total + x, 0, 255)), device="numpy")(np.array([300, 2]))
    assert total.read().tolist() == [255, 2]


def test_masked_entries_are_refused():
    total, masked = jit(ops.sum, device="cpu"), np.ma.array([1.0, 2, 1e9], mask=[0, 0, 1])
    assert [float(total(make([1.0, 2, 3]))) for make in (np.array, np.ma.array) for _ in range(3)] == [6] * 6
    for use in (total, Array, lambda x: u.Dataset((x, x))):
        with pytest.raises(BadFormatError, match="masked entries"):
            use(masked)


def test_draws_in_float64_have_all_their_digits(device):
    def draw(x):
        return x + ops.uniform(4096)

    singles, doubles = (jit(draw, device=device)(np.zeros(1, dtype)).read() for dtype in (np.float32, np.float64))
    assert np.array_equal(doubles, jit(draw, device="numpy")(np.zeros(1)))
    whole, rest = np.divmod(doubles * 2**24, 1)
    assert np.array_equal(whole / 2**24, singles)
    assert abs(rest.mean() - 0.5) < 0.02 and abs(np.corrcoef(whole, rest)[0, 1]) < 0.06
    assert 0.45 < np.mean(doubles * 2**53 % 2) < 0.55


def test_results_may_be_empty(device):
    nothing, rest = jit(lambda x: (x[:0] * 2, x + 1), device=device)(X64)
    assert (np.asarray(nothing).shape, nothing.dtype, rest.shape) == ((0,), np.float64, (5,))
    both = jit(lambda x, y: (x @ np.ones((3, 2)), ops.concatenate([x[:, 0], y])), device=device)
    nothing, joined = both(np.zeros((0, 3), np.float32), X32)
    assert nothing.read().shape == (0, 2) and np.array_equal(joined, X32)
    assert jit(ops.sort, device=device)(nothing).shape == grad(ops.sum)(nothing).shape == (0, 2)
