"""Rounds that need no host code go to the device together, and nothing shows it but the time."""

import itertools
import os
import random
import signal

import numpy as np
import pytest

from tests.backends import KERNEL_BACKENDS, open_backend
from tests.units.training.runs import results
from veles_lite import Array, Bool, OpsUnit, Repeater, Unit, Workflow
from veles_lite import units as u
from veles_lite.flow import stretches
from veles_lite.flow.checkpoint import state_of
from veles_lite.kernels.program import Program
from veles_lite.snapshot import read_snapshot
from veles_lite.units.loading import streaming
from veles_lite.units.training.short_epochs import ShortEpochs

pytestmark = pytest.mark.usefixtures("no_reports")
X = np.random.default_rng(0).normal(size=(131, 6)).astype(np.float32)
Y = X[:, :3].argmax(axis=1)
DATA = u.Dataset((X[:83], Y[:83]), (X[83:113], Y[83:113]), (X[113:], Y[113:]))
STEPS, ROUNDS = 21, 29  # of an epoch, in batches of 4


@pytest.fixture
def counts(monkeypatch):
    """The length of each stretch. Time sets them no limit, however slow the machine."""
    found, real = [], Program.run_repeatedly
    monkeypatch.setattr(stretches, "SECONDS", 1e6)
    monkeypatch.setattr(ShortEpochs, "in_place_of", lambda self, usual: usual)
    monkeypatch.setattr(Program, "run_repeatedly", lambda programs, times: found.append(times) or real(programs, times))
    return found


def training(*middle, optimizer=None, data=DATA, epochs=3, **options):
    layers = [u.FullyConnected(8), u.Tanh(), *middle, u.FullyConnected(3)]
    optimizer = optimizer or u.Adam(u.Warmup(u.Cosine(0.05)))
    return u.Training(data, layers, u.SoftmaxCrossEntropy(), optimizer, epochs=epochs, batch_size=4, **options)


def outcome(flow, device):
    flow.initialize(device)
    flow.run()
    units = [*flow.walk()]
    histories = [
        [epoch | {"train_seconds": 0} for epoch in unit.history] for unit in units if isinstance(unit, u.Decision)
    ]
    steps = [unit.step for unit in units if isinstance(unit, u.Optimizer)]
    return histories, steps, [array.read().tobytes() for unit in units for array in state_of(unit).values()]


def one_by_one(make, device, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stretches, "SECONDS", 0)
        return outcome(make(), device)


def cut_at_random(monkeypatch):
    real, draw = stretches.Stretches.follow, random.Random(0)
    monkeypatch.setattr(
        stretches.Stretches, "follow", lambda self, ended, most: real(self, ended, min(most, draw.randrange(6)))
    )


def with_noise_and_branches(**options):
    return training(u.BatchNorm(), u.Dropout(0.2), u.Residual(u.FullyConnected(8)), ema=0.9, **options)


@pytest.mark.parametrize("label", KERNEL_BACKENDS)
def test_the_bits_are_the_same_however_the_steps_are_grouped(label, counts, monkeypatch):
    device = open_backend(label)
    expected = one_by_one(with_noise_and_branches, device, monkeypatch)
    assert not counts
    assert outcome(with_noise_and_branches(), device) == expected
    assert max(counts) >= STEPS - 3
    counts.clear()
    cut_at_random(monkeypatch)
    assert outcome(with_noise_and_branches(), device) == expected
    assert len({*counts}) >= 4


def test_a_pass_may_be_longer_than_the_table_of_rates(cpu, counts, monkeypatch):
    def make():
        return training(data=u.Dataset((np.tile(X, (80, 1)), np.tile(Y, 80)), (X, Y)), epochs=2)

    assert outcome(make(), cpu) == one_by_one(make, cpu, monkeypatch)
    assert max(counts) > 500


def test_streamed_data_stops_a_stretch_at_each_window(cpu, counts, monkeypatch):
    monkeypatch.setattr(u.Loader, "_fits", lambda self: False)
    monkeypatch.setattr(streaming, "_WINDOW_BYTES", 4 * 7 * 4 * 6)
    assert outcome(training(), cpu) == one_by_one(training, cpu, monkeypatch)
    assert max(counts) == 5


def by_hand():
    flow, repeater, loader = Workflow(), Repeater(), u.Loader(DATA, batch_size=4)
    net, loss, optimizer = (
        u.Sequential(u.FullyConnected(8), u.Tanh(), u.FullyConnected(3)),
        u.SoftmaxCrossEntropy(),
        u.SGD(0.1),
    )
    decision = u.Decision(loader, loss, epochs=3)
    net.link_from(loader.link_from(repeater)).link_attrs(loader, ("input", "output"))
    loss.link_from(net).link_attrs(net, ("input", "output")).link_attrs(loader, "target")
    flow.end_point.link_from(decision.link_from(loss))
    learn, evaluate = Unit().link_from(decision), Unit().link_from(decision)
    learn.gate_block, evaluate.gate_block = ~loader.training, loader.training
    optimizer.link_from(u.Backward(net).link_from(learn)).parameters = [net]
    repeater.link_from(flow.start_point, optimizer, evaluate)
    repeater.gate_block, flow.end_point.gate_block = decision.complete, ~decision.complete
    return flow


def test_a_workflow_wired_by_hand_has_stretches_with_its_nested_ones(cpu, counts, monkeypatch):
    assert outcome(by_hand(), cpu) == one_by_one(by_hand, cpu, monkeypatch)
    assert max(counts) >= STEPS - 3


class Counter(Unit):
    firings = 0

    def run(self):
        self.firings += 1


def test_a_users_unit_fires_in_every_round_that_its_gate_allows(cpu, counts):
    flow = training()
    in_training = Counter().link_from(flow.optimizer)
    at_the_end = Counter().link_from(flow.decision)
    at_the_end.gate_block = ~flow.decision.epoch_ended
    flow.fit(cpu)
    assert (in_training.firings, at_the_end.firings) == (3 * STEPS, 3)
    assert 0 < max(counts) < ROUNDS - STEPS


def test_a_gate_that_changes_later_in_the_round_is_heeded(cpu, counts):
    flow = training()
    counter = Counter().link_from(flow.repeater)
    flow.loader.unlink_from(flow.repeater).link_from(counter)
    counter.gate_skip = ~flow.loader.training
    flow.fit(cpu)
    assert counts
    assert counter.firings == 3 * STEPS


def test_a_users_gate_is_asked_in_every_round(cpu, counts):
    class AtPosition(Bool):
        def __bool__(self):
            return flow.loader.position == 60

    flow = training()
    counter = Counter().link_from(flow.decision)
    counter.gate_block = ~AtPosition()
    flow.fit(cpu)
    assert (counter.firings, counts) == (3, [])


def test_a_subclass_that_overrides_run_is_called_in_every_round(cpu, counts):
    class Counting(u.SGD):
        calls = 0

        def run(self):
            self.calls += 1
            super().run()

    (flow := training(optimizer=Counting())).fit(cpu)
    assert flow.optimizer.calls == 3 * STEPS


class Faded(u.Layer):
    def forward(self, x):
        return x * (0.5 if self.count < 30 else 1.0)


class Scaled(u.Layer):
    def forward(self, x):
        return x * (1 + self.count // 10)


@pytest.mark.parametrize("kind", [Faded, Scaled])
@pytest.mark.parametrize(("role", "name"), [("optimizer", "step"), ("loader", "position")])
def test_a_layer_that_reads_a_counter_sees_each_of_its_values(kind, role, name, cpu, counts, monkeypatch):
    def make():
        flow = training(layer := kind())
        layer.link_attrs(getattr(flow, role), ("count", name))
        return flow

    assert outcome(make(), cpu) == one_by_one(make, cpu, monkeypatch)


class Progress(Unit):
    @property
    def count(self):
        return self.loader.position // 30 * 30


class Holding(u.Layer):
    def forward(self, x):
        return x * (0.5 if self.position() < 30 else 1.0)


@pytest.mark.parametrize("route", ["property", "closure"])
def test_a_counter_may_be_read_by_a_detour(route, cpu, counts, monkeypatch):
    def make():
        flow = training(layer := Faded() if route == "property" else Holding())
        if route == "property":
            progress = Progress().link_from(flow.start_point)
            progress.loader = flow.loader
            layer.link_attrs(progress, "count")
        else:
            layer.position = lambda: flow.loader.position
        return flow

    assert outcome(make(), cpu) == one_by_one(make, cpu, monkeypatch)


class AddsTheEpoch(OpsUnit):
    STATE = ("output",)

    def forward(self, output):
        return output + self.epoch


def test_a_number_that_changes_later_in_the_round_reaches_the_next(cpu, counts):
    flow, repeater, loader, adder = Workflow(), Repeater(), u.Loader(DATA, batch_size=4), AddsTheEpoch()
    adder.link_attrs(loader, "epoch").output = Array.zeros([1])
    repeater.link_from(flow.start_point, loader.link_from(adder.link_from(repeater)))
    ends = Counter().link_from(loader)
    ends.gate_block, done = ~(loader.pass_ended & loader.training), Bool()
    ends.run = lambda: done.set(loader.epoch == 6)
    flow.end_point.link_from(ends).gate_block = ~done
    flow.initialize(cpu)
    flow.run()
    assert counts
    assert adder.output.read()[0] == ROUNDS * sum(range(6)) + (STEPS - 1) * 6


def test_a_users_schedule_is_asked_at_every_step(cpu, counts, monkeypatch):
    def make():
        class ByPosition(u.Schedule):
            def at(self, step, steps_per_epoch, epochs):
                return self.rate / (1 + flow.loader.position)

        flow = training(optimizer=u.SGD(u.Warmup(ByPosition(1.0))))
        return flow

    assert outcome(make(), cpu) == one_by_one(make, cpu, monkeypatch)


def test_what_a_callback_changes_takes_effect_at_the_next_step(cpu, counts, monkeypatch):
    def make():
        def change(epoch):
            dropout.probability, flow.optimizer.rate = 0.1 * epoch["epoch"], 0.02 / epoch["epoch"]
            flow.layers[0].bias.write(np.zeros(8))
            if epoch["epoch"] == 3:
                flow.stop()

        flow = training(dropout := u.Dropout(0.5), callback=change, epochs=5, metrics=["f1"])
        return flow

    assert outcome(make(), cpu) == one_by_one(make, cpu, monkeypatch)
    assert max(counts) >= STEPS - 3


def test_a_new_schedule_replaces_the_rates_that_were_planned(cpu, counts, monkeypatch):
    def make():
        def change(epoch):  # the next step's rate is the same in both
            flow.optimizer.rate = 0.5 * (STEPS + 1) / (2 * STEPS)

        flow = training(optimizer=u.SGD(u.Warmup(0.5, epochs=2)), callback=change)
        return flow

    assert outcome(make(), cpu) == one_by_one(make, cpu, monkeypatch)


def test_a_profile_counts_every_firing(cpu, counts):
    flow = training()
    flow.profile = {}
    flow.fit(cpu)
    assert (flow.profile[flow.optimizer].firings, counts) == (3 * STEPS, [])


def test_a_run_with_a_folder_times_its_first_rounds_and_then_has_stretches(cpu, counts, tmp_path):
    (flow := training()).fit(cpu, out=tmp_path)
    assert flow.profile[flow.optimizer].firings == len(flow.profiled_rounds)
    assert max(counts) >= STEPS - 3


def test_a_signal_within_a_stretch_brings_a_snapshot_that_resumes_to_the_same_bits(cpu, counts, monkeypatch, tmp_path):
    with_noise_and_branches().fit(cpu, out=tmp_path / "whole")
    cut_at_random(monkeypatch)
    flow, real = with_noise_and_branches(), Program.run_repeatedly

    def interrupted(programs, times):
        if flow.loader.epoch == 2 and flow.loader.position > 20:
            os.kill(os.getpid(), signal.SIGINT)
        real(programs, times)

    with monkeypatch.context() as patch:
        patch.setattr(Program, "run_repeatedly", interrupted)
        with pytest.raises(KeyboardInterrupt):
            flow.fit(cpu, out=tmp_path / "cut")
    progress = read_snapshot(tmp_path / "cut/last.safetensors").facts["checkpoint"]["progress"]["/loader"]
    assert (progress["epoch"], progress["split"]) == (2, "train")
    assert 20 < progress["position"] < 83
    with_noise_and_branches().fit(cpu, out=tmp_path / "cut", resume=True)
    assert results(tmp_path / "cut") == results(tmp_path / "whole")


def test_slow_steps_go_one_by_one_until_they_are_quick_again(cpu, counts, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(stretches, "SECONDS", 0.5)
    monkeypatch.setattr(stretches, "perf_counter", lambda: next(clock))
    (flow := training()).fit(cpu)
    assert not counts
    monkeypatch.setattr(stretches, "SECONDS", 1e6)
    flow.run()
    assert max(counts) == STEPS - 2
