"""Times a hand-written `jit` step of the README's CNN beside Training's step, in turns. Run it on an idle machine."""

import argparse
import statistics
import time
from functools import partial

import numpy as np

from benchmarks.turns import in_turns, milliseconds
from veles_lite import jit, open_device
from veles_lite.benchmark import NETS, step_seconds
from veles_lite.units import Adam, Sequential, SoftmaxCrossEntropy, load_dataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()
    device, cnn = open_device(options.device), NETS["cnn"]
    training = cnn.training(load_dataset("fashion-mnist").train)
    training.initialize(device)
    net, loss, optimizer = Sequential(*cnn.layers()), SoftmaxCrossEntropy(), Adam(1e-3)
    (x, y), random = training.data.train, np.random.default_rng(0)

    @jit(device=device)
    def step(x, y):
        return optimizer.minimize(loss(net(x), y), net)

    def own_seconds() -> float:
        start = time.perf_counter()
        for rows in random.permutation(len(x)).reshape(-1, cnn.batch_size):
            step(x[rows], y[rows])
        device.synchronize()
        return (time.perf_counter() - start) / cnn.steps

    times = in_turns({"Training": partial(step_seconds, training), "jit": own_seconds}, options.turns)
    print(f"{device}. Times are medians, with quartiles.")
    for name, seconds in times.items():
        print(f"{name}: {milliseconds(seconds)} ms a step")
    print(f"jit takes {statistics.median(times['jit']) / statistics.median(times['Training']):.2f} times as long.")


if __name__ == "__main__":
    main()
