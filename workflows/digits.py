"""A small network that reads 8×8 handwritten digits. It needs no download."""

from veles_lite.units import (
    Adam, Conv, Cosine, FullyConnected, MaxPooling, Relu, SoftmaxCrossEntropy, Training, load_dataset,
)  # fmt: skip


def workflow(epochs: int = 20, rate: float = 1e-2, batch_size: int = 32) -> Training:
    return Training(
        data=load_dataset("digits"),
        layers=[
            Conv(16, kernel=3, padding=1), Relu(),
            Conv(32, kernel=3, padding=1), Relu(), MaxPooling(2),
            FullyConnected(10),
        ],
        loss=SoftmaxCrossEntropy(), optimizer=Adam(Cosine(rate)), epochs=epochs, batch_size=batch_size,
    )  # fmt: skip
