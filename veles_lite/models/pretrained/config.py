"""A model's settings, none of which may go unread."""

from __future__ import annotations

import json
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NoReturn, TypeVar

from veles_lite.errors import BadFormatError
from veles_lite.models.source import CONFIG

Setting = TypeVar("Setting")

# These say where a model came from, how it was stored or first drawn, or what else transformers is to return.
_WITHOUT_EFFECT = (
    "_* *_version name_or_path dtype torch_dtype initializer_range finetuning_task task_specific_params label2id "
    "num_labels use_cache output_past output_attentions output_hidden_states return_dict gradient_checkpointing "
    "torchscript chunk_size_feed_forward attn_implementation tokenizer_class"
)
FROM_TORCH = (
    "To run it as it is, load it in PyTorch, and make it a layer with veles_lite.units.from_torch(module, **example)."
)


class Config:
    def __init__(self, name: str, entries: object) -> None:
        if not isinstance(entries, Mapping):
            raise BadFormatError(f"its {name} is damaged: it must hold a JSON object.")
        self.name, self._entries, self._unread = name, entries, set(entries)
        self.ignore(_WITHOUT_EFFECT)

    def __bool__(self) -> bool:
        return bool(self._entries)

    def has(self, key: str) -> bool:
        return key in self._entries

    def take(self, key: str, default: Setting) -> Setting:
        """It must be of the default's type. A null counts as missing."""
        given: Any = self.optional(key)
        if given is None:
            return default
        if type(given) is not type(default) and (type(given), type(default)) != (int, float):
            self.refuse(key, f"It must be like {json.dumps(default)}.")
        value: Setting = given
        return value

    def optional(self, key: str) -> Any:
        self._unread.discard(key)
        return self._entries.get(key)

    def choose(self, key: str, meanings: Mapping[Any, Setting], default: object) -> Setting:
        """What the setting's value means to us."""
        if (given := self.take(key, default)) not in meanings:
            self.refuse(key, f"It can be {', '.join(map(json.dumps, meanings))}.")
        return meanings[given]

    def require(self, **values: object) -> None:
        """If these are set, it must be to these values."""
        for key, value in values.items():
            if self.optional(key) not in (None, value):
                self.refuse(key, f"It can only be {json.dumps(value)}.")

    def ignore(self, patterns: str) -> None:
        """For settings that change no output."""
        self._unread = {key for key in self._unread if not any(fnmatchcase(key, own) for own in patterns.split())}

    def unread(self) -> dict[str, Any]:
        return {key: self._entries[key] for key in self._unread}

    def finish(self) -> None:
        for key in sorted(key for key in self._unread if self._entries[key] is not None):
            self.refuse(key, "If it changes no output, remove it from a copy of the model's folder, and load that.")

    def refuse(self, key: str, advice: str) -> NoReturn:
        value = json.dumps(self._entries.get(key))[:80]
        otherwise = f" {FROM_TORCH}" if self.name == CONFIG else ""
        raise BadFormatError(f"its {self.name} sets {key} to {value}, which isn't supported. {advice}{otherwise}")
