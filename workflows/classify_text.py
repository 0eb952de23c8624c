"""Puts a head on a pretrained text model, and trains it on a table of your own texts and their classes."""

from typing import Literal

from veles_lite import BadFormatError
from veles_lite.units import (
    AdamW, Cosine, FullyConnected, GlobalAvgPooling, SoftmaxCrossEntropy, Training, Warmup, load_dataset, load_model,
)  # fmt: skip


def workflow(
    data: str,
    text: str,
    label: str,
    model: str = "sentence-transformers/all-MiniLM-L6-v2",
    frozen: bool = False,
    epochs: int = 3,
    rate: float = 1e-2,
    batch_size: int = 32,
    missing: Literal["error", "fill"] = "error",
    encoding: str | None = None,
) -> Training:
    pretrained = load_model(model, device="numpy")
    if pretrained.preprocessing.text is None:
        raise BadFormatError(f"{model} takes no texts. For pictures, use finetune.")
    texts = load_dataset(
        data, text=text, label=label, missing=missing, encoding=encoding, preprocessing=pretrained.preprocessing
    )
    # What it has learned is to be nudged, and not overwritten.
    backbone = pretrained.network(until="features").freeze(frozen).tune(rate_factor=0.01)
    by_token = pretrained.predict("a", layer="features").ndim == 3
    pool = [GlobalAvgPooling().freeze(frozen)] if by_token else []
    return Training(
        data=texts, layers=[backbone, pool, FullyConnected(len(texts.classes or ()), name="head")],
        loss=SoftmaxCrossEntropy(), optimizer=AdamW(Warmup(Cosine(rate))), epochs=epochs, batch_size=batch_size,
        cache_features=frozen,
    )  # fmt: skip
