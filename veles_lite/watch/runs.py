"""Finding runs, and reading how they stand. It takes no lock, and writes nothing."""

import json
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from veles_lite.data.files.loaded import in_natural_order
from veles_lite.units.training.history import History
from veles_lite.units.training.run_folder import METRICS, STATUS, SUMMARY
from veles_lite.units.training.status import BEAT_SECONDS

MOST_RUNS = 500
_DEPTH, _MOST_FOLDERS, _MOST_BYTES = 3, 5000, 2**24
_SILENT_SECONDS = 7 * BEAT_SECONDS
_DAMAGE = (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)


@dataclass(frozen=True)
class Status:
    """`done` counts epochs or items, and `left` seconds. `times` has a firing's seconds, by unit."""

    state: str
    cause: str = ""
    silent: float = 0
    seconds: float | None = None
    done: float = 0
    epochs: int | None = None
    left: float | None = None
    device: str = ""
    settings: dict[str, str] = field(default_factory=dict)
    nodes: list[tuple[str, str]] = field(default_factory=list)
    links: list[tuple[int, int, str]] = field(default_factory=list)
    times: dict[str, float] = field(default_factory=dict)
    counts_items: bool = False


@dataclass(frozen=True)
class Run:
    name: str
    status: Status
    curves: dict[str, dict[str, list[float]]]

    def best(self, figure: str) -> float | None:
        """In validation: the least loss, or the highest accuracy."""
        values = self.curves.get(figure, {}).get("validation")
        return (min if figure == "loss" else max)(values) if values else None


def runs_in(folders: Sequence[Path]) -> list[Run]:
    """Each folder's own, and those below it, such as a search's trials."""
    found = {path.as_posix(): path for folder in folders for path in _run_folders(folder)}
    shared = len(Path(os.path.commonpath([f.absolute().parent for f in folders])).parts)
    named = {"/".join(path.absolute().parts[shared:]): path for path in found.values()}
    named = {name.encode(errors="replace").decode(): path for name, path in named.items()}  # a name needn't be text
    return [Run(name, _status(named[name]), _curves(named[name])) for name in in_natural_order(named)[:MOST_RUNS]]


def _run_folders(top: Path) -> Iterator[Path]:
    for _, (folder, inner, files) in zip(range(_MOST_FOLDERS), os.walk(top), strict=False):
        if STATUS in files or METRICS in files:
            yield Path(folder)
        deep = len(Path(folder).relative_to(top).parts) >= _DEPTH
        inner[:] = [] if deep else [name for name in inner if name[0] != "."]


def _read(path: Path) -> str:
    with path.open(encoding="utf-8") as file:
        return file.read(_MOST_BYTES)


def _status(folder: Path) -> Status:
    """A run of an earlier version has no status."""
    with suppress(*_DAMAGE):
        facts = json.loads(_read(folder / STATUS))
        silent = max(0, time.time() - facts["written"])
        return Status(
            "dead" if facts["state"] == "running" and silent > _SILENT_SECONDS else str(facts["state"]),
            str(facts["cause"]),
            silent,
            _finite(facts["seconds"]),
            _finite(facts["done"]),
            facts["epochs"] and int(facts["epochs"]),
            _finite(facts["left"]) if facts["left"] else None,
            str(facts["device"]),
            {name: str(value) for name, value in facts["settings"].items()},
            [(str(path), str(kind)) for path, kind in facts["nodes"]],
            [(int(source), int(target), str(data)) for source, target, data in facts["links"]],
            {name: _finite(seconds) for name, seconds in facts["times"].items()},
            facts.get("counts") == "items",
        )
    return Status("finished" if os.path.exists(folder / SUMMARY) else "unknown")


def _curves(folder: Path) -> dict[str, dict[str, list[float]]]:
    """The last line may be half written."""
    history = History()
    with suppress(*_DAMAGE):
        for line in _read(folder / METRICS).splitlines():
            history.append({key: value if value is None else _finite(value) for key, value in json.loads(line).items()})
    return history.curves()


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(value)
    return float(value)
