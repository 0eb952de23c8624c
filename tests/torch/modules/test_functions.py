"""An autograd `Function` keeps its own backward in a layer."""

import itertools

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from tests.backends import open_backend
from tests.torch.modules.comparing import Module, assert_learns_alike
from veles_lite import BadFormatError, grad, jit, vmap
from veles_lite.errors import NoGradientError
from veles_lite.testing import assert_close
from veles_lite.units import from_torch


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(context, dy):
        return dy.neg() * context.strength / len(dy), None


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sign()

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context, dy):
        dx = dy.clone()
        dx[context.saved_tensors[0].abs() > 0.5] = 0
        return dx


class Several(torch.autograd.Function):
    """Its second gradient has to be summed, and its last result has none."""

    @staticmethod
    def forward(context, x, shift, scale):
        context.save_for_backward(x, scale)
        context.mark_non_differentiable(rounded := x.round())
        return x, (x + shift) * scale, x.argmax(1), rounded

    @staticmethod
    def backward(context, first, second, *_):
        x, scale = context.saved_tensors
        assert context.needs_input_grad == (True, True, False)
        return 2 * first + second * x, 3 * second * scale, None


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(context, dy):
        return dy * context.saved_tensors[0]


class ExpOnce(Exp):
    backward = staticmethod(once_differentiable(Exp.backward))


reversed_ = Reversed.apply


def _several(self, x):
    first, second, places, rounded = Several.apply(self.dense(x), self.dense.bias, self.scale)
    return first * second.relu_() + places[:, None] * rounded


FORWARDS = {
    "reversal": lambda self, x: reversed_(y := self.dense(x), 2.0) * y,
    "straight through": lambda self, x: nn.functional.linear(Sign.apply(self.dense(x)), Sign.apply(self.dense.weight)),
    "several": _several,
    "once": lambda self, x: ExpOnce.apply(self.dense(x)),
    "without a gradient": lambda self, x: Sign.apply(self.scale - 1) * self.dense(x),
    "checkpoint": lambda self, x: checkpoint(torch.tanh, self.dense(x), use_reentrant=False),
    "reentrant checkpoint": lambda self, x: checkpoint(self.dense, self.dense(x), use_reentrant=True),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_it_learns_as_in_pytorch(name):
    module = Module(FORWARDS[name], dense=nn.Linear(3, 3), scale=nn.Buffer(torch.tensor([0.5, 2, 3])))
    device = open_backend("cpu") if name == "several" else "numpy"
    assert_learns_alike(module, torch.randn(5, 3), device, example=torch.zeros(2, 3))


def test_second_derivatives_are_right_or_refused():
    def curvature(kind):
        layer = from_torch(Module(lambda self, x: kind.apply(2 * x)), torch.zeros(2))
        return jit(vmap(grad(lambda x: grad(lambda x: layer(x).sum())(x).sum())), device="numpy")(x.numpy()).read()

    x = torch.randn(3, 2)
    assert_close(curvature(Exp), 4 * (2 * x).exp().numpy())
    with pytest.raises(NoGradientError, match="once_differentiable"):
        curvature(ExpOnce)


COUNTER = itertools.count()


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda module, dy: dy * next(COUNTER), "changes some Python object"),
        (lambda module, dy: dy * torch.tensor(next(COUNTER)), "changes some Python object"),
        (lambda module, dy: setattr(module, "last", dy) or dy, "changes some Python object"),
        (lambda module, dy: dy * module.total.add_(dy.detach().sum()), "changes a tensor of the forward pass"),
        (lambda module, dy: dy + torch.randn_like(dy), "draws random values"),
    ],
)
def test_a_backward_with_effects_is_refused(backward, message):
    class Odd(torch.autograd.Function):
        @staticmethod
        def forward(context, x, module):
            context.module = module
            return x.clone()

        @staticmethod
        def backward(context, dy):
            return backward(context.module, dy), None

    with pytest.raises(BadFormatError, match=f"the backward of Odd {message}"):
        from_torch(Module(lambda self, x: Odd.apply(x, self), total=nn.Buffer(torch.zeros(()))), torch.ones(2, 3))
    assert Exp.apply(torch.ones(1, requires_grad=True)).grad_fn is not None
