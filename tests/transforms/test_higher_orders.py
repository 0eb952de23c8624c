"""Second and third derivatives of every operation: against finite differences in float64, and on every backend."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.backends import EVERY_SHAPE, open_backend
from tests.parity.test_parity import is_smooth_and_small
from veles_lite import BadFormatError, grad, jit, ops, value_and_grad
from veles_lite import units as u
from veles_lite.ops.cells import LSTMCell
from veles_lite.ops.normalization import batch_norm
from veles_lite.ops.norms import sum_of_squares
from veles_lite.ops.recurrence import Recur, recur
from veles_lite.parity.cases import CASES as PARITY_CASES
from veles_lite.parity.derivatives import Slope
from veles_lite.parity.operations import Operations
from veles_lite.testing import assert_close, check_gradients, check_parity

IMAGES, STEPS, HEADS, ROWS = (2, 5, 6, 4), (3, 5, 4), (2, 2, 5, 3), (3, 4)
LENGTHS, LABELS = np.array([5, 2, 4], np.int32), np.array([0, 3, 1])
INDICES = np.array([[0, 2, 2, -1], [1, 1, 0, 3], [3, -2, 0, 0]])
SEEN = np.arange(25).reshape(5, 5) % 3 > 0
SEEN[1] = False  # a query with nothing to attend to


def case(function, *shapes):
    return (lambda: function), shapes


def loss(kind, target, shape=ROWS):
    return (lambda: partial(kind(), target=target)), (shape,)


def depooled(x, *window):
    y, offsets = ops.max_pool(x, *window)
    return ops.depool(ops.sin(y), offsets)


def remembered(projected, weights, memory):
    """From the first memory to the last, which the tuned gradient leaves out."""
    y, last = recur(Recur(LSTMCell, True, False), projected, weights, ops.zeros(8), memory, ops.asarray(LENGTHS))
    return y[:, 0] * last


def normalized_with_a_twin(x, weights, bias):
    """As if another rank had the same slice."""
    return batch_norm(x, weights, bias, 1e-5, all_reduce=lambda own: 2 * own)[0]


# fmt: off
CASES = {
    "arithmetic": case(lambda a, b: (a - b) * -a / (2 + b * b) + a % (3 + b * b) + abs(a) * ops.maximum(a, b),
                       ROWS, (4,)),
    "functions": case(lambda x: ops.sqrt(ops.exp(x)) + ops.log1p(ops.softplus(x)) * ops.erf(x) + ops.expm1(ops.cos(x))
                      + ops.log(ops.sigmoid(x)) * ops.tanh(x) + ops.clip(x, -0.5, 1), ROWS),
    "powers": case(lambda a, b: (1 + a * a) ** ops.tanh(b) + ops.maximum(a, 0) ** 5, ROWS, ROWS),
    "views": case(lambda x: ops.concatenate([x.T[::-1], ops.roll(x, 1, 0).reshape(4, 3)[1:]]) * x[:, 0], ROWS),
    "padding": case(lambda x: ops.pad(x, 1, "reflect") * ops.pad(x, 1, constant_values=2), ROWS),
    "reductions": case(lambda x: x.max(0) * x.min() + x.std(0) * ops.logsumexp(x, 0) + x.mean(0), ROWS),
    "product": case(lambda x: x.prod((0, 2)), (3, 2, 2)),
    "norm": case(lambda a, b: sum_of_squares([a, b]) / 9, ROWS, (5,)),
    "matmul": case(lambda a, b, c: (a @ b) @ (a @ c).mT / 4, STEPS, (4, 2), (3, 4, 2)),
    "take": case(lambda x: ops.take(x, INDICES[:2, :3], 1), STEPS),
    "take along": case(lambda x: ops.take_along_axis(x, INDICES), ROWS),
    "scatter": case(lambda x, y: ops.scatter_add(x, INDICES, x * y), ROWS, ROWS),
    "softmax": case(lambda x: ops.softmax(x, 1) + ops.log_softmax(x), STEPS),
    "layer norm": case(ops.layer_norm, STEPS, (4,), (4,)),
    "conv": case(lambda x, w: ops.conv(x, w / 4, stride=2, padding=1, groups=2), IMAGES, (3, 2, 2, 6)),
    "conv 3x3": case(lambda x, w: ops.conv(x, w / 6, padding=1), IMAGES, (3, 3, 4, 4)),
    "conv transposed": case(lambda x, w: ops.conv_transpose(x, w / 4, stride=2, dilation=2), STEPS, (2, 3, 4)),
    "max pool": case(lambda x: ops.max_pool(x, 3, 2, 1)[0], IMAGES),
    "pooled conv": case(lambda x, w: ops.max_pool(ops.conv(x, w / 4), 2)[0], IMAGES, (2, 3, 4, 5)),
    "average": case(lambda x: ops.avg_pool(x, 3, 2, 1, count_padding=False), IMAGES),
    "depool": case(lambda x: depooled(x, 2), IMAGES),
    "depool overlapping": case(lambda x: depooled(x, 3, 1), IMAGES),
    "attention": case(lambda q, k, v: ops.attention(q, k, v, causal=True), HEADS, HEADS, (2, 2, 5, 2)),
    "attention masked": case(lambda q, k, v: ops.attention(q, k, v, mask=SEEN, dropout=0.3), HEADS, HEADS, HEADS),
    "attention biased": case(lambda q, k, bias: ops.attention(q, k, k, mask=bias), HEADS, HEADS, (2, 5, 5)),
    "memory": case(remembered, (3, 5, 8), (2, 8), (2, 3, 2)),
    "batch norm on two ranks": case(normalized_with_a_twin, STEPS, (4,), (4,)),
    "contrastive": loss(partial(u.Contrastive, margin=4), np.array([0, 1, 0]), (3, 2, 4)),
    "ctc": loss(u.CTC, np.array([[1, 1], [3, -1], [2, 1]]), STEPS),
    "cross-entropy": loss(u.SoftmaxCrossEntropy, LABELS),
    "focal": loss(u.Focal, LABELS),
    "dice": loss(u.Dice, INDICES % 4, (3, 4, 4)),
    "binary cross-entropy": loss(u.BinaryCrossEntropy, (INDICES > 0).astype(np.float32)),
    "huber": loss(u.Huber, INDICES.astype(np.float32) / 2),
    "squared error": loss(u.MeanSquaredError, INDICES.astype(np.float32) / 4),
}
# fmt: on


def derivative(name, order, dtype=np.float64):
    """Inputs, a direction, and the derivative of this order along other directions, so that mixed ones count."""
    make, shapes = CASES[name]
    rng, function = np.random.default_rng(0), make()
    inputs, *directions = ([rng.standard_normal(s, np.float32).astype(dtype) for s in shapes] for _ in range(4))

    def along(direction, lower):
        return lambda xs: sum(ops.sum(g * v) for g, v in zip(grad(lower)(xs), direction, strict=True))

    def scalar(xs):
        return ops.sum(ops.sin(function(*xs) + 0.3))

    for direction in directions[:order]:
        scalar = along(direction, scalar)
    return inputs, directions[order], scalar


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("name", CASES)
def test_an_operation_s_derivative_matches_finite_differences(name, order):
    inputs, direction, lower = derivative(name, order - 1)

    def at(shift):
        """A new function each time, so that all draw the same random bits."""
        shifted = [x + shift * v for x, v in zip(inputs, direction, strict=True)]
        return jit(value_and_grad(lower), device="numpy")(shifted)

    slope = sum(np.vdot(g, v) for g, v in zip(at(0)[1], direction, strict=True))
    assert abs(slope) > 1e-4
    assert slope == pytest.approx((float(at(1e-6)[0]) - float(at(-1e-6)[0])) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("label", "order"),
    [
        *(pytest.param(label, 2, marks=pytest.mark.slow) for label in EVERY_SHAPE),
        *(pytest.param(label, 3, marks=pytest.mark.sweep) for label in [*EVERY_SHAPE, "opencl", "opencl-gpu"]),
    ],
)
def test_a_device_gives_the_derivatives_that_numpy_does(label, order, name):
    def on(device, dtype):
        inputs, _, lower = derivative(name, order - 1, dtype)
        return jit(grad(lower), device=device)(inputs)

    for actual, expected in zip(on(open_backend(label), np.float32), on("numpy", np.float64), strict=True):
        assert_close(actual, expected)


def is_a_layer_by_itself(case):
    unit = case.make()
    is_plain = isinstance(unit, u.Layer) and not isinstance(unit, Slope) and not getattr(unit, "carry", False)
    return is_plain and case.inputs.keys() == {"input"} and is_smooth_and_small(case)


LAYER_CASES = {case.unit: case for case in PARITY_CASES if is_a_layer_by_itself(case)}


@pytest.mark.parametrize("order", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", LAYER_CASES.values(), ids=str)
def test_backward_differentiates_a_layer_s_gradient(case, order):
    def make():
        return Slope(case.make()) if order == 2 else Slope(Slope(case.make()))

    assert check_gradients(make, **case.inputs) <= 1e-6


def ragged():
    return u.Sequences(np.random.default_rng(0).random(STEPS, np.float32), LENGTHS)


RAGGED = {
    "dense": lambda: [u.FullyConnected(5), u.LayerNorm(), u.Softmax(log=True)],
    "batch norm": lambda: [u.BatchNorm()],
    "windows": lambda: [u.Conv(3, 3, padding=1), u.MaxPooling(2, 1, 1), u.AvgPooling(2, 1, 1), u.Upsample(2)],
    "attention": lambda: [u.LearnedPositions(5), u.MultiHeadAttention(2, causal=True, dropout=0.2)],
    "lstm": lambda: [u.LSTM(3, "last", reverse=True)],
    "gru": lambda: [u.GRU(3), u.Recurrent(2, reverse=True)],
    "over the steps": lambda: [
        Operations(lambda x: ops.softmax(x, 1) * x.mean(1, keepdims=True) + ops.log_softmax(x, 1))
    ],
    "steps by steps": lambda: [Operations(lambda x: ops.sin(x @ x.mT) @ x / 4 + x[:, -1:] * x.prod(1, keepdims=True))],
    "pools": lambda: [u.Concat(u.GlobalAvgPooling(), u.GlobalMaxPooling())],
}


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("name", RAGGED)
def test_derivatives_leave_out_the_padding_of_sequences(name, order):
    def make():
        inner = u.Sequential(*RAGGED[name]())
        return Slope(inner) if order == 2 else Slope(Slope(inner))

    assert check_gradients(make, input=ragged()) <= 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("name", RAGGED)
@pytest.mark.parametrize("label", ["cpu", pytest.param("cuda", marks=pytest.mark.sweep)])
def test_a_device_leaves_out_the_padding_too(label, name):
    check_parity(lambda: Slope(u.Sequential(*RAGGED[name]())), open_backend(label), input=ragged())


@pytest.mark.parametrize("name", RAGGED)
def test_nan_in_the_padding_reaches_no_derivative(name):
    net, x = u.Sequential(*RAGGED[name]()), 1 + np.random.default_rng(0).random(STEPS)

    def slopes(x):
        """The padding of the arguments is zero, so that of the logarithms is infinite."""
        return grad(lambda x: ops.sum(ops.sin(net(x))))(ops.log(x))

    sgd = u.SGD(0.1)
    found = jit(grad(lambda x: ops.sum(slopes(x) ** 2)), device="numpy")(u.Sequences(x, LENGTHS))
    assert all(np.isfinite(sequence).all() and sequence.any() for sequence in found)
    if net.parameters():
        jit(lambda x: sgd.minimize(ops.sum(slopes(x) ** 2), net), device="numpy")(u.Sequences(x, LENGTHS))
        assert all(np.isfinite(tensor.read()).all() for tensor in net.parameters())


class Penalized(u.Layer):
    """It gives a net's output beside that output's slopes."""

    def __init__(self):
        super().__init__()
        self.net = u.Sequential(u.FullyConnected(5), u.Tanh(), u.FullyConnected(1))

    def forward(self, x):
        return ops.concatenate([self.net(x), grad(lambda x: self.net(x).sum())(x)], axis=1)


class SlopeOfTheError(u.Loss):
    def forward(self, output, target):
        return grad(lambda output: ops.sum(ops.cos(output - target)))(output) ** 2


def test_a_training_goes_through_gradients_in_a_forward_and_in_a_loss_as_pytorch_does(device):
    torch = pytest.importorskip("torch")
    x, y = (np.random.default_rng(0).standard_normal((16, width), np.float32) for width in (2, 3))
    layer = Penalized()
    training = u.Training(u.Dataset((x, y), (x, y)), [layer], SlopeOfTheError(), u.SGD(0.5), epochs=1, batch_size=16)
    training.initialize(device)
    first, bias, second, last = weights = [torch.tensor(w.read(), requires_grad=True) for w in layer.parameters()]
    training.run()
    points = torch.tensor(x, dtype=first.dtype, requires_grad=True)
    value = torch.tanh(points @ first + bias) @ second + last
    output = torch.cat([value, *torch.autograd.grad(value.sum(), points, create_graph=True)], 1)
    (torch.sin(output - torch.tensor(y)) ** 2).mean().backward()
    for ours, theirs in zip(layer.parameters(), weights, strict=True):
        assert_close(theirs.detach().numpy() - ours.read(), 0.5 * theirs.grad.numpy())


@pytest.mark.parametrize("label", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
def test_bfloat16_gives_nearly_the_same_second_derivatives(label):
    inputs, _, lower = derivative("conv 3x3", 1, np.float32)
    rounded = jit(grad(lower), device=open_backend(label), precision="bfloat16")(inputs)
    for actual, expected in zip(rounded, jit(grad(lower), device="numpy")(inputs), strict=True):
        assert assert_close(actual, expected, tolerance=0.03) > 1e-4


@pytest.mark.parametrize(
    ("function", "x", "second"),
    [
        (ops.prod, [0.0, 2, 3], [5, 3, 2]),
        (ops.prod, [0.0, 0, 3], [3, 3, 0]),
        (lambda x: ops.sum(x ** np.array([0.0, 1, 2])), [0.0, 0, 0], [0, 0, 2]),
    ],
)
def test_zeros_have_the_right_second_derivatives(function, x, second):
    assert np.array_equal(jit(grad(lambda x: grad(function)(x).sum()), device="numpy")(np.array(x)), second)


class Cubic(u.Activation):
    """Its derivative takes both x and y."""

    FILE = Path(__file__).with_name("cubic.cl")

    def function(self, x):
        return np.exp(x**3 / 9)

    def derivative(self, x, y):
        return np.square(x) * y / 3


def test_an_activation_with_a_kernel_file_has_higher_derivatives(device):
    assert check_gradients(lambda: Slope(Slope(Cubic())), input=ROWS) <= 1e-6
    check_parity(lambda: Slope(Cubic()), device, input=ROWS)


class OwnSlope(u.Activation):
    def function(self, x):
        return x * x

    def derivative(self, x, y):
        return np.where(x > 0, 2 * x, 0)


class OwnBackward(u.Layer):
    def numpy_forward(self, x):
        return x * x

    def numpy_backward(self, dy):
        return 2 * self.input.read() * dy


@pytest.mark.parametrize("kind", [OwnSlope, OwnBackward])
def test_a_layer_that_states_only_its_first_derivative_is_named(kind):
    layer, x = kind(name="square"), np.ones((2, 3), np.float32)
    slope = grad(lambda x: layer(x).sum())
    assert np.array_equal(jit(slope, device="numpy")(x), 2 * x)
    with pytest.raises(BadFormatError, match=r"square.* can't be differentiated twice"):
        jit(grad(lambda x: slope(x).sum()), device="numpy")(x)
