"""What a checkpoint keeps of units' attributes, in a Training and in a workflow that was wired by hand."""

import enum
import io
import random
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pytest

from tests.cli.test_commands import invoke
from tests.flow.test_workers import Calls, loop
from tests.units.training.test_by_hand import PowerCut, Tripwire, cut, run
from veles_lite import Array, BadFormatError, GraphError, Repeater, Unit, jit, ops
from veles_lite import units as u
from veles_lite.snapshot import read_snapshot
from veles_lite.testing import assert_close

pytestmark = pytest.mark.usefixtures("no_reports")
X = np.random.default_rng(0).normal(size=(28, 5)).astype(np.float32)
DATA = u.Dataset((X[:21], X[:21, :2]), (X[21:], X[21:, :2]))  # an epoch is four rounds


def build(*layers, loss=None, at=0, epochs=4, **options):
    layers, loss = [u.FullyConnected(3), *layers, u.FullyConnected(2)], loss or u.MeanSquaredError()
    training = u.Training(DATA, layers, loss, u.SGD(0.1, 0.5), epochs=epochs, batch_size=7, **options)
    Tripwire(at, cut).link_from(training.loader)
    return training


def killed(training, folder):
    with pytest.raises(PowerCut):
        training.fit("numpy", out=folder, resume=True, snapshot_seconds=0)
    return training


def figures(training, name="train_loss"):
    return [epoch[name] for epoch in training.decision.history]


@dataclass
class Counts:
    total: int = 0
    log: io.StringIO = field(default_factory=io.StringIO)


@dataclass(frozen=True)
class Frozen:
    total: int = 0


class Pair(NamedTuple):
    low: int
    high: int


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


class Meter:
    def __init__(self):
        self.values, self.itself = [], self


class Keeper(Unit):
    """Changes an attribute of each kind at every firing."""

    def __init__(self):
        super().__init__()
        self.counts, self.frozen, self.pair, self.meter = Counts(), Frozen(), Pair(0, 0), Meter()
        self.phase, self.dice, self.by_parity = Phase.EARLY, random.Random(0), defaultdict(int)
        self.sums, self.made, self.least = Array(np.zeros(2)), None, np.full(2, np.inf)
        self.file, self.report, self._steps = io.StringIO(), lambda: None, 0

    def run(self):
        self._steps += 1
        self.counts.total += 1
        self.frozen, self.pair = replace(self.frozen, total=self.frozen.total + 2), Pair(self.pair.high, self._steps)
        self.meter.values.append(self.dice.random())
        self.by_parity[self._steps % 2] += 1
        self.sums.write(self.sums.read() + self._steps)
        self.least[0] = min(self.least[0], self.dice.random())
        if self._steps == 2:
            self.phase, self.made = Phase.LATE, Array(np.arange(3))

    def outcome(self):
        arrays = [values.tolist() for values in (self.sums.read(), self.made.read(), self.least)]
        return self.counts.total, self.frozen, self.pair.low, self.meter.values, self.phase, self.by_parity, arrays


@pytest.mark.parametrize("after", ["loader", "decision", "snapshotter"])
def test_a_unit_in_a_training_keeps_its_attributes(tmp_path, after):
    def make(at=0):
        Keeper().link_from((training := build(at=at))[after])
        return training

    (whole := make()).fit("numpy")
    for at in (6, 7, 12):
        killed(make(at), tmp_path)
    (resumed := make()).fit("numpy", out=tmp_path, resume=True)
    assert resumed["keeper1"].outcome() == whole["keeper1"].outcome()
    assert resumed["keeper1"].counts.total == 16


def test_a_unit_that_was_wired_by_hand_keeps_its_attributes(tmp_path):
    def make():
        return loop(12, Keeper())[0]

    whole = run(make, tmp_path / "whole", "numpy")
    with pytest.raises(PowerCut):
        run(make, tmp_path / "cut", "numpy", at=11)
    resumed = run(make, tmp_path / "cut", "numpy", resume=True)
    assert resumed["keeper1"].outcome() == whole["keeper1"].outcome()
    assert resumed["keeper1"].counts.total == 12


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_change_that_cannot_be_held_is_refused_until_it_is_declared_transient(tmp_path, by_hand):
    class Forgetful(Calls):
        TRANSIENT = ("file",)

    def go(kind, folder):
        unit = kind(lambda unit: setattr(unit, "file", io.StringIO()), threaded=False)
        if by_hand:
            run(lambda: loop(3, unit)[0], folder, "numpy")
        else:
            unit.link_from((training := build()).loader)
            training.fit("numpy", out=folder)

    with pytest.raises(GraphError, match=r"\(Calls\): its 'file' was given a new StringIO.*TRANSIENT = \(\"file\",\)"):
        go(Calls, tmp_path / "refused")
    go(Forgetful, tmp_path / "declared")
    assert (tmp_path / "declared/last.safetensors").exists()


class Scale(u.Layer):
    def __init__(self, factor=1.0):
        super().__init__()
        self.factor = factor

    def numpy_forward(self, x):
        self.x = x
        return self.factor * x

    def numpy_backward(self, dy):
        return self.factor * dy


class Block(u.Layer):
    def __init__(self):
        super().__init__()
        self.inner = u.Sequential(u.Dropout(0.1), u.Tanh())

    def forward(self, x):
        self.seen = x
        return self.inner(x)


class Weighted(u.Loss):
    def __init__(self, factor=1.0):
        super().__init__()
        self.factor = factor

    def forward(self, output, target):
        return self.factor * ops.sum((output - target) ** 2, axis=-1)


def annealed(at=0, factor=1.0, probability=0.4, loss_factor=1.0):
    def anneal(epoch):
        scale.factor *= 0.5
        dropout.probability /= 2
        block.inner[0].probability /= 2
        loss.factor *= 0.9

    scale, dropout, block, loss = Scale(factor), u.Dropout(probability), Block(), Weighted(loss_factor)
    return build(scale, dropout, block, loss=loss, at=at, callback=anneal)


def settings_of(training):
    _, scale, dropout, block, _ = training.layers
    return scale.factor, dropout.probability, block.inner[0].probability, training.loss.factor


def test_settings_that_a_callback_changed_are_restored(tmp_path):
    (whole := annealed()).fit("numpy")
    for at in (6, 7, 14):
        killed(annealed(at), tmp_path)
    for _ in ("to the end", "once it has ended"):
        (resumed := annealed()).fit("numpy", out=tmp_path, resume=True)
        assert settings_of(resumed) == settings_of(whole)
        assert figures(resumed) == figures(whole)
        assert figures(resumed, "validation_loss") == figures(whole, "validation_loss")
    assert settings_of(whole)[:3] == (1 / 16, 0.4 / 16, 0.1 / 16)


def test_a_training_whose_settings_a_callback_changed_resumes_in_the_same_process(tmp_path):
    training = killed(annealed(6), tmp_path)
    training["tripwire1"].at = 0
    training.fit("numpy", out=tmp_path, resume=True)
    (later := annealed()).fit("numpy", out=tmp_path, resume=True)
    assert settings_of(later) == settings_of(training)
    assert settings_of(later)[0] == 1 / 16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"factor": 3.0}, "its scale1 has factor=1.0, but here it is 3.0"),
        ({"probability": 0.3}, "its dropout1 has probability=0.4, but here it is 0.3"),
        ({"loss_factor": 2.0}, "its loss has factor=1.0, but here it is 2.0"),
    ],
)
def test_a_setting_that_the_program_changed_is_refused(tmp_path, change, message):
    for at in (6, 7):
        killed(annealed(at), tmp_path)
    with pytest.raises(BadFormatError, match=message):
        annealed(**change).fit("numpy", out=tmp_path, resume=True)


def test_a_trainings_snapshot_holds_no_batches(tmp_path):
    training = build(Scale(), Block())
    watched = {"batch": training.loader.output, "outputs": [layer.output for layer in training.layers]}
    Calls(lambda unit: None, threaded=False, **watched).link_from(training.loss)
    training.fit("numpy", out=tmp_path, fuse=False)
    snapshot = read_snapshot(tmp_path / "last.safetensors")
    others = snapshot.tensors.keys() - snapshot.facts["checkpoint"]["state"]
    assert others
    assert [key for key in others if "/progress/" not in key and not key.startswith("/constants/")] == []


def test_the_command_keeps_the_files_seed_unless_it_is_given_one(tmp_path):
    (file := tmp_path / "seeded.py").write_text(
        "from veles_lite import Workflow\n"
        "def workflow():\n"
        "    flow = Workflow()\n"
        "    flow.end_point.link_from(flow.start_point)\n"
        "    flow.seed = 7\n"
        "    return flow\n"
    )
    for options, seed in (([], 7), (["--seed", "0"], 0)):
        invoke("run", str(file), "--device", "numpy", "--out", str(tmp_path / str(seed)), *options)
        assert read_snapshot(tmp_path / f"{seed}/final.safetensors").facts["workflow"]["seed"] == seed


def test_a_tuning_from_the_middle_of_a_run_is_restored(tmp_path):
    def make(at=0):
        def slow_down(epoch):
            if epoch["epoch"] == 1:
                training.layers[0].tune(rate_factor=0.1, weight_decay=0.2)

        return (training := build(at=at, callback=slow_down))

    (whole := make()).fit("numpy")
    killed(make(7), tmp_path)
    (resumed := make()).fit("numpy", out=tmp_path, resume=True)
    assert figures(resumed) == figures(whole)


def test_a_forward_that_was_edited_is_refused(tmp_path):
    def make(factor, at=0):
        return build(type("Edited", (u.Layer,), {"forward": lambda self, x: x * factor})(), at=at)

    killed(make(2, at=7), tmp_path)
    with pytest.raises(BadFormatError, match=r"edited1 \(Edited\) has changed: its forward calls other operations"):
        make(3).fit("numpy", out=tmp_path, resume=True)
    assert len(make(2).fit("numpy", out=tmp_path, resume=True)) == 4


def test_a_closure_that_the_run_changed_is_restored(tmp_path, caplog):
    def make(at=0):
        factors = [1.0]
        layer = type("Annealed", (u.Layer,), {"forward": lambda self, x: x * factors[0]})()
        return build(layer, at=at, callback=lambda epoch: factors.insert(0, 0.5 ** epoch["epoch"]))

    (whole := make()).fit("numpy")
    killed(make(7), tmp_path)
    (resumed := make()).fit("numpy", out=tmp_path, resume=True)
    assert figures(resumed) == figures(whole)
    assert "isn't as it was" not in caplog.text


def test_settings_are_compared_as_their_class_keeps_them(tmp_path):
    def make(at=0):
        return build(u.Reshape((3, 1, 1)), u.Conv(2, 1), at=at)

    killed(make(7), tmp_path)
    snapshot = read_snapshot(tmp_path / "last.safetensors")
    settings = snapshot.facts["layers"][2]["settings"]
    assert settings["stride"] == [1, 1]
    settings["stride"] = 1  # as the releases stored it
    snapshot.write(tmp_path / "last.safetensors")
    assert len(make().fit("numpy", out=tmp_path, resume=True)) == 4


class Gain(u.Layer):
    def forward(self, x):
        return x * self.parameter("gains", x.shape[-1:], init=1.0)


class Learner(Unit):
    """Takes a step of its own at each firing."""

    def __init__(self):
        super().__init__()
        self.net = u.Sequential(u.FullyConnected(4), u.BatchNorm(), Gain(), u.Dropout(0.2), u.FullyConnected(2))
        self.optimizer, self.step = u.Adam(0.05), jit(self.learn, device="numpy")

    def learn(self, x):
        noisy = x + ops.normal(x.shape, std=0.1)
        return self.optimizer.minimize(ops.mean((self.net(noisy) - x[:, :2]) ** 2), self.net)

    def run(self):
        self.step(X)

    def answers(self):
        return self.net(X, "numpy", training=False).tolist()


def test_a_unit_with_a_step_of_its_own_resumes_and_gives_its_state_back(tmp_path):
    def make():
        return loop(8, Learner())[0]

    expected = run(make, tmp_path / "whole", "numpy")["learner1"].answers()
    for at in (3, 6):
        with pytest.raises(PowerCut):
            run(make, tmp_path / "cut", "numpy", at=at, resume=True)
    assert run(make, tmp_path / "cut", "numpy", resume=True)["learner1"].answers() == expected
    fresh = make()
    Tripwire(0, cut).link_from(next(unit for unit in fresh if isinstance(unit, Repeater)))
    fresh.initialize("numpy")
    u.load_state(fresh, tmp_path / "whole/final.safetensors")
    assert fresh["learner1"].answers() == expected


def test_a_net_that_a_step_of_ones_own_has_trained_saves_and_loads(tmp_path):
    learner = Learner()
    for _ in range(3):
        learner.run()
    expected = learner.answers()
    training = u.Training(DATA, learner.net, u.MeanSquaredError())
    training.initialize("numpy")
    training.save(tmp_path / "net.safetensors")
    assert_close(u.load_model(tmp_path / "net.safetensors", "numpy").predict(X), expected)
    learner.run()
    assert learner.answers() != expected
