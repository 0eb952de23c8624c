"""ResNets, from weights that are named as timm and torchvision name them, or as transformers does."""

import re
from dataclasses import replace

from veles_lite import limits
from veles_lite.array import Values
from veles_lite.data.preprocessing import INTERPOLATIONS, ImageFormat, Preprocessing, Scaling
from veles_lite.data.signature import Signature
from veles_lite.errors import BadFormatError
from veles_lite.models.pretrained.config import FROM_TORCH, Config
from veles_lite.models.pretrained.folder import Folder, Pretrained, filled
from veles_lite.models.pretrained.heads import Head
from veles_lite.models.pretrained.pictures import read_preprocessing
from veles_lite.models.source import CONFIG
from veles_lite.tensor_files import DamagedFileError, parse_tensors
from veles_lite.units.layers.activations import Relu
from veles_lite.units.layers.conv import Conv
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.normalization import BatchNorm
from veles_lite.units.layers.pooling import GlobalAvgPooling, MaxPooling
from veles_lite.units.losses.cross_entropy import SoftmaxCrossEntropy
from veles_lite.units.losses.elementwise import MeanSquaredError
from veles_lite.units.networks.blocks import Residual
from veles_lite.units.networks.network import LayerLike

_NORM = {"weights": "weight", "bias": "bias", "running_mean": "running_mean", "running_variance": "running_var"}
_TIMMS_NOTES = (
    "num_classes num_features label_descriptions label_offset tag custom_load test_* min_input_size fixed_input_size "
    "pool_size first_conv classifier license description notes origin_url url file hf_hub_* source paper_* architecture"
)


def holds_a_resnet(data: Values) -> bool:
    try:
        return {"conv1.weight", "layer1.0.conv1.weight"} <= parse_tensors(data).tensors.keys()
    except DamagedFileError:
        return False


def load_timm_resnet(folder: Folder) -> Pretrained:
    """Without a config, it is taken to have been trained as is usual on ImageNet."""
    outer = folder.config
    # Variants with the same weights but other strides or activations would load, and be wrong.
    if outer and not re.fullmatch(r"(wide_)?resnet\d+(_2)?", kind := str(outer.optional("architecture"))):
        raise BadFormatError(f"it is a {kind}, and of timm's models only plain ResNets load. {FROM_TORCH}")
    config = Config(CONFIG, outer.take("pretrained_cfg", {}) | outer.unread())
    arguments = Config(CONFIG, config.take("model_args", {}))
    arguments.ignore("in_chans num_classes zero_init_last")  # the weights tell these
    for own in (config, arguments):
        own.require(global_pool="avg")
    arguments.require(drop_rate=0, drop_path_rate=0, drop_block_rate=0, output_stride=32)
    arguments.finish()
    config.ignore(_TIMMS_NOTES)
    size, share = config.take("input_size", [3, 224, 224]), config.take("crop_pct", 0.875)
    mean, deviation = config.take("mean", [0.485, 0.456, 0.406]), config.take("std", [0.229, 0.224, 0.225])
    interpolation = config.choose("interpolation", {name: name for name in INTERPOLATIONS}, "bicubic")
    config.require(crop_mode="center")
    classes = _class_names(config.optional("label_names") or config.optional("labels"))
    config.finish()
    if len(size) != 3:
        config.refuse("input_size", "It must be the channels, the rows and the columns.")
    images = ImageFormat(size[1], size[2], size[0], "crop", share, interpolation=interpolation)
    if images.rows == images.columns and share <= 1:
        images = replace(images, exact_resize=True, rounds_as_timm=True)
    layers, preprocessing = _backbone(folder), Preprocessing(images, inputs=Scaling(mean, deviation))
    if "fc.weight" not in folder.tensors and outer.optional("num_classes") == 0:
        return Pretrained(layers, MeanSquaredError(), Signature(images.shape, preprocessing=preprocessing))
    head = folder.dense("fc", "fc")
    if classes and len(classes) != head.outputs:
        raise BadFormatError(f"its {CONFIG} names {len(classes)} classes, which isn't as many as its weights have.")
    signature = Signature(images.shape, classes=classes, preprocessing=preprocessing)
    return Pretrained([*layers, head], SoftmaxCrossEntropy(), signature)


def _class_names(given: list[str] | dict[str, str] | None) -> tuple[str, ...] | None:
    """A dict has them by their numbers, and may skip some."""
    if isinstance(given, dict):
        limits.require_axis(count := 1 + max(map(int, given)))
        given = [given.get(str(number), str(number)) for number in range(count)]
    return tuple(map(str, given or ())) or None


def load_transformers_resnet(folder: Folder) -> Pretrained:
    config, folder.prefix = folder.config, "resnet."
    head = Head.of(config, ["Model"], "ForImageClassification")
    config.require(downsample_in_first_stage=False, downsample_in_bottleneck=False, hidden_act="relu", num_channels=3)
    config.ignore("depths embedding_size hidden_sizes layer_type out_features out_indices stage_names")
    config.finish()
    preprocessing = read_preprocessing(folder, "ConvNext")
    assert preprocessing.images is not None
    folder.tensors = {_as_timm_names(key): values for key, values in folder.tensors.items()}
    layers = _backbone(folder)
    last: list[Layer] = [folder.dense("classifier.1", "fc")] if head.kind else []
    loss, classes = head.loss_and_classes(folder, last[0] if last else Relu())
    signature = Signature(preprocessing.images.shape, classes=classes, preprocessing=preprocessing)
    return Pretrained([*layers, *last], loss, signature)


def _as_timm_names(key: str) -> str:
    key = key.replace("embedder.embedder.", "layer.0.")
    key = re.sub(r"encoder\.stages\.(\d+)\.layers", lambda found: f"layer{int(found[1]) + 1}", key)
    key = re.sub(r"layer\.(\d+)\.convolution", lambda found: f"conv{int(found[1]) + 1}", key)
    key = re.sub(r"layer\.(\d+)\.normalization", lambda found: f"bn{int(found[1]) + 1}", key)
    return key.replace("shortcut.convolution", "downsample.0").replace("shortcut.normalization", "downsample.1")


def _backbone(folder: Folder) -> list[LayerLike]:
    def normalized(conv: str, norm: str, size: int, stride: int) -> list[LayerLike]:
        weights = folder.take(f"{conv}.weight", 4)
        # Another kernel, such as the 3×3 stem for small images, comes with other strides and pools.
        if weights.shape[2:] != (size, size):
            raise BadFormatError(
                f"its {conv} is {'×'.join(map(str, weights.shape[2:]))}, but in a plain ResNet it is {size}×{size}. "
                f"Its strides can't be known from its weights. {FROM_TORCH}"
            )
        state = {ours: folder.take(f"{norm}.{theirs}", 1) for ours, theirs in _NORM.items()}
        layer = Conv(len(weights), size, stride, size // 2, bias=False, name=conv)
        return [filled(layer, weights=weights.transpose(2, 3, 1, 0)), filled(BatchNorm(name=norm), **state)]

    folder.drop("*.num_batches_tracked")
    layers: list[LayerLike] = [normalized("conv1", "bn1", 7, 2), Relu(), MaxPooling(3, 2, 1)]
    matches = filter(None, (re.match(r"layer(\d+)\.(\d+)\.", key) for key in folder.tensors))
    for stage, block in sorted({tuple(map(int, found.groups())) for found in matches}):
        at, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
        # The first 3×3 convolution has the stride, in a bottleneck too.
        shapes = [(1, 1), (3, stride), (1, 1)] if f"{at}.conv3.weight" in folder.tensors else [(3, stride), (3, 1)]
        *inner, last = (normalized(f"{at}.conv{n}", f"{at}.bn{n}", *own) for n, own in enumerate(shapes, start=1))
        shortcut = None
        if f"{at}.downsample.0.weight" in folder.tensors:
            shortcut = normalized(f"{at}.downsample.0", f"{at}.downsample.1", 1, stride)
        layers += [Residual(*([*step, Relu()] for step in inner), last, shortcut=shortcut), Relu()]
    return [*layers, GlobalAvgPooling(name="features")]
