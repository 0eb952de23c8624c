import numpy as np
import onnxruntime
import pytest

from tests.backends import open_backend
from veles_lite import BadFormatError, grad, jit, ops, vmap
from veles_lite import units as u
from veles_lite.errors import DivergenceError
from veles_lite.testing import assert_close

X = np.float32([1, 2, 3])
DATA = u.Dataset(*[(np.arange(100, dtype=np.float32)[:, None] / 4, np.ones((100, 1), np.float32))] * 2)


@pytest.fixture
def printed(capsys):
    return lambda: capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("backend", ["numpy", "cpu", "opencl", "cuda"])
def test_each_call_prints_in_order_whether_or_not_the_result_is_used(backend, printed):
    @jit(device=open_backend(backend))
    def function(x, rate):
        late, early = ops.exp(0 * x).sum(), x + rate
        ops.print("first", late)
        ops.print("tree", {"a": (early > 3, "text"), "rate": rate})
        ops.scan(lambda total, x: (ops.print("total", total + x), None), 0.0, x[:2])
        return ops.print("last", early[::-1]) * 2

    for rate, flags, last in (1.0, "[False False  True]", "[4. 3. 2.]"), (2.0, "[False  True  True]", "[5. 4. 3.]"):
        assert_close(function(X, rate), 2 * (X[::-1] + rate))
        tree = [f"tree['a'][0]: {flags}", "tree['a'][1]: text", f"tree['rate']: {rate}"]
        assert printed() == ["first: 3.0", *tree, "total: 1.0", "total: 3.0", f"last: {last}"]


def test_outside_a_trace_it_prints_at_once(printed):
    assert ops.print("x", X) is X
    ops.print("sum", ops.sum(X))
    assert printed() == ["x: [1. 2. 3.]", "sum: 6.0"]
    with pytest.raises(BadFormatError, match="takes a label first"):
        ops.print(X, "x")


def test_sequences_are_shown_without_their_padding(device, printed):
    jit(lambda x: ops.print("x", (x + 1, (x + 1).T)), device=device)(u.Sequences([X, X[:1]]))
    assert printed() == ["x[0]:", "[2. 3. 4.]", "[2.]", "x[1]:", "[2. 3. 4.]", "[2.]"]


def test_gradients_print_once(device, printed):
    second = grad(lambda x: grad(lambda x: ops.print("square", x * x) * x)(x))
    assert float(jit(second, device=device)(2.0)) == 12
    assert printed() == ["square: 4.0"]


@pytest.mark.parametrize("recompute", [False, True])
def test_a_scan_prints_each_turn_once_under_its_gradient(device, printed, recompute):
    def power(x):
        return ops.scan(lambda y, _: (ops.print("y", y) * x, None), 1.0, length=5, recompute=recompute)[0]

    assert float(jit(grad(power), device=device)(2.0)) == 80
    assert printed() == [f"y: {2.0**turn}" for turn in range(5)]


def test_only_the_turns_and_the_branch_that_run_print(device, printed):
    def halve(x):
        ops.cond(x > 3, lambda: ops.print("large", x), lambda: ops.print("small", x))
        return x / 2

    jit(lambda x: ops.while_loop(lambda x: x > 1, halve, x), device=device)(8.0)
    assert printed() == ["large: 8.0", "large: 4.0", "small: 2.0"]
    slope = jit(grad(lambda x: ops.cond(x > 0, lambda: ops.print("root", ops.sqrt(x)), lambda: x)), device=device)
    assert [float(slope(4.0)), float(slope(-4.0)), printed()] == [0.25, 1, ["root: 2.0"]]


def test_vmap_prints_all_members_at_once(device, printed):
    def member(x):
        ops.print("shared", ops.ones(2))
        return ops.scan(lambda y, _: (ops.print("y", y * x), None), x, length=2)[0]

    assert_close(jit(vmap(grad(member)), device=device)(X), 3 * X**2)
    assert printed() == ["shared: [1. 1.]", "y: [1. 4. 9.]", "y: [ 1.  8. 27.]"]


def test_nested_vmaps_and_a_mapped_branch(device, printed):
    def member(x):
        return ops.cond(x > 0, lambda: ops.print("positive", x), lambda: ops.print("other", x))

    jit(vmap(vmap(member)), device=device)(X[None])
    assert printed() == ["positive: [[1. 2. 3.]]"]


def test_a_scan_over_sequences_prints_each_step(device, printed):
    def total(x):
        return ops.scan(lambda total, x: (total + ops.print("x", x), None), ops.zeros(x.shape[0]), x, axis=1)[0].sum()

    jit(grad(total), device=device)(u.Sequences([X, X[:1]]))
    assert [line[:6] for line in printed()] == ["x: [1.", "x: [2.", "x: [3."]


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_lower_precisions_print(cpu, printed, precision):
    model = trained(Shown, cpu).as_model().in_precision(precision)
    printed()
    model.predict(DATA.train.x[:2])
    assert printed() == ["rows: 2.0"]


class Shown(u.Layer):
    def forward(self, x):
        ops.print("rows", (x * 0 + 1).sum())
        return 2 * x


class Quiet(u.Layer):
    def forward(self, x):
        return 2 * x


class ShownLoss(u.Loss):
    def forward(self, output, target):
        ops.print("loss", "scored")
        return (output - target) ** 2


def trained(layer, device, loss=None):
    layers = [u.FullyConnected(1), layer(name="own"), u.FullyConnected(1)]
    training = u.Training(DATA, layers, loss or u.MeanSquaredError(), epochs=2, batch_size=3)
    training.fit(device)
    return training


def test_every_batch_of_a_training_prints(device, printed):
    shown = trained(Shown, device, ShownLoss())
    assert printed() == (["rows: 3.0", "loss: scored"] * 33 + ["rows: 1.0", "loss: scored"]) * 4
    assert_close(shown.layers[0].weights.read(), trained(Quiet, device).layers[0].weights.read())


def test_predictions_print_their_true_rows_and_files_leave_it_out(cpu, printed, tmp_path):
    training, x = trained(Shown, cpu), DATA.train.x[:5]
    training.save(tmp_path / "model.safetensors")
    printed()
    for model in (training.as_model(), *(u.load_model(tmp_path / "model.safetensors", cpu) for _ in range(2))):
        for _ in range(2):
            expected = model.predict(x)
            assert printed() == ["rows: 3.0", "rows: 2.0"]
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_close(session.run(None, {session.get_inputs()[0].name: x})[0], expected)
    assert printed() == []
    assert b'"print' not in (tmp_path / "model.safetensors").read_bytes()


def test_the_search_for_a_nan_prints_nothing_again(printed):
    class Spoilt(Shown):
        def forward(self, x):
            return ops.log(-abs(super().forward(x)))

    with pytest.raises(DivergenceError, match="log made"):
        trained(Spoilt, "numpy")
    assert len(printed()) == 34


def test_a_loop_that_prints_is_saved_and_exported(cpu, printed, tmp_path):
    class Looping(u.Layer):
        def forward(self, x):
            return ops.scan(lambda y, _: (ops.tanh(ops.print("y", y)), None), x, length=2)[0]

    training, x = trained(Looping, cpu), DATA.train.x[:2]
    training.save(tmp_path / "model.safetensors")
    expected, _ = training.predict(x), printed()
    training.as_model().export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_close(session.run(None, {session.get_inputs()[0].name: x})[0], expected)
    assert printed() == []
