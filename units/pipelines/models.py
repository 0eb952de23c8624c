"""A loaded model as a stage."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.compiler.options import Options
from veles_lite.data.preprocessing import ImageFormat
from veles_lite.data.samples import SHADES
from veles_lite.errors import BadFormatError
from veles_lite.flow.kernel_unit import overrides
from veles_lite.flow.precision import floats_of
from veles_lite.flow.traced import CompiledUnit, TracedUnit
from veles_lite.flow.unit import Unit
from veles_lite.transforms.guards import Guards
from veles_lite.transforms.tracing import Trace
from veles_lite.trees import leaves_of, map_leaves
from veles_lite.units.pipelines.outlets import HostUnit, owned
from veles_lite.units.pipelines.scales import Scale, Scales
from veles_lite.units.pipelines.stages import Bypass

_MOST_KNOWN = 64


class ModelStage(HostUnit):
    """Gives what `predict` does for an item as one sample, so the model's preprocessing applies."""

    TRANSIENT = ("model",)

    input: Any

    def __init__(self, model: Any, givers: Mapping[Unit, Unit]) -> None:
        """`givers` has, for each unit, the one whose values it takes."""
        super().__init__()
        self.model, self._givers = model, givers
        self._known: dict[object, tuple[Guards, list[Scale]]] = {}

    def run(self) -> None:
        values, members = owned(self.input), getattr(self.model, "models", [self.model])
        is_a_stack = False
        if isinstance(values, np.ndarray) and (images := members[0].image_format):
            is_a_stack = _is_a_stack(values, images)
            ranges = {getattr(member, "pixel_range", (0, 1)) for member in members}
            has_1_as_white = ranges == {(0, 1)} or (images.high_bit_depth and len(members) == 1)
            batch: Any = self._as_images(values if is_a_stack else values[None], images, has_1_as_white)
        elif isinstance(values, str):
            batch = [values]
        else:
            batch = map_leaves(lambda x: np.asarray(x)[None], values)
            self._refuse_counts_of_bytes(values)
        predictions = self.model.predict(batch)
        self.give(predictions if is_a_stack else map_leaves(lambda y: y[0], predictions))

    def _as_images(self, batch: Values, images: ImageFormat, has_1_as_white: bool) -> Values:
        """`predict` takes 8 or 16 bits as it takes files. Counts that were filtered from such should fare alike."""
        laid_out = batch if batch.ndim != 3 else batch[:, None] if images.channels_first else batch[..., None]
        if laid_out.shape[1:] == images.shape:
            batch = laid_out
        if batch.dtype in SHADES:
            return batch
        scale = next(iter(self._scales()), Scale())
        if scale.white and not (scale.is_in_counts or scale.is_scaled):
            raise _unknown_white(batch)
        is_resized = laid_out.shape[1:] != images.shape and not getattr(self.model, "keeps_sizes", False)
        shades = batch / scale.white if scale.is_in_counts else batch
        # Only integers are resized, and brought to the range that an ONNX file wants.
        if scale.is_in_counts and (is_resized or not has_1_as_white):
            return _as_integers(shades, np.uint16 if has_1_as_white or scale.white > 255 else np.uint8)
        if scale.white and is_resized and has_1_as_white and 0 <= shades.min() <= shades.max() <= 1:
            return _as_integers(shades, np.uint16)
        return shades.reshape(laid_out.shape)

    def _refuse_counts_of_bytes(self, values: Any) -> None:
        """`predict` divides images of uint8, also for a model that doesn't record having been trained on them."""
        arrays = [leaf for leaf in leaves_of(values) if hasattr(leaf, "dtype") and leaf.ndim]
        # Our own models record it for one input of 1 or 3 channels.
        is_known = not (isinstance(values, dict) or hasattr(self.model, "pixel_range"))
        doubtful = [x.ndim == 3 and x.dtype not in SHADES and not (is_known and x.shape[-1] in (1, 3)) for x in arrays]
        for x, is_doubtful, scale in zip(arrays, doubtful, self._scales() if any(doubtful) else (), strict=False):
            if is_doubtful and scale.white == 255 and not scale.is_scaled:
                raise _unknown_white(x)

    def _scales(self) -> list[Scale]:
        """Those of its input's arrays."""
        units: list[Unit] = []
        unit = self._givers.get(self)
        while unit is not None:
            units.insert(0, unit)
            unit = unit.giver() if isinstance(unit, Bypass) else self._givers.get(unit)
        key = tuple((unit, *((array.shape, array.dtype) for array in _arrays_of(unit))) for unit in units)
        if key not in self._known or not self._known[key][0].hold():
            if len(self._known) > _MOST_KNOWN:
                self._known.clear()
            self._known[key] = (guards := Guards()), _scales_after(units, guards)
        return self._known[key][1]


def _unknown_white(values: Values) -> BadFormatError:
    return BadFormatError(
        f"it gets {values.dtype.name} values that earlier stages have made of integer pixels, and can't tell which of "
        "them is white. Give it uint8 or uint16, with astype. Or let the source's `read` give floats, which reach the "
        "model as they are."
    )


def _as_integers(shades: Values, dtype: type[np.unsignedinteger[Any]]) -> Values:
    if not np.isfinite(shades).all():
        raise BadFormatError("it gets values that are NaN or infinite.")
    return np.asarray(np.rint(np.clip(shades, 0, 1) * np.iinfo(dtype).max), dtype)


def _scales_after(units: Sequence[Unit], guards: Guards) -> list[Scale]:
    """Those of the arrays which the last of them gives. Each takes its values from the one before."""
    known: dict[Array, Scale] = {}
    scales: list[Scale] = []
    for unit in units:
        arrays, unknown = _arrays_of(unit), Scale(max((scale.white for scale in scales), default=0))
        if isinstance(unit, TracedUnit) and not overrides(unit, CompiledUnit, "run", "numpy_run"):
            trace = Trace(Options(unit.device, dtype=floats_of(unit)), guards)
            with guards.recording(trace), trace.at(unit):
                unit.trace_firing(trace, training=False)
            graph, stored = Scales(known, trace.footprint[1], guards), map(trace.stored, arrays)
            scales = [(None if value is None else graph.of(value)) or unknown for value in stored]
        elif not isinstance(unit, Bypass):
            other = Scale() if isinstance(unit, ModelStage) else unknown
            scales = [Scale.of_pixels(array.dtype) or other for array in arrays]
        elif len(arrays) != len(scales):
            scales = [unknown] * len(arrays)
        known |= {array: scale for array, scale in zip(arrays, scales, strict=True) if isinstance(array, Array)}
    return [scale for scale, array in zip(scales, arrays, strict=True) if array.ndim]


def _arrays_of(unit: Any) -> list[Any]:
    """A unit on the host fills its `output` only if another unit links it."""
    values = unit.values if isinstance(unit, HostUnit) and not unit.is_linked() else unit.output
    return [leaf for leaf in leaves_of(values) if hasattr(leaf, "dtype")]


def _is_a_stack(values: Values, images: ImageFormat) -> bool:
    """Whether its first axis has planes, each of which is a sample."""
    if images.planes > 1 or values.ndim != 3:
        return images.planes == 1 and values.ndim == 4
    return values.shape[-1] not in (1, 3, 4, images.channels) and values.shape[0] != images.channels
