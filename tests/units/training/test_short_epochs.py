"""Short epochs are replayed whole, and nothing shows it but the time."""

import os
import signal

import numpy as np
import pytest

from tests.backends import KERNEL_BACKENDS, open_backend
from tests.flow.test_stretches import STEPS, Counter, Faded, Scaled, X, Y, one_by_one, outcome, training
from tests.flow.test_stretches import with_noise_and_branches as noisy
from tests.units.training.runs import results
from veles_lite import Bool
from veles_lite import units as u
from veles_lite.errors import DivergenceError
from veles_lite.flow import stretches

pytestmark = pytest.mark.usefixtures("no_reports")


@pytest.fixture
def replayed(monkeypatch):
    """The epoch and the split of each pass that was replayed."""
    found, real = [], u.Loader.skip_a_pass
    monkeypatch.setattr(stretches, "SECONDS", 1e6)
    monkeypatch.setattr(u.Loader, "skip_a_pass", lambda self: real(self) or found.append((self.epoch, self.split)))
    return found


def both_passes(*epochs):
    return [(epoch, split) for epoch in epochs for split in ("train", "validation")]


@pytest.mark.parametrize("label", KERNEL_BACKENDS)
def test_the_bits_are_those_of_ordinary_epochs(label, replayed, monkeypatch):
    device, make = open_backend(label), lambda: noisy(epochs=4)
    expected = one_by_one(make, device, monkeypatch)
    assert not replayed
    assert outcome(make(), device) == expected
    assert replayed == both_passes(3, 4)


def few_rows(train, validation):
    return training(data=u.Dataset((X[:train], Y[:train]), (X[-validation:], Y[-validation:])), epochs=5)


def by_rows():
    tokens = np.arange(2 * 30).reshape(30, 2) * 1001
    layers = [u.Embedding(70_000, 4), u.GlobalAvgPooling(), u.FullyConnected(3)]
    data = u.Dataset((tokens[:22], Y[:22]), (tokens[22:], Y[22:30]))
    return u.Training(data, layers, u.SoftmaxCrossEntropy(), u.Adam(u.Cosine(0.1)), epochs=5, batch_size=4)


def ragged():
    x = u.Sequences(X[:, :, None], np.arange(len(X)) % 6 + 1)
    data = u.Dataset((x[:22], Y[:22]), (x[22:29], Y[22:29]))
    return u.Training(
        data, [u.GRU(4), u.GlobalAvgPooling(), u.FullyConnected(3)], u.SoftmaxCrossEntropy(), epochs=5, batch_size=4
    )


KINDS = {
    "one batch": lambda: few_rows(3, 2),
    "many epochs": lambda: training(epochs=40),
    "whole batches": lambda: few_rows(8, 8),
    "rows": by_rows,
    "sequences": ragged,
    "plateau": lambda: training(optimizer=u.SGD(u.OnPlateau(3.0, patience=1), clip_norm=1), epochs=9),
    "patience": lambda: training(optimizer=u.SGD(1.0), epochs=99, patience=4),
}


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=pytest.mark.slow) if kind == "sequences" else kind for kind in KINDS]
)
def test_kinds_of_runs(kind, cpu, replayed, monkeypatch):
    assert outcome(KINDS[kind](), cpu) == one_by_one(KINDS[kind], cpu, monkeypatch)
    assert replayed[-1][1] == "validation"


def test_a_second_run_replays_from_its_second_epoch_on(cpu, replayed, monkeypatch):
    def make():
        (flow := training()).initialize(cpu)
        flow.run()
        flow.initialize = lambda device: None
        return flow

    assert outcome(make(), cpu) == one_by_one(make, cpu, monkeypatch)
    assert replayed == both_passes(3, 2, 3)


def test_metrics_get_each_batch_of_validation(cpu, replayed, monkeypatch):
    def make():
        return training(metrics=["f1"], epochs=4)

    assert outcome(make(), cpu) == one_by_one(make, cpu, monkeypatch)
    assert replayed == [(3, "train"), (4, "train")]


CHANGES = {
    "setting": lambda flow: setattr(flow.layers[2], "probability", 0.1),
    "decay": lambda flow: setattr(flow.optimizer, "weight_decay", 0.1),
    "rate": lambda flow: setattr(flow.optimizer, "rate", 0.001),
    "weights": lambda flow: flow.layers[0].bias.write(np.zeros(8)),
    "order": lambda flow: setattr(flow.loader, "shuffle", False),
    "gate": lambda flow: flow.optimizer.gate_skip.set(True),
    "prediction": lambda flow: flow.predict(X[:7]),
    "stop": lambda flow: flow.stop(),
}


@pytest.mark.parametrize("epoch", [2, 4])
@pytest.mark.parametrize("change", CHANGES)
def test_what_a_callback_changes_takes_effect_at_once(change, epoch, cpu, replayed, monkeypatch):
    def make():
        flow = training(u.Dropout(0.5), epochs=10)
        flow.decision.callback = lambda record: record["epoch"] == epoch and CHANGES[change](flow)
        flow.optimizer.gate_skip = Bool()
        return flow

    assert outcome(make(), cpu) == one_by_one(make, cpu, monkeypatch)
    assert change == "stop" or (10, "train") in replayed


def test_a_callback_sees_the_arrays_as_an_ordinary_epoch_leaves_them(cpu, replayed, monkeypatch):
    def make(seen):
        flow = training(epochs=4)
        first, loader = flow.layers[0], flow.loader
        arrays = (
            first.output.keep(),
            first.output.gradient.keep(),
            first.weights.gradient,
            loader.output,
            loader.indices,
        )
        flow.decision.callback = lambda _: seen.append([flow.loss.value, *(array.read().tolist() for array in arrays)])
        return flow

    seen, expected = [], []
    outcome(make(seen), cpu)
    one_by_one(lambda: make(expected), cpu, monkeypatch)
    assert seen == expected
    assert replayed == both_passes(3, 4)


@pytest.mark.parametrize("kind", [Faded, Scaled])
@pytest.mark.parametrize(("role", "name"), [("optimizer", "step"), ("loader", "position"), ("loader", "epoch")])
def test_a_layer_that_reads_a_counter_sees_each_of_its_values(kind, role, name, cpu, replayed, monkeypatch):
    def make():
        flow = training(layer := kind(), epochs=11 if name == "epoch" else 4)
        layer.link_attrs(getattr(flow, role), ("count", name))
        return flow

    assert outcome(make(), cpu) == one_by_one(make, cpu, monkeypatch)
    assert not replayed


def test_a_users_unit_fires_as_often_as_ever(cpu, replayed):
    flow = training(epochs=5)
    counter = Counter().link_from(flow.optimizer)
    flow.fit(cpu)
    assert (counter.firings, replayed) == (5 * STEPS, [])


def test_a_signal_within_a_replay_brings_a_snapshot_that_resumes_to_the_same_bits(cpu, replayed, monkeypatch, tmp_path):
    noisy(epochs=6).fit(cpu, out=tmp_path / "whole")
    flow, real = noisy(epochs=6), u.Loader.skip_a_pass

    def interrupted(loader):
        real(loader)
        os.kill(os.getpid(), signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(u.Loader, "skip_a_pass", interrupted)
        with pytest.raises(KeyboardInterrupt):
            flow.fit(cpu, out=tmp_path / "cut")
    assert replayed[-1] == (flow.loader.epoch, "train")
    noisy(epochs=6).fit(cpu, out=tmp_path / "cut", resume=True)
    assert results(tmp_path / "cut") == results(tmp_path / "whole")


def test_a_snapshot_that_is_due_after_each_step_gets_its_turn(cpu, replayed, tmp_path):
    few_rows(8, 4).fit(cpu, out=tmp_path, snapshot_seconds=0)
    assert not replayed


def test_a_divergence_in_a_replay_is_explained(cpu, replayed):
    def spoil(record):
        if record["epoch"] == 3:
            flow.optimizer.rate = 1e38

    flow = training(optimizer=u.SGD(0.1), epochs=5, callback=spoil)
    with pytest.raises(DivergenceError, match=r"back in place\. It began in epoch 4, with batch 4"):
        flow.fit(cpu)
    assert replayed[-1] == (4, "train")
