"""What overrides the decisions of `train`."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from veles_lite.errors import BadFormatError, suggest

Job = Literal["images", "masks", "class", "number", "text"]

_OF_TABLES = "ignore categorical numeric dates texts day_first decimal encoding time group folds validation test"
_MEANINGFUL = {
    "images": "balance backbone size flip pixels",
    "masks": "balance size flip",
    "class": f"{_OF_TABLES} balance",
    "number": _OF_TABLES,
    "text": "texts ignore encoding balance backbone",
}


@dataclass(frozen=True)
class Settings:
    """Where one is None, the data decides. docs/train.md describes them."""

    job: Job | None = None
    epochs: int | None = None
    balance: bool = False
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    dates: tuple[str, ...] = ()
    texts: tuple[str, ...] = ()
    day_first: bool | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    time: str | None = None
    group: str | None = None
    folds: int | None = None
    validation: float = 0.1
    test: float = 0.1
    backbone: str = "auto"
    pixels: Literal["imagenet", "0..1", "-1..1", "0..255"] | None = None
    size: int | None = None
    flip: bool | None = None

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Settings":
        """One column may stand for a list of them."""
        defaults = {field.name: field.default for field in fields(cls)}
        for name in given.keys() - defaults.keys():
            raise BadFormatError(
                f"There is no setting {name!r}.{suggest(name, defaults)} They are: {', '.join(defaults)}."
            )
        if given.get("job") not in (None, *_MEANINGFUL):
            raise BadFormatError(f"job must be one of {', '.join(_MEANINGFUL)}, not {given['job']!r}.")
        lists = {n: (v,) if isinstance(v, str) else tuple(map(str, v)) for n, v in given.items() if defaults[n] == ()}
        return cls(**given | lists)

    def require_meaningful(self, job: Job) -> None:
        meaningful = ["job", "epochs", *_MEANINGFUL[job].split()]
        for field in fields(self):
            if getattr(self, field.name) != field.default and field.name not in meaningful:
                raise BadFormatError(f"The setting {field.name!r} has no meaning for the job {job!r}.")
