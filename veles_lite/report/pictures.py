"""Arrays as small pictures that a page holds itself."""

import base64
import colorsys
import io

import numpy as np
from PIL import Image

from veles_lite.array import Values


def is_picture(sample: tuple[int, ...]) -> bool:
    return len(sample) == 3 and sample[2] in (1, 3)


def as_image(values: Values) -> Image.Image:
    """From (rows, columns, 1 or 3) values between 0 and 1."""
    pixels = np.rint(255 * np.clip(np.nan_to_num(values), 0, 1)).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def stretched(values: Values, by: Values) -> Values:
    """With the range of `by` taken to 0 to 1."""
    scaled: Values = (values - by.min()) / (np.ptp(by) or 1)
    return scaled


def class_colours(count: int) -> Values:
    """Black, and then hues that lie far apart."""
    return np.array([(0, 0, 0), *(colorsys.hsv_to_rgb(0.618 * i % 1, 0.65, 1) for i in range(count - 1))])


def data_address(values: Values) -> str:
    image, file = as_image(values), io.BytesIO()
    image.thumbnail((160, 160))
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
