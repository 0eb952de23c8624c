"""Training steps: a shuffled batch, forward, the loss, backward and Adam."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.races import peers
from benchmarks.races.race import Draw, Lineup, Target, Way, peer, race
from benchmarks.races.small_nets import SmallNet, jax_logits
from veles_lite.units import Adam, Dataset, SoftmaxCrossEntropy, Training

_RATE = 1e-3


def jax_adam_step(jax: Any, state: Any, x: Any, y: Any) -> tuple[Any, Any]:
    def loss_of(weights: Any) -> Any:
        logits = jax_logits(jax, weights, x)
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(y, logits.shape[1])).sum(1).mean()

    weights, means, squares, count = state
    loss, gradients = jax.value_and_grad(loss_of)(weights)
    count, each = count + 1, jax.tree.map
    means = each(lambda mean, gradient: 0.9 * mean + 0.1 * gradient, means, gradients)
    squares = each(lambda square, gradient: 0.999 * square + 0.001 * gradient**2, squares, gradients)
    rate, correction = _RATE / (1 - 0.9**count), 1 / (1 - 0.999**count)
    weights = each(lambda w, m, s: w - rate * m / (jax.numpy.sqrt(s * correction) + 1e-8), weights, means, squares)
    return (weights, means, squares, count), loss


def jax_first_state(jax: Any, net: SmallNet) -> Any:
    zeros = partial(jax.tree.map, jax.numpy.zeros_like, net.weights)
    return jax.tree.map(jax.numpy.array, net.weights), zeros(), zeros(), jax.numpy.zeros(())


@peer("JAX", "jax")
def jax_scan(net: SmallNet, x: np.ndarray, y: np.ndarray, batch: int) -> Iterator[Way]:
    jax, random = peers.import_jax(), np.random.default_rng(0)
    first, data = jax_first_state(jax, net), jax.device_put((x, y))

    @jax.jit
    def epoch(state: Any, x: Any, y: Any, order: Any) -> Any:
        return jax.lax.scan(lambda state, rows: jax_adam_step(jax, state, x[rows], y[rows]), state, order)

    def mean_loss(order: np.ndarray) -> float:
        _, losses = epoch(first, *data, order.astype(np.int32).reshape(-1, batch))
        return float(np.mean(np.asarray(losses)))

    yield Way(lambda: mean_loss(random.permutation(len(x))), "scan", lambda: mean_loss(np.arange(len(x))))


def labelled(draw: Draw, net: SmallNet, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Samples whose classes can be learned."""
    x = net.samples(count)
    return x, (x.reshape(count, -1) @ draw.floats(x[0].size, net.classes)).argmax(axis=1).astype(np.int32)


@race(Target(1.5, "JAX"))
def tiny_mlp(draw: Draw) -> Lineup:
    net, batch, steps = SmallNet(draw, "mlp"), draw.between(16, 64), draw.near(2000)
    x, y = labelled(draw, net, batch * steps)

    def initialized(shuffle: bool) -> Training:
        data, layers = Dataset((x, y), (x[:batch], y[:batch])), net.layers()
        training = Training(
            data, layers, SoftmaxCrossEntropy(), Adam(_RATE), epochs=1, batch_size=batch, shuffle=shuffle
        )
        training.initialize("cpu")
        net.fill(layers)
        return training

    def mean_loss_in_order() -> float:
        (training := initialized(shuffle=False)).run()
        return training.decision.history[-1]["train_loss"]

    ours = Way(initialized(shuffle=True).run, answer=mean_loss_in_order)
    job = f"`Training`, each of {steps:,} steps on {batch} of {net}"
    return Lineup(job, ours, [jax_scan(net, x, y, batch)], per=steps, tolerance=2e-3)
