"""A siamese network: one encoder embeds two pictures, and their distance says whether they show the same kind."""

import numpy as np

from veles_lite import ops
from veles_lite.units import (
    Adam, Contrastive, Conv, Cosine, Dataset, FullyConnected, Layer, MaxPooling, Relu, Sequential, Training,
    load_dataset,
)  # fmt: skip


class Siamese(Layer):
    def __init__(self, features: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.encode = Sequential(
            Conv(16, padding=1), Relu(), MaxPooling(2),
            Conv(32, padding=1), Relu(), MaxPooling(2),
            FullyConnected(128), Relu(), FullyConnected(features),
        )  # fmt: skip

    def forward(self, left: ops.Value, right: ops.Value) -> ops.Value:
        return ops.stack([self.encode(left), self.encode(right)], axis=1)


def pairs(pictures: np.ndarray, labels: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each picture gets a partner: every other one of its own kind, and the rest of another kind."""
    rng, alike = np.random.default_rng(0), np.arange(len(labels)) % 2 == 0
    partners = np.arange(len(labels))
    for label in np.unique(labels):
        own = labels == label
        partners[own & alike] = rng.choice(np.flatnonzero(own), np.sum(own & alike))
        partners[own & ~alike] = rng.choice(np.flatnonzero(~own), np.sum(own & ~alike))
    return {"left": pictures, "right": pictures[partners]}, alike


def workflow(
    data: str = "fashion-mnist", epochs: int = 6, features: int = 16, rate: float = 2e-3, batch_size: int = 64
) -> Training:
    splits = {name: pairs(*split) for name, split in load_dataset(data).splits.items()}
    return Training(
        Dataset(splits["train"], splits["validation"], splits.get("test")),
        [Siamese(features)], Contrastive(), Adam(Cosine(rate)), epochs=epochs, batch_size=batch_size,
    )  # fmt: skip
