"""Forecasts a table's column of numbers, so many steps ahead. Give it the file, and its columns of times and values."""

from typing import Literal

import numpy as np

from veles_lite import ops
from veles_lite.ops import Value
from veles_lite.units import (
    AdamW, Cosine, Dropout, FullyConnected, Gelu, Layer, MeanSquaredError, Sequential, Training, Warmup, load_dataset,
)  # fmt: skip


class Forecaster(Layer):
    """Starts as the seasonal forecast, and learns a linear and a nonlinear correction of it.

    Both see each window around its own level and in its own scale, so a trend never leads them off known ground.
    """

    def __init__(self, context: int, horizon: int, season: int, width: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.context, self.horizon, self.season, self.width = context, horizon, season, width
        self.features = Sequential(FullyConnected(width), Gelu(), Dropout(0.2), FullyConnected(width), Gelu())

    def forward(self, x: Value) -> Value:
        values, calendar = x[:, : self.context], x[:, self.context :]
        level, scale = ops.mean(values, axis=1, keepdims=True), ops.std(values, axis=1, keepdims=True) + 1e-3
        window = (values - level) / scale
        seasonal = ops.take(values, self.context - self.season + np.arange(self.horizon) % self.season, axis=1)
        known = ops.concatenate([window, calendar], axis=1)
        both = ops.concatenate([known, self.features(known), ops.ones_like(level)], axis=1)
        return seasonal + scale * (both @ self.parameter("weights", (both.shape[1], self.horizon), init=0))


def workflow(
    data: str,
    time: str,
    label: str,
    horizon: int,
    context: int | None = None,
    day_first: bool | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str | None = None,
    width: int = 128,
    epochs: int | None = None,
    rate: float = 2e-3,
    batch_size: int = 32,
) -> Training:
    windows = load_dataset(
        data, label=label, time=time, horizon=horizon, context=context,
        day_first=day_first, decimal=decimal, encoding=encoding,
    )  # fmt: skip
    form = windows.preprocessing.series
    assert form is not None
    return Training(
        data=windows, layers=[Forecaster(form.context, horizon, form.season, width)],
        loss=MeanSquaredError(), optimizer=AdamW(Warmup(Cosine(rate)), weight_decay=0.1),
        epochs=epochs or min(100, max(10, 100_000 // windows.train.samples)), batch_size=batch_size,
    )  # fmt: skip
