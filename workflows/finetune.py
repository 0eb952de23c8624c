"""Puts a new head on a pretrained network, and trains it on your own pictures. A few hundred are enough."""

from veles_lite import BadFormatError
from veles_lite.units import (
    AdamW, Cosine, FullyConnected, RandomFlip, SoftmaxCrossEntropy, Training, Warmup, load_dataset, load_model,
)  # fmt: skip


def workflow(
    data: str,
    model: str = "timm/resnet18.a1_in1k",
    frozen: bool = True,
    flip: bool = True,
    epochs: int = 8,
    rate: float = 1e-2,
    batch_size: int = 16,
) -> Training:
    pretrained = load_model(model, device="numpy")
    if pretrained.preprocessing.text:
        raise BadFormatError(
            f"{model} takes texts. Use: classify_text data=FILE text=COLUMN label=COLUMN model={model}"
        )
    ends = [place - 1 for place, layer in enumerate(pretrained.layers) if isinstance(layer, FullyConnected)]
    ends += [-1] * (pretrained.layers[-1].name == "features")  # it has no head of its own
    if not ends:
        raise BadFormatError(f"{model} has no dense layer, which the new head would replace.")
    pictures = load_dataset(data, preprocessing=pretrained.preprocessing)
    if len(pictures.classes or ()) < 2 or len(pictures.train.x.shape) != 4:
        raise BadFormatError(f"{data} needs a folder of images for each of at least two classes.")
    # What it has learned is to be nudged, and not overwritten.
    backbone = pretrained.network(until=ends[-1]).freeze(frozen).tune(rate_factor=0.02)
    mirrored = flip and pictures.train.x.shape[3] <= 3  # an ONNX file may have its channels first
    return Training(
        data=pictures,
        layers=[RandomFlip(horizontal=mirrored), backbone, FullyConnected(len(pictures.classes or ()), name="head")],
        loss=SoftmaxCrossEntropy(), optimizer=AdamW(Warmup(Cosine(rate))), epochs=epochs, batch_size=batch_size,
        cache_features=frozen,
    )  # fmt: skip
