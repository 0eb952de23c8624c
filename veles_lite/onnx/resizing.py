"""Resize and Upsample: which cells of an axis make each new one."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from veles_lite.array import Shape, Values
from veles_lite.onnx.refusals import LONGEST_TABLE, RefusalError, require_room
from veles_lite.ops.resampling import Taps


def resize_taps(
    shape: Shape, settings: Mapping[str, Any], opset: int, scales: Any, sizes: Any = None, region: Any = None
) -> dict[int, Taps]:
    """For each axis that is resized. A cell outside the region of a crop has no taps."""
    axes = [axis % len(shape) for axis in settings.get("axes", range(len(shape)))]
    old = np.array([int(shape[axis]) for axis in axes])
    crops = settings.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    starts, ends = np.reshape(region, (2, -1)).astype(float) if crops else (0 * old, 0 * old + 1)
    if sizes is None or not len(sizes):
        scales = np.asarray(scales, np.float32).astype(float)
        if not np.all(np.isfinite(scales) & (scales > 0)) or (crops and np.any(ends - starts != 1)):
            raise RefusalError(f"with the scales {scales.tolist()}{' and a crop' * crops}")
        new = [math.floor(np.float32(min(size, 2**62))) for size in scales * old]
    elif (policy := settings.get("keep_aspect_ratio_policy", "stretch")) == "stretch":
        scales, new = sizes / old, list(map(int, sizes))
    else:
        scales = np.full(len(old), {"not_larger": np.min, "not_smaller": np.max}[policy](sizes / old))
        new = [int(size + 0.5) for size in scales * old]
    require_room([max(new)], LONGEST_TABLE)
    if min(new) < 1:
        raise RefusalError("that leaves no values")
    each = zip(axes, old.tolist(), new, scales.tolist(), zip(starts, ends, strict=True), strict=True)
    return {axis: _taps(settings, opset < 11, *rest) for axis, *rest in each}


def _taps(settings: Mapping[str, Any], early: bool, old: int, new: int, scale: float, region: Any) -> Taps:
    way = settings.get("coordinate_transformation_mode", "asymmetric" if early else "half_pixel")
    nearest = settings.get("mode", "nearest") == "nearest"
    # Runtimes find the nearest cell in float32. In float64, 1 / float32(1 / 3) falls short of 3.
    places = _places(way, old, new, scale, region, np.float32 if nearest else np.float64)
    if nearest:
        rounding = ("ceil" if scale < 1 else "floor") if early else settings.get("nearest_mode", "round_prefer_floor")
        taps = Taps.picking(old, _rounded(places.astype(float), rounding).clip(0, old - 1).astype(int))
    else:
        taps = _blend(settings, old, places.round(9), scale)
    outside = ((places < 0) | (places > old - 1)) & (way == "tf_crop_and_resize")
    return Taps(old, np.where(outside[:, None], -1, taps.cells), taps.weights)


def _places(way: str, old: int, new: int, scale: float, region: Any, dtype: type) -> Values:
    cells: Values = np.arange(new, dtype=dtype)
    factor = dtype(scale)
    places: Values
    match way:
        case "asymmetric":
            places = cells / factor
        case "align_corners":
            if abs(scale * old - new) > 1e-3:  # ONNX's reference and its runtimes disagree on it
                raise RefusalError("with align_corners and a scale that gives no whole size")
            places = cells * (old - 1) / max(1, new - 1)
        case "tf_crop_and_resize":
            start, end = map(dtype, region)
            steps = cells * (end - start) * (old - 1) / max(1, new - 1)
            places = start * (old - 1) + (steps if new > 1 else steps + (end - start) * (old - 1) / 2)
        case "tf_half_pixel_for_nn":
            places = (cells + 0.5) / factor
        case "pytorch_half_pixel" if new == 1:
            places = 0 * cells
        case "half_pixel" | "pytorch_half_pixel":
            places = (cells + 0.5) / factor - 0.5
        case "half_pixel_symmetric":
            places = dtype(old / 2) * (1 - new / (factor * old)) + (cells + 0.5) / factor - 0.5
        case _:
            raise RefusalError(f"with coordinate_transformation_mode={way}")
    return places


def _rounded(places: Values, rounding: str) -> Values:
    half = 0.5 + 1e-6  # so that a tie stays one
    shifted = places + {"round_prefer_floor": -half, "round_prefer_ceil": half, "floor": 0, "ceil": 0}[rounding]
    nearest: Values = np.ceil(shifted) if rounding in ("ceil", "round_prefer_floor") else np.floor(shifted)
    return nearest


def _blend(settings: Mapping[str, Any], old: int, places: Values, scale: float) -> Taps:
    """Antialiasing widens the filter by as much as the axis shrinks."""
    cubic = {"linear": False, "bilinear": False, "cubic": True}[settings["mode"]]
    narrowing = min(1, scale) if settings.get("antialias") else 1
    reach = math.ceil((1 + cubic) / narrowing)
    sources = np.floor(places).astype(int)[:, None] + np.arange(1 - reach, 1 + reach)
    distance, bend = np.abs(sources - places[:, None]) * narrowing, settings.get("cubic_coeff_a", -0.75)
    # Snapshots hold these weights, and resuming compares them exactly, so their rounding must stay.
    near, far = np.polyval([bend + 2, -bend - 3, 0, 1], distance), bend * np.polyval([1, -5, 8, -4], distance)
    weights = np.select([distance <= 1, distance < 2], [near, far]) if cubic else np.maximum(0, 1 - distance)
    if settings.get("exclude_outside"):
        weights = weights * ((sources >= 0) & (sources < old))
    totals = weights.sum(axis=1, keepdims=True)
    return Taps(old, sources.clip(0, old - 1), weights / np.where(totals == 0, 1, totals))
