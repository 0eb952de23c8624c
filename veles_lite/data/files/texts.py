"""From texts to tokens: in memory, from a column of a table, or a line each."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files.text_files import in_utf8
from veles_lite.data.preprocessing import TextFormat
from veles_lite.data.tables.dialect import Dialect
from veles_lite.errors import BadFormatError, VelesError, extra
from veles_lite.sequences import Sequences

Text = str | tuple[str, str]
MOST_CHARACTERS = 2**17
"""So many are tokenized at once. Of one text, no more are read, unless the model has a token for each 64."""
_USUAL_CHARACTERS, _MARGIN = 6, 256
"""A generous length for a token, and more than that of any word which is cut into tokens."""
_LOG = logging.getLogger("veles_lite.data")


def tokenizers_library() -> Any:
    tokenizers = extra("tokenizers", "text")
    if not tokenizers.__version__.startswith("0."):
        raise VelesError(
            f"this needs tokenizers before 1, not {tokenizers.__version__}. Install it with: pip install '.[text]', "
            "in a checkout."
        )
    return tokenizers


@functools.lru_cache(4)
def tokenizer_of(described: str, max_length: int | None = None) -> Any:
    tokenizers = tokenizers_library()
    try:
        tokenizer = tokenizers.Tokenizer.from_str(described)
    except Exception as error:  # the library raises no class of its own
        raise BadFormatError(f"The model's tokenizer is damaged: {error}") from None
    if max_length is not None:
        tokenizer.enable_truncation(max_length)
    return tokenizer


def as_texts(x: object) -> list[Text] | None:
    """If x is a text, or a list of texts or of pairs of them."""
    if isinstance(x, str):
        return [x]
    listed = x.tolist() if hasattr(x, "tolist") and getattr(x, "dtype", np.dtype(int)).kind in "OUT" else x
    if not isinstance(listed, list | tuple) or not any(map(_is_a_text, listed)):
        return None
    for place in (place for place, item in enumerate(listed) if not _is_a_text(item)):
        raise BadFormatError(f"Text {place} is {listed[place]!r:.60}, which is neither a str nor a pair of them.")
    return [item if isinstance(item, str) else (item[0], item[1]) for item in listed]


def tokenized(texts: Sequence[Text], form: TextFormat) -> Sequences:
    rows, cut = [], 0
    for place, (encoding, is_cut) in enumerate(encodings_of(texts, form)):
        if not len(encoding):
            raise BadFormatError(f"Text {place} is empty, and this model needs at least one token.")
        rows.append(np.add(encoding.ids, np.multiply(encoding.type_ids, form.pair_offset), dtype=np.float32))
        cut += is_cut
    if cut:
        _LOG.warning("%d of %d texts are cut to the model's %d tokens.", cut, len(rows), form.max_length)
    return Sequences(rows)


def encodings_of(texts: Sequence[Text], form: TextFormat, *, with_offsets: bool = False) -> Iterator[tuple[Any, bool]]:
    """The library's encoding of each, and whether it is cut.

    Encoding takes a hundred bytes for each character, so it gets a few texts at a time, and only their beginnings.
    """
    tokenizer = tokenizer_of(form.tokenizer, form.max_length)
    encode = tokenizer.encode_batch if with_offsets else tokenizer.encode_batch_fast
    waiting, are_cut, characters = list[Text](), list[bool](), 0
    try:
        for number, text in enumerate(texts, start=1):
            parts = [text] if isinstance(text, str) else [*text]
            kept = [_beginning(part, form) for part in parts]
            are_cut.append(kept != parts)
            waiting.append((form.prompt + kept[0], kept[1]) if kept[1:] else form.prompt + kept[0])
            characters += sum(map(len, kept))
            if characters >= MOST_CHARACTERS or number == len(texts):
                for encoding, is_cut in zip(encode(waiting), are_cut, strict=True):
                    yield encoding, is_cut or bool(encoding.overflowing)
                waiting, are_cut, characters = [], [], 0
    except (TypeError, UnicodeError):
        raise BadFormatError("A text isn't valid Unicode: it has a lone surrogate.") from None


def _beginning(text: str, form: TextFormat) -> str:
    """Enough of it for more than the model's tokens, with a margin in which the cut can't reach those."""
    length, most = _USUAL_CHARACTERS * form.max_length + _MARGIN, max(MOST_CHARACTERS, 64 * form.max_length)
    while 2 * length < len(text) and length < most:
        offsets = tokenizer_of(form.tokenizer).encode(text[:length], add_special_tokens=False).offsets
        if len(offsets) > form.max_length and (end := offsets[form.max_length][1] + _MARGIN) <= length:
            return text[:end]
        length *= 2
    return text[:most]


def lines_of(path: Path, dialect: Dialect) -> tuple[list[str], Values]:
    """Those that aren't blank, and their numbers."""
    every = map(bytes.decode, b"".join(in_utf8(path, dialect.encoding)).splitlines())
    lines = {number: line for number, line in enumerate(every, 1) if line.strip()}
    if not lines:
        raise BadFormatError(f"{path} is empty.")
    return [*lines.values()], np.array([*lines])


def _is_a_text(item: object) -> bool:
    pair = isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(part, str) for part in item)
    return pair or isinstance(item, str)
