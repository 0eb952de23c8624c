"""A pretrained model's tokenizer, as one piece of data."""

from __future__ import annotations

import json
import os
from tempfile import TemporaryDirectory
from typing import Any

from veles_lite.data.files.texts import tokenizers_library
from veles_lite.errors import BadFormatError
from veles_lite.models.pretrained.config import Config
from veles_lite.models.pretrained.folder import Folder

_SPECIAL = {
    "bert": ["[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"],
    "roberta": ["<s>", "</s>", "<unk>", "<pad>", "<mask>"],
    "gpt2": ["<|endoftext|>"],
}
_CLASSES = ("Bert", "DistilBert", "Roberta", "XLMRoberta", "GPT2", "PreTrained", "Tokenizers")


def read_tokenizer(folder: Folder, family: str, positions: int) -> tuple[str, int]:
    """Its JSON, and how many tokens it lets a text have."""
    tokenizers, config = tokenizers_library(), folder.settings("tokenizer_config.json")
    if not config.take("tokenizer_class", "Bert").startswith(_CLASSES) or "Japanese" in config.take(
        "tokenizer_class", ""
    ):
        config.refuse("tokenizer_class", "Its tokenizer must be one of the tokenizers library.")
    config.require(truncation_side="right", do_basic_tokenize=True, never_split=[], split_special_tokens=False)
    config.require(add_bos_token=False, add_eos_token=False, init_inputs=[])
    try:
        if folder.contents.has(file := "tokenizer.json"):
            described = json.loads(tokenizers.Tokenizer.from_buffer(folder.contents.read(file).tobytes()).to_str())
        else:
            described = json.loads(_from_its_vocabulary(tokenizers, folder, family, config).to_str())
    except BadFormatError:
        raise
    except Exception as error:  # the library raises no class of its own
        raise BadFormatError(f"its tokenizer is damaged: {error}") from None
    # As in transformers, the config wins over the tokenizer's own file.
    normalizer, splitter = described["normalizer"] or {}, described["pre_tokenizer"] or {}
    for part, theirs, ours in [
        (normalizer, "do_lower_case", "lowercase"),
        (normalizer, "strip_accents", "strip_accents"),
        (normalizer, "tokenize_chinese_chars", "handle_chinese_chars"),
        (splitter, "add_prefix_space", "add_prefix_space"),
    ]:
        if (value := config.optional(theirs)) is not None and ours in part:
            part[ours] = bool(value)
    max_length = min(positions, config.take("model_max_length", config.take("max_len", float(positions))))
    # Those about padding and truncation record some earlier call.
    config.ignore(
        "*_token *_tokens *_file added_tokens_decoder clean_up_tokenization_spaces errors trim_offsets max_length "
        "stride truncation_strategy pad* model_input_names backend is_local local_files_only sp_model_kwargs use_fast"
    )
    config.finish()
    return json.dumps(described | {"padding": None, "truncation": None}), int(max_length)


def _from_its_vocabulary(tokenizers: Any, folder: Folder, family: str, config: Config) -> Any:
    files = ["vocab.txt"] if family == "bert" else ["vocab.json", "merges.txt"]
    if not all(map(folder.contents.has, files)):
        raise BadFormatError(f"it has no tokenizer.json, nor {' and '.join(files)}.")
    kind = tokenizers.BertWordPieceTokenizer if family == "bert" else tokenizers.ByteLevelBPETokenizer
    with TemporaryDirectory() as copies:  # the library parses these only from files
        for file in files:
            folder.contents.read(file).tofile(os.path.join(copies, file))
        tokenizer = kind(*(os.path.join(copies, file) for file in files))
    tokenizer.add_special_tokens([token for token in _SPECIAL[family] if tokenizer.token_to_id(token) is not None])
    if family == "roberta":
        ends = [(token, tokenizer.token_to_id(token)) for token in ("</s>", "<s>")]
        tokenizer.post_processor = tokenizers.processors.RobertaProcessing(*ends)
    added = folder.json(file) if folder.contents.has(file := "added_tokens.json") else {}
    added |= {
        entry["content"]: int(number) for number, entry in config.take("added_tokens_decoder", dict[str, Any]()).items()
    }
    tokenizer.add_tokens(
        [token for token in sorted(added, key=added.__getitem__) if tokenizer.token_to_id(token) is None]
    )
    return tokenizer
