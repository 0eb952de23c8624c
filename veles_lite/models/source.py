"""What `load_model` was asked for."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from veles_lite import settings
from veles_lite.compiler.precision import Precision
from veles_lite.errors import BadFormatError, blame
from veles_lite.models import hub

CONFIG = "config.json"


class Source(NamedTuple):
    kind: Literal["onnx", "hub", "folder", "safetensors"]
    given: str
    """As the user wrote it."""
    path: Path
    shape: Sequence[int] | None
    input_range: Sequence[float] | None
    batch_size: int | None
    precision: Precision | None
    ends: tuple[str | None, str | None] = None, None
    """The names of a model's input and output, in a workflow that was wired by hand."""

    @property
    def folder(self) -> Path:
        """Where its files are, unless they are on the Hub."""
        return self.path if self.kind == "folder" else self.path.parent


def checked_source(
    given: object,
    shape: Sequence[int] | None,
    input_range: Sequence[float] | None,
    batch_size: int | None,
    precision: Precision | None,
    ends: tuple[str | None, str | None] = (None, None),
) -> Source:
    if not isinstance(given, str | os.PathLike):
        raise BadFormatError(f"load_model takes a path or a name, not {given!r}.")
    if not all(isinstance(name, str | None) for name in ends):
        raise BadFormatError(f"input and output are the names of units, not {ends[0]!r} and {ends[1]!r}.")
    path, size = Path(given).expanduser(), None if batch_size is None else settings.integer("batch_size", batch_size)
    with blame(path):
        sample = None if shape is None else [settings.integer("each size of shape", side) for side in shape]
    source = Source("safetensors", str(given), path, sample, input_range, size, precision, ends)
    if is_onnx(path):
        return source._replace(kind="onnx")
    if hub.is_a_name(given):
        return source._replace(kind="hub")
    return source._replace(kind="folder") if os.path.isfile(path / CONFIG) else source


def is_onnx(given: object) -> bool:
    return str(given).lower().endswith(".onnx")
