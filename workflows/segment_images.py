"""Labels each pixel of your own pictures. Give it a folder that has images/ and masks/."""

import math

from veles_lite import BadFormatError
from veles_lite.errors import blame
from veles_lite.units import (
    AdamW, Concat, Conv, Dataset, Depooling, MaxPooling, OneCycle, RandomFlip, Sequential, SoftmaxCrossEntropy,
    Training, load_dataset,
)  # fmt: skip
from veles_lite.units.training.mirroring import MirroredTraining
from veles_lite.workflows.classify_images import conv

STEPS = 1200


def level(width: int, below: int) -> Sequential:
    """The features of one scale, beside those of the coarser ones, put back where the pool found them."""
    if not below:
        return Sequential(conv(width), conv(width))
    pool = MaxPooling(2, ceil_mode=True)
    coarser = Sequential(pool, level(min(2 * width, 128), below - 1), conv(width), Depooling(pool))
    return Sequential(conv(width), Concat([], coarser), conv(width))


def workflow(
    data: str,
    size: int | None = None,
    flip: bool | None = None,
    epochs: int | None = None,
    rate: float = 5e-3,
    width: int = 16,
    batch_size: int = 8,
    balance: bool = False,
) -> Training:
    pictures = load_dataset(data, size=size, normalize=True, as_images=True)
    with blame(data):
        return training_for(pictures, flip, epochs, rate, width, batch_size, balance)


def training_for(
    pictures: Dataset, flip: bool | None, epochs: int | None = None, rate: float = 5e-3, width: int = 16,
    batch_size: int = 8, balance: bool = False,
) -> Training:  # fmt: skip
    x, y = pictures.train
    if y is None or y.shape != x.shape[:3] or pictures.classes is None:
        raise BadFormatError("it must hold images/ and masks/, with a mask of the same name for each image.")
    # Halve the image until it is about eight pixels across.
    levels = max(1, round(math.log2(min(x.shape[1:3]) / 8)))
    epochs = epochs or min(200, max(3 if pictures.whole_images else 10, STEPS * batch_size // len(x)))
    return MirroredTraining(
        data=pictures,
        layers=[RandomFlip(), level(width, levels), Conv(len(pictures.classes), kernel=1)],
        loss=SoftmaxCrossEntropy(class_weights=pictures.class_weights() if balance else None),
        optimizer=AdamW(OneCycle(rate), weight_decay=0.05), monitor="validation_loss",
        epochs=epochs, batch_size=batch_size,
        flip=flip, trial=lambda: training_for(pictures, False, math.ceil(epochs / 4), rate, width, batch_size, balance),
    )  # fmt: skip
