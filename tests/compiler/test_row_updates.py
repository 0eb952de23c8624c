"""A large table is updated by the rows that were read, with the results of the dense update."""

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import Array, grad, jit, ops
from veles_lite import units as u
from veles_lite.compiler import executable
from veles_lite.compiler.row_updates import StoreRows
from veles_lite.testing import assert_close

TABLE = np.random.default_rng(0).standard_normal((3500, 19)).astype(np.float32)
# Repeats, one row by both its numbers, and indices that are out of range.
STEPS = np.int32([[[5, 0, 5, -1], [3499, 3500, 5, -3501]], [[7, 5, 7, 7], [1, 2, 9000, 0]], [[8, 8, 8, 8], [8] * 4]])


class Adagrad(u.Optimizer):
    moment_count = 1

    def direction(self, gradient, moments, corrections):
        moments[0] += gradient * gradient
        return gradient / (ops.sqrt(moments[0]) + 1e-10)


def loss_of(table, indices):
    rows = ops.take(table, indices, 0)
    return (ops.where(ops.isnan(rows), 1, rows) ** 2 * TABLE[:4]).sum()


def trained(optimizer, device, loss=loss_of, dtype=np.float32):
    table = Array(TABLE.astype(dtype))
    step = jit(lambda indices: optimizer.minimize(loss(table, indices), table), device=device)
    for indices in STEPS:
        step(indices)
    return step, [table.read(), *optimizer.read_moments()]


def groups_of(function):
    (program,) = function.programs
    return program.executable.groups


def passes_over_the_table(function):
    return sum(any(value.size == TABLE.size for value in group.results) for group in groups_of(function))


def goes_by_rows(function):
    return any(group.anchor and isinstance(group.anchor.op, StoreRows) for group in groups_of(function))


@pytest.mark.parametrize(
    ("make", "passes"),
    [
        (lambda: u.SGD(0.1), 0),
        (lambda: Adagrad(0.1, clip_norm=1), 0),
        (lambda: u.SGD(0.1, 0.9, weight_decay=0.1), 1),
        (lambda: u.AdamW(0.1, clip_norm=1), 1),
    ],
    ids=["sgd", "adagrad", "momentum", "adamw"],
)
def test_a_step_gives_the_dense_result_in_so_many_passes(make, passes, kernel_device):
    step, results = trained(make(), kernel_device)
    for actual, expected in zip(results, trained(make(), "numpy")[1], strict=True):
        assert_close(actual, expected)
    assert goes_by_rows(step)
    assert passes_over_the_table(step) == passes


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_bits_are_those_of_the_dense_update(dtype, monkeypatch):
    step, (by_rows, _) = trained(u.SGD(0.1), "cpu", dtype=dtype)
    monkeypatch.setattr(executable, "update_by_rows", lambda graph: graph)
    np.testing.assert_array_equal(by_rows, trained(u.SGD(0.1), "cpu", dtype=dtype)[1][0])
    assert goes_by_rows(step)


@pytest.mark.parametrize(
    ("other", "clip_norm", "by_rows"),
    [
        (lambda table, indices: loss_of(table, indices[::-1] + 1), 1, True),
        (lambda table, indices: ops.tanh(table @ TABLE[:3].T).mean(), None, True),
        (lambda table, indices: ops.tanh(table @ TABLE[:3].T).mean(), 1, False),
    ],
    ids=["two lookups", "tied", "tied and clipped"],
)
def test_a_table_that_is_read_twice_gets_both_terms(other, clip_norm, by_rows):
    def loss(table, indices):
        return loss_of(table, indices) + other(table, indices)

    step, (table, _) = trained(u.SGD(0.1, clip_norm=clip_norm), "cpu", loss)
    assert_close(table, trained(u.SGD(0.1, clip_norm=clip_norm), "numpy", loss)[1][0])
    assert goes_by_rows(step) == by_rows


def by_hand(table, other, gradient):
    old = table + 0
    table.write(table - 0.1 * gradient)
    return old


def from_one_decayed_value(table, other, gradient):
    decayed = table * 0.5 + other
    table.write(decayed + gradient)
    other.write(decayed - gradient)
    return decayed


def swapped(table, other, gradient):
    first, second = table + gradient, other - gradient
    table.write(second)
    other.write(first)
    return ops.zeros(())


def with_the_gradient_returned(table, other, gradient):
    table.write(table - gradient)
    return gradient


def divided_by_zeros(table, other, gradient):
    table.write(table + gradient / ops.maximum(other, 0))
    return ops.zeros(())


@pytest.mark.parametrize(
    "update", [by_hand, from_one_decayed_value, swapped, with_the_gradient_returned, divided_by_zeros]
)
def test_updates_by_hand_see_the_old_values(update):
    def results(device):
        table, other = Array(TABLE), Array(TABLE[::-1])
        step = jit(lambda indices: update(table, other, grad(loss_of)(table + 0, indices)), device=device)
        return step, [*(step(indices) for indices in STEPS[:2]), table.read(), other.read()]

    (step, actual), (_, expected) = results("cpu"), results("numpy")
    for own, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(own, wanted, rtol=1e-4, atol=1e-5)
    assert goes_by_rows(step) == (update is not with_the_gradient_returned)


@pytest.mark.slow
@pytest.mark.parametrize("label", ["cuda", "opencl-gpu"])
def test_a_gpu_goes_by_rows_too(label):
    step, (table, _) = trained(u.SGD(0.1), open_backend(label))
    assert_close(table, trained(u.SGD(0.1), "numpy")[1][0])
    assert goes_by_rows(step)
