"""`vmap`: its axes, what it nests with, random draws, state, sequences and files."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends import EVERY_BACKEND, open_backend
from veles_lite import Array, BadFormatError, custom_vjp, grad, jit, ops, vmap
from veles_lite import units as u
from veles_lite.ops.control.repeating import While
from veles_lite.testing import assert_close

X, Y = np.random.default_rng(0).standard_normal((2, 3, 4, 5), np.float32)
SEQUENCES = u.Sequences([X[0, :2], X[1], X[2, :3]])


def on_numpy(function, *arguments, **keywords):
    return jit(function, device="numpy")(*arguments, **keywords)


@pytest.mark.parametrize("label", EVERY_BACKEND)
def test_axes_may_be_trees_and_their_prefixes(label):
    def parts(tree, shared, *, scale, negate):
        product = scale * (tree["a"] @ tree["b"][0].T)
        return {"product": -product if negate else product, "same": (shared * 2, None, 7)}

    function = vmap(parts, ({"b": -1, "a": 0}, None), {"same": (None, None, 0), "product": -2})
    tree, scales = {"a": X, "b": [np.moveaxis(Y, 0, -1), None]}, np.float32([1, 2, 3])
    result = jit(function, device=open_backend(label))(tree, Y, scale=scales, negate=True)
    assert_close(np.asarray(result["product"]), -np.einsum("m,mik,mjk->imj", scales, X, Y))
    assert np.array_equal(result["same"][0], 2 * Y)
    assert result["same"][1] is None and result["same"][2].read().tolist() == [7, 7, 7]


def test_it_compiles_itself_and_follows_its_closure(cpu):
    power = 2
    sums = vmap(lambda x: ops.sum(x**power))
    assert_close(np.asarray(sums(X)), (X**2).sum((1, 2)))
    power = 3
    assert_close(np.asarray(sums(X)), (X**3).sum((1, 2)))


def test_it_nests_with_itself_and_sees_the_outer_member():
    distances = vmap(lambda a: vmap(lambda b: ops.sum((a - b) ** 2))(Y[0]))
    assert_close(np.asarray(on_numpy(distances, X[0])), ((X[0, :, None] - Y[0]) ** 2).sum(-1))


def test_a_jacobian_is_a_map_of_gradients():
    def jacobian(x):
        return vmap(lambda row: grad(lambda x: ops.tanh(Y[0] @ x) @ row)(x))(np.eye(4, dtype=np.float32))

    assert_close(np.asarray(on_numpy(jacobian, X[0, 0])), (1 - np.tanh(Y[0] @ X[0, 0]) ** 2)[:, None] * Y[0])


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (vmap(ops.add), (X, Y[:2]), "one size, but they have 3, 2"),
        (vmap(ops.add), (X, 2.0), "axis 0 of a value of 0 axes. If all members share it"),
        (vmap(ops.add), (X, 2), "maps arrays, not 2"),
        (vmap(ops.add, None), (X, Y), "needs an argument to map"),
        (vmap(ops.add, (0,)), (X, Y), r"in_axes has \(0,\) for"),
        (vmap(ops.add, ({"a": 0}, 0)), (X, Y), "in_axes has {'a': 0} for Value"),
        (vmap(ops.sin, -4), (X,), "can't map axis -4"),
        (vmap(ops.sin, 0, None), (X,), "None for a 4×5 result that differs by member"),
        (vmap(ops.sin, 0, 3), (X,), "out_axes has 3"),
        (vmap(ops.sin, 0, (0, 0)), (X,), "out_axes has .* in the result"),
        (vmap(ops.sin), (SEQUENCES,), "ops.with_lengths"),
        (vmap(ops.sin, 1), (SEQUENCES,), "ops.padded"),
    ],
)
def test_axes_that_do_not_fit_are_refused(function, arguments, message):
    with pytest.raises(BadFormatError, match=message):
        on_numpy(function, *arguments)


@pytest.mark.parametrize("arguments", [(3,), (ops.sin, 0.5), (ops.sin, True), (ops.sin, 0, "last")])
def test_settings_that_make_no_sense_are_refused_at_once(arguments):
    with pytest.raises(BadFormatError, match="vmap"):
        vmap(*arguments)


def test_a_stated_gradient_holds_inside_and_around_it():
    @custom_vjp
    def pair(x, weights):
        return x @ weights, ops.sin(x)

    def backward(x, dys):
        return 3 * dys[1], ops.abs(x).T @ dys[0]

    pair.defvjp(lambda x, weights: (pair(x, weights), x), backward)

    def total(x, weights):
        return sum(map(ops.sum, pair(x, weights)))

    weights, each = Y[0].T, np.abs(X).sum(1)[..., None].repeat(4, -1)
    inside = on_numpy(vmap(grad(total, (0, 1)), (0, None)), X, weights)
    around = on_numpy(grad(lambda *given: vmap(total, (0, None))(*given).sum(), (0, 1)), X, weights)
    assert np.all(np.array([inside[0], around[0]]) == 3)
    assert_close(np.asarray(inside[1]), each)
    assert_close(np.asarray(around[1]), each.sum(0))


def test_each_member_and_each_call_draws_its_own_values():
    dropout = u.Dropout(0.5)
    draws = jit(vmap(vmap(lambda x: (ops.uniform(40), dropout(ops.ones((1, 40)))))), device="numpy")
    for drawn in zip(draws(X), draws(X), strict=True):
        assert len(np.unique(np.reshape(drawn, (24, 40)), axis=0)) == 24


def test_a_member_draws_the_same_however_many_there_are():
    few, many = (np.asarray(on_numpy(vmap(lambda x: ops.normal(5)), given)) for given in (X[:2], X))
    assert np.array_equal(few, many[:2])


def test_shared_state_cannot_be_written():
    total, norm = Array.zeros([4, 5]), u.BatchNorm()
    for function in (lambda x: total.write(total + x), lambda x: total.write(total + 1), norm):
        with pytest.raises(BadFormatError, match="that all members share"):
            on_numpy(vmap(function), X)
    assert_close(np.asarray(on_numpy(vmap(lambda x: norm(x, training=False)), X)), X)


def test_a_layer_with_backends_of_its_own_is_refused():
    class Twice(u.Layer):
        def numpy_forward(self, x):
            return 2 * x

    with pytest.raises(BadFormatError, match="backends of its own"):
        on_numpy(vmap(Twice()), X)


@pytest.mark.parametrize("label", ["numpy", "cpu"])
def test_each_member_of_a_while_loop_stops_by_itself(label):
    def collatz(n):
        def step(carry):
            return ops.cond(carry[0] % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, carry[0]), carry[1] + 1

        return ops.while_loop(lambda carry: carry[0] > 1, step, (n, 0))[1]

    assert jit(vmap(collatz), device=open_backend(label))(np.int32([1, 6, 27])).read().tolist() == [0, 8, 111]


def test_a_member_enters_no_loop_that_it_would_skip_alone(monkeypatch):
    def down_to_zero(n):  # which a negative number never reaches
        return ops.while_loop(lambda c: c[0] != 0, lambda c: (c[0] - 1, c[1] + 1), (n, 0))[1]

    def guarded(n):
        return ops.cond(n >= 0, down_to_zero, lambda n: n, n)

    def repeated(n):
        return ops.while_loop(lambda c: c[0] >= 0, lambda c: (c[0] - 2, c[1] + down_to_zero(c[0])), (n, 0))[1]

    compute = While.compute
    monkeypatch.setattr(While, "compute", lambda op, *given: compute(replace(op, most=50), *given))
    assert on_numpy(vmap(guarded), np.int32([3, -2, 1])).read().tolist() == [3, -2, 1]
    assert on_numpy(vmap(repeated), np.int32([5, -2, 0])).read().tolist() == [9, 0, 0]


@pytest.mark.parametrize("x", [[4, -9], [-4, -9], [4, 9]])
def test_a_branch_that_a_member_does_not_take_gives_no_nan(x):
    def total(x, weight):
        return vmap(lambda x: ops.cond(x > 0, lambda: weight * ops.sqrt(x), lambda: weight * ops.sqrt(-x)))(x).sum()

    of_x, of_weight = on_numpy(grad(total, (0, 1)), np.float32(x), 2.0)
    assert_close(np.asarray(of_x), np.sign(x) / np.sqrt(np.abs(x)))
    assert float(of_weight) == 5


def test_sequences_go_by_the_way_that_the_error_names():
    net = u.Sequential(u.Conv(4, 3, padding=1), u.LSTM(4), u.MultiHeadAttention(2), u.GlobalMaxPooling())
    weights = u.weights_of(net, SEQUENCES)

    def slopes(x):
        return grad(lambda weights: ops.sum(ops.sin(u.functional_call(net, weights, x))))(weights)

    def each(function):
        alone = vmap(lambda sample, length: function(ops.with_lengths(sample[None], length[None])))
        return lambda x: alone(ops.padded(x)[0], ops.lengths(x))

    found, steps = on_numpy(each(slopes), SEQUENCES), np.asarray(on_numpy(each(ops.cos), SEQUENCES))
    for place, sample in enumerate(SEQUENCES):
        for path, expected in on_numpy(slopes, sample[None]).items():
            np.testing.assert_allclose(np.asarray(found[path])[place], expected, atol=1e-6)
        assert_close(steps[place, 0], np.pad(np.cos(sample), [(0, 4 - len(sample)), (0, 0)]))
    with pytest.raises(BadFormatError, match="Take the gradient inside"):
        on_numpy(grad(lambda x: each(net)(x).sum()), SEQUENCES)


class Slopes(u.Layer):
    """Each sample's slope of a small net, plus that net's output."""

    def __init__(self):
        super().__init__()
        self.inner = u.FullyConnected(3)

    def forward(self, x):
        def energy(sample):
            return ops.sum(ops.tanh(self.inner(sample[None])))

        return vmap(grad(energy))(x) + vmap(energy)(x)[:, None]


def test_a_forward_that_maps_trains_and_is_saved_and_exported(tmp_path):
    x = X.reshape(-1, 5)
    training = u.Training(u.Dataset((x, np.sin(x))), layer := Slopes(), u.MeanSquaredError(), epochs=3, batch_size=5)
    training.fit("numpy")
    losses = [epoch["train_loss"] for epoch in training.decision.history]
    assert losses[-1] < losses[0]
    weights = layer.inner.weights.read()
    y = np.tanh(x @ weights + layer.inner.bias.read())
    training.save(tmp_path / "slopes.safetensors")
    model = u.load_model(tmp_path / "slopes.safetensors", "numpy")
    model.export(tmp_path / "slopes.onnx")
    for each in (model, u.load_model(tmp_path / "slopes.onnx", "numpy")):
        assert_close(each.predict(x[:7]), ((1 - y**2) @ weights.T + y.sum(1, keepdims=True))[:7])


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.uint32])
def test_products_of_integers_keep_their_type(device, dtype):
    x = (np.arange(36).reshape(4, 3, 3) * 99_991).astype(dtype)
    assert np.array_equal(jit(vmap(lambda x: (x @ x @ x) // 7), device=device)(x), (x @ x @ x) // 7)
