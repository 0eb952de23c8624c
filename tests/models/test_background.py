import threading
from functools import partial

import pytest

from veles_lite.models.background import in_parallel, meanwhile

SQUARES = [partial(pow, number, 2) for number in range(50)]


def test_jobs_run_during_the_block_and_no_thread_outlives_it():
    before, started = threading.enumerate(), threading.Event()
    with meanwhile([started.set, *SQUARES]) as results:
        assert started.wait(60)
    assert (results, threading.enumerate()) == ([None, *(number**2 for number in range(50))], before)


def test_a_failure_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        in_parallel([*SQUARES, lambda: 1 / 0])


def test_the_caller_does_all_if_no_thread_starts(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert in_parallel(SQUARES) == [number**2 for number in range(50)]
