"""How a user's files become a network's input. It is fitted once, and travels with the model."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from veles_lite import settings
from veles_lite.array import Values

INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""In the order of Pillow's numbers for them."""


@dataclass(frozen=True)
class Scaling:
    """(value - mean) / deviation, along the last axis."""

    mean: list[float]
    deviation: list[float]

    def apply(self, values: Values) -> Values:
        # numpy is slow along a short last axis, so it gets whole rows of pixels.
        repeats = (values.shape[-2] if values.ndim > 2 else 1, 1)
        mean, deviation = (np.tile(np.array(part, values.dtype), repeats) for part in (self.mean, self.deviation))
        scaled: Values = (values - mean) / deviation if values.ndim > 1 else (values - mean[0]) / deviation[0]
        return scaled

    def undo(self, values: Values) -> Values:
        restored: Values = values * np.array(self.deviation) + self.mean
        return restored


@dataclass(frozen=True)
class ImageFormat:
    rows: int
    columns: int
    channels: int
    resize: str = "stretch"
    share: float = 1.0
    """How much of the shorter side a crop takes."""
    channels_first: bool = False
    interpolation: str = "bicubic"
    exact: bool = False
    """Whether it takes no shortcuts: a JPEG is decoded whole, and an image is resized whole before it is cropped."""

    @property
    def shape(self) -> tuple[int, int, int]:
        size = self.rows, self.columns
        return (self.channels, *size) if self.channels_first else (*size, self.channels)

    def __post_init__(self) -> None:
        settings.choice("resize", self.resize, ("stretch", "crop"))
        settings.choice("interpolation", self.interpolation, INTERPOLATIONS)


@dataclass(frozen=True)
class TextFormat:
    tokenizer: str = field(repr=False)
    """As the tokenizers library stores one."""
    longest: int
    """In tokens. Longer texts are cut."""
    pair_offset: int = 0
    """What is added to the tokens of a pair's second text."""
    start: int | None = None
    end: int | None = None
    """For a language model: the tokens that begin and end a text."""
    column: str = "text"
    """Where a table has the texts."""


@dataclass(frozen=True)
class Column:
    name: str
    categories: list[str] | None = None
    """One feature for each, or None for a number."""
    fill: float = 0.0
    """What stands in for a missing number."""

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)


@dataclass(frozen=True)
class TableFormat:
    columns: list[Column]
    label: str
    missing: str
    decimal: str = "."


@dataclass(frozen=True)
class Preprocessing:
    images: ImageFormat | None = None
    table: TableFormat | None = None
    inputs: Scaling | None = None
    targets: Scaling | None = None
    """A data set holds values as they were. The loader scales them, and predictions are scaled back."""
    label: str | None = None
    """The array of an .npz that held the labels, or their column beside texts."""
    text: TextFormat | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Preprocessing:
        images, table, inputs, targets = (fields[name] for name in ("images", "table", "inputs", "targets"))
        return cls(
            images and ImageFormat(**images),
            table and TableFormat(**table | {"columns": [Column(**column) for column in table["columns"]]}),
            inputs and Scaling(**inputs),
            targets and Scaling(**targets),
            fields["label"],
            TextFormat(**text) if (text := fields.get("text")) else None,
        )
