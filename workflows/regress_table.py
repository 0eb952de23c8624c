"""Learns a table's column of numbers from its other columns. Give it the file, and that column's name."""

from typing import Literal

from veles_lite.units import AdamW, Cosine, FullyConnected, MeanSquaredError, Relu, Training, load_dataset


def workflow(
    data: str,
    label: str,
    ignore: tuple[str, ...] = (),
    categorical: tuple[str, ...] = (),
    missing: Literal["error", "fill"] = "error",
    decimal: Literal[".", ","] | None = None,
    encoding: str | None = None,
    hidden: tuple[int, ...] = (128, 64),
    epochs: int = 60,
    patience: int | None = 15,
    rate: float = 3e-3,
    batch_size: int = 32,
    day_first: bool | None = None,
    time: str | None = None,
    group: str | None = None,
) -> Training:
    table = load_dataset(
        data, label=label, regression=True, ignore=ignore, categorical=categorical,
        missing=missing, decimal=decimal, encoding=encoding, day_first=day_first, time=time, group=group,
    )  # fmt: skip
    return Training(
        data=table,
        layers=[
            [[FullyConnected(width), Relu()] for width in hidden],
            FullyConnected(1),
        ],
        loss=MeanSquaredError(), optimizer=AdamW(Cosine(rate), weight_decay=0.05),
        epochs=epochs, batch_size=batch_size, patience=patience, monitor="validation_loss",
    )  # fmt: skip
