"""Opening a model: a snapshot, an ONNX file, or a pretrained network."""

import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, overload

from veles_lite import limits, settings
from veles_lite.compiler.precision import Precision, require_precision, warn_if_no_faster
from veles_lite.data.parts import as_parts, each_part
from veles_lite.data.signature import Signature
from veles_lite.data.sources import PathLike
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, VelesError, blame, extra
from veles_lite.flow.unit import wiring
from veles_lite.models import hub
from veles_lite.models.contents import Contents
from veles_lite.models.ensemble import Ensemble
from veles_lite.models.model import Model
from veles_lite.models.pretrained import folder_of_weights, load_pretrained
from veles_lite.models.pretrained.folder import CONFIG, Folder
from veles_lite.ops.cost import require_affordable
from veles_lite.ops.graph import ancestors
from veles_lite.ops.leaves import as_value
from veles_lite.selection import as_device
from veles_lite.snapshot import opening, parse_snapshot, require_safetensors, understanding
from veles_lite.transforms.batch_size import FIRST_SIZE
from veles_lite.units.layers.holdings import input_names
from veles_lite.units.layers.layer import Layer
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.network import Network
from veles_lite.units.networks.recordings import Tracing, signature_specs
from veles_lite.units.networks.saving import rebuild_loss, rebuild_network

_BATCH_SIZE, _LARGEST_BATCH = 32, 256


@overload
def load_model(
    source: PathLike,
    device: Device | str = ...,
    *,
    batch_size: int | None = ...,
    shape: Sequence[int] | None = ...,
    input_range: Sequence[float] | None = ...,
    precision: Precision = ...,
) -> Model: ...


@overload
def load_model(
    source: list[Any],
    device: Device | str = ...,
    *,
    batch_size: int | None = ...,
    shape: Sequence[int] | None = ...,
    input_range: Sequence[float] | None = ...,
    precision: Precision = ...,
) -> Ensemble: ...


def load_model(
    source: PathLike | list[PathLike],
    device: Device | str = "auto",
    *,
    batch_size: int | None = None,
    shape: Sequence[int] | None = None,
    input_range: Sequence[float] | None = None,
    precision: Precision = "float32",
) -> Model | Ensemble:
    """Open a snapshot, an .onnx file, a pretrained model's folder, or its name such as "distilbert/distilgpt2".

    A list of them is an ensemble. Nothing in a file is run as code, so layers with kernels of their own need their
    classes defined first. `shape` is that of one sample, for an ONNX file that leaves it free.
    `input_range` is what an ONNX file wants for black and for white, if not (0, 1).
    `precision` is "float32", "tf32", "bfloat16" or "int8". A model in int8 can't be exported or trained further.

    Examples:
        >>> training = Training(load_dataset("digits"), [FullyConnected(10)], SoftmaxCrossEntropy(), epochs=1)
        >>> history = training.fit(out="run")
        >>> load_model("run/best.safetensors").predict(np.zeros((5, 8, 8, 1))).shape
        (5, 10)
    """
    require_precision(precision, training=False)
    if isinstance(source, list | tuple):
        if not source:
            raise BadFormatError("The list of models is empty.")
        load, of_onnx = partial(_load, device=as_device(device), batch_size=batch_size), (shape, input_range)
        models = [load(one, *(of_onnx if _is_onnx(one) else (None, None))) for one in source]
    else:
        models = [_load(source, shape, input_range, device=device, batch_size=batch_size)]
    warn_if_no_faster(precision, models[0].device)
    for model in models:
        model.in_precision(precision).predictor.from_a_file = True
    return Ensemble([*zip(map(str, source), models, strict=True)]) if isinstance(source, list | tuple) else models[0]


def _load(
    source: PathLike,
    shape: Sequence[int] | None,
    input_range: Sequence[float] | None,
    *,
    device: Device | str,
    batch_size: int | None,
) -> Model:
    if not isinstance(source, str | os.PathLike):
        raise BadFormatError(f"load_model takes a path or a name, not {source!r}.")
    path, size = Path(source).expanduser(), None if batch_size is None else settings.integer("batch_size", batch_size)
    if _is_onnx(path):
        extra("onnx", "onnx")
        from veles_lite.models.imported import load_onnx

        with blame(path):
            sample = None if shape is None else [settings.integer("each size of shape", side) for side in shape]
            return load_onnx(Contents(path.parent), path, as_device(device), size or _BATCH_SIZE, sample, input_range)
    for name in (name for name, given in (("shape", shape), ("input_range", input_range)) if given is not None):
        raise BadFormatError(f"{name} is for ONNX files, and {source} has its own.")
    contents = Contents(path.parent)
    if hub.is_a_name(source):
        with blame(source):
            return load_pretrained(Folder.on_the_hub(str(source)), as_device(device), size or _BATCH_SIZE)
    if (inside := Contents(path)).has(CONFIG):
        with blame(source):
            return load_pretrained(Folder(inside), as_device(device), size or _BATCH_SIZE)
    with opening(path):
        if not contents.was_read(path.name):
            require_safetensors(path)
        data = contents.read(path.name)
    with blame(source):
        if folder := folder_of_weights(contents, path.name):
            return load_pretrained(folder, as_device(device), size or _BATCH_SIZE)
    snapshot = parse_snapshot(path, data)
    with understanding(path), blame(path):
        facts = snapshot.facts
        if facts["obstacle"]:
            raise VelesError(f"it can be resumed, but not used alone: {facts['obstacle']}")
        signature = Signature.from_json(facts["signature"])
        size = size or min(settings.integer("its batch_size", facts["run"]["batch_size"]), _LARGEST_BATCH)
        samples = [math.prod(part.sample) for part in signature.parts.values()]
        given = sum(samples) + sum(values.size for values in snapshot.tensors.values())
        with limits.bounded(FIRST_SIZE * given):  # a class that is defined is tried on so many samples
            network = rebuild_network(facts["layers"], snapshot.tensors)
            loss = rebuild_loss(facts["loss"], snapshot.tensors)
        if not network.layers:
            raise ValueError("it has no layers")
        if not any("needs_its_class" in entry for entry in facts["layers"]) and all(map(_is_linked, network.layers)):
            with limits.bounded(given):
                _trace_one_sample(network, loss, signature)
    return Model(network, loss, signature, as_device(device), size)


def _is_linked(layer: Layer) -> bool:
    """A layer may demand an attribute that its user assigns after loading."""
    return all(getattr(layer, name, None) is not None for name in {*wiring(layer).demands} - {*input_names(layer)})


def _trace_one_sample(network: Network, loss: Loss, signature: Signature) -> None:
    """Refuses shapes that don't fit, and a job past the limits, whatever the model is then used for."""
    with Tracing(signature_specs(signature), batch=1)(training=False) as (x,):
        predictions = as_parts(each_part(as_value, loss.predict(network.apply(x))))
    require_affordable(ancestors(y.node for y in predictions.values()))


def _is_onnx(source: PathLike) -> bool:
    return str(source).lower().endswith(".onnx")
