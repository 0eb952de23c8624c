"""What a user may say about a table's file."""

from dataclasses import dataclass

from veles_lite import settings


@dataclass(frozen=True)
class Dialect:
    """How a table is written, where that can't be seen."""

    missing: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    day_first: bool | None = None

    def __post_init__(self) -> None:
        settings.choice("missing", self.missing or "error", ("error", "fill"))
        settings.choice("decimal", self.decimal or ".", (".", ","))
