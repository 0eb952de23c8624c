"""Overlap, bounded memory, endless sources, signals, and items that fail."""

import gc
import itertools
import json
import os
import signal
import threading
import time
import tracemalloc
import weakref

import numpy as np
import pytest

from tests.units.pipelines.conftest import Counting, frame, keys_in, lines_in, results
from veles_lite import BadFormatError, GraphError, OnHost, Pipeline, Sink, Source, Unit, VelesError, ops
from veles_lite.units.pipelines import jobs
from veles_lite.units.pipelines.progress import Tally


def on_numpy(*stages, **options):
    pipeline = Pipeline(*stages, **options)
    pipeline.initialize("numpy")
    return pipeline


def test_reading_computing_and_writing_overlap():
    """Item 2 is read, item 1 computed and item 0 written at one moment, or else the barrier breaks."""
    meeting = threading.Barrier(3, timeout=60)

    def meet(number, at):
        if number == at:
            meeting.wait()
        return np.array(number)

    sink = Sink(lambda number, x: meet(number, 0) and None)
    on_numpy(Source(range(3), lambda number: meet(number, 2)), OnHost(lambda x: meet(x, 1)), sink).run()
    assert not meeting.broken


def test_several_threads_read_and_write_at_once_and_the_lines_keep_their_order(tmp_path):
    readers, writers = threading.Barrier(3, timeout=60), threading.Barrier(3, timeout=60)
    source = Source(range(9), lambda number: np.array([number, readers.wait()]), threads=3)
    on_numpy(source, lambda x: x[0], Sink(lambda item, x: {"x": x, "turn": writers.wait()}, threads=3)).run(tmp_path)
    assert [line["x"] for line in lines_in(tmp_path)] == [*range(9)]


@pytest.mark.parametrize(("most_bytes", "most_held"), [(2**26, 2 * jobs.MOST_WAITING + 2), (400, 8)])
def test_a_slow_sink_holds_the_source_back(monkeypatch, tmp_path, most_bytes, most_held):
    monkeypatch.setattr(jobs, "MOST_BYTES", most_bytes)
    read, lags = [], []

    def write(number, x):
        time.sleep(0.002)
        lags.append(len(read) - number)

    on_numpy(Source(range(100), lambda number: read.append(number) or frame(0)), Counting(), Sink(write)).run(tmp_path)
    assert len(lags) == 100 and max(lags) <= most_held


def test_quick_items_go_in_groups_until_they_slow_down():
    room, now = jobs.Room(), time.monotonic()
    room.note_finished(jobs.MOST_WAITING, now)
    assert room.for_items(8, 1) == jobs.MOST_QUICK and room.for_items(jobs.MOST_BYTES // 4, 1) == 4
    room.note_finished(1, now + 1)
    assert room.for_items(8, 1) == jobs.MOST_WAITING


def test_large_items_after_small_ones_are_not_read_far_ahead(monkeypatch):
    monkeypatch.setattr(jobs, "MOST_BYTES", 2**13)
    read, lags = [], []

    def compute(x):
        if x.size > 1:
            time.sleep(0.002)
            lags.append(len(read) - x[0])
        return x

    source = Source(range(330), lambda n: read.append(n) or np.full(1 if n < 300 else 2**9, n))
    on_numpy(source, OnHost(compute), Sink(lambda item, x: None)).run()
    assert len(lags) == 30 and max(lags) <= 5


@pytest.mark.parametrize("stage", [lambda: ops.exp, Counting])
def test_finished_items_are_let_go(tmp_path, stage):
    class Item:
        def __init__(self, number):
            self.number = number
            alive.add(self)
            counts.append(len(alive))

    alive, counts = weakref.WeakSet(), []
    source = Source(map(Item, range(1000)), lambda item: frame(0), key=lambda item: item.number)
    pipeline = on_numpy(source, stage(), Sink(lambda item, x: None))
    pipeline.snapshot_seconds = 0.001
    pipeline.run(tmp_path)
    assert max(counts) < 4 * jobs.MOST_QUICK


def test_checkpoints_are_freed_at_once(tmp_path):
    class Large(Counting):
        def run(self):
            super().run()
            peaks.append(tracemalloc.get_traced_memory()[0])

    peaks, pipeline = [], on_numpy(Source(range(80), lambda n: np.ones(2**17)), Large(), Sink(lambda *_: None))
    pipeline.snapshot_seconds = 0
    gc.disable()
    tracemalloc.start()
    try:
        pipeline.run(tmp_path)
    finally:
        tracemalloc.stop()
        gc.enable()
    assert max(peaks) < 60 * 2**20


def test_a_buffer_that_the_source_fills_again_is_copied():
    def frames(buffer):
        for number in range(30):
            buffer[:] = number
            yield buffer

    got = []
    on_numpy(Source(frames(np.zeros(2))), Sink(lambda item, x: got.append(x))).run()
    assert [x[0] for x in got] == [*range(30)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("waits_in", ["iterator", "read", None])
def test_a_signal_ends_an_endless_run_with_a_line_for_all_that_was_written(tmp_path, number, waits_in):
    written, released, handled = [], threading.Event(), []

    def wait_in(where, item):
        if (where, item) == (waits_in, 5):
            released.wait(60)
        return item

    def write(item, x):
        written.append(str(item))
        if item == 4:
            os.kill(os.getpid(), number)

    items = (wait_in("iterator", item) for item in itertools.count())
    pipeline = on_numpy(Source(items, lambda item: frame(wait_in("read", item))), Counting(), Sink(write))
    earlier = signal.signal(number, lambda *_: handled.append(keys_in(tmp_path)))
    try:
        with pytest.raises(KeyboardInterrupt):
            pipeline.run(tmp_path)
    finally:
        signal.signal(number, earlier)
        released.set()
    assert handled == [written] and len(written) >= 5
    assert json.loads((tmp_path / ".status.json").read_text())["state"] == "stopped"
    with pytest.raises(GraphError, match="read ahead"):
        pipeline.run(tmp_path, resume=True)


@pytest.mark.parametrize("waits_in", ["iterator", "read"])
@pytest.mark.parametrize("stage", [lambda: ops.exp, Counting])
def test_lines_appear_while_the_source_waits(tmp_path, stage, waits_in):
    def after_its_lines(number):
        deadline = time.monotonic() + 60
        while len(keys_in(tmp_path)) < number:
            assert time.monotonic() < deadline
            time.sleep(0.005)
        return number

    source = Source(range(3), after_its_lines) if waits_in == "read" else Source(map(after_its_lines, range(3)))
    on_numpy(source, stage(), Sink()).run(tmp_path)
    assert keys_in(tmp_path) == ["0", "1", "2"]


def failing(bad, where, *stages, **options):
    def check(place, number):
        if place == where and int(number) in bad:
            raise ValueError("no good")
        return np.array(number, np.float32)

    def read(number):
        return np.ones(3) if where == "shape" and number in bad else check("source", number)

    stages = *stages, lambda x: x.reshape(()), OnHost(lambda x: check("host", x), name="host")
    return on_numpy(Source(range(8), read), *stages, Sink(lambda n, x: {"x": check("sink", n) * 0 + x}), **options)


@pytest.mark.parametrize("bad", [{0}, {3}, {0, 1, 4, 7}], ids=str)
@pytest.mark.parametrize("where", ["source", "shape", "host", "sink"])
@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_an_item_that_fails_is_named_and_tried_again(tmp_path, caplog, on_error, where, bad):
    unit = "stage1" if where == "shape" else where
    with pytest.raises(VelesError, match=f"{min(bad)} failed in {unit} ") as caught:
        failing(bad, where, on_error=on_error).run(tmp_path)
    good = [str(n) for n in range(8 if on_error == "skip" else min(bad)) if n not in bad]
    assert keys_in(tmp_path) == good
    if on_error == "skip":
        assert str(caught.value).startswith(f"{len(bad)} of the items failed") and len(caplog.records) == len(bad)
    else:
        assert isinstance(caught.value.__cause__, BadFormatError if where == "shape" else ValueError)
    assert json.loads((tmp_path / ".status.json").read_text())["state"] == "failed"
    failing(set(), where, on_error=on_error).run(tmp_path, resume=True)
    assert sorted(line["x"] for line in lines_in(tmp_path)) == [*range(8)]


def test_an_iterator_that_fails_ends_the_run_after_its_items(tmp_path):
    def items():
        yield from range(3)
        raise OSError("the camera is gone")

    with pytest.raises(OSError, match="camera"):
        on_numpy(Source(items(), frame), Sink(), on_error="skip").run(tmp_path)
    assert len(keys_in(tmp_path)) == 3


def test_a_mistake_in_the_graph_is_no_items_failure():
    class Needy(Unit):
        def __init__(self):
            super().__init__()
            self.demand("input", "gain")

    with pytest.raises(GraphError, match="needs 'gain'"):
        results([frame(0)] * 3, Needy(), on_error="skip")


def test_what_a_line_holds(tmp_path):
    returned = [
        {"mean": np.float32(0.5), "rows": np.array([[1, 2]]), "bad": [np.nan, np.array([np.inf, 1])], "at": tmp_path},
        None,
        3,
        {"item": "another"},
        {"wave": 1j},
    ]
    names = ["a\nb", "ü\udcff", "c", "d", "e"]
    sink = Sink(lambda name, x: returned[names.index(name)])
    with pytest.raises(VelesError, match=r"(?s)d failed in sink.*another name.*e failed in sink.*no complex"):
        on_numpy(Source(names, len), sink, on_error="skip").run(tmp_path)
    assert lines_in(tmp_path) == [
        {"item": "a\nb", "mean": 0.5, "rows": [[1, 2]], "bad": [None, [None, 1]], "at": str(tmp_path)},
        {"item": "ü\udcff"},
        {"item": "c", "result": 3},
    ]


def test_a_sink_can_stop_an_endless_run(tmp_path):
    pipeline = on_numpy(Source(itertools.count(), frame), Sink(lambda item, x: pipeline.stop() if item == 3 else None))
    pipeline.run(tmp_path)
    keys = keys_in(tmp_path)
    assert keys == [*map(str, range(len(keys)))] and 4 <= len(keys) <= 5 + jobs.MOST_WAITING


def test_no_items(tmp_path):
    on_numpy(Source([], frame), ops.exp, Sink()).run(tmp_path)
    assert lines_in(tmp_path) == []


def test_a_folder_is_no_list_of_items(tmp_path):
    with pytest.raises(BadFormatError, match="glob"):
        Source(str(tmp_path), frame)


def test_the_time_left_goes_by_this_runs_pace(monkeypatch):
    stream = type("Stream", (), {"journal": type("Journal", (), {"count": 100}), "failure_count": 1, "started_at": 5})
    monkeypatch.setattr(time, "monotonic", lambda: 15)
    tally = Tally(stream, remaining=262)
    stream.journal.count += 21
    assert str(tally) == "121 of 362 items, 1 failed, 2.0 a second, 0:02:00 left"
