"""Pretrained ResNets, from weights that are named as timm and torchvision name them."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from veles_lite.array import Values
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, VelesError, extra
from veles_lite.models.model import Model
from veles_lite.units.data.preprocessing import ImageFormat, Preprocessing, Scaling
from veles_lite.units.data.signature import Signature
from veles_lite.units.layers.activations import Relu
from veles_lite.units.layers.conv import Conv
from veles_lite.units.layers.fully_connected import FullyConnected
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.normalization import BatchNorm
from veles_lite.units.layers.pooling import GlobalAvgPooling, MaxPooling
from veles_lite.units.losses.cross_entropy import SoftmaxCrossEntropy
from veles_lite.units.networks.blocks import Residual
from veles_lite.units.networks.building import build_network
from veles_lite.units.networks.network import Part

WEIGHTS, _CONFIG = "model.safetensors", "config.json"
# What a file without a config is taken to have been trained with.
_IMAGENET = {
    "input_size": [3, 224, 224],
    "crop_pct": 0.875,
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}
_NORM = {"weights": "weight", "bias": "bias", "running_mean": "running_mean", "running_variance": "running_var"}


def holds_a_resnet(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "np") as file:
            return {"conv1.weight", "layer1.0.conv1.weight"} <= set(file.keys())
    except (OSError, safetensors.SafetensorError):
        return False


def download(name: str) -> Path:
    """The weights of a model on the Hugging Face Hub, with its config beside them."""
    hub = extra("huggingface_hub", "pretrained")
    try:
        _settings(Path(hub.hf_hub_download(name, _CONFIG)))  # before the weights, which are large
        return Path(hub.hf_hub_download(name, WEIGHTS))
    except VelesError:
        raise
    except Exception as error:  # the hub's own, and those of its HTTP client
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise VelesError(f"it is no file here, and can't be downloaded from the Hugging Face Hub: {cause}") from None


def load_resnet(path: Path, device: Device, batch_size: int) -> Model:
    config = _settings(path.with_name(_CONFIG))
    try:
        tensors = {key: v for key, v in safetensors.numpy.load_file(path).items() if "num_batches" not in key}
        network = build_network(_layers(tensors))
    except KeyError as error:
        raise BadFormatError(f"it lacks {error}, so it is no plain ResNet.") from None
    except TypeError as error:
        raise BadFormatError(f"its weights must be float32 or float16 ({error}).") from None
    if tensors:
        raise BadFormatError(f"it has {min(tensors)!r}, which no plain ResNet has.")
    try:
        (channels, rows, columns), share = config["input_size"], float(config["crop_pct"])
        images = ImageFormat(rows, columns, channels, "crop", share)
        preprocessing = Preprocessing(images, inputs=Scaling([*config["mean"]], [*config["std"]]))
        classes = tuple(config["label_names"]) if config.get("label_names") else None
    except (TypeError, ValueError) as error:
        raise BadFormatError(f"its {_CONFIG} has a wrong input size, crop, mean or deviation ({error}).") from None
    if classes and len(classes) != network.layers[-1].state()["bias"].size:
        raise BadFormatError(f"its {_CONFIG} names {len(classes)} classes, which isn't as many as its weights have.")
    signature = Signature(images.shape, classes=classes, preprocessing=preprocessing)
    return Model(network, SoftmaxCrossEntropy(), signature, device, batch_size)


def _settings(path: Path) -> dict[str, Any]:
    try:
        config = dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise BadFormatError(f"{path} is damaged: {error}.") from None
    # Variants with the same weights but other strides or activations would load, and be wrong.
    if config and not re.fullmatch(r"(wide_)?resnet\d+(_2)?", str(config.get("architecture"))):
        kind = config.get("architecture") or config.get("model_type")
        raise BadFormatError(f"it is a {kind}, and only timm's plain ResNets load by name. Export it to ONNX.")
    if config.get("model_args") or config.get("global_pool", "avg") != "avg":
        raise BadFormatError(f"its {_CONFIG} sets model_args or another global_pool. Export it to ONNX.")
    return {**_IMAGENET, **(config.get("pretrained_cfg") or {}), **config}


def _layers(tensors: dict[str, Values]) -> list[Part]:
    """It takes what it uses out of `tensors`."""

    def filled(layer: Layer, **state: Values) -> Layer:
        for name, values in state.items():
            getattr(layer, name).write(values.astype(np.float32))
        return layer

    def normalized(conv: str, norm: str, stride: int = 1) -> list[Part]:
        weights = tensors.pop(f"{conv}.weight")
        filters, _, size, _ = weights.shape
        state = {ours: tensors.pop(f"{norm}.{theirs}") for ours, theirs in _NORM.items()}
        layer = Conv(filters, size, stride, size // 2, bias=False, name=conv)
        return [filled(layer, weights=weights.transpose(2, 3, 1, 0)), filled(BatchNorm(name=norm), **state)]

    layers: list[Part] = [normalized("conv1", "bn1", 2), Relu(), MaxPooling(3, 2, 1)]
    places = {tuple(map(int, found.groups())) for key in tensors if (found := re.match(r"layer(\d+)\.(\d+)\.", key))}
    for stage, block in sorted(places):
        at, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
        # The first 3×3 convolution has the stride, in a bottleneck too.
        strides = (1, stride, 1) if f"{at}.conv3.weight" in tensors else (stride, 1)
        *inner, last = (normalized(f"{at}.conv{n}", f"{at}.bn{n}", s) for n, s in enumerate(strides, start=1))
        shortcut = None
        if f"{at}.downsample.0.weight" in tensors:
            shortcut = normalized(f"{at}.downsample.0", f"{at}.downsample.1", stride)
        layers += [Residual(*([*step, Relu()] for step in inner), last, shortcut=shortcut), Relu()]
    weights, bias = tensors.pop("fc.weight"), tensors.pop("fc.bias")
    return [
        *layers,
        GlobalAvgPooling(name="features"),
        filled(FullyConnected(len(bias), name="fc"), weights=weights.T, bias=bias),
    ]
