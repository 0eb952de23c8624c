"""Running the same code with and without the backend."""

import copy

import torch
from torch.utils import _pytree as pytree


def compiled(function, device="cpu", *, fullgraph=True, dynamic=None, **options):
    options = {"device": device, **options}
    return torch.compile(function, backend="veles", fullgraph=fullgraph, dynamic=dynamic, options=options)


def weights(*shape):
    return torch.randn(shape, requires_grad=True)


def tensors_in(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def assert_same(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours, theirs, rtol=10 * tolerance, atol=tolerance)


def check_loop(loop, function, *arguments, tolerance=1e-5, **settings):
    """`loop(function, *arguments)` gives the same, and leaves the same values and gradients, if that is compiled."""
    seen = []
    for is_compiled in False, True:
        own, given = copy.deepcopy((function, arguments))
        result = loop(compiled(own, **settings) if is_compiled else own, *given)
        state = [*tensors_in(given), *(own.state_dict(keep_vars=True).values() if hasattr(own, "state_dict") else ())]
        seen.append([result, state, [tensor.grad for tensor in state if tensor.is_leaf]])
        seen[-1].append([tensor.requires_grad for tensor in tensors_in(result)])
    assert_same(seen[1], seen[0], tolerance)


def step(function, *arguments):
    """One call, and the gradient of a sum that weighs all entries of its results differently."""
    result = function(*arguments)
    parts = [part.float().flatten() for part in tensors_in(result) if part.requires_grad]
    if parts:
        sum((part * torch.linspace(0.5, 2, len(part))).sum() for part in parts).backward()
    return result


def check(function, *arguments, **settings):
    check_loop(step, function, *arguments, **settings)
