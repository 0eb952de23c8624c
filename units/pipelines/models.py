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

_WHITE = 2**16 - 1
_MOST_KNOWN = 64


class ModelStage(HostUnit):
    """Gives what `predict` does for an item as one sample, so the model's preprocessing applies."""

    TRANSIENT = ("model",)

    input: Any

    def __init__(self, model: Any, givers: Mapping[Unit, Unit]) -> None:
        """`givers` has, for each unit, the one whose values it takes."""
        super().__init__()
        self.model, self._givers = model, givers
        self._known: dict[object, tuple[Guards, Scale]] = {}

    def run(self) -> None:
        values, images = owned(self.input), self.model.signature.preprocessing.images
        is_a_stack = False
        if isinstance(values, np.ndarray) and images:
            is_a_stack = _is_a_stack(values, images)
            batch: Any = self._as_images(values if is_a_stack else values[None], images)
        else:
            batch = [values] if isinstance(values, str) else map_leaves(lambda x: np.asarray(x)[None], values)
        predictions = self.model.predict(batch)
        self.give(predictions if is_a_stack else map_leaves(lambda y: y[0], predictions))

    def _as_images(self, batch: Values, images: ImageFormat) -> Values:
        """`predict` takes 8 or 16 bits as it takes files. Counts that were filtered from such should fare alike."""
        if batch.dtype in SHADES:
            return batch
        scale = self._scale()
        if scale.is_in_counts:
            batch = batch / scale.white
        elif scale.white and not scale.is_scaled:
            raise BadFormatError(
                f"it gets {batch.dtype.name} values that earlier stages have made of integer pixels, and can't tell "
                "which of them is white. Give it uint8 or uint16, with astype. Or let the source's `read` give floats, "
                "which reach the model as they are, with 1 as white."
            )
        laid_out = batch if batch.ndim != 3 else batch[:, None] if images.channels_first else batch[..., None]
        if laid_out.shape[1:] == images.shape or getattr(self.model, "keeps_sizes", False) or not scale.white:
            return laid_out
        are_shades = np.isfinite(batch).all() if scale.is_in_counts else 0 <= batch.min() <= batch.max() <= 1
        # Only integers are resized.
        return np.asarray(np.rint(np.clip(batch, 0, 1) * _WHITE), np.uint16) if are_shades else laid_out

    def _scale(self) -> Scale:
        units: list[Unit] = []
        unit = self._givers.get(self)
        while unit is not None:
            units.insert(0, unit)
            unit = unit.giver() if isinstance(unit, Bypass) else self._givers.get(unit)
        key = tuple((unit, *((array.shape, array.dtype) for array in _arrays_of(unit))) for unit in units)
        if key not in self._known or not self._known[key][0].hold():
            if len(self._known) > _MOST_KNOWN:
                self._known.clear()
            self._known[key] = (guards := Guards()), _scale_after(units, guards)
        return self._known[key][1]


def _scale_after(units: Sequence[Unit], guards: Guards) -> Scale:
    """That of the array which the last of them gives. Each takes its values from the one before."""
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
    return scales[0]


def _arrays_of(unit: Any) -> list[Any]:
    """A unit on the host fills its `output` only if another unit links it."""
    values = unit.values if isinstance(unit, HostUnit) and not unit.is_linked() else unit.output
    return [leaf for leaf in leaves_of(values) if hasattr(leaf, "dtype")]


def _is_a_stack(values: Values, images: ImageFormat) -> bool:
    """Whether its first axis has planes, each of which is a sample."""
    if images.planes > 1 or values.ndim != 3:
        return images.planes == 1 and values.ndim == 4
    return values.shape[-1] not in (1, 3, 4, images.channels) and values.shape[0] != images.channels
