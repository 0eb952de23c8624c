"""Resuming by keys, with state, random draws and changed settings."""

import itertools
import logging
import subprocess
import sys
import time
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests import ROOT
from tests.units.pipelines.conftest import Counting, RunningMean, Summing, frame, keys_in, lines_in
from veles_lite import Array, BadFormatError, OnHost, OpsUnit, Pipeline, Sink, Source, Unit, VelesError, ops
from veles_lite.units import FullyConnected, run_with_snapshots
from veles_lite.units.pipelines import stream
from veles_lite.units.pipelines.journal import FileJournal


def total(item, x):
    return {"total": x.sum()}


def run(out, items, *stages, read=frame, write=total, device="numpy", seed=0, resume=True, **options):
    pipeline = Pipeline(Source(items, read), *stages, Sink(write), **options)
    pipeline.initialize(device, seed=seed)
    pipeline.run(out, resume=resume)
    return lines_in(out)


@pytest.mark.parametrize("kind", [list, iter])
def test_the_list_may_grow_and_shrink_and_nothing_is_done_twice(tmp_path, kind):
    read = []
    for items in [3, 1, 2], [2, 0, 3, 5], [5, 0], [5, 0]:
        run(tmp_path, kind(items), ops.exp, read=lambda n: read.append(n) or frame(n))
    assert read == [3, 1, 2, 0, 5] == [*map(int, keys_in(tmp_path))]


def test_run_with_snapshots_goes_by_keys_too(tmp_path):
    for items in [0, 1], [1, 2]:
        pipeline = Pipeline(Source(items, frame), Sink(total))
        pipeline.initialize("numpy")
        run_with_snapshots(pipeline, tmp_path, resume=True)
    assert keys_in(tmp_path) == ["0", "1", "2"]


@pytest.mark.parametrize(("tail", "again"), [(b'{"item": "2", "tot', [2]), (b'{"item": "2"}', []), (b"\0\0", [2])])
def test_a_last_line_that_was_cut_short(tmp_path, tail, again):
    run(tmp_path, [0, 1])
    with (tmp_path / "results.jsonl").open("ab") as file:
        file.write(tail)
    read = []
    run(tmp_path, range(4), read=lambda n: read.append(n) or frame(n))
    assert keys_in(tmp_path) == ["0", "1", "2", "3"] and read == [*again, 3]


def test_a_damaged_line_is_named_and_left(tmp_path):
    (tmp_path / "results.jsonl").write_text(text := '{"item": "0"}\nnonsense\n{"item": "1"')
    with pytest.raises(BadFormatError, match="Line 2 of"):
        run(tmp_path, range(3))
    assert (tmp_path / "results.jsonl").read_text() == text


def test_a_used_folder_needs_resume(tmp_path):
    lines = run(tmp_path, [0])
    with pytest.raises(VelesError, match=r"another run's results.jsonl.*resume=True"):
        run(tmp_path, [1], resume=False)
    (tmp_path / "metrics.jsonl").write_text("{}")
    with pytest.raises(VelesError, match=r"another run's metrics.jsonl. Choose another folder.$"):
        run(tmp_path, [1])
    assert lines_in(tmp_path) == lines


@pytest.mark.parametrize(("items", "message"), [([1, 2, "1"], "two items have the key '1'"), ([object()], "address")])
def test_keys_that_cannot_serve(tmp_path, items, message):
    with pytest.raises(BadFormatError, match=message + ".*key="):
        run(tmp_path / "list", items, read=id)
    assert keys_in(tmp_path / "list") == []
    for _ in range(2):
        with pytest.raises(VelesError, match=message):
            run(tmp_path / "iterator", iter(items), read=lambda item: np.ones(1))
        assert len(keys_in(tmp_path / "iterator")) == len(items) - 1
    Pipeline(Source(items, id), Sink(lambda item, x: None)).run()


def test_a_long_array_is_no_key(tmp_path):
    with pytest.raises(BadFormatError, match="array's text"):
        run(tmp_path, np.ones((1, 99, 99)), read=None)


def test_a_file_is_done_however_its_path_is_spelt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for items in [Path("a"), tmp_path / "b"], [tmp_path / "a", Path("b"), Path("other/a")]:
        run(tmp_path, items, read=lambda path: np.ones(1))
    assert keys_in(tmp_path) == ["a", str(tmp_path / "b"), str(Path("other/a"))]


def test_a_full_disk_ends_the_run_and_fails_no_item(tmp_path, monkeypatch, caplog):
    def full(journal, lines):
        raise VelesError("no space")

    monkeypatch.setattr(FileJournal, "append", full)
    with pytest.raises(VelesError, match="no space"):
        run(tmp_path, range(3), read=lambda n: time.sleep(0.05) or frame(n), on_error="skip")
    assert not caplog.records


def in_a_closure():
    mean = Array(np.float32(0))

    def less_the_mean(x):
        mean.write(0.5 * mean + 0.5 * ops.mean(x))
        return x - mean

    return less_the_mean


def on_the_host():
    recent, count, sums = deque(maxlen=2), 0, np.zeros(1)

    def smooth(x, seen):
        nonlocal count
        count += 1
        recent.append(x)
        seen.append(1)
        sums[:] += x.sum()
        return sum(recent) + count + len(seen) + sums

    return OnHost(partial(smooth, seen=[]))


class Least(OpsUnit):
    STATE = ("least",)

    def __init__(self):
        super().__init__()
        self.least = Array(np.full(5, np.inf, np.float32))

    def forward(self, x, least):
        least = ops.minimum(least, ops.where(x[0] > 0.5, x[0], np.inf))
        return {"least": least, "output": ops.minimum(least, 2)}


def in_its_class():
    class Tally(Unit):
        total = 0

        def run(self):
            Tally.total += 1
            self.output = self.input.read() + Tally.total

    return Tally()


WITH_STATE = [in_its_class, RunningMean, Counting, in_a_closure, on_the_host, Summing, Least]


@pytest.mark.parametrize("stage", WITH_STATE)
def test_state_goes_on_as_if_the_run_had_never_stopped(tmp_path, device, stage):
    expected = run(tmp_path / "whole", range(6), ops.sqrt, stage(), ops.negative, device=device)
    assert expected[3] != run(tmp_path / "alone", [3], ops.sqrt, stage(), ops.negative, device=device)[0]
    for items in [0, 1], [0, 1], [1, 2], range(6):
        lines = run(tmp_path / "pieces", items, ops.sqrt, stage(), ops.negative, device=device)
    assert lines == expected


class FailsAt(Unit):
    TRANSIENT = ("bad",)

    def run(self):
        if self.item in self.bad:
            raise ValueError("no good")


@pytest.mark.parametrize("checkpoints", ["each", "none", "in memory"])
@pytest.mark.parametrize("on_error", ["stop", "skip"])
@pytest.mark.parametrize("where", ["source", "stage", "sink"])
def test_the_state_is_that_of_the_items_with_a_line(tmp_path, monkeypatch, where, on_error, checkpoints):
    monkeypatch.setattr(stream, "_WORK_PER_CHECKPOINT", 0 if checkpoints == "each" else 10**6)
    monkeypatch.setattr(stream, "MOST_BYTES", 200 if checkpoints == "in memory" else 10**6)
    bad, written = {0, 4, 5, 8}, []

    def check(place, item):
        if place == where and item in bad:
            raise ValueError("no good")
        return item

    def write(item, x):
        written.append(str(check("sink", item)))
        return total(item, x)

    def stages():
        return RunningMean(), Summing(), on_the_host()

    def build():
        source, fails = Source(range(10), lambda item: frame(check("source", item))), FailsAt()
        fails.bad = bad if where == "stage" else ()
        pipeline = Pipeline(source, *stages(), fails.link_attrs(source, "item"), Sink(write), on_error=on_error)
        pipeline.initialize("numpy")
        return pipeline

    pipeline = build()
    for is_the_same_process in itertools.islice(itertools.cycle([True, False]), len(bad)):
        with pytest.raises(VelesError, match=f"{min(bad)} failed in"):
            pipeline.run(tmp_path, resume=True)
        bad.remove(min(bad))
        pipeline = pipeline if is_the_same_process else build()
    pipeline.run(tmp_path, resume=True)
    assert written == keys_in(tmp_path) and sorted(written) == [*"0123456789"]
    assert lines_in(tmp_path) == run(tmp_path / "whole", [*map(int, written)], *stages())


def test_lines_come_from_the_snapshot_if_a_kill_parts_the_two(tmp_path, monkeypatch):
    def killed(journal, lines):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FileJournal, "append", killed)
        run(tmp_path, [0], Counting())
    assert keys_in(tmp_path) == []
    assert run(tmp_path, [1], Counting()) == run(tmp_path / "whole", [0, 1], Counting())


def test_a_deleted_line_is_done_again_unless_the_state_has_its_item(tmp_path):
    for folder, stage in ("plain", lambda: OnHost(np.exp)), ("state", Counting):
        for count in 2, 3:
            run(tmp_path / folder, range(count), stage())
        file = tmp_path / folder / "results.jsonl"
        file.write_text("".join(file.read_text().splitlines(keepends=True)[1:]))
    assert len(run(tmp_path / "plain", range(3), OnHost(np.exp))) == 3
    with pytest.raises(BadFormatError, match=r"after 3 items, but results.jsonl has 2"):
        run(tmp_path / "state", range(3), Counting())


def test_a_finished_job_still_has_its_state(tmp_path):
    run(tmp_path, range(3), Counting(), mean := RunningMean())
    run(tmp_path, range(3), counting := Counting(), again := RunningMean())
    assert counting.count == 3 and again.mean.read() == mean.mean.read() != 0


class Noisy(OpsUnit):
    def forward(self, x):
        return x + ops.normal(x.shape)


@pytest.mark.parametrize("stage", [Noisy, lambda: lambda x: x + ops.normal(x.shape)])
def test_random_values_follow_from_the_seed_and_the_key(tmp_path, device, stage):
    def totals(name, items, **options):
        lines = run(tmp_path / name, items, stage(), read=lambda n: frame(0), device=device, **options)
        return {line["item"]: line["total"] for line in lines}

    totals("pieces", [2])
    assert totals("pieces", [1, 0]) == (whole := totals("whole", range(3))) != totals("other", range(3), seed=1)
    assert len({*whole.values()}) == 3 and not (tmp_path / "whole/last.safetensors").exists()
    got = []
    Pipeline(Source([0, 0], frame), stage(), Sink(lambda item, x: got.append(x.sum()))).run()
    assert got[0] != got[1]


def scaled(x, factor=1):
    return factor * x


def closing_over(value):
    return lambda x: x * value


def with_weights(value):
    layer = FullyConnected(2)
    layer.weights.write(np.full((5, 2), value, np.float32))
    return layer


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (lambda n: [partial(scaled, factor=n)], "scaled.factor was 1, and is now 2"),
        (lambda n: [OnHost(closing_over(n))], "stage1.value was 1"),
        (lambda n: [closing_over(np.full(5, n))], "stage1.value has changed"),
        (lambda n: [(lambda x: x + 1) if n == 1 else (lambda x: x - 1)], "code.* has changed"),
        (lambda n: [ops.exp] * n, "the list of stages was exp"),
        (lambda n: [with_weights(n)], "weights has changed"),
    ],
)
def test_changed_settings_are_refused(tmp_path, stages, message):
    run(tmp_path, [0], *stages(1))
    with pytest.raises(BadFormatError, match=message):
        run(tmp_path, [1], *stages(2))
    with pytest.raises(BadFormatError, match="the seed was 0"):
        run(tmp_path, [1], *stages(1), seed=1)
    run(tmp_path, [1], *stages(1))
    (tmp_path / "settings.json").unlink()
    assert len(run(tmp_path, [2], *stages(2))) == 3


def test_a_setting_that_is_changed_between_two_runs_of_one_pipeline(tmp_path):
    pipeline = Pipeline(Source([0], frame), unit := Counting(), Sink())
    unit.gain = 1
    for _ in range(2):
        pipeline.run(tmp_path, resume=True)
    unit.gain = 2
    with pytest.raises(BadFormatError, match="gain was 1"):
        pipeline.run(tmp_path, resume=True)
    unit.gain = 1
    pipeline.run(tmp_path, resume=True)


def test_a_sinks_closure_may_change_unless_a_setting_has(tmp_path, caplog):
    def attempt(start, least, count):
        frames = np.ones((count, 2))
        pipeline = Pipeline(Source(range(count), lambda n: frames[n]), Sink(lambda item, x: {"x": start + least}))
        pipeline.settings = {"least": least, "count": count}
        pipeline.run(tmp_path, resume=True)

    attempt(0, 0, 1)
    attempt(0, 0, 2)
    with caplog.at_level(logging.WARNING):
        attempt(1, 0, 1)
    assert "write.start was 0, and is now 1" in caplog.text
    with pytest.raises(BadFormatError, match=r"write.least was 0"):
        attempt(0, 1, 1)


@pytest.mark.slow
def test_a_few_kills():
    done = subprocess.run(
        [sys.executable, "-m", "tests.kill_pipelines", "30"], capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr
    assert "each item had one line" in done.stdout


def sums_by_size():
    sums = {size: Array.zeros([]) for size in (2, 3)}

    def add(x):
        sums[x.size].write(sums[x.size] + ops.sum(x))
        return 1 * sums[x.size]

    return add


def last_dark():
    dark = Array.zeros([])

    def subtract(x):
        if x.size == 2:
            dark.write(ops.mean(x))
            return x
        return x - dark

    return subtract


class Smoother:
    def __init__(self):
        self.last = deque(maxlen=3)

    def step(self, x):
        self.last.append(x.sum())
        return x + sum(self.last)


def of_two_sizes(number):
    return frame(number, [2 + number % 2])


@pytest.mark.parametrize("stage", [sums_by_size, last_dark, lambda: OnHost(Smoother().step)])
def test_state_comes_back_whichever_item_is_next(tmp_path, stage, device):
    whole = run(tmp_path / "whole", range(7), stage(), read=of_two_sizes, device=device)
    for count in 3, 4, 7:
        parts = run(tmp_path / "parts", range(count), stage(), read=of_two_sizes, device=device)
    assert parts == whole


@pytest.mark.parametrize("count", [1, 2])
def test_arrays_that_earlier_items_made_are_not_lost_in_silence(tmp_path, count):
    def stage():
        sums = {}

        def add(x):
            total = sums.setdefault(x.size, Array.zeros([]))
            total.write(total + ops.sum(x))
            return 1 * total

        return add

    run(tmp_path, range(count), stage(), read=of_two_sizes)
    for _ in range(2):
        with pytest.raises(VelesError, match=r"made the Array sums\[.\] for an earlier item"):
            run(tmp_path, range(5), stage(), read=of_two_sizes, on_error="skip")
    assert len(lines_in(tmp_path)) == count


def test_a_traced_stage_that_counts_in_python_is_refused(tmp_path):
    count = 0

    def share(x):
        nonlocal count
        count += 1
        return x / count

    with pytest.raises(VelesError, match=r"Python number count.*OnHost"):
        run(tmp_path / "traced", range(3), share, on_error="skip")
    totals = [line["total"] for line in run(tmp_path / "host", range(3), OnHost(share))]
    assert totals == pytest.approx([frame(n).sum() / (n + 1) for n in range(3)])


def with_a_late_count():
    count = 0

    def write(item, x):
        nonlocal count
        count += item >= 20
        return {"so far": count}

    return write


def with_containers():
    seen, counts, sums, random = [], {"all": 0}, np.zeros(1), np.random.default_rng(0)

    def write(item, x):
        seen.append(item)
        counts["all"] += 1
        sums[0] += x.sum()
        return {"so far": [len(seen), counts["all"], sums[0], random.random()]}

    return write


def with_the_last_frame():
    last = np.zeros((6, 5))

    def write(item, x):
        nonlocal last
        change, last = (x - last).sum(), x
        return {"change": change}

    return write


class Numbering:
    def __init__(self):
        self.numbers = itertools.count()

    def __call__(self, item, x):
        return {"number": next(self.numbers)}


WRITES = [with_a_late_count, with_containers, with_the_last_frame, Numbering]


@pytest.mark.parametrize("write", WRITES)
def test_the_variables_of_write_are_kept(tmp_path, write):
    for count in 2, 2, 25, 30:
        lines = run(tmp_path / "parts", range(count), ops.exp, write=write())
    assert lines == run(tmp_path / "whole", range(30), ops.exp, write=write())


@pytest.mark.parametrize("checkpoints", [0, 10**6])
@pytest.mark.parametrize("on_error", ["stop", "skip"])
@pytest.mark.parametrize("where", ["read", "stage", "write"])
def test_those_are_as_after_the_items_with_a_line(tmp_path, monkeypatch, where, on_error, checkpoints):
    monkeypatch.setattr(stream, "_WORK_PER_CHECKPOINT", checkpoints)

    def attempt(out, items, bad=()):
        def read(item):
            if item in bad and where == "read":
                raise OSError
            return np.ones(1) if item in bad and where == "stage" else frame(item)

        def write(item, x):
            return inner(item, x) | {"fine": 1 / (item not in bad or where != "write")}

        inner = with_containers()
        return run(out, items, lambda x: x.reshape(30), read=read, write=write, on_error=on_error)

    with pytest.raises(VelesError, match="4 failed"):
        attempt(tmp_path, range(9), bad=(4, 7))
    lines = attempt(tmp_path, range(9))
    assert len(lines) == 9 and lines == attempt(tmp_path / "whole", [*map(int, keys_in(tmp_path))])


def test_data_and_collected_results_are_no_state(tmp_path, caplog):
    frames, log, stack = np.ones((4, 2)), [], np.zeros((4, 2))

    def write(item, x):
        stack[item] = x
        log.append(item)

    for count in 2, 4:
        log.clear()
        run(tmp_path, range(count), read=lambda item: frames[item], write=write)
    assert "only the remaining items to log" in caplog.text
    assert log == [2, 3] and stack.all() and not (tmp_path / "last.safetensors").exists()


@pytest.mark.parametrize("kept", ["random", "frames", "last", "cache"])
def test_state_in_read_refuses_the_resume_at_its_start(tmp_path, caplog, kept):
    def attempt(count, transient=()):
        random, frames, last, cache = np.random.default_rng(0), iter(range(99)), np.zeros(1), {}

        def read(item):
            if item >= 20 and kept == "last":
                last[:] = item
            elif item >= 20:
                {"random": random.random, "frames": lambda: next(frames), "cache": lambda: cache.setdefault(1)}[kept]()
            return frame(item)

        pipeline = Pipeline(Source(range(count), read), Sink(total))
        pipeline.source.TRANSIENT = transient
        pipeline.run(tmp_path, resume=True)

    attempt(5)
    attempt(30)
    assert [kept in record.message for record in caplog.records] == [True]
    with pytest.raises(BadFormatError, match=rf"read changes {kept}.*OnHost.*TRANSIENT"):
        attempt(40)
    assert len(keys_in(tmp_path)) == 30
    attempt(40, (kept,))
    assert len(keys_in(tmp_path)) == 40
