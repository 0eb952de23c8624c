"""Masks: their colours as classes, and images that are scored against them whole."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files import images, pixels
from veles_lite.data.preprocessing import ImageFormat
from veles_lite.errors import BadFormatError

_MOST_CLASSES = 256


@dataclass(frozen=True)
class WholeImages:
    """Images at their own sizes, each with its mask or without any. They are read one at a time."""

    files: Mapping[Path, Path | None]
    wanted: ImageFormat
    classes: Sequence[str] | None
    """Without names, a class is known by its grey value."""

    def sizes(self) -> set[tuple[int, int]]:
        return {(header.rows, header.columns) for header in images.survey([*self.files])}

    def subset(self, rows: Values) -> WholeImages:
        pairs = [*self.files.items()]
        return replace(self, files=dict(pairs[row] for row in rows))

    def __iter__(self) -> Iterator[tuple[Values, Values | None]]:
        for image, mask in self.files.items():
            x = pixels.read_samples(image, self.wanted)
            if mask is None:
                yield x, None
            else:
                colours = read_colours(image, mask, self.wanted)
                yield x, class_numbers(colours, [mask] * len(x), self.classes or [*map(str, range(_MOST_CLASSES))])


def read_colours(image: Path, mask: Path, wanted: ImageFormat) -> Values:
    """Those of a mask's planes, in the size that its image gets."""
    ours, theirs = images.survey([image, mask])
    if abs(ours.rows * theirs.columns / (ours.columns * theirs.rows) - 1) > 0.05:
        raise BadFormatError(
            f"{mask} is {theirs.columns}×{theirs.rows}, but {image} is {ours.columns}×{ours.rows} when upright."
        )
    if theirs.planes != pixels.sample_count(ours, image, wanted):
        raise BadFormatError(f"{mask} has {theirs.planes} planes, but {image} has {ours.planes}.")
    if wanted.resize == "none":
        wanted = ImageFormat(ours.rows, ours.columns, 1)
    return pixels.read_masks(mask, replace(wanted, channels_first=False))


def colour_name(colour: int) -> str:
    """A mask's class: "128" for a grey, and otherwise "#ff8000"."""
    if colour < 0 or colour % 0x010101 == 0:
        return str(-colour if colour < 0 else colour // 0x010101)
    return f"#{colour:06x}"


def colour_of(name: str) -> tuple[int, ...] | None:
    """The way back from `colour_name`, to red, green and blue."""
    if re.fullmatch("#[0-9a-f]{6}", name):
        return tuple(bytes.fromhex(name[1:]))
    return (int(name),) * 3 if name.isdecimal() and int(name) < 256 else None


def class_names(masks: Values, paths: Sequence[Path]) -> list[str]:
    """`paths` has each mask's file."""
    colours: set[int] = set()
    for path, mask in zip(paths, masks, strict=True):
        colours.update(_colours_in(mask).tolist())
        if len(colours) > _MOST_CLASSES:
            raise BadFormatError(
                f"With {path}, the masks have more than {_MOST_CLASSES} colours. Each class needs one flat colour."
            )
    if len(colours) < 2:
        raise BadFormatError(f"All masks, such as {path}, are of one colour. Transparency doesn't count as one.")
    return [colour_name(colour) for colour in sorted(colours, key=lambda colour: (colour < 0, abs(colour)))]


def class_numbers(masks: Values, paths: Sequence[Path], classes: Sequence[str]) -> Values:
    numbers, colours = {name: number for number, name in enumerate(classes)}, _colours_in(masks)
    for colour in colours.tolist():
        if colour_name(colour) not in numbers:
            path = paths[np.argwhere(masks == colour)[0, 0]]
            raise BadFormatError(f"{path} has the colour {colour_name(colour)}, which no trained class has.")
    table = np.array([numbers[colour_name(colour)] for colour in colours.tolist()], np.int32)
    return table[np.searchsorted(colours, masks)]


def _colours_in(masks: Values) -> Values:
    """A mask has long runs, of which only the first pixels need sorting."""
    flat = masks.ravel()
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))
