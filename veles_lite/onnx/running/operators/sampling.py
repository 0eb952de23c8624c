"""Operators that read images between their pixels."""

import math

from veles_lite.onnx.refusals import RefusalError
from veles_lite.onnx.resizing import resize_taps
from veles_lite.onnx.running.calls import Call, computes
from veles_lite.onnx.running.tensors import Tensor, reshaped
from veles_lite.ops.elementwise import as_float
from veles_lite.ops.graph import Value
from veles_lite.ops.pending import channels_first, channels_last, under_transpose
from veles_lite.ops.resampling import Taps, resample
from veles_lite.ops.warping import sample_grid


@computes("Resize Upsample", mode=["nearest", "linear", "bilinear", "cubic"])
def _resize(call: Call) -> Tensor:
    x, early, settings = call.value(0), call.kind == "Upsample" or call.node.opset < 11, call.node.attributes
    if x.dtype.kind != "f" and call["mode"] != "nearest":
        raise RefusalError("that blends integers")
    scales = call.known(1 if early else 2, "scales", [1, 1, call["height_scale"], call["width_scale"]])
    region = call.known(1, "region") if call["coordinate_transformation_mode"] == "tf_crop_and_resize" else None
    tables = resize_taps(x.shape, settings, 10 if early else 11, scales, call.known(3, "sizes"), region)
    call.fits([len(tables[axis].cells) if axis in tables else size for axis, size in enumerate(x.shape)])
    changed = {axis: taps for axis, taps in tables.items() if not taps.equals(Taps.identity(taps.sources))}

    def resized(y: Value, *axes: int) -> Value:
        own, fill = dict(zip(axes, changed.values(), strict=True)), call["extrapolation_value"] or 0.0
        for axis in sorted(own):
            if axis in own:  # two neighbouring axes at once
                both = [own.pop(axis), own.pop(axis + 1, None) or Taps.identity(1)]
                before, after = y.shape[:axis], y.shape[axis + 1 + (axis + 1 in axes) :]
                images = reshaped(as_float(y), (-1, both[0].sources, both[1].sources, math.prod(after)))
                if y.dtype.kind in "iu" and y.dtype.itemsize > 2:
                    call.require(abs(images) <= 2**24, "an integer has more digits than float32")
                sizes = [len(taps.cells) for taps in both][: 1 + (axis + 1 in axes)]
                y = reshaped(resample(images, both[0], both[1], fill), (*before, *sizes, *after)).astype(y.dtype)
        return y

    return under_transpose(resized, [x], [*changed])


@computes(
    "GridSample",
    mode=["linear", "bilinear", "nearest", "cubic", "bicubic"],
    padding_mode=["zeros", "border", "reflection"],
)
def _grid_sample(call: Call) -> Tensor:
    x, grid = call.value(0), call.value(1)
    if x.dtype.kind != "f":
        raise RefusalError("on integers")
    mode, aligned = call["mode"].removeprefix("bi"), bool(call["align_corners"])
    return channels_first(sample_grid(channels_last(x), grid, mode, call["padding_mode"], aligned))
