"""Sorts your own pictures. Give it a folder that has a folder of images for each class."""

import math
from typing import Literal

from veles_lite import BadFormatError
from veles_lite.units import (
    AdamW, BatchNorm, Conv, Dropout, FullyConnected, GlobalAvgPooling, MaxPooling, OneCycle, RandomFlip, RandomShift,
    Relu, Sequential, SoftmaxCrossEntropy, Training, load_dataset,
)  # fmt: skip


def conv(filters: int) -> Sequential:
    return Sequential(Conv(filters, padding=1, bias=False), BatchNorm().tune(weight_decay=0), Relu())


def workflow(
    data: str,
    size: int | None = None,
    resize: Literal["stretch", "crop"] = "stretch",
    flip: bool = True,
    epochs: int = 30,
    rate: float = 3e-3,
    width: int = 16,
    batch_size: int = 32,
) -> Training:
    pictures = load_dataset(data, size=size, resize=resize, normalize=True)
    x, y = pictures.train
    if y is None or len(y.shape) != 1 or len(x.shape) != 4:
        raise BadFormatError(f"{data} must hold images with a class each: put each class's images in a folder.")
    side, classes = min(x.shape[1:3]), len(pictures.classes or range(int(y[:].max()) + 1))
    if classes < 2:
        raise BadFormatError(f"{data} has only one class. Put each class's images in a folder of their own.")
    # Halve the image until it is about four pixels across, with more filters each time.
    widths = [width << min(stage, 3) for stage in range(max(1, round(math.log2(side / 4))))]
    return Training(
        data=pictures,
        layers=[
            RandomFlip(horizontal=flip), RandomShift(side // 12),
            [[conv(filters), MaxPooling(2, ceil_mode=True)] for filters in widths], conv(2 * widths[-1]),
            GlobalAvgPooling(), Dropout(0.2), FullyConnected(classes),
        ],
        loss=SoftmaxCrossEntropy(), optimizer=AdamW(OneCycle(rate), weight_decay=0.05),
        epochs=epochs, batch_size=batch_size,
    )  # fmt: skip
