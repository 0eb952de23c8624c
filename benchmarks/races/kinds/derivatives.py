"""Training steps whose loss holds a gradient: physics-informed nets, and a Wasserstein critic's gradient penalty."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.races import peers, steps
from benchmarks.races.race import Draw, Lineup, Target, Way, peer, race
from veles_lite import grad, jit
from veles_lite import units as u

_RATE, _LEAK, _VISCOSITY = 1e-4, 0.2, 0.01 / np.pi
Function = Callable[[Any], Any]
Weights = list[tuple[np.ndarray, np.ndarray]]


class Calculus(NamedTuple):
    """A library's ways to differentiate a net, which treats each row of x by itself."""

    slopes: Callable[[Function, Any], tuple[Any, Any]]
    """From the net and x: its output, and the gradient by x."""
    partials: Callable[[Function, Any, Sequence[int]], tuple[Any, list[Any], list[Any]]]
    """From the net, x and some of its columns: the output, the derivatives by all columns, and the second by those."""


Loss = Callable[..., Any]
"""Takes a `Calculus`, a net and a batch's arrays."""


def _burgers(calculus: Calculus, net: Function, inside: Any, border: Any, given: Any) -> Any:
    value, (by_x, by_t), (by_xx,) = calculus.partials(net, inside, [0])
    return ((by_t + value * by_x - _VISCOSITY * by_xx) ** 2).mean() + ((net(border) - given) ** 2).mean()


def _poisson(calculus: Calculus, net: Function, inside: Any, border: Any, given: Any) -> Any:
    _, _, (by_xx, by_yy) = calculus.partials(net, inside, [0, 1])
    return ((by_xx + by_yy - inside[:, 0] * inside[:, 1]) ** 2).mean() + ((net(border) - given) ** 2).mean()


def _penalized(calculus: Calculus, net: Function, real: Any, fake: Any, share: Any) -> Any:
    _, slopes = calculus.slopes(net, fake + share * (real - fake))
    norms = (slopes**2).sum(tuple(range(1, real.ndim))) ** 0.5
    return net(fake).mean() - net(real).mean() + 10 * ((norms - 1) ** 2).mean()


def _by_transforms(grad: Callable[[Function], Function]) -> Calculus:
    """For our `grad` or JAX's."""

    def slopes(net: Function, x: Any) -> tuple[Any, Any]:
        return net(x), grad(lambda x: net(x).sum())(x)

    def partials(net: Function, x: Any, twice: Sequence[int]) -> Any:
        value, first = slopes(net, x)
        second = [grad(lambda x, axis=axis: slopes(net, x)[1][:, axis].sum())(x)[:, axis] for axis in twice]
        return value, [first[:, 0], first[:, 1]], second

    return Calculus(slopes, partials)


def _first_losses(step: Callable[[], float]) -> list[float]:
    return [step() for _ in range(5)]


def _ours(net: u.Sequential, loss: Loss, batch: Sequence[np.ndarray]) -> Way:
    optimizer, calculus = u.Adam(_RATE), _by_transforms(grad)
    learn = jit(lambda *batch: optimizer.minimize(loss(calculus, lambda x: net(x)[:, 0], *batch), net), device="cpu")

    def step() -> float:
        return float(learn(*batch))

    return Way(step, answer=partial(_first_losses, step))


@peer("JAX", "jax")
def _jax(weights: Weights, activation: str, loss: Loss, batch: Sequence[np.ndarray]) -> Iterator[Way]:
    jax = peers.import_jax()
    activate = jax.numpy.tanh if activation == "tanh" else partial(jax.nn.leaky_relu, negative_slope=_LEAK)

    def net(weights: Any, x: Any) -> Any:
        for matrix, bias in weights[:-1]:
            if matrix.ndim == 4:
                x = jax.lax.conv_general_dilated(x, matrix, (2, 2), [(1, 1)] * 2, None, None, ("NHWC", "HWIO", "NHWC"))
            else:
                x = x @ matrix
            x = activate(x + bias)
        return (x.reshape(len(x), -1) @ weights[-1][0] + weights[-1][1])[:, 0]

    def forward_partials(net: Function, x: Any, twice: Sequence[int]) -> Any:
        def along(axis: int, function: Function) -> Function:
            return lambda x: jax.jvp(function, (x,), (jax.numpy.zeros_like(x).at[:, axis].set(1),))[1]

        return net(x), [along(axis, net)(x) for axis in (0, 1)], [along(axis, along(axis, net))(x) for axis in twice]

    def way(mode: str, calculus: Calculus) -> Way:
        def learn(state: Any, *batch: Any) -> Any:
            return steps.jax_adam_step(jax, _RATE, state, lambda own: loss(calculus, partial(net, own), *batch))

        compiled, state = jax.jit(learn, donate_argnums=0), steps.jax_adam_state(jax, weights)
        on_device = jax.device_put(batch)

        def step() -> float:
            nonlocal state
            state, value = compiled(state, *on_device)
            return float(value)

        return Way(step, mode, partial(_first_losses, step))

    yield way("jit", reverse := _by_transforms(jax.grad))
    if loss is not _penalized:
        yield way("jit, forward mode", reverse._replace(partials=forward_partials))


@peer("PyTorch", "torch")
def _pytorch(weights: Weights, activation: str, loss: Loss, batch: Sequence[np.ndarray]) -> Iterator[Way]:
    """torch.compile doesn't take a second backward pass."""
    import torch
    from torch.nn import functional

    activate = torch.tanh if activation == "tanh" else partial(functional.leaky_relu, negative_slope=_LEAK)

    def net(weights: Any, x: Any) -> Any:
        for matrix, bias in weights[:-1]:
            x = activate(functional.conv2d(x, matrix, bias, 2, 1) if matrix.ndim == 4 else torch.addmm(bias, x, matrix))
        rows = (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).flatten(1)
        return torch.addmm(weights[-1][1], rows, weights[-1][0])[:, 0]

    def by(x: Any, y: Any) -> Any:
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0]

    def slopes(net: Function, x: Any) -> tuple[Any, Any]:
        value = net(x := x.detach().requires_grad_())
        return value, by(x, value)

    def partials(net: Function, x: Any, twice: Sequence[int]) -> Any:
        value = net(x := x.detach().requires_grad_())
        first = by(x, value).unbind(1)
        return value, first, [by(x, first[axis])[:, axis] for axis in twice]

    def ways(mode: str, threads: int) -> Iterator[Way]:
        def tensor(values: np.ndarray, axes: tuple[int, ...]) -> Any:
            if values.ndim < 4:
                return torch.tensor(values)
            layout = torch.channels_last if mode == "channels_last" else torch.contiguous_format
            return torch.tensor(values).permute(axes).contiguous(memory_format=layout)

        own = [[tensor(values, (3, 2, 0, 1)).requires_grad_() for values in pair] for pair in weights]
        tensors = [tensor(values, (0, 3, 1, 2)) for values in batch]
        optimizer = torch.optim.Adam([values for pair in own for values in pair], _RATE, fused=True)

        @torch.enable_grad()
        def step() -> float:
            optimizer.zero_grad()
            (value := loss(Calculus(slopes, partials), partial(net, own), *tensors)).backward()
            optimizer.step()
            return value.item()

        return peers.on_torch_threads(step, mode, [threads], partial(_first_losses, step))

    if batch[0].ndim == 4:
        for mode in "eager", "channels_last":
            yield from ways(mode, peers.CORES)
    else:
        for threads in peers.THREADS:
            yield from ways("eager", threads)


def _lineup(job: str, hidden: list[u.Layer], activation: str, loss: Loss, batch: Sequence[np.ndarray]) -> Lineup:
    layers: list[u.Layer] = []
    for layer in hidden:
        layers += [layer, u.Tanh() if activation == "tanh" else u.LeakyRelu(_LEAK)]
    net = u.Sequential(*layers, last := u.FullyConnected(1))
    jit(lambda x: net(x), device="numpy")(batch[0][:1])  # makes the weights
    weights = [(layer.weights.read(), layer.bias.read()) for layer in (*hidden, last)]
    rivals = [rival(weights, activation, loss, batch) for rival in (_jax, _pytorch)]
    return Lineup(job, _ours(net, loss, batch), rivals, tolerance=2e-3)


@race(Target(1.5), equation=["burgers", "poisson"])
def physics_informed(draw: Draw, equation: str) -> Lineup:
    points, width, depth = draw.near(4000), draw.between(20, 64), draw.between(3, 6)
    inside, border = (draw.random.uniform(-1, 1, (count, 2)).astype(np.float32) for count in (points, points // 16))
    job = f"{points:,} points, through {depth} layers of {width}"
    hidden = [u.FullyConnected(width) for _ in range(depth)]
    loss = _burgers if equation == "burgers" else _poisson
    return _lineup(job, hidden, "tanh", loss, (inside, border, np.sin(3 * border[:, 0])))


@race(Target(1.5), critic=["dense", "conv"])
def gradient_penalty(draw: Draw, critic: str) -> Lineup:
    count, side = draw.near(64), draw.near(32, step=4)
    if critic == "dense":
        sample, widths = (side * side,), [draw.near(512), draw.near(256)]
        hidden = [u.FullyConnected(width) for width in widths]
    else:
        sample, widths = (side, side, 3), [draw.near(size, step=8) for size in (32, 64, 128)]
        hidden = [u.Conv(width, 4, stride=2, padding=1) for width in widths]
    share = draw.random.random((count, *[1] * len(sample)), np.float32)
    job = f"{count} of {' → '.join(['×'.join(map(str, sample)), *map(str, widths)])} → 1"
    return _lineup(job, hidden, "leaky", _penalized, (draw.floats(count, *sample), draw.floats(count, *sample), share))
