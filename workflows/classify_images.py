"""Sorts your own pictures. Give it a folder that has a folder of images for each class."""

import math
from typing import Literal

from veles_lite import BadFormatError
from veles_lite.errors import blame
from veles_lite.units import (
    AdamW, BatchNorm, BinaryCrossEntropy, Conv, Dataset, Dropout, FullyConnected, GlobalAvgPooling, Loss, MaxPooling,
    OneCycle, RandomFlip, RandomShift, Relu, Sequential, SoftmaxCrossEntropy, Training, load_dataset,
)  # fmt: skip
from veles_lite.units.training.mirroring import MirroredTraining


def conv(filters: int) -> Sequential:
    return Sequential(Conv(filters, padding=1, bias=False), BatchNorm().tune(weight_decay=0), Relu())


def loss_for(pictures: Dataset, balance: bool) -> Loss:
    """Each of several tags is a question of its own."""
    weights = pictures.class_weights() if balance else None
    return BinaryCrossEntropy() if pictures.preprocessing.tags else SoftmaxCrossEntropy(class_weights=weights)


def workflow(
    data: str,
    size: int | None = None,
    resize: Literal["stretch", "crop"] = "stretch",
    flip: bool | None = None,
    epochs: int = 30,
    rate: float = 3e-3,
    width: int = 16,
    batch_size: int = 32,
    label: str | None = None,
    balance: bool = False,
) -> Training:
    pictures = load_dataset(data, label=label, size=size, resize=resize, normalize=True, as_images=True)
    with blame(data):
        return training_for(pictures, flip, epochs, rate, width, batch_size, balance)


def training_for(
    pictures: Dataset, flip: bool | None, epochs: int = 30, rate: float = 3e-3, width: int = 16,
    batch_size: int = 32, balance: bool = False,
) -> Training:  # fmt: skip
    x, y = pictures.train
    if y is None or (len(y.shape) != 1 and not pictures.preprocessing.tags) or pictures.classes is None:
        raise BadFormatError("it must hold images with a class each: put each class's images in a folder.")
    side, classes = min(x.shape[1:3]), len(pictures.classes)
    if classes < 2:
        raise BadFormatError("it has only one class. Put each class's images in a folder of their own.")
    # Halve the image until it is about four pixels across, with more filters each time.
    widths = [width << min(stage, 3) for stage in range(max(1, round(math.log2(side / 4))))]
    return MirroredTraining(
        data=pictures,
        layers=[
            RandomFlip(), RandomShift(side // 12),
            [[conv(filters), MaxPooling(2, ceil_mode=True)] for filters in widths], conv(2 * widths[-1]),
            GlobalAvgPooling(), Dropout(0.2), FullyConnected(classes),
        ],
        loss=loss_for(pictures, balance), monitor="validation_loss" if pictures.preprocessing.tags else None,
        optimizer=AdamW(OneCycle(rate), weight_decay=0.05),
        epochs=epochs, batch_size=batch_size,
        flip=flip, trial=lambda: training_for(pictures, False, math.ceil(epochs / 4), rate, width, batch_size, balance),
    )  # fmt: skip
