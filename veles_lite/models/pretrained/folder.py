"""A pretrained model's files, and filling layers with its weights."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import safetensors

from veles_lite.array import Values
from veles_lite.data.signature import Signature
from veles_lite.errors import BadFormatError, VelesError, extra, shape_text
from veles_lite.models.pretrained.config import Config, read_json
from veles_lite.snapshot import tensors_of
from veles_lite.units.layers.fully_connected import FullyConnected
from veles_lite.units.layers.holdings import state_array
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.normalization import LayerNorm
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.network import LayerLike

CONFIG, _WEIGHTS, _SHARDS = "config.json", "model.safetensors", "model-*-of-*.safetensors"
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

    def __init__(self, path: Path, *, weights: Path | None = None, hub_name: str | None = None) -> None:
        self.path, self._weights, self._hub_name = path, weights, hub_name
        self.config = self.settings(CONFIG)
        self.prefix = ""
        """What the names of some tensors begin with, where a model has a head."""

    @classmethod
    def on_the_hub(cls, name: str) -> Folder:
        if not ((path := download(name, _SMALL_FILES)) / CONFIG).is_file():
            raise BadFormatError(f"it has no {CONFIG}.")
        return cls(path, hub_name=name)

    def settings(self, name: str) -> Config:
        """A file that isn't there sets nothing."""
        return Config(name, read_json(self.path / name) if (self.path / name).is_file() else {})

    @cached_property
    def tensors(self) -> dict[str, Values]:
        """Those that no layer has taken yet."""
        path = download(self._hub_name, [_WEIGHTS, _SHARDS]) if self._hub_name else self.path
        files = [self._weights] if self._weights else [*path.glob(_WEIGHTS)] or sorted(path.glob(_SHARDS))
        if not files:
            raise BadFormatError(
                f"it has no {_WEIGHTS}. Other files of weights can run code, so save it anew with save_pretrained."
            )
        try:
            found: list[tuple[str, Values]] = []
            for file in files:
                with safetensors.safe_open(file, "np") as opened:
                    found += tensors_of(opened).items()
        except (TypeError, AttributeError) as error:
            raise BadFormatError(f"its weights must be float32, float16 or bfloat16 ({error}).") from None
        except (OSError, safetensors.SafetensorError) as error:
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


def filled(layer: Filled, **state: Values) -> Filled:
    for name, values in state.items():
        state_array(layer, name, trainable=True).write(values)
    return layer


def download(name: str, patterns: list[str]) -> Path:
    """The folder of a model on the Hugging Face Hub, with those of these files that it has."""
    hub = extra("huggingface_hub", "pretrained")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub's own, and those of its HTTP client
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise VelesError(f"it is no file here, and can't be downloaded from the Hugging Face Hub: {cause}") from None


def _modern(key: str) -> str:
    """The first BERTs name their norms' weights as TensorFlow does."""
    return key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
