"""Times the `gpt` step beside one whose blocks a user wrote, and beside one whose batches are half padding."""

import argparse
import statistics
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.turns import in_turns, milliseconds
from veles_lite import ops
from veles_lite.benchmark import NETS, Net, step_seconds
from veles_lite.data.split import Split
from veles_lite.units import (
    AdamW,
    Dataset,
    FullyConnected,
    Gelu,
    Layer,
    LayerNorm,
    Sequences,
    Sequential,
    SoftmaxCrossEntropy,
    Training,
    TransformerBlock,
    load_dataset,
)  # fmt: skip

_WIDTH, _HEADS = 128, 4


class Block(Layer):
    def __init__(self) -> None:
        super().__init__()
        self.split, self.join = Sequential(LayerNorm(), FullyConnected(3 * _WIDTH)), FullyConnected(_WIDTH)
        self.dense = Sequential(LayerNorm(), FullyConnected(4 * _WIDTH), Gelu(), FullyConnected(_WIDTH))

    def forward(self, x: ops.Value) -> ops.Value:
        parts = ops.split(self.split(x), 3, axis=-1)
        q, k, v = (part.reshape(*x.shape[:2], _HEADS, -1).swapaxes(1, 2) for part in parts)
        x = x + self.join(ops.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape))
        return x + self.dense(x)


def cut_short(net: Net, pictures: Split) -> Training:
    """Its sequences get lengths from 1 to the whole, evenly."""
    x, y = net.training(pictures).data.train
    lengths = np.random.default_rng(0).permutation(np.linspace(1, x.shape[1], len(x)).astype(int))
    train = Sequences(x, lengths), Sequences(y, lengths)
    data = Dataset(train, tuple(side[: net.batch_size] for side in train))
    return Training(data, net.layers(), SoftmaxCrossEntropy(), AdamW(1e-3), epochs=1, batch_size=net.batch_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=9)
    options, net, pictures = parser.parse_args(), NETS["gpt"], load_dataset("fashion-mnist").train
    own = [Block() if isinstance(layer, TransformerBlock) else layer for layer in net.layers()]
    trainings = {
        "Built-in blocks": net.training(pictures),
        "A user's blocks": replace(net, layers=lambda: own).training(pictures),
        "Half padding": cut_short(net, pictures),
    }
    for training in trainings.values():
        training.initialize(options.device)
    times = in_turns({name: partial(step_seconds, training) for name, training in trainings.items()}, options.turns)
    for name, seconds in times.items():
        share = statistics.median(seconds) / statistics.median(times["Built-in blocks"])
        print(f"{name}: {milliseconds(seconds)} ms, or {share:.2f} of the first")


if __name__ == "__main__":
    main()
