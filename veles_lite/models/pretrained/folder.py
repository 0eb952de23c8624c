"""A pretrained model's files, and filling layers with its weights."""

from __future__ import annotations

import glob
import json
import re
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

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
MODULES, ADAPTER = "modules.json", "adapter_config.json"
_SMALL_FILES = [
    CONFIG, INDEX, MODULES, ADAPTER, "generation_config.json", "preprocessor_config.json", "tokenizer*.json",
    "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "sentence_*_config.json",
    "config_sentence_transformers.json", "*Pooling/config.json", "*Normalize/config.json", "*Dense/config.json",
    f"*Dense/{WEIGHTS}",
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
        self.kind = self.config.take("model_type", "")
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
        if self._weights is not None:
            found = self._tensors_in(self._weights)
        elif self._holds(WEIGHTS):
            found = self._tensors_in(WEIGHTS)
        elif self.contents.has(INDEX):
            found = self._sharded_tensors()
        else:
            raise BadFormatError(
                f"it has no {WEIGHTS}, and no {INDEX}. Other files of weights can run code, so save it anew with "
                "save_pretrained."
            )
        return {_modern(key.removeprefix(self.prefix)): values for key, values in found.items()}

    def _holds(self, *files: str) -> bool:
        """A model on the Hub downloads them first."""
        patterns = [*map(glob.escape, files)]
        if self._hub_name and not all(map(self.contents.was_matched, patterns)):
            hub.download(self._hub_name, patterns, self.contents.folder.name)
        return all(map(self.contents.has, files))

    def _sharded_tensors(self) -> dict[str, Values]:
        """Those that the index lists, each from the shard that it names. Earlier uploads may have left others."""
        index = self.settings(INDEX)
        places = index.take("weight_map", dict[str, str]())
        shards = sorted({*places.values()})
        if not shards or not all(re.fullmatch(r"\w[\w.-]*\.safetensors", shard) for shard in shards):
            index.refuse("weight_map", "It must name safetensors files beside it.")
        if not self._holds(*shards):
            lacking = next(shard for shard in shards if not self.contents.has(shard))
            raise BadFormatError(f"it lacks {lacking}, which its {INDEX} lists.")
        held = {shard: self._tensors_in(shard) for shard in shards}
        if lost := [key for key, shard in places.items() if key not in held[shard]]:
            raise BadFormatError(f"its {places[lost[0]]} lacks {lost[0]!r}, which its {INDEX} puts there.")
        return {key: held[shard][key] for key, shard in places.items()}

    def _tensors_in(self, file: str) -> dict[str, Values]:
        try:
            return parse_tensors(self.contents.read(file)).tensors
        except UnknownTypeError as error:
            raise BadFormatError(f"its weights must be float32, float16 or bfloat16 ({error}).") from None
        except (OSError, DamagedFileError) as error:
            raise BadFormatError(f"its weights are truncated or damaged ({error}). Copy them again.") from None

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
    return Contents(hub.download(name, _SMALL_FILES))


def onnx_file_of(name: str, folder: Path) -> Path | None:
    """Downloads the ONNX file of a model on the Hub, if it has no other weights that we read."""
    if (folder / WEIGHTS).exists() or (folder / INDEX).exists():
        return None
    files = hub.files_of(name, folder)
    if WEIGHTS in files or not (found := [file for file in files if file.endswith(".onnx")]):
        return None
    # The others beside a model.onnx are its quantized variants.
    found = sorted({*found} & {"model.onnx", "onnx/model.onnx"})[:1] or found
    if found[1:]:
        raise BadFormatError(
            f"it has {len(found)} ONNX files, such as {found[0]} and {found[1]}. Fetch one with `hf download "
            f"{hub.parts_of(name)[0]} FILE`, and load the path that this prints."
        )
    return hub.download(name, [f"{glob.escape(found[0])}*"], folder.name) / found[0]  # and its data files


def filled(layer: Filled, **state: Values) -> Filled:
    for name, values in state.items():
        state_array(layer, name, trainable=True).write(values)
    return layer


def _modern(key: str) -> str:
    """The first BERTs name their norms' weights as TensorFlow does."""
    return key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
