"""Opening a model: a snapshot, an ONNX file, or a pretrained network."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

from veles_lite.compiler.precision import Precision, require_precision, warn_if_no_faster
from veles_lite.errors import BadFormatError
from veles_lite.models.source import checked_source, is_onnx
from veles_lite.models.stored.opening import open_model
from veles_lite.selection import as_device

if TYPE_CHECKING:
    from veles_lite.data.sources import PathLike
    from veles_lite.devices.device import Device
    from veles_lite.models.ensemble import Ensemble
    from veles_lite.models.model import Model


@overload
def load_model(
    source: PathLike,
    device: Device | str = ...,
    *,
    batch_size: int | None = ...,
    shape: Sequence[int] | None = ...,
    input_range: Sequence[float] | None = ...,
    precision: Precision | None = ...,
    input: str | None = ...,
    output: str | None = ...,
) -> Model: ...


@overload
def load_model(
    source: list[Any],
    device: Device | str = ...,
    *,
    batch_size: int | None = ...,
    shape: Sequence[int] | None = ...,
    input_range: Sequence[float] | None = ...,
    precision: Precision | None = ...,
    input: str | None = ...,
    output: str | None = ...,
) -> Ensemble: ...


def load_model(
    source: PathLike | list[PathLike],
    device: Device | str = "auto",
    *,
    batch_size: int | None = None,
    shape: Sequence[int] | None = None,
    input_range: Sequence[float] | None = None,
    precision: Precision | None = None,
    input: str | None = None,
    output: str | None = None,
) -> Model | Ensemble:
    """Open a snapshot, an .onnx file, a pretrained model's folder, or its name such as "distilbert/distilgpt2".

    A list of them is an ensemble. Nothing in a file is run as code, so layers with kernels of their own need their
    classes defined first. `shape` is that of one sample, for an ONNX file that leaves it free.
    `input_range` is what an ONNX file wants for black and for white, if not (0, 1).
    `precision` is "float32", "float64", "tf32", "bfloat16" or "int8". By default it is "float64" for a snapshot that
    was trained in that, and else "float32". A model in int8 can't be exported or trained.
    Of a workflow that was wired by hand, the model reaches from the layer or the unit named `input` to `output`.

    Examples:
        >>> training = Training(load_dataset("digits"), [FullyConnected(10)], SoftmaxCrossEntropy(), epochs=1)
        >>> history = training.fit(out="run")
        >>> load_model("run/best.safetensors").predict(np.zeros((5, 8, 8, 1))).shape
        (5, 10)
    """
    ends = input, output
    require_precision("float32" if precision is None else precision, training=False)
    if not isinstance(source, list | tuple):
        model = open_model(checked_source(source, shape, input_range, batch_size, precision, ends), device)
        warn_if_no_faster(precision or "float32", model.device)
        return model
    from veles_lite.models.building import build_model
    from veles_lite.models.ensemble import Ensemble

    if not source:
        raise BadFormatError("The list of models is empty.")
    device, named = as_device(device), []
    for one in source:
        own_shape, own_range = (shape, input_range) if is_onnx(one) else (None, None)
        built = build_model(checked_source(one, own_shape, own_range, batch_size, precision, ends), device)
        named.append((str(one), built.model))
    warn_if_no_faster(precision or "float32", device)
    return Ensemble(named)
