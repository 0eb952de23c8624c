"""Folders of images: a folder for each class, images beside their masks or a table of labels, or images alone."""

import hashlib
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files import images
from veles_lite.data.files.label_tables import listed_in_tables
from veles_lite.data.files.loaded import SPLIT_NAMES, WHOLE, Loaded, RawSplit, in_natural_order, tidy
from veles_lite.data.files.spool import cached, spooled
from veles_lite.data.preprocessing import ImageFormat, Preprocessing
from veles_lite.data.rows import Rows, chunks
from veles_lite.errors import BadFormatError, suggest

_MOST_MASK_CLASSES = 256
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")
_MASK = re.compile(r"[-_ .](mask|seg|segmentation|gt|label)(_\d+)?$", re.IGNORECASE)
_LOG = logging.getLogger("veles_lite.data")

Listing = Mapping[Path, str | Path | None]
"""Each image, with its class, its mask or nothing."""


def read_image_folder(
    folder: Path,
    choose_format: Callable[[list[Path]], ImageFormat],
    classes: Sequence[str] | None = None,
    label: str | None = None,
) -> Loaded:
    """Unless `classes` are given, they are those of the train set. `label` is a column of a table in the folder."""
    listings: Mapping[str, Listing] = (
        {split: _listing(path) for split, path in _split_folders(folder).items()}
        if label is None
        else {**listed_in_tables(folder, label)}
    )
    first, kind = next(iter(listings)), type(next(iter(next(iter(listings.values())).values())))
    for split, listing in listings.items():
        if not isinstance(next(iter(listing.values())), kind):
            raise BadFormatError(
                f"The {split} folder of {folder} isn't laid out like its {first} folder. If its images have no "
                "labels, move it away, and give it to `veles-lite predict`."
            )
    if label is None:
        _count_skipped(folder)
    if issubclass(kind, str):
        _warn_of_strays(folder, listings)
    wanted = choose_format([path for listing in listings.values() for path in listing])
    labels: dict[str, Values] = {}
    if issubclass(kind, str):
        classes = classes or in_natural_order(set(map(str, listings[first].values())))
        labels = {split: _class_numbers(listing, classes) for split, listing in listings.items()}
    elif issubclass(kind, Path):
        masks = {split: _read_masks(folder, split, listing, wanted) for split, listing in listings.items()}
        classes = classes or [colour_name(colour) for colour in _colours(masks[first], listings[first])]
        labels = {split: _pixel_classes(masks[split], listing, classes) for split, listing in listings.items()}
    parts = {}
    for split, listing in listings.items():
        paths, shape = list(listing), (len(listing), *wanted.shape)
        pieces = images.decoded(paths, partial(images.read_image, wanted=wanted))
        x = cached(f"{folder.resolve()} {split} {wanted}", paths, pieces, shape, wanted.dtype)
        names = [path.relative_to(folder).as_posix() for path in paths]
        parts[split] = RawSplit(Rows(x), Rows(labels[split]) if labels else None, names)
    return Loaded(parts, classes, Preprocessing(images=wanted, label=label))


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


def _count_skipped(folder: Path) -> None:
    def others(place: Path) -> list[Path]:
        found = (file for path in images.entries(place) for file in (others(path) if path.is_dir() else [path]))
        return [path for path in found if not images.is_image(path) and path.name.casefold() not in _SYSTEM_FILES]

    if skipped := others(folder):
        kinds = ", ".join(sorted({path.suffix or path.name for path in skipped})[:8])
        _LOG.warning("%s: %d files that can't be read as images are left out (%s).", folder, len(skipped), kinds)


def _warn_of_strays(folder: Path, listings: Mapping[str, Listing]) -> None:
    """Masks among the samples, and the same file in two classes or splits."""
    places = {path: (split, name) for split, listing in listings.items() for path, name in listing.items()}
    stems = {path.with_suffix("") for path in places}
    masks = [p for p in places if (own := _MASK.sub("", p.stem)) not in ("", p.stem) and p.with_name(own) in stems]
    if masks:
        _LOG.warning(
            "%s: %d images look like masks of others, such as %s, but are taken for samples. Move them away, or to "
            "segment, into images/ and masks/.", folder, len(masks), masks[0].name,
        )  # fmt: skip
    by_size: dict[int, list[Path]] = {}
    for path in places.keys() - masks:
        by_size.setdefault(path.stat().st_size, []).append(path)
    first: dict[bytes, Path] = {}
    copies = []
    for path in sorted(path for alike in by_size.values() if alike[1:] for path in alike):
        if path.stat().st_size <= images.MOST_BYTES:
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
    subfolders = [path for path in images.entries(folder) if path.is_dir()]
    roles = {path: _split_of(path.name) for path in subfolders}
    named = [path for path, role in roles.items() if role]
    splits = {role: path for path, role in roles.items() if role}
    if "train" in splits and named != subfolders and not any(map(Path.is_dir, images.entries(splits["train"]))):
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
    subfolders = {path: images.images_in(path) for path in images.entries(folder) if path.is_dir()}
    loose = [path for path in images.entries(folder) if images.is_image(path)]
    roles = {path.name.casefold(): found for path, found in subfolders.items()}
    if "images" in roles and "masks" in roles:
        return _paired(folder, roles["images"], roles["masks"])
    filled = [path for path, found in subfolders.items() if found]
    if loose and filled:
        raise BadFormatError(f"{loose[0]} lies beside the classes' folders, so it has no class. Move it into one.")
    if not loose and not filled:
        raise BadFormatError(f"{folder} holds no images, and no IDX file of training images.")
    if len(filled) == 1 and any(path.is_dir() and images.images_in(path) for path in images.entries(filled[0])):
        raise BadFormatError(f"{folder} holds only the folder {filled[0].name}. Did you mean {filled[0]}?")
    for path in subfolders.keys() - filled:
        _LOG.warning("%s holds no images, and is left out.", path)
    return {**dict.fromkeys(loose), **{image: tidy(path.name) for path in filled for image in subfolders[path]}}


def _paired(folder: Path, pictures: list[Path], masks: list[Path]) -> Listing:
    def by_stem(paths: list[Path], ending: str) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for path in paths:
            stem = tidy("/".join(path.relative_to(folder).with_suffix("").parts[1:])).casefold().removesuffix(ending)
            if found.setdefault(stem, path) is not path:
                raise BadFormatError(f"{found[stem]} and {path} have the same name, so they can't be paired.")
        return found

    ours, theirs = by_stem(pictures, ""), by_stem(masks, "_mask")
    for stem in sorted(ours.keys() ^ theirs.keys()):
        raise BadFormatError(f"{ours[stem]} has no mask." if stem in ours else f"{theirs[stem]} has no image.")
    if not ours:
        raise BadFormatError(f"{folder} holds no images.")
    return {path: theirs[stem] for stem, path in ours.items()}


def _class_numbers(listing: Listing, classes: Sequence[str]) -> Values:
    numbers = {name: number for number, name in enumerate(classes)}
    for path, name in listing.items():
        if name not in numbers:
            raise BadFormatError(f"{path} is of the class {name!r}, which isn't trained.{suggest(str(name), classes)}")
    return np.array([numbers[str(name)] for name in listing.values()], np.int32)


def _read_masks(folder: Path, split: str, listing: Listing, wanted: ImageFormat) -> Values:
    paths = [Path(str(mask)) for mask in listing.values()]
    for image, mask, ours, theirs in zip(listing, paths, images.survey([*listing]), images.survey(paths), strict=True):
        if abs(ours[0] * theirs[1] / (ours[1] * theirs[0]) - 1) > 0.05:
            raise BadFormatError(f"{mask} is {theirs[1]}×{theirs[0]}, but {image} is {ours[1]}×{ours[0]} when upright.")
    pieces = images.decoded(paths, partial(images.read_mask, wanted=wanted))
    shape = len(paths), wanted.rows, wanted.columns
    return cached(f"{folder.resolve()} {split} masks {wanted}", paths, pieces, shape, np.int32)


def _colours(masks: Values, listing: Listing) -> list[int]:
    colours: set[int] = set()
    for path, mask in zip(listing.values(), masks, strict=True):
        colours.update(np.unique(mask).tolist())
        if len(colours) > _MOST_MASK_CLASSES:
            raise BadFormatError(
                f"With {path}, the masks have more than {_MOST_MASK_CLASSES} colours. Each class needs one flat colour."
            )
    if len(colours) < 2:
        raise BadFormatError(f"All masks, such as {path}, are of one colour. Transparency doesn't count as one.")
    return sorted(colours, key=lambda colour: (colour < 0, abs(colour)))


def _pixel_classes(masks: Values, listing: Listing, classes: Sequence[str]) -> Values:
    numbers, paths = {name: number for number, name in enumerate(classes)}, list(listing.values())

    def numbered(rows: slice) -> Values:
        colours, places = np.unique(masks[rows], return_inverse=True)
        for colour in colours.tolist():
            if colour_name(colour) not in numbers:
                path = paths[rows][np.argwhere(masks[rows] == colour)[0, 0]]
                raise BadFormatError(f"{path} has the colour {colour_name(colour)}, which no trained class has.")
        return np.array([numbers[colour_name(colour)] for colour in colours.tolist()], np.int32)[places]

    return spooled(map(numbered, chunks(masks.shape)), masks.shape, np.int32)
