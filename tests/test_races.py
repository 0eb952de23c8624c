"""The harness in benchmarks/races. Its contenders here claim their times, so nothing is timed."""

import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks.races import race as entries
from benchmarks.races.__main__ import chosen
from benchmarks.races.isolation import all_races, run_each
from benchmarks.races.page import write_page
from benchmarks.races.race import Lineup, Options, Peer, Race, Target, Timed, Way, require
from benchmarks.races.report import report
from benchmarks.races.timing import DisagreementError, run
from tests import ROOT
from tests.releases.released import blocks

OPTIONS, PAGE = Options(seed=1, turns=1), ROOT / "docs/performance.md"


def claiming(seconds, answer=1.0, mode="", fault=""):
    return Way(partial(Timed, answer, seconds, fault), mode)


def rival(name, *ways, modules=""):
    return Peer(name, modules, lambda: ways)


def result_of(name, ours, *peers, target=None, **settings):
    return run(Race(name, lambda draw: Lineup("A job", ours, peers, **settings), target or Target()), OPTIONS)


def first_column(text):
    return [line.split(" | ")[0].strip("| `") for line in text.splitlines() if line.startswith("| ")]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([1.0, 2.0], [1.0, 2.001]),
        ([1.0, np.nan], [1.0, 2.0]),
        ([1.0, 2.0], [1.0, np.inf]),
        ([1.0, 1.0], [1.0]),
        ([100_000], [100_001]),
        ("a text", "another"),
    ],
)
def test_answers_that_disagree_fail_the_race(ours, theirs):
    with pytest.raises(DisagreementError, match="a peer"):
        result_of("kind/job", claiming(1, ours), rival("a peer", claiming(1, theirs)))


def test_slow_modes_and_our_other_ways_must_agree_too():
    with pytest.raises(DisagreementError, match="slow"):
        result_of("kind/job", claiming(1), rival("a peer", claiming(1), claiming(9, 2.0, "slow")))
    with pytest.raises(DisagreementError, match="float32"):
        result_of("kind/job", claiming(1), beside=[claiming(1, 2.0, "float32")])


def test_the_ratio_is_to_the_fastest_mode_and_the_gap_to_the_targets_peer():
    peers = rival("first", claiming(8, 1.00001), claiming(1, mode="best")), rival("second", claiming(6))
    result = result_of("kind/job", claiming(4), *peers, target=Target(3, "second"))
    assert (str(result.peers[0]), result.ratio, result.gap) == ("first (best)", 0.25, 2)


def test_the_worst_gap_comes_first_and_kinds_get_geometric_means():
    peer = rival("a peer", claiming(1))
    results = [
        result_of("a/won", claiming(0.5), peer),
        result_of("a/lost", claiming(8), peer),
        result_of("b/faulty", claiming(0.25, fault="a compiler ran"), peer),
        result_of("b/too-slow", claiming(1), peer, target=Target(seconds=0.1)),
    ]
    text = report(results)
    assert first_column(text) == ["Race", "b/too-slow", "a/lost", "b/faulty", "a/won", "Kind", "a", "b"]
    assert "| a | 2 | 1 | 0.50× |" in text and "| b | 2 | 0 | 2.00× |" in text


def test_a_missing_peer_is_named_and_meets_no_target():
    text = report([result_of("kind/job", claiming(1), rival("Nothing", claiming(9), modules="no_such_module"))])
    assert "Not installed, and so not raced: Nothing." in text and "| no peer |" in text


def troubled_races(options):
    line_ups = {
        "crashes": lambda draw: os._exit(7),
        "disagrees": lambda draw: Lineup("", claiming(1), [rival("a peer", claiming(1, 2.0))]),
        "unavailable": lambda draw: require("no_such_module"),
        "works": lambda draw: Lineup("", claiming(1), [rival("a peer", claiming(2))]),
    }
    return {name: Race(name, line_up) for name, line_up in line_ups.items()}


def test_one_races_trouble_is_reported_and_ends_no_other():
    text = report([*run_each(troubled_races(OPTIONS), OPTIONS, troubled_races)])
    assert "**FAILED** `crashes`: Its process ended with the status 7." in text
    assert "**FAILED** `disagrees`: DisagreementError" in text
    assert "Left out `unavailable`: It needs no_such_module." in text
    assert first_column(text) == ["Race", "works", "Kind", "works"]


def test_a_seed_draws_the_sizes(cpu):
    race = all_races(OPTIONS)["kernels/transpose/small"]
    first, again, other = (race.line_up(race.draw(Options(seed))).job for seed in (1, 1, 2))
    assert first == again != other


def test_races_are_picked_by_kind_or_name_and_long_ones_only_on_request():
    races = all_races(OPTIONS)
    assert {name.partition("/")[0] for name in chosen(races, ["training"])} == {"training"}
    assert chosen(races, ["starts/minilm/*old"]) == ["starts/minilm/cold"]
    assert chosen(races, ["commands/train"]) == ["commands/train/narrow"]
    assert chosen(races, ["commands/train/wide"]) == chosen(races, ["train/w"], long=True) == ["commands/train/wide"]


def test_the_manuals_race_runs(cpu, monkeypatch):
    monkeypatch.setattr(entries, "RACES", {})
    exec(*blocks(PAGE, "py"), {"__name__": "benchmarks.races.kinds.kernels"})
    result = run(entries.RACES["kernels/norms/small"], replace(OPTIONS, peers=["numpy"]))
    assert [peer.name for peer in result.peers] == ["numpy"]


def test_the_manuals_page_takes_new_results_in_place_of_its_own(tmp_path):
    (page := tmp_path / "performance.md").write_bytes(PAGE.read_bytes())
    for name in "older/job", "newer/job":
        write_page(page, "A run.", [result_of(name, claiming(1), rival("a peer", claiming(2)))])
    text = page.read_text(encoding="utf-8")
    assert "`newer/job`" in text and "`older/job`" not in text and "## The nets" in text
    assert ">newer<" in (tmp_path / "speed.svg").read_text(encoding="utf-8")
