"""Models of the kinds that people have train as a layer, as they do in PyTorch."""

import functools

import pytest
import torch

from tests.backends import KERNEL_BACKENDS, open_backend
from tests.torch.models import MODELS, built
from veles_lite import jit, ops
from veles_lite.testing import assert_close
from veles_lite.units import SGD, Dataset, SoftmaxCrossEntropy, Training, from_torch

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", MODELS)
def test_several_steps_match_pytorch(name):
    """One test for all backends, since capturing takes longest."""
    case = built(name)
    layer, first = from_torch(case.module, *case.inputs), built(name).module.state_dict()
    optimizer, losses = torch.optim.SGD(case.module.parameters(), 0.05), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := case.module(*case.inputs).sin().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    largest = max(tensor.abs().max().item() for tensor in case.module.parameters())

    for label in KERNEL_BACKENDS:
        layer.load_state_dict(first)
        step = jit(functools.partial(_step, layer, SGD(0.05)), device=open_backend(label))
        assert_close([float(step(*case.inputs)) for _ in losses], losses, f"the losses on {label}")
        torch.testing.assert_close(layer.state_dict(), case.module.state_dict(), rtol=1e-4, atol=1e-5 * largest)

    for batch in 1, 5:
        inputs = built(name, batch).inputs
        y = layer(*(x.numpy() for x in inputs), device="numpy", training=False)
        assert_close(y, case.module.eval()(*inputs).detach().numpy(), f"a batch of {batch}")


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_language_model_serves_requests_together(name):
    case = built(name)
    x = {f"input{number}": part.int().numpy() for number, part in enumerate(case.inputs, 1)}
    training = Training(Dataset(*[(x, x["input1"])] * 2), from_torch(case.module, *case.inputs), SoftmaxCrossEntropy())
    training.initialize("numpy")
    assert training.as_model().rows_are_independent(x)


def _step(layer, optimizer, *inputs):
    return optimizer.minimize(ops.mean(ops.sin(layer(*inputs))), layer)
