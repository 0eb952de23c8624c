"""What all models from ONNX files have."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from veles_lite.array import Shape
from veles_lite.data.preprocessing import ImageFormat, Preprocessing
from veles_lite.data.samples import Stored
from veles_lite.data.signature import Signature
from veles_lite.devices.device import Device
from veles_lite.errors import blame
from veles_lite.models.imported.pixels import PixelRange
from veles_lite.models.model import Model
from veles_lite.onnx.named_program import NamedProgram
from veles_lite.units.losses.cross_entropy import SoftmaxCrossEntropy
from veles_lite.units.losses.elementwise import BinaryCrossEntropy, MeanSquaredError
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.composite import Composite
from veles_lite.units.networks.network import Network

LOSSES: dict[str | None, type[Loss]] = {
    "Sigmoid": BinaryCrossEntropy,
    "Softmax": SoftmaxCrossEntropy,
    None: MeanSquaredError,
}
"""A file names no loss. If it ends in a softmax or a sigmoid, that goes to the loss that has it built in."""


class ImportedModel(Model):
    """Takes and gives arrays with the file's own axes."""

    def __init__(
        self, network: Network, loss: Loss, signature: Signature, device: Device, batch_size: int, pixels: PixelRange
    ) -> None:
        super().__init__(network, loss, signature, device, batch_size)
        self._pixels = pixels

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Every output by name, for these inputs by name. They go in whole and as they are, with no preprocessing."""
        if (results := self._run_again(inputs)) is not None:
            return results
        with blame(self._pixels.source):
            return self._run(inputs)

    def network(self, until: str | int = -1) -> Composite:
        if self.signature.preprocessing.images:
            self._pixels.warn()
        return super().network(until)

    @property
    def preprocessing(self) -> Preprocessing:
        """For `load_dataset`, to read other images as this model takes them."""
        own = self.signature.preprocessing
        if not (own.images and self._pixels.stated):
            return own
        return replace(own, inputs=self._pixels.scaling(own.images.shape[-1]))

    def named_program(self, inputs: Mapping[str, Any]) -> NamedProgram | None:
        """See `Session.named_program`."""
        raise NotImplementedError

    @property
    def pixel_range(self) -> tuple[float, float] | None:
        """If `predict` gives for images just what it does for their pixels in this range."""
        raise NotImplementedError

    def loss_for(self, y: Stored) -> Loss:
        labels = y.dtype.kind == "i" and len(y.shape) == 1
        scores = labels and isinstance(self.loss, MeanSquaredError) and self._last_size() > 1
        return SoftmaxCrossEntropy() if scores else self.loss

    def _run_again(self, inputs: Mapping[str, Any]) -> dict[str, Any] | None:
        """See `Session.run_again`."""
        raise NotImplementedError

    def _run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def _last_size(self) -> int:
        """The size of the output's last axis."""
        raise NotImplementedError


def image_format(sample: Shape) -> ImageFormat | None:
    match sample if all(sample) else ():
        case (1 | 3 as channels, rows, columns):
            return ImageFormat(rows, columns, channels, channels_first=True)
        case (rows, columns, 1 | 3 as channels):
            return ImageFormat(rows, columns, channels)
    return None
