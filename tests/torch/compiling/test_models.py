"""Whole models train as in PyTorch, with nothing left to it."""

import copy

import pytest
import torch

from tests.backends import open_backend
from tests.torch.models import MODELS, built


def trained(module, forward, inputs, steps=3):
    """Each step's results and gradients, the weights at the end, and a prediction."""
    optimizer, seen = torch.optim.SGD(module.parameters(), 0.02, momentum=0.9), {}
    for step in range(steps):
        optimizer.zero_grad()
        result = seen[f"result {step}"] = forward(*inputs)
        (result - torch.linspace(-1, 1, result.numel()).reshape(result.shape)).square().mean().backward()
        gradients = {name: weights.grad for name, weights in module.named_parameters() if weights.grad is not None}
        seen[f"gradients {step}"] = torch.cat([gradient.flatten() for gradient in gradients.values()])
        seen[f"sizes of gradients {step}"] = torch.tensor([gradient.numel() for gradient in gradients.values()])
        optimizer.step()
    module.eval()
    with torch.no_grad():
        return seen | module.state_dict() | {"prediction": forward(*inputs)}


@pytest.mark.slow
@pytest.mark.parametrize("label", ["cpu", "opencl", "cuda"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_and_predicts_as_in_pytorch(name, label):
    case = built(name)
    twin = copy.deepcopy(case.module)
    compiled = torch.compile(twin, backend="veles", fullgraph=True, options={"device": open_backend(label)})
    ours, theirs = trained(twin, compiled, case.inputs), trained(case.module, case.module, case.inputs)
    for key, expected in theirs.items():
        tolerance = 1e-4 * float(expected.detach().abs().max()) + 1e-7
        torch.testing.assert_close(ours[key], expected, rtol=0, atol=tolerance, msg=f"{key}: {{}}".format)
