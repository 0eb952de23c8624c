"""Training steps as ways to do a job. The answer is the mean loss of a first epoch in order, from the same weights."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks.races import peers
from benchmarks.races.race import Draw, Timed, UnavailableError, Way, peer, timed
from benchmarks.races.small_nets import jax_logits
from veles_lite import Device, VelesError
from veles_lite.benchmark import Net, step_seconds
from veles_lite.units import Dataset, Training, load_dataset
from veles_lite.workflows.fashion_vae import Latent


@cache
def fashion_mnist() -> Dataset:
    try:
        return load_dataset("fashion-mnist")
    except VelesError as error:
        raise UnavailableError(str(error)) from error


def initialized(net: Net, device: Device | str = "cpu", precision: str = "float32") -> Training:
    training = net.training(fashion_mnist().train)
    training.precision = precision
    training.initialize(device)
    return training


def _answer(training: Training, train_in_order: Callable[[], float], evaluate: Callable[[], float]) -> float:
    """A VAE trains on noise that each side draws for itself, so its answer is the loss before training."""
    if not any(isinstance(layer, Latent) for layer in training.layers):
        return train_in_order()
    loss = evaluate()
    train_in_order()  # warms up
    return loss


def ours(training: Training, mode: str = "") -> Way:
    def mean_loss_in_order() -> float:
        training.loader.shuffle = False
        training.run()
        training.loader.shuffle = True
        return training.decision.history[-1]["train_loss"]

    def first_batch_loss() -> float:
        return training.evaluate(training.data.train.take(slice(training.batch_size))).loss

    answer = partial(_answer, training, mean_loss_in_order, first_batch_loss)
    return Way(lambda: Timed(None, step_seconds(training)), mode, answer)


@peer("PyTorch", "torch")
def pytorch(
    draw: Draw,
    training: Training,
    threads: Sequence[int] = peers.ALL_CORES,
    autocast: bool = False,
    targets: np.ndarray | None = None,
) -> Iterator[Way]:
    """`targets` stand in for the training's own."""
    import torch

    from benchmarks.torch_training import TorchTraining

    modes = ["default", "channels_last"] if np.ndim(training.data.train.x) == 4 else ["default"]
    for mode in [*modes, "compile"] if draw.options.torch_compile else modes:
        for count in threads:
            twin = TorchTraining(training, mode, autocast=autocast)
            if targets is not None:
                twin.y = torch.tensor(targets).long()
            label = f"{mode}, autocast" if autocast else mode
            answer = partial(_answer, training, twin.mean_loss_in_order, twin.first_batch_loss)
            yield from peers.on_torch_threads(partial(_timed_epoch, twin), label, [count], answer)


def _timed_epoch(twin: Any) -> Timed:
    return Timed(None, twin.step_seconds())


@peer("JAX", "jax")
def jax_scan(training: Training) -> Iterator[Way]:
    """For dense layers with ReLU between them, and Adam. One call takes all the steps of an epoch."""
    jax, random, batch = peers.import_jax(), np.random.default_rng(0), training.batch_size
    weights = [(layer.weights.read(), layer.bias.read()) for layer in training.layers if layer.parameters()]
    first = jax_adam_state(jax, weights)
    x, y = (jax.device_put(np.asarray(side)) for side in training.data.train)
    step = partial(_adam_step, jax, training.optimizer.rate_at(0))

    @partial(jax.jit, static_argnames="gather_first")
    def losses(state: Any, x: Any, y: Any, order: Any, gather_first: bool) -> Any:
        if gather_first:
            return jax.lax.scan(lambda state, pair: step(state, *pair), state, (x[order], y[order]))[1]
        return jax.lax.scan(lambda state, rows: step(state, x[rows], y[rows]), state, order)[1]

    def mean_loss(order: np.ndarray, gather_first: bool) -> float:
        return float(np.mean(np.asarray(losses(first, x, y, order.astype(np.int32).reshape(-1, batch), gather_first))))

    def shuffled_epoch(gather_first: bool) -> Timed:
        return timed(lambda: mean_loss(random.permutation(len(x)), gather_first), per=len(x) // batch)

    for mode, gather_first in ("scan", False), ("scan, gathered first", True):
        yield Way(partial(shuffled_epoch, gather_first), mode, partial(mean_loss, np.arange(len(x)), gather_first))


@peer("JAX", "jax")
def jax_epochs(training: Training, weights: Any) -> Iterator[Way]:
    """Each epoch is one call: a scan, a step on the rows that are left, and the validation loss. Python reads both."""
    jax, random, batch = peers.import_jax(), np.random.default_rng(0), training.batch_size
    first, step = jax_adam_state(jax, weights), partial(_adam_step, jax, training.optimizer.rate_at(0))
    x, y, validation_x, validation_y = map(jax.device_put, (*training.data.train, *training.data.validation))
    rest = len(x) % batch
    whole = len(x) - rest

    @jax.jit
    def epoch(state: Any, order: Any) -> tuple[Any, Any]:
        batches = order[:whole].reshape(-1, batch)
        state, losses = jax.lax.scan(lambda state, pair: step(state, *pair), state, (x[batches], y[batches]))
        total = batch * losses.sum()
        if rest:
            state, loss = step(state, x[order[whole:]], y[order[whole:]])
            total += rest * loss
        return state, jax.numpy.stack([total / len(x), _mean_loss(jax, validation_x, validation_y, state[0])])

    def whole_run() -> list[np.ndarray]:
        state, history = first, []
        for _ in range(training.epochs):
            state, losses = epoch(state, random.permutation(len(x)).astype(np.int32))
            history.append(np.asarray(losses))
        return history

    def first_losses_in_order() -> np.ndarray:
        return np.asarray(epoch(first, np.arange(len(x), dtype=np.int32))[1])

    yield Way(partial(timed, whole_run, per=training.epochs), "scan", first_losses_in_order)


def jax_adam_state(jax: Any, weights: Any) -> Any:
    zeros = jax.tree.map(np.zeros_like, weights)
    return jax.tree.map(jax.numpy.array, (weights, zeros, zeros, np.float32(0)))


def _mean_loss(jax: Any, x: Any, y: Any, weights: Any) -> Any:
    logits = jax_logits(jax, weights, x)
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(y, logits.shape[1])).sum(1).mean()


def _adam_step(jax: Any, rate: float, state: Any, x: Any, y: Any) -> tuple[Any, Any]:
    return jax_adam_step(jax, rate, state, partial(_mean_loss, jax, x, y))


def jax_adam_step(jax: Any, rate: float, state: Any, loss_of: Callable[[Any], Any]) -> tuple[Any, Any]:
    weights, means, squares, count = state
    loss, gradients = jax.value_and_grad(loss_of)(weights)
    count, each = count + 1, jax.tree.map
    means = each(lambda mean, gradient: 0.9 * mean + 0.1 * gradient, means, gradients)
    squares = each(lambda square, gradient: 0.999 * square + 0.001 * gradient**2, squares, gradients)
    rate, correction = rate / (1 - 0.9**count), 1 / (1 - 0.999**count)
    weights = each(lambda w, m, s: w - rate * m / (jax.numpy.sqrt(s * correction) + 1e-8), weights, means, squares)
    return (weights, means, squares, count), loss
