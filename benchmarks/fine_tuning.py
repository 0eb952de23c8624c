"""Scores `classify_text` and `finetune` beside logistic regression, on the same splits."""

import argparse
import csv
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_union

from veles_lite.units import Dataset, Training, load_model
from veles_lite.workflows import classify_images, classify_text, finetune

Scores = Iterator[tuple[str, float]]
_SPLITS = ("test", "validation", "train")


def regression_accuracy(features: dict[str, Any], data: Dataset) -> float:
    """On the test set, with the regularization that does best on the validation set."""
    pairs = {name: (features[name], np.asarray(split.y)) for name, split in data.splits.items()}
    fits = [LogisticRegression(C=strength, max_iter=2000).fit(*pairs["train"]) for strength in 10.0 ** np.arange(-2, 3)]
    return max(fits, key=lambda fit: fit.score(*pairs["validation"])).score(*pairs["test"])


def tf_idf(file: Path, column: str, data: Dataset) -> dict[str, Any]:
    """Of words and their pairs, and of 2 to 5 characters. No text may span lines."""
    with file.open(encoding="utf-8", newline="") as lines:
        by_line = {str(number): row[column] for number, row in enumerate(csv.DictReader(lines), start=2)}
    texts = {name: [by_line[str(line)] for line in lines] for name, lines in data.names.items()}
    kinds = [("word", (1, 2)), ("char_wb", (2, 5))]
    union = make_union(*(TfidfVectorizer(analyzer=kind, ngram_range=n, sublinear_tf=True) for kind, n in kinds))
    union.fit(texts["train"])
    return {name: union.transform(own) for name, own in texts.items()}


def accuracy(training: Training) -> float:
    training.fit(progress=False)
    return training.decision.test.accuracy


def on_features(model: str, data: Dataset) -> float:
    predict = load_model(model).predict
    return regression_accuracy({name: predict(split.x, layer="features") for name, split in data.splits.items()}, data)


def split_at_random(pictures: Path, seed: int, into: Path) -> str:
    """Of each class, a third is for test and an eighth for validation."""
    random = np.random.default_rng(seed)
    for kind in sorted(pictures.iterdir()):
        files = random.permutation(sorted(kind.iterdir()))
        for split, some in zip(_SPLITS, np.split(files, [len(files) // 3, 11 * len(files) // 24]), strict=True):
            (folder := into / split / kind.name).mkdir(parents=True)
            for file in some:
                shutil.copy(file, folder)
    return str(into)


def of_pictures(folder: str, model: str, more: bool) -> Scores:
    frozen = finetune.workflow(folder, model)
    yield "finetune", accuracy(frozen)
    yield "logistic regression on its features", on_features(model, frozen.data)
    if more:
        yield "finetune frozen=false", accuracy(finetune.workflow(folder, model, frozen=False))
        yield "classify_images", accuracy(classify_images.workflow(folder))


def of_texts(file: Path, model: str) -> Scores:
    frozen, tuned = (classify_text.workflow(str(file), "text", "label", model, frozen) for frozen in (True, False))
    yield "classify_text", accuracy(tuned)
    yield "classify_text frozen=true", accuracy(frozen)
    yield "logistic regression on its features", on_features(model, frozen.data)
    yield "logistic regression on TF-IDF", regression_accuracy(tf_idf(file, "text", frozen.data), frozen.data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder for each class, or a CSV file of text and label")
    parser.add_argument("model")
    parser.add_argument("--splits", type=int, default=8, help="of pictures")
    parser.add_argument("--more", action="store_true", help="on the first split, also unfrozen, and from scratch")
    options = parser.parse_args()
    scores = defaultdict(list)
    for seed in range(options.splits if options.data.is_dir() else 1):
        with tempfile.TemporaryDirectory() as folder:
            if options.data.is_dir():
                split = split_at_random(options.data, seed, Path(folder))
                found = of_pictures(split, options.model, options.more and not seed)
            else:
                found = of_texts(options.data, options.model)
            for name, score in found:
                scores[name].append(score)
    for name, own in scores.items():
        print(f"{name}: {np.mean(own):.1%} ({', '.join(f'{score:.1%}' for score in own)})")


if __name__ == "__main__":
    main()
