"""`grad` and `value_and_grad`."""

import numpy as np
import pytest

from tests.backends import EVERY_BACKEND, open_backend
from veles_lite import BadFormatError, grad, jit, ops, value_and_grad, vmap
from veles_lite import units as u
from veles_lite.ops.differentiation import gradients
from veles_lite.ops.graph import ancestors
from veles_lite.ops.leaves import constant
from veles_lite.ops.products import MatMul
from veles_lite.ops.views import Transpose
from veles_lite.testing import assert_close

X, W = np.random.default_rng(0).standard_normal((2, 3, 3), np.float32)


def on_numpy(function):
    return jit(function, device="numpy")


@pytest.mark.parametrize("label", EVERY_BACKEND)
def test_gradients_have_the_form_of_their_arguments(label):
    def energy(tree, x, factor):
        return factor * ops.sum(ops.tanh(x @ tree["w"]))

    function = jit(value_and_grad(energy, argnums=(0, -1)), device=open_backend(label))
    for factor in (2.0, -0.5):
        value, (tree, slope) = function({"w": W, "unused": [X]}, X, factor)
        y = np.tanh(X @ W)
        assert_close(np.array([value, slope]), np.array([factor * y.sum(), y.sum()]))
        assert_close(np.asarray(tree["w"]), factor * X.T @ (1 - y**2))
        assert np.array_equal(tree["unused"][0], np.zeros((3, 3)))
    assert len(function.programs) == 1


def test_it_compiles_itself_and_follows_its_closure(cpu):
    power = 2
    slope = grad(lambda x: x**power)
    assert float(slope(3.0)) == pytest.approx(6)
    power = 3
    assert float(slope(3.0)) == pytest.approx(27)


def test_the_second_of_a_pair_is_passed_on():
    slope, extra = on_numpy(grad(lambda x: (ops.sum(x * x), {"twice": 2 * x}), has_aux=True))(X)
    assert_close(np.array([slope, extra["twice"]]), np.array([2 * X, 2 * X]))


def test_other_uses_of_the_same_value_do_not_count():
    assert_close(np.asarray(on_numpy(lambda x: grad(lambda y: ops.sum(x * y))(x))(X)), X)


def test_it_passes_through_layers_and_works_in_a_forward():
    class Slope(u.Layer):
        def __init__(self):
            super().__init__()
            self.dense = u.FullyConnected(1)

        def forward(self, x):
            return grad(lambda x: ops.sum(self.dense(x)))(x)

    layer = Slope()
    assert_close(np.asarray(on_numpy(lambda x: layer(x))(X)), np.tile(layer.dense.weights.read().T, (3, 1)))


@pytest.mark.parametrize(("inner", "second"), [(lambda x: x**3, 12), (lambda x: 2 * x, 0)])
def test_a_gradient_has_a_gradient(inner, second):
    assert float(on_numpy(grad(grad(inner)))(2.0)) == second


def test_an_inner_gradient_keeps_its_variable_apart_from_the_outer_one():
    assert float(on_numpy(grad(lambda x: x * grad(lambda y: x + y)(x)))(3.0)) == 1


def test_a_gradient_may_serve_as_a_constant():
    assert float(on_numpy(grad(lambda x: x * ops.stop_gradient(grad(lambda y: y * y)(x))))(3.0)) == 6


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (grad(lambda x: x), X, "Take a sum or a mean"),
        (grad(lambda x: x * 1.0), 3, "with respect to floats"),
        (grad(lambda x: x, argnums=1), 1.0, "argnums is 1"),
        (grad(lambda x: x, has_aux=True), 1.0, "must give a pair"),
        (grad(lambda layer: layer(X).sum()), u.FullyConnected(1), "optimizer.minimize"),
    ],
)
def test_what_has_no_gradient_is_refused(function, argument, message):
    with pytest.raises(BadFormatError, match=message):
        on_numpy(function)(argument)


def nodes_of(value, kind):
    return [node for node in ancestors([value.node]) if isinstance(node.op, kind)]


def test_work_that_was_traced_twice_is_differentiated_once():
    x, weights = constant(X), constant(W)
    (slope,) = gradients([(ops.tanh(x @ weights) * ops.sin(ops.tanh(x @ weights)), ops.ones((3, 3)))], [weights])
    assert len([node for node in nodes_of(slope, MatMul) if node.inputs[1] is not weights]) == 1
    y = np.tanh(X @ W)
    assert_close(slope, X.T @ ((np.sin(y) + y * np.cos(y)) * (1 - y * y)))


def test_equal_values_with_other_gradients_stay_apart():
    x = constant(X)
    first, second = ops.exp(x), ops.exp(x)
    total = ops.sin(first) + ops.sin(second) + ops.sin(ops.stop_gradient(first))
    assert_close(gradients([(total, ops.ones((3, 3)))], [first])[0], np.cos(np.exp(X)))
    assert_close(gradients([(total, ops.ones((3, 3)))], [x])[0], 2 * np.cos(np.exp(X)) * np.exp(X))


@pytest.mark.parametrize("function", [lambda w: X @ w.T, lambda w: w.T @ X, lambda w: X @ w.T.T])
def test_no_product_s_result_has_to_be_transposed(function):
    weights = constant(W)
    (slope,) = gradients([(function(weights), constant(X))], [weights])
    assert len([node for node in nodes_of(slope, Transpose) if nodes_of(node.inputs[0], MatMul)]) % 2 == 0


def test_a_transform_that_is_made_for_each_call_draws_anew(cpu):
    slopes = {float(grad(lambda x: x * ops.normal(()))(1.0)) for _ in range(3)}
    noises = {float(vmap(lambda x: x + ops.normal(()))(X[0])[0]) for _ in range(3)}
    assert len(slopes) == len(noises) == 3
