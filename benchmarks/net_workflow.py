"""A benchmark net as a workflow, for whole_run.py."""

from veles_lite.benchmark import NETS
from veles_lite.units import Training, load_dataset


def workflow(net: str, steps: int) -> Training:
    training = NETS[net].training(load_dataset("fashion-mnist").train, steps // 5)
    training.epochs = 5
    return training
