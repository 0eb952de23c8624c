"""Training steps: a shuffled batch, forward, the loss, backward and the optimizer."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.races import peers, steps
from benchmarks.races.race import Draw, Lineup, Target, Timed, Way, peer, race, timed
from benchmarks.races.small_nets import SmallNet
from benchmarks.races.training_nets import NETS, drawn
from veles_lite import jit, ops
from veles_lite import units as u

_TOLERANCE = 2e-3
_TARGETS = dict.fromkeys(["mlp", "vae", "lstm", "wide-lstm", "gru"], Target(1.3))
_TARGETS |= dict.fromkeys(["lenet", "autoencoder", "resnet", "resnet18", "unet", "tcn"], Target(2))
_TARGETS |= dict.fromkeys(["separable", "resnext", "convnext", "mbconv"], Target(2)) | {"cnn": Target(4)}


@race(Target(1.5, "JAX"))
def tiny_mlp(draw: Draw) -> Lineup:
    net, batch, count = SmallNet(draw, "mlp"), draw.between(16, 64), draw.near(2000)
    x = net.samples(batch * count)
    y = (x @ draw.floats(x.shape[1], net.classes)).argmax(axis=1).astype(np.int32)
    data = u.Dataset((x, y), (x[:batch], y[:batch]))
    training = u.Training(data, net.layers(), u.SoftmaxCrossEntropy(), u.Adam(1e-3), epochs=1, batch_size=batch)
    training.initialize("cpu")
    whole_run = replace(steps.ours(training), work=partial(timed, training.run, per=count))
    job = f"Each of {count:,} steps on {batch} of {net}"
    return Lineup(job, whole_run, [steps.jax_scan(training)], tolerance=_TOLERANCE)


@race(Target(1.5, "JAX"))
def short_epochs(draw: Draw) -> Lineup:
    net, batch, epochs = SmallNet(draw, "mlp"), draw.between(16, 32), draw.near(100)
    rows = draw.between(10 * batch, 32 * batch)
    x = net.samples(rows + rows // 4)
    y = (x @ draw.floats(x.shape[1], net.classes)).argmax(axis=1).astype(np.int32)
    data = u.Dataset((x[:rows], y[:rows]), (x[rows:], y[rows:]))
    training = u.Training(data, net.layers(), u.SoftmaxCrossEntropy(), u.Adam(1e-3), epochs=epochs, batch_size=batch)
    training.initialize("cpu")
    reset_weights = partial(net.fill, training.layers)

    def first_losses_in_order() -> np.ndarray:
        reset_weights()
        training.loader.shuffle = False
        training.run()
        training.loader.shuffle = True
        first = training.decision.history[0]
        return np.array([first["train_loss"], first["validation_loss"]])

    ours = Way(partial(timed, training.run, per=epochs), answer=first_losses_in_order, before=reset_weights)
    job = f"Each of {epochs} epochs on {rows} rows in batches of {batch}, with validation, of {net}"
    return Lineup(job, ours, [steps.jax_epochs(training, net.weights)], tolerance=_TOLERANCE)


@race(net=NETS)
def step(draw: Draw, net: str) -> Lineup:
    spec, job = drawn(draw, net)
    training = steps.initialized(spec)
    rivals = [steps.pytorch(draw, training)]
    if net == "mlp":
        rivals = [steps.pytorch(draw, training, peers.THREADS), steps.jax_scan(training)]
    return Lineup(job, steps.ours(training), rivals, tolerance=_TOLERANCE, target=_TARGETS.get(net))


@race()
def half_padding(draw: Draw) -> Lineup:
    net, job = drawn(draw, "gpt")
    padded = steps.initialized(net)
    x, y = padded.data.train
    one_batch = np.linspace(1, x.shape[1], net.batch_size).astype(int)
    lengths = np.concatenate([draw.random.permutation(one_batch) for _ in range(net.steps)])
    train = u.Sequences(x, lengths), u.Sequences(y, lengths)
    data = u.Dataset(train, tuple(side[: net.batch_size] for side in train))
    ragged = u.Training(data, net.layers(), u.SoftmaxCrossEntropy(), u.AdamW(1e-3), epochs=1, batch_size=net.batch_size)
    ragged.initialize("cpu")
    ignored = np.where(np.arange(x.shape[1]) < lengths[:, None], y, -100)
    rival = steps.pytorch(draw, padded, targets=ignored)
    return Lineup(f"`gpt` on `Sequences`, {job}", steps.ours(ragged), [rival], tolerance=_TOLERANCE)


class OwnBlock(u.Layer):
    """A `TransformerBlock` as a user would write it."""

    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.heads, self.first_norm, self.second_norm = heads, u.LayerNorm(), u.LayerNorm()
        self.split, self.join = u.FullyConnected(3 * width), u.FullyConnected(width)
        self.up, self.gelu, self.down = u.FullyConnected(4 * width), u.Gelu(), u.FullyConnected(width)

    def forward(self, x: ops.Value) -> ops.Value:
        parts = ops.split(self.split(self.first_norm(x)), 3, axis=-1)
        q, k, v = (part.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2) for part in parts)
        x = x + self.join(ops.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape))
        return x + self.down(self.gelu(self.up(self.second_norm(x))))

    def take_weights(self, block: u.TransformerBlock) -> None:
        values = {name: tensor.read() for name, tensor in block.state().items()}
        values["key_bias"] = 0 * values["query_bias"]
        for part in "weights", "bias":
            joined = np.concatenate([values[f"{name}_{part}"] for name in ("query", "key", "value")], axis=-1)
            getattr(self.split, part).write(joined)
            for name, layer in ("output", self.join), ("up", self.up), ("down", self.down):
                getattr(layer, part).write(values[f"{name}_{part}"])


@race()
def own_blocks(draw: Draw) -> Lineup:
    net, job = drawn(draw, "gpt")
    built_in, layers = steps.initialized(net), net.layers()
    for place, layer in enumerate(layers):
        if isinstance(layer, u.TransformerBlock):
            layers[place] = OwnBlock(layer.heads, layers[0].features)
    own = steps.initialized(replace(net, layers=lambda: layers))
    for layer, block in zip(layers, built_in.layers, strict=True):
        if isinstance(layer, OwnBlock):
            layer.take_weights(block)
    job, beside = f"`gpt` from `ops.attention` and plain layers, {job}", [steps.ours(built_in, "built-in")]
    return Lineup(job, steps.ours(own), [steps.pytorch(draw, built_in)], tolerance=_TOLERANCE, beside=beside)


@race()
def own_step(draw: Draw) -> Lineup:
    net, job = drawn(draw, "cnn")
    training, network = steps.initialized(net), u.Sequential(*net.layers())
    (x, y), loss, optimizer = training.data.train, u.SoftmaxCrossEntropy(), u.Adam(1e-3)
    weights = (tensor for layer in training.layers for tensor in layer.parameters())
    network(x[:1], "cpu")
    for own, given in zip(network.parameters(), weights, strict=True):
        own.write(given.read())
    learn = jit(lambda x, y: optimizer.minimize(loss(network(x), y), network), device="cpu")

    def mean_loss(order: np.ndarray) -> float:
        losses = [learn(x[rows], y[rows]) for rows in order.reshape(-1, net.batch_size)]
        return float(np.mean([*map(float, losses)]))

    def epoch() -> Timed:
        return timed(lambda: mean_loss(draw.random.permutation(len(x))), per=net.steps)

    ours, beside = Way(epoch, answer=lambda: mean_loss(np.arange(len(x)))), [steps.ours(training, "`Training`")]
    job = f"`cnn` in a `jit` function, {job}"
    return Lineup(job, ours, [steps.pytorch(draw, training)], tolerance=_TOLERANCE, beside=beside)


@peer("PyTorch", "torch")
def sparse_embedding(training: u.Training) -> Iterator[Way]:
    import torch
    from torch.nn import functional

    first = [tensor.read() for layer in training.layers for tensor in layer.parameters()]
    x, y = (torch.tensor(side).long() for side in training.data.train)

    def mean_loss(optimizer: torch.optim.Optimizer, order: torch.Tensor) -> float:
        (table, weights, bias), losses = optimizer.param_groups[0]["params"], []
        for rows in order.split(training.batch_size):
            optimizer.zero_grad()
            means = functional.embedding_bag(x[rows], table, sparse=True)
            (loss := functional.cross_entropy(means @ weights + bias, y[rows])).backward()
            optimizer.step()
            losses.append(loss.item())
        return float(np.mean(losses))

    def epoch(optimizer: torch.optim.Optimizer) -> Timed:
        return timed(lambda: mean_loss(optimizer, torch.randperm(len(x))), per=len(x) // training.batch_size)

    for count in peers.THREADS:
        parameters = [torch.tensor(values, requires_grad=True) for values in first]
        optimizer = torch.optim.SGD(parameters, training.optimizer.rate_at(0))
        in_order = partial(mean_loss, optimizer, torch.arange(len(x)))
        yield from peers.on_torch_threads(partial(epoch, optimizer), "sparse", [count], in_order)


@race(Target(2))
def large_embedding(draw: Draw) -> Lineup:
    tokens, width, batch, length = draw.near(10**6), draw.near(32, 4), draw.near(256), draw.near(16)
    y = draw.integers(2, 10 * batch)
    x = draw.integers(tokens, len(y), length)
    x[:, 0] = y  # something to learn
    layers = [u.Embedding(tokens, width), u.GlobalAvgPooling(), u.FullyConnected(2)]
    data = u.Dataset((x, y), (x[:batch], y[:batch]))
    training = u.Training(data, layers, u.SoftmaxCrossEntropy(), u.SGD(1.0), epochs=1, batch_size=batch)
    training.initialize("cpu")
    job = f"SGD on {batch} of {length} rows, from {tokens:,}×{width}"
    return Lineup(job, steps.ours(training), [sparse_embedding(training)], tolerance=_TOLERANCE)
