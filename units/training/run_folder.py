"""The files of a run's folder, and claiming one so that no run replaces another's results."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from veles_lite.errors import VelesError, spelt
from veles_lite.files import claimed, remove_drafts, writing_into

METRICS, SUMMARY, REPORT, EVENTS = "metrics.jsonl", "summary.json", "report.html", "tensorboard"
BEST, LAST, FINAL, STATUS = "best.safetensors", "last.safetensors", "final.safetensors", ".status.json"
LINES, MEMBERS = "results.jsonl", "members"


@dataclass(frozen=True)
class RunKind:
    resumed_from: str
    """The snapshot whose contents show that the folder's run is the same one."""
    foreign: tuple[str, ...] = ()
    """Files that only a run of another kind writes, beside names that this kind uses too."""


SINGLE = RunKind(LAST)
ENSEMBLE = RunKind(f"{MEMBERS}/{LAST}", foreign=(LAST, METRICS))
_RESULTS = (LAST, BEST, FINAL, ENSEMBLE.resumed_from, f"fold-1/{LAST}", SUMMARY, REPORT, METRICS, LINES)


@contextmanager
def claimed_for_a_run(folder: Path, resume: bool, kind: RunKind = SINGLE) -> Iterator[None]:
    """Refuses a folder that is in use, or that holds results which this run wouldn't be going on with."""
    with claimed(folder):
        with writing_into(folder):
            _require_no_other_results(folder, resume, kind)
            for name in (METRICS, LAST, BEST, FINAL, SUMMARY, REPORT, STATUS):
                remove_drafts(folder / name)
        yield


def results_in(folder: Path) -> list[str]:
    return [name for name in _RESULTS if (folder / name).exists() and (folder / name).stat().st_size]


def _require_no_other_results(folder: Path, resume: bool, kind: RunKind) -> None:
    found = results_in(folder)
    resumable = kind.resumed_from in found and not any(name in found for name in kind.foreign)
    if not found or (resume and resumable):
        return
    if resume and found == [METRICS] and METRICS not in kind.foreign:
        return  # the run was killed before its first snapshot, and starts anew
    lack = f", but no {kind.resumed_from} to resume" if resume and kind.resumed_from not in found else ""
    way_on = f", or go on with that run: {spelt('resume=True', '--resume')}" if resumable else ""
    raise VelesError(f"{folder} holds another run's {found[0]}{lack}. Choose another folder{way_on}.")
