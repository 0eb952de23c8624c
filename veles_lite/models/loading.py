"""Opening a model: a snapshot, an ONNX file, or a pretrained network."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, overload

from veles_lite import settings
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, VelesError, blame, extra
from veles_lite.models.ensemble import Ensemble
from veles_lite.models.model import Model
from veles_lite.models.pretrained import folder_at, load_pretrained
from veles_lite.models.pretrained.folder import Folder
from veles_lite.onnx import layer  # noqa: F401 (snapshots may hold one)
from veles_lite.selection import as_device
from veles_lite.snapshot import read_snapshot, understanding
from veles_lite.units.data.signature import Signature
from veles_lite.units.data.sources import Source
from veles_lite.units.networks.saving import rebuild_loss, rebuild_network

_BATCH_SIZE, _LARGEST_BATCH = 32, 256


@overload
def load_model(
    source: Source,
    device: Device | str = ...,
    *,
    batch_size: int | None = ...,
    shape: Sequence[int] | None = ...,
    input_range: Sequence[float] | None = ...,
) -> Model: ...


@overload
def load_model(
    source: list[Any],
    device: Device | str = ...,
    *,
    batch_size: int | None = ...,
    shape: Sequence[int] | None = ...,
    input_range: Sequence[float] | None = ...,
) -> Ensemble: ...


def load_model(
    source: Source | list[Source],
    device: Device | str = "auto",
    *,
    batch_size: int | None = None,
    shape: Sequence[int] | None = None,
    input_range: Sequence[float] | None = None,
) -> Model | Ensemble:
    """Open a snapshot, an .onnx file, a pretrained model's folder, or its name such as "distilbert/distilgpt2".

    A list of them is an ensemble. Nothing in a file is run as code, so layers with kernels of their own need their
    classes defined first. `shape` is that of one sample, for an ONNX file that leaves it free.
    `input_range` is what an ONNX file wants for black and for white, if not (0, 1).
    """
    if isinstance(source, list | tuple):
        if not source:
            raise BadFormatError("The list of models is empty.")
        device = as_device(device)
        load = partial(load_model, device=device, batch_size=batch_size)
        of_onnx = partial(load, shape=shape, input_range=input_range)
        return Ensemble([(str(one), (of_onnx if _is_onnx(one) else load)(one)) for one in source])
    if not isinstance(source, str | os.PathLike):
        raise BadFormatError(f"load_model takes a path or a name, not {source!r}.")
    path, size = Path(source).expanduser(), None if batch_size is None else settings.whole("batch_size", batch_size)
    if _is_onnx(path):
        extra("onnx", "onnx")
        from veles_lite.models.imported import load_onnx

        with blame(path):
            sample = None if shape is None else [settings.whole("each size of shape", side) for side in shape]
            return load_onnx(path, as_device(device), size or _BATCH_SIZE, sample, input_range)
    for name in (name for name, given in (("shape", shape), ("input_range", input_range)) if given is not None):
        raise BadFormatError(f"{name} is for ONNX files, and {source} has its own.")
    with blame(source):
        if folder := Folder.on_the_hub(str(source)) if _is_a_name(source) else folder_at(path):
            return load_pretrained(folder, as_device(device), size or _BATCH_SIZE)
    snapshot = read_snapshot(path)
    with understanding(path), blame(path):
        facts = snapshot.facts
        if facts["obstacle"]:
            raise VelesError(f"it can be resumed, but not used alone: {facts['obstacle']}")
        network, loss = (
            rebuild_network(facts["layers"], snapshot.tensors),
            rebuild_loss(facts["loss"], snapshot.tensors),
        )
        signature, size = (
            Signature.from_json(facts["signature"]),
            size or min(facts["run"]["batch_size"], _LARGEST_BATCH),
        )
    return Model(network, loss, signature, as_device(device), size)


def _is_onnx(source: Source) -> bool:
    return str(source).lower().endswith(".onnx")


def _is_a_name(source: Source) -> bool:
    """A misspelt path shouldn't go to the network."""
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        return False
    return not source.endswith(".safetensors") and not Path(source).parent.exists()
