"""An autoencoder that pools Fashion-MNIST down to 7×7, and depools it back by the stored offsets."""

from veles_lite.units import (
    Adam, Conv, Cosine, Deconv, Depooling, MaxPooling, MeanSquaredError, Relu, Training, load_dataset,
)  # fmt: skip


def workflow(data: str = "fashion-mnist", epochs: int = 3, rate: float = 3e-3, batch_size: int = 32) -> Training:
    outer, inner = MaxPooling(2), MaxPooling(2)
    return Training(
        data=load_dataset(data).reconstruction(),
        layers=[
            Conv(16, kernel=3, padding=1), Relu(), outer,
            Conv(32, kernel=3, padding=1), Relu(), inner,
            Depooling(inner), Deconv(16, kernel=3, padding=1), Relu(),
            Depooling(outer), Deconv(1, kernel=3, padding=1),
        ],
        loss=MeanSquaredError(), optimizer=Adam(Cosine(rate)), epochs=epochs, batch_size=batch_size,
    )  # fmt: skip
