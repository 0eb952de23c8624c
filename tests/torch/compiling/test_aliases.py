"""Writes in place, views and layouts mean what they do in PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.torch.compiling.comparing import assert_same, check, check_loop, compiled, step, weights


def adds_to_its_input(x, w):
    before = x.clone() * w
    x += 1
    return before, (x * w).sin()


def writes_through_views(x, w):
    y = x * w
    row, flat = y[1], y.view(-1)
    y.t()[:, :2].mul_(w[:, None])
    y.unsqueeze(0).permute(2, 0, 1)[0] = 5
    flat[::5] += w[:3]
    y.diagonal().neg_()
    return row * 2, flat.sum()


def fills_a_new_tensor(x, w):
    y = torch.zeros(3, 4)
    y[0], y[1:, 1:3] = w, x[:2, :2]
    z = torch.tensor([1.0, 2, 3, 4])
    z += w
    return y.masked_fill_(x > 0.5, 2.0), z, x.new_ones(4).copy_(w)


def writes_into_out(x, w):
    torch.mul(x[0], 2, out=x[1])
    return x * w


def counts(x, w):
    x[0].zero_()
    x.clamp_(max=0.3)


def writes_beside_autograd(x, w):
    with torch.no_grad():
        x.lerp_(w, 0.1)
        scale = w.square().sum()
    x.data.mul_(2)
    return x * w * scale + w.detach() + w.data


def stops_in_a_view(x, w):
    with torch.no_grad():
        first = w[:1]
    return x * first * w, torch.zeros_like(w), w.argmax()


def infers_inside(x, w):
    with torch.inference_mode():
        shift = (x * w).sum()
    return (x * w).sin() + shift


CODE = adds_to_its_input, writes_through_views, fills_a_new_tensor, writes_into_out, counts, writes_beside_autograd


@pytest.mark.parametrize("function", [*CODE, stops_in_a_view, infers_inside])
def test_code_that_writes_and_stops_gradients(function):
    check(function, torch.randn(3, 4), weights(4))


def test_a_written_input_passes_its_gradient_on():
    def loop(function, x, w):
        hidden = x * 2
        return step(lambda: (function(hidden, w), hidden))

    check_loop(loop, lambda x, w: x.add_(w).relu_().sum(), weights(3, 4), weights(4))
    check_loop(loop, lambda x, w: x[0].zero_() + w, weights(3, 4), weights(4))


def test_outputs_share_memory_as_in_pytorch():
    def function(x, w):
        y = x * w
        return x, x[1:].t(), y, y[0], y.detach(), *y.detach().chunk(2, dim=1)

    def loop(function, x, w):
        outputs = step(function, x, w)
        with torch.no_grad():
            outputs[1].add_(1)
            outputs[3].add_(10)
        return outputs, outputs[0] is x

    check_loop(loop, function, torch.randn(3, 4), weights(4))


def test_written_arguments_that_share_memory_are_left_to_pytorch(lines):
    def loop(function, x, y):
        return function(x[:4], y[2:]), function(x[:4], x[2:])

    check_loop(loop, lambda a, b: a.add_(1) * b, torch.randn(6), torch.randn(6), fullgraph=False)
    assert lines() == ["PyTorch runs 2 of a graph's 2 operations: writing to arguments that share memory (2)."]


def test_a_write_that_autograd_doesnt_see_keeps_the_gradient(lines):
    def function(x, w):
        y = x * w
        with torch.no_grad():
            y.clamp_(-0.1, 0.1)
        y.data.add_(1)
        return y.sin()

    check(function, torch.randn(3, 4), weights(4), fullgraph=False)
    assert "clamp_ behind autograd's back (1)" in lines()[0]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(1, 0, 3, 2),
        lambda x: x[:, :, ::2],
        lambda x: x[:1, :, 1:].expand(2, -1, -1, -1),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        torch._neg_view,
    ],
)
def test_inputs_lie_anyhow(view):
    def loop(function, x, w):
        return step(function, x.clone(), w), step(function, view(x), w)

    check_loop(loop, lambda x, w: functional.conv2d(x, w).tanh(), weights(3, 3, 6, 6), weights(2, 3, 2, 2))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_results_and_gradients_lie_as_in_pytorch(layout):
    net, x = nn.Conv2d(3, 4, 3).to(memory_format=layout), torch.randn(2, 3, 5, 6).contiguous(memory_format=layout)
    y = compiled(net)(x)
    (gradient,) = torch.autograd.grad(y.sum(), net.weight)
    assert (y.stride(), gradient.stride()) == (net(x).stride(), net.weight.stride())


def test_the_caller_may_overwrite_what_pytorch_wouldnt_have_saved():
    def function(x, w):
        hidden = (x + 1) @ w
        return hidden, hidden.relu()

    def loop(function, x, w):
        hidden, y = function(x, w)
        x.zero_()
        hidden.neg_()
        return step(lambda: (hidden, y))

    check_loop(loop, function, torch.randn(3, 4), weights(4, 5))


def test_results_stay_as_they_are_and_dropped_ones_lend_their_memory():
    function, inputs = compiled(lambda x: x * 2), torch.randn(6, 100)
    kept = [function(x).numpy()[1:] for x in inputs]
    assert_same([*map(torch.tensor, kept)], [*(2 * inputs[:, 1:])])
    assert len({function(x).data_ptr() for x in inputs}) == 1
