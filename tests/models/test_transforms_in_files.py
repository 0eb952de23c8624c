"""Loops, branches and transforms in a user's forward: in snapshots without its class, and exported."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from tests.models.test_travel import RNG, X, Y, saved, stranger, without_classes
from tests.onnx import test_export
from veles_lite import BadFormatError, VelesError, custom_vjp, grad, ops, value_and_grad, vmap
from veles_lite import units as u
from veles_lite.snapshot import read_snapshot
from veles_lite.testing import assert_close
from veles_lite.units.networks.recorded import RecordedLayer


class Noise(u.Layer):
    def forward(self, x):
        return x + ops.uniform(x.shape) if self.training else x


def with_a_net(self):
    u.Layer.__init__(self)
    self.net = u.Sequential(u.FullyConnected(6), u.Tanh())
    self.norm, self.drop, self.noise = u.BatchNorm(), u.Dropout(0.2), Noise()


def slopes(self, x):
    return x + grad(lambda x: ops.sum(self.net(x) ** 2))(x)


def slopes_of_trees(self, x):
    kept = []

    def energy(parts, factor, *, shift):
        kept.append(self.net(parts[10] * factor + shift))
        return ops.sum(kept[0] * parts[2]) / len(x), {"hidden": ops.sin(kept[0])}

    (_, aux), found = value_and_grad(energy, has_aux=True)({10: x, 2: x * x}, 3, shift=x[:, :1])
    return found[10] - found[2] + aux["hidden"] * kept[0]


def cell(self, x):
    mixing = self.parameter("mixing", (6, 6), init=lambda rng, shape: rng.normal(0, 0.3, shape))

    def step(carry, entry):
        h = ops.tanh(self.net(entry["x"]) + carry["h"] @ mixing + x[:, 0])
        return {"count": carry["count"] + 1, "h": h}, (h * carry["count"], None)

    _, (ys, _) = ops.scan(step, {"h": ops.zeros((len(x), 6)), "count": 0}, {"x": x}, axis=1, reverse=True)
    return ys


def noisy(self, x):
    def step(h, _):
        h = self.noise(self.drop(self.norm(self.net(h))))
        return (h + ops.normal(h.shape, 0, 0.1) if self.training else h), None

    return ops.scan(step, x[:, 0], length=3)[0]


def nested_loops(self, x):
    def inner(h, time):
        return ops.cond(time % 2 == 0, self.net, lambda h: h * x[:, 1], h), None

    def outer(h, entry):
        h, _ = ops.scan(inner, h + entry, ops.arange(3))
        return h, h

    return ops.scan(outer, ops.zeros_like(x[:, 0]), x, axis=1, recompute=True)[1]


def counted(self, x):
    _, root = ops.while_loop(lambda c: c[0] < 4, lambda c: (c[0] + 1, (c[1] + x / c[1]) / 2), (0, x + 1))
    return self.net(ops.stop_gradient(root))


def converging(self, x):
    """It goes on until the whole batch is done."""
    y = ops.while_loop(lambda y: ops.max(y) > 0.1, lambda y: y * 0.8, ops.stop_gradient(x))
    return ops.cond(ops.mean(x) > 0.5, lambda: self.net(y), lambda: -y)


def along_the_batch(self, x):
    return ops.scan(lambda total, row: (total + row, total), ops.zeros(x.shape[1:]), self.net(x))[1]


def slopes_through_a_loop(self, x):
    def energy(x):
        return ops.sum(ops.scan(lambda h, x: (self.net(h * x), None), x[:, 0], x, axis=1)[0])

    return grad(energy)(x)


def slopes_in_a_loop(self, x):
    return ops.scan(lambda x, _: (x - 0.1 * grad(lambda x: ops.sum(self.net(x) ** 2))(x), None), x, length=3)[0]


def residual(self, x):
    """That of a physics-informed net, from a function of one point."""

    def curvature(point):
        return grad(lambda point: grad(lambda point: self.net(point[None])[0, 0])(point)[1])(point)

    return vmap(vmap(curvature))(x)


def mapped_trees(self, x):
    def member(parts, shared):
        return {"sum": parts["a"] * ops.sum(parts["b"]) + shared, "none": None}

    return vmap(member, in_axes=({"a": 1, "b": 2}, None), out_axes=1)({"a": x, "b": x[:, :1, :4] ** 2}, x[:, 0])["sum"]


@partial(custom_vjp, nondiff_argnums=(0, 1))
def bent(function, slope, x):
    """Its stated gradient isn't the true one, and calls it again."""
    return function(x)


bent.defvjp(
    lambda function, slope, x: (bent(function, slope, x), {"x": x}),
    lambda function, slope, kept, dy: (slope * dy * bent(function, slope, kept["x"]),),
)
rounded = custom_vjp(ops.round)
rounded.defvjp(lambda x: (ops.round(x), None), lambda _, dy: (dy,))


def stated(self, x):
    return bent(ops.sin, 3, rounded(4 * self.net(x)))


def stated_twice(self, x):
    """Training differentiates the stated gradient."""
    return grad(lambda x: ops.sum(bent(ops.sin, 3, self.net(x)) ** 2))(x)


def ensemble(self, x):
    stacked = {"0/weights": self.parameter("stacked", (3, 6, 6), init=lambda rng, shape: rng.normal(0, 0.3, shape))}
    return self.net(x) + vmap(lambda weights: u.functional_call(self.net, weights, x))(stacked).sum(0)


def computed_weights(self, x):
    return u.functional_call(self.net, {"0/weights": self.net(x)[0, :1] * np.eye(6), "0/bias": x[0, 0]}, x)


def passed_functions(self, x):
    return grad(lambda x, net, function: ops.sum(function(net(x))))(x, self.net, ops.sin)


APART = [slopes, residual, stated, stated_twice, ensemble, passed_functions]
APART += [cell, noisy, nested_loops, counted, slopes_through_a_loop, slopes_in_a_loop]
FORWARDS = [*APART, computed_weights, mapped_trees, slopes_of_trees, converging, along_the_batch]


def layers_with(forward):
    return [stranger(forward, __init__=with_a_net), u.Flatten(), u.FullyConnected(3)]


@pytest.mark.parametrize("forward", FORWARDS)
def test_without_its_class_it_predicts_and_trains_with_the_same_bits(tmp_path, monkeypatch, forward):
    first = saved(tmp_path / "first", layers_with(forward))
    expected = first.predict(X)
    assert not isinstance(u.load_model(tmp_path / "first", "numpy").layers[0], RecordedLayer)
    further = saved(tmp_path / "further", [u.load_model(tmp_path / "first", "numpy").network()]).predict(X)
    without_classes(monkeypatch)
    model = u.load_model(tmp_path / "first", "numpy")
    assert isinstance(model.layers[0], RecordedLayer)
    assert np.array_equal(model.predict(X), expected)
    assert_close(model.predict(X[:1]), first.predict(X[:1]))
    assert np.array_equal(saved(tmp_path / "again", [model.network()]).predict(X), further)
    assert np.array_equal(u.load_model(tmp_path / "again", "numpy").predict(X), further)


@pytest.mark.parametrize("forward", FORWARDS)
def test_it_is_exported_without_its_class_and_imported_again(tmp_path, monkeypatch, forward):
    saved(tmp_path / "model", layers_with(forward))
    without_classes(monkeypatch)
    test_export.check(u.load_model(tmp_path / "model", "numpy"), X[:2])
    test_export.check(u.load_model(tmp_path / "model", "numpy"), X[:7], and_back=False)


@pytest.mark.parametrize("forward", FORWARDS)
def test_batches_are_cut_only_where_samples_stay_apart(tmp_path, monkeypatch, forward):
    saved(tmp_path / "model", layers_with(forward))
    without_classes(monkeypatch)
    assert u.load_model(tmp_path / "model", "numpy").rows_are_independent(X) == (forward in APART)


@pytest.mark.parametrize("forward", [cell, nested_loops, counted, converging])
def test_it_predicts_on_a_device(device, tmp_path, monkeypatch, forward):
    expected = saved(tmp_path / "model", layers_with(forward)).predict(X[:7])
    without_classes(monkeypatch)
    assert_close(u.load_model(tmp_path / "model", device).predict(X[:7]), expected)


@pytest.mark.parametrize("around", [lambda layer: layer, u.Sequential])
def test_a_layer_without_a_gradient_can_be_called_and_only_its_backward_raises(device, around):
    layer = around(stranger(lambda self, x: ops.while_loop(lambda x: ops.max(x) > 1, lambda x: x / 2, x)))
    assert layer(np.float32([[8, 2]]), device).tolist() == [[1, 0.25]]
    with pytest.raises(BadFormatError, match="no gradient passes through a while_loop"):
        layer.backward(np.ones((1, 2), np.float32))


class Discounted(u.Loss):
    rate = 0.5

    def forward(self, output, target):
        errors = vmap(grad(lambda row, label: ops.sum(ops.cos(row - label))))(output, target)
        return ops.scan(lambda total, error: (self.rate * total + error**2, None), 0 * errors[:, 0], errors, axis=1)[0]


def test_a_run_resumes_with_the_same_bits_unless_a_body_was_edited(tmp_path, monkeypatch):
    def fitted(folder, epochs, **options):
        training = u.Training(u.Dataset((X, Y)), layers_with(noisy), Discounted(), u.SGD(1e-3), epochs=epochs)
        training.fit("numpy", out=tmp_path / folder, **options)
        return read_snapshot(tmp_path / folder / "last.safetensors").tensors

    whole, _ = fitted("whole", 2), fitted("cut", 1)
    with monkeypatch.context() as patch, pytest.raises(VelesError, match="calls other operations"):
        patch.setattr(Discounted, "rate", 0.25)
        fitted("cut", 2, resume=True)
    np.testing.assert_equal(fitted("cut", 2, resume=True), whole)


def test_another_process_evaluates_a_loss_with_loops(tmp_path):
    expected = saved(tmp_path / "model", layers_with(nested_loops), Discounted()).evaluate((X, Y)).loss
    np.savez(tmp_path / "data", x=X, y=Y)
    code = """if True:
        import numpy as np
        from veles_lite.units import load_model
        print(load_model("model", "numpy").evaluate((*np.load("data.npz").values(),)).loss)"""
    printed = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True).stdout
    assert_close(float(printed), expected)


def swapping(self, x):
    """A carry's samples move to another axis in the second turn."""
    square = x[:, 0, :1] + ops.zeros((1, len(x)))
    return ops.scan(lambda c, _: ((c[1], c[0].T), None), (square, square), length=3)[0][0].mean(1, keepdims=True)


def late_total(self, x):
    """The total of the batch takes two turns to reach the result."""
    first = x, ops.zeros(()), ops.zeros(())
    return ops.scan(lambda c, _: ((c[0] + c[1], c[2], c[0].sum()), None), first, length=3)[0][0]


def unused_total(self, x):
    return ops.scan(lambda c, _: ((c[0] * 2, c[1] + c[0].sum()), None), (x, 0.0), length=3)[0][0]


def as_many_turns_as_samples(self, x):
    return ops.scan(lambda x, _: (ops.sin(x), None), x, length=len(x))[0]


@pytest.mark.parametrize("forward", [swapping, late_total, unused_total, as_many_turns_as_samples])
def test_samples_are_followed_from_turn_to_turn(forward):
    model = test_export.model_with([stranger(forward)], X)
    assert model.rows_are_independent(X) == (forward is unused_total)
    test_export.check(model, X[:2], and_back=False)


def both_ways(self, x):
    def step(h, entry):
        h = self.net(h + entry)
        return h, h

    first = ops.zeros((len(x), 6))
    last, ys = ops.scan(step, first, x, axis=1)
    return last + ops.mean(ys * ops.scan(step, first, x, axis=1, reverse=True)[1], axis=1)


def test_a_scan_over_sequences_takes_any_length(tmp_path, monkeypatch):
    layers = [stranger(both_ways, __init__=with_a_net), u.FullyConnected(3)]
    training = saved(tmp_path / "model", layers, x=u.Sequences(X, 1 + np.arange(20) % 4))
    without_classes(monkeypatch)
    model, longer = u.load_model(tmp_path / "model", "numpy"), u.Sequences(RNG.random((3, 11, 6)), [11, 2, 7])
    assert model.rows_are_independent(longer)
    assert_close(model.predict(longer), training.predict(longer))
    for steps in (1, 9):
        test_export.check(model, RNG.random((3, steps, 6), np.float32))


def edited(tmp_path, monkeypatch, forward, edit):
    saved(tmp_path / "model", layers_with(forward))
    snapshot = read_snapshot(tmp_path / "model")
    for mode in ("evaluation", "training"):
        edit(snapshot.facts["layers"][0]["recording"][mode])
    snapshot.write(tmp_path / "model")
    without_classes(monkeypatch)
    return tmp_path / "model"


def step_of(program, name):
    return next(step for step in program["steps"] if step[0] == name)


def scan_in_a_scan(self, x):
    return ops.scan(lambda x, _: (ops.scan(lambda x, _: (ops.sin(x), None), x, length=2)[0], None), x, length=2)[0]


def test_the_turns_of_a_files_loops_multiply_its_work(tmp_path, monkeypatch):
    def lengthen(program):
        outer = step_of(program, "scan")
        outer[2]["length"] = step_of(outer[1][0]["function"], "scan")[2]["length"] = 10**4

    with pytest.raises(BadFormatError, match="multiply-adds, and the limit"):
        u.load_model(edited(tmp_path, monkeypatch, scan_in_a_scan, lengthen), "numpy")


def test_a_files_functions_nest_only_so_deep(tmp_path, monkeypatch):
    def nest(program):
        for depth in range(30):
            function = {"function": program | {"name": f"{depth}"}}
            program["steps"] = [["scan", [function, {"value": 0}], {"length": 1}]]

    with pytest.raises(BadFormatError, match="13 functions within each other"):
        u.load_model(edited(tmp_path, monkeypatch, scan_in_a_scan, nest), "numpy")


def heavy_whiles(self, x):
    def heavy(c):
        return c[0] + 1, c[1] + ops.max(c[1][..., None, None] * np.ones((100, 1)) * np.ones(100), (-1, -2)) * 0

    def outer(c):
        return c[0] + 1, ops.while_loop(lambda c: c[0] < 2, heavy, (0, c[1]))[1]

    return ops.stop_gradient(ops.while_loop(lambda c: c[0] < 2, outer, (0, x))[1])


@pytest.mark.parametrize("endless", ["outer", "inner"])
def test_a_files_while_loop_cannot_run_for_ever(tmp_path, monkeypatch, cpu, endless):
    def never_end(program):
        loop = step_of(program, "while_loop")
        loop = loop if endless == "outer" else step_of(loop[1][1]["function"], "while_loop")
        step_of(loop[1][0]["function"], "less")[0] = "not_equal"
        step_of(loop[1][0]["function"], "not_equal")[1][1] = -1

    path = edited(tmp_path, monkeypatch, heavy_whiles, never_end)
    with pytest.raises(BadFormatError, match=r"goes on past \d+ turns"):
        u.load_model(path, cpu).predict(X[:1])
    with pytest.raises(BadFormatError, match=r"goes on past \d+ turns"):
        saved(tmp_path / "again", [u.load_model(path, "numpy").network()])
