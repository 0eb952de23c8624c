"""The table against PyTorch, where its own cases are silent: ties, kinks, NaN, types, masks and bad indices."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.torch.cases import Refused, case_of, check, graph_of
from veles_lite import BadFormatError, grad, jit, ops
from veles_lite.torch.replay import replay

KINKS = [-7.0, -6, -3, -2.5, -1, -0.5, -0.0, 0, 0.5, 1, 1.5, 2, 3, 6, 20, 80]
BEYOND = [-math.inf, math.inf, math.nan, -1, -0.0, 0, 0.5, 2]
UNARY = """abs sign sgn sqrt rsqrt exp2 expm1 log1p reciprocal round trunc frac sigmoid tanh relu erf erfc erfinv lgamma
    digamma sinc logit nan_to_num i0 square angle"""
ACTIVATIONS = """relu6 hardtanh hardsigmoid hardswish leaky_relu elu selu celu silu mish softplus softsign logsigmoid
    hardshrink softshrink tanhshrink"""
BINARY = """maximum minimum fmax fmin clamp_min clamp_max pow div floor_divide remainder fmod atan2 hypot copysign xlogy
    logaddexp heaviside"""
FUNCTIONS = {name: getattr(torch, name) for name in UNARY.split()} | {
    name: getattr(F, name) for name in ACTIVATIONS.split()
}
FUNCTIONS |= {
    "clamp": lambda x: x.clamp(-1, 1),
    "an empty clamp": lambda x: x.clamp(1, -1),
    "logit in bounds": lambda x: torch.logit(x, 0.01),
    "entr": torch.special.entr,
    "gelu": lambda x: F.gelu(x.nan_to_num(math.nan, 9, -9)),
    "threshold": lambda x: F.threshold(x, 0.5, 2),
    "prelu": lambda x: F.prelu(x, torch.tensor([0.25])),
    "a negative leak": lambda x: F.leaky_relu(x, -0.5),
    "powers": lambda x: [x**power for power in (1, 2, 3)],
    "a root": lambda x: x**0.5,
    "an inverse square": lambda x: x**-2,
    "a power of 0": lambda x: x**0,
    "a power of a number": lambda x: 2**x,
}
REDUCTIONS = {
    "max": lambda x: x.max(1),
    "min of all": lambda x: x.min(),
    "amax": lambda x: x.amax(0),
    "argmin": lambda x: x.argmin(1),
    "sort": lambda x: x.sort(stable=True, descending=True),
    "cummax": lambda x: x.cummax(1),
    "prod": lambda x: x.prod(1),
    "cumprod": lambda x: x.cumprod(1),
    "median of all": lambda x: x.median(),
    "std": lambda x: x.std(1),
    "norms": lambda x: [torch.linalg.vector_norm(x, order, 1) for order in (1, 2, 3, math.inf)],
    "normalize": F.normalize,
    "logsumexp": lambda x: x.logsumexp(1),
    "softmax": lambda x: x.softmax(1),
    "max_pool": lambda x: F.max_pool2d(x[None], 2, 1, return_indices=True),
    "adaptive_max_pool": lambda x: F.adaptive_max_pool2d(x[None], (2, 3), return_indices=True),
    "cdist": lambda x: torch.cdist(x, x),
    "l1_loss": lambda x: F.l1_loss(x, x.flip(0)),
    "huber_loss": lambda x: F.huber_loss(x, x.flip(0)),
    "smooth_l1_loss": lambda x: F.smooth_l1_loss(x, x.flip(0)),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x.flip(0)),
    "from logits": lambda x: F.binary_cross_entropy_with_logits(x, x.detach().flip(0).sigmoid()),
}


def agrees(function, *args, **kwargs):
    check(case_of(function, *args, **kwargs))


def learned(values):
    return torch.tensor(values, dtype=torch.float32, requires_grad=True)


def compiled(function, *tensors, checks=False):
    graph, used, places = graph_of(case_of(function, *tensors))

    def run(*inputs):
        required = [] if checks else None
        outputs = replay(graph, [inputs[place] for place in used], required)
        return [own.holds for own in required] if checks else outputs[places[0]]

    return lambda *inputs: np.asarray(jit(run, device="numpy")(*(x.numpy(force=True) for x in inputs)))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_kinks_infinities_and_nan(name):
    check(case_of(FUNCTIONS[name], learned(KINKS)), has_poles=True)
    agrees(FUNCTIONS[name], torch.tensor(BEYOND))


@pytest.mark.parametrize("name", BINARY.split())
def test_pairs_of_them(name):
    kinks = torch.cartesian_prod(*[torch.tensor([-2, -1, 0, 0.5, 1, 2])] * 2)
    if name not in ("floor_divide", "heaviside"):  # which have no gradient
        check(case_of(getattr(torch, name), *map(learned, kinks.T.tolist())), has_poles=True)
    agrees(getattr(torch, name), *torch.cartesian_prod(*[torch.tensor(BEYOND)] * 2).T.contiguous())


@pytest.mark.parametrize("name", REDUCTIONS)
def test_ties_and_zeros_in_a_line(name):
    agrees(REDUCTIONS[name], learned([[1, 2, 2, -2], [0, 0, 0, 0], [2, 0, 1, -2], [0, 2, 0, 2]]))
    agrees(REDUCTIONS[name], torch.tensor([[1, math.nan, 2, 0], [-math.inf] * 4, [2, math.inf, 1, 0], [0, 2, 0, 2]]))


TYPES = torch.bool, torch.uint8, torch.int8, torch.int64, torch.float32, torch.float64


@pytest.mark.parametrize("first", TYPES)
def test_type_promotion(first):
    def mixed(x, others):
        operands = [*others, *(other[1] for other in others), True, 3, 0.1]
        return [[x + y, x * y, x / y, x < y, x == y, torch.where(x > 1, x, y)] for y in operands]

    agrees(mixed, torch.tensor([0.1, 100, 3]).to(first), [torch.tensor([0.1, 100, -1]).to(dtype) for dtype in TYPES])


def test_integer_division_keeps_all_digits():
    def divided(x, y):
        return x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x / y, x // -3, x * y - 1

    agrees(divided, torch.tensor([[7], [-7], [0], [2**60 + 1]]), torch.tensor([2, -2, 7, -1]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_are_refused(dtype):
    with pytest.raises(Refused, match=str(dtype).removeprefix("torch.")):
        graph_of(case_of(lambda x: x.to(dtype).exp().float(), torch.ones(3)))


@pytest.mark.parametrize("kind", ["bool", "infinite", "finite"])
def test_attention_with_a_row_that_sees_nothing(kind):
    seen = torch.tensor([[True, False, True], [False] * 3, [False, True, False]])
    mask = seen if kind == "bool" else torch.where(seen, 0, -math.inf if kind == "infinite" else -1e4)
    check(case_of(F.scaled_dot_product_attention, *torch.randn(3, 2, 2, 3, 4, requires_grad=True), mask))


@pytest.mark.parametrize("labels", [[1, -100, 0], [-100] * 3])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_ignored_labels(labels, smoothing):
    scores, weights = torch.randn(3, 4, requires_grad=True), torch.rand(4)
    agrees(F.cross_entropy, scores, torch.tensor(labels), weights, label_smoothing=smoothing)


def test_a_class_that_is_ruled_out():
    agrees(F.cross_entropy, learned([[0, -math.inf, 1], [2, 1, -math.inf]]), torch.tensor([0, 1]))


def test_a_certain_chance():
    agrees(F.binary_cross_entropy, learned([0, 1, 0, 1]), torch.tensor([0.0, 0, 1, 1]), reduction="none")


LOOKUPS = {
    "embedding": lambda x, at: F.embedding(at, x),
    "index": lambda x, at: x[at],
    "two indices": lambda x, at: x[at, at % 2],
    "index_select": lambda x, at: x.index_select(0, at),
    "gather": lambda x, at: x.gather(0, at[None]),
    "cross_entropy": lambda x, at: F.cross_entropy(x.T, at),
    "scatter": lambda x, at: x.scatter(0, at[None], 5.0),
    "index_add": lambda x, at: x.index_add(0, at, x[:2]),
    "index_put": lambda x, at: x.index_put([at], x[:2]),
    "one_hot": lambda x, at: F.one_hot(at, 3) * x[0, 0],
}


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize("bad", [3, -1, -4, 2**32])
def test_an_index_out_of_range_shows(name, bad):
    x, good, given = torch.randn(3, 2), torch.tensor([0, 2]), torch.tensor([0, bad])
    try:
        expected = LOOKUPS[name](x, given)
    except (IndexError, RuntimeError):
        assert np.isnan(compiled(LOOKUPS[name], x, good)(x, given)).any()
        assert not compiled(LOOKUPS[name], x, good, checks=True)(x, given).all()
    else:
        np.testing.assert_array_equal(compiled(LOOKUPS[name], x, good)(x, given), expected)
    assert compiled(LOOKUPS[name], x, good, checks=True)(x, good).all()


@pytest.mark.parametrize("function", [lambda x, y: x[y - 1], lambda x, y: x // (y - 9)])
def test_integers_raise_instead(function):
    x, good = torch.arange(3), torch.tensor([1, 2, 3])
    run = compiled(function, x, good)
    assert run(x, good).tolist() == function(x, good).tolist()
    with pytest.raises(BadFormatError, match="PyTorch"):
        run(x, torch.tensor([1, 9, 2]))


@pytest.mark.parametrize(
    ("widths", "fill"), [((2, 0), 0), ((0, 1, 3, 0), 0), ((1, 2), 5), ((-1, 2), 0), ((1, 0, 0, 0, 1, 0), 0)]
)
@pytest.mark.parametrize("rank", [1, 2])
def test_a_border_before_a_convolution(widths, fill, rank):
    def twice(x, weights):
        conv = (F.conv1d, F.conv2d)[rank - 1]
        padded = F.pad(conv(x, weights), widths, value=fill)
        return conv(padded, torch.ones(2, padded.shape[1], *[2] * rank).cumsum(-1), stride=2)

    agrees(twice, *(torch.randn(2, 3, *[size] * rank, requires_grad=True) for size in (6, 2)))


def test_an_empty_cache_is_joined():
    agrees(
        lambda x: torch.cat([torch.tensor([]), x[:, :0], x], 1).sum(1) + x[:, :0].sum(1),
        torch.randn(2, 3, requires_grad=True),
    )


DRAWS = {
    "dropout": (lambda x: F.dropout(x, 0.3), 1, 0.3 / 0.7),
    "dropout1d": (lambda x: F.dropout1d(x[:, None], 0.3), 1, 0.3 / 0.7),
    "alpha_dropout": (lambda x: F.alpha_dropout(torch.randn_like(x), 0.3, training=True), 0, 1),
    "rand": (torch.rand_like, 0.5, 1 / 12),
    "normal": (lambda x: torch.normal(x, 2), 1, 4),
    "bernoulli": (lambda x: torch.bernoulli(x / 4), 0.25, 3 / 16),
    "randint": (lambda x: torch.randint_like(x, 2, 6), 3.5, 15 / 12),
    "exponential": (lambda x: x.clone().exponential_(2), 0.5, 0.25),
    "geometric": (lambda x: x.clone().geometric_(0.5), 2, 2),
    "log_normal": (lambda x: x.clone().log_normal_(1, 0.5).log(), 1, 0.25),
    "cauchy": (lambda x: x.clone().cauchy_().atan(), 0, math.pi**2 / 12),
    "multinomial": (lambda x: torch.multinomial(x[:, None] * torch.tensor([1, 0, 3]), 1), 1.5, 0.75),
    "with replacement": (lambda x: torch.multinomial(x[:3] * torch.tensor([1, 0, 3]), len(x), True), 1.5, 0.75),
    "randperm": (lambda x: (torch.randperm(len(x)) - torch.arange(len(x))) / len(x) * x, 0, 1 / 6),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_pytorchs_moments(name):
    (function, mean, variance), ones = DRAWS[name], torch.ones(40_000)
    for drawn in (function(ones).numpy(), compiled(function, ones)(ones)):
        assert drawn.mean() == pytest.approx(mean, abs=0.03 * math.sqrt(variance))
        assert drawn.var() == pytest.approx(variance, rel=0.08)


def test_dropouts_gradient_goes_by_its_own_mask():
    graph, _, (place,) = graph_of(case_of(F.dropout, torch.ones(2, 50)))

    def loss(x):
        y = replay(graph, [x])[place]
        return ops.sum(y), y

    slope, y = jit(grad(loss, has_aux=True), device="numpy")(np.ones((2, 50), np.float32))
    np.testing.assert_array_equal(slope, y)
    assert {*np.asarray(y).flat} == {0, 2}


SPECIAL = {
    torch.erfc: (-4, 9),
    torch.special.erfcx: (-3, 1000),
    torch.special.log_ndtr: (-50, 5),
    torch.erfinv: (-0.99999, 0.99999),
    torch.special.ndtri: (1e-30, 0.4),
    torch.lgamma: (2.5, 1000),
    torch.digamma: (2, 1000),
    partial(torch.polygamma, 1): (1e-3, 50),
    partial(torch.polygamma, 3): (1e-3, 50),
    torch.special.i0e: (-500, 500),
    torch.special.i1e: (1e-9, 500),
}


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.float64, 1e-9)])
@pytest.mark.parametrize("function", SPECIAL)
def test_special_functions_keep_their_digits_in_the_tails(function, dtype, error):
    low, high = SPECIAL[function]
    x = (low + (high - low) * torch.linspace(0, 1, 400, dtype=torch.float64) ** 3).to(dtype)
    np.testing.assert_allclose(compiled(function, x)(x), function(x.double()), rtol=error)
