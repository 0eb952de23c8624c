"""Residual blocks, batch norm and augmentation on Fashion-MNIST."""

from veles_lite.units import (
    AdamW, BatchNorm, Conv, FullyConnected, GlobalAvgPooling, MaxPooling, OneCycle, RandomFlip, RandomShift, Relu,
    Residual, Sequential, SoftmaxCrossEntropy, Training, load_dataset,
)  # fmt: skip


def conv(filters: int) -> Sequential:
    return Sequential(Conv(filters, padding=1, bias=False), BatchNorm().tune(weight_decay=0), Relu())


def workflow(data: str = "fashion-mnist", epochs: int = 10, rate: float = 5e-3, width: int = 32) -> Training:
    return Training(
        data=load_dataset(data),
        layers=[
            RandomFlip(), RandomShift(1),
            conv(width),
            conv(2 * width), MaxPooling(2), Residual(conv(2 * width), conv(2 * width)),
            conv(4 * width), MaxPooling(2), Residual(conv(4 * width), conv(4 * width)),
            GlobalAvgPooling(), FullyConnected(10),
        ],
        loss=SoftmaxCrossEntropy(smoothing=0.1), optimizer=AdamW(OneCycle(rate), weight_decay=0.05),
        epochs=epochs, batch_size=64,
    )  # fmt: skip
