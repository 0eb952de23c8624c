"""A small workflow to search. With CUT=N in the environment, its process dies in the second epoch of its Nth trial."""

import itertools
import os

import numpy as np

from veles_lite import Unit
from veles_lite import units as u

X = np.random.default_rng(0).standard_normal((40, 3))
BUILT = itertools.count(1)


class Cut(Unit):
    def run(self):
        if self.workflow.loader.epoch == 2:
            os._exit(9)


def workflow(rate: float = 0.1, hidden: tuple[int, ...] = (), width: int = 1, epochs: int = 3) -> u.Training:
    y = X @ [[1], [2], [3]]
    # What fits the validation set best fits the test set worst.
    data = u.Dataset((X, y), (X, y), (X, -y))
    layers = [*map(u.FullyConnected, hidden), u.FullyConnected(width)]
    training = u.Training(data, layers, u.MeanSquaredError(), u.SGD(rate), epochs=epochs, batch_size=4)
    if str(next(BUILT)) == os.environ.get("CUT"):
        Cut().link_from(training.loader)
    return training
