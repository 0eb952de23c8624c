"""Folders of images: a folder for each class, images beside their masks or a table of labels, or images alone."""

import hashlib
import itertools
import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.array import Shape, Values
from veles_lite.data.files import images, masks, pixels
from veles_lite.data.files.decoding import MOST_BYTES, Header
from veles_lite.data.files.label_tables import listed_in_tables
from veles_lite.data.files.loaded import SPLIT_NAMES, WHOLE, Loaded, RawSplit, in_natural_order, tidy
from veles_lite.data.files.spool import cached, spooled
from veles_lite.data.preprocessing import ImageFormat, Preprocessing
from veles_lite.data.rows import Rows, chunks
from veles_lite.errors import BadFormatError, suggest

_FEWEST_TO_HOLD_OUT_WHOLE = 5
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")
_MASK = re.compile(r"[-_ .](mask|seg|segmentation|gt|label)(_\d+)?$", re.IGNORECASE)
_LOG = logging.getLogger("veles_lite.data")

Listing = Mapping[Path, str | frozenset[str] | Path | None]
"""Each image, with its class, its tags, its mask or nothing."""
ChooseFormat = Callable[[list[Path], list[Path]], ImageFormat]
"""From the images and their masks."""


def read_image_folder(
    folder: Path,
    choose_format: ChooseFormat,
    classes: Sequence[str] | None = None,
    label: str | None = None,
    tags: str | None = None,
) -> Loaded:
    """Unless `classes` are given, they are those of the train set. `label` is a column of a table in the folder.

    With `classes`, `tags` is as in the `Preprocessing` of their model.
    """
    listings: Mapping[str, Listing]
    if label is None:
        listings, tags = listings_of(folder), None
    else:
        listings, tags = listed_in_tables(folder, label, tags, decides=classes is None)
    everything = {path: given for listing in listings.values() for path, given in listing.items()}
    if isinstance(next(iter(everything.values())), str | frozenset):
        _warn_of_strays(folder, listings)
    mask_files = {path: mask for path, mask in everything.items() if isinstance(mask, Path)}
    wanted = choose_format([*everything], [*mask_files.values()])
    parts = {}
    for split, listing in listings.items():
        samples = _Samples(folder, split, [*listing], wanted, may_be_several=bool(mask_files))
        labels = None
        if mask_files:
            colours, files = samples.masks(mask_files), [mask_files[path] for path in samples.sources]
            classes = classes or masks.class_names(colours, files)
            numbers = (masks.class_numbers(colours[rows], files[rows], classes) for rows in chunks(colours.shape))
            labels = Rows(spooled(numbers, colours.shape, np.int32))
        elif tags is not None:
            tagged = {path: own for path, own in listing.items() if isinstance(own, frozenset)}
            classes = classes or in_natural_order(frozenset[str]().union(*tagged.values()))
            labels = Rows(_tag_flags(tagged, classes)[samples.files])
        elif None not in listing.values():
            classes = classes or in_natural_order(set(map(str, listing.values())))
            labels = Rows(_class_numbers(listing, classes)[samples.files])
        parts[split] = RawSplit(Rows(samples.images()), labels, samples.names(), groups=samples.groups())
    whole = masks.WholeImages(mask_files, wanted, classes) if mask_files and wanted.resize == "none" else None
    return Loaded(parts, classes, Preprocessing(images=wanted, label=label, tags=tags), whole_images=whole)


def listings_of(folder: Path) -> Mapping[str, Listing]:
    """By split, for a folder without a table of labels."""
    listings = {split: _listing(path) for split, path in _split_folders(folder).items()}
    first, kind = next(iter(listings)), type(next(iter(next(iter(listings.values())).values())))
    for split, listing in listings.items():
        if not isinstance(next(iter(listing.values())), kind):
            raise BadFormatError(
                f"The {split} folder of {folder} isn't laid out like its {first} folder. If its images have no "
                "labels, move it away, and give it to `veles-lite predict`."
            )
    _count_skipped(folder)
    return listings


def whole_images_by_split(folder: Path, loaded: Loaded) -> dict[str, masks.WholeImages]:
    """For the splits whose crops are all that their images have."""
    if (whole := loaded.whole_images) is None:
        return {}
    files = {
        split: {folder / str(name).rpartition(":")[0] for name in np.asarray(part.names)}
        for split, part in loaded.parts.items()
    }
    return {
        split: replace(whole, files={path: mask for path, mask in whole.files.items() if path in own})
        for split, own in files.items()
        if all(own.isdisjoint(other) for other in files.values() if other is not own)
    }


class _Samples:
    """Those of one split. A file gives several as crops, or as the planes of a stack with a mask for each."""

    def __init__(self, folder: Path, split: str, paths: list[Path], wanted: ImageFormat, may_be_several: bool) -> None:
        self._folder, self._paths, self._wanted = folder, paths, wanted
        self._subject = f"{folder.resolve()} {split} {wanted}"
        self._is_cut = may_be_several or wanted.resize == "none"
        self._counts = [*map(self._count, paths, images.survey(paths))] if self._is_cut else [1] * len(paths)
        self.files = np.repeat(np.arange(len(paths)), self._counts)
        """For each sample, the number of its file."""
        self.sources = [paths[number] for number in self.files]

    def images(self) -> Values:
        def read(path: Path) -> Values:
            if self._is_cut:
                return self._crops(pixels.read_samples(path, self._wanted))
            return pixels.read_image(path, self._wanted)[None]

        return self._cached("images", self._paths, read, self._wanted.shape, self._wanted.dtype)

    def masks(self, files: Mapping[Path, Path]) -> Values:
        def read(path: Path) -> Values:
            return self._crops(masks.read_colours(path, files[path], self._wanted))

        sources = [*self._paths, *(files[path] for path in self._paths)]
        return self._cached("masks", sources, read, (self._wanted.rows, self._wanted.columns), np.dtype(np.int32))

    def names(self) -> list[str]:
        depth = len(self._folder.parts)
        names = ["/".join(path.parts[depth:]) for path in self._paths]
        if self._wanted.resize != "none" and len(self.files) == len(names):
            return names
        return [f"{name}:{n + 1}" for name, count in zip(names, self._counts, strict=True) for n in range(count)]

    def groups(self) -> Values | None:
        """The parts of one file are alike, so they are held out together, if there are files enough."""
        if len(self.files) == len(self._paths):
            return None
        return self.files if len(self._paths) >= _FEWEST_TO_HOLD_OUT_WHOLE else None

    def _cached(
        self, what: str, sources: list[Path], read: Callable[[Path], Values], sample: Shape, dtype: np.dtype[Any]
    ) -> Values:
        pieces = images.decoded(self._paths, read, max(self._counts) * math.prod(sample))
        return cached(f"{self._subject} {what}", sources, pieces, (len(self.files), *sample), dtype)

    def _count(self, path: Path, header: Header) -> int:
        count, wanted = pixels.sample_count(header, path, self._wanted), self._wanted
        if wanted.resize != "none":
            return count
        if header.rows < wanted.rows or header.columns < wanted.columns:
            raise BadFormatError(f"{path} is smaller than the model's crops of {wanted.columns}×{wanted.rows}.")
        return count * len(self._corners(header.rows, header.columns))

    def _corners(self, rows: int, columns: int) -> list[tuple[int, ...]]:
        """Of the fewest crops that cover an image."""
        sides = (rows, self._wanted.rows), (columns, self._wanted.columns)
        starts = (np.linspace(0, size - side, math.ceil(size / side)).astype(int) for size, side in sides)
        return [*itertools.product(*starts)]

    def _crops(self, planes: Values) -> Values:
        if self._wanted.resize != "none":
            return planes
        rows, columns, corners = self._wanted.rows, self._wanted.columns, self._corners(*planes.shape[1:3])
        return np.stack([plane[y : y + rows, x : x + columns] for plane in planes for y, x in corners])


def _count_skipped(folder: Path) -> None:
    if skipped := [path for path in images.other_files_in(folder) if path.name.casefold() not in _SYSTEM_FILES]:
        kinds = ", ".join(sorted({path.suffix or path.name for path in skipped})[:8])
        _LOG.warning("%s: %d files that can't be read as images are left out (%s).", folder, len(skipped), kinds)


def _warn_of_strays(folder: Path, listings: Mapping[str, Listing]) -> None:
    """Masks among the samples, and the same file in two classes or splits."""
    places = {path: (split, name) for split, listing in listings.items() for path, name in listing.items()}
    masked = {path: _MASK.sub("", path.stem) for path in places if _MASK.search(path.stem)}
    stems = {path.with_suffix("") for path in places} if masked else set()
    strays = [path for path, stem in masked.items() if stem and path.with_name(stem) in stems]
    if strays:
        _LOG.warning(
            "%s: %d images look like masks of others, such as %s, but are taken for samples. Move them away, or to "
            "segment, into images/ and masks/.", folder, len(strays), strays[0].name,
        )  # fmt: skip
    by_size: dict[int, list[Path]] = {}
    for path in places.keys() - strays:
        by_size.setdefault(path.stat().st_size, []).append(path)
    first: dict[bytes, Path] = {}
    copies = []
    suspects = (alike for alike in by_size.values() if alike[1:] and len({places[path] for path in alike}) > 1)
    for path in sorted(itertools.chain.from_iterable(suspects)):
        if path.stat().st_size <= MOST_BYTES:
            other = first.setdefault(hashlib.sha256(path.read_bytes()).digest(), path)
            copies += [(other, path)] * (places[other] != places[path])
    if copies:
        _LOG.warning(
            "%d images are copies of one in another class or split, such as %s and %s.", len(copies), *copies[0]
        )


def _split_of(name: str) -> str | None:
    """From a name such as "train", "Val" or "seg_test"."""
    return next((SPLIT_NAMES[word] for word in re.split(r"[-_ ]", name.casefold()) if word in SPLIT_NAMES), None)


def _split_folders(folder: Path) -> dict[str, Path]:
    subfolders = images.subfolders_of(folder)
    roles = {path: _split_of(path.name) for path in subfolders}
    named = [path for path, role in roles.items() if role]
    splits = {role: path for path, role in roles.items() if role}
    if "train" in splits and named != subfolders and not images.subfolders_of(splits["train"]):
        return {WHOLE: folder}  # "train" is a class here, and not a split
    if "train" not in splits:
        if named and len(named) == len(subfolders):
            raise BadFormatError(f"{folder} has a {named[0].name} folder, but no train folder.")
        return {WHOLE: folder}
    for path in subfolders:
        if path not in splits.values() and images.images_in(path):
            raise BadFormatError(
                f"{path} stands beside a train folder, where only one validation and one test folder belong."
            )
    return {split: splits[split] for split in ("train", "validation", "test") if split in splits}


def _listing(folder: Path) -> Listing:
    subfolders = {path: images.images_in(path) for path in images.subfolders_of(folder)}
    loose = images.images_in(folder, deep=False)
    roles = {path.name.casefold(): found for path, found in subfolders.items()}
    if "images" in roles and "masks" in roles:
        return _paired(folder, roles["images"], roles["masks"])
    filled = [path for path, found in subfolders.items() if found]
    if loose and filled:
        raise BadFormatError(f"{loose[0]} lies beside the classes' folders, so it has no class. Move it into one.")
    if not loose and not filled:
        raise BadFormatError(f"{folder} holds no images, and no IDX file of training images.")
    if len(filled) == 1 and any(map(images.images_in, images.subfolders_of(filled[0]))):
        raise BadFormatError(f"{folder} holds only the folder {filled[0].name}. Did you mean {filled[0]}?")
    for path in subfolders.keys() - filled:
        _LOG.warning("%s holds no images, and is left out.", path)
    listing: dict[Path, str | None] = dict.fromkeys(loose)
    for path in filled:
        listing |= dict.fromkeys(subfolders[path], tidy(path.name))
    return listing


def _paired(folder: Path, pictures: list[Path], mask_files: list[Path]) -> Listing:
    def by_stem(paths: list[Path], ending: str) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for path in paths:
            stem = tidy("/".join(path.relative_to(folder).with_suffix("").parts[1:])).casefold().removesuffix(ending)
            if found.setdefault(stem, path) is not path:
                raise BadFormatError(f"{found[stem]} and {path} have the same name, so they can't be paired.")
        return found

    ours, theirs = by_stem(pictures, ""), by_stem(mask_files, "_mask")
    for stem in sorted(ours.keys() ^ theirs.keys()):
        raise BadFormatError(f"{ours[stem]} has no mask." if stem in ours else f"{theirs[stem]} has no image.")
    if not ours:
        raise BadFormatError(f"{folder} holds no images.")
    return {path: theirs[stem] for stem, path in ours.items()}


def _tag_flags(tagged: Mapping[Path, frozenset[str]], classes: Sequence[str]) -> Values:
    """For each image and class, 1 if it holds."""
    numbers = {name.casefold(): number for number, name in enumerate(classes)}
    flags = np.zeros((len(tagged), len(classes)), np.float32)
    for row, (path, tags) in enumerate(tagged.items()):
        for tag in sorted(tags):
            if tag.casefold() not in numbers:
                raise BadFormatError(f"{path} has the tag {tag!r}, which isn't trained.{suggest(tag, classes)}")
            flags[row, numbers[tag.casefold()]] = 1
    return flags


def _class_numbers(listing: Listing, classes: Sequence[str]) -> Values:
    numbers = {name: number for number, name in enumerate(classes)}
    for path, name in listing.items():
        if name not in numbers:
            raise BadFormatError(f"{path} is of the class {name!r}, which isn't trained.{suggest(str(name), classes)}")
    return np.array([numbers[str(name)] for name in listing.values()], np.int32)
