"""Scores `classify_text` and `finetune` beside logistic regression, on the same splits."""

import argparse
import csv
import time
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_union

from veles_lite.units import Dataset, Training, load_model
from veles_lite.workflows import classify_text, finetune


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


def score(training: Training, seed: int) -> str:
    start = time.perf_counter()
    training.fit(seed=seed, progress=False)
    return f"{training.decision.test.accuracy:.1%} in {time.perf_counter() - start:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of pictures, or a CSV file with the columns text and label")
    parser.add_argument("model")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--frozen-only", action="store_true")
    options = parser.parse_args()

    def workflow(frozen: bool) -> Training:
        if options.data.is_dir():
            return finetune.workflow(str(options.data), options.model, frozen)
        return classify_text.workflow(str(options.data), "text", "label", options.model, frozen)

    data, model = workflow(True).data, load_model(options.model)
    features = {name: model.predict(split.x, layer="features") for name, split in data.splits.items()}
    print(f"{data}\nLogistic regression on the model's features: {regression_accuracy(features, data):.1%}")
    if options.data.is_file():
        print(f"Logistic regression on TF-IDF: {regression_accuracy(tf_idf(options.data, 'text', data), data):.1%}")
    for frozen in (True,) if options.frozen_only else (True, False):
        print(f"{frozen=}:", ", ".join(score(workflow(frozen), seed) for seed in range(options.seeds)), flush=True)


if __name__ == "__main__":
    main()
