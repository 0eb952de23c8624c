"""Text files, in the encoding that the user or a byte order mark names."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from veles_lite.errors import BadFormatError

# UTF-32's mark starts like UTF-16's.
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_CHARACTERS_AT_ONCE = 2**20


def in_utf8(path: Path, encoding: str | None) -> Iterator[bytes]:
    """The file's text without a mark, piece by piece."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
        encoding = encoding or next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8")
        with path.open(encoding=encoding, newline="") as text:
            yield text.read(1).removeprefix("\N{BYTE ORDER MARK}").encode()
            while piece := text.read(_CHARACTERS_AT_ONCE):
                yield piece.encode()
    except (UnicodeError, LookupError):
        raise BadFormatError(
            f"{path} is not text in {encoding}. Save it in UTF-8, or name its encoding with the `encoding` setting, "
            "such as cp1252."
        ) from None
    except OSError as error:
        raise BadFormatError(f"{path} can't be read: {error.strerror}.") from None
