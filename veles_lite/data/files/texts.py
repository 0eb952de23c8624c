"""From texts to tokens: in memory, from a column of a table, or a line each."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files.text_files import as_utf8
from veles_lite.data.preprocessing import TextFormat
from veles_lite.data.tables.dialect import Dialect
from veles_lite.errors import BadFormatError, VelesError, extra
from veles_lite.sequences import Sequences

Text = str | tuple[str, str]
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
    try:
        encodings = tokenizer_of(form.tokenizer, form.max_length).encode_batch(list(texts))
    except TypeError:
        raise BadFormatError("A text isn't valid Unicode: it has a lone surrogate.") from None
    if cut := sum(bool(encoding.overflowing) for encoding in encodings):
        _LOG.warning("%d of %d texts are cut to the model's %d tokens.", cut, len(encodings), form.max_length)
    for place in (place for place, encoding in enumerate(encodings) if not len(encoding)):
        raise BadFormatError(f"Text {place} is empty, and this model needs at least one token.")
    return Sequences(
        np.add(own.ids, np.multiply(own.type_ids, form.pair_offset), dtype=np.float32) for own in encodings
    )


def lines_of(path: Path, dialect: Dialect) -> tuple[list[str], Values]:
    """Those that aren't blank, and their numbers."""
    every = map(bytes.decode, as_utf8(path, dialect.encoding).splitlines())
    lines = {number: line for number, line in enumerate(every, 1) if line.strip()}
    if not lines:
        raise BadFormatError(f"{path} is empty.")
    return [*lines.values()], np.array([*lines])


def _is_a_text(item: object) -> bool:
    pair = isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(part, str) for part in item)
    return pair or isinstance(item, str)
