"""From fx graphs to plain data."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from veles_lite import BadFormatError, grad, jit
from veles_lite.torch.graphs import refusal, translated
from veles_lite.torch.replay import Graph, Ref, Step, replay


def before_autograd(function, *tensors, mode="fake"):
    return make_fx(function, pre_dispatch=True, tracing_mode=mode)(*tensors)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.clone().add_(1), "add_ in place"),
        (lambda x: x.half(), "to with float16"),
        (lambda x: torch.linalg.svdvals(x), "linalg_svdvals through _linalg_svd"),
        (lambda x: x[1:].as_strided((2,), (1,)), "as_strided on a view"),
        (lambda x: F.batch_norm(x, x[0], x[1], training=True), "in place"),
        (lambda x: x.scatter_reduce(0, x.long(), x, "prod"), "scatter_reduce with the reduction prod"),
    ],
)
def test_a_refusal_says_why(function, reason):
    module = before_autograd(function, torch.ones(3, 3))
    (found,) = filter(None, map(refusal, module.graph.nodes))
    assert reason in found
    with pytest.raises(BadFormatError, match=reason):
        translated(module)


def test_a_decomposition_for_symbolic_sizes_serves_others():
    def function(x):
        return F.smooth_l1_loss(x, x.flip(0))

    graph, x = translated(before_autograd(function, torch.ones(3, 4), mode="symbolic")), torch.randn(5, 2)
    assert any(step.body for step in graph.steps)
    np.testing.assert_allclose(jit(lambda x: replay(graph, [x]), device="numpy")(x.numpy()), function(x), rtol=1e-6)


def test_a_sparse_embedding_keeps_its_padding_row():
    table = torch.ones(3, 2)
    module = before_autograd(lambda table, at: F.embedding(at, table, 1, sparse=True), table, torch.arange(3))
    graph = translated(module)
    slope = jit(grad(lambda table: replay(graph, [table, np.arange(3)]).sum()), device="numpy")(table.numpy())
    assert np.asarray(slope).tolist() == [[1, 1], [0, 0], [1, 1]]


@pytest.mark.parametrize(("name", "args"), [("mul", [[0], 10**12]), ("pow", [10, 10**12])])
def test_arithmetic_on_sizes_cant_fill_the_memory(name, args):
    with pytest.raises(BadFormatError):
        replay(Graph([], [Step("size", f"python::{name}", args, {}, None)], Ref("size")), [])


def test_replaying_needs_no_pytorch():
    code = "import sys, veles_lite.torch.replay; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
