"""Whole networks through the table: PyTorch's values and gradients, and the kernels of our own layers."""

import collections

import pytest
import torch
from torch import nn

from tests.backends import open_backend
from tests.torch import twins
from tests.torch.cases import check, module_case
from tests.torch.models import MODELS, built

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_nothing_is_left_to_pytorch(name, training):
    case = built(name)
    check(module_case(case.module.train(training), *case.inputs))


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_language_model_with_its_own_loss(name):
    case = built(name)
    tokens, mask = case.inputs
    labels = torch.where(mask > 0, tokens, -100)
    check(module_case(case.module.inner, input_ids=tokens, attention_mask=mask, labels=labels, use_cache=False))


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_gradients_pass_through_the_first_and_the_last_memory(kind):
    first = [torch.randn(4, 3, 6, requires_grad=True) for _ in range(2)]
    module, x = kind(5, 6, num_layers=2, bidirectional=True), torch.randn(4, 3, 5, requires_grad=True)
    check(module_case(module, x, (*first,) if kind is nn.LSTM else first[0]), open_backend("cpu"))


@pytest.mark.parametrize("name", ["cnn", "resnet", "unet", "separable"])
def test_a_step_launches_what_the_same_network_in_our_layers_does(name):
    *steps, x = twins.steps(name, open_backend("cpu"))
    imported, native = (
        collections.Counter("generated" if "generated" in launch.file else launch.file for launch in launches)
        for launches in (twins.launches(step, x) for step in steps)
    )
    assert imported == native
