"""From a picture and a table row to two heads: the kind of clothing, and its price. Rows and prices are synthetic."""

import numpy as np

from veles_lite import ops
from veles_lite.units import (
    Adam, Conv, Cosine, Dataset, FullyConnected, Layer, MaxPooling, MeanSquaredError, Relu, Sequential,
    SoftmaxCrossEntropy, Training, load_dataset,
)  # fmt: skip

Parts = dict[str, np.ndarray]


class Appraiser(Layer):
    def __init__(self, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.look = Sequential(
            Conv(16, padding=1), Relu(), MaxPooling(2),
            Conv(32, padding=1), Relu(), MaxPooling(2),
            FullyConnected(64), Relu(),
        )  # fmt: skip
        self.kind, self.price = FullyConnected(10), Sequential(FullyConnected(32), Relu(), FullyConnected(1))

    def forward(self, picture: ops.Value, row: ops.Value) -> dict[str, ops.Value]:
        seen = self.look(picture)
        return {"kind": self.kind(seen), "price": self.price(ops.concatenate([seen, row], axis=-1))}


def listings(pictures: np.ndarray, kinds: np.ndarray, rng: np.random.Generator) -> tuple[Parts, Parts]:
    """A row has the age in months and a brand's rank. The price's logarithm follows from those and from the kind."""
    age, brand, noise = rng.uniform(0, 60, len(kinds)), rng.integers(1, 6, len(kinds)), rng.normal(0, 0.1, len(kinds))
    price = np.log([0.3, 0.9, 0.8, 1.1, 2.3, 0.6, 0.7, 1.5, 1.2, 2])[kinds] + 0.25 * brand - age / 40 + noise
    return {"picture": pictures, "row": np.stack([age, brand], axis=1)}, {"kind": kinds, "price": price[:, None]}


def workflow(data: str = "fashion-mnist", epochs: int = 6, rate: float = 3e-3, batch_size: int = 64) -> Training:
    rng = np.random.default_rng(0)
    splits = {name: listings(split.x, split.y, rng) for name, split in load_dataset(data).splits.items()}
    return Training(
        Dataset(splits["train"], splits["validation"], splits.get("test"), normalize=["row"]),
        [Appraiser()],
        loss={"kind": SoftmaxCrossEntropy(), "price": MeanSquaredError()},
        loss_weights={"price": 2},
        metrics={"kind": "f1", "price": "r2"},
        optimizer=Adam(Cosine(rate)), epochs=epochs, batch_size=batch_size,
    )  # fmt: skip
