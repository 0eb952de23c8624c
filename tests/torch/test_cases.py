"""A seeded sample of PyTorch's own cases. `python -m tests.torch.cases` runs them all."""

import random
from unittest import mock

import pytest
import torch

from tests.torch import cases
from veles_lite import ops
from veles_lite.torch.operators.table import OPERATORS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def verdicts(names, device="numpy", dtype=torch.float32, most=2):
    families = cases.families(dtype)
    chosen = random.Random(0).sample(sorted(families), names) if isinstance(names, int) else names or families
    found = [(name, *outcome) for name in chosen for outcome in cases.outcomes(families[name], device, most)]
    assert [outcome for outcome in found if outcome[1] == "wrong"] == []
    return [verdict for _, verdict, _ in found if verdict != "dynamic"]


@pytest.mark.parametrize(
    ("names", "device", "dtype"),
    [
        (200, "numpy", torch.float32),
        (60, "numpy", torch.int64),
        (20, "cpu", torch.float32),
        pytest.param(None, "numpy", torch.float32, marks=pytest.mark.sweep),
    ],
)
def test_most_cases_run_here_and_none_is_wrong(names, device, dtype):
    found = verdicts(names, device, dtype)
    assert found.count("right") >= (0.85 if names is None else 0.75) * len(found) > 0


@pytest.mark.parametrize("fault", [ops.sin, lambda x: ops.stop_gradient(ops.tanh(x))])
def test_a_wrong_value_or_gradient_would_be_found(fault):
    with mock.patch.dict(OPERATORS, tanh=fault), pytest.raises(AssertionError, match="wrong"):
        verdicts(["tanh"])
