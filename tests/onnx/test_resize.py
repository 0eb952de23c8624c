"""Nearest Resize picks the very pixels that onnxruntime does."""

import numpy as np
import pytest

from tests.onnx.graphs import by_onnxruntime, parsed
from veles_lite import open_device
from veles_lite.models.imported import model_of

SCALES = [2, 1.5, 0.5, 1 / 3, 0.2, 0.8, 0.6, 0.7, 1.1, 7 / 3]


def check(node, opset, amounts):
    x = np.arange(30 * 14, dtype=np.float32).reshape(1, 1, 30, 14)
    proto = parsed(f"net (float[1, 1, 30, 14] x) => (float[1, 1, H, W] y) {{ y = {node} }}", opset, s=amounts)
    ours = model_of(proto, open_device("numpy"), 1).predict(x)
    np.testing.assert_array_equal(ours, by_onnxruntime(proto, {"x": x})["y"], str(amounts))


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("way", ["asymmetric", "half_pixel"])
def test_nearest_pixels(way, rounding):
    node = f'Resize <coordinate_transformation_mode = "{way}", nearest_mode = "{rounding}">'
    for scale in SCALES:
        check(f"{node} (x, , s)", 17, np.float32([1, 1, scale, scale]))
    for size in (3, 9, 18, 22, 46, 50):
        check(f"{node} (x, , , s)", 17, np.array([1, 1, size, size]))


@pytest.mark.parametrize("scale", SCALES)
def test_nearest_pixels_in_operator_set_10(scale):
    check("Resize (x, s)", 10, np.float32([1, 1, scale, scale]))
