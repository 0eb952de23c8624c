"""Two convolutions that sort Fashion-MNIST's ten kinds of clothing."""

from veles_lite.units import (
    Adam, Conv, Cosine, FullyConnected, MaxPooling, Relu, SoftmaxCrossEntropy, Training, load_dataset,
)  # fmt: skip


def workflow(data: str = "fashion-mnist", epochs: int = 8, rate: float = 3e-3, batch_size: int = 128) -> Training:
    return Training(
        data=load_dataset(data),
        layers=[
            Conv(32, kernel=3, padding=1), Relu(), MaxPooling(2),
            Conv(64, kernel=3, padding=1), Relu(), MaxPooling(2),
            FullyConnected(128), Relu(), FullyConnected(10),
        ],
        loss=SoftmaxCrossEntropy(), optimizer=Adam(Cosine(rate)), epochs=epochs, batch_size=batch_size,
    )  # fmt: skip
