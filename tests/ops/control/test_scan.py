"""`ops.scan`, and its gradients."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.backends import EVERY_BACKEND, open_backend
from tests.ops.control.unrolled import assert_as_unrolled, assert_same_trees, floats, unrolled_scan
from veles_lite import Array, BadFormatError, GraphError, grad, jit, ops, value_and_grad
from veles_lite import units as u
from veles_lite.kernels.control import Loop, all_steps
from veles_lite.ops.control import loops

WEIGHTS = {"w": floats(5, 8), "u": floats(8, 8), "v": floats(8, 8, seed=1), "bias": floats(8)}


def cell(scan, **options):
    def loss(p, x):
        def step(h, x):
            gate = ops.sigmoid(x @ p["w"] + h @ p["u"] + p["bias"])
            h = gate * h + (1 - gate) * ops.tanh((gate * h) @ p["v"].T + x @ p["w"])
            return h, {"output": h, "largest": ops.max(h)}

        last, ys = scan(step, ops.zeros((len(x), 8)), x, axis=1, **options)
        return ops.sum(last) + ops.sum(ys["output"] ** 2) + ops.sum(ys["largest"])

    return value_and_grad(loss, (0, 1))


def waves(scan, length=11, **options):
    def loss(start, speed, damping):
        def step(fields, _):
            now, before = fields
            pull = ops.roll(now, 1, 0) + ops.roll(now, -1, 1) - 2 * now
            return ((2 - damping) * now - before + speed * ops.sin(pull), now), ops.mean(now)

        (last, _), means = scan(step, (start, start), length=length, **options)
        return ops.sum(last**2) + ops.sum(means**2)

    return value_and_grad(loss, (0, 1, 2))


FIELDS = floats(90, 101), floats(90, 101, seed=1) ** 2 / 4, 0.5


def loops_of(function):
    (program,) = function.programs
    return [step for step in all_steps(program.executable.steps(0)) if isinstance(step, Loop)]


@pytest.mark.parametrize("label", [*EVERY_BACKEND, "opencl-gpu"])
def test_a_cell_and_its_gradient(label):
    assert_as_unrolled(open_backend(label), cell, WEIGHTS, floats(3, 7, 5))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_in_reverse_and_recomputed(device, reverse, recompute):
    assert_as_unrolled(device, partial(cell, reverse=reverse, recompute=recompute), WEIGHTS, floats(9, 7, 5))


@pytest.mark.parametrize(("length", "recompute"), [(1, True), (2, False), (9, True), (11, True), (11, False)])
def test_a_simulation_by_its_fields_and_a_number(device, length, recompute):
    assert_as_unrolled(device, partial(waves, length=length, recompute=recompute), *FIELDS)


def test_carries_may_be_swapped_constant_unused_or_of_any_type(device):
    def make(scan):
        def step(carry, x):
            a, b, kept = carry["floats"]
            flags = carry["flag"] ^ x["odd"]
            after = {"count": carry["count"] + 1, "flag": flags, "floats": [b, a + x["x"], kept], "none": None}
            return after, (a, b, a, x["x"], flags, ops.astype(carry["count"], ops.uint8), kept)

        first = {"floats": [floats(3), floats(3, seed=1), floats(2)], "none": None, "flag": ops.asarray(False)}
        return lambda x: scan(step, first | {"count": ops.asarray(0)}, {"x": x, "odd": x[:, 0] > 0})

    def in_order(scan):
        return lambda x: [(result := make(scan)(x))[1], *(result[0][key] for key in ("floats", "flag", "count"))]

    assert_as_unrolled(device, in_order, floats(6, 3))


def test_sequences_may_be_views(device):
    def make(scan):
        def function(x):
            xs = x[::-1], x[:, ::2], ops.broadcast_to(x[0], x.shape), x[:, 1], ops.arange(len(x))
            return scan(lambda c, xs: (c * 0.5 + xs[0] * xs[3] + xs[2], c[:2] * xs[1] + xs[4]), x[0], xs)

        return function

    assert_as_unrolled(device, make, floats(5, 4))


@pytest.mark.parametrize("recompute", [False, True])
def test_second_and_third_derivatives_through_nested_scans(device, recompute):
    def make(scan):
        def loss(w, x):
            def outer(h, x):
                h, ys = scan(lambda h, _: (ops.tanh(h @ w + x), h * h), h, length=2)
                return h, ops.sum(ys)

            last, ys = scan(outer, x[0], x, recompute=recompute)
            return ops.sum(last**2) + ops.sum(ops.sin(ys))

        def penalty(w, x):
            return ops.sum(grad(loss, 1)(w, x) ** 2)

        third = grad(lambda w, x: ops.sum(grad(penalty)(w, x) ** 2) / 1000)
        return lambda w, x: [grad(penalty, (0, 1))(w, x), third(w, x) if device.backend == "numpy" else None]

    assert_as_unrolled(device, make, floats(3, 3), floats(5, 2, 3))


def test_a_gradient_in_the_body_is_differentiated_again(device):
    def make(scan):
        def loss(rate, w):
            descend = lambda w, _: (w - rate * grad(lambda w: ops.sum(ops.cos(w) * w))(w), None)  # noqa: E731
            return ops.sum(scan(descend, w, length=4)[0] ** 2)

        return grad(loss, (0, 1))

    assert_as_unrolled(device, make, 0.1, floats(4))


def test_a_gradient_takes_the_forward_turns_once_and_plans_alike_for_any_length(cpu):
    counts = []
    for length in (5, 500):
        function = jit(waves(ops.scan, length), device=cpu)
        function(*FIELDS)
        assert [loop.turns for loop in loops_of(function)] == [length, length]
        counts.append(len([*all_steps(loops_of(function))]))
    assert counts[0] == counts[1]


def test_a_weights_gradient_is_one_product_after_the_loop(cpu):
    def loss(w, x):
        return ops.sum(ops.scan(lambda h, x: (ops.tanh(h @ w + x), None), x[0], x)[0])

    function = jit(grad(loss), device=cpu)
    function(floats(20, 20), floats(6, 9, 20))
    for loop in loops_of(function):
        assert [launch.name for program in loop.body for launch in program.launches].count("matmul") == 1


def test_lookups_in_a_captured_table_are_scattered_once_after_the_loop(device):
    def make(scan):
        def loss(table, indices):
            def step(h, rows):
                picked = ops.take_along_axis(table, rows[None, :, None], 1) + table[:, rows] * table[:, rows[0], None]
                return ops.tanh(h + picked), None

            return ops.sum(scan(step, ops.zeros((2, 3, 4)), indices)[0])

        return grad(loss)

    ours = assert_as_unrolled(device, make, floats(2, 200, 4), np.int32([[5, 5, -1], [0, 5, 7], [199, 3, 0]]))
    launches = (launch for loop in loops_of(ours) for program in loop.body for launch in program.launches)
    assert "scatter" not in {launch.name for launch in launches}


def test_recomputing_keeps_about_the_root_of_the_length(cpu, monkeypatch):
    def held(**options):
        function = jit(waves(ops.scan, 900, **options), device=cpu)
        function(*FIELDS)
        return next(iter(function.programs)).executable.private_bytes / FIELDS[0].nbytes

    assert held() >= 900
    assert held(recompute=True) < 5 * 30
    monkeypatch.setattr(loops, "MOST_KEPT_BYTES", 2**20)
    assert held() < 5 * 30
    assert held(recompute=False) >= 900


def test_a_number_takes_the_type_that_the_step_gives_it():
    total, ys = jit(lambda x: ops.scan(lambda c, x: (c + x, None), 0, x), device="numpy")(np.float32([0.5, 0.25]))
    assert (float(total), ys) == (0.75, None)


def test_no_turns_leave_the_carry():
    assert float(jit(lambda x: ops.scan(lambda c, _: (c + 1, None), x, length=0)[0], device="numpy")(2.0)) == 2


def test_more_stacks_than_a_kernel_takes_arguments(opencl):
    def make(scan):
        return lambda x: scan(lambda c, xs: (c + xs[0], xs[::-1]), 0.0, [x[:, place] for place in range(9)])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opencl, "target", replace(opencl.target, argument_limit=10))
        assert_as_unrolled(opencl, make, floats(3, 9))


def test_a_small_scan_is_one_launch(cpu):
    function = jit(lambda x: ops.scan(lambda s, x: (0.5 * s + x, s), 0.0, x)[0], device=cpu)
    assert float(function(np.ones(1000, np.float32))) == 2
    assert not loops_of(function)


def test_it_works_outside_any_trace():
    assert np.asarray(ops.scan(lambda c, x: (c * x, c), 1, np.arange(1, 5))[1]).tolist() == [1, 1, 2, 6]


def test_each_turn_draws_other_values_and_the_gradient_sees_the_same(device):
    def noisy(scale, recompute):
        def step(total, _):
            noise = ops.scan(lambda _, __: (None, ops.uniform(3)), None, length=2)[1]
            return total + ops.sum(ops.sin(scale * noise)), noise

        return ops.scan(step, 0.0, length=9, recompute=recompute)

    for recompute in (False, True):
        function = jit(grad(noisy, has_aux=True), device=device)
        (slope, first), (_, second) = function(1.0, recompute), function(1.0, recompute)
        assert len({*np.ravel(first), *np.ravel(second)}) == 2 * 9 * 2 * 3
        assert float(slope) == pytest.approx(np.sum(np.asarray(first) * np.cos(first.read())), rel=1e-5)


def test_layers_in_the_body_are_trained_and_keep_their_statistics(device):
    def trained(scan):
        net, optimizer = u.Sequential(u.FullyConnected(4), norm := u.BatchNorm(), u.LeakyRelu(), name="net"), u.SGD(0.1)

        @jit(device=device)
        def learn(x):
            last, _ = scan(lambda h, x: (net(ops.concatenate([h, x], 1)), None), ops.zeros((6, 4)), x)
            return optimizer.minimize(ops.mean((last - 1) ** 2), net)

        return [learn(floats(3, 6, 2, seed=seed)) for seed in range(3)], norm.running_mean

    assert_same_trees(trained(ops.scan), trained(unrolled_scan))


def test_an_array_that_the_body_writes_is_carried(device):
    total = Array(np.float32([1]))

    def step(_, x):
        total.write(total * 2 + x)
        return None, total + 0

    function = jit(lambda x: (ops.scan(step, None, x)[1], total + 0), device=device)
    ys, after = function(np.float32([1, 2]))
    assert (np.ravel(ys).tolist(), after.read().tolist()) == ([3, 8], [8])
    function(np.float32([0, 0]))
    assert total.read().tolist() == [32]


def test_weights_that_change_between_calls_are_packed_again(kernel_device):
    w = Array(floats(40, 40) / 4)
    function = jit(lambda h: ops.scan(lambda h, _: (h @ w, None), h, length=3)[0], device=kernel_device)
    for seed in range(3):
        w.write(floats(40, 40, seed=seed) / 4)
        assert_same_trees(function(floats(20, 40)), floats(20, 40) @ np.linalg.matrix_power(w.read(), 3))


def test_weights_that_an_outer_loop_changes_are_packed_again(kernel_device):
    def make(scan):
        def outer(w, x):
            return w * 0.9, scan(lambda h, _: (ops.tanh(h @ w), None), x, length=2)[0]

        return lambda w, x: scan(outer, w, x)

    assert_as_unrolled(kernel_device, make, floats(40, 40), floats(3, 20, 40))


def test_large_values_in_a_body_share_memory_safely(kernel_device, share_everything):
    def make(scan):
        def loss(w, x):
            before = ops.tanh(x @ w) @ w
            last, ys = scan(lambda h, x: (ops.tanh(ops.tanh(h @ w) @ w + x) @ w, ops.softmax(h)), before[0], before)
            return ops.sum(ops.tanh(ys @ w) @ w * last)

        return grad(loss, (0, 1))

    assert_as_unrolled(kernel_device, make, floats(6, 6), floats(4, 9, 6))


def test_a_layer_on_numpy_runs_in_the_body(device):
    layer = u.FullyConnected(3, force_numpy=True)
    make = lambda scan: grad(lambda x: ops.sum(scan(lambda h, x: (ops.sin(layer(h)) + x, h), x[0], x)[1]))  # noqa: E731
    assert_as_unrolled(device, make, floats(4, 2, 3))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.scan(lambda c, x: c + x, 0.0, x[:, 0]), "must give a pair"),
        (lambda x: ops.scan(lambda c, x: (c + x, None), 0.0, x), "turns scalar float32 into 3 float32"),
        (lambda x: ops.scan(lambda c, x: (c + x, None), ops.zeros(3, ops.int32), x), "turns 3 int32 into 3 float32"),
        (lambda x: ops.scan(lambda c, x: ((x, x), None), x[0], x), "in the form that it gets"),
        (lambda x: ops.scan(lambda c, x: ({"b": x}, None), {"a": x[0]}, x), "in the form that it gets"),
        (lambda x: ops.scan(lambda c, x: (c, None), 0.0), "needs a length"),
        (lambda x: ops.scan(lambda c, x: (c, None), 0.0, (x, x.T)), r"have \[2, 3\] steps"),
        (lambda x: ops.scan(lambda c, x: (c, None), 0.0, x, length=4), r"have \[2, 4\] steps"),
        (lambda x: ops.scan(lambda c, x: (c, c), 0.0, length=0), "length 0 can give no ys"),
        (lambda x: ops.scan(lambda c, x: (c, None), 0.0, length=x.argmax()), "use ops.while_loop"),
        (lambda x: ops.scan(lambda c, i: (c, x[i : i + 1]), None, ops.arange(2)), "Take a window as"),
        (lambda x: ops.scan(lambda c, x: (c, None), "first", x), "carry must be made of arrays"),
        (lambda x: ops.scan(lambda c, x: (c, None), 0.0, x, axis=2), "no axis 2"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(BadFormatError, match=message):
        jit(function, device="numpy")(floats(2, 3))


def test_a_value_that_escapes_the_body_is_refused(device):
    def function(x):
        seen = []
        ops.scan(lambda c, x: (seen.append(c + x) or c, None), 0.0, x)
        return seen[0]

    with pytest.raises(BadFormatError, match="from inside a loop"):
        jit(function, device=device)(floats(3))


def test_an_optimizer_cannot_step_in_the_body():
    w, optimizer = Array(floats(3)), u.Adam()
    with pytest.raises(GraphError, match="can't stand in a loop"):
        jit(lambda: ops.scan(lambda c, _: (optimizer.minimize(ops.sum(w**2), w), None), 0.0, length=2))()


def test_a_loss_cannot_be_added_in_the_body():
    class Penalized(u.Layer):
        def forward(self, x):
            self.add_loss("size", x**2)
            return x

    layer = Penalized()
    with pytest.raises(BadFormatError, match="'size' can't leave a loop's body"):
        jit(lambda x: ops.scan(lambda x, _: (layer(x), None), x, length=2)[0], device="numpy")(floats(2, 3))


def test_no_gradient_passes_a_layer_with_its_own_backends():
    class Cube(u.Layer):
        def numpy_forward(self, x):
            return x**3

        def numpy_backward(self, dy):
            return 3 * self.input.read() ** 2 * dy

    cube = Cube()
    loss = lambda x: ops.sum(ops.scan(lambda x, _: (cube(x), None), x, length=2)[0])  # noqa: E731
    assert float(jit(loss, device="numpy")(np.float32([[2]]))) == 512
    with pytest.raises(BadFormatError, match="remembers only its last input"):
        jit(grad(loss), device="numpy")(np.float32([[2]]))
