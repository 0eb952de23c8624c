"""A compiled model is one node of PyTorch's autograd, which users' loops use in many ways."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.backends import open_backend
from tests.torch.compiling.comparing import assert_same, check, check_loop, compiled, step, weights
from veles_lite.errors import BadFormatError, NoGradientError
from veles_lite.torch.compiling import in_place


@pytest.fixture(params=["cpu", "numpy", "opencl", "cuda"])
def device(request):
    return open_backend(request.param)


def net():
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))


def accumulating(model, x):
    return [step(model, batch) for batch in x]


def two_passes_first(model, x):
    first, second, third = map(model, x)
    (first * third).sum().backward()
    fourth = model(x[1] + 1)
    second.square().sum().backward()
    return first, second, third, step(lambda: fourth)


def retaining(model, x):
    y = model(x[0])
    y.sum().backward(retain_graph=True)
    other = step(model, x[1])
    y.square().sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()
    return y, other


def editing_the_weights(model, x):
    first, results = next(model.parameters()), [step(model, x[0])]
    view = first.detach().numpy()
    for edit in (
        lambda: first.data[-1, -1].add_(1),
        lambda: view.__imul__(-1),
        lambda: setattr(first, "data", first.data.flip(0)),
        lambda: setattr(first, "data", first.data.t().contiguous().t() + 1),
    ):
        edit()
        results.append(step(model, x[0]))
    return results


def changing_modes(model, x):
    results = [step(model, x[0])]
    with torch.no_grad():
        results.append(model(x[1]))
    model.eval()
    with torch.inference_mode():
        results.append(model(x[2]))
    return results, step(model, x[0])


@pytest.mark.filterwarnings("ignore:grad and param")
@pytest.mark.parametrize("loop", [accumulating, two_passes_first, retaining, editing_the_weights, changing_modes])
def test_a_loop_gives_what_it_does_in_pytorch(loop, device):
    check_loop(loop, net(), torch.randn(3, 5, 4), device=device)


class Projected(nn.LSTM):
    """No kernel has it, so it is a loop."""

    def forward(self, x):
        return super().forward(x)[0]


@pytest.mark.parametrize("loop", [two_passes_first, editing_the_weights])
@pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:grad and param")
def test_a_program_with_a_loop_follows_the_tensors_too(loop):
    check_loop(loop, Projected(4, 6, proj_size=3), torch.randn(3, 5, 4))


def test_a_pytorch_without_openmp_gets_our_threads(monkeypatch):
    monkeypatch.setattr(in_place, "_team", lambda: None)
    check_loop(two_passes_first, net(), torch.randn(3, 5, 4))


def test_tied_and_frozen_weights():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 7))
    model[3].weight = model[0].weight
    model[1].weight.requires_grad_(False)
    check(model, torch.randint(7, (3, 2)))


def test_weights_that_change_before_the_backward_pass_are_an_error():
    model = net()
    y = compiled(model)(torch.randn(5, 4))
    with torch.no_grad():
        model[3].weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_weight_of_another_shape_isnt_read_past_its_end():
    model = net()
    y = compiled(model)(torch.randn(5, 4))
    model[3].weight.data = torch.ones(1)
    with pytest.raises(BadFormatError, match="changed its shape"):
        y.sum().backward()


@pytest.mark.parametrize("used", [[0], [1], [0, 1]])
def test_an_unused_output_gives_no_gradient_and_no_nan(used, device):
    def function(x, shared, own):
        hidden = x * shared
        return hidden.sin(), hidden.exp() * own, (hidden - hidden.detach()).sqrt()

    def loop(function, *arguments):
        outputs = function(*arguments)
        return step(lambda: [outputs[place] for place in used])

    check_loop(loop, function, torch.randn(3, 4), weights(4), weights(4), device=device)


def test_gradients_come_in_any_form():
    def loop(function, w):
        function(w).sum().backward()
        function(w).t().backward(torch.arange(12.0).reshape(4, 3))
        function(w).sgn().sum().backward()
        nn.functional.embedding(torch.tensor([1]), function(w), sparse=True).sum().backward()

    check_loop(loop, torch.sin, weights(3, 4))


def test_a_gradient_of_a_gradient_raises():
    x = weights(5, 4)
    with pytest.raises(NoGradientError, match="create_graph"):
        torch.autograd.grad(compiled(net())(x).sum(), x, create_graph=True)


def test_hooks_run():
    def loop(model, x):
        seen, inner = [], getattr(model, "_orig_mod", model)
        inner[0].weight.register_hook(lambda gradient: 2 * gradient)
        inner[3].bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
        inner[2].register_forward_hook(lambda module, inputs, y: seen.append(y.detach()) or y + 1)
        return step(model, x), seen

    check_loop(loop, net(), torch.randn(5, 4))


def test_a_hook_on_a_value_inside_runs():
    def function(w):
        hidden = w.sin()
        hidden.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        return hidden * 3

    check(function, weights(5), fullgraph=False)


class Reversing(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(x)
        context.scale = scale
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return -context.scale * gradient * context.saved_tensors[0].cos(), None


def test_a_functions_own_backward_counts():
    check(lambda x, w: Reversing.apply(x @ w, 0.5).tanh(), weights(3, 4), weights(4, 2))


def test_a_function_that_dynamo_doesnt_look_into_keeps_its_backward(lines):
    opaque = torch.compiler.allow_in_graph(lambda x: Reversing.apply(x, 2.0))
    check(lambda x: opaque(x * 2).tanh(), weights(3, 4), fullgraph=False)
    assert "1 of a graph's 3 operations" in lines()[0]


def test_dropout_follows_pytorchs_seed(device):
    drop, x = (
        compiled(lambda x: (nn.functional.dropout(x, 0.25), nn.functional.dropout(x, 0.25)), device),
        weights(2000),
    )
    torch.manual_seed(1)
    (first, other), (second, _) = drop(x), drop(x)
    torch.manual_seed(1)
    assert torch.equal(drop(x)[0], first) and not torch.equal(first, second) and not torch.equal(first, other)
    assert 0.2 < (first == 0).float().mean() < 0.3
    first.sum().backward()
    assert_same(x.grad, (first != 0) / 0.75)


@pytest.mark.parametrize("inside", [True, False])
def test_a_checkpoint_keeps_only_its_inputs_and_repeats_its_draws(inside, device):
    def block(x):
        return nn.functional.dropout(x.exp().cumsum(0), 0.5)

    def checkpointed(x, block=block):
        return checkpoint(block, x, use_reentrant=False)

    x, saved = weights(50), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = compiled(checkpointed, device)(x) if inside else checkpointed(x, compiled(block, device))
    assert [tensor is x for tensor in saved if tensor.numel()] == [True]
    y.sum().backward()
    assert_same(x.grad, torch.autograd.grad((x.exp().cumsum(0) * (y != 0) * 2).sum(), x)[0])


def test_hooks_may_move_the_saved_tensors():
    def loop(model, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().numpy().copy(), torch.from_numpy):
            first, second = model(x[0]), model(x[1])
        return step(lambda: first * second)

    check_loop(loop, net(), torch.randn(2, 5, 4))


def test_threads_share_a_model(device):
    model, batches = net().eval(), torch.randn(24, 5, 4)

    def gradients(forward, x):
        return torch.autograd.grad(forward(x).square().sum(), [*model.parameters()])

    with ThreadPoolExecutor(4) as threads:
        ours = [*threads.map(gradients, [compiled(model, device)] * len(batches), batches)]
    assert_same(ours, [gradients(model, x) for x in batches])
