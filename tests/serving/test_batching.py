"""The batcher alone."""

import numpy as np
import pytest

from veles_lite.serving import batching, limits
from veles_lite.serving.batching import Batcher, Job


def tenfold(x):
    if (x[""] < 0).any():
        raise ValueError("negative")
    return {"": 10 * x[""]}


def steps_for(*jobs):
    """The rows of each step, and its outcomes by the jobs' places."""
    batcher = Batcher()
    batcher.jobs |= {place: Job(tenfold, {"": np.array(x)}, len(x), kind, 4) for place, (x, kind) in enumerate(jobs)}
    while batcher.jobs:
        rows, outcomes = batcher.step()
        yield rows, {n: own[""].tolist() if isinstance(own, dict) else own and str(own) for n, own in outcomes}


def test_what_waits_runs_together_and_a_bad_job_spoils_no_other():
    jobs = [([1, 2], "a"), ([3], "b"), ([4, 5, 6], "a"), ([-7], "a"), ([8], None), ([9], "a"), ([10], "b"), ([0], None)]
    assert [*steps_for(*jobs)] == [
        (4, {0: [10, 20], 3: "negative", 5: [90]}),
        (2, {1: [30], 6: [100]}),
        (3, {2: [40, 50, 60]}),
        (1, {4: [80]}),
        (1, {7: [0]}),
    ]


def test_a_large_job_takes_turns_with_the_others_unless_its_rows_may_mix(monkeypatch):
    monkeypatch.setattr(batching, "_BRIEF_SECONDS", 0)
    assert [*steps_for((range(9), "a"), ([1], "a"), (range(5), None))] == [
        (4, {0: None}),
        (1, {1: [10]}),
        (5, {2: [0, 10, 20, 30, 40]}),
        (4, {0: None}),
        (1, {0: [*range(0, 90, 10)]}),
    ]


def test_brief_pieces_grow(monkeypatch):
    monkeypatch.setattr(batching, "_BRIEF_SECONDS", np.inf)
    assert [rows for rows, _ in steps_for((range(300), "a"))] == [4, 32, 256, 8]


@pytest.mark.parametrize(("x", "cause"), [(range(100), "100 values in its answer"), (range(-1, 9), "negative")])
def test_a_large_job_ends_with_its_first_bad_piece(monkeypatch, x, cause):
    monkeypatch.setattr(limits, "ANSWER_VALUES", 99)
    ((_, outcomes),) = steps_for((x, "a"))
    assert cause in outcomes[0]
