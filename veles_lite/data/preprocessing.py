"""How a user's files become a network's input. It is fitted once, and travels with the model."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from veles_lite import limits, settings
from veles_lite.array import Values
from veles_lite.data.tables import dates

INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""In the order of Pillow's numbers for them."""


@dataclass(frozen=True)
class Scaling:
    """(value - mean) / deviation, along the last axis."""

    mean: list[float]
    deviation: list[float]

    def __post_init__(self) -> None:
        if len(self.mean) != len(self.deviation) or not np.isfinite([self.mean, self.deviation]).all():
            raise ValueError("a scaling needs a finite deviation for each finite mean")

    def apply(self, values: Values) -> Values:
        values = values if values.dtype.kind == "f" else values.astype(np.float32)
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
    """With "none", the rows and columns are those of the crops that are trained on."""
    share: float = 1.0
    """How much of the shorter side a crop takes."""
    channels_first: bool = False
    interpolation: str = "bicubic"
    exact_resize: bool = False
    """Whether it takes no shortcuts: a JPEG is decoded whole, and an image is resized whole before it is cropped."""
    high_bit_depth: bool = False
    """Whether it keeps more than 8 bits, as floats with 65,535 as 1."""
    deep_colours: bool = False
    """Whether such floats have colours. Otherwise all channels get the same grey."""
    planes: int = 1
    """How many planes of a stack make the channels of one sample."""
    own_scale: bool = False
    """Whether the images came in this size. A model with a result for each pixel then resizes no others to it."""
    quick_resize: bool = False
    """Whether an image first shrinks by the largest whole factors that fit, a JPEG while it is decoded."""
    rounds_as_timm: bool = False
    """Whether an exact crop's sizes and corner are rounded as timm does, and not as transformers does."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32 if self.high_bit_depth else np.uint8)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.shape_for(self.rows, self.columns)

    def shape_for(self, rows: int, columns: int) -> tuple[int, int, int]:
        """That of the sample which an image of this size becomes."""
        size = (rows, columns) if self.resize == "none" else (self.rows, self.columns)
        return (self.channels, *size) if self.channels_first else (*size, self.channels)

    def __post_init__(self) -> None:
        settings.choice("resize", self.resize, ("stretch", "crop", "none"))
        settings.choice("interpolation", self.interpolation, INTERPOLATIONS)
        rows, columns, channels = (settings.integer("each size of an image", size) for size in self.shape)
        if self.channels % settings.integer("planes", self.planes):
            raise ValueError(f"{self.planes} planes don't make {self.channels} channels")
        share = settings.number("share", self.share, least=1e-3)
        limits.require_values(rows * columns * channels / min(1, share) ** 2, "one image")


@dataclass(frozen=True)
class Writing:
    """How a language model writes, unless a call of `generate` says otherwise."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    tokens: int | None = None
    tokens_with_the_prompt: int | None = None
    more_ends: list[int] = field(default_factory=list)
    """Other tokens that end a text."""

    def __post_init__(self) -> None:
        settings.number("temperature", self.temperature)
        settings.number("repetition_penalty", self.repetition_penalty, least=1e-3)
        settings.fraction("top_p", self.top_p)
        for name in ("top_k", "tokens", "tokens_with_the_prompt"):
            if getattr(self, name) is not None:
                settings.integer(name, getattr(self, name))


@dataclass(frozen=True)
class TextFormat:
    tokenizer: str = field(repr=False)
    """As the tokenizers library stores one."""
    max_length: int
    """In tokens. Longer texts are cut."""
    pair_offset: int = 0
    """What is added to the tokens of a pair's second text."""
    start: int | None = None
    end: int | None = None
    """For a language model: the tokens that begin and end a text."""
    column: str = "text"
    """Where a table has the texts."""
    prompt: str = ""
    """It goes before each text."""
    writing: Writing = field(default_factory=Writing)


@dataclass(frozen=True)
class Column:
    """How a column becomes features: its numbers first, then a 0 or 1 for each category or word, and for a gap."""

    name: str
    categories: list[str] | None = None
    fill: float = 0.0
    """What stands in for a missing number or date."""
    kind: Literal["plain", "embedded", "date", "text"] = "plain"
    """A plain one has numbers, or a feature for each category. An embedded one has its category's place, from 1."""
    flagged: bool = False
    """Whether a gap has a feature of its own."""
    words: list[str] = field(default_factory=list)
    """Those that recur among numbers, a text's vocabulary, or the parts of a date."""
    unit: str = ""
    origin: float = 0.0
    """It is subtracted before float32 could lose the differences."""
    day_first: bool | None = None
    is_a_flag: bool = False
    """Whether its numbers were only 0 and 1, so that true and false mean those."""
    thousands: bool = False
    """Whether its numbers were written like 1,234, which is then no longer in doubt."""
    unspaced: bool = False
    """Whether a script without spaces, such as Chinese, is cut into characters and their pairs."""

    def __post_init__(self) -> None:
        categories = () if self.categories is None else self.categories
        if not all(isinstance(text, str) for text in (self.name, self.unit, *categories, *self.words)):
            raise ValueError("a column's name, unit, categories and words must be strings")
        if not all(isinstance(number, Real) for number in (self.fill, self.origin)):
            raise ValueError(f"the column {self.name!r} needs numbers as its fill and origin")
        if self.kind == "date" and not {*self.words} <= dates.PARTS.keys():
            raise ValueError(f"the column {self.name!r} names unknown parts of a date")

    @property
    def numbers(self) -> int:
        """How many of its features are measurements."""
        return len(self.words) if self.kind == "date" else int(self.categories is None)

    @property
    def is_a_number(self) -> bool:
        return self.kind == "plain" and self.categories is None

    @cached_property
    def places(self) -> dict[str, int]:
        """Those of its categories, or else of its words, by what cells are matched on."""
        from veles_lite.data.tables.cells import category_key  # which imports this module

        names = self.words if self.categories is None else self.categories
        return {name if self.kind == "text" else category_key(name): place for place, name in enumerate(names)}

    @cached_property
    def value_places(self) -> dict[str | float, int]:
        """The places of its codes and dates, by `value_key`. Empty if only their spellings tell any two apart."""
        from veles_lite.data.tables.cells import value_key

        pairs = [(key, place) for name, place in self.places.items() if (key := value_key(name)) is not None]
        places = dict(pairs)
        return places if len(places) == len(pairs) else {}

    @cached_property
    def width(self) -> int:
        if self.kind == "embedded":
            return 1
        return self.numbers + len(self.categories or ()) + len(self.words) * (self.kind != "date") + self.flagged


@dataclass(frozen=True)
class SeriesFormat:
    """A forecaster takes the last `context` values, and the calendar of the step after them."""

    time: Column
    value: Column
    context: int
    horizon: int
    step: float
    in_months: bool
    """Whether the step counts months, and not seconds or plain numbers."""
    season: int
    decimal: str = "."
    local: bool = False
    """Whether times with a zone go by its clock, on which midnight stays midnight when summer time starts."""
    weekdays: str = "1111111"
    """The days that have steps, from Monday on."""
    hours: list[float] = field(default_factory=list)
    """If only some of a day's steps are taken: their seconds since midnight."""

    def __post_init__(self) -> None:
        for name in ("context", "horizon", "season"):
            limits.require_axis(settings.integer(name, getattr(self, name), least=0))
        if not re.fullmatch("(?=.*1)[01]{7}", self.weekdays) or not all(isinstance(own, Real) for own in self.hours):
            raise ValueError("a series needs a 0 or a 1 for each weekday, and numbers as its hours")


class BareNumbers(NamedTuple):
    columns: list[int]
    features: Values
    origins: Values | None
    others: list[int]
    """The remaining columns."""


@dataclass(frozen=True)
class TableFormat:
    columns: list[Column]
    label: str
    missing: str
    decimal: str = "."
    label_unit: str = ""

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) for text in (self.label, self.label_unit, self.decimal)):
            raise ValueError("a table's label, its unit and the decimal mark must be strings")

    @cached_property
    def starts(self) -> list[int]:
        """Each column's first feature, and then the number of all."""
        return [*itertools.accumulate((column.width for column in self.columns), initial=0)]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @cached_property
    def bare(self) -> BareNumbers:
        """The columns whose first feature is the cell's number. They are read together."""
        own = [place for place, column in enumerate(self.columns) if column.is_a_number and column.unit != "%"]
        origins = np.array([self.columns[place].origin for place in own])
        starts = np.array([self.starts[place] for place in own], int)
        others = sorted({*range(len(self.columns))} - {*own})
        return BareNumbers(own, starts, origins if origins.any() else None, others)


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
    series: SeriesFormat | None = None
    feature_names: list[str] | None = None
    """The columns of a data frame that was given as an array."""
    tags: str | None = None
    """If several classes may hold at once, what stands between them in a label."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Preprocessing:
        images, table, inputs, targets = (fields[name] for name in ("images", "table", "inputs", "targets"))
        series: Any = fields.get("series")
        text: Any = fields.get("text")
        return cls(
            images and ImageFormat(**images),
            table and TableFormat(**table | {"columns": [Column(**column) for column in table["columns"]]}),
            inputs and Scaling(**inputs),
            targets and Scaling(**targets),
            fields["label"],
            text and TextFormat(**text | {"writing": Writing(**text.get("writing", {}))}),
            series and SeriesFormat(**series | {name: Column(**series[name]) for name in ("time", "value")}),
            fields.get("feature_names"),
            str(fields["tags"]) if fields.get("tags") else None,
        )
