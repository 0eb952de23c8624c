"""The cells of a CSV or TSV file, below whatever stands above its header."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from veles_lite.errors import BadFormatError, suggest
from veles_lite.units.data.files.loaded import tidy

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
MOST_BYTES = 16 * 2**30
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
_CELLS_PER_BLOCK = 2**18


def column_key(name: str) -> str:
    """Names match whatever their case and spacing."""
    return " ".join(tidy(name).casefold().replace("_", " ").split())


class Sheet:
    """The header is the first row that has the `expected` columns. It decides the delimiter too.

    Cells of `free_text` may hold anything, so nothing is guessed from them. Their quotes must be right instead.
    """

    def __init__(self, path: Path, expected: Sequence[str], encoding: str, free_text: bool = False) -> None:
        self._free_text = free_text
        self.path, self._encoding, wanted = path, encoding, set(map(column_key, expected))
        if path.stat().st_size > MOST_BYTES:
            raise BadFormatError(f"{path} is too large. A table may have {MOST_BYTES:,} bytes.")
        rows = [
            (line, delimiter, cells)
            for delimiter in _DELIMITERS
            for line, cells in itertools.islice(self._rows(delimiter, strict=False), _HEADER_WITHIN)
        ]
        if not rows:
            raise BadFormatError(f"{path} is empty.")

        def merit(row: tuple[int, str, list[str]]) -> tuple[int, bool, int, int]:
            line, _, cells = row
            filled = sum(map(bool, cells))
            found = len(wanted & set(map(column_key, cells)))
            return found, filled > 1, -line if found else 0, filled * _HEADER_WITHIN - line

        self._header_line, self.delimiter, cells = max(rows, key=merit)
        self._header_cells = cells
        self.header, self.places = [tidy(cell) for cell in cells], dict[str, int]()
        for place, name in enumerate(self.header):
            if (
                name
                and self.places.setdefault(column_key(name), place) != place
                and wanted <= {*map(column_key, cells)}
            ):
                raise BadFormatError(f"{path}, line {self._header_line}: two columns are named {name!r}.")
        for name in expected:
            self.place(name)

    def place(self, name: str) -> int:
        if column_key(name) not in self.places:
            shown = ", ".join(repr(cell[:40]) for cell in self.header[:20] if cell)
            raise BadFormatError(
                f"{self.path} has no column {name!r}.{suggest(name, self.header)} Line {self._header_line} has {shown}."
            )
        return self.places[column_key(name)]

    def blocks(self) -> Iterator[tuple[list[int], list[Sequence[str]]]]:
        """Some rows at a time: their lines' numbers, and each column's cells."""
        named = max(self.places.values()) + 1
        rows = ((line, cells) for line, cells in self._rows(self.delimiter) if line > self._header_line)
        while block := list(itertools.islice(rows, 1 + _CELLS_PER_BLOCK // named)):
            for line, cells in block:
                if cells == self._header_cells:
                    raise BadFormatError(f"{self.path}, line {line}: the header comes again. Remove it.")
                if len(cells) < named or any(map(str.strip, cells[len(self.header) :])):
                    raise BadFormatError(
                        f"{self.path}, line {line}: it has {len(cells)} cells, but the header has {len(self.header)}. "
                        f"Remove notes, and put quotes around a value with {self.delimiter!r} in it."
                    )
            yield [line for line, _ in block], list(zip(*(cells[:named] for _, cells in block), strict=True))

    def _rows(self, delimiter: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Each row that isn't blank, with the line that it starts on."""
        line = 1
        try:
            with reading_text(self.path, self._encoding), self.path.open(encoding=self._encoding, newline="") as file:
                reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=strict and self._free_text)
                for cells in reader:
                    spans = 0 if self._free_text else reader.line_num - line
                    # A stray quote swallows whole rows, and those have as many delimiters as the others.
                    if strict and spans and "".join(cells).count(delimiter) >= max(1, spans * (len(cells) - 1)):
                        raise csv.Error(f"a quoted cell runs on to line {reader.line_num}")
                    if any(map(str.strip, cells)):
                        yield line, cells
                    line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise BadFormatError(f"{self.path}, line {line}: {error}. Is a quote left open?") from None


@contextmanager
def reading_text(path: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except (UnicodeError, LookupError):
        raise BadFormatError(
            f"{path} is not text in {encoding.removesuffix('-sig')}. Save it in UTF-8, or name its encoding with the "
            "`encoding` setting, such as cp1252 or utf-16."
        ) from None
    except OSError as error:
        raise BadFormatError(f"{path} can't be read: {error.strerror}.") from None
