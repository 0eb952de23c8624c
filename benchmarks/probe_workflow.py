"""`fashion_cnn`, changed for whole_run.py: it can end after its first step, or train on so many samples."""

import os

import numpy as np

from veles_lite import Unit
from veles_lite.units import Dataset, Training
from veles_lite.workflows import fashion_cnn


class Quit(Unit):
    def run(self) -> None:
        self.device.synchronize()
        os._exit(0)


def workflow(samples: int | None = None) -> Training:
    if samples is None:
        training = fashion_cnn.workflow()
        Quit().link_from(training.optimizer)
        return training
    # Repeating a few pictures keeps the whole data set's loading out of the memory figure.
    x, y = fashion_cnn.load_dataset("digits").train
    pictures = (x[:, np.arange(28) * 8 // 28][:, :, np.arange(28) * 8 // 28] * 255).astype(np.uint8, order="C")
    rows = np.arange(samples) % len(x)
    fashion_cnn.load_dataset = lambda _: Dataset((pictures[rows], y[rows]), (pictures[:128], y[:128]))
    return fashion_cnn.workflow(epochs=1)
