"""Snapshots of workflows that were wired by hand."""

import collections
import json
import signal

import numpy as np
import pytest

from tests.backends import open_backend
from tests.cli.test_commands import invoke
from tests.flow.test_workers import Calls, loop
from tests.workflows.test_bundled import a_little_fashion  # noqa: F401
from veles_lite import BadFormatError, Bool, Repeater, Unit, VelesError, Workflow
from veles_lite import units as u
from veles_lite.cli.workflow_file import load_workflow
from veles_lite.snapshot import read_snapshot
from veles_lite.testing import assert_close


class PowerCut(Exception):
    pass


class Tripwire(Unit):
    def __init__(self, at, action):
        super().__init__()
        self.at, self.action, self.count = at, action, 0

    def run(self):
        self.count += 1
        if self.count == self.at:
            self.action()


def cut():
    raise PowerCut


def run(make, out, device, at=0, action=cut, seconds=0, seed=0, **options):
    flow = make()
    Tripwire(at, action).link_from(next(unit for unit in flow if isinstance(unit, Repeater)))
    flow.initialize(device, seed=seed)
    u.run_with_snapshots(flow, out, snapshot_seconds=seconds, **options)
    return flow


def final(folder):
    snapshot = read_snapshot(folder / "final.safetensors")
    return {key: snapshot.tensors[key].tobytes() for key in snapshot.facts["checkpoint"]["state"]}


def with_a_decision():
    flow, repeater, loader = Workflow(), Repeater(), u.Loader(u.load_dataset("digits"), 256)
    layers, loss, optimizer = [u.Dropout(0.1), u.FullyConnected(10)], u.SoftmaxCrossEntropy(), u.Adam(u.Cosine(0.3))
    decision, last = u.Decision(loader, loss, layers, epochs=3, metrics="f1"), loader.link_from(repeater)
    for unit in [*layers, loss]:
        last = unit.link_from(last).link_attrs(last, ("input", "output"))
    flow.end_point.link_from(decision.link_from(loss.link_attrs(loader, "target")))
    learn, evaluate = Unit().link_from(decision), Unit().link_from(decision)
    learn.gate_block, evaluate.gate_block = ~loader.training, loader.training
    optimizer.link_from(u.Backward(layers[1]).link_from(learn)).parameters = layers
    optimizer.link_attrs(loader, "steps_per_epoch").link_attrs(decision, "epochs")
    repeater.link_from(flow.start_point, optimizer, evaluate)
    repeater.gate_block, flow.end_point.gate_block = decision.complete, ~decision.complete
    return flow


@pytest.mark.parametrize(
    ("name", "settings", "cuts"),
    [
        ("fashion_gan", ["epochs=2"], [2, 4, 5]),
        ("kohonen", ["epochs=2", "side=4"], [9, 44, 47, 60]),
        ("boltzmann", ["epochs=2", "hidden=9", "steps=3"], [9, 44, 60]),
        ("heat", ["size=15"], [2, 4]),
        ("decision", [], [3, 7, 8, 17, 23]),
    ],
)
def test_a_run_that_is_cut_short_goes_on_bit_for_bit(tmp_path, monkeypatch, request, capsys, name, settings, cuts):
    monkeypatch.chdir(tmp_path)
    device = open_backend("cpu" if name in ("heat", "decision") else "numpy")
    if name == "fashion_gan":
        request.getfixturevalue("a_little_fashion")
    make = with_a_decision if name == "decision" else lambda: load_workflow(name).build(settings)
    whole, printed = run(make, tmp_path / "whole", device, seconds=300), capsys.readouterr().out
    for at in cuts:
        with pytest.raises(PowerCut):
            run(make, tmp_path / "cut", device, at, resume=True)
    resumed = run(make, tmp_path / "cut", device, resume=True)
    assert final(tmp_path / "cut") == final(tmp_path / "whole")
    assert {*capsys.readouterr().out.splitlines()} == {*printed.splitlines()}
    assert resumed["tripwire1"].count == whole["tripwire1"].count
    if name == "decision":
        ours, theirs = (flow["decision1"] for flow in (resumed, whole))
        assert [{**epoch, "train_seconds": 0} for epoch in ours.history] == [
            {**e, "train_seconds": 0} for e in theirs.history
        ]
        assert ours.test.loss == theirs.test.loss


def test_plain_attributes_are_kept_and_settings_may_change(tmp_path):
    def step(unit):
        unit._recent.append(unit.random_numbers.random())
        unit.table[len(unit.table), "x"] = {np.float32(unit.factor * sum(unit._recent))}
        unit.sums += 1

    def make(factor):
        plain = {"_recent": collections.deque(maxlen=2), "table": {}, "sums": np.zeros((2, 1))}
        return lambda: loop(5, Calls(step, factor=factor, random_numbers=np.random.default_rng(0), **plain))[0]

    whole = run(make(1), tmp_path / "whole", "numpy")["calls2"]
    with pytest.raises(PowerCut):
        run(make(1), tmp_path / "cut", "numpy", at=4)
    resumed = run(make(0), tmp_path / "cut", "numpy", resume=True)["calls2"]
    assert resumed.table == whole.table | {(3, "x"): {0}, (4, "x"): {0}}
    assert (resumed._recent, resumed.sums.tolist()) == (whole._recent, [[5], [5]])


def test_a_signal_waits_for_a_snapshot(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(with_a_decision, tmp_path, "numpy", 3, lambda: signal.raise_signal(signal.SIGINT), seconds=300)
    assert read_snapshot(tmp_path / "last.safetensors").facts["checkpoint"]["progress"]["optimizer1"]["step"] == 3
    assert json.loads((tmp_path / ".status.json").read_text())["state"] == "stopped"


def test_on_the_command_line_more_epochs_go_on_and_other_changes_are_refused(tmp_path, monkeypatch):
    def command(*more):
        return invoke("run", "boltzmann", "--out", "run", "--device", "numpy", *more)

    monkeypatch.chdir(tmp_path)
    assert "epoch 2/2" in command("epochs=2").stdout
    assert "holds another run's last.safetensors" in command("epochs=2").stderr
    assert "differs in its seed: 0, and here 1" in command("--resume", "--seed", "1").stderr
    assert "its rbm1/weights is 64×64, and this run has Array(64×4" in command("hidden=4", "--resume").stderr
    output = command("epochs=3", "--resume").stdout
    assert "epoch 3/3" in output and "epoch 1/3" not in output

    flow = load_workflow("boltzmann").build([])
    flow.initialize("numpy")
    u.load_state(flow, "run/final.safetensors")
    assert flow["rbm1"].weights.read().tobytes() == final(tmp_path / "run")["rbm1/weights"]
    x = np.ones((2, 8, 8, 1), np.float32)
    assert_close(u.load_model("run/final.safetensors", "numpy").predict(x), flow["rbm1"](x))
    (other := with_a_decision()).initialize("numpy")
    with pytest.raises(BadFormatError, match="differs in its units"):
        u.load_state(other, "run/final.safetensors")


@pytest.mark.parametrize("name", ["final.safetensors", "best.safetensors", "summary.json"])
def test_resuming_leaves_results_that_have_no_snapshot_to_go_on_from(tmp_path, name):
    (tmp_path / name).write_text("another run's")
    with pytest.raises(VelesError, match=f"another run's {name}, but no last.safetensors"):
        run(with_a_decision, tmp_path, "numpy", resume=True)
    assert (tmp_path / name).read_text() == "another run's"


def test_a_recorder_claims_its_folder_for_a_plain_run(tmp_path):
    def recorded(action=cut, at=0):
        Tripwire(at, action).link_from((flow := with_a_decision())["repeater1"])
        flow.end_point.link_from(u.Recorder(flow["decision1"], tmp_path).link_from(flow["decision1"]))
        flow.initialize("numpy")
        return flow

    def intrude():
        with pytest.raises(VelesError, match="another run is using"):
            second.run()
        refusals.append(True)

    second, refusals = recorded(), []
    recorded(intrude, at=2).run()
    with pytest.raises(VelesError, match="holds another run's"):
        second.run()
    assert refusals
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 3


class Reader(Unit):
    TRANSIENT = ("seen", "cut_at")

    def __init__(self, files, seen, cut_at):
        super().__init__()
        self.files, self.seen, self.cut_at, self.index, self.done = files, seen, cut_at, 0, Bool()

    def run(self):
        if self.index == self.cut_at:
            raise PowerCut
        self.seen.append(self.files[self.index] if isinstance(self.files, list) else next(self.files))
        self.index += 1
        self.done.set(self.seen[-1] == "z")


def read_through(files, out, cut_at=None, seconds=0):
    flow, repeater, reader = Workflow(), Repeater(), Reader(files, [], cut_at)
    repeater.link_from(flow.start_point, reader.link_from(repeater))
    flow.end_point.link_from(reader)
    repeater.gate_block, flow.end_point.gate_block = reader.done, ~reader.done
    flow.initialize("numpy")
    u.run_with_snapshots(flow, out, resume=True, snapshot_seconds=seconds)
    return reader


@pytest.mark.parametrize("seconds", [0, 300])
def test_a_run_that_has_ended_does_nothing_again(tmp_path, seconds):
    assert read_through([*"abz"], tmp_path, seconds=seconds).seen == [*"abz"]
    again = read_through([*"abz"], tmp_path, seconds=seconds)
    assert (again.seen, again.index) == ([], 3)


@pytest.mark.parametrize("kind", [list, iter])
def test_a_list_of_files_may_only_grow(tmp_path, kind):
    with pytest.raises(PowerCut):
        read_through(kind([*"abcd"]), tmp_path, cut_at=2)
    with pytest.raises(BadFormatError, match=r"reader1.files is another list now.*Pipeline"):
        read_through(kind([*"bcdz"]), tmp_path)
    assert read_through(kind([*"abcdz"]), tmp_path).seen == [*"cdz"]
