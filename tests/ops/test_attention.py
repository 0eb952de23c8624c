"""ops.attention, against PyTorch."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.backends import open_backend
from veles_lite import BadFormatError, grad, jit, ops
from veles_lite import units as u
from veles_lite.testing import assert_close, check_gradients


class Attending(u.Layer):
    def __init__(self, **settings):
        super().__init__()
        self.options = settings

    def forward(self, q, k, v, bias=None):
        return ops.attention(q, k, v, **({} if bias is None else {"mask": bias}), **self.options)


class OnSequences(u.Layer):
    def __init__(self, causal):
        super().__init__()
        self.causal = causal

    def forward(self, x, context):
        q, k = (part.reshape(*part.shape[:2], 2, -1).swapaxes(1, 2) for part in (x, context))
        return ops.attention(q, k, k * k, causal=self.causal).swapaxes(1, 2).reshape(x.shape)


def drawn(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


SOME_KEYS = np.random.default_rng(1).random((2, 1, 1, 70)) > 0.4


@pytest.mark.parametrize(
    ("queries", "bias", "ours", "theirs"),
    [
        (1, {}, {"scale": 0.7}, {"scale": 0.7}),
        (300, {}, {"causal": True}, {"is_causal": True}),
        (33, {}, {"mask": SOME_KEYS}, {"attn_mask": torch.tensor(SOME_KEYS)}),
        (9, {"bias": (2, 1, 9, 70)}, {}, {}),
    ],
)
def test_values_and_gradients(device, queries, bias, ours, theirs):
    x = drawn(q=(2, 3, queries, 5), k=(2, 3, 70, 5), v=(2, 3, 70, 18), **bias)
    (dy,) = drawn(dy=(2, 3, queries, 18)).values()
    twins = {name: torch.tensor(values, dtype=float, requires_grad=True) for name, values in x.items()}
    expected = scaled_dot_product_attention(*twins.values(), **theirs)
    expected.backward(torch.tensor(dy, dtype=float))
    layer = u.Sequential(Attending(**ours))
    assert_close(layer(x, device), expected.detach().numpy())
    for name, gradient in layer.backward(dy).items():
        assert_close(gradient, twins[name].grad.numpy())


def test_a_row_with_nothing_to_attend_to_gives_zeros(device):
    x, mask = drawn(q=(1, 1, 3, 4), k=(1, 1, 2, 4), v=(1, 1, 2, 4)), np.array([[True], [False], [True]])
    layer = u.Sequential(Attending(mask=mask))
    y = layer(x, device)
    gradients = layer.backward(np.ones_like(y))
    assert not y[0, 0, 1].any() and y[0, 0, ::2].all() and not gradients["q"][0, 0, 1].any()
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


def test_dropout_keeps_the_mean_and_has_its_gradient(cpu):
    x = {"q": np.zeros((4, 2, 50, 1)), "k": np.zeros((4, 2, 40, 1)), "v": np.tile(np.eye(40), (4, 2, 1, 1))}
    layer = u.Sequential(Attending(dropout=0.25))
    first, second = layer(x, cpu), layer(x, cpu)
    assert_close(np.unique(first), [0, 1 / 30])
    assert abs((first == 0).mean() - 0.25) < 0.015
    for one, other in [(first, second), (first[0], first[1]), (first[:, 0], first[:, 1])]:
        assert abs((one == other).mean() - 0.625) < 0.03
    shapes = dict.fromkeys("qkv", (2, 2, 3, 2))
    assert check_gradients(lambda: Attending(dropout=0.4, causal=True), input=shapes) < 1e-6


@pytest.mark.parametrize("causal", [False, True])
def test_sequences_of_unequal_length_give_what_they_give_alone(device, causal):
    rng = np.random.default_rng(0)
    x, context = ([rng.standard_normal((n, 6), np.float32) for n in own] for own in ([40, 1, 7], [3, 70, 33]))
    layer, alone = u.Sequential(OnSequences(causal)), u.Sequential(OnSequences(causal))
    y = layer({"x": u.Sequences(x), "context": u.Sequences(context)}, device)
    gradients = layer.backward(np.ones_like(y))
    for place, (own, others) in enumerate(zip(x, context, strict=True)):
        assert_close(y[place, : len(own)], alone({"x": own[None], "context": others[None]}, "numpy")[0])
        for name, expected in alone.backward(np.ones((1, *own.shape))).items():
            assert_close(gradients[name][place, : expected.shape[1]], expected[0])
            assert not gradients[name][place, expected.shape[1] :].any()


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_memory_grows_linearly(backend):
    def peak(length):
        layer, x = u.Sequential(Attending(causal=True)), drawn(**dict.fromkeys("qkv", (1, 1, length, 4)))
        tracemalloc.start()
        layer.backward(layer(x, backend))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(4096) < 0.6 * 4096**2 * 4 and peak(4096) < 2.5 * peak(2048)


@pytest.mark.parametrize(
    ("shapes", "settings", "message"),
    [
        ([(2, 3, 4)] * 3, {}, r"takes \(batch, heads, time, head_dim\), but q is 2×3×4"),
        ([(1, 1, 3, 4), (1, 1, 3, 5), (1, 1, 3, 4)], {}, "one head_dim in q and k"),
        ([(1, 1, 1, 1025)] * 3, {}, "head_dim of at most 1,024"),
        ([(1, 1, 3, 4)] * 3, {"mask": np.ones((3, 3), int)}, "mask != 0"),
        ([(1, 1, 3, 4)] * 3, {"mask": np.ones((3, 2), bool)}, "broadcast"),
        ([(1, 1, 3, 4)] * 3, {"dropout": 1}, "dropout must be"),
    ],
)
def test_mistakes(shapes, settings, message):
    with pytest.raises(BadFormatError, match=message):
        u.Sequential(Attending(**settings))(drawn(**dict(zip("qkv", shapes, strict=True))), "numpy")


@pytest.mark.parametrize("label", ["cpu", "cpu-width4"])
@pytest.mark.parametrize("causal", [False, True])
def test_a_cpu_cuts_few_heads_into_parts_that_give_the_same_bits_on_any_cores(label, causal, monkeypatch):
    x, (dy,) = drawn(q=(1, 2, 290, 40), k=(1, 2, 530, 40), v=(1, 2, 530, 7)), drawn(dy=(1, 2, 290, 7)).values()
    of_all = grad(lambda *x: ops.sum(ops.attention(*x, causal=causal) * dy), argnums=(0, 1, 2))
    device, results = open_backend(label), []
    for cores in (1, 5):
        monkeypatch.setattr(device, "target", replace(device.target, cores=cores))
        compiled = jit(of_all, device=device)
        results.append([*map(np.asarray, compiled(*x.values()))])
    (program,) = next(iter(compiled.programs)).executable.programs([0])
    assert [launch.sizes["PARTS"] for launch in program.launches if launch.name == "backward"] == [4]
    for first, second, wanted in zip(*results, jit(of_all, device="numpy")(*x.values()), strict=True):
        np.testing.assert_array_equal(first, second)
        assert_close(first, wanted, tolerance=1e-5)
