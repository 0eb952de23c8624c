"""Attention alone, beside each backend of PyTorch's scaled_dot_product_attention: steps for gpu_steps.py.

Both sides replay a CUDA graph of several calls. Our operands are float32 in every precision, and PyTorch's are bfloat16
in that one.
"""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from veles_lite import Array, Device, grad, jit, open_device, ops
from veles_lite.kernels.program import Program
from veles_lite.testing import assert_close
from veles_lite.transforms.function import Function

Makers = dict[tuple[str, str], Callable[[], Callable[[], float]]]
_TOLERANCES = {"float32": 1e-4, "tf32": 4e-3, "bfloat16": 4e-2}
# Only the composed one ever multiplies in plain TF32, and two take no float32 at all.
_BACKENDS = {
    "float32": ["EFFICIENT_ATTENTION", "MATH"],
    "tf32": ["EFFICIENT_ATTENTION", "MATH"],
    "bfloat16": ["EFFICIENT_ATTENTION", "FLASH_ATTENTION", "CUDNN_ATTENTION"],
}
_CALLS, _REPLAYS = 10, 3


@dataclass(frozen=True)
class Case:
    batch: int
    heads: int
    queries: int
    keys: int
    head_dim: int
    causal: bool = False
    backward: bool = False
    """Whether the three gradients follow the forward pass."""

    def operands(self) -> list[np.ndarray]:
        """q, k, v and the result's gradient, as (batch, time, heads, head_dim), which is how projections leave them."""
        rng, times = np.random.default_rng(0), (self.queries, self.keys, self.keys, self.queries)
        return [rng.standard_normal((self.batch, steps, self.heads, self.head_dim), np.float32) for steps in times]


_SIZES = {
    "32x16": Case(256, 8, 32, 32, 16),
    "128x32": Case(16, 4, 128, 128, 32, causal=True),
    "150x20": Case(11, 5, 150, 150, 20, causal=True),
    "197x64": Case(32, 12, 197, 197, 64),
    "1024x64": Case(4, 12, 1024, 1024, 64, causal=True),
    "2048x128": Case(1, 16, 2048, 2048, 128, causal=True),
    "512x256": Case(4, 8, 512, 512, 256),
}
ATTENTIONS = {
    **{f"attention-{size}": case for size, case in _SIZES.items()},
    **{f"attention-{size}-backward": replace(case, backward=True) for size, case in _SIZES.items()},
    "attention-decoding-1024x64": Case(1, 12, 1, 1024, 64),
    "attention-decoding-8192x128": Case(1, 32, 1, 8192, 128),
}
"""By their length and their head's size."""


def compiled(case: Case, device: Device, precision: str) -> Function:
    def attend(q: ops.Value, k: ops.Value, v: ops.Value) -> ops.Value:
        return ops.attention(*(x.swapaxes(1, 2) for x in (q, k, v)), causal=case.causal).swapaxes(1, 2)

    def work(q: ops.Value, k: ops.Value, v: ops.Value, dy: ops.Value) -> tuple[ops.Value, ...]:
        if case.backward:
            return grad(lambda *qkv: ops.sum(attend(*qkv) * dy), argnums=(0, 1, 2))(q, k, v)
        return (attend(q, k, v),)

    return jit(work, device=device, precision=precision)


def attention(name: str, rehearsal: bool, peers: str | None) -> tuple[Makers, Makers]:
    case, device, results = ATTENTIONS[name], open_device("cuda"), {}
    if rehearsal:
        case = replace(case, batch=1, heads=1, queries=min(case.queries, 9), keys=9, head_dim=8)
    if device.tuning:
        device.tuning.seconds = math.inf  # as after a few runs
    operands = case.operands()

    def ours(precision: str) -> Callable[[], float]:
        function = compiled(case, device, precision)
        results[precision] = [*map(np.asarray, function(*map(Array, operands)))]
        (program,) = function.programs
        launches = [launch for step in program.executable.steps(0) for launch in step.launches]
        calls = Program(device, lambda _: [launch for _ in range(_CALLS) for launch in launches])
        return partial(_seconds_a_call, calls.run, device.synchronize)

    own = {(precision, "veles-lite"): partial(ours, precision) for precision in _BACKENDS}
    if peers is None:
        return own, {}
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    from benchmarks.torch_training import captured

    place = torch.device("cpu" if rehearsal else "cuda")

    def peer(precision: str, backend: str) -> Callable[[], float]:
        dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        *qkv, dy = (torch.tensor(x, device=place).to(dtype).transpose(1, 2) for x in operands)
        qkv = [x.requires_grad_(case.backward) for x in qkv]

        def call() -> tuple[torch.Tensor, ...]:
            with sdpa_kernel(getattr(SDPBackend, "MATH" if rehearsal else backend)):
                y = torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=case.causal)
            return torch.autograd.grad(y, qkv, dy) if case.backward else (y,)

        for actual, expected in zip(results[precision], call(), strict=True):
            assert_close(actual, expected.transpose(1, 2).float().numpy(force=True), name, _TOLERANCES[precision])
        graph = cache(partial(captured, lambda: [call() for _ in range(_CALLS)], place))
        return lambda: _seconds_a_call(graph(), (lambda: None) if rehearsal else torch.cuda.synchronize)

    modes = itertools.chain(*(itertools.product([precision], names) for precision, names in _BACKENDS.items()))
    return own, {(precision, backend.lower()): partial(peer, precision, backend) for precision, backend in modes}


def _seconds_a_call(replay: Callable[[], object], synchronize: Callable[[], None]) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(_REPLAYS):
        replay()
    synchronize()
    return (time.perf_counter() - start) / _REPLAYS / _CALLS
