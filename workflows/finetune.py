"""Puts a new head on a pretrained network, and trains it on your own pictures. A few hundred are enough."""

import numpy as np

from veles_lite import BadFormatError
from veles_lite.units import (
    AdamW, Cosine, Dataset, FullyConnected, Layer, RandomFlip, SoftmaxCrossEntropy, Training, Warmup, load_dataset,
    load_model,
)  # fmt: skip


def backbone_of(layers: list[Layer], model: str) -> tuple[int, int]:
    """The place of its last layer, and how many features that gives."""
    if layers[-1].name == "features":  # it has no head of its own
        return -1, [state["bias"].size for layer in layers if "bias" in (state := layer.state())][-1]
    for place, layer in reversed([*enumerate(layers)]):
        if isinstance(layer, FullyConnected):
            return place - 1, layer.weights.shape[0]
    raise BadFormatError(
        f"{model} has no dense layer, which the new head would replace. If it is an ONNX graph, cut it in a workflow "
        "of your own, with model.network(until=TENSOR)."
    )


def new_head(features: int, data: Dataset) -> FullyConnected:
    """It starts at zero, since few samples would never train away a random start."""
    head = FullyConnected(len(data.classes or ()), name="head")
    head.weights.write(np.zeros((features, head.outputs), np.float32))
    return head


def workflow(
    data: str,
    model: str = "timm/resnet18.a1_in1k",
    frozen: bool = True,
    flip: bool = True,
    epochs: int = 8,
    rate: float = 1e-2,
    batch_size: int = 16,
    label: str | None = None,
    balance: bool = False,
) -> Training:
    pretrained = load_model(model, device="numpy")
    if pretrained.preprocessing.text:
        raise BadFormatError(
            f"{model} takes texts. Use: classify_text data=FILE text=COLUMN label=COLUMN model={model}"
        )
    end, features = backbone_of(pretrained.layers, model)
    pictures = load_dataset(data, label=label, preprocessing=pretrained.preprocessing)
    if len(pictures.classes or ()) < 2 or len(pictures.train.x.shape) != 4:
        raise BadFormatError(f"{data} needs a folder of images for each of at least two classes.")
    # What it has learned is to be nudged, and not overwritten.
    backbone = pretrained.network(until=end).freeze(frozen).tune(rate_factor=0.02)
    mirrored = flip and pictures.train.x.shape[3] <= 3  # an ONNX file may have its channels first
    # With a large epsilon it is nearly SGD, whose decay is the penalty of logistic regression with C = 1.
    epsilon, decay = (0.03, 1 / (0.03 * pictures.train.samples)) if frozen else (1e-8, 0.01)
    return Training(
        data=pictures, layers=[RandomFlip(horizontal=mirrored), backbone, new_head(features, pictures)],
        loss=SoftmaxCrossEntropy(class_weights=pictures.class_weights() if balance else None),
        optimizer=AdamW(Warmup(Cosine(rate)), epsilon=epsilon, weight_decay=decay),
        epochs=epochs, batch_size=batch_size, cache_features=frozen,
    )  # fmt: skip
