"""A drawn table of numbers and a label, and a model of it."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.races.race import Draw, require
from veles_lite.units import FullyConnected, Relu, SoftmaxCrossEntropy, Training, load_dataset

LABEL, CLASSES = "kind", np.array(["first", "second", "third"])
SHAPES = {"small": (500, 18), "large": (200_000, 18), "wide": (2000, 1900)}
"""Rows and columns of numbers. The wide table has as many cells as the large one."""


def drawn_table(draw: Draw, rows: int, columns: int = 18) -> tuple[Any, str]:
    """A pandas frame, whose first three columns decide the label."""
    require("pandas")
    import pandas

    drawn = draw.near(rows)  # and the columns keep the number of cells, which a target in seconds is for
    x = draw.random.standard_normal((drawn, round(rows * columns / drawn)))
    classes = draw.integers(len(CLASSES), len(x))
    x[np.arange(len(x)), classes] += 5
    frame = pandas.DataFrame((10 * x + 50).round(3), columns=[f"x{column}" for column in range(x.shape[1])])
    return frame.assign(**{LABEL: CLASSES[classes]}), f"{len(x):,} rows × {x.shape[1] + 1}"


def of_size(draw: Draw, size: str) -> tuple[Any, str]:
    return drawn_table(draw, *SHAPES[size])


def with_other_types(draw: Draw, frame: Any) -> Any:
    """Six of its columns become counts, gaps, categories, flags, timestamps and amounts."""
    count, towns = len(frame), np.array([f"town {number}" for number in range(10)])
    return frame.assign(
        x3=draw.integers(1000, count),
        x4=frame["x4"].where(draw.integers(20, count) > 0),
        x5=towns[draw.integers(len(towns), count)],
        x6=draw.integers(2, count) > 0,
        x7=np.datetime64("2022-01-01T00:00:00") + draw.integers(10**8, count),
        x8=frame["x8"].map(lambda value: f"${100 * abs(value):,.2f}"),
    )


def saved_model(frame: Any) -> tuple[Path, Path]:
    """Its snapshot, and its ONNX file, which takes the columns' numbers as they are."""
    require("onnx")
    layers = [FullyConnected(64), Relu(), FullyConnected(len(CLASSES))]
    training = Training(load_dataset(frame[:300], label=LABEL), layers, SoftmaxCrossEntropy(), epochs=3)
    training.fit(device="numpy", progress=False)
    training.save(snapshot := Path("table.safetensors"))
    training.as_model().export(exported := Path("table.onnx"))
    return snapshot, exported
