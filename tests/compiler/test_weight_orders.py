"""Convolutions and recurrent layers whose weights lie in another order of axes."""

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import grad, jit, ops
from veles_lite.compiler.products import cpu
from veles_lite.ops.cells import LSTMCell
from veles_lite.ops.recurrence import Recur, recur
from veles_lite.testing import assert_close

# The images, the weights in our order, and the settings.
CONVOLUTIONS = {
    "3×3": ((2, 6, 7, 21), (3, 3, 21, 34), {"padding": 1}),
    "5×5": ((2, 6, 6, 5), (5, 5, 5, 18), {"padding": 2}),
    "3×3, in groups": ((3, 5, 9, 96), (3, 3, 48, 160), {"padding": 1, "groups": 2}),
    "3×3, strided": ((5, 5, 4, 64), (3, 3, 64, 20), {"padding": 1, "stride": 2}),
    "1×1": ((2, 4, 3, 19), (1, 1, 19, 35), {}),
    "1×1, strided": ((2, 5, 5, 19), (1, 1, 19, 17), {"stride": 2}),
    "a column, in groups": ((2, 7, 4, 6), (3, 1, 3, 10), {"groups": 2}),
    "one channel": ((2, 6, 8, 1), (2, 3, 1, 17), {}),
    "one filter": ((2, 6, 6, 18), (3, 3, 18, 1), {}),
    "depthwise": ((2, 7, 6, 19), (3, 2, 1, 19), {"groups": 19, "stride": 2}),
    "sequences": ((2, 9, 5), (4, 5, 7), {"dilation": 2}),
}
# From the outermost axis in memory: PyTorch's, and its `channels_last`.
ORDERS = {"filters, channels": {3: (2, 1, 0), 4: (3, 2, 0, 1)}, "filters, taps": {3: (2, 0, 1), 4: (3, 0, 1, 2)}}
ORDERS["ours"] = {4: (0, 1, 2, 3)}
SWEPT = [pytest.param(label, marks=pytest.mark.sweep) for label in ("cpu-width4", "cpu-width8", "opencl-width16")]


def files_if_right(label, name, order, pools=False, dtype=np.float32, **options):
    (images, kernel, settings), rng = CONVOLUTIONS[name], np.random.default_rng(0)
    axes = ORDERS[order][len(kernel)]
    x, weights = (rng.integers(-3, 4, shape).astype(dtype) for shape in (images, [kernel[axis] for axis in axes]))

    def loss(x, weights):
        y = ops.conv(x, ops.transpose(weights, np.argsort(axes).tolist()), **settings)
        y = ops.max_pool(y + np.arange(y.size).reshape(y.shape) / y.size / 2)[0] if pools else y
        return ops.sum(y * (np.arange(y.size).reshape(y.shape) % 5 - 2)), y

    function = grad(loss, (0, 1), has_aux=True)
    compiled = jit(function, device=open_backend(label), **options)
    (gradients, y), (true_gradients, truth) = compiled(x, weights), jit(function, device="numpy")(x, weights)
    for ours, theirs in zip([y, *gradients], [truth, *true_gradients], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * abs(np.asarray(theirs)).max())
    return files_of(compiled)


def files_of(compiled):
    (program,) = compiled.programs
    return [launch.file for step in program.executable.programs([0]) for launch in step.launches]


def prefer(monkeypatch, method):
    for own in {"correlation_cycles", "gradient_cycles"} & set(vars(method)):
        cycles = getattr(method, own)
        monkeypatch.setattr(method, own, lambda *arguments, cycles=cycles: cycles(*arguments) * 1e-9)


@pytest.mark.parametrize("label", ["cpu", *SWEPT])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_no_kernel_transposes_pytorchs_weights_or_their_gradient(label, name):
    files = files_if_right(label, name, "filters, channels")
    assert "generated/tile.cl" not in files
    last = "products/sum_parts.cl" if "products/sum_parts.cl" in files else "cpu/winograd_gradient.cl"
    assert "generated/map.cl" not in files[files.index(last) :]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "order"), [("3×3", "filters, channels"), ("5×5", "filters, channels"), ("3×3", "filters, taps")]
)
@pytest.mark.parametrize("method", [*cpu.CORRELATIONS], ids=lambda module: module.__name__.rpartition(".")[2])
def test_each_kind_of_packing(monkeypatch, method, name, order):
    prefer(monkeypatch, method)
    files_if_right("cpu", name, order, pools=method is cpu.by_offsets)


@pytest.mark.slow
@pytest.mark.parametrize("label", ["cpu", *SWEPT])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", ["3×3", "3×3, in groups", "5×5"])
def test_winograd_takes_large_weights_and_gives_their_gradient_as_they_lie(monkeypatch, label, name, order):
    prefer(monkeypatch, cpu.winograd)
    monkeypatch.setattr(cpu.winograd, "L2_FLOATS", 1)
    files = files_if_right(label, name, order)
    assert {"cpu/winograd.cl", "cpu/winograd_gradient.cl"} <= {*files}
    assert not {"cpu/winograd_weights.cl", "products/sum_parts.cl"} & {*files}


@pytest.mark.parametrize("label", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_no_kernel_transposes_recurrent_weights_or_their_gradient(label):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((7, 3, 4 * 100), np.float32), rng.standard_normal((4 * 100, 100), np.float32) / 10

    def loss(x, weights):
        every, _ = recur(Recur(LSTMCell, True, False), x, weights.T, ops.zeros(4 * 100), ops.zeros((2, 7, 100)))
        return ops.sum(every * every)

    compiled = jit(grad(loss, (0, 1)), device=open_backend(label))
    for ours, theirs in zip(compiled(x, weights), jit(grad(loss, (0, 1)), device="numpy")(x, weights), strict=True):
        assert_close(np.asarray(ours), np.asarray(theirs))
    assert "generated/tile.cl" not in files_of(compiled)


@pytest.mark.slow
def test_other_types():
    files_if_right("cpu", "3×3", "filters, channels", dtype=np.float64)
    files_if_right("cpu", "3×3", "filters, channels", precision="bfloat16")
