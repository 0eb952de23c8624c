"""Text files, in the encoding that the user or a byte order mark names."""

import codecs
from pathlib import Path

from veles_lite.errors import BadFormatError

# UTF-32's mark starts like UTF-16's.
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def as_utf8(path: Path, encoding: str | None) -> bytes:
    """The file's text, without a mark."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadFormatError(f"{path} can't be read: {error.strerror}.") from None
    if encoding is None and data.isascii():
        return data
    encoding = encoding or next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        return data.decode(encoding).removeprefix("\N{BYTE ORDER MARK}").encode()
    except (UnicodeError, LookupError):
        raise BadFormatError(
            f"{path} is not text in {encoding}. Save it in UTF-8, or name its encoding with the `encoding` setting, "
            "such as cp1252."
        ) from None
