"""`custom_vjp`. Each stated gradient here differs from the true one, or the test couldn't tell which was taken."""

from functools import partial

import numpy as np
import pytest

from tests.backends import EVERY_BACKEND, open_backend
from veles_lite import Array, BadFormatError, custom_vjp, grad, jit, ops, vmap
from veles_lite import units as u
from veles_lite.testing import assert_close

X, W = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)


def on_numpy(function):
    return jit(function, device="numpy")


def stated(function, fwd, bwd, **settings):
    custom = custom_vjp(function, **settings)
    custom.defvjp(fwd, bwd)
    return custom


doubled_sine = stated(ops.sin, lambda x: (ops.sin(x), ops.cos(x)), lambda slope, dy: (2 * slope * dy,))


@partial(custom_vjp, nondiff_argnums=(0,))
def clipped(limit, tree):
    return tree


def _clip(limit, residuals, gradients):
    norm = ops.sqrt(sum(ops.sum(term * term) for term in gradients.values()))
    return ({key: term * ops.minimum(1, limit / norm) for key, term in gradients.items()},)


clipped.defvjp(lambda limit, tree: (tree, None), _clip)


def clipped_loss(x, w):
    tree = clipped(0.5, {"x": x, "w": w, "unused": x})
    return ops.sum(tree["x"] * tree["w"])


def test_it_compiles_itself(cpu):
    assert_close(doubled_sine(x=X), np.sin(X))
    assert float(grad(doubled_sine)(0.0)) == 2


@pytest.mark.parametrize("label", EVERY_BACKEND)
def test_bwd_gets_the_gradients_of_all_results_at_once(label):
    found = jit(grad(clipped_loss, (0, 1)), device=open_backend(label))(X, W)
    assert_close(np.array(found), 0.5 * np.array([W, X]) / np.linalg.norm([X, W]))


def test_higher_derivatives_go_through_fwd_and_bwd():
    assert float(on_numpy(grad(grad(doubled_sine)))(1.0)) == pytest.approx(-2 * np.sin(1))


@pytest.mark.parametrize("order", [1, 2, 6])
def test_a_function_that_calls_itself_keeps_its_gradient_at_any_order(order):
    growth = stated(ops.exp, lambda x: (growth(x),) * 2, lambda y, dy: (3 * y * dy,))
    function = growth
    for _ in range(order):
        function = grad(function)
    assert float(on_numpy(function)(0.0)) == 3**order


def test_it_works_under_vmap_either_way():
    norms = np.sqrt((X * X + W * W).sum(axis=1, keepdims=True))
    assert_close(on_numpy(vmap(grad(clipped_loss)))(X, W), 0.5 * W / norms)
    assert_close(on_numpy(grad(lambda x: vmap(clipped_loss)(x, W).sum()))(X), 0.5 * W / norms)


def scaled_backwards(x, factor):
    """Its bwd closes over a traced value."""
    return stated(lambda x: x, lambda x: (x, None), lambda _, dy: (dy * factor,))(x)


def test_bwd_may_close_over_the_values_of_a_member_or_of_a_turn():
    assert_close(on_numpy(grad(lambda x, w: vmap(scaled_backwards)(x, w).sum()))(X, W), W)
    looped = grad(lambda x, w: ops.scan(lambda x, row: (scaled_backwards(x, row), None), x, w)[0].sum())
    assert_close(on_numpy(looped)(X[0], W), W.prod(axis=0))


def test_it_works_in_a_branch_and_around_a_loop_that_has_no_gradient():
    def root(x):
        return ops.while_loop(lambda y: abs(y * y - x) > 1e-5, lambda y: (y + x / y) / 2, x)

    implicit = stated(root, lambda x: (root(x),) * 2, lambda y, dy: (dy / (2 * y),))
    slope = on_numpy(grad(lambda x: ops.cond(x > 0, implicit, doubled_sine, x)))
    assert [float(slope(4.0)), float(slope(0.0))] == pytest.approx([0.25, 2])


def test_a_layer_trains_by_it():
    class Reversed(u.Layer):
        def forward(self, x):
            return scaled_backwards(x * self.parameter("weights", 4, init=1.0), -0.5)

    layer = Reversed()
    layer(X, device="numpy")
    assert_close(layer.backward(W), -0.5 * W)
    assert_close(layer.weights.gradient.read(), -0.5 * (X * W).sum(axis=0))


def test_bwd_sees_each_sequence_without_its_padding():
    centred = stated(lambda x: (x, x), lambda x: ((x, x), None), lambda _, g: (g[0] - g[0].mean(1, keepdims=True),))
    found = on_numpy(grad(lambda x: (centred(x)[0] ** 2).sum()))(u.Sequences(X[..., None], [4, 1, 2]))
    assert_close(found[2][:, 0], 2 * (X[2, :2] - X[2, :2].mean()))


def test_integers_and_settings_pass_through():
    def pick(x, places, axis):
        return ops.take(x, places, axis), places + 1

    custom = stated(pick, lambda *given: (pick(*given), given[0]), lambda x, g: (x * g[0].sum(), None, None))
    assert_close(on_numpy(grad(lambda x: custom(x, np.array([1, 2]), 1)[0].sum()))(X), 6 * X)


def test_a_change_to_bwd_takes_effect():
    settings = {"factor": 2}
    custom = stated(lambda x: x, lambda x: (x, None), lambda _, dy: (dy * settings["factor"],))
    slope = on_numpy(grad(lambda x: custom(x)))
    assert float(slope(1.0)) == 2
    settings["factor"] = 3
    assert float(slope(1.0)) == 3
    custom.defvjp(lambda x: (x, None), lambda _, dy: (None,))
    assert float(slope(1.0)) == 0


@pytest.mark.parametrize("mapped", [False, True])
def test_a_value_that_is_closed_over_raises_only_if_it_needs_a_gradient(mapped):
    def product(x, w):
        return stated(lambda x: x * w, lambda x: (x * w, None), lambda _, dy: (dy,))(x).sum()

    def total(x, w):
        return vmap(product)(x, w).sum() if mapped else product(x, w)

    assert_close(on_numpy(grad(total))(X, W), np.ones_like(X))
    with pytest.raises(BadFormatError, match="isn't among the arguments"):
        on_numpy(grad(total, argnums=1))(X, W)


def test_a_weight_that_is_closed_over_raises():
    dense, sgd = u.FullyConnected(2), u.SGD()
    custom = stated(lambda x: dense(x), lambda x: (dense(x), None), lambda _, dy: (None,))
    with pytest.raises(BadFormatError, match="isn't among the arguments"):
        on_numpy(lambda x: sgd.minimize(custom(x).sum(), dense))(X)


NOTED = Array(X)


@pytest.mark.parametrize(
    ("custom", "message"),
    [
        (custom_vjp(ops.sin), "Call its defvjp"),
        (stated(ops.sin, ops.sin, None), "must give a pair"),
        (stated(ops.sin, lambda x: (x, x), lambda x, dy: dy), "a tuple with one gradient for each of 1"),
        (stated(ops.sin, lambda x: (x, x), lambda x, dy: (dy[0],)), "shapes must agree"),
        (stated(ops.sin, lambda x: (x, x), lambda x, dy: ([dy],)), "shapes must agree"),
        (stated(ops.sin, lambda x: (x, x), lambda x, dy: (NOTED.write(dy),)), "writes an Array"),
        (stated(ops.sin, None, None, nondiff_argnums=(1,)), "nondiff_argnums is"),
    ],
)
def test_misuse_is_refused(custom, message):
    with pytest.raises(BadFormatError, match=message):
        on_numpy(grad(lambda x: custom(x).sum()))(X)
