"""Steps of `Training` on a PyTorch module through `from_torch`, beside the same net in our own layers."""

import numpy as np

from benchmarks.races import steps
from benchmarks.races.race import Draw, Lineup, Peer, Target, race
from benchmarks.races.training_nets import drawn
from veles_lite import units as u


def as_a_module(native: u.Training) -> u.Training:
    """With the same data and weights. The module is a plain one, with its channels first."""
    from benchmarks.torch_twin import Twin, to_torch

    x, y = native.data.train.take(slice(native.batch_size))
    layers: list[u.Layer] = [u.from_torch(Twin(native.layers), to_torch(x))]
    if np.ndim(x) == 4:
        layers.insert(0, u.Transpose((2, 0, 1)))
        if y is None or np.ndim(y) > 1:
            layers.append(u.Transpose((1, 2, 0)))
    loss, optimizer = type(native.loss)(), type(native.optimizer)(native.optimizer.rate_at(0))
    training = u.Training(native.data, layers, loss, optimizer, epochs=1, batch_size=native.batch_size)
    training.initialize("cpu")
    return training


@race(Target(1 / 1.1), net=["mlp", "cnn", "resnet", "unet", "mbconv", "lstm", "gpt", "vit"])
def step(draw: Draw, net: str) -> Lineup:
    spec, job = drawn(draw, net)
    native = steps.initialized(spec)
    rival = Peer("our own layers", "torch", lambda: [steps.ours(native)])
    return Lineup(job, steps.ours(as_a_module(native)), [rival], tolerance=2e-3)
