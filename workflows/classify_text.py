"""Puts a head on a pretrained text model, and trains it on a table of your own texts and their classes."""

from typing import Literal

from veles_lite import BadFormatError
from veles_lite.units import (
    AdamW, Cosine, GlobalAvgPooling, LayerNorm, SoftmaxCrossEntropy, Training, Warmup, load_dataset, load_model,
)  # fmt: skip
from veles_lite.workflows.finetune import new_head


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
    balance: bool = False,
) -> Training:
    pretrained = load_model(model, device="numpy")
    if pretrained.preprocessing.text is None:
        raise BadFormatError(f"{model} takes no texts. For pictures, use finetune.")
    texts = load_dataset(
        data, text=text, label=label, missing=missing, encoding=encoding, preprocessing=pretrained.preprocessing
    )
    # What it has learned is to be nudged, and not overwritten.
    backbone = pretrained.network(until="features").freeze(frozen).tune(rate_factor=0.01)
    features = pretrained.predict("a", layer="features")
    pool = [GlobalAvgPooling().freeze(frozen)] if features.ndim == 3 else []
    # Embeddings of length 1 are too small for the head's rate, so they are normalized anew.
    return Training(
        data=texts, layers=[backbone, pool, LayerNorm(name="head_norm"), new_head(features.shape[-1], texts)],
        loss=SoftmaxCrossEntropy(class_weights=texts.class_weights() if balance else None),
        optimizer=AdamW(Warmup(Cosine(rate))), epochs=epochs, batch_size=batch_size, cache_features=frozen,
    )  # fmt: skip
