"""A pretrained model's tokenizer, as one piece of data that does what transformers makes of its files."""

from __future__ import annotations

import json
import os
import re
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from veles_lite.data.files.texts import tokenizers_library
from veles_lite.errors import BadFormatError
from veles_lite.models.pretrained.config import Config
from veles_lite.models.pretrained.folder import Folder
from veles_lite.models.pretrained.special_tokens import add_tokens, special_tokens

_FILE = "tokenizer.json"
_AS_IT_IS = "PreTrained"
"""The kind of tokenizer whose own file says all."""
_USUAL_KINDS = {"bert": "Bert", "distilbert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta", "gpt2": "GPT2"}
# They record some earlier call, or are for chats, for batches of padded texts, or for transformers' former tokenizers.
_WITHOUT_EFFECT = (
    "*_file max_length stride truncation_strategy padding_side pad_to_multiple_of pad_token_type_id backend is_local "
    "local_files_only files_loaded use_fast from_slow chat_template processor_class errors sp_model_kwargs"
)


class Tokenizing(NamedTuple):
    described: str
    """As the tokenizers library stores one."""
    max_length: int
    gives_types: bool
    """Whether the model learns which text of a pair each token is from."""


def read_tokenizer(folder: Folder, positions: int, *, lowers: bool = False) -> Tokenizing:
    """If it `lowers`, all text is put in lower case first."""
    config, library = folder.settings("tokenizer_config.json"), tokenizers_library()
    kind = _kind(folder, config)
    config.require(truncation_side="right", do_basic_tokenize=True, never_split=[], split_special_tokens=False)
    config.require(init_inputs=[])
    try:
        tokenizer = _read(library, folder, kind)
        if (tokenizer.truncation or {}).get("direction") == "left" and not config.optional("truncation_side"):
            raise BadFormatError(f"its {_FILE} cuts long texts on the left, which isn't supported.")
        tokenizer.no_truncation()
        tokenizer.no_padding()
        special = special_tokens(folder, config, kind)
        add_tokens(library, tokenizer, folder, config, special)
        _configure(library, tokenizer, config, kind, special)
        _frame(library, tokenizer, folder, config, kind, special)
    except BadFormatError:
        raise
    except Exception as error:  # the library raises no class of its own
        raise BadFormatError(f"its tokenizer is damaged: {error}") from None
    if lowers:
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = library.normalizers.Sequence([library.normalizers.Lowercase(), *own])
    # Only a model that writes decodes, and transformers cleans up after no BPE.
    if folder.kind == "gpt2" and not isinstance(tokenizer.model, library.models.BPE):
        config.require(clean_up_tokenization_spaces=False)
    max_length = min(positions, config.take("model_max_length", config.take("max_len", float(positions))))
    gives_types = "token_type_ids" in config.take("model_input_names", ["token_type_ids"] if kind == "Bert" else [])
    config.ignore(f"{_WITHOUT_EFFECT} clean_up_tokenization_spaces")
    config.finish()
    return Tokenizing(json.dumps(json.loads(tokenizer.to_str())), int(max_length), gives_types)


def _kind(folder: Folder, config: Config) -> str:
    """How the name of transformers' class begins."""
    source = config if config.optional("tokenizer_class") else folder.config
    name = source.take("tokenizer_class", f"{_USUAL_KINDS[folder.kind]}Tokenizer")
    if name == "TokenizersBackend":
        return _AS_IT_IS
    if not (found := re.fullmatch(f"(Bert|DistilBert|Roberta|XLMRoberta|GPT2|{_AS_IT_IS})Tokenizer(Fast)?", name)):
        source.refuse("tokenizer_class", "Its tokenizer must be one of the tokenizers library.")
    return found[1]


def _read(library: Any, folder: Folder, kind: str) -> Any:
    if folder.contents.has(_FILE):
        return library.Tokenizer.from_buffer(folder.contents.read(_FILE).tobytes())
    if kind in (_AS_IT_IS, "XLMRoberta"):
        raise BadFormatError(f"it has no {_FILE}. Save its tokenizer anew with save_pretrained.")
    files = ["vocab.txt"] if kind.endswith("Bert") else ["vocab.json", "merges.txt"]
    if not all(map(folder.contents.has, files)):
        raise BadFormatError(f"it has no {_FILE}, nor {' and '.join(files)}.")
    with TemporaryDirectory() as copies:  # the library parses these only from files
        for file in files:
            folder.contents.read(file).tofile(os.path.join(copies, file))
        model = library.models.WordPiece if kind.endswith("Bert") else library.models.BPE
        tokenizer = library.Tokenizer(model.from_file(*(os.path.join(copies, file) for file in files)))
    if kind.endswith("Bert"):
        tokenizer.normalizer = library.normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = library.decoders.WordPiece()
    else:
        tokenizer.pre_tokenizer, tokenizer.decoder = library.pre_tokenizers.ByteLevel(), library.decoders.ByteLevel()
    return tokenizer


def _configure(library: Any, tokenizer: Any, config: Config, kind: str, special: dict[str, Any]) -> None:
    """The config and the defaults of its class win over the tokenizer's own file, unless that is taken as it is."""
    lowercase, chinese = config.take("do_lower_case", True), config.take("tokenize_chinese_chars", True)
    accents, prefix_space = config.optional("strip_accents"), config.take("add_prefix_space", kind == "XLMRoberta")
    if kind == _AS_IT_IS:
        return
    if kind.endswith("Bert") and isinstance(tokenizer.normalizer, library.normalizers.BertNormalizer):
        tokenizer.normalizer = library.normalizers.BertNormalizer(True, chinese, accents, lowercase)
    if isinstance(tokenizer.model, library.models.WordPiece) and "unk_token" in special:
        tokenizer.model.unk_token = special["unk_token"]["content"]
    splitters = library.pre_tokenizers
    if isinstance(tokenizer.pre_tokenizer, splitters.ByteLevel):
        tokenizer.pre_tokenizer = splitters.ByteLevel(add_prefix_space=prefix_space)
    elif kind == "XLMRoberta":
        marks = splitters.Metaspace(prepend_scheme="always" if prefix_space else "never")
        tokenizer.pre_tokenizer = splitters.Sequence([splitters.WhitespaceSplit(), marks])


def _frame(library: Any, tokenizer: Any, folder: Folder, config: Config, kind: str, special: dict[str, Any]) -> None:
    """Sets the tokens that go around a text, and around a pair."""

    def numbered(role: str) -> tuple[str, int]:
        if (number := tokenizer.token_to_id(content := special[role]["content"])) is None:
            raise BadFormatError(f"its vocabulary lacks its {role}, {content!r}.")
        return content, number

    def template(single: str, pair: str, *roles: str) -> Any:
        tokens = [{"id": role, "ids": [numbered(role)[1]], "tokens": [numbered(role)[0]]} for role in roles]
        return library.processors.TemplateProcessing(single, pair, tokens)

    trims, prefix_space = config.take("trim_offsets", True), config.take("add_prefix_space", False)
    ends = [role for role in ("bos_token", "eos_token") if config.take(f"add_{role}", False)]
    if kind.endswith("Bert"):
        single = "cls_token $A sep_token"
        tokenizer.post_processor = template(single, f"{single} $B:1 sep_token:1", "cls_token", "sep_token")
    elif kind == "Roberta":
        tokens = numbered("sep_token"), numbered("cls_token")
        tokenizer.post_processor = library.processors.RobertaProcessing(*tokens, trims, prefix_space)
    elif kind == "XLMRoberta":
        single = "bos_token $A eos_token"
        tokenizer.post_processor = template(single, f"{single} eos_token $B eos_token", "bos_token", "eos_token")
    elif ends and not folder.contents.has(_FILE):  # that file has them in its own template
        single = " ".join(part for part in ("bos_token", "$A", "eos_token") if part in ("$A", *ends))
        tokenizer.post_processor = template(single, f"{single} {single.replace('$A', '$B')}", *ends)
