"""How a model of transformers wants its images."""

from __future__ import annotations

import re
from typing import Any

from veles_lite import settings
from veles_lite.data.preprocessing import INTERPOLATIONS, ImageFormat, Preprocessing, Scaling
from veles_lite.errors import BadFormatError
from veles_lite.models.pretrained.config import Config
from veles_lite.models.pretrained.folder import Folder

_FILE = "preprocessor_config.json"
_LARGEST_CROPPED = 383  # ConvNext's processor stretches larger images
# What transformers takes where a file names none. Bit's are CLIP's.
_BIT_SCALING = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_SIDES = {"ViT": 224, "Bit": 224, "ConvNext": 384}


def read_preprocessing(folder: Folder, usual: str) -> Preprocessing:
    """`usual` is the kind of processor that such a model has, if its file names none."""
    if not (config := folder.settings(_FILE)):
        raise BadFormatError(f"it has no {_FILE}, which says how to resize and scale its images.")
    name = config.take("image_processor_type", config.take("feature_extractor_type", usual))
    if not (found := re.fullmatch("(ViT|Bit|ConvNext)(ImageProcessor(Fast|Pil)?|FeatureExtractor)?", name)):
        config.refuse("image_processor_type", "It can be that of ViT, Bit or ConvNext.")
    kind = found[1]
    if not isinstance(config.optional("size"), dict):  # only a single number can be read in two ways
        config.require(default_to_square=kind == "ViT")
    config.require(do_resize=True, do_center_crop=kind == "Bit", do_pad=False, data_format="channels_first")
    config.ignore("do_convert_rgb default_to_square")
    interpolation = config.choose("resample", dict(enumerate(INTERPOLATIONS)), 2 if kind == "ViT" else 3)
    rows, columns, shorter = _sizes(config, kind)
    images = ImageFormat(
        rows,
        columns,
        3,
        "crop" if shorter else "stretch",
        rows / (shorter or rows),
        interpolation=interpolation,
        exact_resize=True,
    )
    # Bytes arrive divided by 255.
    factor = 255 * (config.take("rescale_factor", 1 / 255) if config.take("do_rescale", True) else 1)
    mean, deviation = (config.take(key, own if kind == "Bit" else [0.5] * 3) for key, own in _BIT_SCALING.items())
    if not config.take("do_normalize", True):
        mean, deviation = [0.0] * 3, [1.0] * 3
    config.finish()
    scaling = (
        [value / factor for value in settings.numbers(f"its {_FILE}'s scaling", own)] for own in (mean, deviation)
    )
    return Preprocessing(images, inputs=Scaling(*scaling))


def _sizes(config: Config, kind: str) -> tuple[int, int, int | None]:
    """The rows and columns, and if they are cropped out, the shorter side before that."""
    if kind == "ViT":
        return *_sides(config, kind, "size", "height", "width"), None
    shorter, _ = _sides(config, kind, "size", "shortest_edge", "shortest_edge")
    if kind == "Bit":
        rows, columns = _sides(config, kind, "crop_size", "height", "width")
        if max(rows, columns) > shorter:
            config.refuse("crop_size", "It must fit the resized image.")
        return rows, columns, shorter
    share = config.take("crop_pct", 0.875)
    return shorter, shorter, int(shorter / share) if shorter <= _LARGEST_CROPPED else None


def _sides(config: Config, kind: str, key: str, *names: str) -> tuple[int, int]:
    given: Any = config.optional(key) or _SIDES[kind]
    sides = (
        {name: side for name, side in given.items() if side} if isinstance(given, dict) else dict.fromkeys(names, given)
    )
    if sides.keys() != {*names}:
        config.refuse(key, f"It can have {' and '.join(dict.fromkeys(names))}.")
    return settings.pair(f"its {_FILE}'s {key}", [sides[name] for name in names])
