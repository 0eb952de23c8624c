"""Puts a new head on a pretrained network, and trains it on your own pictures. A few hundred are enough."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np

from veles_lite import BadFormatError, settings
from veles_lite.data.preprocessing import Preprocessing, Scaling
from veles_lite.units import (
    AdamW, Cosine, Dataset, FullyConnected, RandomFlip, Training, Transpose, Warmup, load_dataset, load_model,
)  # fmt: skip
from veles_lite.units.training.mirroring import MirroredTraining
from veles_lite.workflows.classify_images import loss_for

Pixels = Literal["imagenet", "0..1", "-1..1", "0..255"]
SCALINGS = {
    "imagenet": Scaling([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    "0..1": None,
    "-1..1": Scaling([0.5], [0.5]),
    "0..255": Scaling([0.0], [1 / 255]),
}


def preprocessing_for(own: Preprocessing, model: str, pixels: Pixels | None) -> Preprocessing:
    """With the channels last, where they can be scaled and mirrored. An ONNX file doesn't say how to scale them."""
    if own.images is None:
        raise BadFormatError(f"{model} takes no images of a fixed size.")
    if pixels is None and own.inputs is None and is_foreign_onnx(model):
        raise BadFormatError(
            f"{model} doesn't say how it wants its pixels. Pass pixels=imagenet, which most models from torchvision "
            "and timm were trained with, or else pixels=0..1, pixels=-1..1 or pixels=0..255."
        )
    if pixels == "imagenet" and own.images.channels != 3:
        raise BadFormatError(f"pixels=imagenet is for colours, and {model} takes grey images.")
    scaling = own.inputs if pixels is None else SCALINGS[settings.choice("pixels", pixels, [*SCALINGS])]
    # The new head learns from the pixels that it gets, so timm's slow resizing of whole photographs gains nothing.
    exact = own.images.exact_resize and not own.images.rounds_as_timm
    return replace(own, images=replace(own.images, channels_first=False, exact_resize=exact), inputs=scaling)


def is_foreign_onnx(model: str) -> bool:
    """Of a model that states no scaling. Our own exports scale their pixels themselves."""
    if not model.lower().endswith(".onnx"):
        return not Path(model).expanduser().exists()  # a name on the Hub
    import onnx

    return onnx.load(Path(model).expanduser(), load_external_data=False).producer_name != "veles-lite"


def backbone_of(pretrained: Any, model: str) -> tuple[int, int]:
    """The place of its last layer, and how many features that gives."""
    layers, sample = pretrained.layers, pretrained.signature.sample
    if layers[-1].name == "features":  # it has no head of its own
        return -1, [state["bias"].size for layer in layers if "bias" in (state := layer.state())][-1]
    for place, layer in reversed([*enumerate(layers)]):
        if isinstance(layer, FullyConnected):
            return place - 1, layer.weights.shape[0]
    stages = layers[0].stages() if hasattr(layers[0], "stages") and all(sample) else []  # those of an ONNX graph
    for place, (last, stage) in reversed([*enumerate(pairwise(stages))]):
        if stage.name.startswith("dense"):
            return place, pretrained.predict(np.zeros((1, *sample), np.float32), layer=last.tensor).size
    raise BadFormatError(
        f"{model} has no dense layer, which the new head would replace, or no size for its images. If it is an ONNX "
        "graph, cut it in a workflow of your own, with model.network(until=TENSOR)."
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
    flip: bool | None = None,
    epochs: int = 8,
    rate: float = 1e-2,
    batch_size: int = 16,
    label: str | None = None,
    balance: bool = False,
    pixels: Pixels | None = None,
) -> Training:
    pretrained = load_model(model, device="numpy")
    if pretrained.preprocessing.text:
        raise BadFormatError(
            f"{model} takes texts. Use: classify_text data=FILE text=COLUMN label=COLUMN model={model}"
        )
    end, features = backbone_of(pretrained, model)
    pictures = load_dataset(data, label=label, preprocessing=preprocessing_for(pretrained.preprocessing, model, pixels))
    if len(pictures.classes or ()) < 2 or len(pictures.train.x.shape) != 4:
        raise BadFormatError(f"{data} needs a folder of images for each of at least two classes.")
    channels_first = pretrained.image_format is not None and pretrained.image_format.channels_first

    def training(frozen: bool, flip: bool | None, epochs: int) -> Training:
        to_its_layout = [Transpose((2, 0, 1)).freeze()] if channels_first else []
        # What it has learned is to be nudged, and not overwritten.
        backbone = pretrained.network(until=end).freeze(frozen).tune(rate_factor=0.02)
        # With a large epsilon it is nearly SGD, whose decay is the penalty of logistic regression with C = 1.
        epsilon, decay = (0.03, 1 / (0.03 * pictures.train.samples)) if frozen else (1e-8, 0.01)
        return MirroredTraining(
            data=pictures, layers=[RandomFlip(), *to_its_layout, backbone, new_head(features, pictures)],
            loss=loss_for(pictures, balance), monitor="validation_loss" if pictures.preprocessing.tags else None,
            optimizer=AdamW(Warmup(Cosine(rate)), epsilon=epsilon, weight_decay=decay),
            epochs=epochs, batch_size=batch_size, cache_features=frozen,
            flip=flip, trial=lambda: training(frozen=True, flip=False, epochs=min(epochs, 4)),
        )  # fmt: skip

    return training(frozen, flip, epochs)
