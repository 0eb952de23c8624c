"""Jobs that wait at the same time run as one batch, and a large one runs in pieces, between the others."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.models.batches import joined
from veles_lite.sequences import Sequences
from veles_lite.serving import limits
from veles_lite.serving.limits import require_at_most

Parts = dict[str, Any]
"""Arrays or `Sequences`, by name."""
Outcome = dict[str, Values] | Exception
# After a piece that took less time than this, the next is larger.
_BRIEF_SECONDS, _GROWTH = 0.005, 8


@dataclass(slots=True)
class Job:
    """Jobs of equal `kind` may share a batch. One without a kind runs alone, and whole."""

    run: Callable[[Parts], dict[str, Values]]
    inputs: Parts
    rows: int
    kind: Hashable | None
    most_rows: int
    """How many such rows run at once."""
    is_as_sent: bool = False
    """Whether any finite values in a tensor of this type and shape would be taken as they are."""
    rows_done: int = 0
    pieces: list[dict[str, Values]] = field(default_factory=list)


class Batcher:
    """It takes whatever has gathered while it was busy, so a lone job waits for nothing."""

    def __init__(self) -> None:
        self.jobs: dict[int, Job] = {}
        """By their requests' numbers, in the order of their turns."""

    def step(self) -> tuple[int, list[tuple[int, Outcome | None]]]:
        """Runs the first job, and those that fit with it. Gives the rows, and None for a job that goes on."""
        number, first = next(iter(self.jobs.items()))
        if first.kind is not None and (first.pieces or first.rows > first.most_rows):
            rows = min(first.most_rows, first.rows - first.rows_done)
            del self.jobs[number]
            if (outcome := _next_piece(first)) is None:
                self.jobs[number] = first
            return rows, [(number, outcome)]
        batch, rows = {}, 0
        for number, job in self.jobs.items():
            is_alike = job.kind is not None and job.kind == first.kind and job.run == first.run and not job.pieces
            if job is first or (is_alike and rows + job.rows <= first.most_rows):
                batch[number] = job
                rows += job.rows
        for number in batch:
            del self.jobs[number]
        return rows, [*zip(batch, _outcomes([*batch.values()]), strict=True)]


def _next_piece(job: Job) -> Outcome | None:
    rows, start = slice(job.rows_done, min(job.rows, job.rows_done + job.most_rows)), time.perf_counter()
    try:
        piece = job.run({name: part[rows] for name, part in job.inputs.items()})
        per_row = sum(values[0].size for values in piece.values())
        require_at_most(per_row * job.rows, limits.ANSWER_VALUES, "values in its answer")
    except Exception as error:
        return error
    job.pieces.append(piece)
    job.rows_done = rows.stop
    if time.perf_counter() - start < _BRIEF_SECONDS:
        job.most_rows *= _GROWTH
    if job.rows_done < job.rows:
        return None
    return {name: joined(piece[name] for piece in job.pieces) for name in piece}


def _outcomes(jobs: Sequence[Job]) -> list[Outcome]:
    """If a batch fails, each job runs alone, so that only the one at fault gets the error."""
    try:
        if len(jobs) == 1:
            return [jobs[0].run(jobs[0].inputs)]
        outputs = jobs[0].run({name: _joined([job.inputs[name] for job in jobs]) for name in jobs[0].inputs})
    except Exception as error:
        return [error] if len(jobs) == 1 else [outcome for job in jobs for outcome in _outcomes([job])]
    outcomes: list[Outcome] = []
    start = 0
    for job in jobs:
        outcomes.append({name: values[start : start + job.rows] for name, values in outputs.items()})
        start += job.rows
    return outcomes


def _joined(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], Sequences):
        return Sequences(sequence for part in parts for sequence in part)
    return np.concatenate(parts)
