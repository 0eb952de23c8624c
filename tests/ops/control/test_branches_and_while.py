"""`ops.cond` and `ops.while_loop`."""

import os
import signal
import threading
from dataclasses import replace

import numpy as np
import pytest

from tests.backends import EVERY_BACKEND, open_backend
from tests.ops.control.unrolled import assert_same_trees, floats
from veles_lite import Array, BadFormatError, grad, jit, ops
from veles_lite import units as u
from veles_lite.limits import LimitError


def collatz(n):
    def step(carry):
        n, count = carry
        return ops.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, n), count + 1

    return ops.while_loop(lambda carry: carry[0] != 1, step, (n, 0))[1]


@pytest.mark.parametrize("label", EVERY_BACKEND)
def test_the_values_decide_the_turns_and_the_branches(label):
    function = jit(lambda xs: ops.scan(lambda _, n: (None, collatz(n)), None, xs)[1], device=open_backend(label))
    assert function(np.int32([27, 1, 6, 2])).read().tolist() == [111, 0, 8, 1]
    assert function(np.int32([1, 3, 1, 7])).read().tolist() == [0, 7, 0, 16]


def test_conjugate_gradients_solve_a_system(device):
    def solve(matrix, b):
        def step(c):
            pushed, size = matrix @ c["direction"], c["residual"] @ c["residual"]
            rate = size / (c["direction"] @ pushed)
            residual = c["residual"] - rate * pushed
            direction = residual + residual @ residual / size * c["direction"]
            return {"direction": direction, "residual": residual, "x": c["x"] + rate * c["direction"]}

        first = {"x": ops.zeros_like(b), "residual": b, "direction": b}
        return ops.while_loop(lambda c: ops.max(abs(c["residual"])) > 1e-6, step, first)["x"]

    matrix, b = floats(30, 30) @ floats(30, 30).T + 5 * np.eye(30, dtype=np.float32), floats(30)
    assert_same_trees(jit(solve, device=device)(matrix, b), np.linalg.solve(matrix, b))


def test_the_branch_that_is_not_taken_spoils_no_derivative(device):
    def root(x):
        return ops.cond(x > 0, lambda: ops.sqrt(x), lambda: x**3)

    function = jit(lambda x: (root(x), grad(root)(x), grad(grad(root))(x)), device=device)
    assert [*map(float, function(4.0))] == [2, 0.25, -1 / 32]
    assert [*map(float, function(-2.0))] == [-8, 12, -12]


def test_a_gradient_through_branches_in_a_scan(device):
    def make(choose):
        def loss(w, x):
            step = lambda h, x: (choose(x[0] > 0, lambda: ops.tanh(h @ w + x), lambda: h * x), None)  # noqa: E731
            return ops.sum(ops.scan(step, x[0], x)[0])

        return jit(grad(loss, (0, 1)), device=device)(floats(4, 4), floats(9, 4))

    assert_same_trees(make(ops.cond), make(lambda test, one, other: ops.where(test, one(), other())))


def test_only_the_layer_of_the_branch_that_is_taken_learns(device):
    layers, optimizer = [u.FullyConnected(2), u.FullyConnected(2)], u.SGD(0.1)
    learn = jit(lambda x: optimizer.minimize(ops.cond(x[0, 0] > 0, *layers, x).sum(), layers), device=device)
    learn(np.float32([[1, 2]]))
    before = [layer.bias.read() for layer in layers]
    learn(np.float32([[1, 2]]))
    changes = [(layer.bias.read() - old).tolist() for layer, old in zip(layers, before, strict=True)]
    assert changes == [pytest.approx([-0.1, -0.1]), [0, 0]]


def test_a_branch_writes_an_array_only_if_it_is_taken(device):
    count = Array(np.int32([0]))
    function = jit(lambda x: ops.cond(x > 0, lambda: count.write(count + 1), lambda: None), device=device)
    assert [function(x) for x in (1.0, -1.0, 2.0)] == [None] * 3
    assert count.read().tolist() == [2]


def test_a_number_takes_the_type_of_the_other_branch():
    assert float(jit(lambda x: ops.cond(x > 0, lambda: 0, lambda: x), device="numpy")(-0.5)) == -0.5


def test_each_turn_of_a_while_loop_draws_anew(device):
    function = jit(lambda: ops.while_loop(lambda x: x < 0.99, lambda _: ops.uniform(()), 0.0), device=device)
    assert len({float(function()) for _ in range(3)} - {0}) == 3


def test_a_limit_on_the_turns_raises(device):
    def doubled(x):
        node = ops.while_loop(lambda x: x < 100, lambda x: 2 * x, x).node
        return replace(node.op, most=5)(node.inputs)[0]

    function = jit(doubled, device=device)
    with pytest.raises(LimitError, match="past 5 turns"):
        function(3.0)
    assert float(function(4.0)) == 128


@pytest.mark.parametrize("size", [1, 300_000])
def test_an_endless_loop_can_be_interrupted(cpu, size):
    function = jit(lambda x, end: ops.while_loop(lambda x: x[0] < end, lambda x: ops.sin(x) + 1, x), device=cpu)
    x = np.zeros(size, np.float32)
    function(x, 0.5)
    timer = threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT])
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        function(x, 5.0)
    assert np.array_equal(function(x, 0.5), x + 1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.cond(x > 0, lambda: x, lambda: x), "one truth value, not 3 of them"),
        (lambda x: ops.cond(x[0] > 0, x, -x), "takes two functions"),
        (lambda x: ops.cond(True, lambda: x, lambda: x[:2]), "the same shapes and types"),
        (lambda x: ops.cond(True, lambda: x, lambda: (x, x)), "the same shapes and types"),
        (lambda x: ops.cond(True, lambda: x, lambda: x > 0), "the same shapes and types"),
        (lambda x: ops.while_loop(lambda x: x > 0, lambda x: x, x), "one truth value"),
        (lambda x: ops.while_loop(lambda x: x[0] > 0, lambda x: x[1:], x), "keep its shape"),
        (grad(lambda x: ops.while_loop(lambda x: x[0] < 9, ops.exp, x).sum()), "Use ops.scan"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(BadFormatError, match=message):
        jit(function, device="numpy")(floats(3))


def test_a_while_loop_that_no_gradient_needs_is_no_obstacle():
    def scaled(x):
        return x * ops.while_loop(lambda s: s < 5, lambda s: 2 * s, ops.stop_gradient(x))

    assert float(jit(grad(scaled), device="numpy")(1.5)) == 6
