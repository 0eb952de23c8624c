"""Gradients through `ops.scan`, from numpy to numpy. Each step is written once, for any library's `xp`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks.races import peers
from benchmarks.races.race import Draw, Lineup, Target, Way, peer, race
from veles_lite import grad, jit, ops

SIZES = "small", "large"
Loss = Callable[..., Any]
"""It takes a library's namespace, its scan, and the arrays."""


def _joined(gradients: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.asarray(gradient).ravel() for gradient in gradients])


@peer("JAX", "jax")
def _jax(loss: Loss, arrays: Sequence[np.ndarray], count: int) -> Iterator[Way]:
    jax = peers.import_jax()

    def scan(mode: str, step: Any, carry: Any, xs: Any = None, length: int | None = None) -> Any:
        step = jax.checkpoint(step, prevent_cse=False) if mode == "checkpoint" else step
        return jax.lax.scan(step, carry, xs, length, unroll=4 if mode == "unrolled" else 1)

    for mode in ("scan", "unrolled", "checkpoint"):
        compiled = jax.jit(jax.grad(partial(loss, jax.numpy, partial(scan, mode)), range(count)))
        yield Way(lambda compiled=compiled: _joined(compiled(*arrays)), mode)


@peer("PyTorch", "torch")
def _pytorch(loss: Loss, arrays: Sequence[np.ndarray], count: int) -> Iterator[Way]:
    import torch

    def scan(step: Any, carry: Any, xs: Any = None, length: int = 0) -> Any:
        ys = []
        for x in [None] * length if xs is None else xs.unbind():
            carry, y = step(carry, x)
            ys.append(y)
        return carry, None if ys[0] is None else torch.stack(ys)

    def work() -> np.ndarray:
        tensors = [torch.from_numpy(array).requires_grad_(place < count) for place, array in enumerate(arrays)]
        with torch.enable_grad():
            return _joined(torch.autograd.grad(loss(torch, scan, *tensors), tensors[:count]))

    yield from peers.on_torch_threads(work, "eager")


def _lineup(job: str, loss: Loss, variables: Sequence[np.ndarray], *data: np.ndarray) -> Lineup:
    arrays, count = [*variables, *data], len(variables)
    ours = jit(grad(partial(loss, ops, ops.scan), range(count)), device="cpu")
    rivals = [_jax(loss, arrays, count), _pytorch(loss, arrays, count)]
    return Lineup(job, lambda: _joined(ours(*arrays)), rivals, tolerance=1e-3)


def _sigmoid(xp: Any, x: Any) -> Any:
    return xp.sigmoid(x) if hasattr(xp, "sigmoid") else peers.import_jax().nn.sigmoid(x)


def _gated(xp: Any, scan: Any, w: Any, u: Any, bias: Any, x: Any, target: Any) -> Any:
    """An LSTM whose input gate is what its forget gate leaves."""
    width = u.shape[0]

    def step(memory: Any, x: Any) -> Any:
        output, cell = memory
        sums = x @ w + output @ u + bias
        keep, shown = _sigmoid(xp, sums[:, :width]), _sigmoid(xp, sums[:, width : 2 * width])
        cell = keep * cell + (1 - keep) * xp.tanh(sums[:, 2 * width :])
        output = shown * xp.tanh(cell)
        return (output, cell), output

    _, outputs = scan(step, (xp.zeros_like(target), xp.zeros_like(target)), x)
    return xp.mean((outputs - target) ** 2)


def _leaky(xp: Any, scan: Any, w: Any, u: Any, bias: Any, x: Any, target: Any) -> Any:
    """A leaky integrator, of which only the last state counts."""

    def step(state: Any, x: Any) -> Any:
        return 0.9 * state + 0.1 * xp.tanh(x @ w + state @ u + bias), None

    return xp.mean((scan(step, xp.zeros_like(target), x)[0] - target) ** 2)


@race(Target(1.5), kind=["gated", "leaky"], size=SIZES)
def own_cell(draw: Draw, kind: str, size: str) -> Lineup:
    batch, inputs, width = (draw.near(n, 4) for n in ((16, 12, 48) if size == "small" else (64, 48, 160)))
    columns = width * (3 if kind == "gated" else 1)
    weights = [draw.floats(rows, columns) / np.float32(rows**0.5) for rows in (inputs, width)]
    data = draw.floats(200, batch, inputs), draw.floats(batch, width)
    job = f"200 steps, batch {batch}, {inputs} inputs, width {width}"
    return _lineup(job, _gated if kind == "gated" else _leaky, [*weights, draw.floats(columns)], *data)


def _laplacian(xp: Any, u: Any) -> Any:
    return xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u


def _wave(steps: int, xp: Any, scan: Any, speed: Any, start: Any) -> Any:
    """As in seismic inversion, the gradient is that of the speed at each place."""

    def step(fields: Any, _: None) -> Any:
        now, before = fields
        return (2 * now - before + speed * _laplacian(xp, now), now), None

    return xp.mean(scan(step, (start, start), length=steps)[0][0] ** 2)


def _reaction(steps: int, xp: Any, scan: Any, start: Any, rates: Any) -> Any:
    """Gray and Scott's, by its first state and its four rates."""

    def step(fields: Any, _: None) -> Any:
        u, v = fields
        reacting = u * v * v
        u = u + rates[0] * _laplacian(xp, u) - reacting + rates[2] * (1 - u)
        return (u, v + rates[1] * _laplacian(xp, v) + reacting - (rates[2] + rates[3]) * v), None

    return xp.mean(scan(step, (1 - start, start), length=steps)[0][1] ** 2)


@race(Target(1.5), kind=["wave", "reaction"], size=SIZES)
def simulation(draw: Draw, kind: str, size: str) -> Lineup:
    rows, columns, steps = (draw.near(n) for n in ((64, 64, 2000) if size == "small" else (256, 256, 400)))
    field = draw.random.random((rows, columns), np.float32)
    job = f"{rows}×{columns}, {steps} steps"
    if kind == "wave":
        return _lineup(job, partial(_wave, steps), [0.1 + 0.1 * field], draw.floats(rows, columns))
    return _lineup(job, partial(_reaction, steps), [0.2 + 0.1 * field, np.float32([0.16, 0.08, 0.06, 0.05])])
