"""A pretrained model's files, and filling layers with its weights."""

from __future__ import annotations

import json
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from veles_lite.array import Values
from veles_lite.data.signature import Signature
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.models import hub
from veles_lite.models.contents import Contents
from veles_lite.models.pretrained.config import Config
from veles_lite.models.source import CONFIG
from veles_lite.tensor_files import DamagedFileError, UnknownTypeError, parse_tensors
from veles_lite.units.layers.fully_connected import FullyConnected
from veles_lite.units.layers.holdings import state_array
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.normalization import LayerNorm
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.network import LayerLike

_WEIGHTS, _SHARDS = "model.safetensors", "model-*-of-*.safetensors"
_SMALL_FILES = [
    CONFIG, "generation_config.json", "preprocessor_config.json", "tokenizer*.json", "added_tokens.json", "vocab.*",
    "merges.txt", "modules.json", "sentence_*_config.json", "config_sentence_transformers.json", "*Pooling/config.json",
]  # fmt: skip
Filled = TypeVar("Filled", bound=Layer)


class Pretrained(NamedTuple):
    layers: list[LayerLike]
    loss: Loss
    signature: Signature


class Folder:
    """The weights are read when first needed, so a config that is refused costs no large download."""

    def __init__(self, contents: Contents, *, weights: str | None = None, hub_name: str | None = None) -> None:
        self.contents, self._weights, self._hub_name = contents, weights, hub_name
        self.config = self.settings(CONFIG)
        self.prefix = ""
        """What the names of some tensors begin with, where a model has a head."""

    def settings(self, name: str) -> Config:
        """A file that isn't there sets nothing."""
        return Config(name, self.json(name) if self.contents.has(name) else {})

    def json(self, name: str) -> Any:
        try:
            return json.loads(self.contents.read(name).tobytes())
        except (OSError, ValueError, RecursionError) as error:
            raise BadFormatError(f"its {Path(name).name} is damaged or can't be read: {error}.") from None

    @cached_property
    def tensors(self) -> dict[str, Values]:
        """Those that no layer has taken yet."""
        contents = self.contents
        if self._hub_name and not contents.was_matched(_WEIGHTS):
            hub.download(self._hub_name, [_WEIGHTS, _SHARDS], contents.folder.name)
        files = [self._weights] if self._weights else contents.matching(_WEIGHTS) or contents.matching(_SHARDS)
        if not files:
            raise BadFormatError(
                f"it has no {_WEIGHTS}. Other files of weights can run code, so save it anew with save_pretrained."
            )
        try:
            found = [item for file in files for item in parse_tensors(contents.read(file)).tensors.items()]
        except UnknownTypeError as error:
            raise BadFormatError(f"its weights must be float32, float16 or bfloat16 ({error}).") from None
        except (OSError, DamagedFileError) as error:
            raise BadFormatError(f"its weights are truncated or damaged ({error}). Copy them again.") from None
        return {_modern(key.removeprefix(self.prefix)): values for key, values in found}

    def take(self, key: str, axes: int) -> Values:
        if key not in self.tensors:
            raise BadFormatError(f"its weights lack {key!r}, so they aren't those of the model that it claims to be.")
        values = self.tensors.pop(key)
        if values.dtype.kind != "f" and values.dtype.name != "bfloat16":
            raise BadFormatError(
                f"its {key} holds {values.dtype.name}. Weights must be floats, so load a copy that isn't quantized."
            )
        if values.ndim != axes or not values.size:
            raise BadFormatError(f"its {key} is {shape_text(values.shape)}, but must have {axes} axes, none empty.")
        return values.astype(np.float32, copy=False)

    def drop(self, patterns: str) -> None:
        """For tensors that our outputs don't depend on."""
        for key in [key for key in self.tensors if any(fnmatchcase(key, own) for own in patterns.split())]:
            del self.tensors[key]

    def require_all_taken(self) -> None:
        if self.tensors:
            raise BadFormatError(f"its weights have {min(self.tensors)!r}, which no plain model of its kind has.")

    def linear(self, key: str, name: str = "", axes: int = 2) -> dict[str, Values]:
        """The state of a dense layer, or with one axis that of a norm."""
        return {f"{name}weights": self.take(f"{key}.weight", axes).T, f"{name}bias": self.take(f"{key}.bias", 1)}

    def dense(self, key: str, name: str) -> FullyConnected:
        state = self.linear(key)
        return filled(FullyConnected(len(state["bias"]), name=name), **state)

    def norm(self, key: str, epsilon: float, name: str) -> LayerNorm:
        return filled(LayerNorm(epsilon=epsilon, name=name), **self.linear(key, axes=1))

    def block_state(self, at: str, theirs: Iterable[str]) -> dict[str, Values]:
        """A transformer block's, from their names for its eight parts."""
        ours, state = (
            ["query", "key", "value", "output", "attention_norm", "up", "down", "dense_norm"],
            dict[str, Values](),
        )
        for name, key in zip(ours, theirs, strict=True):
            state |= self.linear(f"{at}.{key}", f"{name}_", axes=1 if name.endswith("norm") else 2)
        del state["key_bias"]  # the softmax cancels it
        return state

    def classes(self, named: dict[str, str], head: FullyConnected) -> tuple[str, ...] | None:
        if named and {*named} != {*map(str, range(head.outputs))}:
            raise BadFormatError(f"its {CONFIG} names {len(named)} classes, but its weights have {head.outputs}.")
        return tuple(str(named[str(number)]) for number in range(len(named))) or None


def downloaded(name: str) -> Contents:
    """Of a model on the Hub, as yet without its weights."""
    if not (contents := Contents(hub.download(name, _SMALL_FILES))).has(CONFIG):
        raise BadFormatError(f"it has no {CONFIG}.")
    return contents


def filled(layer: Filled, **state: Values) -> Filled:
    for name, values in state.items():
        state_array(layer, name, trainable=True).write(values)
    return layer


def _modern(key: str) -> str:
    """The first BERTs name their norms' weights as TensorFlow does."""
    return key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
