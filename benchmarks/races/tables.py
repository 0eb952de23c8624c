"""A drawn table of numbers and a label, and a model of it."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.races.race import Draw, require
from veles_lite.units import FullyConnected, Relu, SoftmaxCrossEntropy, Training, load_dataset

LABEL, CLASSES = "kind", np.array(["first", "second", "third"])
SIZES = "small", "large"


def drawn_table(draw: Draw, rows: int, columns: int = 18) -> tuple[Any, str]:
    """A pandas frame, whose first three columns decide the label."""
    require("pandas")
    import pandas

    x = draw.random.standard_normal((draw.near(rows), draw.near(columns)))
    classes = draw.integers(len(CLASSES), len(x))
    x[np.arange(len(x)), classes] += 5
    frame = pandas.DataFrame((10 * x + 50).round(3), columns=[f"x{column}" for column in range(x.shape[1])])
    return frame.assign(**{LABEL: CLASSES[classes]}), f"{len(x):,} rows × {x.shape[1] + 1}"


def of_size(draw: Draw, size: str) -> tuple[Any, str]:
    return drawn_table(draw, 500 if size == "small" else 15_000)


def saved_model(frame: Any) -> tuple[Path, Path]:
    """Its snapshot, and its ONNX file, which takes the columns' numbers as they are."""
    require("onnx")
    layers = [FullyConnected(64), Relu(), FullyConnected(len(CLASSES))]
    training = Training(load_dataset(frame[:300], label=LABEL), layers, SoftmaxCrossEntropy(), epochs=3)
    training.fit(device="numpy", progress=False)
    training.save(snapshot := Path("table.safetensors"))
    training.as_model().export(exported := Path("table.onnx"))
    return snapshot, exported
