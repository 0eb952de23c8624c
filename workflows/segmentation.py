"""An encoder and a decoder, joined by stored offsets, label each pixel of scenes made of Fashion-MNIST items."""

import numpy as np
from numpy.typing import NDArray

from veles_lite import Unit
from veles_lite.units import (
    Adam, BatchNorm, Conv, Dataset, Depooling, MaxPooling, OneCycle, Relu, Sequential, SoftmaxCrossEntropy, Training,
    load_dataset,
)  # fmt: skip

CLASSES = 11  # the background, and ten kinds of clothing


def compose(items: Dataset, split: str, count: int) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Scenes of two items each, the second in front of the first."""
    (pictures, kinds), random = items.splits[split], np.random.default_rng(0)
    assert kinds is not None
    side = pictures.shape[1]
    scenes, labels = np.zeros((count, 48, 48, 1), np.uint8), np.zeros((count, 48, 48), np.int32)
    for scene in np.repeat(np.arange(count), 2):
        item, (top, left) = random.integers(len(kinds)), random.integers(48 - side + 1, size=2)
        picture = np.asarray(pictures)[item]
        place, cloth = np.s_[scene, top : top + side, left : left + side], picture[..., 0] > 16
        scenes[place][cloth], labels[place][cloth] = picture[cloth], 1 + np.asarray(kinds)[item]
    return scenes, labels


class MeanIoU(Unit):
    """For each class, the pixels that both truth and network give it, over those that either does."""

    def __init__(self, training: Training) -> None:
        super().__init__()
        self.training = training

    def run(self) -> None:
        print(f"mean IoU on the test scenes: {self.training.evaluate(self.training.data.test).mean_iou:.3f}")


def conv(filters: int) -> Sequential:
    return Sequential(Conv(filters, padding=1, bias=False), BatchNorm(), Relu())


def workflow(scenes: int = 16_000, epochs: int = 6, rate: float = 1e-2) -> Training:
    items, (first, second, third) = load_dataset("fashion-mnist"), (MaxPooling(2) for _ in range(3))
    counts = {"train": scenes, "validation": 1 + scenes // 16, "test": 1 + scenes // 8}
    training = Training(
        data=Dataset(*(compose(items, split, count) for split, count in counts.items())),
        layers=[
            conv(16), first, conv(32), second, conv(64), third,
            conv(96), conv(64),
            Depooling(third), conv(32), Depooling(second), conv(16), Depooling(first), conv(16),
            Conv(CLASSES, kernel=1),
        ],
        loss=SoftmaxCrossEntropy(), optimizer=Adam(OneCycle(rate)), epochs=epochs, batch_size=32,
    )  # fmt: skip
    MeanIoU(training).link_from(training.decision).gate_block = ~training.decision.complete
    return training
