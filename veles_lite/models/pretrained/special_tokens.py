"""The tokens that a tokenizer keeps whole. Up to four of a model's files name them."""

from __future__ import annotations

from typing import Any

from veles_lite.errors import BadFormatError
from veles_lite.models.pretrained.config import Config
from veles_lite.models.pretrained.folder import Folder

Token = dict[str, Any]
"""The arguments of the library's AddedToken."""

_OF_BERT = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_OF_ROBERTA = {
    "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "sep_token": "</s>", "pad_token": "<pad>",
    "cls_token": "<s>", "mask_token": "<mask>",
}  # fmt: skip
_OF_GPT2 = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")
_USUAL = {"Bert": _OF_BERT, "DistilBert": _OF_BERT, "Roberta": _OF_ROBERTA, "XLMRoberta": _OF_ROBERTA, "GPT2": _OF_GPT2}
_GROUPS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
_NUMBERED = "added_tokens_decoder"


def special_tokens(folder: Folder, config: Config, kind: str) -> dict[str, Token]:
    """By their roles, such as "cls_token"."""
    given: dict[str, Any] = {**_USUAL.get(kind, {})}
    # A config that numbers its tokens is the newer, and makes the map needless.
    for source in [config] if config.has(_NUMBERED) else [config, folder.settings("special_tokens_map.json")]:
        roles = [key for key in source.unread() if key.endswith("_token") and not key.startswith("add_")]
        given |= {role: source.optional(role) for role in sorted(roles)}
        for group in filter(None, map(source.optional, _GROUPS)):
            given |= group if isinstance(group, dict) else {_token(own)["content"]: own for own in group}
        if source is not config:
            source.finish()
    return {role: _token(token) for role, token in given.items() if token is not None}


def add_tokens(library: Any, tokenizer: Any, folder: Folder, config: Config, special: dict[str, Token]) -> None:
    """Those that the files number, special or not, and then the other special ones."""
    contents = {token["content"] for token in special.values()}
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    numbered = {int(number): token for number, token in config.take(_NUMBERED, dict[str, Any]()).items()}
    if not config.has(_NUMBERED) and folder.contents.has(file := "added_tokens.json"):
        numbered = {number: {"content": text} for text, number in folder.json(file).items() if text not in known}
    for number, token in sorted(numbered.items()):
        is_special = bool(token.get("special")) or token["content"] in contents
        tokenizer.add_tokens([library.AddedToken(**{"normalized": not is_special} | _token(token), special=is_special)])
        if (place := tokenizer.token_to_id(token["content"])) != number:
            raise BadFormatError(f"its token {token['content']!r} has the number {number}, but its place is {place}.")
        known.add(token["content"])
    for token in special.values():
        if token["content"] not in known:
            tokenizer.add_tokens([library.AddedToken(**{"normalized": False} | token, special=True)])
            known.add(token["content"])


def _token(given: str | dict[str, Any]) -> Token:
    if isinstance(given, str):
        return {"content": given}
    return {key: given[key] for key in ("content", *_FLAGS) if key in given}
