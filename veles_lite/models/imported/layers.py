"""A model whose ONNX file is made of built-in layers."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from veles_lite.array import Values, as_numbers
from veles_lite.data.lazy import reading
from veles_lite.data.parts import as_parts
from veles_lite.data.rows import Rows
from veles_lite.data.samples import is_pixels
from veles_lite.data.signature import Signature
from veles_lite.data.split import Split
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.kernels.free_program import FreeProgram
from veles_lite.models.imported.base import LOSSES, ImportedModel
from veles_lite.models.imported.pixels import PixelRange
from veles_lite.models.queries import OUTPUTS_ONLY, Query
from veles_lite.onnx.layer import OnnxGraph
from veles_lite.onnx.named_program import NamedProgram
from veles_lite.onnx.reading.graph import Imported
from veles_lite.onnx.running.session import Session
from veles_lite.sequences import Sequences
from veles_lite.transforms.guards import Guards
from veles_lite.units.layers.randomness import Dropout


class LayersModel(ImportedModel):
    def __init__(
        self,
        imported: Imported,
        proto: onnx.ModelProto,
        signature: Signature,
        device: Device,
        batch_size: int,
        pixels: PixelRange,
        may_classify: bool,
    ) -> None:
        network, self._imported, self._proto = imported.network, imported, proto
        last = network.layers[-1]
        while isinstance(last, Dropout) and (source := network.sources[last][0]):
            last = source
        ending, scores = type(last).__name__, network.sources[last][0]
        if may_classify and ending in LOSSES and scores and not getattr(last, "log", False):
            super().__init__(network.leading_to(scores), LOSSES[ending](), signature, device, batch_size, pixels)
        else:
            super().__init__(network, LOSSES[None](), signature, device, batch_size, pixels)
        self._as_read = Guards()
        for array in (array for layer in self.layers for array in layer.state().values()):
            self._as_read.expect(array, "version")

    def predict(self, x: Any, **options: Any) -> Any:
        imported = self._imported
        if not options and imported.batch_axes == (0, 0) and (y := self.directly(x)) is not None:
            return self._in_its_shape(y)
        x = x[self._input_name] if isinstance(x, Mapping) and [*x] == [self._input_name] else x
        if options.get("layer"):
            self._require_batch_first(1)
            return super().predict(x, **options)
        if self.paths_in(x) or imported.batch_axes == (0, 0):
            return self._in_its_shape(super().predict(x, **options))
        x, axes = as_numbers(x, "x"), imported.batch_axes
        if x.ndim != len(imported.sample) + (axes is not None):
            raise BadFormatError(f"x is {shape_text(x.shape)}, but the samples are {shape_text(imported.sample)}.")
        if axes is not None:
            return np.moveaxis(self._in_its_shape(super().predict(np.moveaxis(x, axes[0], 0))), 0, axes[1])
        # A graph may keep its batch of one, or squeeze it away.
        several = imported.sample[:1] == (1,) and len(x) > 1
        y = self._in_its_shape(super().predict(x[:, None] if several else x[None]))
        return (y[:, 0] if imported.result[:1] == (1,) else y) if several else y[0, ...]

    def whole_program(self, x: Any, layer: str | None) -> tuple[FreeProgram, list[str]] | None:
        (samples,) = as_parts(x).values()
        return super().whole_program(samples, layer) if self._takes_plain_batches and not is_pixels(samples) else None

    @property
    def pixel_range(self) -> tuple[float, float] | None:
        return self._pixels.ends if self._takes_plain_batches else None

    @property
    def _may_take_other_sizes(self) -> bool:
        return False

    @property
    def _takes_plain_batches(self) -> bool:
        return self._imported.batch_axes == (0, 0) and not self._imported.integer

    def outputs(self, x: Any, query: Query = OUTPUTS_ONLY, chosen: Values | None = None) -> Iterator[tuple[slice, Any]]:
        if not is_pixels(x):
            yield from super().outputs(x, query, chosen)
            return
        size = min(self.batch_size, len(x))
        for rows in (slice(start, start + size) for start in range(0, len(x), size)):
            with reading():
                floats = self._pixels.apply(np.asarray(x[rows]))
            for own, batch in super().outputs(floats, query, None if chosen is None else chosen[rows]):
                yield slice(rows.start + own.start, min(rows.stop, rows.start + own.stop)), batch

    def named_predictions(self, *arguments: Any) -> tuple[list[str], Iterator[Values]]:
        self._require_batch_first(1)
        return super().named_predictions(*arguments)

    def labelled(self, *arguments: Any) -> tuple[str, Iterable[Split]]:
        self._require_batch_first(2)
        return super().labelled(*arguments)

    def as_onnx(self) -> Any:
        self._require_batch_first(2)
        return super().as_onnx()

    def named_program(self, inputs: Mapping[str, Any]) -> NamedProgram | None:
        return self.session.named_program(inputs)

    def _run_again(self, inputs: Mapping[str, Any]) -> dict[str, Any] | None:
        return self.session.run_again(inputs) if "session" in vars(self) and self._as_read.hold() else None

    def _run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The layers have only the first output, and one shape. So the file's graph serves, until they are trained."""
        if self._as_read.hold():
            self.session.function.precision = self.precision
            return self.session.run(inputs)
        (x,), names = self.session.checked(inputs, any_batch=True).values(), [*self.session.file.outputs]
        if names[1:]:
            raise BadFormatError("its layers were trained further, and those give only the first output. Use predict.")
        return {names[0]: self.predict(x)}

    @cached_property
    def session(self) -> Session:
        return OnnxGraph.of(self._proto).session(self.device)

    @cached_property
    def _input_name(self) -> str:
        constants = {tensor.name for tensor in self._proto.graph.initializer}
        return next(str(given.name) for given in self._proto.graph.input if given.name not in constants)

    def _last_size(self) -> int:
        return (1, *self._imported.result)[-1]

    def _in_its_shape(self, y: Values) -> Values:
        return y if self.signature.reconstructs else y.reshape(len(y), *self._imported.result)

    def _require_batch_first(self, ends: int) -> None:
        if (self._imported.batch_axes or (None,))[:ends] != (0,) * ends:
            raise BadFormatError("This model's batch isn't its first axis, so it can only predict on arrays in Python.")

    def checked_inputs(self, x: object) -> Any:
        if isinstance(x, Sequences):
            raise BadFormatError(f"An ONNX file's samples are all {shape_text(self._imported.sample)}. Pass an array.")
        # The graph scales its bytes itself.
        if self._imported.integer and isinstance(x, np.ndarray | Rows):
            x = x.astype(np.float32)
        # Nothing says what 16 bits mean to a file of 8.
        form = self.signature.preprocessing.images
        if isinstance(x, np.ndarray) and x.dtype in (np.uint16, np.int16) and not (form and form.high_bit_depth):
            x = x.astype(np.float32)
        return super().checked_inputs(x)
