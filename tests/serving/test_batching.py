"""The batcher alone."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np

from veles_lite.serving import batching
from veles_lite.serving.batching import Batcher, Job


def test_what_gathers_runs_together_and_a_bad_job_spoils_no_other():
    batches, busy, free = [], threading.Event(), threading.Event()

    def run(x):
        busy.set()
        free.wait(30)
        if (x[""] < 0).any():
            raise ValueError("negative")
        return {"": 10 * x[""]}

    async def ask():
        batcher = Batcher(4, batches.append)
        first = batcher.submit(Job(run, {"": np.array([0])}, 1, "a"))
        await asyncio.to_thread(busy.wait, 30)
        jobs = [([1, 2], "a"), ([3], "b"), ([4, 5, 6], "a"), ([-7], "a"), ([8], None), ([9], "a"), ([10], "b")]
        rest = [batcher.submit(Job(run, {"": np.array(x)}, len(x), kind)) for x, kind in jobs]
        free.set()
        return await asyncio.gather(first, *rest, return_exceptions=True)

    answers = [answer[""].tolist() if isinstance(answer, dict) else str(answer) for answer in asyncio.run(ask())]
    assert answers == [[0], [10, 20], [30], [40, 50, 60], "negative", [80], [90], [100]]
    assert batches == [1, 4, 2, 3, 1]


def test_only_shapes_that_proved_quick_run_on_the_event_loop(monkeypatch):
    now, on_the_loop = [0.0], []
    monkeypatch.setattr(batching, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def run(x):
        now[0] += x[""].max()
        on_the_loop.append(threading.current_thread() is threading.main_thread())
        return x

    async def ask():
        batcher = Batcher(4, lambda rows: None)
        for seconds, kind in [([0], "a"), ([0], "a"), ([0, 0], "a"), ([0], "b"), ([1], "a"), ([0], "a")]:
            await batcher.submit(Job(run, {"": np.array(seconds)}, len(seconds), kind))

    asyncio.run(ask())
    assert on_the_loop == [False, True, False, False, True, False]
