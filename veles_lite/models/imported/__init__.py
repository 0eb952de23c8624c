"""An ONNX file as a model."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from veles_lite.array import Values
from veles_lite.data.preprocessing import Preprocessing
from veles_lite.data.signature import Signature
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.models.contents import Contents
from veles_lite.models.imported.graph import GraphModel, Origin
from veles_lite.models.imported.pixels import PixelRange, image_format
from veles_lite.onnx import data_files
from veles_lite.onnx.file import File, Port, read_file
from veles_lite.onnx.float16 import float16_ports, widen_float16
from veles_lite.onnx.layer import OnnxGraph
from veles_lite.onnx.running.baked import free_the_batch
from veles_lite.onnx.running.operators.ml import class_labels
from veles_lite.onnx.running.support import require_support
from veles_lite.onnx.running.weights import untie_initial_values
from veles_lite.onnx.training_mode import switch_to_prediction
from veles_lite.onnx.writing.model import CLASSES_KEY, REGRESSION_KEY, SIGNATURE_KEY


def load_onnx(
    contents: Contents,
    path: Path,
    device: Device,
    batch_size: int,
    sample: Sequence[int] | None,
    input_range: Sequence[float] | None,
) -> GraphModel:
    """`contents` are those of the file's folder."""

    def read_data_file(name: str) -> Values:
        if not contents.was_read(name):
            data_files.require_beside(name, contents.folder / path.name)
        return contents.read(name)

    try:
        proto = onnx.ModelProto.FromString(contents.read(path.name).data)
        data_files.fill_in(proto, read_data_file)
    except OSError as error:
        raise BadFormatError(f"it can't be read: {error.strerror}: {error.filename}.") from None
    except Exception as error:  # protobuf's and onnx's own
        raise BadFormatError(f"it is truncated, lacks its data file, or is no ONNX model ({error}).") from None
    halves = float16_ports(proto)
    widen_float16(proto)
    try:
        model = model_of(proto, device, batch_size, sample, input_range, str(path))
    except UnicodeDecodeError:  # protobuf reads such a name, but doesn't copy it
        raise BadFormatError("it is damaged: one of its names is no text.") from None
    model.float16_ports = halves
    return model


def model_of(
    proto: onnx.ModelProto,
    device: Device,
    batch_size: int,
    sample: Sequence[int] | None = None,
    input_range: Sequence[float] | None = None,
    source: str = "The model",
) -> GraphModel:
    file, metadata = read_file(proto), {entry.key: entry.value for entry in proto.metadata_props}
    file = written = read_file(proto) if untie_initial_values(proto, file) else file
    file = read_file(proto) if (was_in_training := switch_to_prediction(proto, file)) else file
    require_support(file)
    file = read_file(proto) if free_the_batch(proto, file) else file
    ours, declared = _our_signature(metadata), _declared(file, sample)
    signature = replace(ours, sample=declared.sample, ragged=False) if ours and sample else ours or declared
    signature = replace(signature, classes=signature.classes or _classes(metadata, file))
    origin = Origin(
        source,
        is_ours=ours is not None,
        may_classify=REGRESSION_KEY not in metadata,
        training_nodes=written.graph.nodes if was_in_training else None,
    )
    pixels = PixelRange(input_range, file, source)
    return GraphModel(OnnxGraph.of(proto, file), signature, device, batch_size, pixels, origin)


def _our_signature(metadata: dict[str, str]) -> Signature | None:
    try:
        return Signature.from_json(json.loads(metadata[SIGNATURE_KEY])) if SIGNATURE_KEY in metadata else None
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise BadFormatError(f"its metadata {SIGNATURE_KEY} is damaged ({error!r}).") from None


def _declared(file: File, sample: Sequence[int] | None) -> Signature:
    if len(file.inputs) == 1:
        return _of_one(next(iter(file.inputs.values())), sample)
    if sample is not None:
        raise BadFormatError(f"a shape is for a file with one input, and it has {len(file.inputs)}.")
    return Signature((), inputs={name: _of_one(port, None) for name, port in file.inputs.items()})


def _of_one(port: Port, sample: Sequence[int] | None) -> Signature:
    """A free size is 0."""
    sizes = tuple(size or 0 for size in (port.shape or ())[1:])
    if sample is not None and port.shape is not None:
        pairs = zip(sizes, sample, strict=False)
        if len(sizes) != len(sample) or any(size not in (0, wanted) for size, wanted in pairs):
            raise BadFormatError(f"its input is {port}, unlike samples of {shape_text(sample)}. Leave out the batch.")
    sizes = sizes if sample is None else tuple(sample)
    takes_pixels = port.dtype is not None and (port.dtype.kind == "f" or port.dtype.name == "uint8")
    return Signature(sizes, preprocessing=Preprocessing(images=image_format(sizes) if takes_pixels else None))


def _classes(metadata: dict[str, str], file: File) -> tuple[str, ...] | None:
    try:
        names = json.loads(metadata.get(CLASSES_KEY, "null"))
    except ValueError:  # other programs use the key in their own ways
        names = None
    except RecursionError:
        raise BadFormatError(f"its metadata {CLASSES_KEY} is damaged: it is nested too deeply.") from None
    if not isinstance(names, list) or any(isinstance(name, list | dict) for name in names):
        names = next(filter(None, (class_labels(node.attributes) for node in file.graph.nodes)), None)
    return tuple(map(str, names)) if isinstance(names, list) else None
