"""Vision transformers: ViT and DINOv2."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from veles_lite import limits
from veles_lite.array import Values
from veles_lite.data.signature import Signature
from veles_lite.errors import BadFormatError
from veles_lite.models.pretrained.config import Config
from veles_lite.models.pretrained.folder import Folder, Pretrained, filled
from veles_lite.models.pretrained.heads import ACTIVATIONS, Head, require_an_encoder
from veles_lite.models.pretrained.pictures import read_preprocessing
from veles_lite.ops.resampling import cubic_far, cubic_near
from veles_lite.units.layers.attention import TransformerBlock
from veles_lite.units.layers.conv import Conv
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.positions import LearnedPositions
from veles_lite.units.layers.randomness import Dropout
from veles_lite.units.layers.reshaping import Reshape
from veles_lite.units.layers.tokens import ClassToken, FirstStep

_ATTENTION = "attention.attention.query attention.attention.key attention.attention.value attention.output.dense"
_VIT_PARTS = f"{_ATTENTION} layernorm_before intermediate.dense output.dense layernorm_after"
_DINOV2_PARTS = f"{_ATTENTION} norm1 mlp.fc1 mlp.fc2 norm2"


def load_vit(folder: Folder) -> Pretrained:
    config, folder.prefix = folder.config, "vit."
    config.ignore("encoder_stride pooler_*")  # of heads that aren't loaded
    block = _block_settings(config, 1e-12) | {"hidden": config.take("intermediate_size", 3072)}
    return _load(folder, Head.of(config, ["Model"], "ForImageClassification"), block, "ViT", _VIT_PARTS)


def load_dinov2(folder: Folder) -> Pretrained:
    config, folder.prefix = folder.config, "dinov2."
    config.require(use_swiglu_ffn=False, drop_path_rate=0)
    config.ignore("use_mask_token apply_layernorm reshape_hidden_states out_features out_indices stage_names")
    hidden = int(config.take("hidden_size", 768) * config.take("mlp_ratio", 4.0))
    block = _block_settings(config, 1e-6) | {"hidden": hidden, "layer_scale": config.take("layerscale_value", 1.0)}
    return _load(folder, Head.of(config, ["Model"]), block, "Bit", _DINOV2_PARTS)


def _block_settings(config: Config, epsilon: float) -> dict[str, Any]:
    require_an_encoder(config)
    config.require(qkv_bias=True, num_channels=3)
    config.ignore("hidden_size image_size patch_size")  # the weights tell these
    return {
        "heads": config.take("num_attention_heads", 12),
        "activation": config.choose("hidden_act", ACTIVATIONS, "gelu"),
        "dropout": config.take("hidden_dropout_prob", 0.0),
        "attention_dropout": config.take("attention_probs_dropout_prob", 0.0),
        "epsilon": config.take("layer_norm_eps", epsilon),
    }


def _load(folder: Folder, head: Head, block: dict[str, Any], processor: str, parts: str) -> Pretrained:
    blocks = folder.config.take("num_hidden_layers", 12)
    folder.config.finish()
    preprocessing = read_preprocessing(folder, processor)
    assert preprocessing.images is not None
    projection = "embeddings.patch_embeddings.projection"
    weights, bias = folder.take(f"{projection}.weight", 4), folder.take(f"{projection}.bias", 1)
    features, _, *patch = weights.shape
    grid = preprocessing.images.rows // patch[0], preprocessing.images.columns // patch[1]
    places = folder.take("embeddings.position_embeddings", 3).squeeze(0)
    if "layer_scale" in block:
        limits.require_values(math.prod(grid) * features, "its positions")
        places = _resampled(places, *grid)
    elif len(places) != 1 + math.prod(grid):
        raise BadFormatError(f"its images make {math.prod(grid)} patches, but it has positions for {len(places) - 1}.")
    sides = patch[0], patch[1]
    layers: list[Layer] = [
        filled(Conv(features, sides, sides, name="patches"), weights=weights.transpose(2, 3, 1, 0), bias=bias),
        Reshape((-1, features)),
        filled(ClassToken(name="class_token"), weights=folder.take("embeddings.cls_token", 3).ravel()),
        filled(LearnedPositions(len(places), name="positions"), weights=places),
        Dropout(block["dropout"]),
    ]
    for at in (f"encoder.layer.{number}" for number in range(blocks)):
        state = folder.block_state(at, parts.split())
        for number, half in enumerate(("attention", "dense") if "layer_scale" in block else (), start=1):
            state[f"{half}_scale"] = folder.take(f"{at}.layer_scale{number}.lambda1", 1)
        layers.append(filled(TransformerBlock(**block), **state))
    layers += [FirstStep(), folder.norm("layernorm", block["epsilon"], "features")]
    layers += [folder.dense("classifier", "head")] if head.kind else []
    folder.drop("pooler.* embeddings.mask_token")
    loss, classes = head.loss_and_classes(folder, layers[-1])
    return Pretrained(
        [*layers], loss, Signature(preprocessing.images.shape, classes=classes, preprocessing=preprocessing)
    )


def _resampled(places: Values, rows: int, columns: int) -> Values:
    """A square of patches' positions, on another grid. The class token's comes first, and stays."""
    side = math.isqrt(len(places) - 1)
    square = places[1:].reshape(side, side, -1)
    grid = np.einsum("ia,jb,abc->ijc", _bicubic(side, rows), _bicubic(side, columns), square, optimize=True)
    return np.concatenate([places[:1], grid.reshape(rows * columns, -1)], dtype=np.float32)


def _bicubic(old: int, new: int) -> Values:
    """(new, old), as PyTorch interpolates: with repeated edges and no antialiasing."""
    cells = np.arange(-2, old + 2)
    distance = np.abs(((np.arange(new) + 0.5) * old / new - 0.5)[:, None] - cells)
    weights = np.select([distance < 1, distance < 2], [cubic_near(distance), cubic_far(distance)])
    matrix: Values = weights @ (np.clip(cells, 0, old - 1)[:, None] == np.arange(old))
    return matrix
