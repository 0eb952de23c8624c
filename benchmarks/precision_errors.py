"""How far the answers in bfloat16 and int8 agree with those in float32, and the models' memory."""

import argparse
import gc
import tracemalloc
from pathlib import Path

import numpy as np

from benchmarks.races import peers
from benchmarks.races.model_files import MINILM, minilm_quantized, sentences
from benchmarks.races.predictions import embedding
from veles_lite.units import Model, load_model

RESNET, PRECISIONS = "timm/resnet18.a1_in1k", ("float32", "bfloat16", "int8")


def _built(name: str, precision: str, x: object) -> Model:
    """A model whose layers were read uses no stored program, which is mapped and so wouldn't be counted."""
    model = load_model(name, "cpu", precision=precision)
    _ = model.layers
    model.predict(x)
    return model


def measured(name: str, x: object) -> dict[str, Model]:
    """Prints what the model holds in each precision after one prediction: weights, packed copies and activations."""
    _built(name, "float32", x)  # imports and caches are no part of a model
    models = {}
    for precision in PRECISIONS:
        tracemalloc.start()
        models[precision] = _built(name, precision, x)
        gc.collect()
        print(f"{name} in {precision} holds {tracemalloc.get_traced_memory()[0] / 1e6:.1f} MB.")
        tracemalloc.stop()
    return models


def compare_embeddings() -> None:
    texts = sentences()[:256]
    answers = {precision: model.predict(texts) for precision, model in measured(MINILM, "A text.").items()}
    answers["onnxruntime's int8"] = embedding(texts)(peers.session_of(minilm_quantized(), peers.CORES))
    exact = answers.pop("float32")
    for name, answer in answers.items():
        cosines = (answer * exact).sum(axis=1)
        print(f"{name}: cosines to float32 average {cosines.mean():.4f}, and the least is {cosines.min():.4f}.")


def compare_classes(pictures: Path | None) -> None:
    models = measured(RESNET, np.zeros((1, 224, 224, 3), np.uint8))
    if pictures:
        exact, *others = (model.predict(pictures).argmax(axis=1) for model in models.values())
        for precision, classes in zip(PRECISIONS[1:], others, strict=True):
            print(f"{precision}: the same top class on {np.mean(classes == exact):.1%} of {len(exact)} pictures.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=Path, help="a folder of real ones, to compare the top classes on")
    pictures = parser.parse_args().pictures
    compare_embeddings()
    compare_classes(pictures)


if __name__ == "__main__":
    main()
