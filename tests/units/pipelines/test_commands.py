"""Pipelines on the command line, in one process and among ranks."""

import json
from collections import Counter

import pytest

from tests.cli.test_commands import invoke
from tests.units.parallel.test_ranks import job
from tests.units.pipelines import shared
from tests.units.pipelines.conftest import keys_in, lines_in
from veles_lite.watch.page import render
from veles_lite.watch.runs import runs_in


def run(*arguments):
    return invoke("run", shared.__file__, *arguments, "--device", "numpy")


def among(ranks, *arguments, **environment):
    return job(ranks, "-m", "veles_lite", "run", shared.__file__, *arguments, "--device", "numpy", **environment)


def totals_in(folder):
    return sorted((line["item"], line["total"]) for line in lines_in(folder))


def test_without_a_folder_the_lines_are_printed():
    output = run("count=2", "--profile").stdout
    assert [json.loads(line)["item"] for line in output.splitlines() if line[:1] == "{"] == ["0", "1"]
    assert "2 of 2 items" in output and "firings" in output
    assert "needs a folder" in run("--resume").stderr


def test_out_resume_and_watch(tmp_path, monkeypatch):
    monkeypatch.setenv("BAD", "3")
    failed = run("--out", tmp_path)
    assert failed.exit_code == 1 and "error: 3 failed in source (Source): OSError: unreadable" in failed.stderr
    assert 'raise OSError("unreadable")' in failed.stderr
    skipped = run("skip=true", "--out", tmp_path, "--resume")
    assert skipped.exit_code == 1 and "1 of the items failed. --resume tries them again" in skipped.stderr
    monkeypatch.delenv("BAD")
    assert "--resume" in run("--out", tmp_path).stderr
    assert "stage1.gain was 1, and is now 2" in run("gain=2", "--out", tmp_path, "--resume").stderr
    done = run("count=20", "--out", tmp_path, "--resume")
    assert done.exit_code == 0 and "Earlier runs did 5" in done.stdout and len(keys_in(tmp_path)) == 20
    (watched,) = runs_in([tmp_path])
    assert watched.status.state == "finished" and {"stage1", "doubling1", "sink"} <= watched.status.times.keys()
    assert "20 of 20 items" in render([watched], None)


def test_the_graph_reads_no_item(monkeypatch):
    monkeypatch.setenv("BAD", "0")
    assert "doubling1" in invoke("graph", shared.__file__).stdout


@pytest.mark.slow
@pytest.mark.parametrize("lazy", ["false", "true"])
def test_ranks_share_the_items_whatever_their_number(tmp_path, lazy):
    assert run("count=300", "--out", tmp_path / "whole").exit_code == 0
    arguments = f"lazy={lazy}", "--out", (out := tmp_path / "shared"), "--resume"
    assert run("count=10", *arguments).exit_code == 0
    assert among(3, "count=300", *arguments, KILL_AT="150").returncode
    assert 10 < len(keys_in(out)) < 300
    failed = among(2, "count=200", "skip=true", *arguments, BAD="150 151 152 153")
    assert failed.returncode and "150 failed in source" in failed.stderr and "150" not in keys_in(out)
    assert (done := among(3, "count=300", *arguments)).returncode == 0, done.stderr
    assert totals_in(out) == totals_in(tmp_path / "whole")
    assert "300 items" in done.stdout and min(Counter(line["rank"] for line in lines_in(out)).values()) > 20


@pytest.mark.slow
def test_a_failure_on_one_rank_stops_all(tmp_path):
    failed = among(2, "count=1000000", "lazy=true", "--out", tmp_path, BAD="5")
    assert failed.returncode and "5 failed in source" in failed.stderr and len(keys_in(tmp_path)) < 400_000


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["counting", "mean", "summing"])
def test_ranks_refuse_state(tmp_path, stage):
    refused = among(2, f"stage={stage}", "--out", tmp_path)
    assert refused.returncode and "changes from item to item" in refused.stderr
    assert keys_in(tmp_path) == []
