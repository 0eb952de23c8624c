"""Making a model, with all its layers and weights, from its files."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from veles_lite import limits, settings
from veles_lite.compiler.precision import default_float
from veles_lite.data.known_samples import TENSORS
from veles_lite.data.parts import as_parts, each_part
from veles_lite.data.signature import Signature
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, VelesError, blame, extra
from veles_lite.flow.registry import is_built_in
from veles_lite.flow.unit import wiring
from veles_lite.models.contents import Contents
from veles_lite.models.model import Model
from veles_lite.models.pretrained import folder_of_weights, load_pretrained
from veles_lite.models.pretrained.folder import Folder, downloaded, onnx_file_of
from veles_lite.models.source import CONFIG, Source
from veles_lite.ops.cost import require_affordable
from veles_lite.ops.graph import ancestors
from veles_lite.ops.leaves import as_value
from veles_lite.selection import as_device
from veles_lite.snapshot import Snapshot, opening, parse_snapshot, require_safetensors, understanding
from veles_lite.transforms.batch_size import FIRST_SIZE
from veles_lite.units.layers.holdings import input_names, sub_layers
from veles_lite.units.layers.layer import Layer
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.network import Network
from veles_lite.units.networks.recordings import Tracing, signature_specs
from veles_lite.units.networks.saving import rebuild_loss, rebuild_network

_BATCH_SIZE, _LARGEST_BATCH = 32, 256


class Built(NamedTuple):
    model: Model
    contents: Contents
    may_be_deferred: bool = True
    """Whether it follows from the contents and our own code alone."""


def build_model(source: Source, device: Device | str, contents: Contents | None = None) -> Built:
    """With the `contents` of an earlier build, it opens no file."""
    if source.kind != "safetensors":
        _refuse_ends(source)
    if contents is None:
        with blame(source.given):
            contents = downloaded(source.given) if source.kind == "hub" else Contents(source.folder)
            if source.kind == "hub" and (file := onnx_file_of(source.given, contents.folder)):
                return build_model(source._replace(kind="onnx", path=file), device)._replace(may_be_deferred=False)
            if source.kind == "hub" and not contents.has(CONFIG):
                raise BadFormatError(f"it has no {CONFIG}.")
    if source.kind != "onnx" and (source.shape is not None or source.input_range is not None):
        name = "input_range" if source.shape is None else "shape"
        raise BadFormatError(f"{name} is for ONNX files, and {source.given} has its own.")
    built = _from_onnx(source, device, contents) if source.kind == "onnx" else _from_tensors(source, device, contents)
    built.model.in_precision(source.precision or built.model.precision).predictor.from_a_file = True
    built.model.picks_batch_size = source.batch_size is None
    return built


def _from_onnx(source: Source, device: Device | str, contents: Contents) -> Built:
    extra("onnx", "onnx")
    from veles_lite.models.imported import load_onnx

    with blame(source.path):
        size = source.batch_size or _BATCH_SIZE
        model = load_onnx(contents, source.path, as_device(device), size, source.shape, source.input_range)
    return Built(model, contents)


def _from_tensors(source: Source, device: Device | str, contents: Contents) -> Built:
    path = source.path
    if source.kind == "safetensors" and not contents.was_read(path.name):
        with opening(path):
            require_safetensors(path)
            contents.read(path.name)
    with blame(source.given):
        if source.kind == "safetensors":
            folder = folder_of_weights(contents, path.name)
        else:
            folder = Folder(contents, hub_name=source.given if source.kind == "hub" else None)
        if folder:
            _refuse_ends(source)
            return Built(load_pretrained(folder, as_device(device), source.batch_size or _BATCH_SIZE), contents)
    snapshot = parse_snapshot(path, contents.read(path.name))
    if graph := snapshot.facts.get("graph"):
        from veles_lite.units.networks.wired import model_facts  # which imports the loader

        with understanding(path), blame(path):
            snapshot = replace(snapshot, facts=model_facts(graph, *source.ends))
    elif "workflow" not in snapshot.facts:
        _refuse_ends(source)
    model = _from_a_snapshot(path, snapshot, as_device(device), source)
    return Built(model, contents, not snapshot.was_converted and _is_all_built_in(model, snapshot))


def _refuse_ends(source: Source) -> None:
    if source.ends != (None, None):
        raise BadFormatError(
            f"{source.given} has its own input and output, and only a workflow that was wired by hand takes their "
            "names. For an inner layer's output, use predict(x, layer=NAME)."
        )


def _from_a_snapshot(path: Path, snapshot: Snapshot, device: Device, source: Source) -> Model:
    with understanding(path), blame(path):
        facts = snapshot.facts
        if facts["obstacle"]:
            raise VelesError(f"it can be resumed, but not used alone: {facts['obstacle']}")
        signature = Signature.from_json(facts["signature"])
        size = source.batch_size or min(settings.integer("its batch_size", facts["run"]["batch_size"]), _LARGEST_BATCH)
        precision = source.precision or ("float64" if facts["run"].get("precision") == "float64" else "float32")
        samples = [math.prod(part.sample) for part in signature.parts.values()]
        given = sum(samples) + sum(values.size for values in snapshot.tensors.values())
        with limits.bounded(FIRST_SIZE * given):  # a class that is defined is tried on so many samples
            network = rebuild_network(facts["layers"], snapshot.tensors, default_float(precision, device))
            loss = rebuild_loss(facts["loss"], snapshot.tensors)
        if not network.layers:
            raise ValueError("it has no layers")
        if not any("needs_its_class" in entry for entry in facts["layers"]) and all(map(_is_linked, network.layers)):
            with limits.bounded(given):
                _trace_one_sample(network, loss, signature)
        known = {key.removeprefix(TENSORS): sums for key, sums in snapshot.tensors.items() if key.startswith(TENSORS)}
        if any(sums.dtype != np.uint32 or sums.ndim != 1 for sums in known.values()):
            raise ValueError("its samples' checksums are no lists of uint32")
    model = Model(network, loss, signature, device, size).in_precision(precision)
    model.known_samples = known
    return model


def _is_all_built_in(model: Model, snapshot: Snapshot) -> bool:
    """For a recording too, it matters whether the user's class is defined."""
    loss = snapshot.facts["loss"]
    entries = [*snapshot.facts["layers"], loss, *loss.get("heads", {}).values()]
    parts = [part for layer in model.layers for part in (layer, *sub_layers(layer).values())]
    return all(entry.get("built_in") for entry in entries) and all(is_built_in(type(part)) for part in parts)


def _is_linked(layer: Layer) -> bool:
    """A layer may demand an attribute that its user assigns after loading."""
    return all(getattr(layer, name, None) is not None for name in {*wiring(layer).demands} - {*input_names(layer)})


def _trace_one_sample(network: Network, loss: Loss, signature: Signature) -> None:
    """Refuses shapes that don't fit, and a job past the limits, whatever the model is then used for."""
    with Tracing(signature_specs(signature), batch=1)(training=False) as (x,):
        predictions = as_parts(each_part(as_value, loss.predict(network.apply(x))))
    require_affordable(ancestors(y.node for y in predictions.values()))
