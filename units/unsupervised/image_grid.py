"""Many small pictures as one file."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from veles_lite.array import Values
from veles_lite.errors import VelesError
from veles_lite.files import replacing

_LEAST_SIDE = 24


def write_image_grid(file: Path, pictures: Values) -> None:
    """They are (sheet's rows, sheet's columns, rows, columns, 1 or 3 channels), from 0 to 1. Tiny ones are enlarged."""
    zoom = math.ceil(_LEAST_SIDE / max(pictures.shape[2:4]))
    pixels = (255 * pictures.clip(0, 1)).round().astype(np.uint8).repeat(zoom, 2).repeat(zoom, 3)
    sheet = np.hstack([*np.hstack([*pixels])])
    if (form := Image.registered_extensions().get(file.suffix.lower())) not in Image.SAVE:
        raise VelesError(f"it can't write {file}: the name must end in a format of images, such as .png.")
    with replacing(file) as draft:
        Image.fromarray(sheet[..., 0] if sheet.shape[2] == 1 else sheet).save(draft, form)
