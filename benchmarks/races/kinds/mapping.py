"""The uses of `vmap`: each sample's gradient, an ensemble of nets, and many small systems."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.races import peers
from benchmarks.races.race import Draw, Lineup, Way, Work, peer, race
from benchmarks.races.small_nets import NETS, SmallNet, channels_first, jax_logits, torch_logits
from veles_lite import grad, jit, ops, vmap
from veles_lite.units import SGD, Sequential, functional_call, weights_of

RATE = 0.05


def filled(net: SmallNet, x: np.ndarray, factor: float = 1.0) -> Sequential:
    network = Sequential(*net.layers())
    first = (array for pair in net.weights for array in pair)
    for array, values in zip(weights_of(network, x).values(), first, strict=True):
        array.write(factor * values)
    return network


def our_loss(network: Sequential, weights: Any, x: Any, y: Any) -> Any:
    return -ops.sum(ops.log_softmax(functional_call(network, weights, x)) * y) / len(x)


def torch_loss(torch: Any, weights: Any, x: Any, y: Any) -> Any:
    return -(torch_logits(torch, weights, x).log_softmax(1) * y).sum() / len(x)


def jax_loss(jax: Any, weights: Any, x: Any, y: Any) -> Any:
    return -(jax.nn.log_softmax(jax_logits(jax, weights, x)) * y).sum() / len(x)


def labelled(draw: Draw, net: SmallNet, count: int) -> tuple[np.ndarray, np.ndarray]:
    return net.samples(count), np.eye(net.classes, dtype=np.float32)[draw.integers(net.classes, count)]


def clipped_sums(each: list[Any]) -> list[Any]:
    """The sum of the samples' gradients, each cut to a norm of 1. It takes any library's arrays."""
    rows = [gradient.reshape(len(gradient), -1) for gradient in each]
    factors = sum((row * row).sum(1) for row in rows).clip(min=1.0) ** -0.5
    return [(factors[:, None] * row).sum(0) for row in rows]


def squared_norms(work: Work) -> np.ndarray:
    """They don't depend on a library's layout of the weights."""
    return np.array([np.square(total).sum() for total in work()])


def way_to_clip(work: Work, mode: str = "") -> Way:
    return Way(work, mode, partial(squared_norms, work))


@peer("PyTorch", "torch")
def clipping_in_torch(draw: Draw, net: SmallNet, x: np.ndarray, y: np.ndarray) -> Iterator[Way]:
    import torch

    weights, x = [tuple(map(torch.from_numpy, pair)) for pair in net.torch_weights()], channels_first(x)
    slope = torch.func.grad(lambda weights, x, y: torch_loss(torch, weights, x[None], y))

    def sums(x: Any, y: Any) -> list[Any]:
        return clipped_sums([each for pair in torch.vmap(slope, (None, 0, 0))(weights, x, y) for each in pair])

    def work(function: Callable[..., Any]) -> list[np.ndarray]:
        return [total.numpy() for total in function(torch.from_numpy(x), torch.from_numpy(y))]

    modes = {"torch.func": sums} | ({"compiled": torch.compile(sums)} if draw.options.torch_compile else {})
    for mode, function in modes.items():
        own = partial(work, function)
        yield from peers.on_torch_threads(own, mode, answer=partial(squared_norms, own))


@peer("JAX", "jax")
def clipping_in_jax(net: SmallNet, x: np.ndarray, y: np.ndarray) -> Iterator[Way]:
    jax = peers.import_jax()
    slopes = jax.vmap(jax.grad(lambda weights, x, y: jax_loss(jax, weights, x[None], y)), (None, 0, 0))
    sums = jax.jit(lambda *given: clipped_sums(jax.tree.leaves(slopes(*given))))
    weights = jax.device_put(net.weights)
    yield way_to_clip(lambda: [*map(np.asarray, sums(weights, x, y))], "jit")


@race(net=NETS)
def sample_gradients(draw: Draw, net: str) -> Lineup:
    small = SmallNet(draw, net)
    x, y = labelled(draw, small, draw.near(512 if net == "mlp" else 128))
    network = filled(small, x)
    weights = weights_of(network)
    slopes = vmap(grad(lambda weights, x, y: our_loss(network, weights, x[None], y)), (None, 0, 0))
    sums = jit(lambda x, y: clipped_sums([*slopes(weights, x, y).values()]), device="cpu")
    rivals = [clipping_in_torch(draw, small, x, y), clipping_in_jax(small, x, y)]
    job = f"The gradients of {len(x)} samples, each clipped, and summed, of {small}"
    return Lineup(job, way_to_clip(lambda: [*map(np.asarray, sums(x, y))]), rivals)


def third_loss(step: Work) -> float:
    return [step() for _ in range(3)][-1]


def stacked(weights: list[Any], factors: np.ndarray) -> list[Any]:
    return [tuple(np.multiply.outer(factors, array) for array in pair) for pair in weights]


@peer("PyTorch", "torch")
def ensemble_in_torch(net: SmallNet, factors: np.ndarray, x: np.ndarray, y: np.ndarray) -> Iterator[Way]:
    import torch

    losses, x = torch.vmap(partial(torch_loss, torch), (0, None, None)), channels_first(x)

    def step(weights: list[Any], optimizer: Any) -> float:
        optimizer.zero_grad()
        (loss := losses(weights, torch.from_numpy(x), torch.from_numpy(y)).sum()).backward()
        optimizer.step()
        return loss.item()

    for threads in peers.THREADS:
        pairs = stacked(net.torch_weights(), factors)
        weights = [[torch.tensor(array, requires_grad=True) for array in pair] for pair in pairs]
        work = partial(step, weights, torch.optim.SGD([array for pair in weights for array in pair], RATE))
        yield from peers.on_torch_threads(work, "torch.func", [threads], partial(third_loss, work))


@peer("JAX", "jax")
def ensemble_in_jax(net: SmallNet, factors: np.ndarray, x: np.ndarray, y: np.ndarray) -> Iterator[Way]:
    jax = peers.import_jax()

    def member_step(x: Any, y: Any, weights: Any) -> tuple[Any, Any]:
        loss, slopes = jax.value_and_grad(partial(jax_loss, jax))(weights, x, y)
        return loss, jax.tree.map(lambda own, slope: own - RATE * slope, weights, slopes)

    def way(mode: str, for_all: Callable[..., Any]) -> Way:
        weights = jax.device_put(stacked(net.weights, factors))
        update = jax.jit(lambda weights, x, y: for_all(partial(member_step, x, y), weights), donate_argnums=0)

        def step() -> float:
            nonlocal weights
            losses, weights = update(weights, x, y)
            return float(np.asarray(losses).sum())

        return Way(step, mode, partial(third_loss, step))

    yield way("vmap", lambda function, weights: jax.vmap(function)(weights))
    yield way("lax.map", jax.lax.map)


@race(net=NETS)
def ensemble(draw: Draw, net: str) -> Lineup:
    small = SmallNet(draw, net)
    factors = np.linspace(0.8, 1.2, draw.near(32 if net == "mlp" else 8), dtype=np.float32)
    x, y = labelled(draw, small, draw.near(64))
    networks = [filled(small, x, factor) for factor in factors]
    weights, optimizer = weights_of(networks), SGD(RATE)
    losses = vmap(partial(our_loss, networks[0]), (0, None, None))
    learn = jit(lambda x, y: optimizer.minimize(losses(weights, x, y).sum(), weights), device="cpu")

    def step() -> float:
        return float(learn(x, y))

    rivals = [ensemble_in_torch(small, factors, x, y), ensemble_in_jax(small, factors, x, y)]
    job = f"A step of SGD on {len(x)} samples, for {len(factors)} nets of {small}"
    return Lineup(job, Way(step, answer=partial(third_loss, step)), rivals)


@race()
def small_systems(draw: Draw) -> Lineup:
    count, size, steps = draw.near(1000), draw.between(2, 6), draw.near(100)
    given = draw.floats(count, size, size), draw.floats(count, size)

    def last_state(scan: Callable[..., Any], tanh: Callable[[Any], Any], matrix: Any, first: Any) -> Any:
        return scan(lambda x, _: (x + 0.01 * tanh(matrix @ x), None), first, length=steps)[0]

    def in_jax(jax: Any, *arrays: Any) -> Any:
        return jax.vmap(partial(last_state, jax.lax.scan, jax.numpy.tanh))(*arrays)

    ours = jit(vmap(partial(last_state, ops.scan, ops.tanh)), device="cpu")
    job = f"{steps} Euler steps of {count:,} systems of {size} equations, each with its own matrix"
    return Lineup(job, lambda: np.asarray(ours(*given)), [peers.jax(in_jax, *given)])
