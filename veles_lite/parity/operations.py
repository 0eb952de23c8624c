"""Cases for the operations and generated kernels that no built-in layer reaches."""

from collections.abc import Callable
from functools import partial

import numpy as np

from veles_lite import ops
from veles_lite.flow.ops_unit import OpsUnit
from veles_lite.ops import Value
from veles_lite.ops.norms import sum_of_squares
from veles_lite.parity.case import Case
from veles_lite.units.layers.layer import Layer


class Operations(Layer):
    def __init__(self, function: Callable[[Value], Value]) -> None:
        super().__init__()
        self._function = function

    def forward(self, x: Value) -> Value:
        return self._function(x)


class RowTotals(OpsUnit):
    """Adds its input to a few rows of a large table."""

    def forward(self, input: Value, totals: Value) -> dict[str, Value]:
        return {"output": totals[0], "totals": ops.scatter_add(totals, _integers(input[:, 0]) % 5 - 2, input, axis=0)}


def case(title: str, shape: tuple[int, ...], function: Callable[[Value], Value]) -> Case:
    return Case(title, partial(Operations, function), {"input": shape})


def _integers(x: Value) -> Value:
    return ops.astype(x * 40, ops.int32)


def _masked_attention(x: Value) -> Value:
    """Some rows see nothing."""
    return ops.attention(x[:, :, :5], x[:, :1], x[..., 2:], mask=(x[:, :1, :5, :1] > -0.5) & (x[:, :, None, :, 0] > 0))


def _in_bytes(x: Value) -> Value:
    """A convolution and a pool, as in a quantized file."""

    def levels(values: Value) -> Value:
        return ops.astype(ops.astype(_integers(values), ops.int8), ops.float32)

    sums = ops.conv(levels(x) - 3, levels(x[0, :3, :12].reshape(3, 3, 3, 4)), stride=2, padding=1)
    return ops.max_pool(levels(sums) * 0.25, 3, 2, 1)[0] * x[:, :3, :5, :1]


def _stencil(x: Value) -> Value:
    """Every kind of border, a stencil of a computed field, and a sum that is taken in the same pass."""
    wrapped = ops.pad(x * x, [(0, 0), (1, 1), (1, 2)], "wrap")
    mirrored = ops.pad(x, [(0, 0), (0, 1), (2, 0)], "reflect")
    y = wrapped[:, 2:, :-3] - wrapped[:, :-2, 3:] + mirrored[:, 1:, :-2] * ops.roll(x, (1, -1), (1, 2))
    return ops.pad(y[:, 1:, 1:-1], [(0, 0), (0, 1), (1, 1)], constant_values=2) * ops.mean(y, (1, 2), keepdims=True)


def _fields_last(x: Value) -> Value:
    return ops.stack([ops.roll(x[..., 1], 1, 2) * x[..., 0], ops.flip(x[..., 0], 2)], -1)


def _scanned(x: Value) -> Value:
    """A branch in a loop, with a product of captured weights, and rows of two types that are stacked."""

    def step(state: Value, entry: Value) -> tuple[Value, tuple[Value, Value]]:
        state = ops.cond(entry[0, 0] > 0, lambda: ops.tanh(state @ x[0, :5] + entry), lambda: state * entry)
        return state, (state, entry > 0)

    _, (states, signs) = ops.scan(step, x[:, 0], x, axis=1, reverse=True)
    return ops.multiply(states, signs)


def _doubled(x: Value) -> Value:
    return ops.multiply(x, ops.while_loop(lambda scale: ops.max(scale * abs(x)) < 20, lambda scale: 2 * scale, 1.0))


def _systems(x: Value) -> Value:
    definite = x @ x.mT / x.shape[1] + np.eye(x.shape[1])
    size = ops.linalg.slogdet(definite[:, ::-1]).logabsdet
    return ops.linalg.solve(definite[:, ::-1], x) + ops.linalg.cholesky(definite) * size[:, None, None] / 9


def _mobile_block(x: Value) -> Value:
    """With constant weights, as in prediction."""
    expansion, taps = (np.cos(np.arange(rows * 21)).reshape(rows, 21) for rows in (x.shape[-1], 9))
    y = ops.conv(ops.conv(x, expansion[None, None]) + 1, taps.reshape(3, 3, 1, 21), padding=1, groups=21)
    return y * ops.mean(y, (1, 2), keepdims=True)


OPERATION_CASES = [
    case("a scan with a branch", (3, 7, 5), _scanned),
    case("a while loop", (3, 21), _doubled),
    case("functions", (3, 21), lambda x: ops.log1p(x * x) + ops.cos(x) * ops.expm1(x) + (2 + ops.sin(x)) ** x),
    case(
        "integers",
        (3, 21),
        lambda x: x * ((_integers(x) // 7 ^ _integers(x) % -5) + ops.astype(_integers(x) * 9, ops.int8)),
    ),
    case("remainders", (3, 21), lambda x: (9 * x) % (x * x - 2.5) + x * ((9 * x) // 1.25)),
    case("views", (2, 5, 6, 3), lambda x: x.transpose(0, 3, 1, 2).reshape(-1, 9, 10)[:, ::-2, 1:] * x[:, :, :1, 0]),
    case("a stencil", (2, 6, 37), _stencil),
    case("a stencil, fields last", (1, 3, 35, 2), _fields_last),
    case("reductions", (2, 3, 4, 37), lambda x: ops.max(x, (1, 3), keepdims=True) * ops.var(x, -1, keepdims=True)),
    case("long sums", (2, 9000), lambda x: ops.logsumexp(x, 1, keepdims=True) + ops.min(x, 1, keepdims=True)),
    case("a sum of squares", (2, 4300), lambda x: x / ops.sqrt(sum_of_squares([x, x[:, :3] * 9, x[:, 7]]))),
    case("a long inner axis", (1100, 5), lambda x: x @ (x.T @ x) / 1100),
    case("products with few rows", (3, 44), lambda x: x @ (x.T @ x[::-1]).T / 99 + x[:1] @ x.T @ x),
    case("bytes of three colours", (2, 9, 20, 3), _in_bytes),
    case("a mobile block", (2, 5, 17, 3), _mobile_block),
    case("stacked products", (2, 3, 5, 19), lambda x: ops.softmax(x @ x.mT / 9) @ x),
    case("attention, causal", (2, 70, 2, 9), lambda x: ops.attention(*ops.split(x.swapaxes(1, 2), 3, 3), causal=True)),
    case("attention, masked", (2, 2, 37, 19), _masked_attention),
    case("attention, few queries", (1, 2, 700, 5), lambda x: ops.attention(x[:, :, :2], x, x[..., 1:])),
    case("attention, a bias and dropout", (2, 2, 7, 7), lambda x: ops.attention(x, x, x, mask=x[:, :1], dropout=0.3)),
    case("gather lines", (3, 7, 19), lambda x: ops.take_along_axis(x, x[..., :4].argmax(1)[..., None] - 3, 1)),
    case("gather", (3, 7, 5), lambda x: x[:, [6, 0, -1, 2]] * ops.take_along_axis(x, x.argmax(1, keepdims=True), 1)),
    case("scatter_max", (3, 7, 5), lambda x: ops.scatter_max(x, abs(_integers(x)) % 7, x * x, axis=1)),
    case("scatter_min", (3, 7, 5), lambda x: ops.scatter_min(x[:, :4], [3, 0, 3, 1, 1, -1, 0], x - 1, axis=1)),
    case("bincount", (3, 7, 5), lambda x: x * ops.bincount(_integers(x), x, length=5)),
    case("scatter", (3, 7, 5), lambda x: ops.scatter_add(x, abs(_integers(x)) % 7, x * x, axis=1)),
    case("small systems", (19, 3, 3), _systems),
    case("large systems", (2, 37, 37), _systems),
    case("Fourier transforms", (3, 6, 20), lambda x: ops.fft.irfft2(ops.fft.rfft2(x) ** 2 * 0.1j)),
    case("sorting", (3, 37), lambda x: ops.sort(x) * ops.searchsorted(ops.sort(x[0]), x + 0.01)),
    case("selections", (3, 101), lambda x: ops.top_k(x, 3)[0] * ops.argmin(x, 1, keepdims=True)),
    case("running totals", (3, 5, 37), lambda x: ops.cumulative_sum(x, axis=2) + ops.cumulative_prod(x, axis=1)),
    case("random values", (3, 37), lambda x: x * ops.normal(x.shape)),
    Case("an update by rows", RowTotals, {"input": (7, 19), "totals": (3500, 19)}, firings=2),
]
